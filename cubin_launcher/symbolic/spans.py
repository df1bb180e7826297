"""Bounding an expression whose leaves have ranges. A span may be too wide, but never too narrow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from . import expr
from .expr import INT_MAX, INT_MIN, Expr, Fault, Number

_MAX_LISTED = 64

# With any one operand varying and the others fixed these only rise or only fall, so their extremes
# lie at the corners. A divisor must also keep its sign.
_MONOTONIC = {
    *("add", "sub", "mul", "floordiv", "min", "max", "lshift", "rshift", "next_power_of_2"),
    *("float", "trunc", "floor", "ceil", "round", "fadd", "fsub", "fmul", "fdiv", "fneg"),
    *("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "atan", "tanh"),
}
_LOWEST_OPERAND = {"sqrt": 0.0, **dict.fromkeys(("log", "log2", "log10"), math.ulp(0.0))}


class Span(NamedTuple):
    """The numbers from `low` to `high`. Integers are `step` apart, and a single one has step 0."""

    low: Any
    high: Any
    step: int = 1
    only: tuple[Number, ...] = ()  # If this is not empty, the span has no other values.

    @classmethod
    def of(cls, values: Iterable[Any]) -> Span | None:
        ordered = sorted(set(values))
        if not ordered:
            return None
        low, high = ordered[0], ordered[-1]
        step = 1 if isinstance(low, float) else math.gcd(*(value - low for value in ordered))
        return cls(low, high, step, tuple(ordered))

    @classmethod
    def between(cls, low: Number, high: Number, step: int = 1) -> Span:
        return cls(low, high, step if high > low else 0)

    @property
    def is_single(self) -> bool:
        return bool(self.low == self.high)

    def listed(self) -> Sequence[Number]:
        """Returns every value, or nothing if there are too many to try one by one."""
        if self.only or self.is_single:
            return self.only or (self.low,)
        if isinstance(self.low, float) or self.high - self.low >= _MAX_LISTED * self.step:
            return ()
        return range(self.low, self.high + 1, self.step)

    def has(self, value: int) -> bool:
        if self.only or self.is_single:
            return value in self.listed()
        return bool(self.low <= value <= self.high and (value - self.low) % self.step == 0)

    def within(self, low: int, high: int) -> Span | None:
        if low <= self.low and self.high <= high:
            return self
        if self.only or self.is_single:
            return Span.of(value for value in self.listed() if low <= value <= high)
        first = max(low + (self.low - low) % self.step, self.low)
        last = min(high - (high - self.low) % self.step, self.high)
        return Span.between(first, last, self.step) if first <= last else None


ANY_INT = Span(INT_MIN, INT_MAX)
ANY_FLOAT = Span(-math.inf, math.inf)


def span_of(item: Expr, operands: Sequence[Span]) -> Span | None:
    """Returns the span of `item` given those of its operands, or None if it always faults."""
    op = item.literals[0] if item.op == "math" else item.op
    is_rough = op not in _MONOTONIC and op != "mod"
    if is_rough or all(span.only or span.is_single for span in operands):
        lists = [span.listed() for span in operands]
        if 0 < math.prod(map(len, lists)) <= _MAX_LISTED:
            return _exactly(item, lists)
    span = estimate(item.op, operands, item.literals) or (ANY_FLOAT if item.is_float else ANY_INT)
    if op in _LOWEST_OPERAND and operands[0].high < _LOWEST_OPERAND[op]:
        return None
    return span if item.is_float else span.within(INT_MIN, INT_MAX)


def _exactly(item: Expr, lists: Sequence[Sequence[Number]]) -> Span | None:
    results = []
    for values in itertools.product(*lists):
        try:
            results.append(expr.compute(item.op, values, item.literals))
        except Fault:
            continue
    return ANY_FLOAT if any(result != result for result in results) else Span.of(results)


def estimate(operation: str, operands: Sequence[Span], literals: expr.Literals = ()) -> Span | None:
    """Returns bounds on an operation's results, even beyond 64 bits, or None if none are known."""
    a, b, op = operands[0], operands[-1], str(literals[0]) if operation == "math" else operation
    if op == "float32_bits":
        return Span.between(0, 2**32 - 1)
    if op == "and" and b.low >= 0:
        return Span.between(0, b.high)
    if op == "mod":
        return _remainder(a, b)
    if op in ("and", "or", "xor") and min(a.low, b.low) >= 0:
        return Span.between(0, 2 ** max(a.high, b.high).bit_length() - 1)
    if op == "fabs":
        return Span(max(a.low, -a.high, 0.0), max(-a.low, a.high))
    if op == "bit_length":
        lowest = max(a.low, -a.high, 0).bit_length()
        return Span.of(range(lowest, max(-a.low, a.high).bit_length() + 1))
    if op not in _MONOTONIC or (op in ("floordiv", "fdiv") and b.low <= 0 <= b.high):
        return None

    ends = [(max(s.low, _LOWEST_OPERAND.get(op, s.low)), s.high) for s in operands]
    try:
        corners = [expr.OPERATIONS[operation](*at, *literals) for at in itertools.product(*ends)]
    except (ArithmeticError, ValueError):
        return None
    low, high = min(corners), max(corners)
    if operation in expr.FLOAT_RESULTS:
        return None if any(corner != corner for corner in corners) else Span(low, high)
    if op == "next_power_of_2":
        powers = (0, *(2**k for k in range(64)))
        return Span.of(n for n in powers if low <= n <= high)
    return Span.between(low, high, _step(op, a, b))


def _step(op: str, a: Span, b: Span) -> int:
    if op in ("add", "sub"):
        return math.gcd(a.step, b.step)
    if op == "mul":
        return math.gcd(a.low * b.step, b.low * a.step, a.step * b.step)
    if op == "floordiv" and b.is_single and a.step % b.low == 0:
        return abs(a.step // b.low)
    if op in ("min", "max"):
        return math.gcd(a.step, b.step, a.low - b.low)
    return 1


def _remainder(a: Span, b: Span) -> Span | None:
    if b.low <= 0:
        return None
    if not b.is_single:
        return a if a.low >= 0 and a.high < b.low else Span.between(0, b.high - 1)
    if a.low // b.low == a.high // b.low:
        return Span.between(a.low % b.low, a.high % b.low, a.step)
    step = math.gcd(a.step, b.low)
    return Span.between(a.low % step, b.low - step + a.low % step, step)
