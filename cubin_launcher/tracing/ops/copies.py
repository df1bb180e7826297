"""Fills, copies and casts of traced tensors."""

import torch
from torch import Tensor

from ...shim.objects import plain_scalar
from ...symbolic.numbers import always_equal
from ...symbolic.scope import refuse
from ..tensor import mark_changed, operation, view_of
from . import strides, views
from .creation import allocate, check_device
from .queries import check_on_gpu, is_contiguous
from .steps import as_bits, check_computable, check_fits, computed, store, tracks_gradient, updated
from .strides import Format


def copy_elements(target: Tensor, source: Tensor, *, is_part: bool = False) -> Tensor:
    check_on_gpu(target, source)
    written, read = target, source.expand(target.shape)
    if target.dtype == source.dtype:
        written, read = as_bits(written), as_bits(read)
    check_computable(written.dtype, read.dtype)
    store(written, view_of(read), is_part=is_part)
    return target


@operation("copy_")
def _copy_into(x: Tensor, src: Tensor | float, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor):
        return _fill(x, src)
    return copy_elements(updated(x, src), src)


@operation("fill_")
def _fill(x: Tensor, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return _copy_into(x, value)
    check_on_gpu(x)
    value = plain_scalar(value)
    is_zero = isinstance(value, int) and always_equal(value, 0)
    target = as_bits(x) if is_zero else x
    check_computable(target.dtype)
    check_fits(value, target.dtype)
    # Filling is the one write that torch allows where elements share memory.
    if tracks_gradient(x, x):
        updated(x)
    else:
        mark_changed(x)
    store(target, value)
    return x


operation("zero_")(lambda x: _fill(x, 0))


@operation("__setitem__")
def _assign(x: Tensor, key: object, value: Tensor | float) -> None:
    target = views.index(x, key)
    if isinstance(value, Tensor):
        if view_of(value).storage is view_of(target).storage and _same_layout(value, target):
            mark_changed(x)  # This is how `x[i] += y` ends, and there is nothing to copy.
            return
        while value.ndim > target.ndim and value.shape[0] == 1:
            value = value[0]
    _copy_into(target, value)


def _same_layout(x: Tensor, y: Tensor) -> bool:
    a, b = ((v.byte_offset, *v.shape, *v.strides) for v in (view_of(x), view_of(y)))
    return x.dtype == y.dtype and len(a) == len(b) and all(map(always_equal, a, b))


def _converted(x: Tensor, dtype: torch.dtype, memory_format: Format) -> Tensor:
    view = view_of(x)
    return computed(
        copy_elements(allocate(view.shape, strides.like(view, memory_format), dtype), x), x
    )


@operation("clone")
def _clone(x: Tensor, *, memory_format: Format = None) -> Tensor:
    return _converted(x, x.dtype, memory_format)


@operation("contiguous")
def _contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    return x if is_contiguous(x, memory_format) else _converted(x, x.dtype, memory_format)


@operation("to")
def _to(
    x: Tensor,
    *targets: Tensor | torch.dtype | torch.types.Device,
    dtype: torch.dtype | None = None,
    device: torch.types.Device = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Format = None,
) -> Tensor:
    flags = [target for target in targets if isinstance(target, bool)]
    copy = copy or any(flags[1:])  # The first positional flag is non_blocking.
    for target in targets:
        if isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, type):
            raise refuse(f"a tensor is converted to {target.__name__}", "name a dtype of torch")
        elif target is not None and not isinstance(target, bool):
            device = target
    if device is not None:
        check_on_gpu(x)
        check_device(device)
    if not copy and dtype in (None, x.dtype):
        if memory_format in (None, torch.preserve_format) or is_contiguous(x, memory_format):
            return x
        raise refuse(
            "whether .to(memory_format=...) copies depends on torch's guess at the format",
            "use .contiguous(memory_format=...)",
        )
    return _converted(x, dtype or x.dtype, memory_format)


def _define_cast(name: str, dtype: torch.dtype) -> None:
    operation(name)(lambda x, memory_format=None: _to(x, dtype, memory_format=memory_format))


for _name in ("float", "double", "half", "bfloat16", "int", "long", "short", "bool"):
    _define_cast(_name, getattr(torch, _name))
_define_cast("char", torch.int8)
_define_cast("byte", torch.uint8)
operation("type_as")(lambda x, other: _to(x, other))
operation("type")(lambda x, dtype, non_blocking=False: _to(x, dtype))
operation("cuda")(
    lambda x, device=None, non_blocking=False: _to(x, device="cuda" if device is None else device)
)
