"""Wrappers that enter modes, keep generators, control the GPU or use what a launch returns."""

import contextlib
import copy
import gc
import io
import pickle
import re
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import triton
from fake_driver.tensors import empty, plain_tensors_on_gpu
from sample_kernels import increment
from torch.utils.flop_counter import FlopCounterMode
from triton.compiler import CompiledKernel

import cubin_launcher as cl


@pytest.fixture
def on_gpu(driver):
    with plain_tensors_on_gpu(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*plain Python")
        yield driver


class Noting(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def under_a_function_mode(x):
    with Noting() as mode:
        y = x[1:].exp()
    return y.cos(), mode.names


def under_a_flop_counter(x):
    with FlopCounterMode(display=False) as counter:
        y = x @ x.t()
    return y, counter.get_total_flops()


def under_a_default_device(x):
    with contextlib.ExitStack() as stack, torch.device("meta"):
        stack.enter_context(mode := Noting())
        y = torch.arange(3), x.exp()
    return y, torch.arange(2), mode.names


def total(items):
    return torch.stack([item.exp() for item in items]), time.time() > 0


def gives_a_generator_to_an_untraceable_helper(x):
    return total(row.cos() for row in x)


def gives_a_map_to_an_untraceable_helper(x):
    return total(map(torch.sin, x.unbind()))


def copies_a_tensor(x):
    return copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))


def seeds_a_generator(x):
    generator = torch.Generator().manual_seed(len(x))
    drawn = torch.rand(2, generator=generator)
    return drawn, total([x]), torch.rand(2, generator=generator)


def saves_and_loads(x):
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    return torch.load(file).exp()


@pytest.mark.filterwarnings("ignore:.*plain Python")
@pytest.mark.parametrize(
    "body",
    [
        under_a_function_mode,
        under_a_flop_counter,
        under_a_default_device,
        gives_a_generator_to_an_untraceable_helper,
        gives_a_map_to_an_untraceable_helper,
        copies_a_tensor,
        seeds_a_generator,
        saves_and_loads,
    ],
)
def test_call_that_has_begun_is_finished(driver, body):
    def wrapper(x, choice):
        return body(x.exp_()) if choice.item() else None

    jitted = cl.jit(wrapper)
    with plain_tensors_on_gpu():
        for choice in map(torch.tensor, (0, 1, 1, 0, 1)):
            ours, eager = (repr((f(x := torch.ones(3, 2), choice), x)) for f in (jitted, wrapper))
            assert ours == eager
    assert not torch.overrides._get_current_function_mode_stack()


def test_generator_of_an_abandoned_trace_does_not_clean_up_twice(on_gpu):
    log = []
    write = cl.untraced(log.append)

    def session():
        write("open")
        try:
            yield
        finally:
            write("close")

    def wrapper(x):
        next(running := session())
        y = total([x])[0]
        next(running, None)
        return y

    jitted = cl.jit(wrapper)
    [jitted(torch.ones(1)) for _ in range(3)], gc.collect()
    assert log == ["open", "close"] * 3


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_context_manager_of_a_generator_sees_the_exception(on_gpu):
    def wrapper(x, w):
        with contextlib.suppress(RuntimeError), torch.random.fork_rng(devices=[]):
            return torch.rand(1), x.exp()[1:] @ w

    jitted, x = cl.jit(wrapper), torch.ones(2, 2, requires_grad=True)
    state = torch.get_rng_state()
    for w in [torch.ones(2), torch.ones(3)] * 2:
        assert repr(jitted(x, w)) == repr(wrapper(x, w))
    assert torch.equal(torch.get_rng_state(), state) and jitted.trace_count <= 3


