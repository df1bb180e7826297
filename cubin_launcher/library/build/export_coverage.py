"""The plans of a library's overload, which are traced in terms of its Dims."""

import functools
from collections.abc import Iterable, Sequence

from ...shim.request import Request
from ...symbolic.scope import Guard, all_hold
from ...symbolic.search import Point
from ...tracing.hooks.device_hooks import StandIn
from ...tracing.tracer import ZEROED_FACTS, record, scope_without
from ...tuning.variants import Recording
from ..declare.calls import DeclaredCalls
from ..format.tuning_record import Tuned
from . import aliasing
from .coverage import Coverage, Found


class ExportCoverage(Coverage):
    def __init__(self, calls: DeclaredCalls, stand_in: StandIn, max_cubins: int) -> None:
        super().__init__(calls, max_cubins)
        self._stand_in = stand_in
        self.distinct: set[tuple[int, int]] = set()  # Parameters that must not be one tensor.

    def trace(self) -> None:
        space = self.calls.space.fixing({})
        for is_dense in (False, True):
            space.cover((), space.typical, functools.partial(self._serve_plan, is_dense))
            self.check_sizes_are_served()
        self.refusals.note_undecided(space)

    def complete(self, tuned: Sequence[Tuned]) -> None:
        """Gives every step its variants."""
        for found in self.plans:
            for site, step in zip(found.recording.sites, found.recording.plan.steps, strict=True):
                step[:] = [each.variant for each in self.variants(found, site, tuned)]
        self.plans = [found for found in self.plans if all(found.recording.plan.steps)]
        self.check_sizes_are_served()

    def _serve_plan(self, is_dense: bool, point: Point) -> Iterable[Guard]:
        request = self.calls.request(point)
        scope = scope_without(request, *ZEROED_FACTS)
        for found in self.plans:
            guards = found.recording.plan.guards
            if found.is_dense == is_dense and all_hold(guards, scope.values):
                return guards

        try:
            recording = record(self.calls.overload, request, scope, self._stand_in, dense=is_dense)
        except Exception as error:
            if isinstance(error, LookupError):  # The key may be a number that the search made up.
                self._check_pins(scope, point)
            return self.refusals.judge(error, scope, point, is_promised=False)
        self._check_pins(scope, point)
        if not is_dense:
            self.distinct |= aliasing.sensitive_pairs(self.calls, point, recording, self._record)
        self.plans.append(Found(self.calls, recording, point, is_dense=is_dense))
        self._budget.spend(scope, point, sum(found.is_dense == is_dense for found in self.plans))
        return scope.guards

    def _record(self, request: Request) -> Recording:
        scope = scope_without(request, *ZEROED_FACTS)
        return record(self.calls.overload, request, scope, self._stand_in)
