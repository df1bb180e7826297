"""Sums over any dimensions. Long ones take two passes; neither uses atomics, so results repeat."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..symbolic.numbers import Int, peek
from .casts import cast
from .elementwise import OPTIONS, TRITON_TYPES, combine
from .indexing import innermost_first, merged_axes, offsets

_TILE = 4096
_KEPT_WHEN_INNERMOST = 128
_BLOCKS_TO_FILL_A_GPU = 1024
_TILES_WORTH_A_BLOCK = 4


@triton.jit(do_not_specialize=["integer", "integer_alpha"])
def sum_step(  # type: ignore[no-untyped-def]  # Triton reads annotations as argument types.
    out,
    x,
    scale: tl.float64,
    kept,
    kept_sizes,
    kept_strides,
    summed,
    summed_sizes,
    summed_strides,
    SCALED: tl.constexpr,
    SUM_TYPE: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    KEPT: tl.constexpr,
    SUMMED: tl.constexpr,
    real: tl.float64 = 0.0,
    integer: tl.int64 = 0,
    real_alpha: tl.float64 = 0.0,
    integer_alpha: tl.int64 = 0,
    STORED: tl.constexpr = None,
    FUNCTION: tl.constexpr = None,
    IS_REAL: tl.constexpr = False,
    COMMON: tl.constexpr = None,
    COMPUTE: tl.constexpr = None,
):
    """Block (i, part) writes out[part, i * KEPT : (i + 1) * KEPT].

    The parameters with defaults are those of an elementwise step that was fused into this one.
    """
    part = tl.program_id(1).to(tl.int64)
    position = tl.program_id(0).to(tl.int64) * KEPT + tl.arange(0, KEPT)
    starts = x + offsets(position, kept_sizes, kept_strides)
    total = tl.zeros((KEPT, SUMMED), ACCUMULATOR)
    tiles = (summed - 1) // SUMMED + 1  # cdiv could overflow.
    for tile in range(part, tiles, tl.num_programs(1)):
        index = tile * SUMMED + tl.arange(0, SUMMED)
        pointers = starts[:, None] + offsets(index, summed_sizes, summed_strides)[None, :]
        mask = (position < kept)[:, None] & (index < summed)[None, :]
        total += cast(cast(tl.load(pointers, mask, other=0), SUM_TYPE), ACCUMULATOR)
    result = tl.sum(total, 1)
    if SCALED:
        result *= scale.to(ACCUMULATOR)
    if FUNCTION is not None:
        sums = cast(result, STORED)
        result = combine(
            sums, None, real, integer, real_alpha, integer_alpha, FUNCTION, IS_REAL, COMMON, COMPUTE
        )
    tl.store(out + part * kept + position, cast(result, out.dtype.element_ty), position < kept)


def sum_into(out: Tensor, x: Tensor, dims: Sequence[int], scale: float | None = None) -> None:
    """Writes to contiguous `out` the sum of `x` over `dims`, in out's dtype, times `scale`."""
    if out.numel() != 0:
        _pass(out, x, dims, scale, is_first=True)


def _pass(out: Tensor, x: Tensor, dims: Sequence[int], scale: float | None, is_first: bool) -> None:
    dtype = out.dtype if is_first else x.dtype  # The second pass adds up partial sums as they are.
    kept_axes = merged_axes([x], [dim for dim in reversed(range(x.ndim)) if dim not in dims])
    summed_axes = merged_axes([x], innermost_first(x, dims))
    kept, summed = (math.prod(axis.size for axis in axes) for axes in (kept_axes, summed_axes))
    least_kept = 1
    if peek(kept_axes[0].strides[0]) == 1:
        # Take the widest tile that still fills the GPU, so that each thread sums its own columns.
        wide = triton.next_power_of_2(kept) // _BLOCKS_TO_FILL_A_GPU
        least_kept = min(max(wide, _KEPT_WHEN_INNERMOST), _TILE // 2)
    tile_kept = min(_fitting_tile(kept), max(_TILE // _fitting_tile(summed), least_kept))
    tile_summed = _TILE // tile_kept
    blocks = triton.cdiv(kept, tile_kept)
    parts_to_fill = triton.cdiv(_BLOCKS_TO_FILL_A_GPU, blocks)
    parts = min(parts_to_fill, summed // (tile_summed * _TILES_WORTH_A_BLOCK))
    is_split = is_first and parts > 1

    accumulator = torch.int64
    if dtype.is_floating_point:
        accumulator = torch.float64 if dtype == torch.float64 else torch.float32
    target = out.new_empty((parts, kept), dtype=accumulator) if is_split else out
    is_scaled = scale is not None and not is_split
    sum_step[(blocks, parts if is_split else 1)](
        target,
        x,
        scale if is_scaled else 0.0,
        kept,
        tuple(axis.size for axis in kept_axes),
        tuple(axis.strides[0] for axis in kept_axes),
        summed,
        tuple(axis.size for axis in summed_axes),
        tuple(axis.strides[0] for axis in summed_axes),
        SCALED=is_scaled,
        SUM_TYPE=TRITON_TYPES[dtype],
        ACCUMULATOR=TRITON_TYPES[accumulator],
        KEPT=tile_kept,
        SUMMED=tile_summed,
        num_warps=8,
        **OPTIONS,
    )
    if is_split:
        _pass(out, target, [0], scale, is_first=False)


def _fitting_tile(size: Int) -> Int:
    return min(triton.next_power_of_2(max(size, 1)), _TILE)
