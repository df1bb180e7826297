"""Torch's functions that allocate a tensor, on the device of the call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from ...builtin_kernels.terms import Position, applied, converted, widened
from ...compat import torch_api
from ...shim.objects import plain_scalar
from ...symbolic.numbers import Int, peek
from ...symbolic.scope import refuse
from ..tensor import LAUNCH_DIRECTLY, make_tensor, operation, sizes_from, view_of
from ..trace import current_trace, suspended
from . import steps, strides
from .geometry import Ints, shown, storage_length
from .strides import Format

_PYTHON_DTYPES: dict[object, torch.dtype] = {float: torch.float64, int: torch.int64}


def allocate(shape: tuple[Int, ...], spacing: tuple[Int, ...], dtype: torch.dtype) -> Tensor:
    if len(shape) != len(spacing) or any(extent < 0 for extent in (*shape, *spacing)):
        raise RuntimeError(
            f"cannot create a tensor with sizes {shown(shape)} and strides {shown(spacing)}; they "
            "must pair up and not be negative"
        )
    element = torch_api.dtype_of(_PYTHON_DTYPES.get(dtype, dtype))
    size = storage_length(shape, spacing) * element.itemsize
    if not all(extent < 2**63 for extent in (size, *shape, *spacing)):
        raise ValueError(
            f"{current_trace().request.function}(): a tensor must have fewer than 2^63 bytes, got "
            f"{peek(size)} for {element} of shape {shown(shape)}; use smaller sizes"
        )
    lifetime = current_trace().allocate(size, element, shape, spacing)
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
    made = allocate(sizes_from((size,)), sizes_from((stride,)), dtype or torch.get_default_dtype())
    return made.requires_grad_(requires_grad)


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


@operation("arange")
def _arange(
    start: float | None = None,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: torch.dtype | None = None,
    device: torch.types.Device = None,
    requires_grad: bool = False,
    layout: torch.layout | None = None,
) -> Tensor:
    check_device(device)
    start, end = (0, start) if end is None else (0 if start is None else start, end)
    first, stop, step = bounds = [plain_scalar(bound) for bound in (start, end, step)]
    is_whole = all(isinstance(bound, int) for bound in bounds)
    dtype = _PYTHON_DTYPES.get(dtype, dtype) or (
        torch.int64 if is_whole else torch.get_default_dtype()
    )
    are_numbers = all(isinstance(x, (int, float)) and not isinstance(x, bool) for x in bounds)
    if not (are_numbers and (is_whole or dtype.is_floating_point)) or dtype == torch.bool:
        raise refuse("torch's arange is not traced with these arguments", LAUNCH_DIRECTLY)
    steps.check_common("arange", dtype)
    if dtype.is_floating_point:
        steps.prefer_torch("torch's arange of floats rounds in its own way")
    is_finite = is_whole or (math.isfinite(first) and math.isfinite(stop))
    if not (is_finite and ((step > 0 and stop >= first) or (step < 0 and stop <= first))):
        raise RuntimeError(
            f"arange(): steps of {peek(step)} do not lead from {peek(first)} to {peek(stop)}"
        )
    count = -((first - stop) // step) if is_whole else math.ceil((stop - first) / step)
    result = _empty(count, dtype=dtype, device=device, requires_grad=requires_grad, layout=layout)
    exact = widened(dtype) if dtype.is_floating_point else torch.int64
    position = converted(Position.along(0, (count,)), exact)
    return steps.store(result, applied("add_scaled", exact, first, position, step))
