"""A plan's view of a tensor, in torch operations that autograd and torch.compile follow."""

import math
from collections.abc import Sequence

import torch

from ...compat import torch_api
from ...errors import TraceError
from ...symbolic.numbers import Int

_REAL_TENSORS = (torch.Tensor, torch.nn.Parameter)


def restride(
    source: torch.Tensor,
    shape: Sequence[Int],
    strides: Sequence[Int],
    dtype: torch.dtype,
    byte_offset: Int,
    covers: bool,
    is_fresh: bool,
) -> torch.Tensor:
    """Returns a view that starts `byte_offset` after the first element of `source`. `covers` says
    that it has each element once, and `is_fresh` that `source` is an operator's output."""
    offset, changes_dtype = byte_offset // dtype.itemsize, dtype != source.dtype
    if not torch.compiler.is_dynamo_compiling() and type(source) in _REAL_TENSORS:
        if changes_dtype:
            return torch_api.view_of(source, tuple(shape), tuple(strides), dtype, byte_offset)
        return source.as_strided(shape, strides, source.storage_offset() + offset)

    # Inductor lowers as_strided correctly only for a whole buffer, with the offset spelled out.
    view = _by_reshaping(source, shape, strides, dtype, offset, covers)
    if view is None and is_fresh and not changes_dtype:
        view = source.as_strided(shape, strides, offset)
    if view is None:
        raise TraceError(
            "under torch.compile, a result must be a reshape, permutation or slice of its tensor, "
            "got another kind of view; return a .clone() of it"
        )
    # A graph would rebuild such a view from its base, in the base's dtype.
    return view.clone() if changes_dtype else view


def _by_reshaping(
    source: torch.Tensor,
    shape: Sequence[Int],
    strides: Sequence[Int],
    dtype: torch.dtype,
    offset: Int,
    covers: bool,
) -> torch.Tensor | None:
    """Makes the view by permuting, reshaping and slicing. Returns None if that is impossible."""
    if _surely(math.prod(shape) == 0):
        return source.new_empty(shape, dtype=dtype)
    order = _outermost_first(strides)
    is_still = [
        _surely(size == 1) or (not covers and _surely(stride == 0))
        for size, stride in zip(shape, strides, strict=True)
    ]
    moving = [dim for dim in order if not is_still[dim]]
    part = source.permute(_outermost_first(source.stride()))
    if part.is_contiguous():
        part = part.view(-1)
    part = part.view(dtype) if dtype != source.dtype else part
    if not covers:
        sliced = _sliced(part, [shape[d] for d in moving], [strides[d] for d in moving], offset)
        if sliced is None:
            return None
        part = sliced
    part = part.view([shape[dim] if dim in moving else 1 for dim in order])
    return part.permute([order.index(dim) for dim in range(len(order))]).expand(shape)


def _sliced(
    flat: torch.Tensor, shape: list[Int], strides: list[Int], offset: Int
) -> torch.Tensor | None:
    """Folds `flat` into one axis for each stride and narrows each. Returns None if it cannot."""
    if not flat.is_contiguous():
        return None
    outer = [flat.shape[0], *strides]
    for span, step in zip(outer, strides, strict=False):
        if not (_surely(step != 0) and _surely(span % step == 0)):
            return None
    part = flat.view([span // step for span, step in zip(outer, [*strides, 1], strict=True)])
    for dim, (size, step) in enumerate(zip([*shape, 1], [*strides, 1], strict=True)):
        start = (offset % outer[dim] if dim else offset) // step
        if not _surely(start + size <= part.shape[dim]):
            return None
        part = part.narrow(dim, start, size)
    return part


def _surely(condition: bool) -> bool:
    """Returns the condition, or False if it depends on data, as the length of x[mask] does."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # It brings in SymPy.

    return bool(guard_or_false(condition))


def _is_inner(stride: Int, other: Int) -> bool:
    """Where data decides whether two strides are equal, the one that divides the other is inner."""
    if _surely(stride < other) or _surely(stride >= other):
        return bool(stride < other)
    if _surely(stride == 0) or _surely(other % stride == 0):
        return True
    return False if _surely(stride % other == 0) else bool(stride < other)


def _outermost_first(strides: Sequence[Int]) -> list[int]:
    """Sorts the axes by insertion: torch.compile cannot call sorted() on symbolic numbers."""
    order: list[int] = []
    for dim, stride in enumerate(strides):
        place = len(order)
        while place > 0 and _is_inner(strides[order[place - 1]], stride):
            place -= 1
        order.insert(place, dim)
    return order
