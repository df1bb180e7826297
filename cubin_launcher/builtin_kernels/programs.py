"""Turning a step's terms into a program: a constexpr, which the kernel unrolls when it is compiled.

A program is text, as in "load 1; convert 0 fp32; real 0", since Triton 3.6 takes no tuple that has
text in it. Each instruction is a name and up to three fields. It adds one value to those that the
kernel holds, and later instructions refer to that value by its place among them.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from ..lowering.triton_call import Words
from ..plan.views import View
from ..symbolic.expr import Number
from ..symbolic.numbers import Int
from .terms import TRITON_TYPES, Gathered, Operand, Position, Step, Term, Walked


@triton.constexpr_function
def length_of(program: str) -> int:
    return len(program.split(";")) if program else 0


@triton.constexpr_function
def field(program: str, instruction: int, place: int) -> str | int | tl.dtype | None:
    name, *fields = program.split(";")[instruction].split()
    if place == 0 or place > len(fields):
        return None if place else name
    return int(text) if (text := fields[place - 1]).isdigit() else tl.dtype(text)


class Program:
    def __init__(self, step: Step, given: Sequence[Operand] = ()) -> None:
        """`given` are parts of the step that stand for a first value, which the kernel holds."""
        self.walked: list[Walked] = [*step.stores]
        self.gather_strides: list[Int] = []
        self._words: list[Number] = []
        self._instructions: list[str] = []
        self._first = 1 if given else 0
        self._places = dict.fromkeys(map(id, given), 0)
        for part in step.parts():
            if id(part) not in self._places:
                self._places[id(part)] = self._add_part(part)
        self.stored = tuple(self._places[id(value)] for value in step.stores.values())

    @property
    def text(self) -> str:
        return "; ".join(self._instructions)

    @property
    def words(self) -> Words | None:
        return Words(self._words) or None

    def has(self, *names: str) -> bool:
        return any(instruction.split()[0] in names for instruction in self._instructions)

    def _add(self, name: str, *fields: object) -> int:
        self._instructions.append(" ".join([name, *(str(x) for x in fields if x is not None)]))
        return self._first + len(self._instructions) - 1

    def _add_part(self, part: Operand) -> int:
        if isinstance(part, Term):
            dtype = [TRITON_TYPES[part.dtype]] * (part.operation == "convert")
            return self._add(part.operation, *(self._places[id(x)] for x in part.operands), *dtype)
        if isinstance(part, Gathered):
            offset = None
            for index, stride in zip(part.operands, part.strides, strict=True):
                offset = self._add(
                    "offset", self._places[id(index)], len(self.gather_strides), offset
                )
                self.gather_strides.append(stride)
            self.walked.append(part.start)
            return self._add("gather", len(self.walked) - 1, offset)
        if isinstance(part, (View, Position)):
            self.walked.append(part)
            return self._add("load" if isinstance(part, View) else "position", len(self.walked) - 1)
        self._words.append(part)
        return self._add("real" if isinstance(part, float) else "integer", len(self._words) - 1)
