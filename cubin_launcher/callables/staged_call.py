"""Tracing one call that may need real calls: running its stages, and starting again if need be."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from triton import Config

from .. import limits
from ..compat import torch_autograd
from ..compat.torch_autograd import Methods
from ..errors import TraceError
from ..lowering.sites import Site
from ..outside.checklist import Findings
from ..outside.kinds import is_a
from ..shim import frozen
from ..shim.loader import native
from ..shim.request import Request
from ..symbolic.expr import Values
from ..tracing.inputs import PythonCall
from ..tracing.passage import Choices, Passage, Stage
from ..tracing.planning import Traced
from ..tracing.stages import NeedsConfig, NeedsEntering, NeedsGradients
from ..tracing.trace import suspended
from ..tracing.tracer import Abandoned, Finished, record_stages
from ..user_code import user_depth
from .autograd_nodes import Jit, node_for
from .lessons import Lessons, reason_of
from .plan_cache import variants_for

if TYPE_CHECKING:
    from ..shim.extension import Entry


_MAX_DECORATORS = 100


class Keeper(Protocol):
    """The function's plans."""

    name: str
    wrapper: Callable[..., object]
    lessons: Lessons
    jit: Jit

    def file_stage(self, stage: Stage, after: Stage | None, is_first_new: bool) -> Stage: ...

    def answer_for(self, stage: Stage, request: Request, found: Findings) -> tuple[object, ...]: ...


class Given(NamedTuple):
    """The call as the caller has spelled it."""

    args: tuple[object, ...]
    kwargs: dict[str, object]


