"""Tensors that are not plain GPU memory behind DLPack: pinned, Numba's, and those with none."""

import gc
import weakref

import numpy as np
import pytest
import sample_kernels
import torch
import triton
from libraries import vector

import cubin_launcher as cl

scale = cl.triton_kernel(sample_kernels.scale)


def double_into(x, y):
    sample_kernels.scale[(1,)](x, y, 2.0, x.numel(), 1024)


def doubled(x):
    y = torch.empty_like(x, device="cuda")
    double_into(x, y)
    return y


@pytest.fixture(params=["direct", "jit", "ffi", "library"])
def double(request, build_here):
    if request.param == "direct":
        return lambda x, y: scale[(1,)](x, y, 2.0, 8, 1024)
    if request.param == "library":
        library = cl.Library("ops")
        library.add("double_into", double_into, vector(8), vector(8))
        return build_here(library).double_into
    return cl.jit(double_into).ffi if request.param == "ffi" else cl.jit(double_into)


def test_pinned_tensors_are_read_and_written_in_place(double):
    host, y = torch.arange(10.0).pin_memory(), torch.zeros(8, device="cuda")
    double(host[2:], y)
    double(y, host[:8])
    double(host[:8], host[:8])
    torch.cuda.synchronize()
    assert host.tolist() == [8 * i for i in range(2, 10)] + [8, 9]
    with pytest.raises(ValueError, match="'y' must be on a CUDA device, got cpu"):
        double(host[:8], torch.zeros(8))


def test_tensor_whose_storage_was_freed_is_refused(double):
    flat, y = torch.ones(2**20, device="cuda"), torch.zeros(8, device="cuda")
    part = flat[-8:]
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'x' must have memory"):
        double(part, y)
    double(y + 1, y)
    assert y.tolist() == [2] * 8


def test_wrapper_sees_a_pinned_tensor_as_eager_does():
    def wrapper(x):
        facts = x.is_cuda, x.is_cpu, x.device.type, x[1:].is_pinned()
        return doubled(x), x[1:], facts

    jitted = cl.jit(wrapper)
    for x in (torch.ones(8).pin_memory(), torch.ones(8, device="cuda")):
        (y, view, facts), (eager_y, eager_view, eager_facts) = jitted(x), wrapper(x)
        assert torch.equal(y, eager_y)
        assert (view.device, view.data_ptr()) == (eager_view.device, eager_view.data_ptr())
        assert facts == eager_facts


def test_call_on_pinned_tensors_alone_takes_torchs_stream():
    host, side = torch.zeros(8).pin_memory(), torch.cuda.Stream()
    ones = torch.ones(8, device="cuda")
    scale[(1,)](host, host, 2.0, 8, 1024)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        host.copy_(ones, non_blocking=True)
        scale[(1,)](host, host, 2.0, 8, 1024)
    torch.cuda.synchronize()
    assert host.tolist() == [2] * 8


def test_tuning_updates_a_pinned_tensor_once():
    kernel = triton.autotune(sample_kernels.block_configs(64, 256), ["n"])(sample_kernels.increment)
    host = torch.zeros(64).pin_memory()
    cl.triton_kernel(kernel)[(1,)](host, 64)
    cl.jit(lambda x: kernel[(1,)](x, 32) and None)(host)
    torch.cuda.synchronize()
    assert host.tolist() == [2] * 32 + [1] * 32


@pytest.fixture
def numba():
    return pytest.importorskip("numba.cuda")


class Interfaced:
    """Has nothing but the interface, and has it on the instance."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.mark.parametrize("double", ["direct", "jit", "library"], indirect=True)
def test_numbas_arrays_are_taken(double, numba):
    x, y = numba.to_device(np.arange(10, dtype="f4")), numba.device_array(8, "f4")
    mapped = numba.mapped_array(8, "f4")
    double(x[2:], y)
    double(Interfaced(y), Interfaced(mapped))
    assert y.copy_to_host().tolist() == [*range(4, 20, 2)]
    assert mapped.tolist() == [*range(8, 40, 4)]


def test_call_waits_for_the_stream_in_the_interface():
    x, y = torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda")
    jitted, side = cl.jit(double_into), torch.cuda.Stream()
    jitted(Interfaced(x), y)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        x.fill_(3)
    jitted(Interfaced(x, stream=side.cuda_stream, version=3), y)
    assert y.tolist() == [6] * 8


def test_view_of_an_interfaced_array_keeps_it_alive():
    array = Interfaced(torch.arange(8.0, device="cuda"))
    alive, view = weakref.ref(array), cl.jit(lambda x: x[2:])(array)
    del array
    gc.collect()
    assert alive() is not None
    assert torch.from_dlpack(view).tolist() == [2, 3, 4, 5, 6, 7]
