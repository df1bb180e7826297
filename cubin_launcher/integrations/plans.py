"""What every adapter does with plans: find the one for an example call, and build its result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..callables.plan_cache import PlanCache
from ..compat import torch_api
from ..library.format.manifest import OverloadFields
from ..library.loaded import Export
from ..plan.decoding import DecodedPlan, decode
from ..plan.encoding import encode
from ..plan.plan import ResultNode
from ..shim import objects
from ..shim.arguments import CUDA, FlatArgument, TensorInfo, example_address, plain_value
from ..shim.devices import Device
from ..shim.loader import native
from ..symbolic import expr
from ..symbolic.expr import Expr, Operations, Values, const, node
from ..symbolic.formulas import expression_of, stride_matters
from ..symbolic.scope import Guard
from ..tuning.variants import made_permanent


@dataclass(frozen=True, eq=False)
class ExampleTensor:
    """Describes a framework's tensor. One that has no address is taken to be aligned."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int | None = None

    def stride(self, dim: int) -> int:
        return self.strides[dim]


class ExampleCall(NamedTuple):
    """A call that is only described. Its flat arguments are ExampleTensors and plain values."""

    flat: Sequence[object]
    device: Device
    has_data: bool = False  # Whether the tensors' addresses are real, so that configs can be tried.

    def arguments(self) -> list[FlatArgument]:
        """Returns the arguments as the shim would describe them."""
        return [self._describe(value) for value in self.flat]

    def ffi_arguments(self) -> list[object]:
        """Returns the arguments for the runtime, with None for a container or another object."""

        def convert(argument: FlatArgument) -> object:
            if argument.kind in ("bool", "text"):
                return plain_value(argument)
            if argument.kind != "tensor":
                return argument.number() if argument.kind in ("int", "float") else None
            dtype, shape, strides, address, *_ = argument.tensor
            return native().ffi.tensor_at(shape, strides, dtype, address, 0)

        return [*map(convert, self.arguments())]

    def _describe(self, value: object) -> FlatArgument:
        if isinstance(value, ExampleTensor):
            first = [*map(id, self.flat)].index(id(value))
            address = value.address or example_address(first)
            layout = torch_api.dtype_of(value.dtype).packed, value.shape, value.strides
            tensor = TensorInfo(*layout, address, CUDA, self.device.ordinal)
            return FlatArgument("tensor", 0, first, tensor)
        if isinstance(value, (list, tuple)):
            return FlatArgument("group", objects.LIST, len(value), None)
        if isinstance(value, str):
            return FlatArgument("text", 0, 0, value.encode())
        if isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
            return FlatArgument(type(value).__name__, 0, int(expr.bits_of(value)), None)
        if value is None:
            return FlatArgument("none", 0, 0, None)
        return FlatArgument("constant", 0, objects.number_of(value), None)


def plan_for(source: PlanCache | Export, call: ExampleCall, *, dense: bool = False) -> DecodedPlan:
    """Traces the call's plan, or finds it in a library. Raises what the call itself would.

    `dense` asks a library for a dense plan. A PlanCache already knows which kind it traces.
    """
    if isinstance(source, Export):
        return _plan_in_library(source, call, dense)
    recording, variants = source.prepare_example(call.arguments(), call.device, call.has_data)
    return decode(*encode(replace(recording.plan, steps=[[made_permanent(v)] for v in variants])))


def _plan_in_library(export: Export, call: ExampleCall, dense: bool) -> DecodedPlan:
    capability, multiprocessors = call.device.capability, call.device.multiprocessors
    if call.device.is_stand_in:  # With no GPU, any architecture in the library will do.
        target = next(iter(export._overloads[0]["targets"].values()))
        capability, multiprocessors = target["capability"], target["multiprocessors"]["max"]
    position, part = native().ffi.library_plan(
        *export._source, dense, capability, multiprocessors, call.ffi_arguments()
    )
    plan = decode(export._archive.parts[part].decode(), export._archive.parts)
    overload = export._overloads[position]
    declared = (*_declared_guards(overload), *_relation_guards(overload))
    # Any other value of a choice has a plan's inputs of its own.
    chosen = (
        Guard("eq", node("scalar", (), (index,)), const(value), True)
        for index, value in enumerate(call.flat)
        if type(value) is int and "choices" in overload["parameters"][index]
    )
    return replace(plan, guards=(*chosen, *declared, *plan.guards))


