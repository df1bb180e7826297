"""Torch's functions that allocate a tensor, on the device of the call."""

from typing import Any

import numpy
import torch

from ...compat import torch_api
from ...symbolic.numbers import Int, peek
from ...symbolic.scope import refuse
from ..tensor import make_tensor, operation, sizes_from, view_of
from ..trace import current_trace, suspended
from . import strides
from .geometry import shown, span


def allocate(shape: tuple[Int, ...], steps: tuple[Int, ...], dtype: Any) -> Any:
    if len(shape) != len(steps) or any(extent < 0 for extent in (*shape, *steps)):
        raise RuntimeError(
            f"cannot create a tensor with sizes {shown(shape)} and strides {shown(steps)}; they "
            "must pair up and not be negative"
        )
    element = torch_api.dtype_of({float: torch.float64, int: torch.int64}.get(dtype, dtype))
    size = span(shape, steps) * element.itemsize
    if not all(extent < 2**63 for extent in (size, *shape, *steps)):
        raise ValueError(
            f"{current_trace().request.function}(): a tensor must have fewer than 2^63 bytes, got "
            f"{peek(size)} for {element} of shape {shown(shape)}; use smaller sizes"
        )
    lifetime = current_trace().allocate(size, element, shape, steps)
    return make_tensor(lifetime.allocated, lifetime)


def check_device(device: Any) -> None:
    """Refuses any device but the call's. None is torch's default device."""
    ours = current_trace().device
    with suspended():
        chosen = torch.get_default_device() if device is None else device
        chosen = torch.device("cuda", chosen) if isinstance(chosen, int) else torch.device(chosen)
    if chosen.type != "cuda" or chosen.index not in (None, ours.index):
        raise refuse(
            f"a tensor is put on {chosen}, but the call runs on {ours}", "pass device=x.device"
        )


@operation("empty_strided")
def _empty_strided(
    size: Any,
    stride: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    layout: Any = None,
    pin_memory: bool | None = False,
) -> Any:
    check_device(device)
    if pin_memory or layout not in (None, torch.strided):
        raise refuse("a pinned or sparse tensor is allocated", "allocate it outside the call")
    tensor = allocate(
        sizes_from((size,)), sizes_from((stride,)), dtype or torch.get_default_dtype()
    )
    return tensor.requires_grad_(requires_grad)


@operation("empty")
def _empty(*sizes: Any, size: Any = None, memory_format: Any = None, **options: Any) -> Any:
    shape = sizes_from(sizes, size)
    return torch.empty_strided(shape, strides.for_format(shape, memory_format), **options)


def _like(x: Any, options: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": x.dtype, "device": x.device} | {
        k: v for k, v in options.items() if v is not None
    }


@operation("empty_like")
def _empty_like(x: Any, *, memory_format: Any = None, **options: Any) -> Any:
    view = view_of(x)
    return torch.empty_strided(view.shape, strides.like(view, memory_format), **_like(x, options))


@operation("new_empty")
def _new_empty(x: Any, *sizes: Any, **options: Any) -> Any:
    return _empty(*sizes, **_like(x, options))


@operation("new_empty_strided")
def _new_empty_strided(x: Any, size: Any, stride: Any, **options: Any) -> Any:
    return torch.empty_strided(size, stride, **_like(x, options))


def _filled(tensor: Any, value: Any) -> Any:
    tensor.data.fill_(value)
    return tensor


@operation("full")
def _full(size: Any, fill_value: Any, *, dtype: Any = None, **options: Any) -> Any:
    if isinstance(fill_value, torch.Tensor):
        raise refuse("torch.full reads a tensor's data on the host", "use .fill_() or .copy_()")
    if dtype is None and isinstance(fill_value, (int, numpy.integer)):
        dtype = torch.bool if isinstance(fill_value, bool) else torch.int64
    return _filled(_empty(size, dtype=dtype, **options), fill_value)


@operation("full_like")
def _full_like(x: Any, fill_value: Any, **options: Any) -> Any:
    return _filled(_empty_like(x, **options), fill_value)


@operation("new_full")
def _new_full(x: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    return _filled(_new_empty(x, size, **options), fill_value)


def _define_filled(name: str, value: int) -> None:
    for pattern, make in {"{}": _empty, "{}_like": _empty_like, "new_{}": _new_empty}.items():
        operation(pattern.format(name))(
            lambda *args, _make=make, **options: _filled(_make(*args, **options), value)
        )


_define_filled("zeros", 0)
_define_filled("ones", 1)
