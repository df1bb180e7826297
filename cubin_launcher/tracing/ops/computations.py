"""Built-in steps: torch's rules for dtypes, strides and gradients, around builtin_kernels/."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import JITFunction

from ...builtin_kernels import elementwise, reduction
from ...shim.objects import plain_scalar
from ...symbolic.numbers import Int, always_equal, larger, peek, to_float
from ...symbolic.scope import refuse
from ..tensor import LAUNCH_DIRECTLY, mark_changed, operation, record_gradient, sizes_from, view_of
from ..trace import suspended
from . import strides, views
from .creation import allocate, check_device
from .geometry import Ints, broadcast_shape, shown, wrap_dim
from .queries import check_on_gpu, is_contiguous
from .strides import Format

_Operand = Tensor | float
_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _check_computable(*dtypes: torch.dtype) -> None:
    for dtype in dtypes:
        if dtype not in elementwise.TRITON_TYPES:
            raise refuse(f"{dtype} can be copied and zeroed here, but no more", LAUNCH_DIRECTLY)


def _check_fits(value: float, dtype: torch.dtype) -> None:
    """Raises where torch would not convert a number to `dtype`. A negative integer may wrap."""
    if dtype == torch.bool:
        return
    if dtype.is_floating_point and isinstance(value, float) and not math.isfinite(value):
        return
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    low = limits.min if dtype.is_signed or isinstance(value, float) else -limits.max
    if not low <= value <= limits.max:
        raise RuntimeError(f"value {peek(value)} cannot be converted to {dtype} without overflow")


def _as_bits(x: Tensor) -> Tensor:
    """Views `x` as integers if Triton cannot compute with its dtype, so that it can be copied."""
    if x.dtype in elementwise.TRITON_TYPES:
        return x
    return x.view(_INTEGERS_BY_SIZE.get(x.itemsize, x.dtype))


def _tracks_gradient(result: Tensor, *inputs: object) -> bool:
    needed = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    is_differentiable = result.is_floating_point() or result.is_complex()
    return needed and is_differentiable and torch.is_grad_enabled()


def _computed(result: Tensor, *inputs: object) -> Tensor:
    return result.requires_grad_(_tracks_gradient(result, *inputs))


def _updated(x: Tensor, *inputs: object) -> Tensor:
    """Does torch's checks and bookkeeping for an in-place update of `x`, and returns `x`."""
    view = view_of(x)
    if any(step == 0 and size > 1 for size, step in zip(view.shape, view.strides, strict=True)):
        raise RuntimeError("several elements of the written tensor share memory; clone() it first")
    for source in inputs:
        if isinstance(source, Tensor) and _overlaps_partly(x, source):
            raise RuntimeError("the written tensor overlaps an input; clone() the input first")
    if _tracks_gradient(x, x, *inputs):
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


def _copy(target: Tensor, source: Tensor) -> Tensor:
    check_on_gpu(target, source)
    written, read = target, source.expand(target.shape)
    if target.dtype == source.dtype:
        written, read = _as_bits(written), _as_bits(read)
    _check_computable(written.dtype, read.dtype)
    elementwise.apply(elementwise.first, written, read, dtype=written.dtype)
    return target


@operation("copy_")
def _copy_into(x: Tensor, src: _Operand, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor):
        return _fill(x, src)
    return _copy(_updated(x, src), src)


@operation("fill_")
def _fill(x: Tensor, value: _Operand) -> Tensor:
    if isinstance(value, Tensor):
        return _copy_into(x, value)
    check_on_gpu(x)
    value = plain_scalar(value)
    is_zero = isinstance(value, int) and always_equal(value, 0)
    target = _as_bits(x) if is_zero else x
    _check_computable(target.dtype)
    _check_fits(value, target.dtype)
    # Filling is the one write that torch allows where elements share memory.
    if _tracks_gradient(x, x):
        _updated(x)
    else:
        mark_changed(x)
    elementwise.apply(elementwise.first, target, scalar=value, dtype=target.dtype)
    return x


