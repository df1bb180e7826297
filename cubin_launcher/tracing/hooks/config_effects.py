"""What the user's code leaves behind when it is run for each config of an autotuned launch.

Eager runs a grid function, heuristics and a pre_hook for the chosen config alone. A trace runs them
for every candidate, before one is chosen, so the wrapper must not go on with the last one's values.
"""

import contextlib
import functools
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

from ...compat import triton_api
from ...compat.triton_api import Autotuner
from ...lowering.sites import Site
from ...outside import ending, stores, trust, unseen
from ...outside.kinds import is_a
from ...outside.logged import Deferred
from ...outside.state import State
from ...shim.objects import ABSENT
from ...symbolic.numbers import Symbolic
from ...user_code import user_depth
from ..trace import Trace
from .config_stand_ins import Merger, NoStandIn, Undecided, can_triton_tune, needs_config
from .launch_results import config_that_ran
from .one_config import OneConfig, fields_of


def _holders_in(state: State, value: Any, seen: dict[int, object]) -> Iterator[Any]:
    """Yields each object that the call has made, that can change, and that `value` leads to."""
    if id(value) in seen or is_a(value, (Symbolic, stores.Placeholder)) or state.find(value):
        return
    seen[id(value)] = value
    # This package's other objects lead to the trace itself, which must not be put back.
    is_ours = trust.is_ours(value) and not is_a(value, tuple)
    if is_ours and not is_a(value, Deferred):
        return
    if not is_ours and unseen.can_change(value):
        yield value
    if is_a(value, types.MethodType):
        parts = [value.__self__]
    elif is_a(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif is_a(value, type):
        parts = [*vars(value).values()] if unseen.can_change(value) else []
    elif is_a(value, Deferred):
        parts = [*value.changing_parts()]
    elif triton_api.is_descriptor(value):
        parts = [fields_of(value)]
    elif is_a(value, threading.local):
        parts = [vars(value)]
    else:
        parts = [*ending.parts_of(state, value)]
    if is_a(value, types.FunctionType):
        parts += value.__defaults__, value.__kwdefaults__, vars(value)
    for part in parts:
        yield from _holders_in(state, part, seen)


class ConfigEffects:
    def __init__(self, trace: Trace, tuner: Autotuner, given: object) -> None:
        """`given` has the launch's arguments and grid, and the hooks of its pruned configs."""
        self._trace, self._state, self._tuner = trace, trace.outside, tuner
        stored = (store.args for store in self._state.late_stores)
        self._reached: dict[int, object] = {}  # The call's objects that are there beforehand.
        roots = (given, *triton_api.callbacks(tuner), *stored)
        holders = _holders_in(self._state, roots, self._reached)
        self._before = [(holder, unseen.snapshot_of(holder)) for holder in holders]
        self._left: list[list[unseen.Snapshot]] = []  # By each candidate, in each holder.
        self._stored: dict[str, None] = {}  # The labels of their stores outside the call.

    @contextlib.contextmanager
    def of_candidate(self) -> Iterator[None]:
        """Each candidate starts from the same objects."""
        state = self._state
        for holder, before in self._before:
            _put_back(holder, before)
        access_count, late_count = len(state.accesses), len(state.late_stores)
        yield
        self._left.append([unseen.snapshot_of(holder) for holder, _ in self._before])
        accesses = state.accesses[access_count:]
        labels = [access.label for access in accesses if access.is_store]
        labels += (store.label for store in state.late_stores[late_count:])
        # Filling an empty place of a cache does no harm: Triton's own tuning would fill it too.
        empty = {
            a.label for a in accesses if not a.is_store and (a.value is None or a.value is ABSENT)
        }
        self._stored |= {label: None for label in labels if label not in empty}
        if self._stored and self._trace.real:
            raise self._refuse_change(next(iter(self._stored)))

    def settle(self, site: Site) -> None:
        """Leaves what all candidates agree on, and a stand-in for each other value."""
        for label in self._stored:
            warnings.warn(
                f"{self._changes(label)}. A trace with no real calls does that for each config "
                "in turn, not for the chosen one alone; make the change outside the launch",
                stacklevel=user_depth(),
            )
        configs = [str(candidate.config) for candidate in site.candidates]
        if (ran := config_that_ran(self._trace, Undecided)) is not None:
            self._leave_those_of(configs.index(ran))
            return
        choice = OneConfig(self._trace, site)
        merger = Merger(self._trace, site, choice, self._reached)
        try:
            for (holder, _), *left in zip(self._before, *self._left, strict=True):
                if any(snapshot.state != left[0].state for snapshot in left):
                    held = merger.contents_of(holder, [snapshot.held for snapshot in left])
                    unseen.restore(holder, left[0]._replace(held=tuple(held)))
        except NoStandIn:
            if can_triton_tune(self._trace, self._tuner):
                raise self._refuse_change() from None
            self._leave_those_of(choice.choose())

    def _leave_those_of(self, position: int) -> None:
        for (holder, _), snapshot in zip(self._before, self._left[position], strict=True):
            _put_back(holder, snapshot)

    def _refuse_change(self, what: str = "an object of the wrapper's") -> Exception:
        what = f"{self._changes(what)}, so the config matters"
        return needs_config(self._trace, self._tuner, self._state.stage, what)

    def _changes(self, what: str) -> str:
        return f"the grid, heuristics or a hook of {self._tuner.base_fn.__name__} change {what}"


def _put_back(holder: object, snapshot: unseen.Snapshot) -> None:
    if snapshot.state != unseen.snapshot_of(holder).state:
        unseen.restore(holder, snapshot)
