"""Torch's operators, host reads and helpers between launches. Real calls do compute here, on the
CPU, while launches and built-in steps are only recorded."""

import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import logging
import pickle
import random
import threading
import time
import warnings
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from fake_driver.tensors import empty, plain_tensors_on_gpu, watched_allocations
from frames import python_frames_of
from routes import foreign
from sample_kernels import note, scaled, sigmoid

import cubin_launcher as cl

CALLS = 0


@pytest.fixture
def on_gpu(driver):
    with plain_tensors_on_gpu(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*plain Python")
        yield driver


def sent(driver):
    return [tuple(launch.unpack("Qqd")) for launch in driver.launches]


def test_operator_between_launches_gets_and_gives_real_tensors(on_gpu):
    def wrapper(x, w):
        y = torch.empty_like(x)
        note[1, 1](y, len(x), 1.0)
        z = torch.vstack([y, x]) @ w
        note[1, 1](z[1:], z.numel(), 2.0)
        return y, z

    jitted, w = cl.jit(wrapper), torch.randn(4, 3)
    for rows in range(2, 9):
        on_gpu.reset()
        y, z = jitted(x := torch.randn(rows, 4), w)
        assert torch.equal(z, torch.cat([y, x]) @ w)
        assert sent(on_gpu) == [(y.data_ptr(), rows, 1.0), (z[1:].data_ptr(), 6 * rows, 2.0)]
    assert jitted.trace_count == 1
    assert python_frames_of(lambda: jitted(x, w)) == []
    text = jitted.explain()
    assert (
        "then a real call:\n    vstack()  # " in text and "plan 3, for sm_90, after plan 2" in text
    )


OPERATORS = {
    "function": lambda x, i: torch.cumsum(x, 0),
    "method with sizes": lambda x, i: x.repeat(len(x), 2),
    "python function": lambda x, i: F.normalize(x, eps=len(x) / 1000),
    "operators": lambda x, i: (x ** len(x), x % 2, 2**x, x @ x.mT),
    "index": lambda x, i: (x[x.signbit()], x[[0, 1]], x[i[0] :]),
    "assignment": lambda x, i: x.__setitem__(i[:1], 7.0),
    "in place": lambda x, i: x.exp_() is x,
    "in place on a view": lambda x, i: x[1:].clamp_(min=0).shape,
    "new shape in place": lambda x, i: (x.t_(), x.shape, x[1:]),
    "out": lambda x, i: torch.mm(x, x.mT, out=torch.empty_like(x[:, :1].expand(-1, len(x)))),
    "out of another size": lambda x, i: torch.exp(x, out=x.new_empty(0))[1:],
    "rule with out": lambda x, i: torch.add(x, x, out=torch.empty_like(x)),
    "named results": lambda x, i: (x.max(0).indices, x.sort(), x.topk(len(x) - 1, 0)[0]),
    "dispatcher": lambda x, i: torch.ops.aten.mm.default(x, x.t()),
    "list of results": lambda x, i: torch._foreach_exp([x, x[1:]]),
    "size from data": lambda x, i: len(x.nonzero()) + len(i.unique()),
    "host reads": lambda x, i: (x[0, 0].item(), i.tolist(), bool(i[0]), int(i[1]), float(x[0, 0])),
    "index from data": lambda x, i: [10, 20, 30][i[0]] + len(range(i[1])),
    "numpy": lambda x, i: float(numpy.asarray(x).sum()),
    "attributes": lambda x, i: (x.H, x.grad, x.is_leaf, x.untyped_storage().nbytes()),
    "random": lambda x, i: (torch.randn_like(x), F.dropout(x), torch.randint(9, (len(x),))),
    "python's random": lambda x, i: (random.random(), numpy.random.rand(), torch.initial_seed()),
    "from numbers": lambda x, i: torch.tensor([len(x), x.stride(0)]),
    "from a tensor": lambda x, i: (x.new_tensor([len(x)]), x.new(x.exp()), x[1:].set_(x)),
    "text": lambda x, i: f"{x[0, 0].item():.1f}",
}


@pytest.mark.filterwarnings("ignore:.*keeps being traced")
@pytest.mark.parametrize("name", OPERATORS)
def test_operator_gives_eagers_result(on_gpu, name):
    wrapper = OPERATORS[name]
    jitted = cl.jit(wrapper)
    for seed, rows in enumerate([3, 4, 3, 5, 4]):
        outcomes = []
        for function in (wrapper, jitted):
            torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)
            given = torch.randn(rows, 4), torch.randint(3, (rows,))
            outcomes.append(repr((function(*given), given, torch.rand(1), random.random())))
        assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, lambda x: x.to("meta"), torch._neg_view]
)
def test_argument_that_no_plan_can_take_reaches_real_calls(on_gpu, convert):
    def wrapper(x, unusual):
        return x.exp(), unusual.shape, unusual.layout, unusual.t() * 2

    jitted = cl.jit(wrapper)
    for rows in (2, 3, 2):
        given = torch.ones(1), convert(torch.eye(rows))
        assert repr(jitted(*given)) == repr(wrapper(*given))


