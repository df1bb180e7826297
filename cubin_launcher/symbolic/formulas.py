"""Formulas: the form in which a manifest stores the shapes of an overload's results.

An engine builds its graph before any size is known, so it cannot ask a plan. A formula is an
integer, ["size", parameter, axis], ["scalar", parameter], or [operation, formula, formula].
"""

import functools
from collections.abc import Sequence
from typing import Any

from .expr import OPERATIONS, Expr, Operations, Values, const, node, nodes_of, read_argument

Formula = int | list[Any]

_MAX_LENGTH = 256
ALLOWED = ("add", "sub", "mul", "floordiv", "mod", "min", "max")


def formula_of(item: Expr) -> Formula | None:
    """Returns `item` as a formula, or None if it is too long or needs what formulas lack."""
    found: dict[Expr, tuple[Formula, int]] = {}  # With lengths, since a shared part is repeated.
    for part in nodes_of(item):
        operands = [found[operand] for operand in part.operands]
        length = 1 + sum(count for _, count in operands)
        if part.is_constant and not part.is_float:
            found[part] = int(part.constant), length
        elif part.op in ("size", "scalar", *ALLOWED) and length <= _MAX_LENGTH:
            found[part] = [part.op, *(formula for formula, _ in operands), *part.literals], length
        else:
            return None
    return found[item][0]


def _expression(formula: Formula) -> Expr:
    if isinstance(formula, int):
        return const(formula)
    op, *rest = formula
    return node(op, tuple(map(_expression, rest))) if op in ALLOWED else node(op, (), tuple(rest))


def evaluate(
    formula: Formula, parameters: Sequence[object], operations: Operations = OPERATIONS
) -> Any:
    return Values(functools.partial(read_argument, parameters), operations)[_expression(formula)]
