"""The kernel of every elementwise step, over any strides, and its launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ..lowering.triton_call import TritonCall
from ..plan.views import View
from ..symbolic.numbers import Int, always_equal, cdiv, peek, smaller
from .arithmetic import OPTIONS, compute
from .casts import cast
from .indexing import Axis, innermost_first, merged_axes, offsets, power_of_2_from
from .programs import Program, field, length_of
from .terms import Step, Walked

_TILE = 2048
_TRANSPOSED_COLUMNS = 64
# Such a division branches, so a thread cannot overlap its elements. More threads hide the waits.
_WARPS_FOR_DIVISION = 8


@triton.jit
def _tile_indices(  # type: ignore[no-untyped-def]  # Triton reads annotations as argument types.
    tile, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    tiles_in_row = (columns - 1) // COLUMNS + 1  # cdiv could overflow.
    row = (tile // tiles_in_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tile % tiles_in_row).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    return row[:, None], column[None, :], (row < rows)[:, None], (column < columns)[None, :]


@triton.jit
def _locate(tile, row_sizes, strides, AT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the offsets and the mask of tensor AT in a tile.

    Its strides are one for the columns and one for each size of the rows. They are None where it is
    broadcast, and the result then has a single column or row.
    """
    row, column, has_row, has_column = tile
    count: tl.constexpr = len(row_sizes) + 1
    own = strides[AT * count : (AT + 1) * count]
    if own[0] is None and own[1] is None:
        result = tl.zeros((1, 1), tl.int64), tl.full((1, 1), True, tl.int1)
    elif own[0] is None:
        result = offsets(row, row_sizes, own[1:]), has_row
    elif own[1] is None:
        result = column * own[0], has_column
    else:
        result = offsets(row, row_sizes, own[1:]) + column * own[0], has_row & has_column
    return result


@triton.jit
def _next_value(  # type: ignore[no-untyped-def]
    values, tile, tensors, row_sizes, strides, gather_strides, words,
    PROGRAM: tl.constexpr, AT: tl.constexpr,
):  # fmt: skip
    NAME: tl.constexpr = field(PROGRAM, AT, 0)
    A: tl.constexpr = field(PROGRAM, AT, 1)
    B: tl.constexpr = field(PROGRAM, AT, 2)
    C: tl.constexpr = field(PROGRAM, AT, 3)
    if NAME == "load":
        where, mask = _locate(tile, row_sizes, strides, A)
        value = tl.load(tensors[A] + where, mask)
    elif NAME == "position":
        value, _ = _locate(tile, row_sizes, strides, A)
    elif NAME == "check":
        is_valid = (values[A] >= 0) & (values[A] < values[B])
        tl.device_assert(is_valid | ~(tile[2] & tile[3]), "index out of bounds")
        value = tl.where(is_valid, values[A], 0)
    elif NAME == "offset":
        value = values[A] * gather_strides[B]
        if C is not None:
            value += values[C]
    elif NAME == "gather":
        where, mask = _locate(tile, row_sizes, strides, A)
        where, mask = tl.broadcast(where + values[B], mask)
        value = tl.load(tensors[A] + where, mask)
    else:
        value = compute(values, words, PROGRAM, AT)
    return value


