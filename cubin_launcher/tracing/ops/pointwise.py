"""Arithmetic, comparisons and logic, with torch's dtypes, strides and rounding."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...builtin_kernels.terms import COMPARISONS, Operand, applied, chosen, converted, widened
from ...compat import torch_api
from ...plan.views import View
from ...shim.objects import plain_scalar
from ...symbolic.numbers import always_equal, peek, to_float
from ...symbolic.scope import refuse
from ..tensor import LAUNCH_DIRECTLY, operation, view_of
from ..trace import suspended
from . import steps, strides
from .creation import allocate
from .geometry import broadcast_shape, shown
from .queries import check_on_gpu
from .steps import can_call_torch, check_common, check_computable, check_fits, prefer_torch

_Given = Tensor | float


def _checked(*operands: object) -> list[Any]:
    given = [plain_scalar(x) for x in operands]
    for x in given:
        if not isinstance(x, (Tensor, int, float)):
            raise refuse(f"a tensor is combined with a {x.__class__.__name__}", LAUNCH_DIRECTLY)
    if not any(isinstance(x, Tensor) for x in given):
        raise refuse("torch computes with numbers alone", "use Python's operators")
    check_on_gpu(*given)
    check_computable(*(x.dtype for x in given if isinstance(x, Tensor)))
    return given


def _common_dtype(*operands: _Given) -> torch.dtype:
    """Returns the dtype that torch promotes to, by asking it about real tensors like these."""
    by_rank: dict[int, torch.dtype] = {}
    for x in (x for x in operands if isinstance(x, Tensor)):
        rank = min(x.ndim, 1)
        by_rank[rank] = torch.promote_types(by_rank.get(rank, x.dtype), x.dtype)
    numbers = [peek(x) for x in operands if not isinstance(x, Tensor)]
    is_whole = not any(dtype.is_floating_point for dtype in by_rank.values())
    if is_whole and any(isinstance(number, float) for number in numbers):
        return torch.get_default_dtype()  # Reading it inside the trace records a guard.
    with suspended():
        examples = [torch.zeros((1,) * rank, dtype=d, device="cpu") for rank, d in by_rank.items()]
        given: list[Any] = [*examples, *numbers]
        first, *others = given
        dtypes = (torch.result_type(first, other) for other in others or [first])
        return functools.reduce(torch.promote_types, dtypes)


def _pointwise(
    build: Callable[..., Operand],
    operands: Sequence[_Given],
    dtype: torch.dtype,
    into: Tensor | None = None,
    layouts: Sequence[View] = (),
) -> Tensor:
    """Computes `build(*operands)` in a new tensor of `dtype`, or in `into`. `layouts` are those
    from which torch takes the new tensor's strides, if not the operands' own."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = tuple(functools.reduce(broadcast_shape, (x.shape for x in tensors)))
    if into is None:
        layouts = layouts or [*map(view_of, tensors)]
        own_strides = strides.for_elementwise(shape, layouts, len(tensors) < len(operands))
        result = steps.computed(allocate(shape, own_strides, dtype), *tensors)
    elif shape != into.shape or not torch.can_cast(dtype, into.dtype):
        raise RuntimeError(
            f"a {dtype} result of shape {shown(shape)} does not fit the {into.dtype} output of "
            f"shape {shown(into.shape)}"
        )
    else:
        result = steps.updated(into, *(x for x in tensors if x is not into))
    value = build(*(view_of(x.expand(shape)) if isinstance(x, Tensor) else x for x in operands))
    return steps.store(result, value)


def _as_converted(x: Tensor, dtype: torch.dtype) -> View:
    """Returns the layout of `x.to(dtype)`, for an operation that torch starts with that."""
    view = view_of(x)
    return view if x.dtype == dtype else replace(view, strides=strides.like(view, None))


