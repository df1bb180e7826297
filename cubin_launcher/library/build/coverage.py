"""Finding the plans and variants that serve every call which an overload declares.

A plan's guards say which calls it serves. For each guard, symbolic/search.py looks for a declared
call that breaks it, which is traced in turn. The variants of each step are found the same way.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ...errors import CompileError, Error
from ...kernels.cubin import Cubin
from ...lowering.checks import check_grids, check_shared_memory
from ...lowering.sites import Candidate, Loose, Site
from ...lowering.triton_containers import kernel_arguments
from ...plan.plan import Launch, Variant
from ...shim.devices import Device
from ...shim.request import Request
from ...symbolic.expr import Expr, Values, leaves_of
from ...symbolic.numbers import Int, expr_of, peek
from ...symbolic.scope import Guard, Scope, all_hold
from ...symbolic.search import Point
from ...tuning import policy
from ...tuning.variants import Recording
from ..declare.calls import MULTIPROCESSORS, DeclaredCalls
from ..format.manifest import AutotunedFields
from ..format.tuning_record import Tuned
from . import recorded_configs
from .budget import Budget
from .refusals import Refusals

_T = TypeVar("_T")

# If the number of multiprocessors leads to more versions of the code, only one number is served.
_MAX_CODES_BY_MULTIPROCESSORS = 8

# Generic code serves what the search for specialised code misses, so that one may give up early.
_MAX_BOXES_FOR_SPECIALIZED = 2000


def compile_all(
    wanted: Iterable[Callable[[], Cubin]], threads: int, on_each: Callable[[], None] = lambda: None
) -> None:
    """Compiles into the build directory. An error recurs, and is judged, during lowering."""
    pool = ThreadPoolExecutor(threads)
    try:
        for done in as_completed(map(pool.submit, wanted)):
            with contextlib.suppress(Error, ValueError):
                done.result()
            on_each()
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C does not wait for the whole list.


class MultiprocessorsFixed(Exception):
    """The wrapper builds the number of multiprocessors into its code. The message says where."""


@dataclass
class Found:
    """A plan. A library's is traced in terms of the Dims, and a jit function's is not."""

    calls: DeclaredCalls
    recording: Recording
    point: Point  # The call at which the plan was traced.
    is_dense: bool = field(default=False, kw_only=True)

    def request_at(self, point: Point) -> Request:
        return self.calls.request(point)

    def in_dims(self, item: Expr) -> Expr:
        """Returns one of the plan's expressions in terms of the leaves that a point has."""
        return item

    def scope_in_dims(self, scope: Scope) -> Scope:
        return scope

    @functools.cached_property
    def guards(self) -> list[Guard]:
        return [*self.scope_in_dims(self.recording.scope).guards]


class Covering(NamedTuple):
    variant: Variant
    is_loose: bool  # Whether its code assumes less about some number than Triton's JIT would.


class Coverage:
    """Finds the variants of plans. A subclass finds the plans."""

    def __init__(self, calls: DeclaredCalls, max_cubins: int) -> None:
        self.calls = calls
        self.plans: list[Found] = []
        self.refusals = Refusals(calls)
        self.autotuned: dict[str, AutotunedFields] = {}  # By kernel, for the manifest.
        self._budget = Budget(calls, max_cubins)

    def survey(self, tuned: Sequence[Tuned]) -> dict[Hashable, Callable[[], Cubin]]:
        """Returns a function to compile each CUBIN that `variants` will need. Compiles nothing."""
        wanted: dict[Hashable, Callable[[], Cubin]] = {}

        def visit(found: Found, site: Site, device: Device, loose: Loose, is_generic: bool) -> None:
            for call in self._ranked(site, tuned, is_generic)[0][0].calls:
                self._budget.name_constexprs(call.constexprs(), found.in_dims)
                key, build = call.survey(device, loose)
                wanted[key] = build

        for found in self.plans:
            for site in found.recording.sites:
                self._cover_step(found, site, functools.partial(visit, found), lambda: len(wanted))
        return wanted

    def variants(self, found: Found, site: Site, tuned: Sequence[Tuned]) -> list[Covering]:
        made = self._cover_step(found, site, functools.partial(self._lower, tuned), lambda: 0)
        return [
            Covering(Variant(guards, *parts), is_loose)
            for guards, (parts, is_loose) in made.items()
        ]

    def check_sizes_are_served(self) -> None:
        self.refusals.check_sizes_are_served([found.guards for found in self.plans])

    def _cover_step(
        self,
        found: Found,
        site: Site,
        make: Callable[[Site, Device, Loose, bool], _T],
        count_cubins: Callable[[], int],
    ) -> dict[tuple[Guard, ...], tuple[_T, bool]]:
        """Calls `make` for each variant of a step. Returns by their conditions its results, and
        whether a number was loose. The code that Triton's JIT would run on aligned pointers comes
        first, then generic code."""
        made: dict[tuple[Guard, ...], tuple[_T, bool]] = {}

        def serve(is_generic: bool, own: list[tuple[Guard, ...]], point: Point) -> Iterable[Guard]:
            values = Values(point.__getitem__)
            for guards in own:
                if all_hold(guards, values):
                    return guards
            request, answers = found.request_at(point), list[bool]()
            recorded = Scope(Values(request.read), found.recording.scope)

            def loose(value: Int) -> bool:
                answers.append(self._is_loose(found, is_generic, expr_of(value)))
                return answers[-1]

            try:
                with recorded.entered():
                    product = make(site, request.device, loose, is_generic)
            except (ValueError, CompileError) as error:
                scope = found.scope_in_dims(recorded)
                is_unusual = self.calls.differ_outside_ranges(point, found.point)
                last = [guard for guard in scope.guards if guard not in scope.pins][-1:]
                by_number = isinstance(error, ValueError) and any(map(self.calls.numbers_in, last))
                is_promised = not (is_generic or is_unusual or by_number)
                own.append(self.refusals.judge(error, scope, point, is_promised=is_promised))
                return own[-1]
            self._check_pins(scope := found.scope_in_dims(recorded), point)
            own.append(tuple(scope.guards))
            made.setdefault(tuple(recorded.guards), (product, any(answers)))
            self._budget.spend(scope, point, count_cubins())
            return own[-1]

        aligned = self.calls.space.fixing({a: found.point[a] for a in self.calls.addresses})
        aligned.max_boxes = _MAX_BOXES_FOR_SPECIALIZED
        if all(call.is_built_in for call in site.candidates[0].calls):
            # A built-in step need not match Triton's JIT, and has too many variants if it tries.
            aligned = self.calls.round_sizes(aligned)
        guards, everywhere = found.guards, self.calls.space.fixing({})
        aligned.cover(guards, found.point, functools.partial(serve, False, []))
        everywhere.cover(guards, found.point, functools.partial(serve, True, []))
        self.refusals.note_undecided(everywhere)
        return made

    def _is_loose(self, found: Found, is_generic: bool, value: Expr) -> bool:
        leaves = leaves_of(found.in_dims(value))
        if is_generic:
            return bool(leaves) or "address" in value.sources
        return any(leaf in self.calls.numbers for leaf in leaves)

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
                each = "call .compile()" if self.calls.overload.is_warm_up else "add an export"
                remedy = f"{each} for each value" if numbers[0].is_float else "give a cl.Dim"
                raise TypeError(
                    f"{self.calls.overload.name}: '{self.calls.printer().expr(numbers[0])}' must "
                    f"have a range, because {self._budget.reason_for(guard, line)} needs its "
                    f"value, got the type {'float' if numbers[0].is_float else 'int'}; build a "
                    f"value in, or {remedy}"
                )
