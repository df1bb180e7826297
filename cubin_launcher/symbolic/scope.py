"""The assumptions made while one call is run symbolically."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .. import limits
from ..errors import TraceError
from ..user_code import refusal, user_line
from .expr import BUFFER_ALIGNMENT, COMPARISONS, Expr, Fault, Number, Values, const


class Guard(NamedTuple):
    """A comparison and its outcome; or, with op "defined", that `left` evaluates at all."""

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


# Always holds. It marks a plan that counts on more than MIN_BUFFER_ALIGNMENT, which the runtime
# then demands of each buffer.
ALIGNED_BUFFERS = Guard("defined", const(BUFFER_ALIGNMENT), const(BUFFER_ALIGNMENT), True)


def all_hold(guards: Iterable[Guard], values: Values) -> bool:
    return all(guard.holds(values) for guard in guards)


class Scope:
    """Collects the guards of a plan or, below a plan's scope, the conditions of one variant."""

    def __init__(self, values: Values, parent: Scope | None = None) -> None:
        self.values = values
        self.parent = parent
        self.guards: dict[Guard, str] = {}  # In order, each with the line that caused it.
        self.pinned: dict[Expr, Number] = dict(parent.pinned) if parent else {}
        self.pins: set[Guard] = set()  # The guards that fix a value which nothing compared.
        self.refusal: TraceError | None = None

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

    @contextlib.contextmanager
    def entered(self) -> Iterator[Scope]:
        with _activated(self):
            yield self


_thread = threading.local()


def active_scope() -> Scope | None:
    return getattr(_thread, "scope", None)


@contextlib.contextmanager
def _activated(scope: Scope | None) -> Iterator[None]:
    outer, _thread.scope = active_scope(), scope
    try:
        yield
    finally:
        _thread.scope = outer


def outside_any_scope() -> contextlib.AbstractContextManager[None]:
    return _activated(None)


def refuse(what: str, way_out: str) -> TraceError:
    """The error to raise. It is remembered, so that a wrapper's `except` cannot hide it."""
    error = refusal(what, way_out)
    if (scope := active_scope()) and scope.refusal is None:
        scope.refusal = error
    return error
