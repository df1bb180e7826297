"""Fills, copies, casts and arithmetic: one kernel over any strides, and a small function each."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from ..symbolic.expr import Number
from ..symbolic.numbers import peek
from .casts import cast
from .indexing import Axis, innermost_first, merged_axes, offsets

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
TRITON_TYPES = {torch.bool: tl.int1}
TRITON_TYPES |= {getattr(torch, name): getattr(tl, name) for name in _INTEGERS + _FLOATS}

# Triton's default for this differs between releases, and a fused multiply-add rounds differently.
OPTIONS = {"enable_fp_fusion": False}

_TILE = 2048
_TRANSPOSED_COLUMNS = 64


@triton.jit
def first(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a


@triton.jit
def negate(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a * tl.full((), -1, tl.int8).to(a.dtype)  # Triton's -a is 0 - a, which loses -0.0.


@triton.jit
def add(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def add_scaled(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.fma(alpha, b, a) if a.dtype.is_floating() else a + alpha * b  # Torch rounds once.


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a - b


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def divide(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b  # For float32, / is approximate.


@triton.constexpr_function
def _is_division(function: object) -> bool:
    return function is divide


@triton.jit
def _tile_offsets(
    row: tl.tensor, column: tl.tensor, sizes: tl.tuple, strides: tl.tuple
) -> tl.tensor:
    return offsets(row, sizes, strides[1:])[:, None] + (column * strides[0])[None, :]


@triton.jit
def combine(  # type: ignore[no-untyped-def]  # Triton reads annotations as argument types.
    x, y, real, integer, real_alpha, integer_alpha, FUNCTION, IS_REAL, COMMON, COMPUTE
):
    """Applies FUNCTION to two operands. An operand that is None stands for the scalar."""
    scalar = cast(real, COMPUTE) if IS_REAL else cast(integer, COMPUTE)
    if _is_division(FUNCTION):
        scalar = cast(cast(scalar, COMMON), COMPUTE)  # Only a dividend is rounded to the dtype.
    left = scalar if x is None else cast(cast(x, COMMON), COMPUTE)
    right = scalar if y is None else cast(cast(y, COMMON), COMPUTE)
    alpha = real_alpha if COMPUTE.is_floating() else integer_alpha
    return cast(FUNCTION(left, right, cast(alpha, COMPUTE)), COMMON)


@triton.jit
def _tile_indices(  # type: ignore[no-untyped-def]
    tile, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    tiles_in_row = (columns - 1) // COLUMNS + 1  # cdiv could overflow.
    row = (tile // tiles_in_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tile % tiles_in_row).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    return row, column, (row < rows)[:, None] & (column < columns)[None, :]


@triton.jit(do_not_specialize=["integer", "integer_alpha"])
def elementwise_step(  # type: ignore[no-untyped-def]
    out,
    a,
    b,
    real: tl.float64,
    integer: tl.int64,
    rows,
    columns,
    row_sizes,
    out_strides,
    a_strides,
    b_strides,
    real_alpha: tl.float64,
    integer_alpha: tl.int64,
    FUNCTION: tl.constexpr,
    IS_REAL: tl.constexpr,
    COMMON: tl.constexpr,
    COMPUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, column, mask = _tile_indices(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    x = None if a is None else tl.load(a + _tile_offsets(row, column, row_sizes, a_strides), mask)
    y = None if b is None else tl.load(b + _tile_offsets(row, column, row_sizes, b_strides), mask)
    result = combine(
        x, y, real, integer, real_alpha, integer_alpha, FUNCTION, IS_REAL, COMMON, COMPUTE
    )
    pointers = out + _tile_offsets(row, column, row_sizes, out_strides)
    tl.store(pointers, cast(result, out.dtype.element_ty), mask)


@triton.jit
def _copy_tile(  # type: ignore[no-untyped-def]
    tile, out, a, rows, columns, row_sizes, out_strides, a_strides, COMMON, ROWS, COLUMNS
):
    row, column, mask = _tile_indices(tile, rows, columns, ROWS, COLUMNS)
    x = tl.load(a + _tile_offsets(row, column, row_sizes, a_strides), mask)
    tl.store(out + _tile_offsets(row, column, row_sizes, out_strides), cast(x, COMMON), mask)


# Each copy is not one tuple, because Triton 3.6 loses a stride of 1 in a tuple inside a tuple.
# fmt: off
@triton.jit(do_not_specialize=["tiles"])
def two_copies(  # type: ignore[no-untyped-def]
    tiles,
    out, a, rows, columns, row_sizes, out_strides, a_strides,
    out2, a2, rows2, columns2, row_sizes2, out_strides2, a_strides2,
    COMMON: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Makes the first copy in the first `tiles` blocks, and the second copy in the rest."""
    tile = tl.program_id(0)
    if tile < tiles:
        _copy_tile(tile, out, a, rows, columns, row_sizes, out_strides, a_strides,
                   COMMON, ROWS, COLUMNS)
    else:
        _copy_tile(tile - tiles, out2, a2, rows2, columns2, row_sizes2, out_strides2, a_strides2,
                   COMMON, ROWS, COLUMNS)