operation("zero_")(lambda x: _fill(x, 0))


@operation("__setitem__")
def _assign(x: Tensor, key: object, value: _Operand) -> None:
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
    return _computed(_copy(allocate(view.shape, strides.like(view, memory_format), dtype), x), x)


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


def _common_dtype(a: _Operand, b: _Operand) -> torch.dtype:
    """Returns the dtype that torch promotes to, by asking it about real tensors like these."""
    kinds: list[Any] = [(x.dtype, x.ndim) if isinstance(x, Tensor) else peek(x) for x in (a, b)]
    dtypes = [kind[0] for kind in kinds if isinstance(kind, tuple)]
    is_whole = not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    if is_whole and any(isinstance(kind, float) for kind in kinds):
        return torch.get_default_dtype()  # Reading it inside the trace records a guard.
    with suspended():
        examples = [
            torch.zeros((1,) * min(kind[1], 1), dtype=kind[0], device="cpu")
            if isinstance(kind, tuple)
            else kind
            for kind in kinds
        ]
        return torch.result_type(*examples)


def _checked_alpha(alpha: float, dtype: torch.dtype) -> float:
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise RuntimeError("for integer tensors, alpha must not be a float")
    if dtype == torch.bool:
        return int(alpha != 0)
    if isinstance(alpha, bool):
        raise RuntimeError("alpha may be a bool only for bool tensors")
    _check_fits(alpha, torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype)
    return alpha


def _binary(
    function: JITFunction, a: _Operand, b: _Operand, *, alpha: float = 1, into: Tensor | None = None
) -> Tensor:
    """Computes `function(a, b)` in a new tensor, or in `into`. One operand may be a number."""
    check_on_gpu(a, b)
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    scalar = next((x for x in (a, b) if not isinstance(x, Tensor)), 0)
    for number in (scalar, alpha):
        if not isinstance(number, (int, float)):
            what = f"a tensor is combined with a {number.__class__.__name__}"
            raise refuse(what, LAUNCH_DIRECTLY)
    dtype = _common_dtype(a, b)
    if function is elementwise.divide and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    _check_computable(dtype, *(x.dtype for x in tensors))
    alpha = _checked_alpha(alpha, dtype)

    shape = broadcast_shape(tensors[0].shape, tensors[-1].shape)
    if into is None:
        element_strides = strides.for_elementwise(
            shape, list(map(view_of, tensors)), len(tensors) == 1
        )
        result = _computed(allocate(shape, element_strides, dtype), a, b)
    elif shape != into.shape or not torch.can_cast(dtype, into.dtype):
        raise RuntimeError(
            f"a {dtype} result of shape {shown(shape)} does not fit the {into.dtype} output of "
            f"shape {shown(into.shape)}"
        )
    else:
        result = _updated(into, b)
    left, right = (x.expand(shape) if isinstance(x, Tensor) else None for x in (a, b))
    elementwise.apply(function, result, left, right, scalar=scalar, alpha=alpha, dtype=dtype)
    return result


def _add(a: _Operand, b: _Operand, *, alpha: float = 1, into: Tensor | None = None) -> Tensor:
    is_one = isinstance(alpha, int) and always_equal(alpha, 1)
    function = elementwise.add if is_one else elementwise.add_scaled
    return _binary(function, a, b, alpha=alpha, into=into)


def _subtract(
    a: _Operand, b: _Operand, *, alpha: float | None = None, into: Tensor | None = None
) -> Tensor:
    if any(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in (a, b)):
        raise RuntimeError("subtraction with a bool tensor is not supported")
    if alpha is None:
        return _binary(elementwise.subtract, a, b, into=into)
    return _add(a, b, alpha=alpha if isinstance(alpha, bool) else -alpha, into=into)


def _multiply(a: _Operand, b: _Operand, *, into: Tensor | None = None) -> Tensor:
    return _binary(elementwise.multiply, a, b, into=into)


