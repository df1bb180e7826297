"""Guards, and the scopes that collect them while one call is run symbolically."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from .. import limits
from ..errors import TraceError
from ..user_code import refusal, user_line
from .expr import BUFFER_ALIGNMENT, COMPARISONS, Expr, Fault, Values, const

_S = TypeVar("_S", bound="Scope | None")


class Guard(NamedTuple):
    """A comparison and its outcome. With the op "defined", it says that `left` does not fault."""

    op: str
    left: Expr
    right: Expr
    outcome: bool

    def holds(self, values: Values) -> bool:
        try:
            left, right = values[self.left], values[self.right]
        except Fault:
            return False
        return self.op == "defined" or COMPARISONS[self.op](left, right) == self.outcome

    def negated(self) -> Guard:
        return self._replace(outcome=not self.outcome)


# This guard always holds. It marks a plan that counts on more than MIN_BUFFER_ALIGNMENT, so that
# the runtime demands BUFFER_ALIGNMENT of each buffer.
ALIGNED_BUFFERS = Guard("defined", const(BUFFER_ALIGNMENT), const(BUFFER_ALIGNMENT), True)


def all_hold(guards: Iterable[Guard], values: Values) -> bool:
    return all(guard.holds(values) for guard in guards)


class Stages:
    """What the scopes of one trace share, if it has a scope for each of its stages."""

    def __init__(self, first: Scope, lift: Callable[[Scope, Expr], Any]) -> None:
        """`lift` makes an earlier stage's leaf an input of the latest, and returns that number."""
        self.latest = first
        self.lift: Callable[[Scope, Expr], Any] | None = lift


class Scope:
    """Collects the guards of a plan or, below a plan's scope, the conditions of one variant."""

    def __init__(self, values: Values, parent: Scope | None = None) -> None:
        self.values = values
        self.parent = parent
        self.guards: dict[Guard, str] = {}  # In order, each with the line that caused it.
        self.pinned: dict[Expr, Any] = dict(parent.pinned) if parent else {}
        self.pins: set[Guard] = set()  # The guards that come from `pin`, not from a comparison.
        self.refusal: Exception | None = None
        self.refusal_if_returning: TraceError | None = None
        self.is_tracing = False  # Whether the wrapper is running, perhaps suspended.
        self.serves_one_call = False  # Whether its plan may keep what holds for this call alone.
        self.stages: Stages | None = parent.stages if parent else None
        self.stage: int = parent.stage if parent else 0
        # What each expression of an earlier stage is in this one, by that stage's number.
        self.carried: dict[tuple[int, Expr], Any] = parent.carried if parent else {}

    def followed_by(self, scope: Scope) -> Scope:
        """Makes `scope` that of the next stage, and the active one in this one's place."""
        assert self.stages is not None
        scope.stages, scope.stage, scope.is_tracing = self.stages, self.stage + 1, True
        self.stages.latest = _thread.scope = scope
        return scope

    @property
    def latest(self) -> Scope:
        return self.stages.latest if self.stages else self

    def assume(self, guard: Guard) -> None:
        if guard in self.guards or (self.parent and guard in self.parent.guards):
            return
        if "buffer_address" in guard.left.sources | guard.right.sources:
            raise refuse(
                "the address of a tensor that the wrapper allocates is not known in time",
                "only its alignment, up to `data_ptr() % 256`, can be tested",
            )
        if len(self.guards) == limits.MAX_GUARDS:
            raise refuse(
                f"a plan may have at most {limits.MAX_GUARDS:,} guards, and each comparison of a "
                "size adds one",
                "compute the answer without a loop",
            )
        self.guards[guard] = user_line()

    def entered(self) -> contextlib.AbstractContextManager[Scope]:
        return _activated(self)


_thread = threading.local()


def active_scope() -> Scope | None:
    return getattr(_thread, "scope", None)


@contextlib.contextmanager
def _activated(scope: _S) -> Iterator[_S]:
    outer, _thread.scope = active_scope(), scope
    try:
        yield scope
    finally:
        _thread.scope = outer


def outside_any_scope() -> contextlib.AbstractContextManager[None]:
    return _activated(None)


def refuse_if_returning(what: str, way_out: str) -> None:
    """Refuses the trace unless the wrapper raises, since it may only be wording its own error."""
    if (scope := active_scope()) and not (scope.refusal_if_returning or scope.serves_one_call):
        scope.refusal_if_returning = refusal(what, way_out)


def refuse(what: str, way_out: str) -> TraceError:
    """Returns the error to raise. The scope keeps it, so a wrapper's `except` cannot hide it."""
    error = refusal(what, way_out)
    if (scope := active_scope()) and scope.refusal is None:
        scope.refusal = error
    return error
