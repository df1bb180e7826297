"""The plans of a jit function, grouped by the checklist that must pass before each is tried."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from .. import locks
from ..compat import torch_api, torch_compiler
from ..outside.checklist import Checklist, Findings
from ..plan import encoding
from ..plan.plan import Input, Plan, Variant
from ..shim import devices
from ..shim.arguments import Described, FlatArgument, as_examples, label_arguments, read_arguments
from ..shim.loader import native
from ..shim.objects import OPAQUE
from ..shim.request import Request, check_usable
from ..specs import TensorSpec
from ..symbolic.expr import Values, leaves_of
from ..symbolic.scope import all_hold
from ..tracing.inputs import PythonCall
from ..tracing.trace import tracing_lock
from ..tracing.tracer import Traced, record, record_call
from .plan_cache import Found, Mismatch, PlanCache, broken_guard
from .plan_index import PlanIndex

if TYPE_CHECKING:
    from ..shim import extension

# As the progress of a Mismatch, these come before that of any plan that was tried.
_GATE_CLOSED, _CHECKLIST_FAILED = -3, -2
_RETIRED = Mismatch(-2, "native code", "a call of native code has gone otherwise than before")
_NOT_REPEATABLE = Mismatch(
    -4,
    "a store",
    "the last trace stored an object that a plan cannot make, or code that is not traced, such as "
    "another thread, changed outside state",
)


@dataclass
class _Group:
    """The plans of one checklist."""

    checklist: Checklist
    # A checklist that looks something up by a number is tried only for calls that have that number.
    # The gate is a plan with no steps, whose guards are about the call's own arguments.
    gate: Plan | None
    index: PlanIndex = field(default_factory=PlanIndex)
    places: dict[int, int] = field(default_factory=dict)  # By position, a plan's index in C++.


class _Served(NamedTuple):
    found: Found
    group: _Group
    findings: Findings


class JitPlans(PlanCache):
    """What it inherits serves `.ffi`, whose callers have no Python in which to make checks."""

    def __init__(self, name: str, names: Sequence[str], wrapper: Callable[..., object]) -> None:
        super().__init__(name, names, functools.partial(record, wrapper), traces=True)
        self._wrapper = wrapper
        self._groups: dict[Hashable, _Group] = {}
        self._native_checklists: list[extension.Checklist] = []
        self._history: dict[str, object] = {}
        self._has_spent_plans = False

    def attach(self, entry: "extension.Entry") -> None:
        serve = torch_compiler.hidden_from_dynamo(self._serve_python)
        entry.use_checklists(self._wrapper, self._native_checklists, serve)

    def compile(
        self, arch: object, described: Described, owners: tuple[object, ...]
    ) -> list[Variant]:
        """Does for a stand-in GPU all that a first call does before it launches."""
        device = devices.stand_in(devices.capability_of(arch, self._name))
        facts = [int(read()) for read in torch_api.FACTS.values()]
        arguments, labels = self._checked(as_examples(read_arguments(described)))
        request = Request(self._name, arguments, labels, device, 0, facts, None, False)
        call = PythonCall(owners, is_example=True, history=self._history)
        return self._find_or_trace_call(request, call).found.variants

    def _checked(self, arguments: list[FlatArgument]) -> tuple[list[FlatArgument], Sequence[str]]:
        """Returns the arguments, less the objects that a plan must not keep, and their labels."""
        labels = label_arguments(arguments, self._parameter_names, has_config=False)
        check_usable(self._name, arguments, labels, takes_objects=True)
        return [a._replace(payload=None) if a.kind == "constant" else a for a in arguments], labels

    def _serve_python(
        self,
        described: Described,
        ordinal: int,
        stream: int,
        facts: Sequence[int],
        owners: tuple[object, ...],
        is_torch: bool,
    ) -> tuple[object, ...]:
        arguments, labels = self._checked(read_arguments(described))
        request = Request(
            self._name, arguments, labels, devices.real_device(ordinal), stream, facts
        )
        call = PythonCall(owners, is_torch, history=self._history)
        found, group, findings = self._find_or_trace_call(request, call)
        with self._lock:
            encoded = self._encoded(found.position)
        return group.places[found.position], *encoded, group.checklist.native, *findings

    def _find_or_trace_call(self, request: Request, call: PythonCall) -> _Served:
        while True:
            count, mismatches = len(self.recordings), [_NOT_REPEATABLE] * self._has_spent_plans
            if served := self._find_among([*self._groups.values()], request, call, mismatches):
                return served
            with tracing_lock:
                if len(self.recordings) == count:  # Otherwise another thread has just traced.
                    with self._tracing(mismatches):
                        traced = record_call(self._wrapper, request, call)
                        findings = traced.recording.checklist.take_findings()  # type: ignore[union-attr]
                        position, group = self._file(traced, len(request.arguments))
                    break
        return _Served(self._with_variants(position, traced.request), group, findings)

    def _find_among(
        self, groups: list[_Group], request: Request, call: PythonCall, mismatches: list[Mismatch]
    ) -> _Served | None:
        """Adds to `mismatches` why the closest plans, gate and checklist do not serve the call."""
        outline, values = _outline(request.arguments), Values(request.read)
        closed: Plan | None = None
        failed: tuple[Checklist, int, object] | None = None
        for group in groups:
            if (gate := group.gate) and not (
                gate.inputs == outline and all_hold(gate.guards, values)
            ):
                closed = gate if gate.inputs == outline else closed
                continue
            holds, passed, values_found = group.checklist.native.check(self._wrapper, call.owners)
            if passed < 0:  # It is retired, and an equal checklist must be able to take its place.
                self._groups = {k: each for k, each in self._groups.items() if each is not group}
                mismatches.append(_RETIRED)
                continue
            if not holds:
                is_closest = failed is None or passed >= failed[1]
                failed = (group.checklist, passed, values_found) if is_closest else failed
                continue
            extended = self._with_inputs(request, group, values_found, call)
            if found := self._find(group.index, extended, mismatches):
                return _Served(found, group, Findings(passed, values_found))
        if failed is not None:
            mismatches.append(Mismatch(_CHECKLIST_FAILED, *failed[0].change_at(*failed[1:])))
        if closed and (broken := broken_guard(closed.guards, request.labels, values, 0)):
            mismatches.append(broken._replace(progress=_GATE_CLOSED))
        if groups and not mismatches:
            mismatches.append(
                Mismatch(_GATE_CLOSED, "the arguments", "an argument's kind or rank changed")
            )
        return None

    def _with_inputs(
        self, request: Request, group: _Group, findings: tuple[object, ...], call: PythonCall
    ) -> Request:
        """Adds the checklist's inputs. One that is unusable gets a kind that no plan has."""
        if not group.checklist.inputs:
            return request
        arguments, places = [*request.arguments], group.checklist.inputs
        firsts = {id(call.owners[a.value]): a.value for a in arguments if a.kind == "tensor"}
        labels = [*request.labels, *group.checklist.input_labels]
        for value in (findings[place] for place in places):
            argument = read_arguments(native().describe_input(value))[0]
            if call.is_example:
                (argument,) = as_examples([argument], len(arguments))
            if argument.kind == "tensor" and not isinstance(value, TensorSpec):
                argument = argument._replace(value=firsts.setdefault(id(value), len(arguments)))
            if argument.kind in ("group", "constant") or not _is_usable(argument, request):
                argument = FlatArgument("constant", 0, OPAQUE, None)
            arguments.append(argument)
        return replace(request, arguments=arguments, labels=labels)

    def _file(self, traced: Traced, own_count: int, *indices: PlanIndex) -> tuple[int, _Group]:
        checklist = traced.recording.checklist
        assert checklist is not None
        gate = _gate_of(traced, own_count)
        group = _Group(checklist, gate)
        key = checklist.key, gate and (gate.inputs, *gate.guards)
        if gate is not None:
            checklist.native.set_gate(encoding.encode(gate)[0])
        with self._lock, locks.between_forks:
            is_new = traced.is_reusable and key not in self._groups
            group = self._groups.setdefault(key, group) if traced.is_reusable else group
            position = self._add(traced.recording, group.index, *indices)
            group.places[position] = len(group.places)
            if is_new:
                self._native_checklists.append(checklist.native)
        if not traced.is_reusable:
            self._has_spent_plans |= not indices
            traced.recording.checklist = checklist.without_objects()
        return position, group

    def _find_or_trace(self, request: Request) -> Found:
        """Shares a plan with calls from Python where its checklist only checks, and now passes."""
        while True:
            count, mismatches = len(self.recordings), list[Mismatch]()
            if found := self._find(self._index, request, mismatches):
                return found
            lists = [group for group in [*self._groups.values()] if group.checklist.only_checks]
            if served := self._find_among(lists, request, PythonCall(()), mismatches):
                with self._lock, locks.between_forks:
                    self._index.add(served.found.position, served.found.recording.plan)
                return served.found
            with tracing_lock:
                if len(self.recordings) == count:
                    with self._tracing(mismatches):
                        traced = record_call(self._wrapper, request, None)
                        position, _ = self._file(traced, len(request.arguments), self._index)
                    break
        return self._with_variants(position, request)


def _is_usable(argument: FlatArgument, request: Request) -> bool:
    try:
        check_usable(request.function, [argument], [""])
    except (TypeError, ValueError):
        return False
    return argument.kind != "tensor" or argument.tensor.ordinal == request.device.ordinal


def _outline(arguments: Sequence[FlatArgument]) -> tuple[Input, ...]:
    """Returns what a gate needs to know before it reads sizes and numbers."""
    return tuple(
        Input(each.kind, rank=len(each.tensor.shape) if each.kind == "tensor" else 0)
        for each in arguments
    )


def _gate_of(traced: Traced, own_count: int) -> Plan | None:
    plan = traced.recording.plan
    guards = {
        guard: line
        for guard, line in plan.guards.items()
        if guard in traced.gate
        and all(
            leaf.op in ("size", "stride", "scalar") and leaf.literals[0] < own_count
            for leaf in (*leaves_of(guard.left), *leaves_of(guard.right))
        )
    }
    inputs = _outline(traced.request.arguments[:own_count])
    return Plan(plan.name, plan.capability, inputs, plan.labels, {}, guards, []) if guards else None
