"""Stores are repeated on each call, logging is not, and nothing else ever sees a symbolic value."""

import ctypes
import datetime
import gc
import itertools
import logging
import os
import queue
import random
import signal
import sys
import threading
import time
import types
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from fake_driver.tensors import empty, plain_tensors_on_gpu
from sample_kernels import note, scaled

import cubin_launcher as cl

log = logging.getLogger(__name__)
CALLS, SEEN, STEP, LIMIT = 0, [], 0, torch.empty(3)
_serials = itertools.count()


def count(x):
    global CALLS
    CALLS += 1
    return scaled(x)


def collect(x):
    SEEN.append(x.dtype)
    return scaled(x)


def say(text):
    log.warning(text)


def log_step(x):
    message = f"step {STEP:04d} of {len(x)}, " + "rate %.3f" % (1 / (STEP + 1))
    log.warning("step %d", STEP), say(message), print("step", STEP, str(STEP), "{}".format(STEP))  # noqa: UP032
    print(f"{STEP!r} {x}", file=sys.stderr), sys.stdout.write(f"{STEP}\n")
    warnings.warn(f"step {STEP}", stacklevel=1)
    return scaled(x)


def log_clock(x):
    start = time.perf_counter()
    y = scaled(x)
    taken = time.perf_counter() - start
    log.warning("%f at %s", round(taken, 3), time.strftime("%X"))
    print(
        f"{len(x) / (taken + 1e-9):.1f} a second at {datetime.datetime.now():%X}", int(time.time())
    )
    return y


def slice_by_outside_length(x):
    return scaled(x[: len(LIMIT)][: LIMIT.shape[0]][: LIMIT.size(0)])


def compiled_first(wrapper):
    (jitted := cl.jit(wrapper)).compile("sm_90", cl.TensorSpec((8,), "float32"))
    return jitted


ROUTES = {
    "jit": cl.jit,
    "compile": compiled_first,
    "ffi": lambda wrapper: cl.jit(wrapper).ffi,
    "to_torch": lambda wrapper: cl.to_torch(wrapper, f"stores::op{next(_serials)}", (empty(8),)),
}


@pytest.mark.filterwarnings("ignore:step")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("wrapper", [count, collect, log_step, log_clock, slice_by_outside_length])
def test_everyday_side_effects_need_few_traces(driver, caplog, monkeypatch, route, wrapper):
    with caplog.at_level(logging.INFO, "cubin_launcher"):
        function = ROUTES[route](wrapper)
        calls, seen = CALLS, len(SEEN)
        for step in range(20):
            monkeypatch.setitem(globals(), "STEP", step)
            assert len(function(empty(8 + step))) == (
                3 if "slice" in wrapper.__name__ else 8 + step
            )
    assert len([record for record in caplog.records if record.name == "cubin_launcher"]) <= 3
    if route in ("jit", "compile") and wrapper in (count, collect):
        assert CALLS - calls + len(SEEN) - seen == 20


def test_log_record_has_plain_values_and_the_wrappers_line(driver, caplog):
    cl.jit(lambda x: log.warning("%d %s", len(x), f"{len(x)}"))(empty(3))
    (record,) = caplog.records
    assert [*map(type, record.args)] == [int, str] and record.pathname == __file__


def test_text_that_is_used_is_pinned_and_text_that_is_stored_is_made_again(driver):
    lines = []
    stored, used = cl.jit(lambda n: lines.append(f"n is {n:03d}")), cl.jit(lambda n: f"{n}" == "2")
    assert [used(n) for n in (1, 2, 3) if not stored(n)] == [False, True, False]
    assert (lines, stored.trace_count) == (["n is 001", "n is 002", "n is 003"], 1)
    assert "repeated on each call:\n    lines.append(...)  # " in stored.explain()


def test_stored_tensor_is_each_calls_own_and_an_input_of_the_next(driver):
    cache = types.SimpleNamespace(keys=None)

    @cl.jit
    def wrapper(x):
        keys = x.new_empty(len(x) + (0 if cache.keys is None else len(cache.keys)))
        note[1, 1](x if cache.keys is None else cache.keys, 0, 0.0)
        cache.keys = keys
        return cache.keys

    with plain_tensors_on_gpu():
        last = x = torch.ones(2)
        for step in range(1, 9):
            assert wrapper(x) is cache.keys and len(cache.keys) == 2 * step
            assert driver.launches[-1].integers[0] == last.data_ptr()
            last = cache.keys
    assert wrapper.trace_count == 2


