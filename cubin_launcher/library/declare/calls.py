"""The calls that an overload declares, as a space to search and as requests to trace."""

import functools
import math
from dataclasses import replace

from ... import dtypes
from ...compat import torch_api
from ...plan.text import Printer
from ...shim.arguments import FlatArgument, example_tensor
from ...shim.devices import Device
from ...shim.request import Request
from ...specs import Dim, DimExpression, TensorSpec
from ...symbolic import expr
from ...symbolic.algebra import build
from ...symbolic.expr import Expr, Number, leaves_of
from ...symbolic.scope import Guard
from ...symbolic.search import Point, Space
from ...symbolic.spans import ANY_FLOAT, ANY_INT, Span
from .choices import Choices
from .overload import Overload

MULTIPROCESSORS = expr.fact("multiprocessors")

_TYPICAL_SIZE = 1024
_TYPICAL_NUMBERS: dict[str, Number] = {"int": 64, "float": 0.5}
# A tensor may lie anywhere in one window, which allows every alignment and any order of tensors.
_FIRST_ADDRESS, _ADDRESS_SPACING = 2**40, 2**32


def _address(index: int, spec: TensorSpec) -> Expr:
    return expr.address(index, dtypes.BY_NAME[spec.dtype].itemsize)


class DeclaredCalls:
    def __init__(
        self, overload: Overload, device: Device, multiprocessors: tuple[int, int]
    ) -> None:
        self.overload, self.device = overload, device
        self.subject = f"{overload.title} for sm_{device.capability}"  # For messages.
        self._labels = tuple(parameter.name for parameter in overload.parameters)
        self.dims: dict[Expr, Dim] = {}
        self.numbers: list[Expr] = []  # The int and float parameters, which have no range.
        self.addresses: list[Expr] = []
        self._ranges = {MULTIPROCESSORS: Span.between(*multiprocessors)}
        self._typical: dict[Expr, Number] = {MULTIPROCESSORS: device.multiprocessors}
        self._solution = overload.solution()
        for dim, leaf in self._solution.leaves.items():
            step = dim.multiple_of
            self.dims[leaf], self._ranges[leaf] = dim, Span.between(dim.min, dim.max, step)
            self._typical[leaf] = min(max(_TYPICAL_SIZE // step * step, step, dim.min), dim.max)
        self._declared = [self._declare(index) for index in range(len(overload.parameters))]
        self.space = Space(self._ranges, self._typical)

    def _declare(self, index: int) -> tuple[Expr, ...]:
        spec = self.overload.parameters[index].spec
        if index in self.overload.case or isinstance(spec, Choices):
            return ()
        if isinstance(spec, (Dim, DimExpression)):
            return (self._solution.expression(spec),)
        if not isinstance(spec, TensorSpec):
            self.numbers.append(leaf := expr.scalar(index, spec.__name__))
            self._ranges[leaf] = ANY_FLOAT if spec is float else ANY_INT
            self._typical[leaf] = _TYPICAL_NUMBERS[spec.__name__]
            return (leaf,)
        self.addresses.append(leaf := _address(index, spec))
        last = _FIRST_ADDRESS + len(self.overload.parameters) * _ADDRESS_SPACING
        self._ranges[leaf] = Span.between(_FIRST_ADDRESS, last, leaf.multiple)
        self._typical[leaf] = _FIRST_ADDRESS + index * _ADDRESS_SPACING
        return tuple(map(self._solution.expression, (*spec.shape, *(spec.strides or ()))))

    def request(self, point: Point) -> Request:
        values, arguments = expr.Values(point.__getitem__), []
        for index, (_, spec) in enumerate(self.overload.parameters):
            given = values.each(self._declared[index])
            if index in self.overload.case:  # The overload itself gives the wrapper that value.
                arguments.append(FlatArgument("none", 0, 0, None))
            elif isinstance(spec, TensorSpec):
                address, rank = values[_address(index, spec)], len(spec.shape)
                layout = given[:rank], given[rank:]
                arguments.append(example_tensor(index, spec.dtype, *layout, address))
            else:
                kind = "float" if spec is float else "int"
                arguments.append(FlatArgument(kind, 0, expr.bits_of(given[0]), None))
        device = replace(self.device, multiprocessors=values[MULTIPROCESSORS])
        name, facts = self.overload.name, [0] * len(torch_api.FACTS)
        return Request(name, arguments, self._labels, device, 0, facts, self._declared)

    def sizes_of(self, index: int) -> tuple[Expr, ...]:
        return self._declared[index][
            : len(getattr(self.overload.parameters[index].spec, "shape", ()))
        ]

    def declared(self, index: int, op: str, axis: int = 0) -> Expr:
        """Returns a parameter's "scalar", or the "size" or the "stride" of one of its axes."""
        declared, sizes = self._declared[index], self.sizes_of(index)
        if op != "stride":
            return declared[axis]
        if strides := declared[len(sizes) :]:
            return strides[axis]
        inner = (build("max", size, expr.const(1)) for size in sizes[axis + 1 :])
        return functools.reduce(functools.partial(build, "mul"), inner, expr.const(1))

    def printer(self) -> Printer:
        return Printer(self._labels, {leaf: dim.name for leaf, dim in self.dims.items()})

    def input_bytes(self, point: Point) -> int:
        infos = [each.tensor for each in self.request(point).arguments if each.kind == "tensor"]
        return sum(i.span * dtypes.BY_PACKED[i.dtype].itemsize for i in infos)

    def differ_outside_ranges(self, point: Point, other: Point) -> bool:
        """Whether two calls differ in an address, or in a parameter with no range."""
        return any(point[leaf] != other[leaf] for leaf in self.numbers + self.addresses)

    def round_sizes(self, space: Space) -> Space:
        """Returns `space` with each Dim limited to multiples of 16, if its range has any."""
        ranges = dict(space.ranges)
        for leaf, dim in self.dims.items():
            step = math.lcm(dim.multiple_of, 16)
            multiples = Span.between(dim.min // step * step, dim.max // step * step, step)
            ranges[leaf] = multiples.within(ranges[leaf].low, ranges[leaf].high) or ranges[leaf]
        return replace(space, ranges=ranges)

    def numbers_in(self, guard: Guard) -> list[Expr]:
        return [leaf for leaf in leaves_of(guard.left, guard.right) if leaf in self.numbers]

    def describe(self, point: Point) -> str:
        show, leaves = self.printer(), (*self.dims, *self.numbers)
        return ", ".join(f"{show.expr(leaf)} = {point[leaf]}" for leaf in leaves)
