"""What the analysis of Triton's IR says that a kernel may write."""

import pytest
import triton
import triton.language as tl

import cubin_launcher as cl


@triton.jit
def plain(table, x):
    tl.store(x, tl.load(table).to(tl.float32))


@triton.jit
def reads_by_address(table, x):
    tl.store(x, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


@triton.jit
def casts_an_integer(table, x):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(x))


@triton.jit
def stores_in_ptx(table, x):
    arguments = [tl.load(table), tl.load(x)]
    tl.inline_asm_elementwise(
        "st.f32 [$1], $2; mov.b32 $0, 0;", "=r,l,f", arguments, tl.int32, False, 1
    )


@triton.jit
def stores_to_its_parameter_in_ptx(table, x):
    arguments = [x.to(tl.int64), tl.load(table).to(tl.float32)]
    tl.inline_asm_elementwise(
        "st.f32 [$1], $2; mov.b32 $0, 0;", "=r,l,f", arguments, tl.int32, False, 1
    )


@triton.jit
def rounds_its_pointer(table, x):
    tl.store((x.to(tl.int64) // 16 * 16).to(tl.pointer_type(tl.float32)), 1.0)


@pytest.mark.parametrize(
    ("kernel", "written", "by_address"),
    [
        (plain, [False, True], False),
        (reads_by_address, [False, True], False),
        (casts_an_integer, [True, True], True),
        (stores_in_ptx, [True, True], True),
        (stores_to_its_parameter_in_ptx, [False, True], False),
        (rounds_its_pointer, [True, True], None),
    ],
)
def test_write_through_an_address_is_seen_however_the_pointer_is_made(kernel, written, by_address):
    specs = cl.TensorSpec((4,), "int64"), cl.TensorSpec((4,), "float32")
    details = cl.triton_kernel(kernel).compile("sm_90", *specs).details
    assert (details["written"], details["writes_by_address"]) == (written, by_address)
