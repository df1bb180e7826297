"""Awkward and bad arguments have one outcome, whichever route the call takes."""

import math
import struct

import numpy as np
import pytest
import routes
import torch
from fake_driver.tensors import empty, gpu
from routes import Sized, foreign

from cubin_launcher.compat.tvm_ffi_api import tvm_ffi

MAX_SHARED = 227 * 1024


@pytest.fixture(params=routes.ROUTES)
def ops(request, driver):
    wrappers = routes.wrappers(request.param)
    driver.reset()
    return wrappers


def test_value_of_one_is_not_folded_into_later_calls(ops, driver):
    out = empty(4, dtype=torch.int64)
    for n, m in [(1, 7), (5, 7), (5, 2**40)]:
        ops.folded(out, n, m)
    first, second, third = (sent.integers[1:-2] for sent in driver.launches)
    assert first in ([1, 7], [1, 1, 7])  # A library keeps n live even where it is 1.
    assert (second, third) == ([5, 1, 7], [5, 1, 2**40])


@pytest.mark.parametrize(
    ("value", "half", "rounded_brain", "single"),
    [
        (0.125, 0x3000, 0x3E00, 0x3E000000),
        (np.float16(0.125), 0x3000, 0x3E00, 0x3E000000),
        (np.float32(0.125), 0x3000, 0x3E00, 0x3E000000),
        (np.float64(0.125), 0x3000, 0x3E00, 0x3E000000),
        (1 + 2**-11, 0x3C00, 0x3F80, 0x3F801000),  # Two ties for each width: down, then up.
        (1 + 3 * 2**-11, 0x3C02, 0x3F80, 0x3F803000),
        (1 + 2**-8, 0x3C04, 0x3F80, 0x3F808000),
        (1 + 3 * 2**-8, 0x3C0C, 0x3F82, 0x3F818000),
        (1 + 2**-24, 0x3C00, 0x3F80, 0x3F800000),
        (1 + 3 * 2**-24, 0x3C00, 0x3F80, 0x3F800002),
        (math.inf, 0x7C00, 0x7F80, 0x7F800000),
        (np.float32("-inf"), 0xFC00, 0xFF80, 0xFF800000),
        (math.nan, 0x7E00, 0x7FC0, 0x7FC00000),
    ],
)
def test_floats_get_the_bits_of_cpp_and_of_triton(ops, driver, value, half, rounded_brain, single):
    out = empty(4, dtype=torch.float64)
    ops.cuda_floats(out, value)
    ops.triton_floats(out, value)
    cpp, triton = (b"".join(sent.params[1:5]) for sent in driver.launches)
    assert cpp == struct.pack("<HHId", half, rounded_brain, single, value)
    assert triton == struct.pack("<HHId", half, single >> 16, single, value)  # It truncates.


def test_integer_arrives_whole_or_is_refused(ops, driver):
    x = empty(8)
    for n, count, message in [
        (2**31, 0, "'n' must be from -2147483648 to 2147483647 to fit int, got 2147483648"),
        (0, -1, "'count' must be from 0 to 4294967295 to fit unsigned int, got -1"),
    ] * 2:
        with pytest.raises(ValueError, match=rf"take_integers\(\): {message}"):
            ops.integers(x, n, count, 0)
        ops.integers(x, np.int32(-7), 2**32 - 1, 2**40)
    assert [sent.unpack("QiIq")[1:] for sent in driver.launches] == [[-7, 2**32 - 1, 2**40]] * 4


@pytest.mark.parametrize("route", routes.ROUTES[1:])
@pytest.mark.parametrize("name", ["product", "tall"])
def test_product_of_sizes_never_wraps_around(driver, route, name):
    function = getattr(routes.wrappers(route), name)
    function(foreign(8), 2)
    with pytest.raises(ValueError, match=r"overflows|2\^63|6[34] bits|9223372036854775807"):
        function(foreign(8), 2**61 + 2)  # Times 8, this would wrap around to 16.
    function(foreign(8), 2)
    assert len(driver.launches) == 2


@pytest.mark.parametrize("name", ["cuda_grid", "triton_grid"])
def test_grid_may_be_huge_or_empty_but_not_beyond_a_limit(ops, driver, name):
    launch, x = getattr(ops, name), empty(8)
    for grid, message in [
        ((-1, 1, 1), "axis x must be from 0 to 2147483647, got -1; check how"),
        ((1, 65536, 1), "axis y must be from 0 to 65535, got 65536; give each block more"),
    ]:
        with pytest.raises(ValueError, match=message):
            launch(x, *grid)
        launch(x, 4, 0, 1)
        launch(x, 16384, 16384, 16)
    assert [sent.grid for sent in driver.launches] == [(16384, 16384, 16)] * 2