def test_number_that_is_read_is_symbolic(on_gpu):
    def wrapper(x, lengths):
        rows, longest = len(x), int(lengths.cummax(0)[0][-1])
        first, second = lengths.tolist()
        note[1, 1](x[:longest], rows + first * second, x[0].item() / 2)

    jitted = cl.jit(wrapper)
    for n in range(2, 30):
        jitted(x := torch.full((40 + n,), float(n)), torch.tensor([n, 2]))
        assert sent(on_gpu)[-1] == (x.data_ptr(), 40 + 3 * n, n / 2)
    assert jitted.trace_count == 1


def test_later_miss_repeats_nothing(on_gpu):
    seen, state = [], {"last": None}

    @cl.untraced
    def helper(x):
        seen.append("helper")
        return len(seen)

    def wrapper(x, choice):
        global CALLS
        CALLS += 1
        before, state["last"] = state["last"], x.exp()
        note[1, 1](x.neg_().sigmoid_(), CALLS, 0.0)
        drawn, count = torch.rand(1), helper(x)
        seen.append(CALLS)
        note[1, 1](x, count, [1.0, 2.0, 3.0][choice.item()])
        return before, drawn, CALLS

    outcomes = []
    for function in (wrapper, cl.jit(wrapper)):
        globals()["CALLS"], state["last"], seen[:] = 0, None, []
        torch.manual_seed(0), on_gpu.reset()
        results = [function(torch.zeros(2), torch.tensor(k)) for k in (0, 0, 0, 1, 2, 1, 0)]
        ours = [each.unpack("Qqd")[1:] for each in on_gpu.launches if "note" in each.symbol]
        outcomes.append(repr((results, seen, ours)))
    assert outcomes[0] == outcomes[1]


def test_exception_is_an_outcome_that_is_traced_once(on_gpu):
    def wrapper(x, w, catches):
        note[1, 1](x, 1, 0.0)
        try:
            return x @ w
        except RuntimeError:
            if catches:
                return None
            raise
        finally:
            note[1, 1](x, 2, 0.0)

    jitted, x = cl.jit(wrapper), torch.ones(2, 3)
    for _ in range(3):
        assert (
            jitted(x, x.t().contiguous(), True).shape == (2, 2)
            and jitted(x, torch.ones(2, 2), True) is None
        )
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            jitted(x, torch.ones(2, 2), False)
    assert [n for _, n, _ in sent(on_gpu)] == [1, 2] * 9 and jitted.trace_count == 3


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ValueError])
def test_wrapper_cleans_up_when_a_warm_real_call_is_interrupted(on_gpu, kind):
    log = []

    @cl.untraced
    def wait(fails):
        log.append("wait")
        if fails[0]:
            raise kind

    def wrapper(x, fails):
        note[1, 1](x, 1, 0.0)
        try:
            wait(fails)
            note[1, 1](x, 2, 0.0)
        finally:
            log.append("end")

    jitted = cl.jit(wrapper)
    for fails in (False, False, True, True, False):
        with pytest.raises(kind) if fails else contextlib.nullcontext():
            jitted(torch.ones(1), [fails])
    assert log == ["wait", "end"] * 5 and [n for _, n, _ in sent(on_gpu)] == [
        1,
        2,
        1,
        2,
        1,
        1,
        1,
        2,
    ]


def test_wrappers_own_error_comes_after_what_it_did_before(on_gpu):
    def wrapper(x):
        note[1, 1](x, 1, 0.0)
        total = x.prod().item()
        note[1, 1](x, 2, 0.0)
        if total < 0:
            raise ValueError(f"got {total}", total)

    jitted = cl.jit(wrapper)
    jitted(torch.ones(1))
    for _ in range(2):
        with pytest.raises(ValueError) as caught:
            jitted(torch.full((1,), -2.0))
        assert caught.value.args == ("got -2.0", -2.0) and type(caught.value.args[1]) is float
    assert [n for _, n, _ in sent(on_gpu)] == [1, 2] * 3


