"""Building all overloads for one architecture, in a process where a stand-in is the only GPU."""

import contextlib
import json
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field
from typing import Any

from ...errors import Error
from ...kernels import elf
from ...kernels.cubin import Cubin
from ...plan import encoding
from ...plan.plan import Plan, expressions_in
from ...plan.text import describe_plan
from ...shim import devices
from ...shim.arguments import describe_input
from ...symbolic.expr import leaves_of
from ...tracing.hooks.device_hooks import StandIn
from ..declare.calls import MULTIPROCESSORS, DeclaredCalls
from ..declare.overload import Overload
from ..format.manifest import TargetFields
from ..format.tuning_record import Tuned
from . import gpu_tuning, results
from .coverage import Coverage, MultiprocessorsFixed


@dataclass(frozen=True)
class Options:
    capability: int
    multiprocessors: int | None  # Set if the library is for GPUs with just this many.
    max_cubins: int
    tuned: list[Tuned]
    may_tune: bool
    threads: int


@dataclass
class BuiltOverload:
    signature: str
    plans: list[str]  # As JSON.
    dense_plans: list[str]
    text: str
    outline: results.Outline
    shapes: list[Any]  # Of each result tensor, as formulas.
    facts: TargetFields  # Its plans are filled in once they are stored.


@dataclass
class Built:
    overloads: list[BuiltOverload] = field(default_factory=list)
    cubins: dict[str, tuple[bytes, dict[str, Any]]] = field(default_factory=dict)  # By digest.
    warnings: list[str] = field(default_factory=list)


