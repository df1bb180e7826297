"""The plans behind a torch operator, held to the inputs that it writes and to its outputs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import store
from ..function import Function, describe
from ..launches.dispatcher import Dispatcher
from ..launches.variants import Recording
from ..library.archive import written_parameters
from ..library.loading import Export
from ..plan import encoding
from ..plan.expr import Values
from ..plan.plan import Plan, expressions_in
from ..runtime import devices, torch_api
from ..runtime.devices import Device
from ..runtime.request import Request, Token, as_aligned
from ..runtime.shim import native
from ..tracing.results import map_tensors
from ..tracing.tracer import in_new_thread, record, scope_without
from . import contract, encoded, torch_schema
from .encoded import EncodedPlan
from .recipe import Recipe
from .torch_schema import Parameter

# A compiled graph runs an operator with these modes off, so its plans are made that way.
_MODES = ("grad_enabled", "inference_mode", "autocast")


class Plans:
    """`written` and `copied` are positions of parameters: those that the operator writes, and among
    them those that the caller must copy first."""

    name: str
    parameters: list[Parameter]
    entry: Any
    output_count: int
    written: frozenset[int]
    copied: frozenset[int] = frozenset()

    def __init__(self) -> None:
        self.observed_modes: set[str] = set()
        self._recipes: dict[str, Recipe] = {}

    def digest(self) -> str:
        """Of the first plan."""
        return store.digest(next(iter(self._recipes)).encode())

    def dense_entry(self) -> Any:
        """An entry whose `node` form runs on results that the caller owns."""
        return self.entry

    def recipe_for(self, flat: Sequence[Any], ordinal: int) -> Recipe:
        """For the flat arguments of a call, with plain sizes."""

        def fact(name: str) -> int:
            return fact_of(name, ordinal)

        for recipe in list(self._recipes.values()):
            if recipe.serves(flat, fact):
                return recipe
        tokens = torch_schema.tokens_of(torch_schema.with_plain_sizes(flat), ordinal)
        found = in_new_thread(self._find, tokens, devices.device_for_example(ordinal))
        return self._recipes.setdefault(found.json, Recipe(json.loads(found.json), found.signature))

    def _find(self, tokens: list[Token], device: Device) -> EncodedPlan:
        raise NotImplementedError

    def _positions(self, writes: Any) -> frozenset[int] | None:
        names = [parameter.name for parameter in self.parameters]
        chosen = contract.read_writes("to_torch", writes, names)
        tensors = {i for i, p in enumerate(self.parameters) if p.type.startswith("Tensor")}
        if chosen is not None and not chosen <= tensors:
            raise ValueError(
                f"to_torch(): 'writes' must list tensor parameters, got {writes!r}; choose from "
                f"{[names[position] for position in sorted(tensors)]}"
            )
        return None if chosen is None else frozenset(tensors & chosen)


def fact_of(name: str, ordinal: int) -> int:
    if name in torch_api.FACTS:
        return torch_api.FACTS[name]()
    device = devices.device_for_example(ordinal)
    return {"device": device.ordinal, "multiprocessors": device.multiprocessors, "capturing": 1}[
        name
    ]


class TracedPlans(Plans):
    def __init__(
        self, function: Function, example: Any, writes: Any, *, is_dense: bool = False
    ) -> None:
        super().__init__()
        self._function, self._writes, self._is_dense = function, writes, is_dense
        self.wrapper = function._wrapper
        self.name, names = describe(self.wrapper)
        self.parameters, values = torch_schema.from_example(example, names)
        self._is_explicit, self._is_fixed = writes is not None, False
        self.written = self._positions(writes) or frozenset()
        self._copies: dict[int, frozenset[int]] = {}  # By the id of a recording.
        names = [parameter.name for parameter in self.parameters]
        self._dispatcher = Dispatcher(
            self.name, names, self._record, traces=True, review=self._review
        )
        self.entry = self._dispatcher.make_entry(
            self._call_wrapper, tuple(names), graphs=function._graphs
        )
        flat = torch_schema.with_plain_sizes(torch_schema.flatten(values))
        self.recipe_for(flat, device_ordinal(values))
        self.example = torch_schema.map_tensors_in(values, torch_schema.spec_of)

    def dense_entry(self) -> Any:
        args, kwargs = self.wrapper_arguments(self.example)
        return TracedPlans(self._function, (*args, kwargs), self._writes, is_dense=True).entry

    def wrapper_arguments(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        if len(values) != len(self.parameters):
            listed = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(
                f"{self.name}(): the operator takes ({listed}), "
                f"as in its example, got {len(values)} arguments; pass just those"
            )
        given = [(p, p.accept(self.name, v)) for p, v in zip(self.parameters, values, strict=True)]
        kwargs = {p.keyword: value for p, value in given if p.keyword}
        return [value for p, value in given if not p.keyword], kwargs

    def _call_wrapper(self, *values: Any, **unknown: Any) -> Any:
        if unknown:
            raise TypeError(f"{self.name}(): the operator has no parameter {next(iter(unknown))!r}")
        args, kwargs = self.wrapper_arguments(values)
        return self.wrapper(*args, **kwargs)

    def _record(self, request: Request, copies: frozenset[int] = frozenset()) -> Recording:
        def call(*values: Any, **unknown: Any) -> Any:
            copied = (
                map_tensors(torch.clone, value) if position in copies else value
                for position, value in enumerate(values)
            )
            return self._call_wrapper(*copied, **unknown)

        call.__wrapped__ = self.wrapper  # type: ignore[attr-defined]
        recording = record(call, request, scope_without(request, *_MODES), dense=self._is_dense)
        self._copies[id(recording)] = copies
        self.observed_modes |= recording.observed & {*_MODES, "requires_grad"}
        return recording

    def _review(self, recording: Recording, request: Request) -> Recording | None:
        plan, owners = recording.plan, torch_schema.owners(request.tokens)
        # A tensor that is given twice may be written through either of its parameters.
        tensors = [(t.value, owners[i]) for i, t in enumerate(request.tokens) if t.kind == "tensor"]
        holders = [{p for first, p in tensors if first == index} for index in plan.written_inputs()]
        count = len(plan.outputs())
        if not self._is_fixed:
            self.written = self.written if self._is_explicit else frozenset().union(*holders)
            self.output_count, self._is_fixed = count, True
        if count != self.output_count:
            raise ValueError(
                f"{self.name}(): the operator must return {self.output_count} tensors, as for its "
                f"example, got {count}; register another operator for this call"
            )
        others = frozenset().union(*(own for own in holders if not own & self.written))
        if not others:
            self._check_alignment_is_harmless(plan, request)
            return None
        if not self._is_explicit:
            labels = [self.parameters[position].name for position in sorted(others)]
            raise contract.refuse_new_write("to_torch", self.name, labels)
        return self._record(request, self._copies[id(recording)] | others)

    def _check_alignment_is_harmless(self, plan: Plan, request: Request) -> None:
        """A recipe takes every tensor to be aligned, since a compiled graph cannot know."""
        tokens = as_aligned(request.tokens)
        values = Values(replace(request, tokens=tokens).read)
        about_addresses = [g for g in plan.guards if "address" in g.left.sources | g.right.sources]
        if all(guard.holds(values) for guard in about_addresses):
            return

        def outline(plan: Plan) -> Any:
            tensors = plan.result_tensors
            sizes = [values[item] for item in expressions_in((tensors, plan.result))]
            return sizes, [(tensor.storage.argument, tensor.whole) for tensor in tensors]

        aligned, _ = self._dispatcher.prepare_example(tokens, request.device)
        if outline(plan) != outline(aligned.plan):
            raise ValueError(
                f"{self.name}(): an operator's results must not depend on the addresses of its "
                "tensors, got others than for aligned ones; pass a .clone()"
            )

    def _find(self, tokens: list[Token], device: Device) -> EncodedPlan:
        return EncodedPlan(
            *encoding.encode(self._dispatcher.prepare_example(tokens, device)[0].plan)
        )


class ExportedPlans(Plans):
    def __init__(self, export: Export, writes: Any) -> None:
        super().__init__()
        self._export, self.name, self.overloads = export, export.__name__, export._overloads
        types = {"tensor": "Tensor", "int": "SymInt", "float": "float"}
        forms = {
            (tuple(p["kind"] for p in overload["parameters"]), len(overload["result_tensors"]))
            for overload in export._overloads
        }
        if len(forms) > 1:
            raise TypeError(
                f"to_torch(): the overloads of {self.name} must agree in their kinds of parameter "
                "and their number of result tensors, got several; export them under other names"
            )
        first = export._overloads[0]
        self.parameters = [Parameter(p["name"], types[p["kind"]]) for p in first["parameters"]]
        self.output_count = len(first["result_tensors"])
        # A built plan cannot be changed, so the operator admits every write, and its caller copies.
        actual, chosen = (
            frozenset(written_parameters(export._overloads)),
            self._positions(writes),
        )
        self.written = actual | (chosen or frozenset())
        self.copied = frozenset() if chosen is None else actual - chosen
        names = tuple(parameter.name for parameter in self.parameters)
        self.entry = native().Entry(
            self.name, names, (), False, export._source, export, None, export._graphs
        )

    def digest(self) -> str:
        return store.digest(self._export._archive.data)

    def _find(self, tokens: list[Token], device: Device) -> EncodedPlan:
        return encoded.plan_of_export(self._export, tokens, device, dense=False)


def device_of(values: Sequence[Any]) -> Any:
    for value in torch_schema.flatten(values):
        if isinstance(value, torch.Tensor):
            return value.device
    return torch.device("cuda", torch.cuda.current_device() if torch_api.has_cuda() else 0)


def device_ordinal(values: Sequence[Any]) -> int:
    return device_of(values).index or 0
