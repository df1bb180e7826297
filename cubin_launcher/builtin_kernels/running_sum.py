"""Running sums along one dimension. For a long one, a first pass finds the totals of its parts."""

from __future__ import annotations

import functools
import math

import triton
import triton.language as tl
from torch import Tensor

from .arithmetic import OPTIONS
from .casts import cast
from .indexing import Strided, merged_axes, offsets
from .reduction import accumulator_for, tiling_for
from .terms import TRITON_TYPES

# A first pass reads the input once more, which pays only if the GPU would otherwise be mostly idle.
_PARTS_WORTH_A_PASS = 8
# A scan needs many registers for each element, so with a sum's tiles too few blocks would fit.
_TILE = 1024
_BLOCKS_TO_FILL_A_GPU = 2048


@triton.jit(do_not_specialize=["tiles_in_part"])
def running_sum_step(  # type: ignore[no-untyped-def]  # Triton reads annotations as argument types.
    out,
    x,
    totals,
    kept,
    kept_sizes,
    x_strides,
    out_strides,
    length,
    x_stride,
    out_stride,
    tiles_in_part,
    TERM_TYPE: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    KEPT: tl.constexpr,
    SUMMED: tl.constexpr,
):
    """Block (i, part) has KEPT of the sums, along one part of their length.

    With no `out` it writes their totals. Otherwise it starts from the totals of the parts before.
    """
    part = tl.program_id(1).to(tl.int64)
    if out is None:  # Going backwards leaves in the cache what the second pass reads first.
        part = tl.num_programs(1) - 1 - part
    position = tl.program_id(0).to(tl.int64) * KEPT + tl.arange(0, KEPT)
    is_kept = (position < kept)[:, None]
    lane = tl.arange(0, SUMMED)[None, :]
    # No loop sums up what it has just loaded, on which a pass of Triton 3.6 fails.
    gathered = tl.zeros((KEPT, SUMMED), ACCUMULATOR)
    if out is not None and totals is not None:
        for first in range(0, part, SUMMED):
            pointers = totals + (first + lane) * kept + position[:, None]
            gathered += tl.load(pointers, is_kept & (first + lane < part), other=0)
    so_far = tl.sum(gathered, 1)

    starts = x + offsets(position, kept_sizes, x_strides)[:, None]
    tiles = (length - 1) // SUMMED + 1  # cdiv could overflow.
    for tile in range(part * tiles_in_part, tl.minimum((part + 1) * tiles_in_part, tiles)):
        index = tile * SUMMED + lane
        mask = is_kept & (index < length)
        terms = tl.load(starts + index * x_stride, mask, other=0)
        terms = cast(cast(terms, TERM_TYPE), ACCUMULATOR)
        if out is None:
            gathered += terms
        else:
            sums = so_far[:, None] + tl.cumsum(terms, 1)
            targets = out + offsets(position, kept_sizes, out_strides)[:, None]
            tl.store(targets + index * out_stride, cast(sums, TERM_TYPE), mask)
            so_far = tl.sum(tl.where(lane == SUMMED - 1, sums, 0), 1)
    if out is None:
        tl.store(totals + part * kept + position, tl.sum(gathered, 1), position < kept)


def running_sum_into(out: Tensor, x: Tensor, dim: int) -> None:
    """Writes to `out` the running sum of `x` along `dim`, in out's dtype."""
    if out.numel() == 0:
        return
    both = [Strided(each.shape, each.stride()) for each in (x, out)]
    axes = merged_axes(both, [other for other in reversed(range(x.ndim)) if other != dim])
    kept, length = math.prod(axis.size for axis in axes), x.shape[dim]
    tiling = tiling_for(axes, length, _TILE, _BLOCKS_TO_FILL_A_GPU)
    accumulator = accumulator_for(out.dtype)
    is_split = tiling.parts >= _PARTS_WORTH_A_PASS
    parts = tiling.parts if is_split else 1
    launch = functools.partial(
        running_sum_step[(tiling.blocks, parts)],
        x=x,
        totals=out.new_empty((parts, kept), dtype=accumulator) if is_split else None,
        kept=kept,
        kept_sizes=tuple(axis.size for axis in axes),
        x_strides=tuple(axis.strides[0] for axis in axes),
        out_strides=tuple(axis.strides[1] for axis in axes),
        length=length,
        x_stride=x.stride(dim),
        out_stride=out.stride(dim),
        tiles_in_part=triton.cdiv(triton.cdiv(length, tiling.reduced), parts),
        TERM_TYPE=TRITON_TYPES[out.dtype],
        ACCUMULATOR=TRITON_TYPES[accumulator],
        KEPT=tiling.kept,
        SUMMED=tiling.reduced,
        **OPTIONS,
    )
    if is_split:
        launch(None)
    launch(out)
