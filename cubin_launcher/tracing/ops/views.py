"""Torch's view operations on traced tensors."""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat import torch_api
from ...plan.views import View
from ...symbolic.numbers import Int, cdiv, larger, peek, pin
from ...symbolic.scope import refuse
from ..tensor import LAUNCH_DIRECTLY, TracedTensor, alias, operation, sizes_from, view_of
from . import geometry, queries
from .geometry import Ints, shown, wrap_dim


@operation("view")
def _view(
    x: Tensor, *sizes: object, size: Ints | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    view = view_of(x)
    if dtype is None and len(sizes) == 1 and isinstance(sizes[0], torch.dtype):
        dtype = sizes[0]
    if dtype is not None:
        target = torch_api.dtype_of(dtype)
        return alias(x, geometry.retyped(view, target), detach=target != view.dtype)
    shape = geometry.infer_shape(sizes_from(sizes, size), view.numel())
    if result := geometry.reshaped(view, shape):
        return alias(x, result)
    raise RuntimeError(
        f"view size {shown(shape)} is not compatible with the tensor's size {shown(view.shape)} "
        f"and stride {shown(view.strides)}; use .reshape(...) instead"
    )


@operation("reshape")
def _reshape(x: Tensor, *sizes: Ints, shape: Ints | None = None) -> Tensor:
    shape = geometry.infer_shape(sizes_from(sizes, shape), view_of(x).numel())
    if result := geometry.reshaped(view_of(x), shape):
        return alias(x, result)
    return x.clone(memory_format=torch.contiguous_format).view(shape)


operation("view_as")(lambda x, other: x.view(other.shape))
operation("reshape_as")(lambda x, other: x.reshape(other.shape))
operation("expand_as")(lambda x, other: x.expand(other.shape))
operation("ravel")(lambda x: x.contiguous().view(-1))


@operation("flatten")
def _flatten(x: Tensor, start_dim: Int = 0, end_dim: Int = -1) -> Tensor:
    shape = view_of(x).shape
    start, end = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape))
    if start > end:
        raise RuntimeError("flatten(): start_dim cannot come after end_dim")
    if shape and start == end:
        return x
    return _reshape(x, *shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


@operation("unflatten")
def _unflatten(x: Tensor, dim: Int, sizes: Sequence[Int]) -> Tensor:
    shape = view_of(x).shape
    dim = wrap_dim(dim, len(shape))
    return _view(x, *shape[:dim], *geometry.infer_shape(sizes, shape[dim]), *shape[dim + 1 :])


@operation("squeeze")
def _squeeze(x: Tensor, *dims: Ints, dim: Ints | None = None) -> Tensor:
    view = view_of(x)
    given = dims if dim is None else (dim,)
    chosen = [wrap_dim(d, view.rank) for d in sizes_from(given)] if given else range(view.rank)
    kept = [d for d in range(view.rank) if d not in chosen or view.shape[d] != 1]
    return alias(x, geometry.permuted(view, kept))


@operation("unsqueeze")
def _unsqueeze(x: Tensor, dim: Int) -> Tensor:
    return alias(x, geometry.unsqueezed(view_of(x), wrap_dim(dim, view_of(x).rank + 1)))


@operation("permute")
def _permute(x: Tensor, *order: Ints, dims: Ints | None = None) -> Tensor:
    rank = view_of(x).rank
    dims = [wrap_dim(dim, rank) for dim in sizes_from(order, dims)]
    if sorted(dims) != list(range(rank)):
        raise RuntimeError(f"permute(): {dims} is not an order of {rank} dimensions")
    return alias(x, geometry.permuted(view_of(x), dims))


@operation("transpose", "swapdims", "swapaxes")
def _transpose(x: Tensor, dim0: Int, dim1: Int) -> Tensor:
    rank = view_of(x).rank
    a, b = wrap_dim(dim0, rank), wrap_dim(dim1, rank)
    return _permute(x, [{a: b, b: a}.get(dim, dim) for dim in range(rank)])


@operation("movedim", "moveaxis")
def _movedim(x: Tensor, source: Ints, destination: Ints) -> Tensor:
    rank = view_of(x).rank
    sources = [wrap_dim(dim, rank) for dim in sizes_from((source,))]
    targets = [wrap_dim(dim, rank) for dim in sizes_from((destination,))]
    placed = dict(zip(targets, sources, strict=True))
    others = (dim for dim in range(rank) if dim not in sources)
    return _permute(x, [placed[dim] if dim in placed else next(others) for dim in range(rank)])


@operation("t")
def _t(x: Tensor) -> Tensor:
    if view_of(x).rank > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, got {view_of(x).rank}")
    return x.T


operation("T")(lambda x: _permute(x, list(reversed(range(x.ndim)))))
operation("mT")(lambda x: _transpose(x, -2, -1) if x.ndim else x)


@operation("expand", "broadcast_to")
def _expand(x: Tensor, *sizes: Ints, size: Ints | None = None) -> Tensor:
    return alias(x, geometry.expanded(view_of(x), sizes_from(sizes, size)))


def _axis(x: Tensor, dim: Int) -> int:
    if view_of(x).rank == 0:
        raise IndexError("a tensor of rank 0 has no dimension to index")
    return wrap_dim(dim, view_of(x).rank)


@operation("narrow")
def _narrow(x: Tensor, dim: Int, start: Int, length: Int) -> Tensor:
    return alias(x, geometry.narrowed(view_of(x), _axis(x, dim), start, length))


@operation("select")
def _select(x: Tensor, dim: Int, index: Int) -> Tensor:
    return alias(x, geometry.selected(view_of(x), _axis(x, dim), index))


@operation("unbind")
def _unbind(x: Tensor, dim: Int = 0) -> tuple[Tensor, ...]:
    return tuple(_select(x, dim, index) for index in range(view_of(x).shape[_axis(x, dim)]))


@operation("__iter__")
def _iterate(x: Tensor) -> Iterator[Tensor]:
    # Rows are made lazily, so that a loop which hits a limit early has not paid for all of them.
    return (x.select(0, index) for index in range(view_of(x).shape[_axis(x, 0)]))


@operation("split", "split_with_sizes")
def _split(x: Tensor, split_size: Ints, dim: Int = 0) -> tuple[Tensor, ...]:
    size = view_of(x).shape[_axis(x, dim)]
    if isinstance(split_size, int):
        whole = pin(larger(cdiv(size, larger(split_size, 1)), 1)) - 1
        if split_size < 0 or (split_size == 0 and size != 0):
            raise RuntimeError("split(): split_size must be positive")
        split_size = [split_size] * whole + [size - whole * split_size]
    elif sum(split_size) != size:
        raise RuntimeError(f"split(): sizes {shown(split_size)} do not add up to {peek(size)}")
    parts, start = [], 0
    for length in split_size:
        parts.append(_narrow(x, dim, start, length))
        start += length
    return tuple(parts)


@operation("chunk")
def _chunk(x: Tensor, chunks: Int, dim: Int = 0) -> tuple[Tensor, ...]:
    if chunks <= 0:
        raise RuntimeError("chunk(): chunks must be greater than 0")
    size = view_of(x).shape[_axis(x, dim)]
    return _split(x, cdiv(size, chunks) if size != 0 else [0] * chunks, dim)


@operation("as_strided")
def _as_strided(x: Tensor, size: Ints, stride: Ints, storage_offset: Int | None = None) -> Tensor:
    view = view_of(x)
    shape, strides = sizes_from((size,)), sizes_from((stride,))
    if len(shape) != len(strides) or any(extent < 0 for extent in (*shape, *strides)):
        raise RuntimeError("as_strided(): sizes and strides must pair up and not be negative")
    offset, itemsize = view.byte_offset, view.dtype.itemsize
    if storage_offset is not None:
        offset += (storage_offset - queries.storage_offset(x)) * itemsize
    end = offset + geometry.storage_length(shape, strides) * itemsize
    if view.storage.argument is None:
        if offset < 0 or end > view.storage.bytes:
            raise RuntimeError("as_strided(): the view is out of bounds for its storage")
    elif end > offset + geometry.storage_length(view.shape, view.strides) * itemsize:
        raise refuse("as_strided reaches past the end of its tensor", "take it from the whole one")
    return alias(x, View(view.storage, view.dtype, shape, strides, offset, covers_storage=False))


@operation("detach")
def _detach(x: Tensor) -> TracedTensor:
    return alias(x, view_of(x), detach=True)


@operation("data")
def _data(x: Tensor) -> Tensor:
    data = _detach(x)
    data._shares_version = False
    return data


def index(x: Tensor, key: object) -> Tensor:
    view = view_of(x)
    items: list[Any] = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        for part in parts:
            is_integer = isinstance(part, numbers.Integral) and not isinstance(part, bool)
            if not (is_integer or part is None or part is ...):
                what = f"indexing with a {part.__class__.__name__} copies data"
                raise refuse(what, f"index with integers and slices, or {LAUNCH_DIRECTLY}")
    skipped = view.rank - sum(item is not None and item is not ... for item in items)
    if skipped < 0:
        raise IndexError(f"too many indices for tensor of dimension {view.rank}")
    dim = 0
    for item in items:
        if item is ...:
            dim, skipped = dim + skipped, 0
        elif item is None:
            view, dim = geometry.unsqueezed(view, dim), dim + 1
        elif isinstance(item, slice):
            view, dim = geometry.sliced(view, dim, item), dim + 1
        else:
            view = geometry.selected(view, dim, item)
    return alias(x, view)
