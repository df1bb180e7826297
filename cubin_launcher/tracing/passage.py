"""The stages that one call has run, and the values that they have left."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from triton import Config

from ..compat.triton_api import Autotuner
from ..lowering.sites import Site
from ..outside.kinds import is_a
from ..outside.record import Notes, Record, Registers, Source
from ..shim.arguments import FlatArgument
from ..user_code import is_own_frame
from .modes import Modes
from .planning import Traced


class Choices(NamedTuple):
    """What a trace chose to really call in one stage. A replay must choose the same."""

    records_gradients: bool  # Each operation that autograd would record.
    enters_really: bool  # Each use of a lock, and the entering and leaving of torch's modes.
    is_finishing: bool  # Everything, since the rest of the call cannot be traced.
    tuners: frozenset[CodeType]  # The autotuners of these kernels choose their configs as in eager.
    helpers: set[int]  # These among the Python functions that the stage came to, counted from 0.


class Start(NamedTuple):
    """Torch's state as the caller or the last real call has left it."""

    modes: Modes
    default_dtype: torch.dtype


@dataclass(eq=False)
class Stage:
    traced: Traced
    notes: Notes
    choices: Choices
    start: Start
    uses: list[Source]  # What its launches and its real call are given, in order.
    real_call: str | None  # The name of the call that ends it. The last stage has none.
    keywords: tuple[str, ...]
    released: tuple[int, ...]  # The registers whose values eager has freed by its end.
    spent: tuple[tuple[int, int], ...]  # The inputs that it frees on its way; see spent_inputs.
    tensors: dict[int, Source]  # Each tensor that it hands on, by the order of making.
    twins: list[Source]
    tuned: dict[Autotuner, Site | Config]  # See Trace.
    kept_launches: dict[tuple[int, type], Site]  # Those of Trace.launch_results that outlive it.
    place: Any = None  # Where the jit function keeps it.

    def is_idle(self) -> bool:
        """Whether the stage follows another, and has nothing for its plan to check or compute."""
        recording = self.traced.recording
        plan = recording.plan
        is_empty = not (plan.inputs or plan.steps) and all(n.kind == "group" for n in plan.result)
        return is_empty and recording.scope.stage > 0 and len(plan.guards) == 1  # On the device.

    def signature(self) -> Hashable:
        """Two stages that follow the same one and have the same signature do the same."""
        recording = self.traced.recording
        assert recording.checklist is not None
        plan, checks = recording.plan, (recording.checklist.key, self.traced.gate)
        calls = [call for site in recording.sites for c in site.candidates for call in c.calls]
        results = [(each.layout, each.byte_offset) for each in plan.result_tensors]
        work = *(call.name for call in calls), *results, plan.result, self.keywords, *self.tensors
        return checks, plan.capability, plan.inputs, *plan.guards, work


class Replayed(NamedTuple):
    """A stage that has run, with all that a trace needs to go through it again."""

    stage: Stage
    record: Record
    uses: list[object]
    tensors: dict[int, object]
    twins: list[object]
    outcome: list[object]  # The result and the exception of its real call.


@dataclass
class Passage:
    """csrc/python/passage.h has the same for a warm call."""

    registers: list[object] = field(default_factory=list)
    taken: list[tuple[Stage, list[FlatArgument]]] = field(default_factory=list)

    def fail_last_call(self, error: Exception) -> None:
        """Has a replay see `error` come from the last real call, unless that raised by itself."""
        if self.registers[-1] is None:
            self.registers[-2:] = None, error

    def let_go(self) -> None:
        """Ends the call. A real call's exception refers to the tracer's frames, which refer back to
        it. That cycle would keep all of the caller's frames, and their tensors, until a collection.
        """
        for error in (value for value in self.registers if is_a(value, BaseException)):
            for frame, _ in traceback.walk_tb(error.__traceback__):  # type: ignore[attr-defined]
                if is_own_frame(frame):
                    with contextlib.suppress(RuntimeError):  # It is still running.
                        frame.clear()
        self.registers.clear()

    def for_replay(self) -> list[Replayed]:
        registers = Registers(self.registers)
        records = [Record(stage.notes, registers, arguments) for stage, arguments in self.taken]
        outcomes = [*(record.outcome for record in records[1:]), self.registers[-2:]]
        return [
            Replayed(
                stage,
                record,
                [*map(registers.at, stage.uses)],
                {serial: registers.at(source) for serial, source in stage.tensors.items()},
                [*map(registers.at, stage.twins)],
                outcome,
            )
            for (stage, _), record, outcome in zip(self.taken, records, outcomes, strict=False)
        ]
