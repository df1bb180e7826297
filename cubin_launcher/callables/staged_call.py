"""Tracing one call that may need real calls: running its stages, and starting again if need be."""

from __future__ import annotations

import inspect
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from .. import limits
from ..compat import torch_api
from ..compat.triton_api import Autotuner
from ..errors import TraceError
from ..lowering.sites import Site
from ..outside.checklist import Findings
from ..shim.request import Request
from ..symbolic.expr import Values
from ..tracing.inputs import PythonCall
from ..tracing.passage import Choices, Passage, Stage
from ..tracing.planning import Traced
from ..tracing.stages import NeedsConfig, NeedsEntering, NeedsGradients
from ..tracing.tracer import Abandoned, Finished, record_stages
from ..user_code import user_depth
from .plan_cache import variants_for

if TYPE_CHECKING:
    from ..shim.extension import Entry


_MAX_DECORATORS = 100


@dataclass
class Lessons:
    """What a jit function's traces have found out about what cannot be traced."""

    helpers: weakref.WeakSet[types.FunctionType] = field(default_factory=weakref.WeakSet)
    tuners: frozenset[Autotuner] = frozenset()  # Those whose best_config is read.
    records_gradients: bool = False
    path_count: int = 0
    is_plain: bool = False
    notes: dict[str, None] = field(default_factory=dict)  # For explain().


class Keeper(Protocol):
    """The function's plans."""

    name: str
    wrapper: Callable[..., object]
    lessons: Lessons

    def file_stage(self, stage: Stage, after: Stage | None, is_first_new: bool) -> Stage: ...

    def answer_for(self, stage: Stage, request: Request, found: Findings) -> tuple[object, ...]: ...


