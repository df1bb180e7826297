"""What the user's code leaves behind when it is run for each config of an autotuned launch.

Eager runs a grid function, heuristics and a pre_hook for the chosen config alone. A trace runs them
for every candidate, before one is chosen, so the wrapper must not go on with the last one's values.
"""

import contextlib
import functools
import types
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from ...compat import triton_api
from ...compat.triton_api import Autotuner, JITFunction
from ...outside import ending, kinds, stores, unseen
from ...outside.kinds import are_same, container_base, is_a, is_plain, items_of, type_of
from ...symbolic.numbers import Symbolic, expr_of
from ...symbolic.scope import refuse
from ...user_code import refusal, user_depth
from ..stages import NeedsConfig
from ..trace import Trace, current_trace

_NUMBERS = (int, float, Symbolic)
_REMEDY = "compute that from the arguments alone, or launch with one config"


def needs_config(trace: Trace, tuner: Autotuner, what: str) -> Exception:
    """Returns the error to raise. After it, Triton itself tunes, if real calls are allowed."""
    if not (trace.real and isinstance(triton_api.innermost(tuner), JITFunction)):
        return refuse(what, _REMEDY)
    error = NeedsConfig(*refusal(what, "").args)
    error.tuner, error.stage = tuner, trace.tuned_in[tuner]
    trace.scope.refusal = trace.scope.refusal or error
    return trace.scope.refusal


class _Undecided(stores.Placeholder):
    """Stands for a number on which the configs differ, such as a descriptor's block size. Mostly
    nothing uses it, or the next launch's pre_hook replaces it."""

    what = "a number that depends on an autotuner's config"

    def __init__(self, tuner: Autotuner) -> None:
        object.__setattr__(self, "tuner", tuner)

    def refuse(self, *_: object) -> NoReturn:
        tuner = object.__getattribute__(self, "tuner")
        what = f"a number that differs between the configs of {tuner.base_fn.__name__} is needed"
        raise needs_config(current_trace(), tuner, what)


for _name in {*vars(int), "__getattribute__"} - {"__doc__", "__new__"}:
    if _name.startswith("__"):
        setattr(_Undecided, _name, _Undecided.refuse)


class ConfigEffects:
    """`given` is all by which that code can reach the objects that the call has made."""

    def __init__(self, trace: Trace, tuner: Autotuner, given: object) -> None:
        self._trace, self._state, self._tuner = trace, trace.outside, tuner
        stored = [store.args for store in self._state.late_stores]
        holders = self._holders_in((given, stored), set())
        self._before = [(holder, unseen.snapshot_of(holder)) for holder in holders]
        self._left: list[list[unseen.Snapshot]] = []  # By each candidate, in each holder.
        self._stored: dict[str, None] = {}  # The labels of their stores outside the call.

    def _holders_in(self, value: Any, seen: set[int]) -> Iterator[Any]:
        if id(value) in seen or is_a(value, (Symbolic, stores.Placeholder)):
            return
        seen.add(id(value))
        if is_a(value, (types.MethodType, functools.partial)) and not self._state.find(value):
            is_method = is_a(value, types.MethodType)
            value = value.__self__ if is_method else (value.func, value.args, value.keywords)
        if unseen.can_change(value) and not self._state.find(value):
            yield value
        for part in ending.parts_of(self._state, value):
            yield from self._holders_in(part, seen)

    @contextlib.contextmanager
    def of_candidate(self) -> Iterator[None]:
        """Each candidate starts from the same objects."""
        state = self._state
        for holder, before in self._before if self._left else ():
            if before.state != unseen.snapshot_of(holder).state:
                unseen.restore(holder, before)
        accesses, late_stores = len(state.accesses), len(state.late_stores)
        yield
        self._left.append([unseen.snapshot_of(holder) for holder, _ in self._before])
        self._stored |= {each.label: None for each in state.accesses[accesses:] if each.is_store}
        self._stored |= {each.label: None for each in state.late_stores[late_stores:]}
        if self._stored and self._trace.real:
            raise needs_config(self._trace, self._tuner, self._changes(next(iter(self._stored))))

    def settle(self) -> None:
        """Leaves what all candidates agree on, and a placeholder for each other number."""
        for label in self._stored:
            warnings.warn(
                f"{self._changes(label)}, and this route does that for each config in turn, not "
                "for the chosen one alone; use cl.jit without strict=True, or change nothing there",
                stacklevel=user_depth(),
            )
        for (holder, _), *left in zip(self._before, *self._left, strict=True):
            if any(snapshot.state != left[0].state for snapshot in left):
                if left[0].held is None:  # An array has no room for a placeholder.
                    raise self._refuse_change()
                held = self._agreed([snapshot.held for snapshot in left])
                unseen.restore(holder, left[-1]._replace(held=held))

    def _agreed(self, values: Sequence[Any]) -> Any:
        """Takes what each candidate has left in one place."""
        first, kinds_left = values[0], {type_of(value) for value in values}
        if are_same(values, [first] * len(values)):
            return first
        if all(is_a(value, _NUMBERS) for value in values):
            if len({expr_of(value) for value in values}) == 1:
                return first
            self._trace.undecided.append(weakref.ref(number := _Undecided(self._tuner)))
            return number
        if len(kinds_left) == 1 and is_plain(first) and all(value == first for value in values):
            return first
        if len(kinds_left) == 1 and container_base(first) in (list, tuple, dict):
            rows = [items_of(value) for value in values]
            if len({*map(len, rows)}) == 1:
                return kinds.like(first, [self._agreed(each) for each in zip(*rows, strict=True)])
        raise self._refuse_change()

    def _refuse_change(self) -> Exception:
        what = self._changes("an object of the wrapper's, each config in its own way")
        return needs_config(self._trace, self._tuner, what)

    def _changes(self, what: str) -> str:
        return f"the grid, heuristics or a hook of {self._tuner.base_fn.__name__} change {what}"