class Target:
    """`report(kind, value)` is told of "wanted" and "compiled" CUBINs, and of "tuned" entries."""

    def __init__(
        self,
        options: Options,
        stand_in: StandIn,
        with_real_gpu: Callable[[], contextlib.AbstractContextManager[None]],
        report: Callable[[str, Any], None],
    ) -> None:
        self._options, self._stand_in = options, stand_in
        self._with_real_gpu, self._report = with_real_gpu, report
        self._tuned = list(options.tuned)
        self._fixed_at: dict[Overload, str] = {}
        self._built = Built()

    def build(self, overloads: Sequence[Overload]) -> Built:
        # All are surveyed first, so that one which needs too much stops the build early.
        surveys = [self._survey(overload) for overload in overloads]
        if self._tune([coverage for coverage, _ in surveys]):
            surveys = [(coverage, coverage.survey(self._tuned)) for coverage, _ in surveys]
        self._compile({key: build for _, wanted in surveys for key, build in wanted.items()})
        for coverage, _ in surveys:
            self._built.overloads.append(self._describe(self._widen(self._complete(coverage))))
        return self._built

    def _survey(self, overload: Overload) -> tuple[Coverage, dict[Hashable, Callable[[], Cubin]]]:
        device = self._stand_in.device
        counts = devices.whole_gpu_range(device)
        if self._options.multiprocessors or overload in self._fixed_at:
            device.require(devices.MULTIPROCESSORS)
            counts = (device.multiprocessors, device.multiprocessors)
        calls = DeclaredCalls(overload, device, counts)
        coverage = Coverage(calls, self._stand_in, self._options.max_cubins)
        try:
            coverage.trace()
            return coverage, coverage.survey(self._tuned)
        except MultiprocessorsFixed as fixed:
            self._fixed_at[overload] = str(fixed)
            return self._survey(overload)

    def _complete(self, coverage: Coverage) -> Coverage:
        try:
            coverage.complete(self._tuned)
        except MultiprocessorsFixed as fixed:  # By a config that the survey did not look at.
            self._fixed_at[coverage.calls.overload] = str(fixed)
            return self._complete(self._survey(coverage.calls.overload)[0])
        return coverage

    def _widen(self, narrow: Coverage) -> Coverage:
        """One that also serves MIG slices, unless that fails or changes what whole GPUs get."""
        overload, device = narrow.calls.overload, self._stand_in.device
        span, counts = (
            narrow.calls.space.ranges[MULTIPROCESSORS],
            devices.multiprocessor_range(device.capability),
        )
        is_fixed = self._options.multiprocessors or self._fixed_by(overload)
        if is_fixed or counts == (span.low, span.high) or not _reads_multiprocessors(narrow):
            return narrow
        calls = DeclaredCalls(overload, device, counts)
        wide = Coverage(calls, self._stand_in, self._options.max_cubins)
        try:
            wide.trace()
            self._compile(wide.survey(self._tuned))
            wide.complete(self._tuned)
            is_alike = _promises(wide) == _promises(narrow) and not self._stand_in.fixed_at
        except Exception:  # Any error of the wrapper's. The manifest tells which counts are served.
            is_alike = False
        self._stand_in.fixed_at = None  # Code that only a slice reaches may have set it.
        return wide if is_alike else narrow

    def _fixed_by(self, overload: Overload) -> str | None:
        return self._stand_in.fixed_at or self._fixed_at.get(overload)

    def _tune(self, coverages: Sequence[Coverage]) -> bool:
        """Whether anything new was tuned."""
        sites = (s for c in coverages for found in c.plans for s in found.recording.sites)
        if not (self._options.may_tune and any(len(site.candidates) > 1 for site in sites)):
            return False
        with self._with_real_gpu():
            if gpu := gpu_tuning.find_gpu(self._options.capability):
                for coverage in coverages:
                    self._tuned += (added := gpu_tuning.tune(coverage, gpu, self._tuned))
                    self._report("tuned", added)
        return len(self._tuned) > len(self._options.tuned)

    def _compile(self, wanted: dict[Hashable, Callable[[], Cubin]]) -> None:
        """Into the build directory. A failure comes again, to be judged, with its variant."""
        self._report("wanted", len(wanted))
        with ThreadPoolExecutor(self._options.threads) as pool:
            for done in as_completed(map(pool.submit, wanted.values())):
                with contextlib.suppress(Error, ValueError):
                    done.result()
                self._report("compiled", 1)

    def _describe(self, coverage: Coverage) -> BuiltOverload:
        overload, device = coverage.calls.overload, self._stand_in.device
        eager, dense = _portable_plans(coverage)
        cubins = {
            launch.cubin.digest: launch for plan in eager + dense for launch in plan.launches()
        }
        for launch in (launch for plan in eager + dense for launch in plan.launches()):
            self._add_cubin(launch.cubin, launch.shared_bytes)

        subject = f"{overload.name} for sm_{device.capability}"
        self._built.warnings += [f"{subject}: {warning}" for warning in coverage.refusals.warnings]
        if untuned := [name for name, choice in coverage.choices.items() if not choice["tuned"]]:
            self._built.warnings.append(
                f"{subject} is not tuned: with no tuning record for {', '.join(untuned)}, the "
                "first config that fits is used; build once on such a GPU and keep the record"
            )
        written = sorted({index for plan in eager for index in plan.written_inputs()})
        facts = {
            "capability": device.capability,
            "multiprocessors": self._multiprocessors(coverage, subject),
            "writes": [overload.parameters[index].name for index in written],
            "distinct": sorted(coverage.distinct),
            "refuses": list(coverage.refusals.texts),
            "autotuned": coverage.choices,
            "cubins": sorted(cubins),
        }
        lines = []
        for title, plans in (("plan", eager), ("dense plan", dense)):
            for number, plan in enumerate(plans, 1):
                lines.append(f"{subject}: {title} {number}")
                lines += [f"  {line}" for line in describe_plan(plan, describe_input)]
        return BuiltOverload(
            str(overload),
            [encoding.encode(plan)[0] for plan in eager],
            [encoding.encode(plan)[0] for plan in dense],
            "\n".join(lines),
            results.outline(subject, eager, dense),
            results.common_shapes(dense, coverage.calls.space),
            json.loads(json.dumps(facts)),
        )

    def _multiprocessors(self, coverage: Coverage, subject: str) -> dict[str, Any]:
        typical = self._stand_in.device.multiprocessors
        span = coverage.calls.space.ranges[MULTIPROCESSORS]
        fixed_at = self._fixed_by(coverage.calls.overload)
        if fixed_at and not self._options.multiprocessors:
            self._built.warnings.append(
                f"{subject} runs only on GPUs with {typical} multiprocessors, because {fixed_at} "
                "fixes their number; for another GPU, build with multiprocessors="
            )
        is_read = _reads_multiprocessors(coverage)
        is_exact = bool(fixed_at) or (span.is_single and is_read)
        low, high = (typical, typical) if is_exact else (span.low, span.high)
        if not (is_exact or is_read or self._options.multiprocessors):
            low, high = devices.multiprocessor_range(self._stand_in.device.capability)
        whole = low if is_exact else max(low, devices.whole_gpu_range(self._stand_in.device)[0])
        counts = {"min": low, "min_whole": min(whole, high), "max": high}
        return counts | {"exact": is_exact, "read": is_read}

    def _add_cubin(self, cubin: Cubin, shared_bytes: Any) -> None:
        if cubin.digest not in self._built.cubins:
            facts = {
                "kernel": cubin.name,
                "arch": cubin.arch,
                "bytes": len(cubin.data),
                **asdict(elf.resources(cubin.data, cubin.symbol)),
                "dynamic_shared_bytes": shared_bytes.constant if shared_bytes.is_constant else None,
            }
            self._built.cubins[cubin.digest] = (cubin.data, facts)


def _portable_plans(coverage: Coverage) -> tuple[list[Plan], list[Plan]]:
    """Those with eager's results, and those with dense ones."""
    eager = [results.portable(f.recording.plan) for f in coverage.plans if not f.is_dense]
    dense = [results.portable(f.recording.plan) for f in coverage.plans if f.is_dense]
    return eager, dense


def _reads_multiprocessors(coverage: Coverage) -> bool:
    plans = [found.recording.plan for found in coverage.plans]
    parts = [(*p.guards, p.memory, p.result_tensors, p.result, *map(tuple, p.steps)) for p in plans]
    return MULTIPROCESSORS in leaves_of(*expressions_in(tuple(parts)))


def _promises(coverage: Coverage) -> tuple[object, ...]:
    """What headers and engines are told of an overload, and what its build warns about."""
    eager, dense = _portable_plans(coverage)
    return (
        results.outline(coverage.calls.overload.name, eager, dense),
        results.common_shapes(dense, coverage.calls.space),
        coverage.distinct,
        coverage.refusals.warnings.keys(),
        {name: choice["tuned"] for name, choice in coverage.choices.items()},
    )