def _relation_guards(overload: OverloadFields) -> Iterator[Guard]:
    for relation in overload.get("relations", ()):
        place, wanted = expression_of(relation["place"]), expression_of(relation["formula"])
        difference = node("sub", (place, wanted))
        if place.op == "stride":
            index, axis = place.literals
            rank = len(overload["parameters"][index]["shape"])
            sizes = [expr.size(index, dim, at_least=0) for dim in range(rank)]
            difference = node("mul", (difference, stride_matters(sizes, axis)))
        yield Guard("eq", difference, const(0), True)


def _declared_guards(overload: OverloadFields) -> Iterator[Guard]:
    """Yields the declared sizes and ranges as guards. The runtime checks them before any plan."""
    firsts: dict[str, Expr] = {}
    for index, parameter in enumerate(overload["parameters"]):
        if parameter.get("absent"):
            continue
        sizes = {node("size", (), (index, i)): s for i, s in enumerate(parameter.get("shape", ()))}
        if name := parameter.get("dim"):
            sizes[node("scalar", (), (index,))] = name
        for leaf, size in sizes.items():
            if isinstance(size, int):
                yield Guard("eq", leaf, const(size), True)
            elif firsts.setdefault(size, leaf) is not leaf:
                yield Guard("eq", leaf, firsts[size], True)
            else:
                dim = overload["dims"][size]
                yield Guard("lt", leaf, const(dim["min"]), False)
                yield Guard("lt", const(dim["max"]), leaf, False)
                yield Guard("eq", node("mod", (leaf, const(dim["multiple_of"]))), const(0), True)


def values_in(
    flat: Sequence[object], device: Device, operations: Operations | None = None
) -> Values:
    """Returns the values for a call in a graph: tensors count as aligned, and nothing can run."""

    known = {"device": device.ordinal, "multiprocessors": device.multiprocessors, "capturing": 1}

    def read(leaf: Expr) -> object:
        name = leaf.literals[0]
        if leaf.op != "fact":
            return example_address(name) if leaf.op == "address" else expr.read_argument(flat, leaf)
        return known[name] if name in known else int(torch_api.FACTS[name]())

    return Values(read, operations)


def leaf_value(values: Values | None, leaf: ResultNode) -> object:
    """Returns a result's leaf that is not a tensor. `values` is needed only if it can vary."""
    if not isinstance(leaf.value, Expr):
        data = None if leaf.kind == "none" else leaf.data
        return plain_value(FlatArgument(leaf.kind, 0, leaf.value, data))
    number = leaf.value.constant if values is None else values[leaf.value]
    return number % 2**64 if leaf.kind == "unsigned" else number


def result_builder(
    nodes: Iterator[ResultNode],
    value_of: Callable[[ResultNode], object],
    key_of: Callable[[ResultNode], object] | None = None,
    make_group: Callable[[int, list[Any]], object] = objects.make_group,
) -> Callable[[Iterator[Any]], object]:
    """Returns a function that builds a plan's result around its tensors. `value_of` gives every
    other leaf, except that the keys of dicts come from `key_of` if that is given."""
    part = next(nodes)
    if part.kind == "tensor":
        return next
    if part.kind != "group":
        value = value_of(part)
        return lambda _: value
    assert isinstance(part.value, int)
    is_dict = issubclass(objects.constant(part.tag), dict)
    turns = (key_of if key_of and is_dict else value_of, value_of)
    items = [result_builder(nodes, turns[i % 2], key_of, make_group) for i in range(part.value)]
    return lambda tensors: make_group(part.tag, [item(tensors) for item in items])


def gradient_builder(plan: DecodedPlan) -> Callable[[Iterator[Any]], object]:
    """Returns what puts the result's containers around gradients, with None for other values."""
    return result_builder(iter(plan.result), lambda _: None, functools.partial(leaf_value, None))
