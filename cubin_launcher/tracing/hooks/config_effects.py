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
from ...symbolic.numbers import Symbolic, expr_of
from ...symbolic.scope import refuse
from ...user_code import refusal, user_depth
from ..stages import NeedsConfig
from ..trace import Trace, current_trace
from .launch_results import config_that_ran, tie_to_launch

_REMEDY = "compute that from the arguments alone, or launch with one config"


def needs_config(trace: Trace, tuner: Autotuner, stage: int, what: str) -> Exception:
    """Returns the error to raise. After it, Triton itself tunes, if real calls are allowed."""
    if not (trace.real and isinstance(triton_api.innermost(tuner), JITFunction)):
        return refuse(what, _REMEDY)
    error = NeedsConfig(*refusal(what, "").args)
    error.tuner, error.stage = tuner, stage
    trace.scope.refusal = trace.scope.refusal or error
    return trace.scope.refusal


class _Undecided(stores.Placeholder):
    """Stands for a value on which the configs differ, such as a descriptor's block size. Mostly
    nothing uses it, or the next launch's pre_hook replaces it."""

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
        holders = _holders_in(self._state, (given, *triton_api.callbacks(tuner), *stored), {})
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
        """Leaves what all candidates agree on, and a placeholder for each other value."""
        for label in self._stored:
            warnings.warn(
                f"{self._changes(label)}. A trace with no real calls does that for each config "
                "in turn, not for the chosen one alone; make the change outside the launch",
                stacklevel=user_depth(),
            )
        configs = [str(candidate.config) for candidate in site.candidates]
        ran = config_that_ran(self._trace, _Undecided)
        for (holder, _), *left in zip(self._before, *self._left, strict=True):
            if ran is not None:
                _put_back(holder, left[configs.index(ran)])
            elif any(snapshot.state != left[0].state for snapshot in left):
                rows: list[Any] = [snapshot.held for snapshot in left]
                if rows[0] is None or len({*map(len, rows)}) > 1:  # No placeholder fits in.
                    raise self._refuse_change()
                held = tuple(self._agreed(each, site) for each in zip(*rows, strict=True))
                unseen.restore(holder, left[0]._replace(held=held))

    def _agreed(self, values: Sequence[Any], site: Site) -> Any:
        """Takes what each candidate has left in one place."""
        first = values[0]
        if are_same(values, [first] * len(values)) or _are_equal(values):
            return first
        if len({*map(type_of, values)}) == 1 and container_base(first) in (list, tuple):
            rows = [items_of(value) for value in values]
            if len({*map(len, rows)}) == 1:
                return kinds.like(first, [self._agreed(v, site) for v in zip(*rows, strict=True)])
        # Python does not ask a placeholder whether it is None, there at all, or callable.
        if any(value is None or value is ABSENT or callable(value) for value in values):
            raise self._refuse_change()
        if self._trace.real and not all(is_plain(v) or is_a(v, Symbolic) for v in values):
            raise self._refuse_change()  # A later stage could not get back the tensors in it.
        tie_to_launch(self._trace, value := _Undecided(self._tuner, self._state.stage), site)
        return value

    def _refuse_change(self, what: str = "an object of the wrapper's") -> Exception:
        what = f"{self._changes(what)}, so the config matters"
        return needs_config(self._trace, self._tuner, self._state.stage, what)

    def _changes(self, what: str) -> str:
        return f"the grid, heuristics or a hook of {self._tuner.base_fn.__name__} change {what}"


def _are_equal(values: Sequence[Any]) -> bool:
    if all(is_a(value, (int, float, Symbolic)) for value in values):
        return len({(value.__class__, expr_of(value)) for value in values}) == 1
    return all(map(is_plain, values)) and len({*map(repr, values)}) == 1


def _put_back(holder: object, snapshot: unseen.Snapshot) -> None:
    if snapshot.state != unseen.snapshot_of(holder).state:
        unseen.restore(holder, snapshot)
