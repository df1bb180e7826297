"""A plan's view of a tensor, in torch operations that autograd and torch.compile follow."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...compat import torch_api
from ...errors import TraceError


def restride(
    source: Any,
    shape: Sequence[Any],
    strides: Sequence[Any],
    dtype: Any,
    byte_offset: Any,
    covers: bool,
    is_fresh: bool,
) -> Any:
    """`byte_offset` counts from the first element of `source`. `covers` says that the view has each
    of its elements once, and `is_fresh` that it is an operator's output."""
    offset, changes_dtype = byte_offset // dtype.itemsize, dtype != source.dtype
    if not torch.compiler.is_dynamo_compiling() and type(source) in (
        torch.Tensor,
        torch.nn.Parameter,
    ):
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
    source: Any, shape: Sequence[Any], strides: Sequence[Any], dtype: Any, offset: Any, covers: bool
) -> Any:
    """None if no chain of plain views leads there."""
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
        if not part.is_contiguous():
            return None
        part = _sliced(part, [shape[d] for d in moving], [strides[d] for d in moving], offset)
        if part is None:
            return None
    part = part.view([shape[dim] if dim in moving else 1 for dim in order])
    return part.permute([order.index(dim) for dim in range(len(order))]).expand(shape)


def _sliced(flat: Any, shape: list[Any], strides: list[Any], offset: Any) -> Any:
    """`flat` folded so that each stride is an axis, and narrowed along each."""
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


def _surely(condition: Any) -> bool:
    """False also where it depends on data, as the length of x[mask] does."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # It brings in SymPy.

    return bool(guard_or_false(condition))


def _is_inner(stride: Any, other: Any) -> bool:
    """Where data decides whether two strides are equal, the one that divides the other is inner."""
    if _surely(stride < other) or _surely(stride >= other):
        return bool(stride < other)
    if _surely(stride == 0) or _surely(other % stride == 0):
        return True
    return False if _surely(stride % other == 0) else bool(stride < other)


def _outermost_first(strides: Sequence[Any]) -> list[int]:
    """By insertion, because torch.compile cannot call sorted() on symbolic numbers."""
    order: list[int] = []
    for dim, stride in enumerate(strides):
        place = len(order)
        while place > 0 and _is_inner(strides[order[place - 1]], stride):
            place -= 1
        order.insert(place, dim)
    return order
