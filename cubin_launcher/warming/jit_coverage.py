"""Finding the plans that serve declared calls among a jit function's own, and completing them."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from .. import limits
from ..callables.function import Function
from ..callables.jit_plans import Surveyed
from ..callables.lessons import reason_of
from ..errors import Error, TraceError
from ..kernels.cubin import Cubin
from ..library.build.coverage import Coverage
from ..library.declare.calls import DeclaredCalls
from ..library.format.tuning_record import Tuned
from ..shim.arguments import read_arguments
from ..symbolic.expr import Values, leaves_of
from ..symbolic.scope import Guard, Scope, all_hold
from ..symbolic.search import Point
from .examples import Example, FoundByExample, Translation, flat_values
from .odd_strides import OddStrides


class JitCoverage(Coverage):
    def __init__(self, function: Function[..., Any], calls: DeclaredCalls) -> None:
        super().__init__(calls, limits.MAX_WARMED)
        self._plans, self._entry = function._plan_cache, function._entry

    def find_plans(self) -> None:
        self.plans, self.refusals.failures = [], []
        space = self.calls.space.fixing({})
        space.cover((), space.typical, self._serve_plan)
        self.check_sizes_are_served()
        self.refusals.note_undecided(space)

    def complete(self, tuned: Sequence[Tuned]) -> Iterable[Cubin]:
        for found in self.plans:
            for step, site in enumerate(found.recording.sites):
                made = self.variants(found, site, tuned)
                # The code of a built-in step has no eager launch to be the same as.
                is_own = all(call.is_built_in for call in site.candidates[0].calls)
                usual = [variant for variant, is_loose in made if is_own or not is_loose]
                spares = [variant for variant, is_loose in made if is_loose and not is_own]
                self._plans.add_variants(found.recording, step, usual, spares)
                yield from (launch.cubin for each in made for launch in each.variant.launches)
        self.check_sizes_are_served()

    def warnings(self) -> Iterable[str]:
        yield from self.refusals.warnings
        checklists = filter(None, (found.recording.checklist for found in self.plans))
        for store in (store for checklist in checklists for store in checklist.late_stores):
            yield (
                f"the wrapper keeps a new tensor in {store}, and only a real call makes one, so "
                "later calls that read it are not covered; first make the calls that fill it"
            )
        for kernel in (name for name, fields in self.autotuned.items() if not fields["tuned"]):
            yield (
                f"{kernel} could not be tuned, so the first config that fits serves these ranges; "
                "on the GPU, call the function once on real tensors first"
            )

    def _serve_plan(self, point: Point) -> Iterable[Guard]:
        for found in self.plans:
            if all_hold(found.guards, Values(point.__getitem__)):
                return found.guards
        example = Example(self.calls, point)
        described, owners = self._describe(example.marked)
        parameters = example.parameters_among(flat_values(read_arguments(described), owners))
        request, call = self._plans.example(self.calls.device, *self._describe(example.values))
        try:
            surveyed = self._plans.survey(request, call)
        except Exception as error:
            if isinstance(error, TraceError):
                error.args = (f"{error}\nA function with real calls is warmed by calling it.",)
            scope = call.scope or Scope(Values(request.read))
            scope = Translation(self.calls, scope.values, parameters).scope(scope)
            if isinstance(error, LookupError):  # The key may be a number that the search made up.
                self._check_pins(scope, point)
            return self.refusals.judge(error, scope, point, is_promised=False)

        inputs, are_all_found = self._outside_parameters(example, surveyed, owners)
        translation = Translation(self.calls, Values(surveyed.request.read), parameters | inputs)
        if not are_all_found:
            translation.pin_other_numbers(point)
        found = FoundByExample(self.calls, surveyed.recording, point, surveyed.request, translation)
        self._check_pins(scope := translation.scope(surveyed.recording.scope), point)
        self.plans.append(found)
        self._budget.spend(scope, point, len(self.plans))
        return found.guards

    def _describe(self, values: Sequence[object]) -> Any:
        args, kwargs = self.calls.overload.arguments(values)
        return self._entry.describe_with_owners(*args, **kwargs)

    def _outside_parameters(
        self, example: Example, surveyed: Surveyed, marked_owners: tuple[object, ...]
    ) -> tuple[dict[int, int], bool]:
        """Finds the parameters in lists, dicts and dataclasses, which the checklist reads. Also
        says if that takes any value of the numbers among them, and not just the example's."""
        checklist = surveyed.checklist
        holds, _, marked = checklist.native.check(self._plans.wrapper, marked_owners)
        values = marked if holds else surveyed.findings.values
        start = len(surveyed.request.arguments) - len(checklist.inputs)
        inputs = (values[place] for place in checklist.inputs)
        return example.parameters_among(inputs, start), holds


class OddCoverage(JitCoverage):
    """These calls were not declared, so what keeps them from being covered is only a warning."""

    calls: OddStrides
    _obstacle: str | None = None

    def find_plans(self) -> None:
        with self._giving_up():
            super().find_plans()

    def survey(self, tuned: Sequence[Tuned]) -> dict[Hashable, Callable[[], Cubin]]:
        with self._giving_up():
            return super().survey(tuned)
        return {}

    def complete(self, tuned: Sequence[Tuned]) -> Iterable[Cubin]:
        with self._giving_up():
            yield from super().complete(tuned)

    def check_sizes_are_served(self) -> None:
        """A wrapper may refuse any of these calls, as it would in eager."""

    def warnings(self) -> Iterable[str]:
        if self._obstacle is not None:
            yield (
                "a tensor is not covered if an axis of size 1 has another stride than declared, "
                f"because {self._obstacle}; pass a copy of such a tensor"
            )

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except (Error, ValueError, TypeError) as error:
            self.plans, self._obstacle = [], reason_of(error)

    def _check_pins(self, scope: Scope, point: Point) -> None:
        super()._check_pins(scope, point)
        for pin in (guard for guard in scope.guards if guard in scope.pins):
            if {*leaves_of(pin.left)} & {*self.calls.strides}:
                needs = self._budget.reason_for(pin, scope.guards[pin])
                raise ValueError(f"{needs} needs the value of that stride")
