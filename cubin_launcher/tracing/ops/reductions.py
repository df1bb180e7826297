"""Sums, means, extremes and running sums of traced tensors."""

import math
from functools import partial

import torch
from torch import Tensor

from ...builtin_kernels import reduction, running_sum
from ...symbolic.numbers import Int
from ...symbolic.scope import refuse
from ..tensor import LAUNCH_DIRECTLY, operation, sizes_from, view_of
from . import pointwise, steps, strides
from .creation import allocate
from .geometry import Ints, wrap_dim
from .queries import check_on_gpu


def _dtype_of_sum(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None:
        return dtype
    return steps.float_under_autocast(x) if x.is_floating_point() or x.is_complex() else torch.int64


def _reduce(
    name: str,
    x: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    axis: Ints | None = None,
    keepdims: bool = False,
) -> Tensor:
    dim, keepdim = axis if dim is None else dim, keepdim or keepdims
    check_on_gpu(x)
    shape = view_of(x).shape
    dtype = _dtype_of_sum(x, dtype) if name == "sum" else dtype or x.dtype
    if name == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"mean(): the dtype must be a floating point one, got {dtype}")
    chosen = [wrap_dim(d, len(shape)) for d in (() if dim is None else sizes_from((dim,)))]
    if len(set(chosen)) != len(chosen):
        raise RuntimeError(f"a dimension appears several times in {chosen}")
    dims = [d for d in range(len(shape)) if d in chosen or not chosen]
    steps.check_computable(x.dtype, dtype)
    count: Int = math.prod(shape[d] for d in dims)
    if name in ("amax", "amin") and count == 0:
        raise (IndexError if chosen else RuntimeError)(f"{name}(): there is no element to reduce")
    adds_floats = name in ("sum", "mean") and dtype.is_floating_point
    if adds_floats and not steps.may_reorder_sums() and count > 1:
        steps.prefer_torch(f"torch's {name} adds floats in its own order")
    kept = tuple(1 if d in dims else n for d, n in enumerate(shape) if keepdim or d not in dims)
    result = allocate(kept, strides.for_format(kept, None), dtype)
    scale = (1 / count if count else math.nan) if name == "mean" else None
    reduction.reduce_into("sum" if name == "mean" else name, result, x, dims, scale)
    return steps.computed(result, x)


def _extreme(name: str, x: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    steps.check_common(name, x.dtype)
    if x.is_floating_point():
        steps.prefer_torch(f"which zero torch's {name} gives depends on the order of its threads")
    return _reduce(name, x, dim, keepdim)


def _max_or_min(name: str, x: Tensor, other: Tensor | None = None) -> Tensor:
    if other is None:
        return _extreme(f"a{name}", x)
    if not isinstance(other, Tensor):
        raise refuse(f"torch's {name} along a dimension gives indices too", f"use a{name}")
    return (pointwise.MAXIMUM if name == "max" else pointwise.MINIMUM)(x, other)


for _name in ("sum", "mean"):
    operation(_name)(partial(_reduce, _name))
for _name in ("max", "min"):
    operation(f"a{_name}")(partial(_extreme, f"a{_name}"))
    operation(_name)(partial(_max_or_min, _name))


@operation("cumsum")
def _cumsum(x: Tensor, dim: Int, *, dtype: torch.dtype | None = None) -> Tensor:
    check_on_gpu(x)
    shape, dtype = view_of(x).shape, _dtype_of_sum(x, dtype)
    steps.check_common("cumsum", x.dtype, dtype)
    if dtype == torch.bool or not isinstance(dim, int):
        raise refuse("torch's cumsum is not traced with these arguments", LAUNCH_DIRECTLY)
    if dtype.is_floating_point:
        steps.prefer_torch("torch's cumsum adds floats in its own order")
    dim, result = wrap_dim(dim, len(shape)), allocate(shape, strides.for_format(shape, None), dtype)
    target, source = (each if shape else each[None] for each in (result, x))
    running_sum.running_sum_into(target, source, dim)
    return steps.computed(result, x)
