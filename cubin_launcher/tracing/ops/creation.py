"""Torch's functions that allocate a tensor, on the device of the call."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from ...compat import torch_api
from ...symbolic.numbers import Int, peek
from ...symbolic.scope import refuse
from ..tensor import make_tensor, operation, sizes_from, view_of
from ..trace import current_trace, suspended
from . import strides
from .geometry import Ints, shown, storage_length
from .strides import Format

_PYTHON_DTYPES: dict[object, torch.dtype] = {float: torch.float64, int: torch.int64}


def allocate(shape: tuple[Int, ...], steps: tuple[Int, ...], dtype: torch.dtype) -> Tensor:
    if len(shape) != len(steps) or any(extent < 0 for extent in (*shape, *steps)):
        raise RuntimeError(
            f"cannot create a tensor with sizes {shown(shape)} and strides {shown(steps)}; they "
            "must pair up and not be negative"
        )
    element = torch_api.dtype_of(_PYTHON_DTYPES.get(dtype, dtype))
    size = storage_length(shape, steps) * element.itemsize
    if not all(extent < 2**63 for extent in (size, *shape, *steps)):
        raise ValueError(
            f"{current_trace().request.function}(): a tensor must have fewer than 2^63 bytes, got "
            f"{peek(size)} for {element} of shape {shown(shape)}; use smaller sizes"
        )
    lifetime = current_trace().allocate(size, element, shape, steps)
    return make_tensor(lifetime.allocated, lifetime)


def check_device(device: torch.types.Device) -> None:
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
    size: Ints,
    stride: Ints,
    *,
    dtype: torch.dtype | None = None,
    device: torch.types.Device = None,
    requires_grad: bool = False,
    layout: torch.layout | None = None,
    pin_memory: bool | None = False,
) -> Tensor:
    check_device(device)
    if pin_memory or layout not in (None, torch.strided):
        raise refuse("a pinned or sparse tensor is allocated", "allocate it outside the call")
    shape, steps = sizes_from((size,)), sizes_from((stride,))
    return allocate(shape, steps, dtype or torch.get_default_dtype()).requires_grad_(requires_grad)


@operation("empty")
def _empty(
    *sizes: Ints, size: Ints | None = None, memory_format: Format = None, **options: Any
) -> Tensor:
    shape = sizes_from(sizes, size)
    return torch.empty_strided(shape, strides.for_format(shape, memory_format), **options)


def _like(x: Tensor, options: dict[str, object]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return {"dtype": x.dtype, "device": x.device} | given


@operation("empty_like")
def _empty_like(x: Tensor, *, memory_format: Format = None, **options: object) -> Tensor:
    view = view_of(x)
    return torch.empty_strided(view.shape, strides.like(view, memory_format), **_like(x, options))


@operation("new_empty")
def _new_empty(x: Tensor, *sizes: Ints, **options: object) -> Tensor:
    return _empty(*sizes, **_like(x, options))


@operation("new_empty_strided")
def _new_empty_strided(
    x: Tensor, size: Sequence[Int], stride: Sequence[Int], **options: object
) -> Tensor:
    return torch.empty_strided(size, stride, **_like(x, options))


def _filled(tensor: Tensor, value: float) -> Tensor:
    tensor.data.fill_(value)
    return tensor


@operation("full")
def _full(
    size: Ints, fill_value: float, *, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    if isinstance(fill_value, Tensor):
        raise refuse("torch.full reads a tensor's data on the host", "use .fill_() or .copy_()")
    if dtype is None and isinstance(fill_value, (int, numpy.integer)):
        dtype = torch.bool if isinstance(fill_value, bool) else torch.int64
    return _filled(_empty(size, dtype=dtype, **options), fill_value)


@operation("full_like")
def _full_like(x: Tensor, fill_value: float, **options: Any) -> Tensor:
    return _filled(_empty_like(x, **options), fill_value)


@operation("new_full")
def _new_full(x: Tensor, size: Ints, fill_value: float, **options: object) -> Tensor:
    return _filled(_new_empty(x, size, **options), fill_value)


def _define_filled(name: str, value: int) -> None:
    for pattern, make in {"{}": _empty, "{}_like": _empty_like, "new_{}": _new_empty}.items():
        operation(pattern.format(name))(
            lambda *args, _make=make, **options: _filled(_make(*args, **options), value)
        )


_define_filled("zeros", 0)
_define_filled("ones", 1)
