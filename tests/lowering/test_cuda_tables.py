"""Tables of addresses and tensor maps: what is sent, by each route."""

import struct

import cuda_samples as samples
import numpy as np
import pytest
import torch
from fake_driver.tensors import empty
from libraries import library_of, target_in, vector

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("error:.*plain Python")
SIZE = cl.Dim("n", min=2, max=64)


def _in_another_table(table):
    return torch.tensor([table.data_ptr()], device=table.device)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.tensor([x.data_ptr(), np.int64(3)]).to(x.device, non_blocking=True),
        lambda x: torch.tensor([x.data_ptr()], pin_memory=True).cuda(),
        lambda x: torch.tensor(data=[x.data_ptr()], device=x.device),
        lambda x: _in_another_table(torch.tensor([x.data_ptr()], device=x.device)),
        lambda x: torch.tensor([x.data_ptr()], device=x.device).view(torch.int32).clone(),
    ],
)
def test_tensor_is_followed_into_each_form_of_a_table(build_here, tmp_path, make):
    kernel = cl.cuda_kernel("__global__ void k(const void* table) {}", "k")
    build_here(library_of(lambda x: kernel[1, 1](make(x)), vector(SIZE)))
    assert target_in(tmp_path)["writes"] == ["x"]


def test_list_of_tensors_becomes_a_table_in_scratch_memory(driver):
    parts, total = [empty(4) for _ in range(70)], empty(4)
    samples.add_up[1, 4]([*parts, None], 71, total)
    first, second, kernel = (launch.integers for launch in driver.launches)
    assert (first[1], second[1], second[0] - first[0], kernel[0]) == (64, 7, 512, first[0])
    assert first[2:66] + second[2:9] == [*(x.data_ptr() for x in parts), 0]
    with pytest.raises(TypeError, match=r"'parts\[1\]' must be float32, got int32"):
        samples.add_up[1, 4]([total, empty(4, dtype=torch.int32)], 2, total)


@pytest.mark.parametrize("route", ["jit", "library"])
def test_table_in_a_wrapper_keeps_its_tensors_alive(driver, build_here, route):
    function = cl.jit(samples.sum_of_table, strict=True)
    if route == "library":
        function = build_here(library_of(samples.sum_of_table, vector(SIZE), vector(SIZE))).f
    for n in (8, 5):
        driver.reset()
        function(x := empty(n), empty(n))
        doubled, fill, other, *_ = (launch.integers for launch in driver.launches)
        assert fill[1:5] == [3, x.data_ptr(), doubled[0], x.data_ptr()] and other[0] != doubled[0]


@pytest.mark.parametrize("wrapper", [samples.bump_through_table, samples.bump_in_array])
def test_tensors_in_a_table_or_an_array_count_as_written(build_here, tmp_path, wrapper):
    build_here(library_of(wrapper, vector(SIZE), vector(SIZE)))
    assert target_in(tmp_path)["writes"] == ["x", "y"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (lambda x: ([x.data_ptr() // 4], torch.int64), "not that address plus an offset"),
        (lambda x: ([x.data_ptr()], torch.float64), "not one of 64-bit integers"),
    ],
)
def test_table_that_hides_its_tensors_is_refused(table, message):
    def wrapper(x):
        data, dtype = table(x)
        return torch.tensor(data, dtype=dtype, device=x.device)

    with pytest.raises(cl.TraceError, match=message):
        cl.jit(wrapper).compile("sm_90", vector(4))


def test_tensor_of_plain_numbers_is_traced_once_for_any_length(on_gpu):
    jitted = cl.jit(lambda x, lengths: torch.tensor(lengths))
    for n in (2, 3, 4):
        assert jitted(torch.ones(1), [*range(n)]).tolist() == [*range(n)]
    assert jitted.trace_count == 1


@pytest.mark.parametrize("wrap", [lambda f: f, cl.jit], ids=["direct", "jit"])
def test_tensor_map_is_encoded_for_each_call(driver, wrap):
    function = wrap(samples.padded_twice)
    for rows in (5, 20):
        driver.reset()
        _, nans = function(x := empty(rows, 24))
        alone, inside = (launch.params[0] for launch in driver.launches)
        assert driver.count("cuTensorMapEncodeTiled") == 2 and alone != inside[:128]
        assert alone[:8] == inside[:8] == struct.pack("Q", x.data_ptr())
        assert inside[128:136] == struct.pack("Q", nans.data_ptr())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cl.TensorMap(empty(8, 32), (8,)), r"box with a size .* got \[8\]"),
        (lambda: cl.TensorMap(empty(8, 32), (8, 3)), "multiple of 16 bytes"),
        (lambda: cl.TensorMap(empty(8, 32), (8, 32), swizzle=64), "got 64 for rows of 128 bytes"),
        (lambda: cl.TensorMap(empty(8, 30), (8, 32)), r"aligned to 16 bytes.* strides \[30, 1\]"),
        (lambda: cl.TensorMap(empty(8, 32).t(), (8, 32)), "last stride of 1"),
        (lambda: cl.TensorMap(empty(0, 32), (8, 32)), "not empty"),
        (lambda: cl.TensorMap(empty(8, 32).int(), (8, 32), fill_nan=True), "NaN only a float"),
        (lambda: cl.TensorMap(None, (8, 32)), "must map a tensor.* got None"),
    ],
)
def test_bad_tensor_map_is_refused(driver, make, message):
    with pytest.raises((TypeError, ValueError), match=rf"alone\(\): 'map' .*{message}"):
        samples.tiles["alone"][1, 256](make(), empty(256))
    assert driver.launches == []


@pytest.mark.parametrize("field", ["float m[32]", "float* m[16]", "long long m[8]"])
def test_tensor_map_is_refused_for_a_field_that_cannot_be_one(driver, field):
    kernel = cl.cuda_kernel(f"struct S {{ {field}; }}; __global__ void k(S s) {{}}", "k")
    with pytest.raises(TypeError, match=r"'s.m' must be .* got a TensorMap"):
        kernel[1, 1]({"m": cl.TensorMap(empty(8, 32), (8, 32))})
    assert not driver.launches
