"""Under TRITON_INTERPRET a call runs the plain wrapper, and what needs a plan says why not."""

SCRIPT = """
    import fake_driver; driver = fake_driver.load()
    import os, pickle, pytest, torch, triton, triton.language as tl
    import cubin_launcher as cl
    from routes import foreign

    @triton.jit
    def double(x, y, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(y + at, 2 * tl.load(x + at))

    def wrapper(x):
        y = torch.empty_like(x)
        double[(1,)](x, y, BLOCK=4)
        return y

    x, y, spec = torch.arange(4.0), torch.zeros(4), cl.TensorSpec((4,), "float32")
    jitted, kernel = cl.jit(wrapper, graphs=True), cl.triton_kernel(double)
    kernel[(1,)](x, y, BLOCK=4)
    assert jitted(x).tolist() == y.tolist() == [0, 2, 4, 6]
    assert pickle.loads(pickle.dumps(jitted))(x).tolist() == [0, 2, 4, 6]
    assert jitted.trace_count == 0 and "TRITON_INTERPRET" in jitted.explain()

    def later():
        del os.environ["TRITON_INTERPRET"]
        cl.jit(wrapper)(foreign(4))

    for needs_a_plan in [
        lambda: jitted.compile("sm_90", spec),
        lambda: cl.jit(lambda x: x + 1).compile("sm_90", spec),
        lambda: cl.jit(lambda x: x.sum()).compile("sm_90", spec),
        lambda: kernel.compile("sm_90", spec, spec, BLOCK=4),
        lambda: jitted.ffi(foreign(4)),
        lambda: kernel[(1,)].ffi,
        lambda: cl.to_torch(jitted, "test::double", [spec]),
        later,
    ]:
        with pytest.raises(cl.Error, match="defined under TRITON_INTERPRET.*; unset"):
            needs_a_plan()
    assert jitted(x).tolist() == [0, 2, 4, 6] and not driver.launches
    with pytest.raises(TypeError, match="got a Triton kernel"):
        cl.jit(double)
    print("done")
"""


def test_calls_are_interpreted_and_plans_are_refused(run_python):
    assert run_python(SCRIPT, TRITON_INTERPRET="1") == "done\n"
