"""Formulas: the form in which a manifest stores the shapes of an overload's results.

An engine builds its graph before any size is known, so it cannot ask a plan. A formula is an
integer, ["size", parameter, axis], ["scalar", parameter], or [operation, formula, formula]. In the
relations between an overload's parameters, it may also be ["stride", parameter, axis].
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

from .algebra import build
from .expr import OPERATIONS, Expr, Operations, Values, const, node, nodes_of, read_argument

Formula = int | list[Any]

_MAX_LENGTH = 256
ALLOWED = ("add", "sub", "mul", "floordiv", "mod", "min", "max")


def defined_leaf(name: str, formula: Formula, bounds: tuple[int, int], multiple: int) -> Expr:
    """Returns a leaf with its own range, for a Dim that a call gives only through a formula."""
    return node("dim", (), (name, json.dumps(formula)), bounds=bounds, multiple=multiple)


def definition_of(leaf: Expr) -> Expr:
    return expression_of(json.loads(leaf.literals[1]))


def stride_matters(sizes: Sequence[Expr], axis: int) -> Expr:
    """Returns 1 if some element's address depends on the stride of this axis, and else 0."""
    counts = (build("max", build("sub", sizes[axis], const(1)), const(0)), *sizes)
    return functools.reduce(functools.partial(build, "min"), counts, const(1))


def formula_of(item: Expr, *, with_strides: bool = False) -> Formula | None:
    """Returns `item` as a formula, or None if it is too long or needs what formulas lack."""
    found: dict[Expr, tuple[Formula, int]] = {}  # With lengths, since a shared part is repeated.
    ops = ("size", "scalar", *ALLOWED, *["stride"] * with_strides)
    for part in nodes_of(item):
        operands = [found[operand] for operand in part.operands]
        length = 1 + sum(count for _, count in operands)
        if part.is_constant and not part.is_float:
            found[part] = int(part.constant), length
        elif part.op == "dim":
            if (inner := formula_of(definition_of(part), with_strides=with_strides)) is None:
                return None
            found[part] = inner, str(inner).count("[")
        elif part.op in ops and length <= _MAX_LENGTH:
            found[part] = [part.op, *(formula for formula, _ in operands), *part.literals], length
        else:
            return None
    return found[item][0]


def expression_of(formula: Formula) -> Expr:
    if isinstance(formula, int):
        return const(formula)
    op, *rest = formula
    return node(op, tuple(map(expression_of, rest))) if op in ALLOWED else node(op, (), tuple(rest))


def evaluate(
    formula: Formula, parameters: Sequence[object], operations: Operations = OPERATIONS
) -> Any:
    return Values(functools.partial(read_argument, parameters), operations)[expression_of(formula)]