@triton.jit
def elementwise_step(  # type: ignore[no-untyped-def]
    tensors,
    rows,
    columns,
    row_sizes,
    strides,
    gather_strides,
    words,
    PROGRAM: tl.constexpr,
    STORED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Runs PROGRAM on one tile. STORED says which value each of the first tensors gets."""
    tile = _tile_indices(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    values: tl.tuple = ()
    for i in tl.static_range(length_of(PROGRAM)):
        values += (
            _next_value(
                values, tile, tensors, row_sizes, strides, gather_strides, words, PROGRAM, i
            ),
        )
    for i in tl.static_range(len(STORED)):
        where, mask = _locate(tile, row_sizes, strides, i)
        tl.store(tensors[i] + where, values[STORED[i]], mask)


@triton.jit
def _copy_tile(  # type: ignore[no-untyped-def]
    block, tensors, rows, columns, row_sizes, strides, ROWS, COLUMNS
):
    tile = _tile_indices(block, rows, columns, ROWS, COLUMNS)
    source, has_source = _locate(tile, row_sizes, strides, 1)
    target, mask = _locate(tile, row_sizes, strides, 0)
    value = tl.load(tensors[1] + source, has_source)
    tl.store(tensors[0] + target, cast(value, tensors[0].dtype.element_ty), mask)


# Each copy is not one tuple, because Triton 3.6 loses a stride of 1 in a tuple inside a tuple.
@triton.jit(do_not_specialize=["tiles"])
def two_copies(  # type: ignore[no-untyped-def]
    tiles,
    tensors, rows, columns, row_sizes, strides,
    tensors2, rows2, columns2, row_sizes2, strides2,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Makes the first copy in the first `tiles` blocks, and the second copy in the rest."""
    block = tl.program_id(0)
    if block < tiles:
        _copy_tile(block, tensors, rows, columns, row_sizes, strides, ROWS, COLUMNS)
    else:
        _copy_tile(block - tiles, tensors2, rows2, columns2, row_sizes2, strides2, ROWS, COLUMNS)


class Walk(NamedTuple):
    """How a step's elements are dealt out to tiles. The first five fields are the kernel's."""

    tensors: tuple[View | None, ...]
    rows: Int
    columns: Int
    row_sizes: tuple[Int, ...]
    strides: tuple[Int | None, ...]
    tile_columns: Int

    @property
    def tile(self) -> dict[str, Int]:
        return {"ROWS": _TILE // self.tile_columns, "COLUMNS": self.tile_columns}

    def count_tiles(self, tile: dict[str, Int]) -> Int:
        return cdiv(self.rows, tile["ROWS"]) * cdiv(self.columns, tile["COLUMNS"])


@dataclass(frozen=True, kw_only=True)
class StepCall(TritonCall):
    """A launch of `elementwise_step`, with what it takes to merge it into another."""

    step: Step
    walk: Walk


def call_for(step: Step) -> StepCall:
    """Returns the launch of a step, whose shape must not be empty."""
    program = Program(step)
    walk = _walk(program.walked, len(step.stores))
    args = (*walk[:5], tuple(program.gather_strides) or None, program.words)
    kwargs = {"PROGRAM": program.text, "STORED": program.stored, **walk.tile, **OPTIONS}
    if program.has("check"):
        kwargs["debug"] = True  # Triton leaves assertions out otherwise.
    if program.has("floor_divide", "remainder"):
        kwargs["num_warps"] = _WARPS_FOR_DIVISION
    grid = (walk.count_tiles(walk.tile),)
    return StepCall(elementwise_step, grid, args, kwargs, step=step, walk=walk)


def _walk(walked: Sequence[Walked], stored: int) -> Walk:
    inner, *outer = merged_axes(walked, innermost_first(walked[0], range(len(walked[0].shape))))
    tile_columns = smaller(power_of_2_from(inner.size), _TILE) if outer else _TILE
    if (across := _fastest_other_axis(walked, inner, outer)) is not None:
        outer.insert(0, outer.pop(across))
        tile_columns = smaller(tile_columns, _TRANSPOSED_COLUMNS)
    outer = outer or [Axis(1, (0,) * len(walked))]

    strides: list[Int | None] = []
    for at in range(len(walked)):
        for axes in ([inner], outer):
            own = [axis.strides[at] for axis in axes]
            is_broadcast = at >= stored and all(always_equal(stride, 0) for stride in own)
            strides += [None] * len(own) if is_broadcast else own
    tensors = tuple(each if isinstance(each, View) else None for each in walked)
    sizes = tuple(axis.size for axis in outer)
    return Walk(tensors, math.prod(sizes), inner.size, sizes, tuple(strides), tile_columns)


def _fastest_other_axis(walked: Sequence[Walked], inner: Axis, outer: list[Axis]) -> int | None:
    """Finds an outer axis along which a tensor is contiguous, if its inner axis is strided."""
    for at in range(1, len(walked)):
        if abs(peek(inner.strides[at])) > 1:
            for index, axis in enumerate(outer):
                if peek(axis.strides[at]) == 1:
                    return index
    return None