@pytest.mark.parametrize(
    "make", [torch.empty_like, lambda x: numpy.ones(len(x)), lambda x: lambda: x]
)
def test_cache_that_the_wrapper_fills_settles_in_one_more_trace(driver, make):
    cache = {}

    @cl.jit
    def wrapper(x):
        if x.dtype not in cache:
            cache[x.dtype] = make(x)
        return cache[x.dtype]

    with plain_tensors_on_gpu():
        for _ in range(2):
            assert len({id(wrapper(torch.ones(4))) for _ in range(4)}) == 1
            cache.clear()
    assert wrapper.trace_count <= 3


def test_closure_is_made_again_for_each_call(driver):
    jitted = cl.jit(lambda n: lambda k=n: n + k)
    assert ([jitted(n)() for n in (1, 2, 3)], jitted.trace_count) == ([2, 4, 6], 1)


@pytest.mark.parametrize("strict", [True, False])
def test_other_threads_never_see_a_symbolic_value(driver, strict):
    state, seen = types.SimpleNamespace(size=0, tensor=None, items=None), []
    stored, looked = threading.Event(), threading.Event()

    def look():
        stored.wait()
        seen.extend(map(type, vars(state).values()))
        looked.set()

    @cl.jit(strict=strict)
    def wrapper(x):
        state.size, state.tensor, state.items = len(x), scaled(x), [len(x)]
        stored.set()
        looked.wait()

    (thread := threading.Thread(target=look)).start()
    wrapper(empty(5))
    thread.join()
    assert seen == ([int, type(None), type(None)] if strict else [int, torch.Tensor, list])
    assert [*map(type, (state.size, state.tensor, *state.items))] == [int, torch.Tensor, int]


def test_threads_share_a_counter(driver):
    jitted, x, before = cl.jit(count), empty(8), CALLS
    jitted(x), jitted(x)
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda _: [jitted(x) for _ in range(500)], range(4))]
    assert before + 2002 == CALLS


def test_stores_before_the_wrappers_own_exception_are_made(driver):
    state = types.SimpleNamespace(calls=0, sizes=None)

    @cl.jit
    def wrapper(x):
        state.calls += 1
        state.sizes = [len(x)]
        raise KeyError(len(x))

    for n in (1, 2, 3):
        with pytest.raises(KeyError) as caught:
            wrapper(empty(n))
        assert (state.calls, state.sizes, caught.value.args) == (n, [n], (n,))
        assert {*map(type, (state.calls, *state.sizes, *caught.value.args))} == {int}


def test_route_without_python_says_that_it_leaves_a_tensor_unstored(driver):
    state = types.SimpleNamespace(last=None, sizes=None)

    def wrapper(x):
        state.last, state.sizes = scaled(x), [len(x)]
        return state.last

    with pytest.warns(
        UserWarning, match="a tensor is stored in state.last, which this route leaves"
    ):
        cl.jit(wrapper).ffi(empty(4))
    assert vars(state) == {"last": None, "sizes": [4]} and type(state.sizes[0]) is int


def test_queue_gets_each_calls_number(driver):
    sizes = queue.Queue()

    @cl.jit
    def wrapper(x):
        sizes.put(len(x))

    assert [wrapper(empty(n)) or sizes.get_nowait() for n in (2, 3, 4)] == [2, 3, 4]
    assert wrapper.trace_count == 1


def test_what_a_thread_reads_and_writes_is_not_frozen(driver):
    state = types.SimpleNamespace(block=2, total=0)

    def work(n):
        state.total += n * state.block

    @cl.jit
    def wrapper(x):
        thread = threading.Thread(target=work, args=(len(x),))
        thread.start(), thread.join()
        return state.total

    assert [wrapper(empty(n)) for n in (1, 1, 3)] == [2, 4, 10]
    state.block, state.total = 5, 0
    assert wrapper(empty(1)) == 5 and type(state.total) is int


NUMBERS, GENERATOR, LIBC = itertools.count(), numpy.random.default_rng(0), ctypes.CDLL(None)
SCRIPTED = torch.jit.CompilationUnit(
    "def columns(x: Tensor) -> int:\n    return x.size(-1)\n"
).columns
REFUSED = [
    ("uses a random generator", lambda x: random.random()),
    ("uses a random generator", lambda x: random.randint(0, 9)),
    ("uses a random generator", lambda x: random.Random().random()),
    ("uses a random generator", lambda x: numpy.random.rand()),
    ("uses a random generator", lambda x: GENERATOR.integers(9)),
    ("uses a random generator", lambda x: numpy.random.default_rng().random()),
    ("uses a random generator", lambda x: torch.initial_seed()),
    ("uses a random generator", lambda x: os.urandom(4)),
    ("uses a random generator", lambda x: uuid.uuid4().int),
    ("NUMBERS is a generator", lambda x: next(NUMBERS)),
    ("NUMBERS is a generator", lambda x: [*zip(NUMBERS, "a", strict=False)]),
    (r"the time from time\(\) is used", lambda x: note[1, 1](x, 0, time.time())),
    (r"the time from time_ns\(\) is used", lambda x: 1 if time.time_ns() % 2 else 0),
    (r"the time from now\(\) is used", lambda x: len(str(datetime.datetime.now()))),
    ("a tensor is given to the native function .*abs", lambda x: LIBC.abs([x])),
    ("a tensor is given to the native function SCRIPTED", lambda x: SCRIPTED(x)),
    ("a tensor is given to numpy", lambda x: numpy.shape(x)),
    ("a tensor is given to another thread", lambda x: ThreadPoolExecutor(1).submit(lambda: x)),
    ("a tensor is turned into text", lambda x: len(f"{x}")),
    ("f_locals is read", lambda x: sys._getframe(1).f_locals),
]


