"""Cutting a trace into stages. At a real call, the stage so far is run, and then the call is made.

A trace always starts from the wrapper's first line. If some of the call's stages have run already,
it *replays* those: it traces them as usual, but runs nothing, and takes what they found and made
from their record.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from .. import locks
from ..compat import torch_api
from ..compat.torch_autograd import Methods
from ..compat.triton_api import Autotuner
from ..errors import TraceError
from ..outside import boundary, ending, stores
from ..outside.checklist import Access, Checklist, Findings, Phase, Read, needed
from ..outside.kinds import container_base, is_a, is_plain
from ..outside.record import Sources, key_of
from ..outside.state import State
from ..plan.text import Printer
from ..shim.loader import native
from ..shim.objects import RELEASED
from ..symbolic.expr import Expr, Values, buffer_address
from ..symbolic.numbers import peek
from ..symbolic.scope import Scope, Stages, refuse
from ..tuning.variants import Recording
from ..user_code import describe_error, refusal
from .inputs import Inputs
from .lifetimes import Lifetimes, spent_inputs
from .modes import Modes
from .passage import Choices, Passage, Replayed, Stage, Start
from .planning import Traced, gate_of, make_recording
from .results import Results
from .tensor import Gradient, TracedTensor
from .trace import Trace, suspended, tracing_lock

_Ran = tuple[Any, list[object]]  # A stage's result, and the values that it hands on.


class Restart(TraceError):
    """A refusal that no real call of the refused function itself would mend."""


class NeedsGradients(Restart):
    """A tensor would leave a stage without the history that autograd gives it in eager."""


class NeedsEntering(Restart):
    """A call must really enter a `with` block: one of a lock under which the wrapper does more than
    read, or one of a mode of torch's under which it makes a real call."""


class NeedsConfig(Restart):
    """The wrapper asks which config a launch has, so that cannot wait until after the trace."""

    tuner: Autotuner
    stage: int  # That of the launch.


class Failed(Restart):
    """A lenient trace has met an error, which plain Python may or may not have too."""


class Runner(Protocol):
    """What a trace needs from the call that it is made for."""

    passage: Passage  # The trace keeps it up to date with what has run.
    anchor: object  # A tensor whose device and stream the call has, or None.
    undo: Sequence[Callable[[], object]]  # For a trace of one stage, these take back its stores.
    may_reorder_sums: bool  # Whether a built-in step may add floats, in an order of its own.
    # In a call that is being finished, the config of each launch that has run and of which the
    # wrapper has kept a placeholder, as text: by its stage, its number there and that one's kind.
    kept_launches: dict[tuple[int, int, type], str]

    def may_retry(self) -> bool:
        """Whether an error is to abandon the trace, in place of reaching the caller."""

    def choices(self) -> Choices: ...

    def is_marked(self, helper: object) -> bool:
        """Whether an earlier trace has found that this Python function must be really called."""

    def is_wrapper(self, function: object) -> bool:
        """Whether the function is the jitted one, or one that its decorators wrap."""

    def native_apply(self, kind: type[torch.autograd.Function], methods: Methods) -> object:
        """Returns the `apply` of the class's native form."""

    def file(self, stage: Stage, after: Stage | None) -> Stage:
        """Keeps the stage for later calls. Returns it, or an equal one that was kept before."""

    def prepare(self, stage: Stage, traced: Traced, found: Findings) -> Callable[[], _Ran]:
        """Compiles the stage for the traced call, and returns what runs it."""


def _uses_of(recording: Recording, state: State, call: Access) -> Iterator[object]:
    """Yields an access or a plain value for each thing that a stage launches on or calls with."""
    own_count = len(recording.plan.inputs) - len(state.inputs)
    for storage in (storage for site in recording.sites for storage in site.storages()):
        is_found = storage.argument is not None and storage.argument >= own_count
        yield state.inputs[storage.argument - own_count] if is_found else storage.label  # type: ignore[operator]
    pending, seen = [call], set()
    for access in pending:
        for operand in access.operands:
            if not isinstance(operand, Access):
                yield operand if is_plain(operand) else None
            elif operand.phase is not Phase.LATE:
                yield operand
            elif operand not in seen:
                seen.add(operand)
                pending.append(operand)


