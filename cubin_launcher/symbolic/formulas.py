"""The shapes of an overload's results as formulas that hold in all of its plans.

A graph of an engine is built before any size is known, so it cannot ask a plan. A formula is an
integer, ["size", parameter, axis], ["scalar", parameter], or [operation, formula, formula].
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..plan.plan import Plan
from .expr import Expr, nodes_of
from .scope import Guard
from .search import Space

Formula = int | list[Any]

_MAX_LENGTH = 256

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "min": min,
    "max": max,
}


def formula_of(item: Expr) -> Formula | None:
    """None if it takes more than OPERATIONS, sizes and integer parameters, or is very long."""
    found: dict[Expr, tuple[Any, int]] = {}  # Each with its length, which sharing can double.
    for part in nodes_of(item):
        operands = [found[operand] for operand in part.operands]
        length = 1 + sum(count for _, count in operands)
        if part.is_constant and not part.is_float:
            found[part] = int(part.constant), length
        elif part.op in ("size", "scalar", *OPERATIONS) and length <= _MAX_LENGTH:
            found[part] = [part.op, *(formula for formula, _ in operands), *part.literals], length
        else:
            return None
    formula: Formula = found[item][0]
    return formula


def evaluate(
    formula: Formula, parameters: Sequence[Any], operations: Mapping[str, Any] = OPERATIONS
) -> Any:
    if isinstance(formula, int):
        return formula
    op, first, *rest = formula
    if op in ("size", "scalar"):
        return parameters[first].shape[rest[0]] if rest else parameters[first]
    return operations[op](*(evaluate(part, parameters, operations) for part in (first, *rest)))


def common_shapes(plans: Sequence[Plan], space: Space) -> list[list[Formula] | None]:
    """For each result tensor. None if its rank varies, or no plan's sizes hold in the others."""

    def holds_everywhere(size: Expr, sizes: Sequence[Expr]) -> bool:
        return not any(
            own is not size and space.may_meet([*plan.guards, Guard("eq", own, size, False)])
            for plan, own in zip(plans, sizes, strict=True)
        )

    def common(shapes: Sequence[tuple[Expr, ...]]) -> Any:
        if len({len(shape) for shape in shapes}) > 1:
            return None
        found = [
            next((formula_of(s) for s in dict.fromkeys(sizes) if holds_everywhere(s, sizes)), None)
            for sizes in zip(*shapes, strict=True)
        ]
        return None if None in found else found

    by_plan = ([tensor.layout.shape for tensor in plan.result_tensors] for plan in plans)
    return [common(shapes) for shapes in zip(*by_plan, strict=True)]
