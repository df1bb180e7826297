"""What a strict trace refuses: host reads, unusable tensors, dropped gradients."""

import contextlib
import ctypes
import functools
import threading

import pytest
import torch
from fake_driver.tensors import empty
from sample_kernels import increment, scaled

import cubin_launcher as cl

strict = cl.jit(strict=True)

ON_HOST, ELSEWHERE = torch.empty(8), empty(8, device=1)


@functools.cache
def cached_workspace():
    return torch.zeros(8)


REFUSED = {
    r"\.item\(\) reads": lambda x: scaled(x)[0].item(),
    r"bool\(\) reads": lambda x: bool(x[0]),
    "torch's tanh is not": lambda x: torch.tanh(x),
    "torch's pow is not": lambda x: x ** len(x),
    "torch's lerp is not": lambda x: x.lerp(x, len(x) / 2),
    "torch's randn is not": lambda x: torch.randn(len(x), len(x), device=x.device),
    "indexing with a list": lambda x: x[[0, 1]],
    "'ON_HOST' must be on a CUDA device": lambda x: increment[(1,)](ON_HOST, 8, 8),
    "'ELSEWHERE' must be on cuda:0": lambda x: x + ELSEWHERE,
    r"'cached_workspace\(\)' must be on a CUDA": lambda x: increment[(1,)](
        cached_workspace(), 8, 8
    ),
    "tag is set": lambda x: setattr(x[1:], "tag", 1),
    "put on cpu": lambda x: torch.empty(4),
    "address is used as a plain number": lambda x: hex(x.data_ptr()),
    "streams and events": lambda x: torch.cuda.synchronize(),
    "torch.full reads": lambda x: torch.full((2,), x[0], device=x.device),
    "converted to float": lambda x: x.to(float),
    "keyword argument 'out'": lambda x: torch.add(x, x, out=x),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusal_names_the_users_line(driver, message):
    wrapper = REFUSED[message]
    line = wrapper.__code__.co_firstlineno
    with pytest.raises(cl.TraceError, match=f"{__file__}:{line}: .*{message}.*; "):
        strict(wrapper)(empty(8))
    assert not driver.launches


def test_wrapper_cannot_swallow_a_refusal(driver):
    @strict
    def wrapper(x):
        with contextlib.suppress(Exception):
            x.item()
        return scaled(x)

    with pytest.raises(cl.TraceError, match="item"):
        wrapper(empty(1))


def test_result_that_a_plan_cannot_make_is_refused(driver):
    with pytest.raises(cl.TraceError, match="result holds a lock"):
        strict(lambda x: threading.Lock())(empty(1))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place=False):
        ctx.save_for_backward(x)
        if not in_place:
            return scaled(x)
        ctx.mark_dirty(x)
        increment[(1,)](x, 8, 8)
        return x


@pytest.mark.parametrize(
    "wrapper", [Scale.apply, lambda x: x * 2, lambda x: x[1:], lambda x: x.sum()]
)
def test_gradient_is_never_dropped(driver, wrapper):
    jitted, weight = strict(wrapper), empty(8).requires_grad_()
    jitted(empty(8))
    with torch.no_grad():
        jitted(weight)
    driver.reset()
    with pytest.raises(cl.TraceError, match="requires grad.*cl.to_torch"):
        jitted(weight)
    assert not driver.launches


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(x, by=1.0):
        return x + by

    @staticmethod
    def setup_context(ctx, inputs, output):
        _, ctx.by = inputs


def test_function_with_setup_context_is_traced_and_works_in_eager_afterwards(driver):
    assert strict(Shift.apply)(empty(8)).shape == (8,)
    assert len(driver.launches) == 1
    assert Shift.apply(torch.ones(1, requires_grad=True)).grad_fn.by == 1.0


class Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, total, x):
        ctx.mark_dirty(total)
        return total


def updates_a_functions_result(x, weight):
    y = Scale.apply(x)
    y[1:].add_(weight[1:])
    return y


def ignores_what_apply_returns(x, weight):
    y = scaled(x)
    Accumulate.apply(y, weight)
    return y


@pytest.mark.parametrize(
    "wrapper",
    [
        updates_a_functions_result,
        ignores_what_apply_returns,
        lambda x, weight: (Accumulate.apply(x, weight), None)[1],
        lambda x, weight: (x.add_(weight), None)[1],
    ],
)
def test_gradient_of_an_in_place_update_is_never_dropped(driver, wrapper):
    with pytest.raises(cl.TraceError, match="cl.to_torch"):
        strict(wrapper)(empty(8), empty(8).requires_grad_())


def test_gradient_that_the_wrapper_enables_is_never_dropped(driver):
    with torch.no_grad(), pytest.raises(cl.TraceError, match="cl.to_torch"):
        strict(torch.enable_grad()(lambda x: x * 2))(empty(8).requires_grad_())


def test_overlapping_update_raises_as_in_eager(driver):
    copy, z = strict(lambda a, b: a.copy_(b)), empty(64)
    copy(z[:32], z[32:])
    copy(z[32:], z[:32])
    for call in (
        lambda: copy(z[1:], z[:-1]),
        lambda: strict(lambda x: x.add_(x.t()))(z.view(8, 8)),
    ):
        with pytest.raises(RuntimeError, match="overlaps an input"):
            call()
    assert (len(driver.launches), copy.trace_count) == (2, 1)


def test_object_is_refused_by_a_direct_launch(driver):
    with pytest.raises(TypeError, match="got c_int, which could change unnoticed"):
        cl.triton_kernel(increment)[(1,)](empty(4), ctypes.c_int(1), 8)


@pytest.mark.parametrize("wrapper", [scaled, lambda x: x.detach()[1:], lambda x: x.long()])
def test_result_that_eager_would_not_track_is_allowed(driver, wrapper):
    assert not strict(wrapper)(empty(8).requires_grad_()).requires_grad


@pytest.mark.parametrize(
    ("wrapper", "bumps"),
    [
        (lambda x: increment[(1,)](x, 8, 8) and None, 0),
        (lambda x: x.data.zero_(), 0),
        (lambda x: x[1:].zero_(), 1),
        (lambda x: x.add_(1).mul_(2), 2),
        (lambda x: Scale.apply(x, True), 1),
    ],
)
def test_version_counter_is_bumped_where_eager_bumps_it(driver, wrapper, bumps):
    x = empty(8)
    strict(wrapper)(x)
    assert x._version == bumps
