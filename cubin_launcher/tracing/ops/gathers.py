"""Indexing by integer tensors. As in torch, a bad index is a device-side assertion."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...builtin_kernels.terms import Gathered, Operand, Term, applied, chosen, converted
from ...plan.views import View, dense_strides
from ...symbolic.numbers import Int
from ...symbolic.scope import refuse
from ..tensor import LAUNCH_DIRECTLY, operation, view_of
from . import geometry, steps, strides, views
from .creation import allocate
from .geometry import shown, wrap_dim
from .queries import check_on_gpu


def _check_index(name: str, x: Tensor, index: object, dim: object = 0) -> None:
    if not (isinstance(index, Tensor) and isinstance(dim, int)):
        raise refuse(f"torch's {name} is not traced with these arguments", LAUNCH_DIRECTLY)
    check_on_gpu(x, index)
    if index.dtype not in (torch.int32, torch.int64):
        raise refuse(f"{name} with a {index.dtype} tensor is not traced", LAUNCH_DIRECTLY)


def _gather_into(
    result: Tensor, x: Tensor, start: View, indices: Mapping[int, View], *, wraps: bool = False
) -> Tensor:
    """`start` and the indices have the result's shape. The keys are the dimensions of `x`. With
    `wraps`, a negative index counts from the end."""
    source, target = view_of(x), steps.as_bits(result)
    steps.check_computable(target.dtype)
    checked: list[Operand] = []
    for dim, view in indices.items():
        index, size = converted(view, torch.int64), source.shape[dim]
        if wraps:
            from_end = applied("add", torch.int64, index, size)
            index = chosen(applied("lt", torch.int64, index, 0), from_end, index, torch.int64)
        checked.append(Term("check", (index, size), torch.int64))
    start = replace(start, dtype=view_of(target).dtype)
    steps.store(target, Gathered(start, (*checked,), (*(source.strides[dim] for dim in indices),)))
    return steps.computed(result, x)


def _spread(view: View, shape: tuple[Int, ...], own_strides: Sequence[Int], at: int = 0) -> View:
    """Returns a view of `shape` that has these strides from dimension `at` on, and elsewhere 0."""
    after = len(shape) - at - len(own_strides)
    return replace(view, shape=shape, strides=(*[0] * at, *own_strides, *[0] * after))


def _without(values: Sequence[Int], dim: int) -> list[Int]:
    return [0 if other == dim else value for other, value in enumerate(values)]


@operation("gather")
def _gather(x: Tensor, dim: Int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    _check_index("gather", x, index, dim)
    dim, own_shape = wrap_dim(dim, x.ndim), view_of(index).shape
    result = allocate(own_shape, dense_strides(own_shape), x.dtype)
    if index.numel() == 0:
        return steps.computed(result, x)
    x, index, target = (each if each.ndim else each[None] for each in (x, index, result))
    source, shape = view_of(x), view_of(index).shape
    sizes = zip(_without(shape, dim), source.shape, strict=False)
    if (
        len(shape) != source.rank
        or any(ours > theirs for ours, theirs in sizes)
        or source.is_empty()
    ):
        raise RuntimeError(
            f"gather(): an index of shape {shown(shape)} does not fit a tensor of shape "
            f"{shown(source.shape)}"
        )
    start = _spread(source, shape, _without(source.strides, dim))
    _gather_into(target.detach(), x.detach(), start, {dim: view_of(index)})
    return steps.computed(result, x)


@operation("index_select")
def _index_select(x: Tensor, dim: Int, index: Tensor) -> Tensor:
    _check_index("index_select", x, index, dim)
    dim = wrap_dim(dim, x.ndim)
    if index.ndim > 1:
        raise IndexError(f"index_select(): the index must be a vector, got {shown(index.shape)}")
    if x.ndim == 0:
        return _gather(x, 0, index.reshape(()))
    source, vector = view_of(x), view_of(index.reshape(-1) if index.ndim == 0 else index)
    shape = (*source.shape[:dim], *vector.shape, *source.shape[dim + 1 :])
    if source.shape[dim] == 0 and vector.shape[0] != 0:
        raise RuntimeError(f"index_select(): dimension {dim} has no element to select")
    start = _spread(source, shape, _without(source.strides, dim))
    result = allocate(shape, dense_strides(shape), x.dtype)
    return _gather_into(result, x, start, {dim: _spread(vector, shape, vector.strides, dim)})


@operation("__getitem__")
def _index(x: Tensor, key: object) -> Tensor:
    items = list(key) if isinstance(key, tuple) else [key]
    if not (tensors := [item for item in items if isinstance(item, Tensor)]):
        return views.index(x, key)
    for index in tensors:
        _check_index("indexing", x, index)
        if index.ndim == 0:
            raise refuse("an index of rank 0 is read on the host", "index with a vector of one")

    # Torch first applies the integers and slices, and leaves the indexed dimensions whole.
    rank = x.ndim
    x = views.index(x, tuple(slice(None) if isinstance(item, Tensor) else item for item in items))
    skipped = rank - sum(item is not None and item is not ... for item in items)
    dims, dim = [], 0
    for item in items:
        dims += [dim] * isinstance(item, Tensor)
        if item is ...:
            dim, skipped = dim + skipped, 0
        elif item is None or isinstance(item, (slice, Tensor)):
            dim += 1

    try:
        common = tuple(functools.reduce(geometry.broadcast_shape, (t.shape for t in tensors)))
    except RuntimeError as error:
        raise IndexError(f"the indices' {error}") from None
    source = view_of(x)
    if any(source.shape[dim] == 0 for dim in dims) and 0 not in common:
        raise IndexError("an index is out of bounds for a dimension of size 0")
    # The indices' dimensions replace those that they index, or come first if those are apart.
    at = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    rest = geometry.permuted(source, [dim for dim in range(source.rank) if dim not in dims])
    shape = (*rest.shape[:at], *common, *rest.shape[at:])
    start = _spread(rest, shape, (*rest.strides[:at], *[0] * len(common), *rest.strides[at:]))
    expanded = [view_of(index.expand(common)) for index in tensors]
    indices = [_spread(view, shape, view.strides, at) for view in expanded]
    # On a GPU, torch makes indices of several layouts contiguous.
    is_alike = all(view.strides == expanded[0].strides for view in expanded[1:])
    leading = indices[0] if is_alike else _spread(rest, shape, dense_strides(common), at)
    result = allocate(shape, strides.for_elementwise(shape, [start, leading], True), x.dtype)
    return _gather_into(result, x, start, dict(zip(dims, indices, strict=True)), wraps=True)
