"""What the user's code leaves behind when it is run for each config of an autotuned launch.

Eager runs a grid function, heuristics and a pre_hook for the chosen config alone. A trace runs them
for every candidate, before one is chosen, so the wrapper must not go on with the last one's values.
"""

import contextlib
import functools
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from ...compat import triton_api
from ...compat.triton_api import Autotuner, JITFunction
from ...lowering.sites import Site
from ...outside import ending, kinds, stores, unseen
from ...outside.kinds import are_same, container_base, is_a, is_plain, items_of, type_of
from ...outside.state import State
from ...shim.objects import ABSENT
from ...symbolic.numbers import Symbolic, SymInt, expr_of
from ...symbolic.scope import refuse
from ...user_code import refusal, user_depth
from ..stages import NeedsConfig
from ..trace import Trace, current_trace
from .launch_results import config_that_ran, tie_to_launch
from .one_config import IntOfConfig, OneConfig

_REMEDY = "compute that from the arguments alone, or launch with one config"


def _can_triton_tune(trace: Trace, tuner: Autotuner) -> bool:
    return bool(trace.real) and isinstance(triton_api.innermost(tuner), JITFunction)


def needs_config(trace: Trace, tuner: Autotuner, stage: int, what: str) -> Exception:
    """Returns the error to raise. After it, Triton itself tunes, if real calls are allowed."""
    if not _can_triton_tune(trace, tuner):
        return refuse(what, _REMEDY)
    error = NeedsConfig(*refusal(what, "").args)
    error.tuner, error.stage = tuner, stage
    trace.scope.refusal = trace.scope.refusal or error
    return trace.scope.refusal


class _NoStandIn(Exception):
    """The configs have left different values in a place, and nothing can stand for those."""


class _Undecided(stores.Placeholder):
    """Stands for a value on which the configs differ, such as a descriptor's block size. Mostly
    nothing uses it, or the next launch's pre_hook replaces it. After a use, Triton itself tunes."""

    what = "a value that depends on an autotuner's config"

    def __init__(self, tuner: Autotuner, stage: int) -> None:
        object.__setattr__(self, "launch", (tuner, stage))

    def refuse(self, *_: object) -> NoReturn:
        tuner, stage = object.__getattribute__(self, "launch")
        what = f"a value is used that differs between the configs of {tuner.base_fn.__name__}"
        raise needs_config(current_trace(), tuner, stage, what)


# Whatever Python may ask of a number or a container is a use. So is any attribute, and with
# `__class__` that covers isinstance(), by which the tracer itself looks at each argument.
for _name in {*vars(int), *vars(list), "__getattribute__", "__setattr__", "__matmul__"}:
    if _name.startswith("__") and _name not in ("__doc__", "__new__", "__init__"):
        setattr(_Undecided, _name, _Undecided.refuse)


def _holders_in(state: State, value: Any, seen: dict[int, object]) -> Iterator[Any]:
    """Yields each object that the call has made, that can change, and that `value` leads to."""
    if id(value) in seen or is_a(value, (Symbolic, stores.Placeholder)) or state.find(value):
        return
    seen[id(value)] = value
    if unseen.can_change(value):
        yield value
    if is_a(value, types.MethodType):
        parts = [value.__self__]
    elif is_a(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif is_a(value, type):
        parts = [*vars(value).values()] if unseen.can_change(value) else []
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
        if (ran := config_that_ran(self._trace, _Undecided)) is not None:
            self._leave_those_of(configs.index(ran))
            return
        choice = OneConfig(self._trace, site)
        try:
            for (holder, _), *left in zip(self._before, *self._left, strict=True):
                if any(snapshot.state != left[0].state for snapshot in left):
                    held = self._agreed_items([snapshot.held for snapshot in left], site, choice)
                    unseen.restore(holder, left[0]._replace(held=tuple(held)))
        except _NoStandIn:
            if _can_triton_tune(self._trace, self._tuner):
                raise self._refuse_change() from None
            self._leave_those_of(choice.choose())

    def _leave_those_of(self, position: int) -> None:
        for (holder, _), snapshot in zip(self._before, self._left[position], strict=True):
            _put_back(holder, snapshot)

    def _agreed_items(self, rows: Sequence[Any], site: Site, choice: OneConfig) -> list[Any]:
        if rows[0] is None or len({*map(len, rows)}) > 1:
            raise _NoStandIn
        return [self._agreed(values, site, choice) for values in zip(*rows, strict=True)]

    def _agreed(self, values: Sequence[Any], site: Site, choice: OneConfig) -> Any:
        """Takes what each candidate has left in one place."""
        trace, first = self._trace, values[0]
        if are_same(values, [first] * len(values)) or _are_equal(values):
            return first
        if any(self._is_older(v) and not is_a(v, (tuple, int, float, str)) for v in values):
            raise _NoStandIn  # The wrapper could tell a copy from that object.
        if len({*map(type_of, values)}) == 1 and container_base(first) in (list, tuple):
            return kinds.like(first, self._agreed_items([*map(items_of, values)], site, choice))
        if not trace.real and all(type_of(v) is int or is_a(v, SymInt) for v in values):
            return IntOfConfig(choice, values)
        if not trace.real and _are_frozen_alike(values):  # Such as a Gluon descriptor's layout.
            fields = self._agreed_items([[*vars(v).values()] for v in values], site, choice)
            merged = object.__new__(type_of(first))
            vars(merged).update(zip(vars(first), fields, strict=True))
            return merged
        # Python does not ask a placeholder whether it is None, there at all, or callable. And a
        # later stage could not get back the tensors in an object that is not plain.
        is_simple = all(
            is_a(v, Symbolic) or (is_plain(v) and not (v is None or v is ABSENT or callable(v)))
            for v in values
        )
        if not (is_simple and _can_triton_tune(trace, self._tuner)):
            raise _NoStandIn
        tie_to_launch(trace, value := _Undecided(self._tuner, self._state.stage), site)
        return value

    def _is_older(self, value: object) -> bool:
        return id(value) in self._reached or self._state.find(value) is not None

    def _refuse_change(self, what: str = "an object of the wrapper's") -> Exception:
        what = f"{self._changes(what)}, so the config matters"
        return needs_config(self._trace, self._tuner, self._state.stage, what)

    def _changes(self, what: str) -> str:
        return f"the grid, heuristics or a hook of {self._tuner.base_fn.__name__} change {what}"


def _are_equal(values: Sequence[Any]) -> bool:
    if all(is_a(value, (int, float, Symbolic)) for value in values):
        return len({(value.__class__, expr_of(value)) for value in values}) == 1
    return all(map(is_plain, values)) and len({*map(repr, values)}) == 1


def _are_frozen_alike(values: Sequence[Any]) -> bool:
    """Whether all are instances of one frozen dataclass, with the same fields in a __dict__."""
    kind = type_of(values[0])
    options = vars(kind).get("__dataclass_params__")
    if not (options and options.frozen) or any(kinds.slots_of(kind)):
        return False
    return all(type_of(value) is kind and [*vars(value)] == [*vars(values[0])] for value in values)


def _put_back(holder: object, snapshot: unseen.Snapshot) -> None:
    if snapshot.state != unseen.snapshot_of(holder).state:
        unseen.restore(holder, snapshot)