class Cutter:
    def __init__(self, trace: Trace, inputs: Inputs, runner: Runner) -> None:
        """Make it before any hook is in place, while the thread has the caller's modes."""
        self._trace, self._inputs, self.runner, self._state = trace, inputs, runner, trace.outside
        self._replayed = deque(runner.passage.for_replay())
        self._passage = Passage()
        self._lifetimes = Lifetimes()
        self._buffers_at: dict[tuple[int, Expr], int] = {}  # Those of stages that were replayed.
        self.actual_modes = Modes.now(torch_api.current_device())  # As real calls have left them.
        self._start = self._start_of_stage()
        self.callers_handlers = torch_api.handlers()
        trace.scope.stages = Stages(trace.scope, self._earlier_number)
        self._begin()

    @property
    def replayed(self) -> Replayed | None:
        return self._replayed[0] if self._replayed else None

    @property
    def callers_modes(self) -> Modes:
        return self._start.modes

    @property
    def default_dtype(self) -> torch.dtype:
        return self._start.default_dtype

    def _start_of_stage(self) -> Start:
        if not self.replayed:
            return Start(self.actual_modes, torch.get_default_dtype())
        modes, dtype = self.replayed.stage.start
        return Start(modes._replace(device=self.actual_modes.device), dtype)

    def _begin(self) -> None:
        replayed = self.replayed
        self.choices = replayed.stage.choices if replayed else self.runner.choices()
        self._state.record = replayed.record if replayed else None
        self._trace.scope.serves_one_call = self.choices.is_finishing
        self.helpers_met = 0
        # They are adopted no earlier, so that no plan that is kept comes to hold one.
        for kernel in self._trace.compiled_kernels if self.choices.is_finishing else ():
            self._state.adopt(kernel)

    def _earlier_address(self, scope: Scope, leaf: Expr) -> int:
        """No plan can keep one, but the rest of a call that is really made may use it."""
        is_buffers = leaf.op == "buffer_address"
        address = self._buffers_at.get((scope.stage, leaf)) if is_buffers else scope.values[leaf]
        if address is None or not self.choices.is_finishing:
            raise refuse("a tensor's address is kept across a real call", "ask for it afterwards")
        return int(address)

    def _note_addresses(self, traced: Iterable[TracedTensor], real: Sequence[Any]) -> None:
        for tensor, own in zip(traced, real, strict=False):
            if (view := tensor._view) and view.storage.argument is None and is_a(own, torch.Tensor):
                with suspended():
                    address = own.data_ptr()
                key = self._trace.scope.stage, buffer_address(view.storage.serial)
                self._buffers_at[key] = address - peek(view.byte_offset)

    def _earlier_number(self, scope: Scope, leaf: Expr) -> Any:
        if leaf.op.endswith("address"):
            return self._earlier_address(scope, leaf)
        index, *dim = leaf.literals
        stage, arguments = self._passage.taken[scope.stage]
        part = -1 if leaf.op == "scalar" else dim[0]
        part += len(arguments[index].tensor.shape) if leaf.op == "stride" else 0
        label = Printer(stage.traced.request.labels).expr(leaf)
        access = self._state.access(
            Read.EARLIER_NUMBER, [scope.stage, index, part], label, scope.values[leaf]
        )
        access.in_argument = True
        return self._state.see(access)

    def cut(
        self,
        name: str,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        *,
        is_operator: bool,
    ) -> Any:
        """Ends the stage with a real call, begins the next, and returns the call's result."""
        trace, state, replayed = self._trace, self._state, self.replayed
        name = name or "<unnamed>"  # A stage without one counts as the last.
        builder = ending.build_stores(state, (function, args, kwargs))
        twins = boundary.twins_built_by(state, builder)
        call = builder.real_call(name, function, (*args, *kwargs.values()))
        # Torch's operators neither keep nor change a container that they are given.
        given = boundary.twins_built_by(state, builder)
        stored = {id(own) for own, _ in twins}
        twins = [
            t for t in given if id(t[0]) in stored or not (is_operator and container_base(t[0]))
        ]
        del given
        tensors = {
            serial: tensor
            for serial, reference in enumerate(trace.made)
            if (tensor := reference()) is not None and (not replayed or serial in replayed.tensors)
        }
        made: list[tuple[Any, Any]] = [(x, builder.operand(x)) for x in tensors.values()] + twins
        if replayed and (name, len(twins)) != (replayed.stage.real_call, len(replayed.twins)):
            raise self.refuse_other_path()
        stage, found, sources, uses = self._close(
            builder, call, name, tuple(kwargs), [*tensors], made
        )
        del builder

        if replayed:
            values = [*(replayed.tensors[serial] for serial in tensors), *replayed.twins]
            early = sources.handed_on[: len(sources.handed_on) - len(made)]
            # A stage that differs from the one that has run must at least use the same values.
            if self._file(stage) is not replayed.stage and key_of(uses) != key_of(
                tuple(replayed.uses)
            ):
                raise self.refuse_other_path()
            self._hand_on(stage, [*(access.value for access in early), *values], replayed.outcome)
            self._note_addresses(tensors.values(), values)
            self._replayed.popleft()
        else:
            values = self._run_with_real_call(stage, found, sources)
            values = values[len(values) - len(made) :]
        if not self._replayed:
            self.runner.passage = self._passage

        for reference in trace.made:
            if (tensor := reference()) is not None:
                tensor._view = tensor._lifetime = None
        boundary.begin_next_stage(state, sources.found)
        self._open_next_stage()
        boundary.adopt_made(state, made, values)
        boundary.refresh_copies(state, may_have_changed=not is_operator)
        register = len(self._passage.registers) - 2
        result, error = self._passage.registers[register:]
        return boundary.see_outcome(
            state, register, result, error, f"{name}()", is_fresh=is_operator
        )

    def finish(self, returned: object, *, is_reusable: bool = True) -> object:
        """Ends and runs the last of several stages. Returns the call's result."""
        if self._replayed:
            raise self.refuse_other_path()
        state = self._state
        state.serves_one_call |= not is_reusable
        builder = ending.build_stores(state, returned)
        result = ending.build_result(state, builder, returned)
        stage, found, *_ = self._close(builder, result, None, (), [], [])
        with self.outside_trace():
            return self._run(stage, found)[0]

    def finish_by_raising(self, error: BaseException) -> None:
        """Runs what the wrapper did before it raised. If the exception is a real call's own, later
        calls can take the same way, and this raises it."""
        if self._replayed:
            raise self.refuse_other_path() from error
        if self._state.find(error) is not None:
            self.finish(stores.Raising(error))
        elif isinstance(error, Exception):
            held: Any = self.finish((error.args, {**vars(error)}), is_reusable=False)
            error.args, error.__dict__ = held

    def refuse_other_path(self) -> TraceError:
        where_and_why = refusal(
            "the wrapper was run again to trace the rest of a call, and went another way than the "
            "part that had already run, so it depends on something that no guard follows",
            "mark the helper that reads that with cl.untraced",
        )
        error = self._trace.scope.refusal = Restart(*where_and_why.args)
        return error

    def check_gradients(self, results: Results) -> None:
        if self.choices.records_gradients or not results.gradient:
            return
        with suspended():
            is_enabled = torch.is_grad_enabled()
        if (
            results.gradient is Gradient.RECORDED
            or is_enabled
            or self._trace.observe("grad_enabled")
        ):
            raise self.refuse_gradients()

    def refuse_gradients(self, what: str = "autograd must record the call") -> TraceError:
        error = self._trace.scope.refusal = NeedsGradients(*refusal(what, "").args)
        return error

    def _close(
        self,
        builder: stores.Builder,
        result: Access,
        real_call: str | None,
        keywords: tuple[str, ...],
        serials: Sequence[int],
        made: Sequence[tuple[object, Access]],
    ) -> tuple[Stage, Findings, Sources, tuple[object, ...]]:
        trace, state, registers = self._trace, self._state, self._passage.registers
        if trace.scope.refusal_if_returning is not None:
            trace.scope.refusal = trace.scope.refusal_if_returning
            raise trace.scope.refusal
        results = Results((tuple(state.early_values), tuple(builder.computed)), trace)
        self.check_gradients(results)
        recording = make_recording(trace, self._inputs.binding, results)
        late, uses = [access for _, access in made], [*_uses_of(recording, state, result)]
        result = builder.add(Read.VALUE, [result, *late])
        ending.expect_distinct(state)

        lasting = boundary.lasting_accesses(state) if real_call else []
        kept = needed(state.accesses, [*state.inputs, *lasting, result])
        sources = Sources(len(registers))
        notes = sources.notes(kept, state.inputs, state.outcome, state.varied)
        for access in lasting:
            sources.of(access)
        handed = [*map(sources.of, late)]
        checklist = Checklist(kept, state.inputs, result, sources.handed_on if real_call else ())
        recording.checklist = checklist
        is_reusable = not (state.serves_one_call or self.choices.is_finishing)
        traced = Traced(recording, trace.request, is_reusable, gate_of(trace))

        del results
        builder.clear()
        self._put_inputs_to_rest()
        boundary.forget_contents(state)

        made_tensors, twins = handed[: len(serials)], handed[len(serials) :]
        in_use = {known.access for known in state.known.values() if is_a(known.value, torch.Tensor)}
        released = self._lifetimes.end_stage(state, sources, in_use, made_tensors)
        spent = spent_inputs(recording, state, kept, in_use) if state.stage else ()
        tensors = dict(zip(serials, made_tensors, strict=True))
        stage = Stage(
            traced,
            notes,
            self.choices,
            self._start,
            [*map(sources.of, uses)],
            real_call,
            keywords,
            released,
            spent,
            tensors,
            twins,
            trace.tuned,
            {place: site for result, place, site in trace.launch_results if result() is not None},
        )
        values = tuple(use.value if isinstance(use, Access) else use for use in uses)
        return stage, checklist.take_findings(), sources, values

    def _put_inputs_to_rest(self) -> None:
        tensor: TracedTensor
        for tensor in self._trace.inputs.values():  # type: ignore[assignment]
            tensor._view = None  # type: ignore[assignment]
        self._trace.inputs.clear()
        self._inputs.binding.forget_tensors()

    def _file(self, stage: Stage) -> Stage:
        taken = self._passage.taken
        kept = self.runner.file(stage, taken[-1][0] if taken else None)
        taken.append((kept, [*stage.traced.request.arguments]))
        return kept

    def _run(self, stage: Stage, found: Findings) -> _Ran:
        kept = self._file(stage)
        try:
            run = self.runner.prepare(kept, stage.traced, found)
        except Exception as error:
            if not self.runner.may_retry():
                raise
            self._passage.taken.pop()
            raise self.fail(error) from None
        return run()

    def fail(self, error: Exception) -> Failed:
        failed = self._trace.scope.refusal = Failed(describe_error(error))
        return failed.with_traceback(error.__traceback__)

    def _hand_on(self, stage: Stage, values: Sequence[object], outcome: Sequence[object]) -> None:
        registers = self._passage.registers
        registers += values
        for index in stage.released:
            registers[index] = RELEASED
        registers += outcome

    def _run_with_real_call(self, stage: Stage, found: Findings, sources: Sources) -> list[object]:
        with self.outside_trace():
            call, values = self._run(stage, found)
            self._hand_on(stage, values, ())
            named = len(call) - len(stage.keywords)
            outcome: tuple[object, object]
            try:
                outcome = (
                    call[0](*call[1:named], **dict(zip(stage.keywords, call[named:], strict=True))),
                    None,
                )
            except BaseException as error:
                outcome = None, error
            self._passage.registers += outcome
            self.callers_handlers = torch_api.handlers()
            self.actual_modes = Modes.now(self.actual_modes.device)
        return values

    def _open_next_stage(self) -> None:
        trace = self._trace
        with suspended():
            before, self._start = self.callers_modes, self._start_of_stage()
            self.callers_modes.set_changes_from(before)
            with self.callers_modes.applied():
                facts: Sequence[int] = [int(read()) for read in torch_api.FACTS.values()]
                stream = native().stream_beside(self.runner.anchor)
        facts = self.replayed.stage.traced.request.facts if self.replayed else facts
        request = replace(trace.request, arguments=[], labels=[], stream=stream, facts=facts)
        trace.begin_stage(request, trace.scope.followed_by(Scope(Values(request.read))))
        self._inputs.bind_nothing()
        trace.observe("device")
        self._begin()

    @contextlib.contextmanager
    def outside_trace(self) -> Iterator[None]:
        """Runs the block as the caller's own code. It holds no lock, because a real call may wait
        for another thread's first jitted call, as a backward does."""
        with (
            suspended(),
            torch_api.without_function_modes(self._trace.function_mode),
            self.callers_modes.applied(),
            locks.released(tracing_lock),
        ):
            yield
