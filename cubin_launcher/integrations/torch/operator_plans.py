"""The plans behind a torch operator. All must fit its schema: what it writes, and its outputs."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ... import disk_cache, dtypes, limits
from ...callables.function import Function, names_of
from ...callables.plan_cache import PlanCache
from ...compat import torch_api, torch_operators
from ...library.format.manifest import omissible_count, written_parameters
from ...library.loaded import Export
from ...plan.decoding import DecodedPlan
from ...plan.plan import Input, Plan, expressions_in
from ...shim import devices
from ...shim.arguments import as_aligned, read_arguments
from ...shim.devices import Device
from ...shim.loader import native
from ...shim.objects import groups
from ...shim.request import Request
from ...symbolic.expr import Values, leaves_of
from ...symbolic.numbers import always_equal
from ...symbolic.scope import all_hold
from ...tracing.tensor import view_of
from ...tracing.trace import call_wrapper
from ...tracing.tracer import in_new_thread, record, scope_without
from ...tuning.variants import Recording
from .. import contract
from ..contract import Writes
from ..plans import ExampleCall, ExampleTensor, plan_for, values_in
from . import schema
from .overlap import Extent, extents_overlap, tensors_overlap
from .schema import Parameter, tensors_among

if TYPE_CHECKING:
    from ...shim.extension import Entry

# A compiled graph runs an operator with these modes off, so its plans are made that way.
_MODES = ("grad_enabled", "inference_mode", "autocast")


class Plans:
    """Finds the plan for each call of one operator. The sets hold positions of parameters."""

    name: str
    parameters: list[Parameter]
    entry: Entry
    output_count: int
    written: frozenset[int]  # The operator writes these.
    copied: frozenset[int] = frozenset()  # The caller must copy these written ones first.
    copied_by_plans: frozenset[int] = frozenset()  # Some plan so far writes a copy of these.
    may_copy = False  # Whether any plan could ever write a copy.
    omissible = 0  # A call may leave out this many of the last parameters, which are then None.
    _source: PlanCache | Export

    def __init__(self) -> None:
        self.observed_modes: set[str] = set()
        self._found: dict[str, DecodedPlan] = {}  # By text, in the order in which they were found.
        self._by_inputs: defaultdict[tuple[Input, ...], list[DecodedPlan]] = defaultdict(list)
        self._by_call: dict[tuple[object, ...], DecodedPlan] = {}
        # What some guard reads: numbers by their places among the flat arguments, facts by name.
        self._guarded: set[int | str] = set()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters)

    def digest(self) -> str:
        """Returns a digest of the first plan that was found."""
        return disk_cache.digest(next(iter(self._found)).encode())

    def has_same_state(self) -> bool:
        """Whether all that the wrapper read outside its arguments is still as the plans have it."""
        return True

    @property
    def leaves_out_stores(self) -> bool:
        return False

    def dense_entry(self) -> Entry:
        """Returns an entry whose `node` form runs on results that the caller owns."""
        return self.entry

    def checking_copies(self, run: Callable[..., object]) -> Callable[..., object]:
        """Wraps `run`, a form of `entry`, to refuse calls in which a copy would hide a write."""
        return run

    def find(self, flat: Sequence[object], device: Device) -> DecodedPlan:
        """Returns the plan for flat arguments with plain sizes. Each eager call with a gradient
        comes here, so the answer is kept for all calls that the guards cannot tell apart."""
        if (plan := self._by_call.get(self._key(flat, device))) is None:
            plan = self._search(ExampleCall(schema.with_plain_sizes(flat), device))
            if len(self._by_call) >= limits.MAX_PLANS:
                self._by_call.clear()
            self._by_call[self._key(flat, device)] = plan  # The search may have added to the key.
        return plan

    def _key(self, flat: Sequence[object], device: Device) -> tuple[object, ...]:
        guarded, ids = self._guarded, [*map(id, flat)]
        key: list[object] = [device.ordinal]
        key += [(name, read()) for name, read in torch_api.FACTS.items() if name in guarded]
        for place, value in enumerate(flat):
            if isinstance(value, (torch.Tensor, ExampleTensor)):
                strides = value.strides if isinstance(value, ExampleTensor) else value.stride()
                key.append((value.dtype, value.shape, strides, ids.index(id(value))))
            elif type(value) in (int, float) and place not in guarded:
                key.append(type(value))
            else:
                key.append(len(value) if isinstance(value, (list, tuple)) else repr(value))
        return tuple(key)

    def _search(self, call: ExampleCall) -> DecodedPlan:
        inputs = tuple(argument.as_input(keep_bytes=True) for argument in call.arguments())
        values = values_in(call.flat, call.device)
        for plan in self._by_inputs[inputs]:
            if all_hold(plan.guards, values):
                return plan
        plan = in_new_thread(plan_for, self._source, call)
        plan = self._found.setdefault(plan.text, plan)
        leaves = leaves_of(*(side for guard in plan.guards for side in (guard.left, guard.right)))
        self._guarded.update(leaf.literals[0] for leaf in leaves if leaf.op in ("scalar", "fact"))
        self._by_inputs[inputs].append(plan)
        return plan

    def _positions(self, writes: Writes) -> frozenset[int] | None:
        chosen = contract.read_writes("to_torch", writes, self.names)
        tensors = {i for i, p in enumerate(self.parameters) if p.type.startswith("Tensor")}
        if chosen is not None and not chosen <= tensors:
            raise ValueError(
                f"to_torch(): 'writes' must list tensor parameters, got {writes!r}; choose from "
                f"{[self.names[position] for position in sorted(tensors)]}"
            )
        return None if chosen is None else frozenset(tensors & chosen)


class TracedPlans(Plans):
    def __init__(
        self,
        function: Function[..., object],
        example: object,
        writes: Writes,
        *,
        is_dense: bool = False,
    ) -> None:
        super().__init__()
        self._function, self._writes, self._is_dense = function, writes, is_dense
        self.wrapper = function._wrapper
        self.name, names = names_of(self.wrapper)
        self.parameters, values = schema.from_example(example, names)
        self._is_explicit, self._is_fixed = writes is not None, False
        self.written = self._positions(writes) or frozenset()
        self.may_copy = self._is_explicit and not is_dense
        # By the id of a recording: the flat arguments of which it writes copies, and for each flat
        # argument the position of its parameter.
        self._copies: dict[int, frozenset[int]] = {}
        self._owners: dict[int, list[int]] = {}
        cache = PlanCache(
            self.name,
            [*self.names],
            self._record,
            traces=True,
            review=self._review,
            frozen_with=function._plan_cache,
        )
        self._source = self._plan_cache = cache
        self.entry = cache.make_entry(self._call_wrapper, self.names, graphs=function._graphs)
        self.find(schema.with_plain_sizes(schema.flatten(values)), gpu_of(values))
        self.example = schema.map_tensors(schema.spec_of, values)

    def has_same_state(self) -> bool:
        checklists = (recording.checklist for recording in self._plan_cache.recordings)
        return all(each.native.check(None, ())[0] for each in checklists if each)

    @property
    def leaves_out_stores(self) -> bool:
        return any(recording.leaves_out_stores for recording in self._plan_cache.recordings)

    def dense_entry(self) -> Entry:
        args, kwargs = self.wrapper_arguments(self.example)
        return TracedPlans(self._function, (*args, kwargs), self._writes, is_dense=True).entry

    def checking_copies(self, run: Callable[..., object]) -> Callable[..., object]:
        """A plan cannot compare addresses, so Python does that once some plan writes a copy."""
        places = [i for i, p in enumerate(self.parameters) if p.type.startswith("Tensor")]
        is_plain = all(self.parameters[place].type == "Tensor" for place in places)
        # With one tensor nothing can overlap, and a tensor in writes= is never copied.
        if not self.may_copy or (is_plain and len(places) < 2) or {*places} == self.written:
            return run
        get_tensors = operator.itemgetter(*places) if is_plain else tensors_among
        storage_id = torch_operators.storage_id

        def check_and_run(*args: object) -> object:
            if self.copied_by_plans:
                tensors = get_tensors(args)
                if len({*map(storage_id, tensors)}) < len(tensors):
                    self._review_shared(args, tensors)
            return run(*args)

        return check_and_run

    def _review_shared(self, args: Sequence[object], tensors: Sequence[torch.Tensor]) -> None:
        copied = tensors_among([args[position] for position in self.copied_by_plans])
        if any(a is not b and tensors_overlap(a, b) for a in copied for b in tensors):
            # The review raises only if the plan of this very call makes that copy.
            arguments = read_arguments(self.entry.describe(*args))
            self._plan_cache.prepare_example(arguments, gpu_of(args))

    def wrapper_arguments(self, values: Sequence[object]) -> tuple[list[object], dict[str, object]]:
        if len(values) != len(self.parameters):
            raise TypeError(
                f"{self.name}(): the operator takes ({', '.join(self.names)}), "
                f"as in its example, got {len(values)} arguments; pass just those"
            )
        given = [(p, p.accept(self.name, v)) for p, v in zip(self.parameters, values, strict=True)]
        kwargs = {p.keyword: value for p, value in given if p.keyword}
        return [value for p, value in given if not p.keyword], kwargs

    def _call_wrapper(self, *values: object, **unknown: object) -> object:
        if unknown:
            raise TypeError(f"{self.name}(): the operator has no parameter {next(iter(unknown))!r}")
        args, kwargs = self.wrapper_arguments(values)
        return call_wrapper(self.wrapper, *args, **kwargs)

    def _record(self, request: Request, copies: frozenset[int] = frozenset()) -> Recording:
        owners: list[int] = []

        def call(*values: object, **unknown: object) -> object:
            owners[:] = schema.positions_in(values)
            made: dict[int | None, torch.Tensor] = {}  # A tensor that is given twice has one copy.

            def copy(tensor: torch.Tensor) -> torch.Tensor:
                index = view_of(tensor).storage.argument
                if index in copies and index not in made:
                    made[index] = tensor.clone()
                return made[index] if index in copies else tensor

            result = self._call_wrapper(*groups.map(copy, values, torch.Tensor), **unknown)
            has_empty = any(t.kind == "tensor" and 0 in t.tensor.shape for t in request.arguments)
            return self._with_usual_buffers(result) if has_empty else result

        call.__wrapped__ = self.wrapper  # type: ignore[attr-defined]
        recording = record(call, request, scope_without(request, *_MODES), dense=self._is_dense)
        self._copies[id(recording)], self._owners[id(recording)] = copies, owners
        self.observed_modes |= recording.observed & {*_MODES, "requires_grad"}
        return recording

    def _with_usual_buffers(self, result: object) -> object:
        """Replaces an empty input in the result by a new tensor, where the example's plan has a
        buffer. Wrappers often return such an input as it is, but a graph expects the buffer."""
        usual = iter(next(iter(self._found.values())).outputs if self._found else ())

        def replace_if_empty(tensor: torch.Tensor) -> torch.Tensor:
            output, view = next(usual, None), view_of(tensor)
            is_buffer = output is not None and output.storage.argument is None
            is_empty = any(always_equal(size, 0) for size in view.shape)
            is_input = view.storage.argument is not None
            return torch.empty_like(tensor) if is_buffer and is_empty and is_input else tensor

        return groups.map(replace_if_empty, result, torch.Tensor)

    def _review(self, recording: Recording, request: Request) -> Recording | None:
        plan, owners = recording.plan, self._owners[id(recording)]
        # A tensor that is given twice may be written through either of its parameters.
        tensors = [
            (t.value, owners[i]) for i, t in enumerate(request.arguments) if t.kind == "tensor"
        ]
        holders = {i: {p for first, p in tensors if first == i} for i in plan.written_inputs()}
        count = len(plan.outputs())
        if not self._is_fixed:
            if not self._is_explicit:
                self.written = frozenset().union(*holders.values())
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
            labels = [self.names[position] for position in sorted(positions)]
            raise contract.refuse_new_write("to_torch", self.name, labels)
        self.copied_by_plans |= positions
        return self._record(request, self._copies[id(recording)] | others)

    def _check_copies_are_harmless(self, copies: frozenset[int], request: Request) -> None:
        """Raises if a copied tensor overlaps another. In an engine, addresses mean nothing."""
        tensors = {t.value: t.tensor for t in request.arguments if t.kind == "tensor"}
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
        """Raises if the results depend on alignment: a graph takes every tensor to be aligned."""
        arguments = as_aligned(request.arguments)
        values = Values(replace(request, arguments=arguments).read)
        about_addresses = [g for g in plan.guards if "address" in g.left.sources | g.right.sources]
        if all_hold(about_addresses, values):
            return

        def outline(plan: Plan) -> object:
            tensors = plan.result_tensors
            sizes = [values[item] for item in expressions_in((tensors, plan.result))]
            return sizes, [(tensor.storage.argument, tensor.whole) for tensor in tensors]

        aligned, _ = self._plan_cache.prepare_example(arguments, request.device)
        if outline(plan) != outline(aligned.plan):
            raise ValueError(
                f"{self.name}(): an operator's results must not depend on the addresses of its "
                "tensors, got others than for aligned ones; pass a .clone()"
            )


class ExportedPlans(Plans):
    def __init__(self, export: Export, writes: Writes) -> None:
        super().__init__()
        self._source = self._export = export
        self.name, self.overloads = export.__name__, export._overloads
        forms = {
            (tuple(p["kind"] for p in overload["parameters"]), len(overload["result_tensors"]))
            for overload in export._overloads
        }
        if len(forms) > 1:
            raise TypeError(
                f"to_torch(): the overloads of {self.name} must agree in their kinds of parameter "
                "and their number of result tensors, got several; export them under other names"
            )
        lists = [overload["parameters"] for overload in self.overloads]
        first, self.unclear_keywords = export._overloads[0], contract.unclear_keywords(export)
        self.parameters = [
            schema.from_manifest(self.name, alike) for alike in zip(*lists, strict=True)
        ]
        self.omissible = omissible_count(self.overloads)
        self.output_count = len(first["result_tensors"])
        # A built plan cannot be changed, so the operator admits every write, and its caller copies.
        actual, chosen = frozenset(written_parameters(self.overloads)), self._positions(writes)
        self.written = actual | (chosen or frozenset())
        self.copied = frozenset() if chosen is None else actual - chosen
        self.entry = native().Entry(
            self.name, self.names, (), False, export._source, export, None, export._graphs
        )

    def digest(self) -> str:
        return disk_cache.digest(self._export._archive.data)


def device_of(values: Sequence[object]) -> torch.device:
    for value in schema.flatten(values):
        if isinstance(value, torch.Tensor):
            return value.device
    return torch.device("cuda", torch.cuda.current_device() if torch_api.has_cuda() else 0)


def gpu_of(values: Sequence[object]) -> Device:
    return devices.device_for_example(device_of(values).index or 0)