def test_unaligned_pointer_or_odd_size_never_gets_the_aligned_code(ops, driver):
    memory = torch.empty(64)
    calls = [(0, 32, 0), (1, 32, 0), (0, 17, 0), (4, 32, 16), (1, 32, 4)]
    for start, n, byte_offset in calls:
        x = Sized(memory[start : start + n].view(1, n), byte_offset=byte_offset)
        ops.triton_pair(x, foreign(1, n))
        assert driver.launches[-1].integers[0] == x.data_ptr()
    aligned, unaligned, odd, offset_by_16, offset_by_4 = (sent.code for sent in driver.launches)
    assert aligned not in (unaligned, odd)
    assert (offset_by_16, offset_by_4) == (aligned, unaligned)


@pytest.mark.parametrize(
    "view",
    [lambda: empty(8, 4).t(), lambda: empty(4, 16)[:, ::2], lambda: empty(1, 8).expand(4, 8)],
    ids=["transposed", "stepped", "broadcast"],
)
def test_cuda_pointer_refuses_a_view_but_not_an_idle_stride(ops, driver, view):
    ops.cuda_pair(empty(4, 8), empty(4, 8))
    with pytest.raises(ValueError, match="'x' must be contiguous"):
        ops.cuda_pair(view(), empty(4, 8))
    ops.cuda_pair(empty(77).as_strided((1, 77), (1, 1)), empty(1, 77))
    assert len(driver.launches) == 2


@pytest.mark.parametrize("name", ["cuda_pair", "triton_pair"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.zeros((1, 8), "f4"), "must be on a CUDA device, got cpu; move it"),
        (lambda: foreign(1, 8, device=1), "must be on cuda:0, as 'x' is, got cuda:1; move all"),
    ],
    ids=["cpu", "two devices"],
)
def test_tensor_in_the_wrong_place_is_named(ops, driver, name, make, message):
    launch = getattr(ops, name)
    for _ in ("cold", "warm"):
        with pytest.raises(ValueError, match=rf"\w+\(\): 'y' {message}"):
            launch(foreign(1, 8), make())
        launch(foreign(1, 8), foreign(1, 8))
    assert len(driver.launches) == 2


def test_wrong_dtype_or_count_is_named(ops, driver):
    ops.cuda_pair(empty(1, 8), empty(1, 8))
    with pytest.raises(TypeError, match=r"\w+\(\): 'y' must be float32, got float16"):
        ops.cuda_pair(empty(1, 8), empty(1, 8).half())
    with pytest.raises(TypeError, match=r"cuda_pair\(\).*(missing .*'y'|takes 2 arguments, got 1)"):
        ops.cuda_pair(empty(1, 8))
    assert len(driver.launches) == 1


@pytest.mark.parametrize("route", ["direct", "jit", "library"])  # DLPack drops these bits.
@pytest.mark.parametrize("name", ["cuda_pair", "triton_pair"])
def test_lazy_negation_and_conjugation_are_refused(driver, route, name):
    launch, x = getattr(routes.wrappers(route), name), empty(1, 8)
    launch(x, x)
    with pytest.raises(ValueError, match=r"'y' must hold its values in memory.*resolve_neg"):
        launch(x, gpu(torch._neg_view(torch.empty(1, 8))))
    with pytest.raises((TypeError, ValueError), match=r"'y' must .*(resolve_conj|got complex64)"):
        launch(x, gpu(torch.empty(1, 8, dtype=torch.cfloat).conj()))
    assert len(driver.launches) == 1


def test_shared_memory_runs_up_to_the_limit_and_the_error_has_both_numbers(ops, driver):
    sizes = [48 * 1024, 48 * 1024 + 1, MAX_SHARED]
    with pytest.raises(ValueError, match=f"at most {MAX_SHARED} bytes.* got {MAX_SHARED + 1}"):
        ops.shared(empty(8), MAX_SHARED + 1)
    for size in sizes:
        ops.shared(empty(8), size)
    assert [sent.shared for sent in driver.launches] == sizes


def test_each_call_has_scratch_memory_of_its_own_on_its_stream(ops, driver):
    before = driver.allocated_bytes
    for stream, blocks in [(0x10, 1), (0x20, 1000), (0x10, 1000)]:
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream):
            ops.tiles(foreign(16 * blocks, 32))
        sent = driver.launches[-1]
        assert (sent.stream, sent.grid[0]) == (stream, blocks)
        scratch, profile = sent.integers[-2:]
        assert scratch != 0 and scratch % 128 == 0 and profile == 0
    assert driver.count("cuMemAllocAsync") == driver.count("cuMemFreeAsync") == 3
    assert driver.allocated_bytes == before
