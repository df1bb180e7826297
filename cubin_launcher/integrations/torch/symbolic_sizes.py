"""A plan's expressions and guards on torch's symbolic sizes."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ...symbolic import expr
from ...symbolic.expr import COMPARISONS, Operations, Values
from ...symbolic.scope import Guard

Condition: TypeAlias = bool | torch.SymBool


def _next_power_of_2(n: int | torch.SymInt) -> int:
    """Uses comparisons, so that torch guards a symbolic size to a range and not to one value."""
    power = 1
    while power < n:
        power *= 2
    return power if n > 0 else 0


def _without_guard(builtin: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    """Picks the built-in under torch.compile, which refuses torch's function on plain numbers."""
    return lambda *args: (builtin if torch.compiler.is_dynamo_compiling() else symbolic)(*args)


SYMBOLIC_OPERATIONS: Operations = {
    **expr.OPERATIONS,
    **dict.fromkeys(("pow", "fpow"), operator.pow),
    "min": _without_guard(min, torch.sym_min),
    "max": _without_guard(max, torch.sym_max),
    "float": _without_guard(float, torch.sym_float),
    "next_power_of_2": _next_power_of_2,
    "bit_length": lambda n: int(math.log2(_next_power_of_2(abs(n) + 1))),
    "bits": lambda x: expr.bits_of(float(x) if isinstance(x, (float, torch.SymFloat)) else x),
    "xor": lambda a, b: operator.xor(int(a), int(b)),
    "math": lambda x, name: getattr(math, name)(x),
}


def condition_of(guard: Guard, values: Values) -> Condition:
    """Returns the guard as a bool that torch can assume, or check when the graph runs."""
    op, left, right, outcome = guard
    if op not in ("eq", "lt"):
        return bool(COMPARISONS[op](values[left], values[right])) == outcome
    # A bound on a power of two becomes one on its operand, which holds over a far wider range.
    if op == "lt" and left.op == "next_power_of_2" and right.is_constant and right.constant > 1:
        size, bound = values[left.operands[0]], 1 << (right.constant - 1).bit_length() - 1
        return size <= bound if outcome else size > bound
    if op == "lt" and right.op == "next_power_of_2" and left.is_constant and left.constant > 0:
        size, bound = values[right.operands[0]], 1 << left.constant.bit_length() - 1
        return size > bound if outcome else size <= bound
    opposite = operator.ne if op == "eq" else operator.ge
    return (COMPARISONS[op] if outcome else opposite)(values[left], values[right])