# fmt: on


def apply(
    function: triton.JITFunction,
    out: torch.Tensor,
    a: torch.Tensor | None = None,
    b: torch.Tensor | None = None,
    *,
    scalar: Number = 0,
    alpha: Number = 1,
    dtype: torch.dtype,
) -> None:
    """Computes out = function(a, b, alpha) in `dtype`, on one shape. None stands for `scalar`."""
    if out.numel() == 0:
        return
    tensors = [out if x is None else x for x in (out, a, b)]
    inner, *outer = merged_axes(tensors, innermost_first(out, range(out.ndim)))
    tile_columns = min(triton.next_power_of_2(inner.size), _TILE) if outer else _TILE
    if (across := _fastest_input_axis(inner, outer)) is not None:
        outer.insert(0, outer.pop(across))
        tile_columns = min(tile_columns, _TRANSPOSED_COLUMNS)
    tile_rows = _TILE // tile_columns
    outer = outer or [Axis(1, (0, 0, 0))]
    rows = math.prod(axis.size for axis in outer)

    common = TRITON_TYPES[dtype]
    widened = {tl.float16: tl.float32, tl.bfloat16: tl.float32, tl.int1: tl.int32}
    scalar, alpha = (_as_parameter(number, dtype) for number in (scalar, alpha))
    is_real = isinstance(scalar, float)
    elementwise_step[(triton.cdiv(rows, tile_rows) * triton.cdiv(inner.size, tile_columns),)](
        out,
        a,
        b,
        scalar if is_real else 0.0,
        0 if is_real else scalar,
        rows,
        inner.size,
        tuple(axis.size for axis in outer),
        *zip(inner.strides, *(axis.strides for axis in outer), strict=True),
        real_alpha=alpha if dtype.is_floating_point else 0.0,
        integer_alpha=0 if dtype.is_floating_point else alpha,
        FUNCTION=function,
        IS_REAL=is_real,
        COMMON=common,
        COMPUTE=common if function is first else widened.get(common, common),
        ROWS=tile_rows,
        COLUMNS=tile_columns,
        **OPTIONS,
    )


def _as_parameter(number: Number, dtype: torch.dtype) -> Number:
    """Converts an integer from 2^63 to 2^64, which torch takes but the kernel's int64 cannot."""
    if isinstance(number, float) or not 2**63 <= number < 2**64:
        return number
    return float(number) if dtype.is_floating_point else number - 2**64


def _fastest_input_axis(inner: Axis, outer: list[Axis]) -> int | None:
    """Finds an outer axis along which an input is contiguous, if its inner axis is strided."""
    for tensor in (1, 2):
        if abs(peek(inner.strides[tensor])) > 1:
            for index, axis in enumerate(outer):
                if peek(axis.strides[tensor]) == 1:
                    return index
    return None
