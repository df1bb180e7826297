"""Numbers that stand for a value of the call, and answer every question as that value would.

Arithmetic builds an expression. A comparison gives a plain bool and records a guard. Whatever
needs the value itself, such as hashing, formatting or `range`, pins it: a guard on that one value.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from .. import limits
from ..containers import sequences
from . import expr as expressions
from .algebra import build
from .expr import INT_MAX, INT_MIN, Expr, Fault, Literals, Number, bits_of, const
from .scope import ALIGNED_BUFFERS, Guard, Scope, active_scope, refuse

# A plain or a symbolic integer. To everything but this module the two are alike.
Int: TypeAlias = int
_T = TypeVar("_T")

# Operations that can raise. They are evaluated in every call, even if their result is unused.
_PARTIAL = {"lshift", "rshift", "pow", "trunc", "floor", "ceil", "round", "fdiv", "fpow", "math"}


class Symbolic:
    __slots__ = ("_expr", "_scope")
    _plain_type: type

    def __init__(self, expr: Expr, scope: Scope) -> None:
        self._expr, self._scope = expr, scope

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets the number pass `isinstance(n, int)`, which looks here after the real type."""
        return self._plain_type

    def __getattr__(self, name: str) -> object:
        if not hasattr(self._plain_type, name):
            raise AttributeError(f"'{self._plain_type.__name__}' object has no attribute '{name}'")
        return getattr(pin(self), name)

    def __bool__(self) -> bool:
        return not _compare("eq", self, 0)

    def __hash__(self) -> int:
        return hash(pin(self))

    def __repr__(self) -> str:
        return repr(pin(self))

    def __format__(self, spec: str) -> str:
        return format(pin(self), spec)

    def __float__(self) -> float:
        return float(pin(self))

    def __int__(self) -> int:
        return int(pin(self))

    def __array__(self, dtype: object = None, copy: object = None) -> object:
        import numpy

        return numpy.asarray(pin(self), dtype=dtype)  # type: ignore[call-overload]

    # NumPy gives a Python number the dtype of the other operand, and `__array__` would be 64 bits.
    def __array_ufunc__(
        self, ufunc: object, method: str, *args: object, **kwargs: object
    ) -> object:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(
        self,
        function: Callable[..., _T],
        types: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> _T:
        args, kwargs = sequences.map_call(pin, args, kwargs)
        return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object]]:
        return self._plain_type, (pin(self),)

    def __pos__(self) -> Symbolic:
        return self


class SymInt(Symbolic):
    __slots__ = ()
    _plain_type = int

    def __index__(self) -> int:
        return int(pin(self))

    def __neg__(self) -> Int:
        return apply("sub", 0, self)

    def __invert__(self) -> Int:
        return apply("sub", -1, self)

    def __abs__(self) -> Int:
        return apply("max", self, -self)

    def __round__(self, digits: int | None = None) -> SymInt:
        return self if digits is None else round(pin(self), digits)

    __trunc__ = __floor__ = __ceil__ = Symbolic.__pos__

    def bit_length(self) -> Int:
        return apply("bit_length", self)


class Identity(SymInt):
    """What id() gives. As a key it pins nothing, since it can equal only another identity."""

    __slots__ = ()

    @classmethod
    def of(cls, address: Symbolic) -> Identity:
        return cls(address._expr, address._scope)

    def __hash__(self) -> int:
        return hash(peek(self))


class SymFloat(Symbolic):
    __slots__ = ()
    _plain_type = float

    def __neg__(self) -> float:
        return apply("fneg", self)

    def __abs__(self) -> float:
        return apply("fabs", self)

    def __round__(self, digits: int | None = None) -> Number:
        return apply("round", self) if digits is None else round(pin(self), digits)

    def __trunc__(self) -> Int:
        return apply("trunc", self)

    def __floor__(self) -> Int:
        return apply("floor", self)

    def __ceil__(self) -> Int:
        return apply("ceil", self)


def _current_scope() -> Scope:
    scope = active_scope()
    assert scope is not None
    return scope


def number(expr: Expr) -> Any:
    """Returns `expr` as a symbolic number of the active scope, or a plain one if it is fixed."""
    scope = _current_scope()
    if expr.is_constant or expr in scope.pinned:
        return expr.constant if expr.is_constant else scope.pinned[expr]
    return (SymFloat if expr.is_float else SymInt)(expr, scope)


def settle(value: _T) -> _T:
    """Returns `value`, as a plain number if it is pinned or left over from an earlier trace. It
    pins a number that another thread uses, or code for which its trace is suspended."""
    if not isinstance(value, Symbolic):
        return value
    scope = active_scope()
    if scope is not None and value._expr.sources <= {"fact", "const"}:
        return scope.pinned.get(value._expr, value)  # A fact means the same in every trace.
    if scope is None or value._scope not in (scope, scope.parent):
        if value._scope.latest.stage > value._scope.stage:
            return settle(_carried(value, scope))
        if not value._scope.is_tracing:
            return value._scope.values[value._expr]
        with value._scope.entered():  # Nothing here could record what is done with the number.
            return pin(value)
    if scope.serves_one_call:
        return scope.values[value._expr]
    return scope.pinned.get(value._expr, value)


