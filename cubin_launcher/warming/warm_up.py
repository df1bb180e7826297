"""Giving a jit function the plans and variants of every call in some ranges."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from .. import limits, locks
from ..callables.function import Function
from ..callables.jit_plans import Surveyed
from ..compat import torch_api
from ..errors import DriverError, TraceError
from ..kernels.cubin import Cubin
from ..library.build import gpu_tuning, recorded_configs
from ..library.build.coverage import Coverage, compile_all
from ..library.declare.calls import DeclaredCalls
from ..library.declare.overload import Overload
from ..library.format.tuning_record import Tuned
from ..shim import devices
from ..shim.arguments import read_arguments
from ..symbolic.expr import Values
from ..symbolic.scope import Guard, Scope, all_hold
from ..symbolic.search import Point
from ..tuning import policy
from ..user_code import user_depth
from .examples import Example, FoundByExample, Translation, flat_values

# A first trace may fill a cache, and a second may make an input of a number that has changed.
_MAX_ROUNDS = 4


def warm_up(
    function: Function[..., Any], arch: object, args: Sequence[object], kwargs: dict[str, object]
) -> list[Cubin]:
    name = function._plan_cache.name
    device = _device_for(arch, name)
    cases = Overload(name, function._wrapper, args, kwargs, is_warm_up=True).cases()
    counts = device.multiprocessors, device.multiprocessors
    coverages = [_JitCoverage(function, DeclaredCalls(case, device, counts)) for case in cases]
    _trace_until_settled(function, coverages)
    with locks.delaying_forks():  # Triton, LLVM and NVRTC hold locks of their own.
        for coverage in coverages:  # This refuses a range that needs too much, before any tuning.
            coverage.survey([])
        tuned = _tune(coverages, device)
        wanted = {key: build for each in coverages for key, build in each.survey(tuned).items()}
        compile_all(wanted.values(), len(os.sched_getaffinity(0)))
        cubins = {cubin.digest: cubin for each in coverages for cubin in each.complete(tuned)}
    for text in dict.fromkeys(text for each in coverages for text in each.warnings()):
        warnings.warn(f"{name}.compile(): {text}", stacklevel=user_depth())
    return [*cubins.values()]


def _device_for(arch: object, name: str) -> devices.Device:
    """A plan that has asked a stand-in about its properties would not serve the real GPU."""
    capability = devices.capability_of(arch, name)
    try:
        gpu = devices.current()
    except DriverError:
        return devices.stand_in(capability)
    return gpu if gpu.capability == capability else devices.stand_in(capability)


def _trace_until_settled(function: Function[..., Any], coverages: list["_JitCoverage"]) -> None:
    """A trace may change what the wrapper reads, and then only a later one serves later calls."""
    for _ in range(_MAX_ROUNDS):
        before = function.trace_count
        for coverage in coverages:
            coverage.find_plans()
        if function.trace_count == before:
            return
    raise TraceError(
        f"{function._plan_cache.name}.compile(): a range needs plans that serve later calls, got a "
        f"wrapper that is traced anew each time, because {function._plan_cache.latest_cause}; keep "
        "that from changing, or warm the function by calling it"
    )


def _tune(coverages: Sequence[Coverage], gpu: devices.Device) -> list[Tuned]:
    """Tunes at each Dim's `tune_at`. Returns those winners, and the ones of earlier calls."""
    plans = (found for coverage in coverages for found in coverage.plans)
    sites = [site for found in plans for site in found.recording.sites if len(site.candidates) > 1]
    if sites and torch_api.has_cuda() and not gpu.is_stand_in:
        for coverage in coverages:
            gpu_tuning.tune(coverage, gpu, [])
    return [
        recorded_configs.as_tuned(site, gpu, key, config)
        for site in {site.tuner: site for site in sites}.values()
        for key, config in policy.winners(site.tuner, gpu).items()
    ]


class _JitCoverage(Coverage):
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
