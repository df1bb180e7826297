"""sum() and math.sumprod() of symbolic numbers, with the bits that this Python gives plain ones.

From 3.12 on, sum() keeps the rounding error of each addition of a float and adds the errors at the
end. It does so only for real floats, and would add symbolic ones naively.
"""

import functools
import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from ...symbolic.expr import INT_MAX, INT_MIN
from ...symbolic.numbers import Symbolic, apply, peek, pin, smaller, to_float

IS_COMPENSATED = sum([2.0**53, 1.0, 1.0]) != 2.0**53
_COMPENSATES_INTEGERS = sum([2.0**53, 1, 1]) != 2.0**53  # From 3.14 on.


def _has_symbolic(values: Iterable[object]) -> bool:
    return any(isinstance(value, Symbolic) for value in values)


def traced_sum(iterable: Iterable[Any], /, start: Any = 0) -> object:
    """Replaces sum(). A list of plain values is left to Python, as this file's own sums are."""
    is_plain = iterable.__class__ is list and not _has_symbolic([start, *iterable])
    if is_plain or not isinstance(start, numbers.Number):
        return NotImplemented
    terms: list[Any] = [start]
    rest = iter(iterable)
    for item in rest:
        if not isinstance(item, numbers.Number):
            # An item such as a tensor is added at once, because the next may reuse its memory.
            return functools.reduce(operator.add, rest, _sum_of_numbers(terms) + item)
        terms.append(item)
    return _sum_of_numbers(terms)


def _pinned_sum(terms: Sequence[float]) -> float:
    return sum([pin(term) for term in terms[1:]], pin(terms[0]))


def _sum_of_numbers(terms: Sequence[float]) -> float:
    if not (_has_symbolic(terms) and all(term.__class__ in (int, float, bool) for term in terms)):
        return _pinned_sum(terms)
    first_float = next((i for i, term in enumerate(terms) if isinstance(term, float)), len(terms))
    if len(terms) - max(first_float, 1) <= 1 or terms[0].__class__ is bool:
        return functools.reduce(operator.add, terms)  # One addition has no error worth keeping.
    # An integer that leaves a machine word also makes Python leave its fast paths.
    total = terms[0]
    if not all(_fits_a_word(term) for term in terms if isinstance(term, int)):
        return _pinned_sum(terms)
    for term in terms[1 : first_float + 1]:
        if not _fits_a_word(total):
            return _pinned_sum(terms)
        total += term
    compensated = _compensated(total, terms[first_float + 1 :])
    return _pinned_sum(terms) if compensated is None else compensated


def _fits_a_word(integer: float) -> bool:
    return bool(INT_MIN <= integer <= INT_MAX)


def _compensated(total: float, terms: Sequence[float]) -> float | None:
    """Adds as Python does. Returns None if an error overflows, which in Python it might not."""
    errors = 0.0
    for term in terms:
        addend = to_float(term)
        before, total = total, total + addend
        if isinstance(term, float) or _COMPENSATES_INTEGERS:
            # Knuth's two-sum. Python finds the same exact error by comparing the operands, which
            # here would be a guard, and so a plan for each order of their magnitudes.
            share = total - before
            errors += (before - (total - share)) + (addend - share)
    if math.isfinite(peek(total)) and not math.isfinite(peek(errors)):
        return None
    # Beside an infinite total the errors are NaN, and Python drops them. NaN ** 0 is 1, which
    # leaves such a total alone, so that this needs no guard either.
    is_finite = smaller(0x7FF - (apply("bits", total) >> 52 & 0x7FF), 1)
    return total - (0.0 - errors**is_finite)  # Unlike adding them, this keeps a total of -0.0.


def traced_sumprod(p: Iterable[float], q: Iterable[float], /) -> object:
    """Replaces math.sumprod(). It pins floats, which Python multiplies with extra precision."""
    if p.__class__ is list and q.__class__ is list and not _has_symbolic([*p, *q]):
        return NotImplemented
    left, right = list(p), list(q)
    if len(left) != len(right):
        raise ValueError("Inputs are not the same length")
    if not any(isinstance(value, float) for value in (*left, *right)):
        return functools.reduce(operator.add, map(operator.mul, left, right), 0)
    return math.sumprod([*map(pin, left)], [*map(pin, right)])  # type: ignore[attr-defined]
