"""What the rules of all built-in steps share: torch's checks of dtypes, numbers and updates."""

import math

import torch
from torch import Tensor

from ...builtin_kernels import elementwise
from ...builtin_kernels.terms import TRITON_TYPES, Operand, Step, converted
from ...symbolic.numbers import larger, peek
from ...symbolic.scope import refuse
from ..tensor import LAUNCH_DIRECTLY, mark_changed, record_gradient, view_of
from ..trace import current_trace
from . import strides

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def store(target: Tensor, value: Operand, *, is_part: bool = False) -> Tensor:
    """Adds the step that writes `value` to each element of `target`, and returns that."""
    if (view := view_of(target)).numel() != 0:
        step = Step({view: converted(value, target.dtype)}, is_part)
        current_trace().add_call(elementwise.call_for(step))
    return target


def can_call_torch() -> bool:
    return current_trace().real is not None


def may_reorder_sums() -> bool:
    real = current_trace().real
    return real is None or real.cutter.runner.may_reorder_sums


def prefer_torch(why: str) -> None:
    """Has torch really do the operation, if this trace may make real calls."""
    if can_call_torch():
        raise refuse(why, LAUNCH_DIRECTLY)


def check_common(name: str, *dtypes: torch.dtype) -> None:
    """Also refuses the wide unsigned dtypes, for which each release of torch has other kernels."""
    check_computable(*dtypes)
    for dtype in dtypes:
        if dtype in _WIDE_UNSIGNED:
            raise refuse_dtype(name, dtype)


def refuse_dtype(name: str, dtype: torch.dtype) -> Exception:
    return refuse(f"torch's {name} is not traced for {dtype}", LAUNCH_DIRECTLY)


def float_under_autocast(x: Tensor) -> torch.dtype:
    """Returns the dtype in which `x` reaches an operation that autocast runs in float32."""
    is_widened = x.is_floating_point() and x.itemsize < 4 and torch.is_autocast_enabled("cuda")
    return torch.float32 if is_widened else x.dtype


def check_computable(*dtypes: torch.dtype) -> None:
    for dtype in dtypes:
        if dtype not in TRITON_TYPES:
            raise refuse(f"{dtype} can be copied and zeroed here, but no more", LAUNCH_DIRECTLY)


def fits(value: float, dtype: torch.dtype) -> bool:
    """Whether torch would convert a number to `dtype`. A negative integer may wrap."""
    if dtype == torch.bool:
        return True
    if dtype.is_floating_point and isinstance(value, float) and not math.isfinite(value):
        return True
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    low = limits.min if dtype.is_signed or isinstance(value, float) else -limits.max
    return bool(low <= value <= limits.max)


def check_fits(value: float, dtype: torch.dtype) -> None:
    if not fits(value, dtype):
        raise RuntimeError(f"value {peek(value)} cannot be converted to {dtype} without overflow")


def as_bits(x: Tensor) -> Tensor:
    """Views `x` as integers if Triton cannot compute with its dtype, so that it can be copied."""
    if x.dtype in TRITON_TYPES:
        return x
    return x.view(_INTEGERS_BY_SIZE.get(x.itemsize, x.dtype))


def tracks_gradient(result: Tensor, *inputs: object) -> bool:
    needed = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    is_differentiable = result.is_floating_point() or result.is_complex()
    return needed and is_differentiable and torch.is_grad_enabled()


def computed(result: Tensor, *inputs: object) -> Tensor:
    return result.requires_grad_(tracks_gradient(result, *inputs))


def updated(x: Tensor, *inputs: object) -> Tensor:
    """Does torch's checks and bookkeeping for an in-place update of `x`, and returns `x`."""
    view = view_of(x)
    if any(step == 0 and size > 1 for size, step in zip(view.shape, view.strides, strict=True)):
        raise RuntimeError("several elements of the written tensor share memory; clone() it first")
    for source in inputs:
        if isinstance(source, Tensor) and _overlaps_partly(x, source):
            raise RuntimeError("the written tensor overlaps an input; clone() the input first")
    if tracks_gradient(x, x, *inputs):
        record_gradient(x)
    mark_changed(x)
    return x


def _overlaps_partly(x: Tensor, source: Tensor) -> bool:
    """Whether the two overlap without being the same. Like torch, it checks only dense ones."""
    a, b = view_of(x), view_of(source)
    both_given = a.storage.argument is not None and b.storage.argument is not None
    if not (a.storage is b.storage or both_given) or a.is_empty() or b.is_empty():
        return False
    if not (strides.is_dense(a) and strides.is_dense(b)):
        return False
    gap = b.byte_offset - a.byte_offset if a.storage is b.storage else b.address() - a.address()
    if larger(gap - x.nbytes, -gap - source.nbytes) >= 0:  # One guard serves either order.
        return False
    return not (gap == 0 and x.nbytes == source.nbytes and a.strides == b.strides)