@pytest.mark.parametrize("lengths", [[8, 16], []])
def test_rows_of_a_tensor_on_the_cpu_can_be_enumerated(driver, lengths):
    def wrapper(x, lengths):
        return [(i, int(n)) for i, n in enumerate(lengths // 8)], (lengths > 0).int().sum().item()

    jitted, given = cl.jit(wrapper), (empty(1), torch.tensor(lengths, dtype=torch.int64))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [jitted(*given) for _ in range(2)] == [wrapper(*given)] * 2


def test_control_of_the_gpu_is_made_in_each_call(on_gpu, monkeypatch):
    def following(stream):
        log.append(stream)

    def wrapper(x):
        torch.cuda.set_stream(len(x)), wait()

    log, wait, jitted = [], torch.accelerator.synchronize, cl.jit(wrapper)
    monkeypatch.setattr(torch.cuda, "set_stream", following)
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", lambda _: log.append("wait"))
    monkeypatch.setattr(torch.accelerator, "_get_device_index", lambda *_, **__: 0)
    [jitted(torch.ones(n)) for n in (2, 3, 4)]
    assert log == [2, "wait", 3, "wait", 4, "wait"]


@pytest.mark.parametrize(
    "use",
    [
        lambda kept, kernel: hasattr(kernel, "metadata"),
        lambda kept, kernel: kept.append(kernel),
        lambda kept, kernel: isinstance(kernel, CompiledKernel) and kernel[1,],
    ],
)
@pytest.mark.filterwarnings("error:.*plain Python")
def test_result_of_a_launch_is_tritons_own(driver, monkeypatch, use):
    def launch_in_python(*args, **kwargs):
        launches.append(compiled := mock.MagicMock(CompiledKernel, metadata=None))
        return compiled

    def helper(x, kept):
        return bool(use(kept, increment[1,](x, 1, BLOCK=16)))

    launches, kept, jitted = [], [], cl.jit(lambda x, kept: helper(x, kept))
    expected = bool(use([], launch_in_python()))
    monkeypatch.setattr(triton.JITFunction, "run", launch_in_python)
    assert [jitted(empty(1), kept) for _ in range(3)] == [expected] * 3
    assert len(launches) == 4 and not driver.launches and kept in ([], launches[1:])


def test_operator_that_was_given_another_kernel_is_really_called(on_gpu):
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("mean.dim", lambda *args, **kwargs: None, "CUDA")
    try:
        assert cl.jit(lambda x: x.mean(0))(torch.ones(2)).item() == 1 and not on_gpu.launches
    finally:
        library._destroy()


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.new_group([0])
    dist.destroy_process_group()


def test_collectives_are_traced_once(on_gpu, group):
    def wrapper(x):
        dist.all_reduce(y := x.exp())
        dist.all_reduce(y, dist.ReduceOp.MAX, group, async_op=True).wait()
        dist.barrier()
        return functional.wait_tensor(functional.all_reduce(y.cos(), "sum", group)).sin()

    jitted = cl.jit(wrapper)
    for x in torch.randn(3, 4):
        assert torch.equal(jitted(x), wrapper(x))
    assert jitted.trace_count == 1


def test_property_of_an_extensions_object_is_set_by_each_call(on_gpu):
    def wrapper(x):
        options.rootRank = len(x)

    options, jitted = dist.BroadcastOptions(), cl.jit(wrapper)
    for rows in (2, 2, 3):
        options.rootRank = 0
        jitted(torch.ones(rows))
        assert options.rootRank == rows


def test_static_method_of_an_extension_is_really_called(on_gpu):
    jitted = cl.jit(lambda x: torch.Tensor._make_subclass(torch.nn.Parameter, x.exp()))
    for x in torch.randn(3, 4):
        assert type(y := jitted(x)) is torch.nn.Parameter and torch.equal(y, x.exp())


def test_trace_that_is_not_kept_is_counted_and_explained(on_gpu):
    def wrapper(x):
        kept[0] = re.match("a", "a")
        return x.exp()

    kept, jitted = [None], cl.jit(wrapper)
    for _ in range(3):
        jitted(torch.ones(2))
    assert jitted.trace_count == 3 and "a trace was not kept: up to exp()" in jitted.explain()


def test_grid_may_hold_a_tensor(on_gpu):
    jitted = cl.jit(lambda x, counts: increment[counts.median(), 1](x, len(x), 8) and None)
    for count in (2, 3, 5):
        jitted(torch.ones(8), torch.ones(count, dtype=torch.int64).cumsum(0)[-1:])
        assert on_gpu.launches[-1].grid[0] == count
    assert jitted.trace_count == 1
