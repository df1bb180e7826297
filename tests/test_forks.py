"""A child that is forked while another thread is inside the package can use all of it."""

SCRIPT = """
    import fake_driver; driver = fake_driver.load()
    import functools, os, signal, threading, time, torch, traceback, triton
    import cubin_launcher as cl
    from cubin_launcher.compat import triton_api
    from cubin_launcher.shim import objects
    from sample_kernels import scaled
    from routes import foreign

    signal.signal(signal.SIGINT, signal.default_int_handler)
    spec, parent = cl.TensorSpec((4,), "float32"), os.getpid()
    reached, forked = threading.Event(), threading.Event()

    def pause():
        if os.getpid() == parent and not reached.is_set():
            reached.set()
            assert forked.wait(60)

    def state():
        functions = {name: value for name, value in vars(torch.cuda).items() if callable(value)}
        return dict(vars(triton.JITFunction)), functions, signal.getsignal(signal.SIGINT)

    def use_everything(jitted):
        assert state() == before
        jitted.compile("sm_90", spec)
        driver.reset()
        assert cl.jit(lambda x, n: (scaled(x), type(n) is int)[1])(foreign(8), 3) is True
        assert len(driver.launches) == 1 and state() == before

    def fork(name, check):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                check()
            except BaseException:
                print(traceback.format_exc(), flush=True)
                os._exit(1)
            os._exit(0)
        print(name, os.waitpid(child, 0)[1], flush=True)

    def fork_while_paused(name, wrapper, *, in_main=False, check=use_everything):
        reached.clear(), forked.clear()
        jitted = cl.jit(wrapper)
        jobs = [
            lambda: jitted.compile("sm_90", spec),
            lambda: (reached.wait(), fork(name, lambda: check(jitted)), forked.set()),
        ]
        thread = threading.Thread(target=jobs.pop(in_main))
        thread.start(), jobs[0](), thread.join()
        assert jitted.trace_count == 1

    class SlowHash(frozenset):
        def __hash__(self):
            self.count = getattr(self, "count", 0) + 1
            if self.count == 2:  # The first look-up holds no lock.
                pause()
            return 1

    before = state()
    fork_while_paused("first trace", lambda x: pause())
    fork_while_paused("main thread's trace", lambda x: pause(), in_main=True)
    fork_while_paused("cached helper", lambda x, cached=functools.cache(pause): cached())
    inner = cl.jit(lambda x: pause())
    nest = functools.cache(lambda: len(inner.compile("sm_90", spec)))
    fork_while_paused("nested trace", lambda x: nest())
    fork_while_paused("numbering", lambda x: objects.number_of(SlowHash()) and None)

    specialize, finished = triton_api.specialize, []
    def slow_specialize(*args):
        reached.set(), time.sleep(0.3), finished.append(True)
        return specialize(*args)
    triton_api.specialize = slow_specialize
    def check_waited(jitted):
        assert finished
        use_everything(jitted)
    fork_while_paused("compiling", scaled, check=check_waited)
    triton_api.specialize = specialize

    def forking(x):
        if (child := os.fork()) != 0:
            print("own trace", os.waitpid(child, 0)[1], flush=True)
        return scaled(x)
    count = len(cl.jit(forking).compile("sm_90", spec))
    if os.getpid() != parent:
        use_everything(cl.jit(scaled))
        os._exit(count - 1)
"""


def test_child_forked_at_any_stage_of_a_first_call_works(run_python):
    statuses = dict(line.rsplit(" ", 1) for line in run_python(SCRIPT).splitlines())
    assert len(statuses) == 7 and set(statuses.values()) == {"0"}, statuses