def _define(rule: Callable[..., Tensor], names: str, operator: str | None = None) -> None:
    """Registers `rule(a, *others, into=)` in its plain and its in-place forms."""

    def plain(a: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return rule(a, *args, **kwargs, into=None)

    def in_place(a: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return rule(a, *args, **kwargs, into=a)

    spelled = names.split()
    forms = {
        plain: [*spelled, f"__{operator}__"],
        in_place: [*(f"{name}_" for name in spelled), f"__i{operator}__"],
    }
    for form, own in forms.items():
        operation(*(name for name in own if hasattr(Tensor, name)), like=rule)(form)


def _checked_alpha(alpha: float, dtype: torch.dtype) -> float:
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise RuntimeError("for integer tensors, alpha must not be a float")
    if dtype == torch.bool:
        return int(alpha != 0)
    if isinstance(alpha, bool):
        raise RuntimeError("alpha may be a bool only for bool tensors")
    check_fits(alpha, widened(dtype))
    return to_float(alpha) if dtype.is_floating_point else alpha


def _arithmetic(name: str, a: _Given, b: _Given, into: Tensor | None) -> Tensor:
    dtype = _common_dtype(a, b)
    return _pointwise(functools.partial(applied, name, dtype), (a, b), dtype, into)


def _add(a: _Given, other: _Given, *, alpha: float = 1, into: Tensor | None = None) -> Tensor:
    a, b, alpha = _checked(a, other, alpha)
    if isinstance(alpha, Tensor):
        raise refuse("alpha is read from a tensor", LAUNCH_DIRECTLY)
    is_one, dtype = isinstance(alpha, int) and always_equal(alpha, 1), _common_dtype(a, b)
    factor = _checked_alpha(alpha, dtype)
    if is_one:
        return _arithmetic("add", a, b, into)
    return _pointwise(lambda x, y: applied("add_scaled", dtype, x, y, factor), (a, b), dtype, into)


def _subtract(
    a: _Given, other: _Given, *, alpha: float | None = None, into: Tensor | None = None
) -> Tensor:
    a, b = _checked(a, other)
    if any(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in (a, b)):
        raise RuntimeError("subtraction with a bool tensor is not supported")
    if alpha is None:
        return _arithmetic("subtract", a, b, into)
    alpha = plain_scalar(alpha)
    return _add(a, b, alpha=alpha if isinstance(alpha, (bool, Tensor)) else -alpha, into=into)


def _multiply(a: _Given, other: _Given, *, into: Tensor | None = None) -> Tensor:
    a, b = _checked(a, other)
    return _arithmetic("multiply", a, b, into)


def _divide(
    a: _Given, other: _Given, *, rounding_mode: str | None = None, into: Tensor | None = None
) -> Tensor:
    if rounding_mode == "floor":
        return _FLOOR_DIVIDE(a, other, into=into)
    if rounding_mode is not None:
        raise refuse(f"torch's div is not traced with {rounding_mode=}", LAUNCH_DIRECTLY)
    a, b = _checked(a, other)
    dtype = _common_dtype(a, b)
    if not isinstance(b, Tensor):
        if not torch_api.ALWAYS_USES_RECIPROCAL:
            prefer_torch("this torch may round a division by a number in its own way")
        b = to_float(b)
        return _multiply(a, 1.0 / b if b != 0 else math.copysign(math.inf, b), into=into)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()

    def quotient(x: Operand, y: Operand) -> Operand:
        return applied("divide", dtype, converted(x, dtype), y)  # A dividend is rounded first.

    return _pointwise(quotient, (a, b), dtype, into)


_define(_add, "add", "add")
_define(_subtract, "sub subtract", "sub")
_define(_multiply, "mul multiply", "mul")
_define(_divide, "div divide true_divide", "truediv")
operation("__radd__")(lambda x, other: x + other)
operation("__rmul__")(lambda x, other: x * other)
operation("__rsub__")(lambda x, other: _subtract(other, x))
operation("__rtruediv__")(lambda x, other: x.reciprocal() * other)


@dataclass(frozen=True)
class _Binary:
    """An operation for which torch first converts a number to the common dtype."""

    name: str
    kinds: str  # The dtypes that it takes: b for bool, i for integers and f for floats.
    numbers: tuple[int, ...]  # The positions at which it takes a number.
    is_exact_for_floats: bool = True
    is_logical: bool = False

    def __call__(self, a: _Given, other: _Given, *, into: Tensor | None = None) -> Tensor:
        operands = _checked(a, other)
        dtype = _common_dtype(*operands)
        _check_kind(self.name, self.kinds, dtype, operands)
        if dtype.is_floating_point and not self.is_exact_for_floats:
            prefer_torch(f"torch's {self.name} of floats rounds in its own way")
        for position, x in enumerate(operands):
            if not isinstance(x, Tensor):
                if position not in self.numbers:
                    raise refuse(f"torch's {self.name} is given a number", "pass a tensor")
                _prefer_torch_unless_in_range(x, dtype)

        def build(*given: Operand) -> Operand:
            is_divisor_kept = self.name == "floor_divide" and dtype.is_floating_point
            x, y = (
                converted(given[0], dtype),
                given[1] if is_divisor_kept else converted(given[1], dtype),
            )
            if self.is_logical:
                return applied(self.name, torch.bool, x, y)
            if self.name in ("floor_divide", "remainder") and dtype in (torch.int8, torch.int16):
                return converted(applied(self.name, torch.int32, x, y), dtype)  # As C promotes.
            return applied(self.name, dtype, x, y)

        is_bool = self.is_logical or self.name in COMPARISONS
        return _pointwise(build, operands, torch.bool if is_bool else dtype, into)


def _check_kind(name: str, kinds: str, dtype: torch.dtype, operands: Sequence[_Given]) -> None:
    check_common(name, dtype, *(x.dtype for x in operands if isinstance(x, Tensor)))
    if ("f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i") not in kinds:
        raise steps.refuse_dtype(name, dtype)


def _prefer_torch_unless_in_range(number: float, dtype: torch.dtype) -> None:
    """A step wraps such an integer around. Whether torch does depends on its release."""
    if can_call_torch() and not (dtype.is_floating_point or dtype == torch.bool):
        limits = torch.iinfo(dtype)
        if not limits.min <= number <= limits.max:
            prefer_torch(f"a number does not fit {dtype}")


def _define_binary(rule: _Binary, names: str, operator: str | None = None) -> None:
    _define(rule, names, operator)
    if hasattr(Tensor, reflected := f"__r{operator}__"):
        operation(reflected)(lambda x, other: rule(other, x))


_FLOOR_DIVIDE = _Binary("floor_divide", "if", (0, 1), is_exact_for_floats=False)
MAXIMUM, MINIMUM = _Binary("maximum", "bif", ()), _Binary("minimum", "bif", ())
_define_binary(_FLOOR_DIVIDE, "floor_divide", "floordiv")
_define_binary(_Binary("remainder", "if", (0, 1), is_exact_for_floats=False), "remainder", "mod")
_define_binary(MAXIMUM, "maximum")
_define_binary(MINIMUM, "minimum")
_define_binary(_Binary("lshift", "i", (0, 1)), "bitwise_left_shift", "lshift")
_define_binary(_Binary("rshift", "i", (0, 1)), "bitwise_right_shift", "rshift")
for _name in ("and", "or", "xor"):
    _define_binary(_Binary(_name, "bi", (0, 1)), f"bitwise_{_name}", _name)
    _define_binary(_Binary(_name, "bif", (), is_logical=True), f"logical_{_name}")
_ALIASES = ("", "not_equal", "less", "less_equal", "greater", "greater_equal")
for _name, _alias in zip(COMPARISONS, _ALIASES, strict=True):
    _define_binary(_Binary(_name, "bif", (1,)), f"{_name} {_alias}", _name)


def _unary(name: str, x: Tensor, dtype: torch.dtype, into: Tensor | None) -> Tensor:
    return _pointwise(functools.partial(applied, name, dtype), (x,), dtype, into)


def _negate(x: Tensor, *, into: Tensor | None = None) -> Tensor:
    if _checked(x)[0].dtype == torch.bool:
        raise RuntimeError("negation of a bool tensor is not supported")
    return _unary("negate", x, x.dtype, into)


def _abs(x: Tensor, *, into: Tensor | None = None) -> Tensor:
    _check_kind("abs", "if", _checked(x)[0].dtype, ())
    return _unary("abs", x, x.dtype, into)


def _logical_not(x: Tensor, *, into: Tensor | None = None) -> Tensor:
    check_common("logical_not", _checked(x)[0].dtype)
    return _pointwise(lambda value: applied("eq", x.dtype, value, 0), (x,), torch.bool, into)


def _bitwise_not(x: Tensor, *, into: Tensor | None = None) -> Tensor:
    _check_kind("bitwise_not", "bi", _checked(x)[0].dtype, ())
    return (
        _logical_not(x, into=into) if x.dtype == torch.bool else _unary("invert", x, x.dtype, into)
    )


def _float_function(name: str, x: Tensor, *, into: Tensor | None = None) -> Tensor:
    dtype = _checked(x)[0].dtype
    if name not in ("sqrt", "reciprocal"):  # Only these two are correctly rounded.
        prefer_torch(f"torch's {name} rounds in its own way")
    if into is None and name not in ("sqrt", "sigmoid"):
        dtype = steps.float_under_autocast(x)
    layouts = [_as_converted(x, dtype)]
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    operands = ("divide", dtype, 1) if name == "reciprocal" else (name, dtype)
    return _pointwise(functools.partial(applied, *operands), (x,), dtype, into, layouts)


_define(_negate, "neg negative", "neg")
_define(_abs, "abs absolute", "abs")
_define(_logical_not, "logical_not")
_define(_bitwise_not, "bitwise_not", "invert")
for _name in ("exp", "log", "sqrt", "rsqrt", "sigmoid", "reciprocal"):
    _define(functools.partial(_float_function, _name), _name)


def _check_number_fits(number: float, dtype: torch.dtype) -> None:
    _prefer_torch_unless_in_range(number, dtype)
    if not steps.fits(number, dtype):
        prefer_torch(f"a number does not fit {dtype}")
    check_fits(number, dtype)


def _where(condition: Tensor, input: _Given, other: _Given) -> Tensor:
    condition, a, b = _checked(condition, input, other)
    if not isinstance(condition, Tensor) or condition.dtype != torch.bool:
        raise refuse("the condition of torch's where is not a bool tensor", "compare it with 0")
    dtype, layouts = _common_dtype(a, b), [view_of(condition)]
    for x in (a, b):
        if isinstance(x, Tensor):
            check_common("where", x.dtype)
            layouts.append(_as_converted(x, dtype))
        else:
            _check_number_fits(x, dtype)
    return _pointwise(
        functools.partial(chosen, dtype=dtype), (condition, a, b), dtype, None, layouts
    )


operation("where", method=lambda x, condition, other: _where(condition, x, other))(_where)


def _clamp(
    x: Tensor, min: _Given | None = None, max: _Given | None = None, *, into: Tensor | None = None
) -> Tensor:
    names = [name for name, bound in (("maximum", min), ("minimum", max)) if bound is not None]
    if not names:
        raise RuntimeError("clamp(): at least one of 'min' and 'max' must not be None")
    x, *bounds = _checked(x, *(bound for bound in (min, max) if bound is not None))
    numbers = [bound for bound in bounds if not isinstance(bound, Tensor)]
    if not isinstance(x, Tensor) or 0 < len(numbers) < len(bounds):
        raise refuse("torch's clamp reads a bound on the host", "give two tensors or two numbers")
    dtype = _common_dtype(x, *bounds)
    _check_kind("clamp", "if", dtype, (x, *bounds))
    if can_call_torch() and dtype.is_floating_point:
        limits = torch.finfo(dtype)
        if not (numbers and all(limits.tiny <= abs(bound) <= limits.max for bound in numbers)):
            prefer_torch("what torch's clamp gives at a bound of 0 or inf depends on its release")
    if into is not None and dtype != into.dtype:
        if numbers:
            raise RuntimeError(f"a {dtype} result does not fit the {into.dtype} output")
        what = "torch's clamp_ may round or wrap a bound of a wider dtype before it compares"
        raise refuse(what, f"convert the bound to {into.dtype}")
    for number in numbers:
        _check_number_fits(number, widened(dtype))

    def build(value: Operand, *tensors: Operand) -> Operand:
        value = converted(value, dtype)
        for name, bound in zip(
            names, numbers or [converted(t, dtype) for t in tensors], strict=True
        ):
            value = applied(name, widened(dtype), value, bound)
        return converted(value, dtype)

    if numbers:
        return _pointwise(build, (x,), dtype, into, [_as_converted(x, dtype)])
    return _pointwise(build, (x, *bounds), dtype, into)


_define(_clamp, "clamp clip")
_define(lambda x, min, *, into=None: _clamp(x, min, into=into), "clamp_min")
_define(lambda x, max, *, into=None: _clamp(x, None, max, into=into), "clamp_max")
