import math
import struct

import numpy as np
import pytest
import torch
import tvm_ffi
from fake_driver.tensors import Foreign, empty, gpu
from sample_kernels import SAXPY

import cubin_launcher as cl

saxpy = cl.cuda_kernel(SAXPY, "saxpy")


def taking(parameters, **options):
    prelude = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\nstruct Pair { char a; double b; };"
    return cl.cuda_kernel(f"{prelude}\n__global__ void take({parameters}) {{}}", "take", **options)


def test_arguments_grid_and_block_arrive(driver):
    x, y = empty(100), empty(100)
    saxpy[(4, 2), 128, 64](2, x, y, 100)
    (sent,) = driver.launches
    assert sent.unpack("fQQi") == [2.0, x.data_ptr(), y.data_ptr(), 100]
    assert (sent.grid, sent.block, sent.shared) == ((4, 2, 1), (128, 1, 1), 64)


@pytest.mark.parametrize("wrap", [Foreign, lambda x: tvm_ffi.from_dlpack(Foreign(x)), gpu])
@pytest.mark.parametrize("through_ffi", [False, True])
def test_any_dlpack_tensor_and_none(driver, wrap, through_ffi):
    x, launch = torch.empty(8), saxpy[1, 8]
    (launch.ffi if through_ffi else launch)(0.5, None, wrap(x), 8)
    assert isinstance(launch.ffi, tvm_ffi.Function)
    assert driver.launches[0].unpack("fQQi") == [0.5, 0, x.data_ptr(), 8]


def test_dlpack_byte_offset_is_added(driver):
    x = torch.empty(12)[4:]
    saxpy[1, 8](1.0, Foreign(x, byte_offset=16), empty(8), 8)
    assert driver.launches[0].integers[1] == x.data_ptr()


@pytest.mark.parametrize(
    ("value", "half", "brain"),
    [
        (0.125, 0x3000, 0x3E00),
        (np.float32(0.125), 0x3000, 0x3E00),
        (np.int8(3), 0x4200, 0x4040),
        (1 + 2**-11, 0x3C00, 0x3F80),
        (1 + 3 * 2**-8, 0x3C0C, 0x3F82),
        (1 + 2**-8 + 2**-40, 0x3C04, 0x3F81),
        (1e5, 0x7C00, 0x47C3),
        (-math.inf, 0xFC00, 0xFF80),
        (math.nan, 0x7E00, 0x7FC0),
    ],
)
def test_floats_are_narrowed_as_cpp_would(driver, value, half, brain):
    taking("__half h, __nv_bfloat16 b, float f, double d")[1, 1](*[value] * 4)
    assert b"".join(driver.launches[0].params) == struct.pack("<HHfd", half, brain, value, value)


@pytest.mark.parametrize(
    ("ctype", "fits", "overflows"),
    [
        ("int", 2**31 - 1, 2**31),
        ("unsigned", 2**32 - 1, -1),
        ("long long", 2**40, 2**63),
        ("size_t", 2**64 - 1, 2**64),
        ("signed char", -128, -129),
        ("bool", True, 2),
    ],
)
def test_integer_that_overflows_is_refused_after_one_that_fits(driver, ctype, fits, overflows):
    launch = taking(f"{ctype} n")[1, 1]
    launch(fits)
    with pytest.raises(ValueError, match=rf"take\(\): 'n' must .* got {overflows}"):
        launch(overflows)
    (sent,) = driver.launches
    assert int.from_bytes(sent.params[0], "little", signed=fits < 0) == fits


def test_structs_and_vectors_by_value(driver):
    launch, layout = taking("Pair p, float2 v")[1, 1], np.dtype("i1,f8", align=True)
    for number in (1, 2):
        launch(np.array((number, 2.5), layout)[()], np.complex64(number + 4j))
        pair, vector = driver.launches[-1].params
        assert (struct.unpack("<b7xd", pair), struct.unpack("<ff", vector)) == (
            (number, 2.5),
            (number, 4),
        )
    with pytest.raises(ValueError, match="'p' must be 16 bytes for Pair, got 9"):
        launch(bytes(9), bytes(8))


