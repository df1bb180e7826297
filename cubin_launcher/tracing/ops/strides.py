"""The strides that eager torch gives a new tensor, from those of the tensors it is made from."""

from collections.abc import Sequence

import torch

from ...plan.views import View, dense_strides
from ...symbolic.numbers import Int
from .geometry import expanded, is_row_major

Format = torch.memory_format | None

_CHANNELS_LAST = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}


def format_order(memory_format: Format, rank: int) -> Sequence[int] | None:
    """Returns the dimensions from the outermost, or None if the format is not for this rank."""
    order = _CHANNELS_LAST.get(memory_format or torch.contiguous_format, range(rank))
    return order if len(order) == rank else None


def for_format(shape: Sequence[Int], memory_format: Format) -> tuple[Int, ...]:
    order = format_order(memory_format, len(shape))
    if order is None:
        raise RuntimeError(f"{memory_format} is not a format for tensors of rank {len(shape)}")
    return dense_strides(shape, order)


def suggested_format(view: View) -> torch.memory_format:
    """Returns the format that torch takes a tensor to be in, though it need not be dense."""
    for memory_format, order in _CHANNELS_LAST.items():
        if len(order) == view.rank and not is_row_major(view) and _rises_along(view, order[::-1]):
            return memory_format
    return torch.contiguous_format


def _rises_along(view: View, dims: Sequence[int]) -> bool:
    least, channel_stride = 0, view.strides[dims[0]]
    if channel_stride == 0 or view.is_empty():
        return False
    for dim in dims:
        if view.strides[dim] < least or (dim == 0 and least == channel_stride):
            return False
        least = view.strides[dim] * view.shape[dim]
    return True


def is_dense(view: View) -> bool:
    """Whether the view is contiguous in some order of its dimensions."""
    if view.is_contiguous():
        return True
    return view.is_contiguous(sorted(range(view.rank), key=lambda dim: -view.strides[dim]))


def like(view: View, memory_format: Format) -> tuple[Int, ...]:
    """Returns the strides that empty_like, clone and to give their result."""
    if memory_format not in (None, torch.preserve_format):
        return for_format(view.shape, memory_format)
    if is_dense(view):
        return view.strides
    return dense_strides(view.shape, _memory_order(view.shape, [view.strides]))


def for_elementwise(
    shape: tuple[Int, ...], views: Sequence[View], with_scalar: bool
) -> tuple[Int, ...]:
    if all(is_row_major(view) and not view.is_empty() for view in views):
        return dense_strides(shape)
    if not with_scalar and all(view.shape == shape for view in views):
        for memory_format in (torch.contiguous_format, torch.channels_last):
            order = format_order(memory_format, len(shape))
            if order is not None and all(view.is_contiguous(order) for view in views):
                return dense_strides(shape, order)
        if all(is_dense(view) and view.strides == views[0].strides for view in views):
            return views[0].strides

    padded = [
        (0,) * (len(shape) - view.rank) + expanded(view, shape[len(shape) - view.rank :]).strides
        for view in views
    ]
    order = _memory_order(shape, padded)
    if order == sorted(order):
        return dense_strides(shape)
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):  # Unlike dense_strides, a size of 0 counts as 0 here.
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _memory_order(shape: Sequence[Int], operands: Sequence[Sequence[Int]]) -> list[int]:
    """Sorts the dimensions from the outermost by torch's insertion sort, which skips 0 strides."""

    def belongs_outside(a: int, b: int) -> bool | None:
        for strides in operands:
            if strides[a] == 0 or strides[b] == 0:
                continue
            if strides[a] != strides[b]:
                return bool(strides[a] > strides[b])
            if shape[a] > shape[b]:
                return True
        return None

    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            verdict = belongs_outside(order[earlier], order[moving])
            if verdict:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
            elif verdict is not None:
                break
    return order[::-1]
