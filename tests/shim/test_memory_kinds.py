"""Tensors that are not plain GPU memory behind DLPack: pinned, Numba's, and those with none."""

import ctypes

import numpy as np
import pytest
import routes
import torch
from fake_driver.tensors import Foreign, empty, gpu, plain_tensors_on_gpu
from torch.testing._internal.two_tensor import TwoTensor

import cubin_launcher as cl

PYTHON_ROUTES = ("direct", "jit", "library")


def pinned(driver, *shape):
    tensor = torch.empty(shape)
    driver.lib.fake_pin(ctypes.c_uint64(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes))
    return tensor


class Interfaced:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__array_interface__ | changes


@pytest.mark.parametrize("route", routes.ROUTES)
def test_pinned_tensor_is_taken_and_a_pageable_one_is_not(driver, route):
    pair, host, y = routes.wrappers(route).cuda_pair, pinned(driver, 2, 8), empty(1, 8, device=1)
    pair(host[1:], y)
    (sent,) = driver.launches
    assert (sent.integers, sent.device) == ([host[1].data_ptr(), y.data_ptr()], 1)
    with pytest.raises(ValueError, match="'y' must be on a CUDA device, got cpu"):
        pair(host[1:], torch.empty(1, 8))


def test_wrapper_is_told_that_a_pinned_tensor_is_on_the_cpu(driver):
    jitted = cl.jit(lambda x, y: (x.is_cuda, x[1:].is_cpu, x.device.type, x.is_pinned()))
    assert jitted(empty(8), empty(8)) == (True, False, "cuda", False)
    assert jitted(pinned(driver, 8), empty(8)) == (False, True, "cpu", True)
    assert "in pinned host memory" in jitted.explain()


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x, y: x + 1,
        lambda x, y: y.copy_(x),
        lambda x, y: x.copy_(y),
        lambda x, y: x[:2].zero_(),
        lambda x, y: x.sum(),
        lambda x, y: x.cuda(),
        lambda x, y: x.to(y.device),
        lambda x, y: x[::2].contiguous(),
        lambda x, y: torch.empty_like(x),
    ],
)
def test_what_torch_would_do_on_the_host_is_refused(driver, wrapper):
    with pytest.raises(cl.TraceError, match="pinned|is put on cpu"):
        cl.jit(wrapper, strict=True)(pinned(driver, 8), empty(8))
    assert not driver.launches


def test_operator_on_pinned_tensors_alone_is_refused(driver):
    op = torch.library.custom_op(
        "pinned::empty",
        lambda x, y: torch.empty_like(y),
        mutates_args=(),
        schema="(Tensor x, Tensor y) -> Tensor",
    )
    jitted = cl.jit(lambda x, y, z: op(x, y), strict=True)
    assert jitted(pinned(driver, 8), empty(4), empty(8)).shape == (4,)
    with pytest.raises(cl.TraceError, match="pinned host memory"):  # Torch takes its CPU kernel.
        jitted(pinned(driver, 8), pinned(driver, 4), empty(8))


def test_pinned_numpy_array_given_twice_is_one_tensor(driver):
    array = pinned(driver, 8).numpy()
    same, returned = cl.jit(lambda x, y, z: (x is y, x))(array, array, empty(8))
    assert same
    assert returned is array


def shrunk(elements, view):
    flat = torch.ones(64)
    part = gpu(view(flat))
    flat.untyped_storage().resize_(4 * elements)
    return part


@pytest.mark.parametrize("route", routes.ROUTES)
def test_offset_into_no_memory_is_refused_on_every_route(driver, route):
    with pytest.raises(ValueError, match="'x' must have memory"):
        routes.wrappers(route).cuda_pair(shrunk(0, lambda x: x[8:16].view(1, 8)), empty(1, 8))
    assert not driver.launches


@pytest.mark.parametrize("route", PYTHON_ROUTES)
def test_storage_that_is_too_small_or_only_wrapped_is_refused(driver, route):
    pair = routes.wrappers(route).cuda_pair
    pair(shrunk(16, lambda x: x[8:16].view(1, 8)), empty(1, 8))
    wrapped = TwoTensor(torch.ones(2, 8), torch.ones(2, 8))[1:]
    for x in (shrunk(15, lambda x: x[8:16].view(1, 8)), wrapped):
        with plain_tensors_on_gpu(), pytest.raises(ValueError, match="'x' must have memory"):
            pair(x, empty(1, 8))
    assert len(driver.launches) == 1


def test_null_pointer_with_an_offset_is_refused(driver):
    x = torch.ones(1, 8)
    with pytest.raises(ValueError, match="'x' must have memory"):
        routes.cuda_pair(Foreign(x, byte_offset=x.data_ptr()), empty(1, 8))


@pytest.mark.parametrize("route", PYTHON_ROUTES)
def test_array_interface_is_taken_after_the_stream_that_it_names(driver, route):
    array, y = np.zeros((2, 8), "f4"), empty(1, 8)
    driver.set_torch_stream(5)
    for stream in (None, 5, 7):
        routes.wrappers(route).cuda_pair(Interfaced(array[1:], stream=stream), y)
    launch = (5, [array[1].ctypes.data, y.data_ptr()])
    assert [(s.stream, s.integers) for s in driver.launches] == [launch, launch, (5, [7]), launch]
    assert driver.count("cuEventCreate") == driver.count("cuEventDestroy") == 1


def test_array_interface_gives_its_layout_and_dtype(driver):
    describe = cl.jit(lambda x: (tuple(x.shape), x.stride(), x.dtype))
    assert describe(Interfaced(np.zeros((4, 6), "i2")[:, ::2])) == ((4, 3), (6, 2), torch.int16)
    assert describe(Interfaced(np.zeros((), "f4"))) == ((), (), torch.float32)
    assert describe(Interfaced(np.zeros(8, "f4"), shape=[4], strides=[8]))[:2] == ((4,), (2,))
    nothing = Interfaced(np.zeros((0, 3), "?"), data=(0, False))
    assert describe(nothing)[::2] == ((0, 3), torch.bool)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask": object()}, TypeError, "must have no mask"),
        ({"typestr": ">f4"}, TypeError, "must have a dtype that torch has.*'>f4'"),
        ({"strides": (32, 3)}, TypeError, r"strides of whole elements.*\(32, 3\)"),
        ({"data": (2**40, True)}, ValueError, "'y' may be written .* a read-only array"),
    ],
)
def test_unusable_array_interface_is_refused(driver, changes, error, message):
    with pytest.raises(error, match=message):
        routes.cuda_pair(empty(2, 8), Interfaced(np.zeros((2, 8), "f4"), **changes))


def test_one_tensor_is_recognised_among_hundreds(driver):
    jitted = cl.jit(lambda tensors: [i for i, x in enumerate(tensors) if x is tensors[-1]])
    tensors = [empty(1) for _ in range(300)]
    for repeated in (0, 64, 65, 299, 150):
        assert jitted([*tensors, tensors[repeated]]) == [repeated, 300]
    assert jitted(tensors[:70]) == [69]
