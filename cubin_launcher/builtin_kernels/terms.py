"""An elementwise step as data: what it stores, as terms over the elements of its tensors.

Every View and Position in a step has the step's shape, so that one walk serves them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import torch
import triton.language as tl

from ..compat import torch_api
from ..plan.views import View
from ..symbolic.expr import Number
from ..symbolic.numbers import Int

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
TRITON_TYPES = {torch.bool: tl.int1}
TRITON_TYPES |= {getattr(torch, name): getattr(tl, name) for name in _INTEGERS + _FLOATS}

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_WIDENED = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.int32}


@dataclass(frozen=True, eq=False)
class Term:
    """An operation of arithmetic.py, or "check": an index, which must be less than a size."""

    operation: str
    operands: tuple[Operand, ...]
    dtype: torch.dtype  # That of its result.


@dataclass(frozen=True, eq=False)
class Position:
    """An element's coordinate in one dimension: the offset that these strides would give it."""

    shape: tuple[Int, ...]
    strides: tuple[Int, ...]

    @classmethod
    def along(cls, dim: int, shape: tuple[Int, ...]) -> Position:
        return cls(shape, tuple(int(other == dim) for other in range(len(shape))))


@dataclass(frozen=True, eq=False)
class Gathered:
    """The element that lies further on from one of `start` by each index times its stride."""

    start: View
    operands: tuple[Operand, ...]  # The indices, which are int64.
    strides: tuple[Int, ...]


Walked: TypeAlias = View | Position
Operand: TypeAlias = Term | Gathered | Walked | Number


class Step(NamedTuple):
    stores: dict[View, Operand]  # No two are in one storage.
    is_part: bool = (
        False  # Whether it fills its own part of a new tensor, as each input of cat does.
    )

    def parts(self) -> list[Operand]:
        """Returns each part of the stored values once, after its own operands."""
        found: dict[int, Operand] = {}

        def visit(part: Operand) -> None:
            if id(part) not in found:
                for operand in part.operands if isinstance(part, (Term, Gathered)) else ():
                    visit(operand)
                found[id(part)] = part

        for value in self.stores.values():
            visit(value)
        return [*found.values()]

    def reads(self) -> Iterator[tuple[View, bool]]:
        """Yields each view that is read, and whether that is element by element."""
        for part in self.parts():
            if isinstance(part, (View, Gathered)):
                yield (part, True) if isinstance(part, View) else (part.start, False)


def dtype_of(operand: Operand) -> torch.dtype:
    if isinstance(operand, Term):
        return operand.dtype
    if isinstance(operand, (View, Gathered)):
        return torch_api.DTYPES[(operand if isinstance(operand, View) else operand.start).dtype]
    return torch.float64 if isinstance(operand, float) else torch.int64


def converted(operand: Operand, dtype: torch.dtype) -> Operand:
    if isinstance(operand, int) and 2**63 <= operand < 2**64:  # Torch takes these too.
        operand = float(operand) if dtype.is_floating_point else operand - 2**64
    return operand if dtype_of(operand) == dtype else Term("convert", (operand,), dtype)


def widened(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which torch computes with `dtype`."""
    return _WIDENED.get(dtype, dtype)


def applied(operation: str, dtype: torch.dtype, *operands: Operand) -> Operand:
    """Does an operation as torch does in `dtype`. A number is not rounded to that first."""
    wide = widened(dtype)
    given = (x if isinstance(x, (int, float)) else converted(x, dtype) for x in operands)
    result = torch.bool if operation in COMPARISONS else wide
    term = Term(operation, tuple(converted(x, wide) for x in given), result)
    return term if operation in COMPARISONS else converted(term, dtype)


def chosen(condition: Operand, a: Operand, b: Operand, dtype: torch.dtype) -> Term:
    return Term("where", (condition, converted(a, dtype), converted(b, dtype)), dtype)


def rewriter(
    change: Callable[[Walked], Operand], move: Callable[[View], View] = lambda view: view
) -> Callable[[Operand], Operand]:
    """Returns a function that copies terms. `change` gives what stands for each View and Position
    in them, and `move` the start of each Gathered. What the terms share stays shared."""
    made: dict[int, Operand] = {}

    def rewrite(part: Operand) -> Operand:
        if id(part) not in made:
            if isinstance(part, (Term, Gathered)):
                copy = replace(part, operands=tuple(map(rewrite, part.operands)))
                is_gather = isinstance(copy, Gathered)
                made[id(part)] = replace(copy, start=move(copy.start)) if is_gather else copy  # type: ignore[arg-type,union-attr]
            else:
                made[id(part)] = change(part) if isinstance(part, (View, Position)) else part
        return made[id(part)]

    return rewrite