def test_grid_limits(driver):
    arguments = (1.0, empty(8), empty(8), 8)
    saxpy[(16384, 16384, 16), 1](*arguments)
    saxpy[(4, 0, 1), 1](*arguments)
    for grid, message in [
        (-1, "axis x must be from 0 to 2147483647, got -1"),
        ((1, 65536), "axis y must be from 0 to 65535, got 65536"),
    ]:
        with pytest.raises(ValueError, match=message):
            saxpy[grid, 1](*arguments)
    assert [sent.grid for sent in driver.launches] == [(16384, 16384, 16)]


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (4, TypeError, "brackets must hold 2 or 3"),
        ((1.5, 32), TypeError, "grid must be an integer"),
        (((1, 1, 1, 1), 32), ValueError, "1 to 3 axes"),
        ((1, 0), ValueError, "block axis x must be from 1 to 1024, got 0"),
        ((1, (64, 32)), ValueError, "at most 1024 threads.* got 2048"),
        ((1, 32, -1), ValueError, "shared_bytes must be from 0"),
    ],
)
def test_bad_configuration(driver, config, error, message):
    with pytest.raises(error, match=message):
        saxpy[config](1.0, empty(8), empty(8), 8)
    assert not driver.launches


@pytest.mark.parametrize(
    "view", [lambda x: x.t(), lambda x: x[:, ::2], lambda x: x[:1].expand(4, 4)]
)
def test_strided_view_is_refused_unless_the_parameter_is_listed(driver, view):
    saxpy[1, 8](1.0, empty(4, 4), empty(8), 8)
    with pytest.raises(ValueError, match=r"'x' must be contiguous, got shape .*strided=\['x'\]"):
        saxpy[1, 8](1.0, view(empty(4, 4)), empty(8), 8)
    for listed in ("x", 1):
        cl.cuda_kernel(SAXPY, "saxpy", strided=[listed])[1, 8](1.0, view(empty(4, 4)), empty(8), 8)
    assert len(driver.launches) == 3


def test_size_of_one_may_have_any_stride(driver):
    saxpy[1, 8](1.0, empty(77, 1).t(), empty(8), 8)
    assert len(driver.launches) == 1


def test_vector_pointer_must_be_aligned(driver):
    launch, x = taking("float4* v")[1, 1], empty(16)
    launch(x)
    with pytest.raises(ValueError, match="'v' must be aligned to 16 bytes for float4"):
        launch(x[1:])


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (lambda: torch.empty(8), ValueError, "must be on a CUDA device, got cpu"),
        (lambda: np.zeros(8, "f4"), ValueError, ".* got cpu; .* a tuple of its numbers"),
        (lambda: empty(8, dtype=torch.half), TypeError, "must be float32, got float16; cast it"),
        (lambda: empty(8, device=1), ValueError, "must be on cuda:0, as 'x' is, got cuda:1"),
        (lambda: gpu(torch.empty(1, dtype=torch.cfloat).conj().imag), ValueError, ".*resolve_neg"),
        (lambda: gpu(torch.empty(8, dtype=torch.cfloat).conj()), ValueError, ".*resolve_conj"),
        (lambda: torch.empty(8).to_sparse(), TypeError, "must be a dense tensor"),
        (lambda: 4096, TypeError, r"must be a tensor or None for float\*, got int"),
        (object, TypeError, "must be a tensor.* got object"),
    ],
)
def test_wrong_tensor_is_named_and_the_next_call_works(driver, x, error, message):
    saxpy[1, 8](1.0, empty(8), empty(8), 8)
    with pytest.raises(error, match=rf"saxpy\(\): 'y' {message}"):
        saxpy[1, 8](1.0, empty(8), x(), 8)
    saxpy[1, 8](1.0, empty(8), empty(8), 8)
    assert len(driver.launches) == 2


@pytest.mark.parametrize("through_ffi", [False, True])
def test_too_few_arguments_and_a_float_for_an_int(driver, through_ffi):
    launch = saxpy[1, 8].ffi if through_ffi else saxpy[1, 8]
    with pytest.raises(
        TypeError, match=r"takes 4 arguments, got 2; pass \(float a, const float\* x"
    ):
        launch(1.0, empty(8))
    with pytest.raises(TypeError, match="'n' must be an integer for int, got float"):
        launch(1.0, empty(8), empty(8), 8.0)


def test_shared_memory_up_to_the_devices_maximum(driver):
    kernel, limit = taking("short unused"), 227 * 1024
    for size in (48 * 1024, 48 * 1024 + 1, limit):
        kernel[1, 1, size](0)
    with pytest.raises(ValueError, match=f"at most {limit} bytes on Fake GPU, got {limit + 1}"):
        kernel[1, 1, limit + 1](0)
    assert [sent.shared for sent in driver.launches] == [48 * 1024, 48 * 1024 + 1, limit]
    assert driver.count("cuKernelSetAttribute") == 1


def test_cluster_and_cooperative_launch(driver):
    kernel = taking("", cluster=(8, 2), cooperative=True)
    kernel[(8, 4), 32]()
    assert driver.launches[0].attributes == {"cluster": [8, 2, 1], "cooperative": 1}
    with pytest.raises(ValueError, match="axis y must be a multiple of the cluster's 2, got 3"):
        kernel[(8, 3), 32]()