def _carried(value: Any, active: Scope | None) -> Any:
    """Returns what a number of an earlier stage is in a later one."""
    earlier, root = value._scope, value._expr
    is_related = active is not None and active.stages is earlier.stages
    scope = active if active is not None and is_related else earlier.latest
    if (earlier.stage, root) in scope.carried:
        return scope.carried[earlier.stage, root]
    if not scope.is_tracing:
        assert not is_related or root in earlier.pinned, "a launch has a number of another stage"
        return earlier.values[root]
    with scope.entered():
        for item in expressions.nodes_of(root):
            if (earlier.stage, item) not in scope.carried:
                operands = [scope.carried[earlier.stage, each] for each in item.operands]
                scope.carried[earlier.stage, item] = _carried_part(earlier, item, operands)
    return scope.carried[earlier.stage, root]


def _carried_part(earlier: Scope, item: Expr, operands: Sequence[Any]) -> Any:
    if item.is_constant or item in earlier.pinned:
        return earlier.values[item]
    if item.operands:
        return apply(item.op, *operands, literals=item.literals)
    if item.op == "fact":
        return number(item)
    assert earlier.stages is not None and earlier.stages.lift is not None
    return earlier.stages.lift(earlier, item)


def expr_of(value: Number | Symbolic) -> Expr:
    value = settle(value)
    return value._expr if isinstance(value, Symbolic) else const(value)


def peek(value: _T) -> _T:
    """Returns this call's value with no guard, for messages and choices that cannot be wrong."""
    value = settle(value)
    return _current_scope().values[value._expr] if isinstance(value, Symbolic) else value


def pin(value: _T) -> _T:
    """Returns this call's value, and records a guard that every call has the same value."""
    value = settle(value)
    if not isinstance(value, Symbolic):
        return value
    scope, expr = _current_scope(), value._expr
    if expr.is_address:
        raise refuse(
            "a tensor's address is used as a plain number, which would be stale in the next call",
            "pass the tensor itself to a Triton kernel or to cl.cuda_kernel",
        )
    plain = scope.values[expr]
    compared = build("bits", expr) if expr.is_float or plain > INT_MAX else expr
    if plain != plain and expr.operands:  # A computed NaN's sign is up to the C++ compiler.
        guard = Guard("feq", expr, expr, False)
    else:
        guard = Guard("eq", compared, const(bits_of(plain)), True)
    scope.assume(guard)
    scope.pins.add(guard)
    scope.pinned[expr] = plain
    return plain


def apply(
    op: str,
    *operands: Number | Symbolic,
    literals: Literals = (),
    exact: Callable[..., object] | None = None,
) -> Any:
    """Applies `op`. If the runtime would fault, pins the operands and calls `exact` on them."""
    operands = tuple(map(settle, operands))
    if any(isinstance(operand, Symbolic) for operand in operands):
        scope = _current_scope()
        exprs = [expr_of(operand) for operand in operands]
        try:
            if op != "bits" and not all(map(_fits, exprs)):
                raise Fault
            result = build(op, *exprs, literals=literals)
            scope.values[result]
        except Fault:
            pass
        else:
            if result.depth > limits.MAX_EXPRESSION_DEPTH:
                raise refuse(
                    f"a number may be at most {limits.MAX_EXPRESSION_DEPTH:,} operations deep",
                    "compute it without a loop, or pass it as an argument",
                )
            if op in ("mod", "and") and "buffer_address" in exprs[0].sources - result.sources:
                if scope.values[exprs[1]] > expressions.MIN_BUFFER_ALIGNMENT:
                    scope.assume(ALIGNED_BUFFERS)
            elif op in _PARTIAL and not (op == "rshift" and exprs[1].low >= 0):
                scope.assume(Guard("defined", result, result, True))
            return number(result)
    return (exact or expressions.OPERATIONS[op])(*map(pin, operands), *literals)


def _fits(expr: Expr) -> bool:
    return expr.is_float or (expr.low <= INT_MAX and expr.high >= INT_MIN)


def always_equal(a: Number, b: Number) -> bool:
    """Whether both have the same expression. Records no guard, so False means "not known"."""
    return expr_of(a) is expr_of(b)


