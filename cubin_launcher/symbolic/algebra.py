"""Building expressions in a simple form, so that most questions about shapes need no guard.

Only integers are rearranged. Float operations keep the program's order, and so its rounding.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable

from .expr import FLOAT_RESULTS, INT_MAX, INT_MIN, Expr, Literals, compute, const, node
from .spans import ANY_FLOAT, Span, estimate

_MAX_FACTORS = 16
_HUGE = 2**512  # Stands for the infinite bound of an integer that may overflow.


def build(op: str, *operands: Expr, literals: Literals = ()) -> Expr:
    """Returns `op` of the operands, simplified. Raises Fault if it faults on constants."""
    if all(operand.is_constant for operand in operands):
        return const(compute(op, [operand.constant for operand in operands], literals))
    if op in FLOAT_RESULTS:
        return node(op, operands, literals, is_float=True)
    simplify = _SIMPLIFIERS.get(op)
    return (simplify and simplify(*operands)) or _integer_node(op, *operands)


def _integer_node(op: str, *operands: Expr) -> Expr:
    low, high, *_ = estimate(op, [*map(_span, operands)]) or (-math.inf, math.inf)
    if op in ("rshift", "floordiv", "bit_length") and _may_overflow(operands[0]):
        low, high = low if low >= 0 else -math.inf, math.inf  # These could make _HUGE look small.
    bounds = (-math.inf if low < INT_MIN else low, math.inf if high > INT_MAX else high)
    multiples = [operand.multiple for operand in operands]
    multiple = {"add": math.gcd(*multiples), "mul": math.prod(multiples)}.get(op, 1)
    return node(op, operands, bounds=bounds, multiple=math.gcd(multiple, 2**16))


def _may_overflow(item: Expr) -> bool:
    return item.low < INT_MIN or item.high > INT_MAX


def _span(item: Expr) -> Span:
    low, high = max(item.low, -_HUGE), min(item.high, _HUGE)
    return ANY_FLOAT if item.is_float else Span.between(low, high)


def _is(value: int, item: Expr) -> bool:
    return item.is_constant and item.constant == value


def _add(a: Expr, b: Expr) -> Expr | None:
    if a.is_constant:
        return build("add", b, a)
    if _is(0, b):
        return a
    if b.is_constant and a.op == "add" and a.operands[1].is_constant:
        return build("add", a.operands[0], build("add", a.operands[1], b))
    if _is(1, b) and (below := _unsmeared(a)):
        return _integer_node("next_power_of_2", build("add", below, b))
    return None


def _unsmeared(item: Expr) -> Expr | None:
    """Returns `n` if `item` is the result of `n |= n >> 1` up to `n |= n >> 32`. That is how
    triton.next_power_of_2 works, which a hook would miss where it is imported by name or copied."""
    for shift in (32, 16, 8, 4, 2, 1):
        if item.op != "or":
            return None
        item, shifted = item.operands
        if shifted.op != "rshift" or shifted.operands != (item, const(shift)):
            return None
    return item


def _sub(a: Expr, b: Expr) -> Expr | None:
    if a is b:
        return const(0)
    if b.is_constant:
        return build("add", a, build("sub", const(0), b))
    if a.op == "add" and b in a.operands:
        return a.operands[a.operands[0] is b]
    return None


def _factorize(item: Expr) -> tuple[int, list[Expr]]:
    factors: list[Expr] = []
    coefficient, pending = 1, [item]
    while pending:
        top = pending.pop()
        if top.is_constant:
            coefficient *= top.constant
        elif top.op == "mul" and len(factors) + len(pending) < _MAX_FACTORS:
            pending += top.operands
        else:
            factors.append(top)
    return coefficient, factors


def _product(coefficient: int, factors: list[Expr]) -> Expr | None:
    if not INT_MIN <= coefficient <= INT_MAX:
        return None
    if coefficient == 0 or not factors:
        return const(coefficient)
    ordered = sorted(factors, key=lambda factor: factor.order)
    ordered += [const(coefficient)] * (coefficient != 1)
    # Multiply from the right, so that the products of a tensor's inner sizes are shared.
    return functools.reduce(lambda rest, first: _integer_node("mul", first, rest), ordered[::-1])


def _mul(a: Expr, b: Expr) -> Expr | None:
    (left, left_factors), (right, right_factors) = _factorize(a), _factorize(b)
    return _product(left * right, left_factors + right_factors)


def _exact_quotient(a: Expr, b: Expr) -> Expr | None:
    (top, top_factors), (bottom, bottom_factors) = _factorize(a), _factorize(b)
    if bottom == 0 or top % bottom or Counter(bottom_factors) - Counter(top_factors):
        return None
    return _product(top // bottom, [*(Counter(top_factors) - Counter(bottom_factors)).elements()])


def _mod(a: Expr, b: Expr) -> Expr | None:
    is_positive = b.is_constant and b.constant > 0
    if _is(0, a) or _exact_quotient(a, b) or (is_positive and a.multiple % b.constant == 0):
        return const(0)
    if is_positive and a.op == "add":
        for term, rest in (a.operands, a.operands[::-1]):
            if term.multiple % b.constant == 0:
                return build("mod", rest, b)
    return None


def _and(a: Expr, b: Expr) -> Expr | None:
    is_low_mask = b.is_constant and 0 < b.constant < 2**62 and b.constant & (b.constant + 1) == 0
    return build("mod", a, const(b.constant + 1)) if is_low_mask else None


def _is_at_most(a: Expr, b: Expr) -> bool:
    is_quotient = a.op == "floordiv" and a.operands[0] is b and b.low >= 0 and a.operands[1].low > 0
    return a is b or a.high <= b.low or is_quotient


_SIMPLIFIERS: dict[str, Callable[..., Expr | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "floordiv": lambda a, b: a if _is(0, a) else _exact_quotient(a, b),
    "mod": _mod,
    "and": _and,
    "min": lambda a, b: a if _is_at_most(a, b) else b if _is_at_most(b, a) else None,
    "max": lambda a, b: a if _is_at_most(b, a) else b if _is_at_most(a, b) else None,
}
