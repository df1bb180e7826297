"""Walking strided tensors of any rank with one flat index."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import triton
import triton.language as tl

from ..symbolic.numbers import Int, always_equal, apply, larger, peek


class Layout(Protocol):
    @property
    def shape(self) -> Sequence[Int]: ...

    @property
    def strides(self) -> Sequence[Int]: ...


class Strided(NamedTuple):
    shape: Sequence[Int]
    strides: Sequence[Int]


class Axis(NamedTuple):
    size: Int
    strides: tuple[Int, ...]  # One for each tensor.


def power_of_2_from(size: Int) -> Int:
    return apply("next_power_of_2", size)


def innermost_first(tensor: Layout, dims: Iterable[int]) -> list[int]:
    """Sorts `dims` by this call's strides. Any order is right, so this records no guard."""
    return sorted(dims, key=lambda dim: (abs(peek(tensor.strides[dim])), -dim))


def merged_axes(tensors: Sequence[Layout], dims: Sequence[int]) -> list[Axis]:
    """Merges `dims`, innermost first, into the fewest axes (at least one) that suit every call."""
    axes: list[Axis] = []
    padded = 1  # The last axis's size as in torch's strides, where 0 counts as 1.
    for dim in dims:
        size, strides = tensors[0].shape[dim], tuple(tensor.strides[dim] for tensor in tensors)
        if always_equal(size, 1):
            continue
        if axes and all(
            always_equal(stride, step * axes[-1].size) or always_equal(stride, step * padded)
            for stride, step in zip(strides, axes[-1].strides, strict=True)
        ):
            axes[-1] = Axis(axes[-1].size * size, axes[-1].strides)
            padded *= larger(size, 1)
        else:
            axes.append(Axis(size, strides))
            padded = larger(size, 1)
    return axes or [Axis(1, (0,) * len(tensors))]


@triton.jit
def offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Returns the offsets of the elements at a flat `index`. The innermost axis comes first."""
    result = tl.zeros_like(index)
    for axis in tl.static_range(len(sizes) - 1):
        result += index % sizes[axis] * strides[axis]
        index //= sizes[axis]
    return result + index * strides[len(sizes) - 1]
