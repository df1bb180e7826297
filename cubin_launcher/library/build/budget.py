"""Stopping a build that would need too much, before it compiles, and saying what makes it so."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from ...lowering.triton_containers import kernel_arguments
from ...symbolic.algebra import build
from ...symbolic.expr import Expr, leaves_of
from ...symbolic.numbers import Symbolic, expr_of
from ...symbolic.scope import Guard, Scope
from ...symbolic.search import Point
from ..declare.calls import MULTIPROCESSORS, DeclaredCalls


class Budget:
    def __init__(self, calls: DeclaredCalls, limit: int) -> None:
        self._calls, self._limit = calls, limit
        self._constexprs: dict[Expr, str] = {}
        self._pins: defaultdict[Expr, dict[Guard, str]] = defaultdict(dict)

    def name_constexprs(
        self, constexprs: Mapping[str, object], in_dims: Callable[[Expr], Expr]
    ) -> None:
        for name, value in constexprs.items():
            for item in map(in_dims, map(expr_of, kernel_arguments.leaves(value, Symbolic))):
                self._constexprs.setdefault(build("bits", item) if item.is_float else item, name)

    def reason_for(self, pin: Guard, line: str) -> str:
        return self._constexprs.get(pin.left, f"the code at {line}")

    def spend(self, scope: Scope, point: Point, total: int) -> None:
        """Notes the pins of a plan or a variant. `total` counts the plans or the CUBINs so far."""
        what = "CUBINs" if scope.parent else "plans"
        earlier = list(scope.parent.guards if scope.parent else ())
        for guard, line in scope.guards.items():
            if guard in scope.pins:
                # Sampling a new pin's values stops most hopeless builds long before the limit.
                is_new = guard.left not in self._pins
                if is_new and self._count(guard, earlier, point) > self._limit:
                    raise self._too_many(what, guard, line)
                self._pins[guard.left][guard] = line
            earlier += [] if scope.parent else [guard]
        if total > self._limit:
            most = max(self._pins.values(), key=len, default={})
            raise self._too_many(what, *next(iter(most.items()), (None, "")))

    def _count(self, pin: Guard, given: list[Guard], point: Point) -> int:
        space, samples = self._calls.space, 4 * self._limit
        dims = [leaf for leaf in leaves_of(pin.left) if leaf in self._calls.dims]
        counts = (len(space.values_along(dim, pin.left, given, point, samples)) for dim in dims)
        return max(counts, default=0)

    def _too_many(self, what: str, pin: Guard | None, line: str) -> ValueError:
        calls = self._calls
        cause = f"for the combinations of {' and '.join(map(str, calls.dims.values()))}"
        if pin is not None:
            leaves = leaves_of(pin.left)
            causes = [f"the Dim {dim}" for leaf, dim in calls.dims.items() if leaf in leaves]
            causes += ["the GPU's multiprocessors"] * (MULTIPROCESSORS in leaves)
            cause = (
                f"because {self.reason_for(pin, line)} needs each value of "
                f"{calls.printer().expr(pin.left)}, which varies with "
                f"{' and '.join(causes) or 'an address'}"
            )
        subject, last = "an overload", "or raise max_cubins"
        if calls.overload.is_warm_up:
            subject, last = "a warm-up", "or call .compile() for each part of the range"
        return ValueError(
            f"{calls.overload.name}: {subject} may need at most {self._limit} {what} for "
            f"sm_{calls.device.capability}, and this one needs more, {cause}; narrow the range, "
            f"round the value to a power of two, pass it as a plain argument, {last}"
        )
