"""The plans behind a torch operator, held to the inputs that it writes and to its outputs."""

from __future__ import annotations

import itertools
import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ... import disk_cache, dtypes
from ...callables.function import Function, describe
from ...callables.plan_cache import Dispatcher
from ...compat import torch_api, torch_operators
from ...library.format.archive import written_parameters
from ...library.loaded import Export
from ...plan import encoding
from ...plan.plan import Plan, expressions_in
from ...shim import devices
from ...shim.devices import Device
from ...shim.loader import native
from ...shim.request import Request, Token, as_aligned, read_tokens
from ...symbolic.expr import Values
from ...symbolic.numbers import always_equal
from ...tracing.results import map_tensors
from ...tracing.tensor import view_of
from ...tracing.tracer import in_new_thread, record, scope_without
from ...tuning.variants import Recording
from .. import contract, plans
from ..plans import EncodedPlan
from . import schema
from .overlap import Extent, extents_overlap, tensors_overlap
from .results import Recipe
from .schema import Parameter

# A compiled graph runs an operator with these modes off, so its plans are made that way.
_MODES = ("grad_enabled", "inference_mode", "autocast")


class Plans:
    """`written` and `copied` are positions of parameters: those that the operator writes, and among
    them those that the caller must copy first. `copied_by_plans` has those of which some plan so
    far writes a copy."""

    name: str
    parameters: list[Parameter]
    entry: Any
    output_count: int
    written: frozenset[int]
    copied: frozenset[int] = frozenset()
    copied_by_plans: frozenset[int] = frozenset()
    may_copy = False  # Whether a plan ever could.

    def __init__(self) -> None:
        self.observed_modes: set[str] = set()
        self._recipes: dict[str, Recipe] = {}

    def digest(self) -> str:
        """Of the first plan."""
        return disk_cache.digest(next(iter(self._recipes)).encode())

    def dense_entry(self) -> Any:
        """An entry whose `node` form runs on results that the caller owns."""
        return self.entry

    def checking_copies(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run`, which is a form of `entry`, refusing a call in which a copy hides a write."""
        return run

    def recipe_for(self, flat: Sequence[Any], ordinal: int) -> Recipe:
        """For the flat arguments of a call, with plain sizes."""

        def fact(name: str) -> int:
            return fact_of(name, ordinal)

        for recipe in list(self._recipes.values()):
            if recipe.serves(flat, fact):
                return recipe
        tokens = schema.tokens_of(schema.with_plain_sizes(flat), ordinal)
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
        self.parameters, values = schema.from_example(example, names)
        self._is_explicit, self._is_fixed = writes is not None, False
        self.written = self._positions(writes) or frozenset()
        self.may_copy = self._is_explicit and not is_dense
        # By the id of a recording: the flat arguments of which it writes copies.
        self._copies: dict[int, frozenset[int]] = {}
        names = [parameter.name for parameter in self.parameters]
        self._dispatcher = Dispatcher(
            self.name, names, self._record, traces=True, review=self._review
        )
        self.entry = self._dispatcher.make_entry(
            self._call_wrapper, tuple(names), graphs=function._graphs
        )
        flat = schema.with_plain_sizes(schema.flatten(values))
        self.recipe_for(flat, device_ordinal(values))
        self.example = schema.map_tensors_in(values, schema.spec_of)

    def dense_entry(self) -> Any:
        args, kwargs = self.wrapper_arguments(self.example)
        return TracedPlans(self._function, (*args, kwargs), self._writes, is_dense=True).entry

    def checking_copies(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """A plan cannot compare addresses, so this is done in Python once one has a copy."""
        places = [i for i, p in enumerate(self.parameters) if p.type.startswith("Tensor")]
        is_plain = all(self.parameters[place].type == "Tensor" for place in places)
        # With one tensor nothing can overlap, and a tensor in writes= is never copied.
        if not self.may_copy or (is_plain and len(places) < 2) or {*places} == self.written:
            return run
        get_tensors = operator.itemgetter(*places) if is_plain else _tensors_among
        storage_id = torch_operators.storage_id

        def check_and_run(*args: Any) -> Any:
            if self.copied_by_plans:
                tensors = get_tensors(args)
                if len({*map(storage_id, tensors)}) < len(tensors):
                    self._review_shared(args, tensors)
            return run(*args)

        return check_and_run

    def _review_shared(self, args: Sequence[Any], tensors: Sequence[Any]) -> None:
        copied = _tensors_among([args[position] for position in self.copied_by_plans])
        if any(a is not b and tensors_overlap(a, b) for a in copied for b in tensors):
            # The review raises only if the plan of this very call makes that copy.
            tokens = read_tokens(self.entry.describe(*args))
            self._dispatcher.prepare_example(
                tokens, devices.device_for_example(device_ordinal(args))
            )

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
            made: dict[int, Any] = {}  # A tensor that is given twice has one copy.

            def copy(tensor: Any) -> Any:
                index = view_of(tensor).storage.argument
                if index in copies and index not in made:
                    made[index] = tensor.clone()
                return made[index] if index in copies else tensor

            result = self._call_wrapper(*map_tensors(copy, values), **unknown)
            has_empty = any(t.kind == "tensor" and 0 in t.payload.shape for t in request.tokens)
            return self._with_usual_buffers(result) if has_empty else result

        call.__wrapped__ = self.wrapper  # type: ignore[attr-defined]
        recording = record(call, request, scope_without(request, *_MODES), dense=self._is_dense)
        self._copies[id(recording)] = copies
        self.observed_modes |= recording.observed & {*_MODES, "requires_grad"}
        return recording

    def _with_usual_buffers(self, result: Any) -> Any:
        """Wrappers often return an empty input as it is. A graph expects a buffer wherever the
        example's plan has one, and with no elements a new tensor is as good."""
        usual = iter(next(iter(self._recipes.values())).outputs if self._recipes else ())

        def replace_if_empty(tensor: Any) -> Any:
            output, view = next(usual, None), view_of(tensor)
            is_buffer = output is not None and output.argument is None
            is_empty = any(always_equal(size, 0) for size in view.shape)
            is_input = view.storage.argument is not None
            return torch.empty_like(tensor) if is_buffer and is_empty and is_input else tensor

        return map_tensors(replace_if_empty, result)

    def _review(self, recording: Recording, request: Request) -> Recording | None:
        plan, owners = recording.plan, schema.owners(request.tokens)
        # A tensor that is given twice may be written through either of its parameters.
        tensors = [(t.value, owners[i]) for i, t in enumerate(request.tokens) if t.kind == "tensor"]
        holders = {i: {p for first, p in tensors if first == i} for i in plan.written_inputs()}
        count = len(plan.outputs())
        if not self._is_fixed:
            self.written = (
                self.written if self._is_explicit else frozenset().union(*holders.values())
            )
            self.output_count, self._is_fixed = count, True
        if count != self.output_count:
            raise ValueError(
                f"{self.name}(): the operator must return {self.output_count} tensors, as for its "
                f"example, got {count}; register another operator for this call"
            )
        others = frozenset(index for index, own in holders.items() if not own & self.written)
        if not others:
            self._check_copies_are_harmless(self._copies[id(recording)], request)
            self._check_alignment_is_harmless(plan, request)
            return None
        positions = frozenset().union(*(holders[index] for index in others))
        if not self._is_explicit:
            labels = [self.parameters[position].name for position in sorted(positions)]
            raise contract.refuse_new_write("to_torch", self.name, labels)
        self.copied_by_plans |= positions
        return self._record(request, self._copies[id(recording)] | others)

    def _check_copies_are_harmless(self, copies: frozenset[int], request: Request) -> None:
        """The inputs of an engine's node are values, so their addresses mean nothing."""
        tensors = {t.value: t.payload for t in request.tokens if t.kind == "tensor"}
        extents = {
            index: Extent(info.shape, info.strides, dtypes.BY_PACKED[info.dtype].itemsize)
            for index, info in tensors.items()
        }
        for copied, other in itertools.product(sorted(copies) if self.may_copy else (), tensors):
            distance = tensors[other].address - tensors[copied].address
            if other != copied and extents_overlap(extents[copied], extents[other], distance):
                labels = request.labels
                raise contract.refuse_copy_of_shared(self.name, labels[copied], labels[other])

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
        first, self.unclear_keywords = export._overloads[0], contract.unclear_keywords(export)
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
        return disk_cache.digest(self._export._archive.data)

    def _find(self, tokens: list[Token], device: Device) -> EncodedPlan:
        return plans.plan_of_export(self._export, tokens, device, dense=False)


def _tensors_among(args: Sequence[Any]) -> list[Any]:
    return [value for value in schema.flatten(args) if isinstance(value, torch.Tensor)]


def device_of(values: Sequence[Any]) -> Any:
    for value in schema.flatten(values):
        if isinstance(value, torch.Tensor):
            return value.device
    return torch.device("cuda", torch.cuda.current_device() if torch_api.has_cuda() else 0)


def device_ordinal(values: Sequence[Any]) -> int:
    return device_of(values).index or 0
