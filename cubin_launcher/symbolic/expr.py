"""Expressions over a call's sizes, strides, addresses and scalars, and what they evaluate to.

Equal expressions are one object. Evaluation is the reference for csrc/expr.cc: Python's own
arithmetic, with a Fault wherever Python would raise or need more than 64 bits.
"""

from __future__ import annotations

import ctypes
import math
import operator
import struct
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from .. import locks

INT_MIN, INT_MAX = -(2**63), 2**63 - 1
BUFFER_ALIGNMENT, MIN_BUFFER_ALIGNMENT = 256, 16

MATH_FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)

FLOAT_RESULTS = {"float", "fadd", "fsub", "fmul", "fdiv", "fpow", "fneg", "fabs", "math"}

Number = int | float
Literals = tuple[int | str, ...]  # Plain data in an expression, such as an argument's position.
Operations = Mapping[str, Callable[..., Any]]  # A replacement for the table OPERATIONS.


class Fault(ArithmeticError):
    """An expression has no value, or none that fits 64 bits. The plan does not serve the call."""


class Expr:
    """An operation or a leaf, made by `node`. In every call, an integer expression lies between
    `low` and `high` and is a multiple of `multiple`."""

    __slots__ = (
        *("__weakref__", "depth", "high", "is_float", "literals", "low"),
        *("multiple", "op", "operands", "order", "sources"),
    )
    op: str
    operands: tuple[Expr, ...]
    literals: tuple[Any, ...]
    is_float: bool
    low: Number
    high: Number
    multiple: int
    depth: int
    sources: frozenset[str]  # The `op` of each leaf and constant in the expression.
    order: Literals  # A sort key that is the same in every process.

    @property
    def is_constant(self) -> bool:
        return self.op == "const"

    @property
    def constant(self) -> Any:
        return float_from_bits(self.literals[0]) if self.is_float else self.literals[0]

    @property
    def is_address(self) -> bool:
        """True for a pointer or most of one, and False for a remainder such as `pointer % 16`."""
        return bool(self.sources & {"address", "buffer_address"}) and self.high - self.low > 2**16


_interned: weakref.WeakValueDictionary[tuple[object, ...], Expr] = weakref.WeakValueDictionary()
_interning = locks.new_lock()


def node(
    op: str,
    operands: tuple[Expr, ...] = (),
    literals: Literals = (),
    *,
    is_float: bool = False,
    bounds: tuple[Number, Number] = (-math.inf, math.inf),
    multiple: int = 1,
) -> Expr:
    key = (op, operands, literals, is_float, bounds, multiple)
    with _interning:
        if (known := _interned.get(key)) is not None:
            return known
        made = Expr()
        made.op, made.operands, made.literals, made.is_float = op, operands, literals, is_float
        (made.low, made.high), made.multiple = bounds, multiple
        made.depth = max((operand.depth + 1 for operand in operands), default=0)
        if operands:
            made.sources = frozenset().union(*(operand.sources for operand in operands))
            shape = repr((op, [operand.order for operand in operands], literals))
            made.order = (1, zlib.crc32(shape.encode()))
        else:
            made.sources, made.order = frozenset([op]), (0, op, *literals)
        _interned[key] = made
        return made


def const(value: Number) -> Expr:
    if isinstance(value, float):
        return node("const", literals=(bits_of(value),), is_float=True)
    return node("const", literals=(int(value),), bounds=(value, value), multiple=abs(value))


def scalar(argument: int, kind: str) -> Expr:
    bounds = {"int": (INT_MIN, INT_MAX), "unsigned": (2**63, 2**64 - 1)}
    if kind == "float":
        return node("scalar", literals=(argument,), is_float=True)
    return node("scalar", literals=(argument,), bounds=bounds[kind])


def size(argument: int, dim: int, *, at_least: int) -> Expr:
    return node("size", literals=(argument, dim), bounds=(at_least, INT_MAX))


def stride(argument: int, dim: int) -> Expr:
    return node("stride", literals=(argument, dim), bounds=(INT_MIN, INT_MAX))


def address(argument: int, alignment: int = 1) -> Expr:
    return node("address", literals=(argument,), bounds=(0, INT_MAX), multiple=alignment)


def buffer_address(serial: int) -> Expr:
    """Buffers are allocated after guards are checked, so this must simplify away, as in `% 16`."""
    return node("buffer_address", (), (serial,), bounds=(1, INT_MAX), multiple=BUFFER_ALIGNMENT)


def fact(name: str) -> Expr:
    return node("fact", literals=(name,), bounds=(0, INT_MAX))


def bits_of(value: Number) -> int:
    """Returns the eight bytes in which the runtime holds `value`, as a signed integer."""
    if isinstance(value, float):
        return int(struct.unpack("<q", struct.pack("<d", value))[0])
    return value - 2**64 if value > INT_MAX else value


def float_from_bits(bits: int) -> float:
    return float(struct.unpack("<d", struct.pack("<q", bits))[0])