def test_helper_shares_the_objects_that_the_wrapper_has_made(on_gpu):
    kept = []

    @cl.untraced
    def helper(items, bump):
        kept.append(items)
        items.append(items[0].exp())
        bump()

    def wrapper(x):
        items, count = [x[1:]], len(x)

        def bump():
            nonlocal count
            count += 1

        helper(items, bump)
        items.append(count)
        return items

    jitted = cl.jit(wrapper)
    for n in range(2, 6):
        items = jitted(torch.zeros(n))
        assert items is kept[-1] and items[1].tolist() == [1.0] * (n - 1) and items[2] == n + 1
    assert jitted.trace_count == 1


def by_version(function):
    entries = collections.deque(maxlen=2)

    @functools.wraps(function)
    def cached(x):
        key = id(x), x._version
        for old_key, _, result in entries:
            if old_key == key:
                return result
        entries.append((key, x, function(x)))
        return entries[-1][2]

    return cached


def by_identity(function):
    last = None

    @functools.wraps(function)
    def cached(*args):
        nonlocal last
        if last is None or not all(a is b for a, b in zip(args, last[0], strict=True)):
            last = args, function(*args)
        return last[1]

    return cached


@pytest.mark.parametrize("cache", [by_version, by_identity])
def test_helper_with_a_cache_of_tensors_is_really_called(on_gpu, cache):
    misses = []

    @cache
    def longest(lengths):
        misses.append(1)
        return lengths.prod().item()

    @cache
    def other(lengths):
        return lengths.median().item()

    jitted = cl.jit(
        lambda x, lengths: note[1, 1](x, longest(lengths), other(lengths) * 1.0) and None
    )
    for n in range(2, 12):
        lengths = torch.tensor([1, n])
        for _ in range(3):
            jitted(torch.ones(1), lengths)
            assert sent(on_gpu)[-1][1:] == (n, 1.0)
    assert len(misses) == 10 and len(on_gpu.launches) == 30 and jitted.trace_count <= 2
    assert "longest() is really called: " in jitted.explain()