def cdiv(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


def smaller(a: Int, b: Int) -> Int:
    return apply("min", a, b)


def larger(a: Int, b: Int) -> Int:
    return apply("max", a, b)


def to_float(value: Number | Symbolic) -> float:
    return value if isinstance(value, float) else apply("float", value, exact=float)


def _as_floats(a: Number | Symbolic, b: Number | Symbolic) -> tuple[float, float] | None:
    """Converts both to floats, or returns None if a double might not hold an integer exactly."""
    if any(isinstance(value, int) and abs(peek(value)) > 2**53 for value in (a, b)):
        return None
    return to_float(a), to_float(b)


def _compare(op: str, a: Number | Symbolic, b: Number | Symbolic) -> bool:
    """Compares by "eq", "lt" or "le", and records a guard unless the bounds already decide."""
    a, b = settle(a), settle(b)
    plain_op: Callable[[object, object], bool] = getattr(operator, op)
    if not (isinstance(a, Symbolic) or isinstance(b, Symbolic)):
        return plain_op(a, b)
    if isinstance(a, float) or isinstance(b, float):
        floats = _as_floats(a, b)
        return _guard(f"f{op}", *map(expr_of, floats)) if floats else plain_op(pin(a), pin(b))
    if op == "le":
        return not _compare("lt", b, a)

    left, right = expr_of(a), expr_of(b)
    if left is right:
        return op == "eq"
    if left.high < right.low:
        return op == "lt"
    if left.low > right.high or (op == "lt" and left.low >= right.high):
        return False
    if _fits(left) and _fits(right):
        outcome = _guard(op, left, right)
        if outcome and op == "eq" and (left.is_constant or right.is_constant):
            _current_scope().pinned[right if left.is_constant else left] = peek(a)
        return outcome
    if not (_fits(left) or _fits(right)):
        return plain_op(pin(a), pin(b))
    # One side is beyond 64 bits, so the answer holds whenever the other evaluates.
    inside = left if _fits(left) else right
    _current_scope().assume(Guard("defined", inside, inside, True))
    return plain_op(peek(a), peek(b))


def _guard(op: str, left: Expr, right: Expr) -> bool:
    scope = _current_scope()
    outcome = expressions.COMPARISONS[op](scope.values[left], scope.values[right])
    scope.assume(Guard(op, left, right, outcome))
    return outcome


def _part_of_unsigned(name: str, a: Int, b: Int) -> Int | None:
    """Splits an unsigned 64-bit seed by `&`, `%` or `>>` on its bits. None for anything else."""
    is_unsigned = expr_of(a).op == "scalar" and not _fits(expr_of(a))
    if not (is_unsigned and expr_of(b).is_constant and 0 < b <= INT_MAX):
        return None
    if name == "and" or (name == "mod" and b & (b - 1) == 0):
        return apply(name, apply("bits", a), b)
    if name == "rshift" and b < 64:
        return apply("bits", a) >> b & (2 ** (64 - b) - 1)
    return None


def _arithmetic(name: str) -> Callable[[Number, Number], object]:
    exact = getattr(operator, f"__{name}__")
    float_op = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv", "pow": "fpow"}

    def compute(a: Any, b: Any) -> object:
        on_floats = isinstance(a, float) or isinstance(b, float) or name == "truediv"
        if not on_floats and not (name == "pow" and b < 0):
            if name in ("floordiv", "mod") and b == 0:
                return exact(peek(a), 0)
            part = _part_of_unsigned(name, a, b)
            return apply(name, a, b, exact=exact) if part is None else part
        floats = _as_floats(a, b) if name in float_op else None
        return apply(float_op[name], *floats, exact=exact) if floats else exact(pin(a), pin(b))

    return compute


def _method(name: str, function: Callable[..., object], *, reflected: bool = False) -> object:
    def method(self: Any, other: Any, modulus: int | None = None) -> object:
        if modulus is not None:
            return pow(pin(self), pin(other), pin(modulus))
        if not isinstance(other, numbers.Number):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        if isinstance(other, (int, float)):
            return function(a, b)
        exact: Callable[..., object] = getattr(operator, f"__{name}__", divmod)
        return exact(pin(a), pin(b))  # The other is a Fraction, a NumPy scalar or a complex number.

    return method


def _define_operators() -> None:
    names = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    binary = {name: _arithmetic(name) for name in (*names, "and", "or", "xor", "lshift", "rshift")}
    binary["divmod"] = lambda a, b: (a // b, a % b)
    for name, function in binary.items():
        setattr(Symbolic, f"__{name}__", _method(name, function))
        setattr(Symbolic, f"__r{name}__", _method(name, function, reflected=True))
    comparisons: dict[str, Callable[[Number, Number], bool]] = {
        "eq": lambda a, b: _compare("eq", a, b),
        "ne": lambda a, b: not _compare("eq", a, b),
        "lt": lambda a, b: _compare("lt", a, b),
        "le": lambda a, b: _compare("le", a, b),
        "gt": lambda a, b: _compare("lt", b, a),
        "ge": lambda a, b: _compare("le", b, a),
    }
    for name, function in comparisons.items():
        setattr(Symbolic, f"__{name}__", _method(name, function))


_define_operators()
