"""The plans of a jit function, grouped by the checklist that must pass before each is tried."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import limits, locks
from ..compat import torch_api, torch_compiler
from ..lowering.checks import check_fit
from ..outside.checklist import Checklist, Findings
from ..plan import encoding
from ..plan.plan import Plan, Variant
from ..shim import devices, frozen
from ..shim.arguments import Described, FlatArgument, as_examples, label_arguments, read_arguments
from ..shim.loader import native
from ..shim.objects import OPAQUE
from ..shim.request import Request, check_usable
from ..specs import TensorSpec
from ..symbolic.expr import Values
from ..symbolic.scope import all_hold
from ..tracing.inputs import PythonCall
from ..tracing.passage import Passage, Stage
from ..tracing.planning import Traced
from ..tracing.trace import tracing_lock
from ..tracing.tracer import Finished, record, record_call
from ..tuning.variants import Recording
from .autograd_nodes import Jit
from .lenient_call import LenientCall, why_patch_is_plain
from .lessons import Lessons, reason_of
from .options import Options
from .plan_cache import Found, Mismatch, PlanCache, broken_guard, variants_for
from .plan_index import PlanIndex
from .stage_tree import Branch, Group, Place, Sequel, gate_for, outline_of
from .staged_call import Given, StagedCall, why_plain

if TYPE_CHECKING:
    from ..shim import extension

# As the progress of a Mismatch, these come before that of any plan that was tried.
_GATE_CLOSED, _CHECKLIST_FAILED = -3, -2
_RETIRED = Mismatch(-2, "an earlier call", "an earlier call has shown that its plan is of no use")
_NOT_REPEATABLE = Mismatch(
    -4,
    "a store",
    "the last trace stored an object that a plan cannot make, or code that is not traced, such as "
    "another thread, changed outside state",
)


class _Served(NamedTuple):
    found: Found
    group: Group
    findings: Findings


class Surveyed(NamedTuple):
    recording: Recording
    request: Request  # With the inputs that the wrapper finds outside its arguments.
    checklist: Checklist
    findings: Findings


# Returns whether a group's checks hold, how many do, and the findings or the value that failed.
_Check = Callable[[Group], tuple[bool, int, Any]]


class JitPlans(PlanCache):
    """What it inherits serves `.ffi`, whose callers have no Python in which to make checks."""

    def __init__(
        self,
        name: str,
        names: Sequence[str],
        wrapper: Callable[..., object],
        options: Options,
        jit: Jit,
    ) -> None:
        """`jit` makes the functions of the autograd nodes that the wrapper calls."""
        super().__init__(name, names, functools.partial(record, wrapper), traces=True)
        self.name, self.wrapper, self.lessons, self.jit = name, wrapper, Lessons(), jit
        self._options = options
        self._root = Branch()
        self._history: dict[Hashable, object] = {}
        self._has_spent_plans = False
        self._keeps_retracing: str | None = None  # Why a patched function is to stop that.
        self._follows: dict[int, int | None] = {}  # By position, that of a stage's predecessor.
        self._further_stages = 0  # Those that a trace has filed after its first.

    @property
    def trace_count(self) -> int:
        return len(self.recordings) - self._further_stages + self.lessons.unkept_traces

    def attach(self, entry: "extension.Entry") -> None:
        serve = functools.partial(self._serve_python, entry)
        hidden = torch_compiler.hidden_from_dynamo(serve)
        entry.use_checklists(self.wrapper, self._root.native, hidden, self._options.strict)
        if self._options.is_lenient:
            entry.call_plain_after_errors(self._note_refusal)

    def explain(self) -> str:
        notes = [f"{self.name}: {note}" for note in self.lessons.notes]
        return "\n".join([*notes, super().explain()] if self.recordings or not notes else notes)

    def _note_refusal(self, error: Exception) -> None:
        self._note_plain(reason_of(error).removeprefix(f"{self.name}(): "))

    def _note_plain(self, reason: str) -> None:
        self.lessons.plain_calls += 1
        self.lessons.notes[f"a call ran as plain Python: {reason}"] = None

    def _count_cause(self, cause: Mismatch) -> None:
        if not self._options.is_lenient:
            super()._count_cause(cause)
            return
        self._causes[cause.value] += 1
        if self._causes[cause.value] >= limits.MAX_RETRACES:
            self._keeps_retracing = cause.text

    def _heading(self, position: int) -> str:
        before = self._follows.get(position)
        return super()._heading(position) + ("" if before is None else f", after plan {before + 1}")

    def compile(
        self, arch: object, described: Described, owners: tuple[object, ...]
    ) -> list[Variant]:
        """Does for a stand-in GPU all that a first call does before it launches."""
        device = devices.stand_in(devices.capability_of(arch, self._name))
        served = self._find_or_trace_call(*self.example(device, described, owners), None)
        assert isinstance(served, _Served)
        return served.found.variants

    def example(
        self, device: devices.Device, described: Described, owners: tuple[object, ...]
    ) -> tuple[Request, PythonCall]:
        facts = [int(read()) for read in torch_api.FACTS.values()]
        arguments, labels = self._checked(as_examples(read_arguments(described), device.ordinal))
        request = Request(self._name, arguments, labels, device, 0, facts, None, False)
        return request, PythonCall(owners, is_example=True, history=self._history)

    def survey(self, request: Request, call: PythonCall) -> Surveyed:
        """Finds or traces the plan for real calls like this example, and compiles nothing."""
        request = replace(request, is_survey=True)
        served = self._find_or_trace_call(request, call, None)
        assert isinstance(served, _Served)
        found, group, findings = served
        request = self._with_inputs(request, group, findings.values, call)
        return Surveyed(found.recording, request, group.checklist, findings)

    def _checked(self, arguments: list[FlatArgument]) -> tuple[list[FlatArgument], Sequence[str]]:
        """Returns the arguments, less the objects that a plan must not keep, and their labels."""
        labels = label_arguments(arguments, self._parameter_names, has_config=False)
        check_usable(self._name, arguments, labels, takes_objects=True)
        return [a._replace(payload=None) if a.kind == "constant" else a for a in arguments], labels

    def _serve_python(
        self,
        entry: "extension.Entry",
        described: Described,
        ordinal: int,
        stream: int,
        facts: Sequence[int],
        owners: tuple[object, ...],
        is_torch: bool,
        has_own_stream: bool,
        values: tuple[object, ...],
        keywords: tuple[str, ...],
        anchor: object,
        record: tuple[list[object], list[tuple[Stage, Described]]],
        tried: list[tuple[object, tuple[bool, int, Any]]] | None,
    ) -> tuple[object, ...]:
        """JitCaller::Miss in the shim says what these are, and what the answer is."""
        taken = [(stage, read_arguments(inputs)) for stage, inputs in record[1]]
        own = taken[0][1][: len(described)] if taken else read_arguments(described)
        call = PythonCall(owners, is_torch, history=self._history)
        positional = len(values) - len(keywords)
        given = Given(values[:positional], dict(zip(keywords, values[positional:], strict=True)))
        is_lenient, can_stage = self._options.is_lenient, is_torch and not has_own_stream
        reason = why_patch_is_plain(can_stage, anchor, owners) if is_lenient else None
        can_stage &= not self._options.strict
        if not taken and (reason := reason or (why_plain(given) if can_stage else None)):
            self._note_plain(reason)
            return (self.wrapper(*given.args, **given.kwargs),)
        kind = LenientCall if is_lenient else StagedCall
        staged = kind(self, entry, given, anchor, Passage(record[0], taken)) if can_stage else None
        if staged and is_lenient and (reason := self._why_tracing_does_not_pay()):
            staged.stay_plain(reason)

        served: _Served | Traced | Finished | None
        request: Any = None  # A call that cannot be described has run no stage, and needs none.
        try:
            arguments, labels = self._checked(own)
            device = devices.real_device(ordinal)
            request = Request(self._name, arguments, labels, device, stream, facts)
            if staged is None or tried is None:
                served = self._find_or_trace_call(request, call, staged)
            else:
                served = self._find_or_trace_later(request, call, staged, dict(tried))
            if isinstance(served, _Served):
                self._check_fit(served.found.variants, request)
                return self._answer(served.found.position, served.group, served.findings)
        except Exception as error:
            is_refused = isinstance(error, frozen.Frozen)
            if is_refused or not (isinstance(staged, LenientCall) and staged.may_retry()):
                if staged is not None:
                    staged.passage.let_go()
                raise
            staged.give_up(error)
            served = None
        assert staged is not None
        return (staged.finish(served, request, call),)

    def _check_fit(self, variants: Sequence[Variant], request: Request) -> None:
        """A patched wrapper may catch Triton's OutOfResources and try smaller tiles. So this raises
        while plain Python can still take over."""
        if self._options.is_lenient:
            for launch in (launch for variant in variants for launch in variant.launches):
                if launch.shared_bytes.is_constant:
                    check_fit(launch, launch.shared_bytes.constant, request.device)

    def _why_tracing_does_not_pay(self) -> str | None:
        if self.is_frozen:
            return None
        if self._keeps_retracing:
            return f"it keeps being traced: {self._keeps_retracing}"
        count = len(self.recordings)
        return (
            f"it has {count:,} plans, and needs more" if count >= limits.MAX_PATCHED_PLANS else None
        )

    def _answer(self, position: int, group: Group, findings: Findings) -> tuple[object, ...]:
        with self._lock:
            encoded = self._encoded(position)
        return group.places[position], *encoded, group.checklist.native, *findings

    def answer_for(self, stage: Stage, request: Request, found: Findings) -> tuple[object, ...]:
        """Returns what the shim needs to run the stage, with the variants for this request."""
        group, position, _ = stage.place
        if position is not None:
            self._check_fit(self._with_variants(position, request).variants, request)
            return self._answer(position, group, found)
        recording = stage.traced.recording
        self._check_fit(variants_for(recording, request, Values(request.read)), request)
        return 0, 0, *encoding.encode(recording.plan), group.checklist.native, *found

    def _find_or_trace_call(
        self, request: Request, call: PythonCall, staged: StagedCall | None
    ) -> _Served | Finished | None:
        """Returns None if the wrapper itself is to be called."""
        while True:
            count, mismatches = len(self.recordings), [_NOT_REPEATABLE] * self._has_spent_plans
            groups = [
                g for g in [*self._root.groups.values()] if staged or g.checklist.sequels is None
            ]
            if served := self._find_among(self._root, groups, request, call, mismatches):
                return served
            with tracing_lock:
                if len(self.recordings) != count:  # Another thread has just traced.
                    continue
                with self._tracing(mismatches, counts=not request.is_survey):
                    traced = (
                        staged.trace(request, call)
                        if staged
                        else record_call(self.wrapper, request, call)
                    )
                    if not isinstance(traced, Traced):
                        return traced
                    findings = traced.recording.checklist.take_findings()  # type: ignore[union-attr]
                    position, group = self._file(traced, self._root, len(request.arguments))
            return _Served(self._with_variants(position, traced.request), group, findings)

    def _find_or_trace_later(
        self,
        request: Request,
        call: PythonCall,
        staged: StagedCall,
        tried: dict[object, tuple[bool, int, Any]],
    ) -> _Served | Finished | None:
        """Serves a call whose stages have run up to one that no plan serves."""
        branch, mismatches = staged.passage.taken[-1][0].place.following, list[Mismatch]()
        groups = [group for group in [*branch.groups.values()] if group.checklist.native in tried]
        empty = replace(request, arguments=[], labels=[])
        if served := self._find_among(
            branch, groups, empty, call, mismatches, lambda group: tried[group.checklist.native]
        ):
            return served
        tried.clear()  # What the checks have found must not outlive its use in eager.
        mismatches = mismatches or [_NOT_REPEATABLE]
        try:
            self._refuse_if_frozen(mismatches)
        except frozen.Frozen as refusal:
            # The error must pass through the wrapper, which may hold a lock or have a `finally`.
            staged.passage.fail_last_call(refusal)
            with tracing_lock:
                staged.trace(request, call)
            raise
        with tracing_lock, self._tracing(mismatches):
            finished = staged.trace(request, call)
        assert isinstance(finished, Finished)
        return finished

    def _find_among(
        self,
        branch: Branch,
        groups: list[Group],
        request: Request,
        call: PythonCall,
        mismatches: list[Mismatch],
        check: _Check | None = None,
    ) -> _Served | None:
        """Adds to `mismatches` why the closest plans, gate and checklist do not serve the call."""
        outline, values = outline_of(request.arguments), Values(request.read)
        closed: Plan | None = None
        failed: tuple[Checklist, int, object] | None = None
        for group in groups:
            if (gate := group.gate) and not (
                gate.inputs == outline and all_hold(gate.guards, values)
            ):
                closed = gate if gate.inputs == outline else closed
                continue
            holds, passed, values_found = (
                check(group) if check else group.checklist.native.check(self.wrapper, call.owners)
            )
            if passed < 0:  # It is retired, and an equal checklist must be able to take its place.
                branch.groups = {k: g for k, g in branch.groups.items() if g is not group}
                branch.stages = {
                    k: s for k, s in branch.stages.items() if s.place.group is not group
                }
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
        self, request: Request, group: Group, findings: tuple[object, ...], call: PythonCall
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
                (argument,) = as_examples([argument], request.device.ordinal, len(arguments))
            if argument.kind == "tensor" and not isinstance(value, TensorSpec):
                argument = argument._replace(value=firsts.setdefault(id(value), len(arguments)))
            if argument.kind in ("group", "constant") or not _is_usable(argument, request):
                argument = FlatArgument("constant", 0, OPAQUE, None)
            arguments.append(argument)
        return replace(request, arguments=arguments, labels=labels)

    def file_stage(self, stage: Stage, after: Stage | None, is_first_new: bool) -> Stage:
        """Keeps a stage, unless an equal one is kept already. Returns the one that counts."""
        traced, following = stage.traced, Branch()
        checklist = traced.recording.checklist
        assert checklist is not None
        native = following.native if stage.real_call else None
        sequel = Sequel(stage.released, stage.keywords, native, stage, stage.is_idle(), stage.spent)
        is_kept = traced.is_reusable and not frozen.is_inside()
        if not is_kept or (after and after.place.position is None):
            stage.place = Place(Group(checklist, None), None, following)
            checklist.sequels.append(sequel)  # type: ignore[union-attr]
            return stage
        branch = after.place.following if after else self._root
        with self._lock, locks.between_forks:
            if kept := branch.stages.get(signature := stage.signature()):
                return kept
            own_count = len(traced.request.arguments) - len(checklist.inputs)
            position, group = self._file(traced, branch, own_count, sequel=sequel)
            stage.place, branch.stages[signature] = Place(group, position, following), stage
            self._follows[position] = after.place.position if after else None
            self._further_stages += not is_first_new
        return stage

    def _file(
        self,
        traced: Traced,
        branch: Branch,
        own_count: int,
        *indices: PlanIndex,
        sequel: Sequel | None = None,
    ) -> tuple[int, Group]:
        checklist = traced.recording.checklist
        assert checklist is not None
        gate = gate_for(traced, own_count)
        group = Group(checklist, gate)
        key = checklist.key, gate and (gate.inputs, *gate.guards)
        if gate is not None:
            checklist.native.set_gate(encoding.encode(gate)[0])
        with self._lock, locks.between_forks:
            group = branch.groups.setdefault(key, group) if traced.is_reusable else group
            # Ctrl-C may come between any two of these, so a plan has its place before it is found.
            place = group.places.setdefault(len(self.recordings), len(group.places))
            if group.checklist.sequels is not None:
                group.checklist.sequels[place : place + 1] = [sequel]
            position = self._add(traced.recording, group.index, *indices)
            if traced.is_reusable and group.checklist.native not in branch.native:
                branch.native.append(group.checklist.native)  # The shim may use it from here on.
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
            lists = [
                group for group in [*self._root.groups.values()] if group.checklist.only_checks
            ]
            if served := self._find_among(self._root, lists, request, PythonCall(()), mismatches):
                with self._lock, locks.between_forks:
                    self._index.add(served.found.position, served.found.recording.plan)
                return served.found
            with tracing_lock:
                if len(self.recordings) == count:
                    with self._tracing(mismatches):
                        traced = record_call(self.wrapper, request, None)
                        position, _ = self._file(
                            traced, self._root, len(request.arguments), self._index
                        )
                    break
        return self._with_variants(position, request)


def _is_usable(argument: FlatArgument, request: Request) -> bool:
    try:
        check_usable(request.function, [argument], [""])
    except (TypeError, ValueError):
        return False
    return argument.kind != "tensor" or argument.tensor.ordinal == request.device.ordinal
