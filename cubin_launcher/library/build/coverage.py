"""Finding the plans and variants that serve every call which an overload declares.

A plan's guards say which calls it serves. For each guard, symbolic/search.py looks for a declared
call that breaks it, which is traced in turn. The variants of each step are found the same way.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...errors import CompileError
from ...kernels.cubin import Cubin
from ...lowering.checks import check_grids, check_shared_memory
from ...lowering.sites import Candidate, Loose, Site
from ...lowering.triton_containers import kernel_arguments
from ...plan.plan import Launch, Variant
from ...shim.devices import Device
from ...shim.request import Request
from ...symbolic.expr import Values, leaves_of
from ...symbolic.numbers import Int, expr_of, peek
from ...symbolic.scope import Guard, Scope, all_hold
from ...symbolic.search import Point
from ...tracing.hooks.device_hooks import StandIn
from ...tracing.tracer import ZEROED_FACTS, record, scope_without
from ...tuning import policy
from ...tuning.variants import Recording
from ..declare.calls import MULTIPROCESSORS, DeclaredCalls
from ..format.manifest import AutotunedFields
from ..format.tuning_record import Tuned
from . import aliasing, recorded_configs
from .budget import Budget
from .refusals import Refusals

_T = TypeVar("_T")

# If the number of multiprocessors leads to more versions of the code, only one number is served.
_MAX_CODES_BY_MULTIPROCESSORS = 8

# Generic code serves what the search for specialised code misses, so that one may give up early.
_MAX_BOXES_FOR_SPECIALIZED = 2000


class MultiprocessorsFixed(Exception):
    """The wrapper builds the number of multiprocessors into its code. The message says where."""


@dataclass
class Found:
    recording: Recording
    point: Point  # The call at which the plan was traced.
    is_dense: bool


class Coverage:
    def __init__(self, calls: DeclaredCalls, stand_in: StandIn, max_cubins: int) -> None:
        self.calls, self._stand_in = calls, stand_in
        self.plans: list[Found] = []
        self.refusals = Refusals(calls)
        self.distinct: set[tuple[int, int]] = set()  # Parameters that must not be one tensor.
        self.autotuned: dict[str, AutotunedFields] = {}  # By kernel, for the manifest.
        self._budget = Budget(calls, max_cubins)

    def trace(self) -> None:
        space = self.calls.space.fixing({})
        for is_dense in (False, True):
            space.cover((), space.typical, functools.partial(self._serve_plan, is_dense))
            self.refusals.check_sizes_are_served([[*f.recording.plan.guards] for f in self.plans])
        self.refusals.note_undecided(space)

    def survey(self, tuned: Sequence[Tuned]) -> dict[Hashable, Callable[[], Cubin]]:
        """Returns a function to compile each CUBIN that `complete` will need. Compiles nothing."""
        wanted: dict[Hashable, Callable[[], Cubin]] = {}

        def visit(site: Site, device: Device, loose: Loose, is_generic: bool) -> None:
            for call in self._ranked(site, tuned, is_generic)[0][0].calls:
                self._budget.name_constexprs(call.constexprs())
                key, build = call.survey(device, loose)
                wanted[key] = build

        for found in self.plans:
            for site in found.recording.sites:
                self._cover_step(found, site, visit, lambda: len(wanted))
        return wanted

    def complete(self, tuned: Sequence[Tuned]) -> None:
        """Gives every step its variants."""
        lower = functools.partial(self._lower, tuned)
        for found in self.plans:
            for site, step in zip(found.recording.sites, found.recording.plan.steps, strict=True):
                made = self._cover_step(found, site, lower, lambda: 0)
                step[:] = [Variant(guards, *variant) for guards, variant in made.items()]
        self.plans = [found for found in self.plans if all(found.recording.plan.steps)]
        self.refusals.check_sizes_are_served([[*f.recording.plan.guards] for f in self.plans])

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
        self.plans.append(Found(recording, point, is_dense))
        self._budget.spend(scope, point, sum(found.is_dense == is_dense for found in self.plans))
        return scope.guards

    def _record(self, request: Request) -> Recording:
        scope = scope_without(request, *ZEROED_FACTS)
        return record(self.calls.overload, request, scope, self._stand_in)

    def _cover_step(
        self,
        found: Found,
        site: Site,
        make: Callable[[Site, Device, Loose, bool], _T],
        count_cubins: Callable[[], int],
    ) -> dict[tuple[Guard, ...], _T]:
        """Calls `make` for each variant of a step, and returns its results by their conditions.
        The code that Triton's JIT would run on aligned pointers comes first, then generic code."""
        made: dict[tuple[Guard, ...], _T] = {}

        def serve(is_generic: bool, own: list[tuple[Guard, ...]], point: Point) -> Iterable[Guard]:
            request = self.calls.request(point)
            scope = Scope(Values(request.read), found.recording.scope)
            for guards in own:
                if all_hold(guards, scope.values):
                    return guards
            try:
                with scope.entered():
                    loose = functools.partial(self._is_loose, is_generic)
                    product = make(site, request.device, loose, is_generic)
            except (ValueError, CompileError) as error:
                is_unusual = self.calls.differ_outside_ranges(point, found.point)
                last = [guard for guard in scope.guards if guard not in scope.pins][-1:]
                by_number = isinstance(error, ValueError) and any(map(self.calls.numbers_in, last))
                is_promised = not (is_generic or is_unusual or by_number)
                own.append(self.refusals.judge(error, scope, point, is_promised=is_promised))
                return own[-1]
            self._check_pins(scope, point)
            own.append(tuple(scope.guards))
            made.setdefault(own[-1], product)
            self._budget.spend(scope, point, count_cubins())
            return own[-1]

        aligned = self.calls.space.fixing({a: found.point[a] for a in self.calls.addresses})
        aligned.max_boxes = _MAX_BOXES_FOR_SPECIALIZED
        if all(call.is_built_in for call in site.candidates[0].calls):
            # A built-in step need not match Triton's JIT, and has too many variants if it tries.
            aligned = self.calls.round_sizes(aligned)
        guards, everywhere = found.recording.plan.guards, self.calls.space.fixing({})
        aligned.cover(guards, found.point, functools.partial(serve, False, []))
        everywhere.cover(guards, found.point, functools.partial(serve, True, []))
        self.refusals.note_undecided(everywhere)
        return made

    def _is_loose(self, is_generic: bool, value: Int) -> bool:
        leaves = leaves_of(expr_of(value))
        return any(is_generic or leaf in self.calls.numbers for leaf in leaves)

    def _ranked(
        self, site: Site, tuned: Sequence[Tuned], is_generic: bool
    ) -> list[tuple[Candidate, bool]]:
        """Returns the candidates in the order to try them, each with whether it was tuned."""
        untuned = [(candidate, False) for candidate in site.candidates]
        if len(untuned) == 1:
            return untuned
        key = kernel_arguments.map(peek, site.key) if is_generic else site.key
        winner = recorded_configs.nearest(site, key, tuned)
        return [(winner, True), *untuned] if winner else untuned

    def _lower(
        self, tuned: Sequence[Tuned], site: Site, device: Device, loose: Loose, is_generic: bool
    ) -> tuple[tuple[Launch, ...], str]:
        def lower(ranked: tuple[Candidate, bool]) -> tuple[Launch, ...]:
            launches = ranked[0].lower(device, loose)
            check_shared_memory(launches, device)
            return launches

        ranking = self._ranked(site, tuned, is_generic)
        (candidate, is_tuned), launches = policy.first_that_fits(ranking, lower)
        check_grids(launches)
        if len(site.candidates) > 1:
            self._note_choice(site, candidate, is_tuned or is_generic)
        return launches, str(candidate.config or "")

    def _note_choice(self, site: Site, chosen: Candidate, is_tuned: bool) -> None:
        empty: AutotunedFields = {"tuned": True, "chosen": [], "configs": []}
        noted = self.autotuned.setdefault(recorded_configs.kernel_name(site), empty)
        noted["tuned"] &= is_tuned
        for own, candidates in ((noted["chosen"], [chosen]), (noted["configs"], site.candidates)):
            fields = [recorded_configs.config_fields(candidate.config) for candidate in candidates]
            own += [config for config in fields if config not in own]

    def _check_pins(self, scope: Scope, point: Point) -> None:
        pins = {guard: line for guard, line in scope.guards.items() if guard in scope.pins}
        for guard, line in pins.items():
            if leaves_of(guard.left) == [MULTIPROCESSORS]:
                values = self.calls.space.values_along(MULTIPROCESSORS, guard.left, (), point, 256)
                if len(values) > _MAX_CODES_BY_MULTIPROCESSORS:
                    raise MultiprocessorsFixed(self._budget.reason_for(guard, line))
            elif numbers := self.calls.numbers_in(guard):
                remedy = "add an export for each value" if numbers[0].is_float else "give a cl.Dim"
                raise TypeError(
                    f"{self.calls.overload.name}: '{self.calls.printer().expr(numbers[0])}' must "
                    f"have a range, because {self._budget.reason_for(guard, line)} needs its "
                    f"value, got the type {'float' if numbers[0].is_float else 'int'}; build a "
                    f"value in, or {remedy}"
                )
