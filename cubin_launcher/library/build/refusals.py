"""Judging a call that fails in a build: is it one that the declared ranges promised?"""

from collections.abc import Sequence

from ...errors import CompileError, Error
from ...symbolic.expr import leaves_of
from ...symbolic.scope import Guard, Scope
from ...symbolic.search import Point, Space
from ..declare.calls import DeclaredCalls

# What a wrapper raises for arguments that it does not take.
_REFUSALS = (AssertionError, ArithmeticError, RuntimeError, ValueError)


class Refusals:
    def __init__(self, calls: DeclaredCalls) -> None:
        self._calls, self._show = calls, calls.printer()
        self.texts: dict[str, None] = {}  # The manifest keeps these for a refused call's error.
        self.warnings: dict[str, None] = {}
        self.failures: list[tuple[Point, Exception]] = []

    def judge(
        self, error: Exception, scope: Scope, point: Point, *, is_promised: bool
    ) -> tuple[Guard, ...]:
        """Returns the guards of the calls that are refused alike. Raises if it is no refusal."""
        is_compilers = isinstance(error, CompileError)
        is_refusal = isinstance(error, _REFUSALS) and (is_compilers or not isinstance(error, Error))
        if is_promised or not is_refusal:
            raise self.with_context(error, point)
        self.failures.append((point, error))

        guards = list(scope.guards)
        while guards and (guards[-1] in scope.pins or guards[-1].op == "defined"):
            guards.pop()  # Writing the message pins the values in it.
        unranged = {*self._calls.numbers, *self._calls.addresses}
        compared = [guard for guard in guards if guard.op != "defined"]
        causes = [guard for guard in compared if unranged & {*leaves_of(guard.left, guard.right)}]
        where = " and ".join(map(self._show.guard, causes[-4:]))
        where = where or f"{self._calls.describe(point) or 'an unaligned pointer'} and the like"
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        self.texts[f"{where}: {reason}"] = None
        if is_compilers:
            self.warnings[f"calls are refused where {where}, because {error}"] = None
        return tuple(guards)

    def check_sizes_are_served(self, plans: Sequence[Sequence[Guard]]) -> None:
        """Raises a failure's error if, at its sizes, no value of the other parameters works."""
        for point, error in self.failures:
            space = self._calls.space.fixing({leaf: point[leaf] for leaf in self._calls.dims})
            if not any(map(space.may_meet, plans)):
                raise self.with_context(error, point)

    def note_undecided(self, space: Space) -> None:
        for where in map(self._show.guard, space.undecided):
            self.texts[f"{where}: the build found no such call"] = None
            self.warnings[
                f"the build could neither find nor rule out a call with {where}; if there is one, "
                "it is refused"
            ] = None

    def with_context(self, error: Exception, point: Point) -> Exception:
        """Returns the error, with a message that also says for which call it was raised."""
        calls = self._calls
        context = f"while {'warming' if calls.overload.is_warm_up else 'building'} {calls.subject}"
        context += f" with {values}" if (values := calls.describe(point)) else ""
        if any(point[leaf] != calls.space.typical[leaf] for leaf in calls.dims):
            context += "; every size in range must work, so narrow the Dim"
        elif calls.overload.case:
            context += "; every combination must work, so declare groups with narrower Literals"
        if str(error) != "".join(map(str, error.args[:1])):  # Its message is not its argument.
            error = ValueError(repr(error)).with_traceback(error.__traceback__)
        error.args = (f"{error}\n({context})".lstrip(),)
        return error
