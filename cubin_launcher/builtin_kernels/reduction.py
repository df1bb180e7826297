"""Sums and extremes over any dimensions. Long ones take two passes; neither uses atomics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..symbolic.numbers import Int, peek
from .arithmetic import OPTIONS, compute, maximum, minimum
from .casts import cast
from .indexing import Axis, Strided, innermost_first, merged_axes, offsets
from .programs import length_of
from .terms import TRITON_TYPES, widened

_TILE = 4096
_KEPT_WHEN_INNERMOST = 128
_BLOCKS_TO_FILL_A_GPU = 1024
_TILES_WORTH_A_BLOCK = 4


@triton.constexpr_function
def _neutral(operation: str, dtype: tl.dtype) -> float:
    if operation == "sum":
        return 0
    if dtype.is_floating():
        return -math.inf if operation == "amax" else math.inf
    return int(dtype.get_int_min_value() if operation == "amax" else dtype.get_int_max_value())


@triton.jit
def reduction_step(  # type: ignore[no-untyped-def]  # Triton reads annotations as argument types.
    out,
    x,
    scale: tl.float64,
    kept,
    kept_sizes,
    kept_strides,
    reduced,
    reduced_sizes,
    reduced_strides,
    OPERATION: tl.constexpr,
    SCALED: tl.constexpr,
    TERM_TYPE: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    KEPT: tl.constexpr,
    REDUCED: tl.constexpr,
    words=None,
    PROGRAM: tl.constexpr = None,
    READ_AS: tl.constexpr = None,
):
    """Block (i, part) writes out[part, i * KEPT : (i + 1) * KEPT].

    The parameters with defaults are those of an elementwise step that was fused into this one.
    """
    part = tl.program_id(1).to(tl.int64)
    position = tl.program_id(0).to(tl.int64) * KEPT + tl.arange(0, KEPT)
    starts = x + offsets(position, kept_sizes, kept_strides)
    total = tl.full((KEPT, REDUCED), _neutral(OPERATION, ACCUMULATOR), ACCUMULATOR)
    tiles = (reduced - 1) // REDUCED + 1  # cdiv could overflow.
    for tile in range(part, tiles, tl.num_programs(1)):
        index = tile * REDUCED + tl.arange(0, REDUCED)
        pointers = starts[:, None] + offsets(index, reduced_sizes, reduced_strides)[None, :]
        mask = (position < kept)[:, None] & (index < reduced)[None, :]
        terms = cast(cast(tl.load(pointers, mask, other=0), TERM_TYPE), ACCUMULATOR)
        if OPERATION == "sum":
            total += terms
        elif OPERATION == "amax":
            total = tl.where(mask, maximum(total, terms), total)
        else:
            total = tl.where(mask, minimum(total, terms), total)
    if OPERATION == "sum":
        result = tl.sum(total, 1)
    elif OPERATION == "amax":
        result = tl.reduce(total, 1, maximum)
    else:
        result = tl.reduce(total, 1, minimum)
    if SCALED:
        result *= scale.to(ACCUMULATOR)
    if PROGRAM is not None:
        values: tl.tuple = (cast(result, READ_AS),)
        for i in tl.static_range(length_of(PROGRAM)):
            values += (compute(values, words, PROGRAM, i),)
        result = values[len(values) - 1]
    tl.store(out + part * kept + position, cast(result, out.dtype.element_ty), position < kept)


class Tiling(NamedTuple):
    kept: Int  # A tile's size in each direction.
    reduced: Int
    blocks: Int  # Across the kept elements.
    parts: Int  # How many blocks it would pay to share each of those among.


def tiling_for(
    kept_axes: Sequence[Axis],
    reduced: Int,
    tile: int = _TILE,
    blocks_to_fill: int = _BLOCKS_TO_FILL_A_GPU,
) -> Tiling:
    def fitting(size: Int) -> Int:
        return min(triton.next_power_of_2(max(size, 1)), tile)

    kept, least_kept = math.prod(axis.size for axis in kept_axes), 1
    if peek(kept_axes[0].strides[0]) == 1:
        # Take the widest tile that still fills the GPU, so that each thread has its own columns.
        wide = triton.next_power_of_2(kept) // blocks_to_fill
        least_kept = min(max(wide, _KEPT_WHEN_INNERMOST), tile // 2)
    tile_kept = min(fitting(kept), max(tile // fitting(reduced), least_kept))
    tile_reduced, blocks = tile // tile_kept, triton.cdiv(kept, tile_kept)
    parts_to_fill = triton.cdiv(blocks_to_fill, blocks)
    parts = min(parts_to_fill, reduced // (tile_reduced * _TILES_WORTH_A_BLOCK))
    return Tiling(tile_kept, tile_reduced, blocks, parts)


def accumulator_for(dtype: torch.dtype) -> torch.dtype:
    """An integer that wraps around in 32 bits ends with the same low bits as in fewer."""
    if dtype.is_floating_point:
        return widened(dtype)
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def reduce_into(
    operation: str, out: Tensor, x: Tensor, dims: Sequence[int], scale: float | None = None
) -> None:
    """Writes to contiguous `out` the "sum", "amax" or "amin" of `x` over `dims`, in out's dtype and
    times `scale`."""
    if out.numel() != 0:
        _pass(operation, out, x, dims, scale, is_first=True)


def _pass(
    operation: str, out: Tensor, x: Tensor, dims: Sequence[int], scale: float | None, is_first: bool
) -> None:
    dtype = out.dtype if is_first else x.dtype  # The second pass takes partial results as they are.
    source = Strided(x.shape, x.stride())
    kept_axes = merged_axes([source], [dim for dim in reversed(range(x.ndim)) if dim not in dims])
    reduced_axes = merged_axes([source], innermost_first(source, dims))
    kept, reduced = (math.prod(axis.size for axis in axes) for axes in (kept_axes, reduced_axes))
    tiling, accumulator = tiling_for(kept_axes, reduced), accumulator_for(dtype)
    if operation == "sum" and dtype == torch.bool:
        accumulator = torch.int64  # A count of 2^32 must not look like none.
    is_split = is_first and tiling.parts > 1
    target = out.new_empty((tiling.parts, kept), dtype=accumulator) if is_split else out
    is_scaled = scale is not None and not is_split
    reduction_step[(tiling.blocks, tiling.parts if is_split else 1)](
        target,
        x,
        scale if is_scaled else 0.0,
        kept,
        tuple(axis.size for axis in kept_axes),
        tuple(axis.strides[0] for axis in kept_axes),
        reduced,
        tuple(axis.size for axis in reduced_axes),
        tuple(axis.strides[0] for axis in reduced_axes),
        OPERATION=operation,
        SCALED=is_scaled,
        TERM_TYPE=TRITON_TYPES[dtype],
        ACCUMULATOR=TRITON_TYPES[accumulator],
        KEPT=tiling.kept,
        REDUCED=tiling.reduced,
        num_warps=8,
        **OPTIONS,
    )
    if is_split:
        _pass(operation, out, target, [0], scale, is_first=False)