def test_helper_that_cannot_be_traced_is_really_called_and_nothing_happens_twice(on_gpu):
    log = []

    def helper(x):
        log.append("before")
        x.exp_()
        note[1, 1](x, x.data_ptr() // 2**60 + x.data_ptr(), 0.0)
        log.append("after")

    def wrapper(x):
        log.append("start")
        note[1, 1](x, 1, 0.0)
        helper(x)
        note[1, 1](x, 2, 0.0)

    jitted = cl.jit(wrapper)
    for _ in range(3):
        on_gpu.reset(), log.clear()
        jitted(x := torch.zeros(1))
        assert log == ["start", "before", "after"] and x.item() == 1
        assert [n for _, n, _ in sent(on_gpu)] == [1, x.data_ptr(), 2]
    assert "wrapper" not in python_frames_of(lambda: jitted(x))


@pytest.mark.parametrize("has_real_call", [False, True])
def test_what_cannot_be_traced_runs_as_plain_python_with_one_warning(on_gpu, has_real_call):
    counts = collections.Counter()

    def wrapper(x):
        counts["calls"] += 1
        note[1, 1](x, 1, 0.0)
        if has_real_call:
            x.exp_()
        counts["ends"] += 1
        return time.time() > 0

    jitted, line = cl.jit(wrapper), wrapper.__code__.co_firstlineno + 6
    with pytest.warns(UserWarning, match=rf"plain Python: .*test_real_calls.py:{line}: ") as caught:
        for n in range(1, 4):
            assert jitted(x := torch.zeros(1)) is True and x.item() == has_real_call
            assert counts == {"calls": n, "ends": n} and len(on_gpu.launches) == n
    assert len(caught) == 1 and f"test_real_calls.py:{line}: the time" in jitted.explain()


def test_function_with_too_many_paths_runs_as_plain_python(on_gpu):
    jitted = cl.jit(lambda x: (note[1, 1](x, 1, 0.0), len(str(x.item())))[1])
    with pytest.warns(UserWarning) as caught:
        assert all(jitted(torch.tensor(float(n))) == len(f"{n}.0") for n in range(80))
    assert len(on_gpu.launches) == 80 and jitted.trace_count == 64
    assert sum("plain Python: it has gone 64 ways" in str(each.message) for each in caught) == 1


def test_strict_callers_refuse_a_real_call(on_gpu):
    def wrapper(x):
        note[1, 1](x, 1, 0.0)
        return x.cos()

    jitted, x = cl.jit(wrapper), torch.ones(2)
    jitted(x), on_gpu.reset()
    strict = cl.jit(wrapper, strict=True)
    for call in (strict, functools.partial(jitted.compile, "sm_90"), cl.jit(strict)):
        with pytest.raises(cl.TraceError, match="torch's cos is not one of"):
            call(x)
    for call in (jitted, jitted.ffi):
        with pytest.raises(cl.TraceError, match="torch's cos"):
            call(foreign(2))
    with pytest.raises(cl.TraceError, match="torch's cos"), cl.stream(0):
        jitted(x)
    with pytest.raises(cl.TraceError, match="scaled.. is marked with cl.untraced"):
        cl.jit(cl.untraced(scaled), strict=True)(x)
    with pytest.raises(cl.TraceError, match="cos"):
        pickle.loads(pickle.dumps(cl.jit(torch.cos, strict=True)))(x)
    assert not on_gpu.launches


def test_real_call_runs_in_the_modes_that_the_wrapper_has_set(on_gpu):
    modes = cl.untraced(lambda: (torch.is_grad_enabled(), torch.is_inference_mode_enabled()))

    def wrapper(x):
        with torch.no_grad():
            first = modes()
        with torch.inference_mode():
            second = modes()
        with torch.autocast("cpu", torch.bfloat16):
            third = (x @ x).dtype
        return first, second, third, modes(), (x @ x).dtype

    jitted, x = cl.jit(wrapper), torch.ones(2, 2)
    for outer in [torch.no_grad, torch.enable_grad, torch.inference_mode] * 2:
        with outer():
            assert jitted(x) == wrapper(x)
    assert jitted.trace_count == 3


def test_gradients_are_eagers(on_gpu):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square()

        @staticmethod
        def backward(ctx, grad):
            return torch.atan2(grad, ctx.saved_tensors[0])

    def wrapper(x, w):
        return Square.apply((x[1:] * 2 + 1).t() @ w[1:]).sum()

    jitted = cl.jit(wrapper)
    for _ in range(3):
        given = [torch.randn(3, 2, requires_grad=True) for _ in range(2)]
        ours, eager = (torch.autograd.grad(f(*given), given) for f in (jitted, wrapper))
        assert all(map(torch.equal, ours, eager))
    assert jitted.trace_count == 1


def test_tensors_are_freed_when_eager_frees_them(driver):
    def wrapper(x):
        for _ in range(6):
            x = sigmoid(sigmoid(sigmoid(x.exp()))).cos()
            x = torch.cat(x.exp().chunk(2))
        return x

    peaks, jitted = [], cl.jit(wrapper)
    with plain_tensors_on_gpu():
        x = torch.ones(2**16)
        jitted(x)
        for function in (wrapper, jitted):
            with watched_allocations() as history:
                function(x)
            peaks.append(max(history))
    assert peaks[1] <= peaks[0]


def test_call_keeps_no_tensor_alive(on_gpu):
    jitted = cl.jit(lambda x, k: (x.exp(), x[1:].cumsum(0), "abc"[k.item()]))
    gc.disable()
    try:
        for k in (0, 0, 1):
            references = [*map(weakref.ref, (x := torch.ones(3), *jitted(x, torch.tensor(k))[:2]))]
            del x
            assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_tensor_on_the_cpu_reaches_real_calls_only(driver):
    def wrapper(x, lengths):
        note[1, 1](x, len(lengths) * int(lengths[1:].sum()), 0.0)
        return lengths.device

    jitted = cl.jit(wrapper)
    for n in range(2, 6):
        assert jitted(empty(2), torch.arange(n)) == torch.device("cpu")
        assert sent(driver)[-1][1] == n * sum(range(n))
    assert jitted.trace_count == 1
    with pytest.raises(ValueError, match="'x' must be on a CUDA device, got cpu"):
        jitted(torch.ones(2), empty(2))


def test_native_code_and_iterators_get_real_values(on_gpu):
    libc, serials = ctypes.CDLL(None), itertools.count()
    libc.srand(1)
    expected = [libc.rand() for _ in range(4)]

    jitted = cl.jit(lambda x: (next(serials), libc.rand()))
    libc.srand(1)
    assert [jitted(torch.zeros(1)) for _ in range(4)] == [*enumerate(expected)]
    assert jitted.trace_count == 1


def test_thread_gets_a_real_tensor(on_gpu):
    """How often it is traced depends on when the thread changes the list, which a guard reads."""

    def wrapper(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(x.neg()))
        thread.start(), thread.join()
        return found[0].item()

    jitted = cl.jit(wrapper)
    assert [jitted(torch.full((1,), n)) for n in range(4)] == [0, -1, -2, -3]
    assert "start()" in jitted.explain() and "plain Python" not in jitted.explain()


def test_real_call_may_wait_for_another_threads_trace(on_gpu):
    barrier, results = threading.Barrier(4, timeout=60), []
    meet = cl.untraced(lambda: barrier.wait() * 0)
    shared = cl.jit(lambda x: (x.exp(), meet(), x.cos(), meet())[::2])

    def work(n):
        for _ in range(3):
            x = torch.full((n,), float(n))
            results.append(all(map(torch.equal, shared(x), (x.exp(), x.cos()))))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(1, 5)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == [True] * 12 and shared.trace_count <= 4


def test_compiled_helper_is_really_called(on_gpu):
    graphs = []
    helper = torch.compile(lambda x: x.sin() * 2, backend=lambda g, _: graphs.append(g) or g)
    jitted, x = cl.jit(lambda x: helper(x[1:])[1:]), torch.randn(5)
    assert all(torch.equal(jitted(x), x[2:].sin() * 2) for _ in range(3)) and len(graphs) == 1


def test_loop_is_guarded_by_its_number_of_turns(on_gpu):
    def wrapper(x):
        for start in range(0, len(x), 100):
            note[1, 1](x[start:], min(100, len(x) - start), 0.0)
        for end in range(len(x), 0, -100):
            note[1, 1](x, end, 0.0)

    jitted = cl.jit(wrapper, strict=True)
    for n in range(201, 300, 7):
        on_gpu.reset(), jitted(torch.ones(n))
        assert [n for _, n, _ in sent(on_gpu)] == [100, 100, n - 200, n, n - 100, n - 200]
    assert jitted.trace_count == 1


def test_log_names_why_a_later_stage_is_traced(on_gpu, caplog):
    jitted = cl.jit(lambda x: 1 if x.any() else 2)
    with caplog.at_level(logging.INFO, "cubin_launcher"):
        assert [jitted(torch.ones(1)), jitted(torch.zeros(1))] == [1, 2]
    assert "__bool__() was True and is now False" in caplog.text


def test_lock_is_held_around_real_calls(on_gpu):
    lock, held = threading.Lock(), []
    look = cl.untraced(lambda: held.append(lock.locked()))

    def wrapper(x):
        with lock:
            look()
        look()

    jitted = cl.jit(wrapper)
    [jitted(torch.ones(1)) for _ in range(3)]
    assert held == [True, False] * 3


@pytest.mark.parametrize(
    ("body", "is_taken"),
    [("seen[0]", False), ("seen.append(1)", True), ("note[1, 1](x, 1, 0.0)", True)],
)
def test_lock_is_skipped_only_where_the_wrapper_just_reads(on_gpu, body, is_taken):
    names = {"lock": threading.Lock(), "seen": [1], "note": note}
    exec(f"def wrapper(x):\n with lock: {body}", names)
    (jitted := cl.jit(names["wrapper"]))(torch.ones(1))
    assert ("__enter__()" in jitted.explain()) == is_taken and not names["lock"].locked()
    assert len(names["seen"]) + len(on_gpu.launches) == 1 + is_taken


def test_callers_autocast_on_the_cpu_is_guarded(on_gpu):
    def wrapper(x):
        with torch.autocast("cpu", enabled=False):
            return (x @ x).dtype

    jitted = cl.jit(wrapper)
    for is_on in (False, True, False):
        with torch.autocast("cpu", enabled=is_on):
            assert jitted(torch.ones(2, 2)) == torch.float32


def test_error_holds_real_tensors(on_gpu):
    def wrapper(x):
        error = ValueError(x.exp()[1:])
        error.rest, error.count = x[1:], len(x)
        raise error

    with pytest.raises(ValueError) as caught:
        cl.jit(wrapper)(torch.zeros(2))
    assert caught.value.args[0].tolist() == [1.0]
    assert (caught.value.rest.tolist(), type(caught.value.count)) == ([0.0], int)


def test_call_under_vmap_runs_as_plain_python(on_gpu):
    jitted, x = cl.jit(lambda x, _: x[1:].exp()), torch.randn(2, 3)
    assert torch.equal(torch.vmap(jitted, (0, None))(x, x), x[:, 1:].exp())
    assert "torch.func" in jitted.explain()