@pytest.mark.parametrize("route", [cl.jit(strict=True), lambda wrapper: cl.jit(wrapper).ffi])
@pytest.mark.parametrize(("message", "wrapper"), REFUSED)
def test_what_cannot_be_repeated_is_refused_at_the_users_line(driver, route, message, wrapper):
    line = wrapper.__code__.co_firstlineno
    with pytest.raises(cl.TraceError, match=f"{__file__}:{line}: .*{message}.*; "):
        route(wrapper)(empty(8))
    assert not driver.launches


def test_strict_function_repeats_native_code_which_must_keep_its_answer(driver):
    pure = cl.jit(lambda x: LIBC.abs(-len(x)), strict=True)
    stateful = cl.jit(lambda x: LIBC.rand(), strict=True)
    assert [pure(empty(n)) for n in (2, 3, 2)] == [2, 3, 2]
    stateful(empty(1))
    with pytest.raises(cl.TraceError, match=r"LIBC.rand\(\) was \d+ when .* and is now \d+, so"):
        for _ in range(2):
            stateful(empty(1))


def test_generator_that_the_wrapper_seeds_is_allowed(driver):
    def wrapper(seed):
        return random.Random(seed).randint(0, 999), float(numpy.random.default_rng(seed).random())

    assert [*map(cl.jit(wrapper), (1, 2, 1))] == [*map(wrapper, (1, 2, 1))]


def test_what_interrupts_a_trace_is_no_part_of_the_wrapper(driver):
    events, holder = [], types.SimpleNamespace()

    class Finalized:
        def __del__(self):
            events.append("finalized")

    def on_event(*_):
        events.append("called back")

    @cl.jit
    def wrapper():
        holder.old = None
        gc.collect()
        os.kill(os.getpid(), signal.SIGUSR1)

    holder.old, cycle = Finalized(), [Finalized()]
    cycle.append(cycle)
    previous = signal.signal(signal.SIGUSR1, on_event)
    gc.callbacks.append(on_event)
    try:
        del cycle
        wrapper()
    finally:
        gc.callbacks.remove(on_event)
        signal.signal(signal.SIGUSR1, previous)
    assert events.count("finalized") == 2 and events.count("called back") >= 3
    assert "events" not in wrapper.explain()


def test_timer_adds_up_without_a_trace_for_each_call(driver):
    timer = types.SimpleNamespace(total=0.0, last=None)

    @cl.jit
    def wrapper():
        start = time.perf_counter()
        timer.total += time.perf_counter() - start
        timer.last = time.time()

    for _ in range(9):
        before, total = time.time(), timer.total
        wrapper()
        assert before <= timer.last <= time.time() and type(timer.total) is float
        assert timer.total >= total
    assert wrapper.trace_count == 2


def test_native_call_that_starts_to_raise_is_traced_again(driver, tmp_path):
    jitted = cl.jit(lambda: (tmp_path / "made").mkdir(exist_ok=True))
    assert [jitted() for _ in range(5)] == [None] * 5 and jitted.trace_count <= 3


def test_file_that_is_read_once_into_a_cache(driver, tmp_path):
    (tmp_path / "blocks").write_text("4\n8\n")
    cache = {}

    @cl.jit
    def wrapper():
        if not cache:
            with open(tmp_path / "blocks") as file:
                cache["blocks"] = [int(line) for line in file]
        return cache["blocks"][1]

    assert ([wrapper() for _ in range(4)], wrapper.trace_count) == ([8] * 4, 2)


def test_wrappers_own_error_may_show_a_tensor(driver):
    @cl.jit
    def wrapper(x):
        raise ValueError(f"{x} has {len(x)} rows".upper())

    with pytest.raises(ValueError, match="HAS 3 ROWS"):
        wrapper(empty(3))
