"""What is sent for CuPy arrays, with a stand-in for CuPy. tests/gpu has the real one."""

import sys

import numpy
import pytest
from fake_driver import cupy
from fake_driver.tensors import empty
from sample_kernels import SAXPY, scaled, with_views

import cubin_launcher as cl


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    cupy.state.allocations.clear()


def array(*shape, device=0):
    return cupy.like(numpy.empty(shape, numpy.float32), device)


def test_results_are_cupy_arrays_from_its_pool_on_its_stream(driver):
    x = array(4, 6)
    with cupy.using_stream(55):
        y, turned, part, flat, bits, *_ = cl.jit(with_views)(x, 3.0)
    assert [launch.stream for launch in driver.launches] == [55, 55]
    assert cupy.state.allocations == [(96, 0, 55)] * 2
    assert (y.strides, turned.strides, turned.data.ptr) == ((24, 4), (4, 24), y.data.ptr)
    assert part.data.ptr == driver.launches[1].integers[1] + 24
    assert (flat.shape, flat.data.ptr) == ((24,), x.data.ptr)
    assert (bits.dtype, bits.data.ptr) == (numpy.int32, x.data.ptr + 28)
    assert x.streams_asked == []


def test_device_comes_from_the_arrays_and_cl_stream_outranks_cupys(driver):
    jitted = cl.jit(scaled)
    with cupy.using_stream(55):
        assert jitted(array(4, device=1)).data.device_id == 1
        with cl.stream(66):
            assert isinstance(jitted(array(4)), cupy.ndarray)
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(1, 0), (0, 66)]
    assert cupy.state.allocations == [(16, 1, 0), (16, 0, 66)]


def test_torch_outranks_cupy_and_leaves_no_stream_behind(driver):
    saxpy, x = cl.cuda_kernel(SAXPY, "saxpy")[1, 32], array(4)
    driver.set_torch_stream(44)
    with cupy.using_stream(55):
        saxpy(2.0, x, empty(4), 4)
        saxpy(2.0, x, array(4), 4)
    assert [launch.stream for launch in driver.launches] == [44, 55]
    assert x.streams_asked == [44]


def test_temporary_of_a_captured_call_belongs_to_the_graph(driver):
    driver.set_capturing(55)
    with cupy.using_stream(55):
        cl.jit(lambda x: scaled(scaled(x)))(array(4))
    assert cupy.state.allocations == [(16, 0, 55)]
    assert (driver.count("cuMemAllocAsync"), driver.count("cuMemFreeAsync")) == (1, 1)


@pytest.mark.parametrize(
    ("host", "message"),
    [
        (numpy.empty(4, "f4,i2")["f0"], r"strides of whole elements, got float32 .* \(6,\)"),
        (numpy.empty(4, ">f4"), "must have a dtype that torch has"),
        (numpy.empty((4, 2), "f4").T, "'x' must be contiguous"),
    ],
)
def test_array_that_a_kernel_would_misread_is_refused(driver, host, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cl.cuda_kernel(SAXPY, "saxpy")[1, 32](2.0, cupy.like(host), array(4), 4)
    assert not driver.launches