def _divide(a: _Operand, b: _Operand, *, into: Tensor | None = None) -> Tensor:
    if isinstance(b, (int, float)):  # On a GPU, torch multiplies by the reciprocal.
        _common_dtype(a, b)  # It raises for the pairs that torch refuses.
        b = to_float(b)
        return _multiply(a, 1.0 / b if b != 0 else math.copysign(math.inf, b), into=into)
    return _binary(elementwise.divide, a, b, into=into)


def _define_arithmetic(function: Callable[..., Tensor], operator: str, *names: str) -> None:
    def rule(in_place: bool, /, a: Tensor, other: _Operand, **options: object) -> Tensor:
        if unknown := [k for k, v in options.items() if k != "alpha" and v is not None]:
            raise refuse(f"torch's {names[0]} is not traced with {unknown[0]}=", LAUNCH_DIRECTLY)
        alpha = {"alpha": plain_scalar(options["alpha"])} if "alpha" in options else {}
        return function(plain_scalar(a), plain_scalar(other), into=a if in_place else None, **alpha)

    operation(*names, f"__{operator}__")(partial(rule, False))
    operation(*(f"{name}_" for name in names), f"__i{operator}__")(partial(rule, True))


_define_arithmetic(_add, "add", "add")
_define_arithmetic(_subtract, "sub", "sub", "subtract")
_define_arithmetic(_multiply, "mul", "mul", "multiply")
_define_arithmetic(_divide, "truediv", "div", "divide", "true_divide")
operation("__radd__")(lambda x, other: x + other)
operation("__rmul__")(lambda x, other: x * other)
operation("__rsub__")(lambda x, other: _subtract(plain_scalar(other), x))
operation("__rtruediv__")(lambda x, other: x.reciprocal() * other)


@operation("reciprocal")
def _reciprocal(x: Tensor) -> Tensor:
    is_widened = x.is_floating_point() and x.itemsize < 4 and torch.is_autocast_enabled("cuda")
    return _divide(1, x.float() if is_widened else x)


@operation("neg", "__neg__")
def _negate(x: Tensor) -> Tensor:
    if x.dtype == torch.bool:
        raise RuntimeError("negation of a bool tensor is not supported")
    return _binary(elementwise.negate, x, False)


def _reduced_dtype(x: Tensor, dtype: torch.dtype | None, is_mean: bool) -> torch.dtype:
    if is_mean:
        dtype = dtype or x.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            raise RuntimeError(f"mean(): the dtype must be a floating point one, got {dtype}")
    elif dtype is None and not (x.is_floating_point() or x.is_complex()):
        dtype = torch.int64
    elif dtype is None and x.itemsize == 2 and torch.is_autocast_enabled("cuda"):
        dtype = torch.float32
    return dtype or x.dtype


def _reduce(
    is_mean: bool,
    x: Tensor,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    axis: Ints | None = None,
    keepdims: bool = False,
) -> Tensor:
    dtype = _reduced_dtype(x, dtype, is_mean)
    dim, keepdim = axis if dim is None else dim, keepdim or keepdims
    check_on_gpu(x)
    shape = view_of(x).shape
    chosen = [wrap_dim(d, len(shape)) for d in (() if dim is None else sizes_from((dim,)))]
    if len(set(chosen)) != len(chosen):
        raise RuntimeError(f"a dimension appears several times in {chosen}")
    dims = [d for d in range(len(shape)) if d in chosen or not chosen]
    _check_computable(x.dtype, dtype)
    kept = tuple(1 if d in dims else n for d, n in enumerate(shape) if keepdim or d not in dims)
    result = allocate(kept, strides.for_format(kept, None), dtype)
    count: Int = math.prod(shape[d] for d in dims)
    scale = (1 / count if count else math.nan) if is_mean else None
    reduction.sum_into(result, x, dims, scale)
    return _computed(result, x)


operation("sum")(partial(_reduce, False))
operation("mean")(partial(_reduce, True))
