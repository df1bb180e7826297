"""What a wrapper sets up around its real calls holds in a warm call too."""

import contextlib
import warnings
import weakref

import pytest
import torch
from fake_driver.tensors import plain_tensors_on_gpu
from sample_kernels import note
from torch.utils.weak import WeakIdKeyDictionary

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("error:.*plain Python")


@pytest.fixture(autouse=True)
def on_gpu(driver, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # It has an allocator of its own.
    with plain_tensors_on_gpu():
        yield


def repeated(x, w, inner=contextlib.nullcontext):
    for _ in range(3):
        x = x @ w
        with inner():
            x = x.sin()
    return x


def in_autocast(x, w):
    with torch.autocast("cpu"):
        return repeated(x, w)


def with_gaps(x, w):
    return repeated(x, w, lambda: torch.autocast("cpu", enabled=False))


def without_cache(x, w):
    with torch.autocast("cpu", cache_enabled=False):
        return repeated(x, w)


@pytest.mark.parametrize(
    "wrapper", [in_autocast, with_gaps, without_cache, torch.autocast("cpu")(repeated)]
)
def test_autocast_casts_a_weight_as_often_as_in_eager(wrapper):
    def step(function, outer):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, id)
        with hooks, outer:
            y = function(torch.ones(2, 4, requires_grad=True), w)
        return y.tolist(), len({x.data_ptr() for x in saved if x.shape == w.shape})

    w, jitted = torch.eye(4).requires_grad_(), cl.jit(wrapper)
    blocks = [contextlib.nullcontext(), torch.autocast("cpu")]
    for outer in 3 * [*blocks, torch.autocast("cpu", cache_enabled=False)]:
        for _ in range(2):
            w.data.mul_(1.25)  # A cast that was left in the cache would now be stale.
            assert step(jitted, outer) == step(wrapper, outer)


def test_cast_weight_does_not_outlive_a_block_that_raises():
    @cl.jit
    def wrapper(x, other):
        with torch.autocast("cpu"):
            return (x @ w) @ other

    x, w = torch.ones(1, 2), torch.eye(2).requires_grad_()
    for scale in (1.0, 2.0, 4.0):
        w.data.copy_(torch.eye(2) * scale)
        assert wrapper(x, torch.eye(2)).tolist() == [[scale, scale]]
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            wrapper(x, torch.eye(3))


def test_tensor_that_is_made_outside_inference_mode_can_be_trained_on():
    @cl.jit
    def wrapper(x):
        with torch.inference_mode(False):
            return torch.empty_like(x)

    x = torch.ones(2)
    for is_on in (False, True, True, False):
        with torch.inference_mode(is_on):
            assert not wrapper(x).is_inference()


def test_filters_of_warnings_hold_for_a_real_call():
    def deviation(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return x.std()

    jitted = cl.jit(lambda x: deviation(x).isnan())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(jitted(torch.ones(1)) for _ in range(3))
    assert "deviation() is really called" in jitted.explain()


def test_finalizer_is_set_by_each_call():
    @cl.jit
    def wrapper(x):
        weakref.finalize(y := x.sin(), freed.append, len(x))
        return y

    freed = []
    for size in (2, 3, 4):
        wrapper(torch.ones(size))
    assert freed == [2, 3, 4]


@pytest.mark.parametrize("route", ["body", "helper"])
def test_weak_cache_of_tensors_works(route):
    def sine(x):
        note[1, 1](x, 0, 0.0)
        if x not in cache:
            cache[x] = x.sin()
        return cache[x]

    cache = WeakIdKeyDictionary()
    jitted = cl.jit(sine if route == "body" else lambda x: sine(x))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if route == "body" else "error", ".*plain Python")
        for size in (2, 2, 3):
            x = torch.rand(size)
            assert jitted(x) is jitted(x) is cache[x] and torch.equal(cache[x], x.sin())
    del x
    assert not cache