def _narrow_bits(value: float, mantissa_bits: int) -> int:
    """Returns the bits of `value` as a 16-bit float. It is rounded once, to nearest even."""
    exponent_bits = 15 - mantissa_bits
    min_exponent = 2 - 2 ** (exponent_bits - 1)
    infinity = (2**exponent_bits - 1) << mantissa_bits
    sign = 0x8000 if bits_of(value) < 0 else 0
    if not math.isfinite(value):
        return sign | infinity | math.isnan(value) << (mantissa_bits - 1)
    exponent = max(math.frexp(value)[1] - 1, min_exponent) if value else min_exponent
    units = round(math.ldexp(abs(value), mantissa_bits - exponent))
    return sign | min(((exponent - min_exponent) << mantissa_bits) + units, infinity)


def _exponent(value: int) -> int:
    if not 0 <= value <= 63:
        raise Fault
    return value


def _exact_float(value: int) -> float:
    """Faults above 2^53, where Python compares and divides integers more exactly than doubles."""
    if abs(value) > 2**53:
        raise Fault
    return float(value)


def _finite(value: float | complex) -> float:
    if isinstance(value, complex) or not math.isfinite(value):
        raise Fault
    return float(value)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshift": lambda a, b: a << _exponent(b),
    "rshift": operator.rshift,
    "pow": lambda a, b: a ** _exponent(b),
    "bit_length": int.bit_length,
    "next_power_of_2": lambda n: 1 << (n - 1).bit_length() if n > 0 else 0,
    "float": _exact_float,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "fpow": lambda x, y: _finite(x**y),
    "fneg": operator.neg,
    "fabs": abs,
    "math": lambda x, name: _finite(getattr(math, name)(x)),
    "bits": bits_of,
    "float32_bits": lambda x: int.from_bytes(bytes(ctypes.c_float(x)), "little"),
    "float16_bits": lambda x: _narrow_bits(x, 10),
    "bfloat16_bits": lambda x: _narrow_bits(x, 7),
}

COMPARISONS: dict[str, Callable[[Number, Number], bool]] = {
    "eq": operator.eq,
    "lt": operator.lt,
    "feq": operator.eq,
    "flt": operator.lt,
    "fle": operator.le,
}


def compute(op: str, values: Sequence[Number], literals: Literals = ()) -> Number:
    try:
        result: Number = OPERATIONS[op](*values, *literals)
    except (ArithmeticError, ValueError) as error:
        raise Fault(op) from error
    for value in [result] if op == "bits" else [result, *values]:
        if isinstance(value, int) and not INT_MIN <= value <= INT_MAX:
            raise Fault(op)
    return result


def postorder(root: Expr, done: Container[Expr]) -> Iterator[Expr]:
    """Yields each part of `root` after its operands. The caller must add each part to `done`."""
    pending = [root]  # A wrapper's loops make chains that are too deep for recursion.
    while pending:
        top = pending[-1]
        if top in done:
            pending.pop()
        elif missing := [operand for operand in top.operands if operand not in done]:
            pending += reversed(missing)
        else:
            yield pending.pop()


def leaves_of(*roots: Expr) -> list[Expr]:
    """Returns the leaves that the expressions read from a call. Constants are left out."""
    return [item for item in nodes_of(*roots) if not (item.operands or item.is_constant)]


def nodes_of(*roots: Expr) -> list[Expr]:
    """Returns every part of the expressions once, each after its operands."""
    seen: dict[Expr, None] = {}
    for root in roots:
        for item in postorder(root, seen):
            seen[item] = None
    return list(seen)


class Values:
    """Evaluates expressions for one call. This is the only evaluator in Python.

    `read` evaluates a leaf. With `operations`, the numbers may be of another kind, such
    as torch's or TensorRT's symbolic sizes, and nothing is checked for overflow.
    """

    def __init__(self, read: Callable[[Expr], Any], operations: Operations | None = None) -> None:
        self._read, self._operations = read, operations
        self._known: dict[Expr, Any] = {}

    def __getitem__(self, root: Expr) -> Any:
        known = self._known
        for item in postorder(root, known):
            operands = [known[operand] for operand in item.operands]
            if not operands:
                known[item] = item.constant if item.is_constant else self._read(item)
            elif self._operations is None:
                known[item] = compute(item.op, operands, item.literals)
            else:
                known[item] = self._operations[item.op](*operands, *item.literals)
        return known[root]

    def each(self, roots: Iterable[Expr]) -> tuple[Any, ...]:
        return tuple(self[root] for root in roots)


def read_argument(arguments: Sequence[Any], leaf: Expr) -> Any:
    """Reads a size, a stride or a number from arguments whose tensors behave as torch's do."""
    index, *dim = leaf.literals
    if leaf.op == "scalar":
        return arguments[index]
    return arguments[index].shape[dim[0]] if leaf.op == "size" else arguments[index].stride(*dim)
