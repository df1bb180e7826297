"""Finding the plans and variants that serve every call which an overload declares.

A plan's guards say which calls it serves. For each guard, plan/search.py looks for a declared call
that breaks it, and that call is traced in turn. The variants of each step are found the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import CompileError, Error
from ..kernels.cubin import Cubin
from ..launches import tuning
from ..launches.sites import Candidate, Loose, Site, check_grids, check_shared_memory
from ..launches.triton_call import map_leaves
from ..launches.variants import Recording
from ..plan import expr
from ..plan.expr import Values, leaves_of
from ..plan.plan import Variant
from ..plan.scope import Guard, Scope
from ..plan.search import Point, Space
from ..plan.symbolic import Int, expr_of, peek
from ..runtime import torch_api
from ..runtime.devices import Device
from ..tracing.device_hooks import StandIn
from ..tracing.results import made_dense
from ..tracing.tracer import record
from . import records
from .budget import Budget
from .calls import MULTIPROCESSORS, DeclaredCalls
from .records import Tuned

# A library's caller need not be torch, so the wrapper sees torch's modes off, and the first GPU.
_FIXED_FACTS = {expr.fact(name): 0 for name in (*torch_api.FACTS, "capturing", "device")}

# Code that depends on their number is built for each GPU only if that makes few kinds of it.
_MAX_CODES_BY_MULTIPROCESSORS = 8

# What a wrapper raises for arguments that it does not take.
_REFUSALS = (AssertionError, ArithmeticError, LookupError, RuntimeError, ValueError)


class MultiprocessorsFixed(Exception):
    """The wrapper builds their number into a plan or a kernel. The argument says where."""


@dataclass
class Found:
    recording: Recording
    point: Point  # A call that it serves.
    is_dense: bool


class Coverage:
    def __init__(self, calls: DeclaredCalls, stand_in: StandIn, max_cubins: int) -> None:
        self.calls, self._stand_in = calls, stand_in
        self.plans: list[Found] = []
        self.refusals: dict[str, None] = {}  # Calls outside the declared ranges' promise.
        self.warnings: dict[str, None] = {}
        self.choices: dict[str, dict[str, Any]] = {}  # By autotuned kernel, for the manifest.
        self._budget = Budget(calls, stand_in.device, max_cubins)
        self._show = calls.printer()
        self._first_error: Exception | None = None

    def trace(self) -> None:
        space = self.calls.space.fixing({})
        for is_dense in (False, True):
            space.cover((), space.typical, functools.partial(self._serve_plan, is_dense))
            if not self.plans and self._first_error:
                raise self._first_error
        self._note_undecided(space)

    def survey(self, tuned: Sequence[Tuned]) -> dict[Hashable, Callable[[], Cubin]]:
        """What compiles each CUBIN that `complete` will want. Compiles nothing itself."""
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
                step[:] = [Variant(guards, *variant) for guards, variant in made.items() if variant]
        if not any(all(found.recording.plan.steps) for found in self.plans) and self._first_error:
            raise self._first_error

    def _serve_plan(self, is_dense: bool, point: Point) -> Iterable[Guard]:
        request = self.calls.request(point)
        scope = Scope(Values(request.read))
        for found in self.plans:
            guards = found.recording.plan.guards
            if found.is_dense == is_dense and all(guard.holds(scope.values) for guard in guards):
                return guards

        overload = self.calls.overload
        dense = functools.wraps(overload, (), ())(lambda *values: made_dense(overload(*values)))
        scope.pinned |= _FIXED_FACTS
        try:
            recording = record(dense if is_dense else overload, request, scope, self._stand_in)
        except Exception as error:
            return self._refuse(error, scope, point)
        self._check_pins(scope, point)
        self.plans.append(Found(recording, point, is_dense))
        count = sum(found.is_dense == is_dense for found in self.plans)
        self._budget.spend(scope, point, plans=count)
        return scope.guards

    def _cover_step(
        self,
        found: Found,
        site: Site,
        make: Callable[[Site, Device, Loose, bool], Any],
        count_cubins: Callable[[], int],
    ) -> dict[tuple[Guard, ...], Any]:
        """What `make` gives, by its conditions: first for the code that Triton's JIT would run on
        the plan's aligned pointers, then for generic code."""
        made: dict[tuple[Guard, ...], Any] = {}

        def serve(is_generic: bool, own: list[tuple[Guard, ...]], point: Point) -> Iterable[Guard]:
            request = self.calls.request(point)
            scope = Scope(Values(request.read), found.recording.scope)
            for guards in own:
                if all(guard.holds(scope.values) for guard in guards):
                    return guards
            try:
                with scope.entered():
                    loose = functools.partial(self._is_loose, is_generic)
                    product = make(site, request.device, loose, is_generic)
            except (ValueError, CompileError) as error:
                own.append(self._refuse(error, scope, point, is_generic))
                return own[-1]
            self._check_pins(scope, point)
            own.append(tuple(scope.guards))
            made.setdefault(own[-1], product)
            self._budget.spend(scope, point, cubins=count_cubins())
            return own[-1]

        aligned = self.calls.space.fixing({a: found.point[a] for a in self.calls.addresses})
        for is_generic, space in ((False, aligned), (True, self.calls.space.fixing({}))):
            guards = found.recording.plan.guards
            space.cover(guards, found.point, functools.partial(serve, is_generic, []))
        self._note_undecided(space)  # Of the generic code only: it serves what the other missed.
        return made

    def _is_loose(self, is_generic: bool, value: Int) -> bool:
        leaves = leaves_of(expr_of(value))
        return any(is_generic or leaf in self.calls.numbers for leaf in leaves)

    def _ranked(
        self, site: Site, tuned: Sequence[Tuned], is_generic: bool
    ) -> list[tuple[Candidate, bool]]:
        """The candidates in the order in which to try them, each with whether it was tuned."""
        untuned = [(candidate, False) for candidate in site.candidates]
        if len(untuned) == 1:
            return untuned
        key = records.plain(map_leaves(peek, site.key) if is_generic else site.key)
        winner = records.nearest(site, key, tuned)
        return [(winner, True), *untuned] if winner else untuned

    def _lower(
        self, tuned: Sequence[Tuned], site: Site, device: Device, loose: Loose, is_generic: bool
    ) -> tuple[Any, str]:
        def lower(candidate: Candidate) -> Any:
            launches = candidate.lower(device, loose)
            check_shared_memory(launches, device)
            return launches

        errors = []
        for candidate, is_tuned in self._ranked(site, tuned, is_generic):
            outcome = tuning.attempt(functools.partial(lower, candidate))
            if isinstance(outcome, Exception):
                errors.append(outcome)
                continue
            check_grids(outcome)
            if len(site.candidates) > 1:
                self._note_choice(site, candidate, is_tuned, is_generic)
            return outcome, str(candidate.config or "")
        raise errors[0]

    def _note_choice(self, site: Site, chosen: Candidate, is_tuned: bool, is_generic: bool) -> None:
        empty = {"tuned": True, "chosen": [], "configs": []}
        choice: dict[str, Any] = self.choices.setdefault(records.kernel_name(site), empty)
        choice["tuned"] &= is_tuned or is_generic
        for listed, candidates in (("chosen", [chosen]), ("configs", site.candidates)):
            fields = [records.config_fields(candidate.config) for candidate in candidates]
            choice[listed] += [config for config in fields if config not in choice[listed]]

    def _check_pins(self, scope: Scope, point: Point) -> None:
        for guard, line in scope.guards.items():
            if guard not in scope.pins:
                continue
            if leaves_of(guard.left) == [MULTIPROCESSORS]:
                values = self.calls.space.values_along(MULTIPROCESSORS, guard.left, (), point, 256)
                if len(values) > _MAX_CODES_BY_MULTIPROCESSORS:
                    raise MultiprocessorsFixed(self._budget.reason_for(guard, line))
            elif numbers := self.calls.numbers_in(guard):
                remedy = "add an export for each value" if numbers[0].is_float else "give a cl.Dim"
                raise TypeError(
                    f"{self.calls.overload.name}: '{self._show.expr(numbers[0])}' must have a "
                    f"range, because {self._budget.reason_for(guard, line)} needs its value, got "
                    f"the type {'float' if numbers[0].is_float else 'int'}; build a value in, or "
                    f"{remedy}"
                )

    def _refuse(
        self, error: Exception, scope: Scope, point: Point, is_generic: bool = False
    ) -> tuple[Guard, ...]:
        """The guards of the calls that fail alike. Raises unless nothing was promised for them."""
        guards = list(scope.guards)
        while guards and (guards[-1] in scope.pins or guards[-1].op == "defined"):
            guards.pop()  # Writing the message pins the values in it.
        by_number = bool(guards and self.calls.numbers_in(guards[-1]))
        is_compilers = isinstance(error, CompileError)
        is_refusal = isinstance(error, _REFUSALS) and (is_compilers or not isinstance(error, Error))
        explained = _with_context(error, self.calls, self._stand_in.device, point)
        is_outside = is_generic or self.calls.is_unusual(point) or (by_number and not is_compilers)
        if not (is_refusal and is_outside):
            raise explained
        self._first_error = self._first_error or explained

        unusual = [g for g in guards if not g.holds(Values(self.calls.space.typical.__getitem__))]
        where = " and ".join(map(self._show.guard, unusual or guards[-1:])) or "generic code"
        lines = str(error).strip().splitlines() or [type(error).__name__]
        self.refusals[f"{where}: {lines[0]}"] = None
        if is_compilers:
            self.warnings[f"calls are refused where {where}, because {error}"] = None
        return tuple(guards)

    def _note_undecided(self, space: Space) -> None:
        for guard in space.undecided:
            broken = self._show.guard(guard.negated())
            self.refusals[f"{broken}: the build found no such call"] = None
            self.warnings[
                f"the build could neither find nor rule out a call with {broken}; if there is one, "
                "it is refused"
            ] = None


def _with_context(
    error: Exception, calls: DeclaredCalls, device: Device, point: Point
) -> Exception:
    """The error, saying for which call it was raised."""
    sizes = calls.sizes_at(point)
    context = f"while building {calls.overload.name} for sm_{device.capability}"
    if sizes and point != calls.space.typical:
        context += f" with {sizes}; every size in range must work, so narrow the Dim"
    elif sizes:
        context += f" with {sizes}"
    if len(error.args) > 1 or not all(isinstance(text, str) for text in error.args):
        error = ValueError(repr(error)).with_traceback(error.__traceback__)
    error.args = (f"{''.join(error.args)}\n({context})".lstrip(),)
    return error