class Given(NamedTuple):
    """The call as the caller has spelled it."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


class StagedCall:
    def __init__(
        self, plans: Keeper, entry: Entry, given: Given, anchor: object, passage: Passage
    ) -> None:
        self.passage, self.anchor = passage, anchor
        self._plans, self._lessons, self._entry, self._given = plans, plans.lessons, entry, given
        self._marked: set[object] = set()  # The helpers that this call's traces have marked.
        self._stream = 0
        self._own_functions = {*_functions_of(plans.wrapper)}
        self._enters_really = self._is_finishing = self._has_filed = self._is_counted = False
        self._has_recorded_gradients = False  # Whether the latest stage was traced that way.

    def trace(self, request: Request, call: PythonCall) -> Traced | Finished | None:
        """Returns the plan of a call that has one stage, or the result of one that has run. None
        says that nothing has happened, and that the wrapper itself is to be called."""
        self._stream = request.stream
        if torch_api.is_in_transform() and not self.passage.taken:
            self._lessons.notes["under a transform of torch.func, it runs as plain Python"] = None
            return None
        if self._lessons.path_count >= limits.MAX_PATHS:
            self._stay_plain(f"it has gone {limits.MAX_PATHS} ways through its real calls")
        while True:
            if self._lessons.is_plain:
                if not self.passage.taken:
                    return None
                self._finish_really()
            try:
                outcome = record_stages(self._plans.wrapper, request, call, self)
            except Abandoned as abandoned:
                self._learn_from(abandoned)
                continue
            if isinstance(outcome, Finished):
                self._count_path()
            return outcome

    def _learn_from(self, abandoned: Abandoned) -> None:
        error, helper, lessons = abandoned.error, abandoned.helper, self._lessons
        if isinstance(error, NeedsGradients) and not self._has_recorded_gradients:
            lessons.records_gradients = True
            lessons.notes["what autograd records is really called"] = None
        elif isinstance(error, NeedsEntering) and not self._enters_really:
            self._enters_really = True  # Only in this call: it may just be filling a cache.
        elif isinstance(error, NeedsConfig):
            lessons.tuners |= {error.tuner}
            name = error.tuner.base_fn.__name__
            lessons.notes[f"Triton itself tunes {name}: {_reason(error)}"] = None
            if error.stage < abandoned.stage:
                self._finish_really()
        elif self._is_finishing:
            raise TraceError(*error.args) from None
        elif helper is None or helper.function in self._marked or isinstance(error, NeedsGradients):
            self._stay_plain(_reason(error))
        else:
            lessons.helpers.add(helper.function)
            self._marked.add(helper.function)
            lessons.notes[f"{helper.function.__name__}() is really called: {_reason(error)}"] = None
            if helper.stage < abandoned.stage:  # Part of it has run, and cannot run again.
                self._finish_really()

    def _finish_really(self) -> None:
        """Has the rest of this call really made, and keeps later calls from coming the same way."""
        if self._is_finishing:
            return
        self._is_finishing = True
        self.passage.taken[0][0].place.group.checklist.native.retire()
        for stage, arguments in self.passage.taken:
            request = replace(stage.traced.request, arguments=arguments, stream=self._stream)
            _set_best_configs(stage, request)

    def _stay_plain(self, reason: str) -> None:
        if not self._lessons.is_plain:
            self._lessons.is_plain = True
            self._entry.stay_plain()
            note = f"a call that no plan serves runs as plain Python: {reason}"
            self._lessons.notes[note] = None
            warnings.warn(f"{self._plans.name}: {note}", stacklevel=user_depth())

    def _count_path(self) -> None:
        self._lessons.path_count += not (self._is_counted or self._is_finishing)
        self._is_counted = True

    def choices(self) -> Choices:
        records = self._has_recorded_gradients = self._lessons.records_gradients
        tuners = self._lessons.tuners
        return Choices(records, self._enters_really, self._is_finishing, tuners, set())

    def is_marked(self, helper: object) -> bool:
        return helper in self._lessons.helpers

    def is_wrapper(self, function: object) -> bool:
        return function in self._own_functions

    def file(self, stage: Stage, after: Stage | None) -> Stage:
        kept = self._plans.file_stage(stage, after, not self._has_filed)
        if kept is stage and stage.traced.is_reusable:
            self._has_filed = True
            self._count_path()
        return kept

    def run(self, stage: Stage, traced: Traced, found: Findings) -> tuple[Any, list[object]]:
        answer = self._plans.answer_for(stage, traced.request, found)
        if traced.recording.scope.stage:
            return self._entry.run_later_stage(answer, self.anchor)
        return self._entry.run_first_stage(
            answer, self.anchor, *self._given.args, **self._given.kwargs
        )


def _set_best_configs(stage: Stage, request: Request) -> None:
    """Leaves in each autotuner the config that the stage has launched, as eager would have."""
    recording = stage.traced.recording
    for tuner, launched in stage.tuned.items():
        if isinstance(launched, Site):
            variants = variants_for(recording, request, Values(request.read))
            note = variants[[*map(id, recording.sites)].index(id(launched))].note
            launched = next(c.config for c in launched.candidates if str(c.config) == note)
        tuner.best_config = launched


def _reason(error: Exception) -> str:
    """Returns a refusal's line and cause, without the remedy that a strict caller needs."""
    return str(error).partition("; ")[0]


def _functions_of(wrapper: Any) -> Iterator[types.FunctionType]:
    """Yields the function that a call of `wrapper` is about, and each that decorates it."""
    for _ in range(_MAX_DECORATORS):
        owner = getattr(wrapper, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            wrapper = owner.forward
        elif isinstance(wrapper, torch.nn.Module):
            wrapper = wrapper.forward
        elif inspect.isfunction(wrapper):
            yield wrapper
            wrapper = getattr(wrapper, "__wrapped__", None)
        elif wrapper is None or isinstance(wrapper, type) or inspect.isbuiltin(wrapper):
            return
        else:
            parts = (getattr(wrapper, name, None) for name in ("__func__", "func"))
            wrapper = next(filter(None, parts), type(wrapper).__call__)