class StagedCall:
    may_reorder_sums = True
    _warns = True

    def __init__(
        self, plans: Keeper, entry: Entry, given: Given, anchor: object, passage: Passage
    ) -> None:
        self.passage, self.anchor = passage, anchor
        self._plans, self._lessons, self._entry, self._given = plans, plans.lessons, entry, given
        self._marked: set[object] = set()  # The helpers that this call's traces have marked.
        self.undo: Sequence[Callable[[], object]] = ()
        self.kept_launches: dict[tuple[int, int, type], str] = {}
        self._stream = 0
        self._own_functions = {*_functions_of(plans.wrapper)}
        self._enters_really = self._is_finishing = self._has_filed = self._is_counted = False
        self._has_recorded_gradients = False  # Whether the latest stage was traced that way.
        self._dead_end: Stage | None = None  # The first stage that has run and is not the replay's.

    def trace(self, request: Request, call: PythonCall) -> Traced | Finished | None:
        """Returns the plan of a call that has one stage, or the result of one that has run. None
        says that nothing has happened, and that the wrapper itself is to be called."""
        self._stream = request.stream
        if self._lessons.path_count >= limits.MAX_PATHS:
            self.stay_plain(f"it has gone {limits.MAX_PATHS} ways through its real calls")
        while True:
            if self._must_be_plain():
                if not self.passage.taken:
                    return None
                self._finish_really()
            try:
                outcome = record_stages(self._plans.wrapper, request, call, self)
            except Abandoned as abandoned:
                self._learn_from(abandoned)
                # Its frames refer back to it, and hold tensors that must not wait for a collection.
                abandoned.error.__traceback__ = abandoned.error.__context__ = None
                continue
            if isinstance(outcome, Finished) and not frozen.is_inside():
                self._lessons.unkept_traces += not (self._has_filed or self._is_finishing)
                self._count_path()
            return outcome

    def finish(self, outcome: Finished | None, request: Request, call: PythonCall) -> object:
        """Returns the call's result. Without an outcome, it first makes the rest of the call."""
        try:
            ended = self.trace(request, call) if outcome is None and self.passage.taken else outcome
            return ended.result if isinstance(ended, Finished) else self.call_plain()
        finally:
            self.passage.let_go()

    def call_plain(self) -> object:
        self._lessons.plain_calls += 1
        return self._plans.wrapper(*self._given.args, **self._given.kwargs)

    def may_retry(self) -> bool:
        return False

    def _must_be_plain(self) -> bool:
        return self._lessons.is_plain

    def _learn_from(self, abandoned: Abandoned) -> None:
        error, helper, lessons = abandoned.error, abandoned.helper, self._lessons
        if isinstance(error, NeedsGradients) and not self._has_recorded_gradients:
            lessons.records_gradients = True
        elif isinstance(error, NeedsEntering) and not self._enters_really:
            self._enters_really = True  # Only in this call: it may just be filling a cache.
        elif isinstance(error, NeedsConfig) and not self._is_finishing:
            lessons.tuners |= {error.tuner.base_fn.__code__}  # The wrapper may make a new tuner.
            name = error.tuner.base_fn.__name__
            lessons.notes[f"Triton itself tunes {name}: {reason_of(error)}"] = None
            if error.stage < abandoned.stage:
                self._finish_really()
        elif self._is_finishing:
            raise TraceError(*error.args) from None
        elif helper is None or helper.function in self._marked or isinstance(error, NeedsGradients):
            self.stay_plain(reason_of(error))
        else:
            lessons.helpers.add(helper.function)
            self._marked.add(helper.function)
            lessons.notes[f"{helper.function.__name__}() is really called: {reason_of(error)}"] = (
                None
            )
            if helper.stage < abandoned.stage:  # Part of it has run, and cannot run again.
                self._finish_really()

    def _finish_really(self) -> None:
        """Has the rest of this call really made, and keeps later calls from coming the same way."""
        if self._is_finishing:
            return
        self._is_finishing = True
        self.passage.taken[0][0].place.group.checklist.native.retire()
        for depth, (stage, arguments) in enumerate(self.passage.taken):
            request = replace(stage.traced.request, arguments=arguments, stream=self._stream)
            for tuner, launched in stage.tuned.items():  # As eager would have left them.
                is_site = isinstance(launched, Site)
                tuner.best_config = _config_of(launched, stage, request) if is_site else launched
            for (index, kind), site in stage.kept_launches.items():
                self.kept_launches[depth, index, kind] = str(_config_of(site, stage, request))

    def stay_plain(self, reason: str) -> None:
        if not self._lessons.is_plain:
            self._lessons.is_plain = True
            self._entry.stay_plain()
            note = f"a call that no plan serves runs as plain Python: {reason}"
            self._lessons.notes[note] = None
            if self._warns:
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

    def native_apply(self, kind: type[torch.autograd.Function], methods: Methods) -> object:
        with suspended():
            node = node_for(kind, methods, self._plans.jit)
        self._lessons.node_functions.update(dict.fromkeys(node.functions))
        return node.apply

    def file(self, stage: Stage, after: Stage | None) -> Stage:
        kept = self._plans.file_stage(stage, after, not self._has_filed)
        self._retire_dead_end(stage, kept)
        if kept is stage and stage.place.position is not None:
            self._has_filed = True
            self._count_path()
        elif not (stage.traced.is_reusable or self._is_finishing) and stage.real_call:
            cause = "passed on or stored an object that a plan cannot make"
            self._lessons.notes[f"a trace was not kept: up to {stage.real_call}() it {cause}"] = (
                None
            )
        return kept

    def _retire_dead_end(self, traced: Stage, kept: Stage) -> None:
        """A replay can give another stage than has run, say once a number has become an input. If
        all of its own were kept already, the old stage hides them, and would in every such call."""
        depth, taken = traced.traced.recording.scope.stage, self.passage.taken
        if self._dead_end is None and depth < len(taken) and kept is not taken[depth][0]:
            self._dead_end = taken[depth][0]
        is_wasted = kept is not traced and kept.real_call is None and not self._has_filed
        if is_wasted and self._dead_end is not None:
            self._dead_end.place.group.checklist.native.retire()

    def prepare(self, stage: Stage, traced: Traced, found: Findings) -> Callable[[], Any]:
        answer = self._plans.answer_for(stage, traced.request, found)
        self._lessons.real_calls += stage.real_call is not None
        if traced.recording.scope.stage:
            return functools.partial(self._entry.run_later_stage, answer, self.anchor)
        args, kwargs = self._given
        return functools.partial(self._entry.run_first_stage, answer, self.anchor, *args, **kwargs)


def why_plain(given: Given) -> str | None:
    """Returns why no plan may serve this call, nor be traced for it."""
    if native().is_torch_observed():
        return "a dispatch mode, torch.func or torch.jit.trace is to see its operators"
    is_nodes = any(is_a(first, torch_autograd.Context) for first in given.args[:1])
    return "autograd is to record a backward" if is_nodes and torch.is_grad_enabled() else None


def _config_of(site: Site, stage: Stage, request: Request) -> Config | None:
    """Returns the config that the site has launched in this call."""
    if site.tuner is None:
        return None
    recording = stage.traced.recording
    variants = variants_for(recording, request, Values(request.read))
    note = variants[[*map(id, recording.sites)].index(id(site))].note
    return next(each.config for each in site.candidates if str(each.config) == note)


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
