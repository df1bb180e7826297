"""Relating a jit function's plan, which is about any call, to the Dims of a warm-up.

The plan reads sizes, strides and numbers by their place among a call's flat arguments. Where the
warm-up has declared one, it is an expression of the Dims. All others are those of the example.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from .. import dtypes
from ..library.build.coverage import Found
from ..library.declare.calls import DeclaredCalls
from ..shim.arguments import FlatArgument
from ..shim.request import Request
from ..specs import TensorSpec
from ..symbolic.algebra import build
from ..symbolic.expr import Expr, Values, const, postorder
from ..symbolic.scope import Guard, Scope
from ..symbolic.search import Point

_FIRST_MARKER = 0x5EED_0000_0001  # No argument of a real example is this number.


class Example:
    """The value of each parameter in one declared call."""

    def __init__(self, calls: DeclaredCalls, point: Point) -> None:
        self.values = [*map(_value_of, calls.request(point).arguments)]
        # The same call with numbers that can be recognised, as its TensorSpecs can by identity.
        self.marked = [
            type(value)(_FIRST_MARKER + index) if isinstance(value, (int, float)) else value
            for index, value in enumerate(self.values)
        ]

    def parameters_among(self, values: Iterable[object], start: int = 0) -> dict[int, int]:
        """Returns the index of the parameter, by place, of each of `values` that is marked."""
        known = {_key(value): index for index, value in enumerate(self.marked) if value is not None}
        keys = enumerate(map(_key, values), start)
        return {place: known[key] for place, key in keys if key in known}


def _value_of(argument: FlatArgument) -> object:
    if argument.kind != "tensor":
        return None if argument.kind == "none" else argument.number()
    info = argument.tensor
    return TensorSpec(info.shape, dtypes.BY_PACKED[info.dtype].name, strides=info.strides)


def _key(value: object) -> object:
    return (type(value), value) if type(value) in (int, float) else id(value)


def flat_values(arguments: Sequence[FlatArgument], owners: Sequence[object]) -> list[object]:
    pairs = zip(arguments, owners, strict=True)
    return [each.number() if each.kind in ("int", "float") else owner for each, owner in pairs]


@dataclass
class Translation:
    calls: DeclaredCalls
    example: Values
    parameters: dict[int, int]  # By flat argument.
    _known: dict[Expr, Expr] = field(default_factory=dict)
    _pins: list[Guard] = field(default_factory=list)

    def pin_other_numbers(self, point: Point) -> None:
        """Limits the plan to this call's value of each number that is none of its inputs."""
        values = Values(point.__getitem__)
        for index, argument in enumerate(self.calls.request(point).arguments):
            if argument.kind in ("int", "float") and index not in self.parameters.values():
                number = self.calls.declared(index, "scalar")
                number = build("bits", number) if number.is_float else number
                self._pins.append(Guard("eq", number, const(values[number]), True))

    def expression(self, root: Expr) -> Expr:
        known = self._known
        for item in postorder(root, known):
            operands = [known[operand] for operand in item.operands]
            is_leaf = not operands
            known[item] = (
                self._leaf(item) if is_leaf else build(item.op, *operands, literals=item.literals)
            )
        return known[root]

    def _leaf(self, leaf: Expr) -> Expr:
        is_declarable = leaf.op in ("size", "stride", "scalar")
        if not (is_declarable and leaf.literals[0] in self.parameters):
            return const(self.example[leaf])
        place, *axis = leaf.literals
        return self.calls.declared(self.parameters[place], leaf.op, *axis)

    def scope(self, scope: Scope) -> Scope:
        """Leaves out the guards that hold in every declared call. Variants have a parent."""
        made = Scope(scope.values, scope.parent and self.scope(scope.parent))
        for guard, line in scope.guards.items():
            left, right = self.expression(guard.left), self.expression(guard.right)
            if not (left.is_constant and right.is_constant):
                made.guards[own := Guard(guard.op, left, right, guard.outcome)] = line
                made.pins |= {own} if guard in scope.pins else set()
        for pin in () if scope.parent else self._pins:
            made.guards[pin] = "the line that reads it from its container"
            made.pins.add(pin)
        return made


@dataclass
class FoundByExample(Found):
    example: Request
    translation: Translation

    def request_at(self, point: Point) -> Request:
        declared, arguments = self.calls.request(point).arguments, [*self.example.arguments]
        for place, index in self.translation.parameters.items():
            new, old = declared[index], arguments[place]
            arguments[place] = (
                old.with_tensor(shape=new.tensor.shape, strides=new.tensor.strides)
                if old.kind == "tensor"
                else new
            )
        return replace(self.example, arguments=arguments)

    def in_dims(self, item: Expr) -> Expr:
        return self.translation.expression(item)

    def scope_in_dims(self, scope: Scope) -> Scope:
        return self.translation.scope(scope)
