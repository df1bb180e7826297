"""Building all overloads for one architecture, in a process where a stand-in is the only GPU."""

import contextlib
import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from ... import disk_cache
from ...compat import torch_api
from ...kernels import elf
from ...kernels.cubin import Cubin
from ...plan import encoding
from ...plan.plan import Launch, Plan, expressions_in
from ...plan.text import describe_plan
from ...shim import devices
from ...shim.arguments import describe_input
from ...symbolic.expr import leaves_of
from ...symbolic.formulas import Formula
from ...tracing.hooks.device_hooks import StandIn
from ..declare.calls import MULTIPROCESSORS, DeclaredCalls
from ..declare.overload import Overload
from ..format.manifest import CubinFields, TargetFields
from ..format.tuning_record import Tuned
from . import gpu_tuning, results
from .coverage import MultiprocessorsFixed, compile_all
from .export_coverage import ExportCoverage

# Tells the parent of progress: a count of CUBINs "wanted" or "compiled", or the winners "tuned".
Report = Callable[[str, object], None]
WithRealGpu = Callable[[], contextlib.AbstractContextManager[None]]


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
    plans: list[str]  # Each plan is encoded as JSON.
    dense_plans: list[str]
    text: str
    outline: results.Outline
    shapes: list[list[Formula] | None]  # One for each result tensor.
    fields: TargetFields  # The plans' digests are added when the archive is assembled.


@dataclass
class Built:
    overloads: list[BuiltOverload] = field(default_factory=list)
    cubins: dict[str, CubinFields] = field(default_factory=dict)  # By digest.
    data: dict[str, bytes] = field(default_factory=dict)  # The bytes of each CUBIN, by digest.
    warnings: list[str] = field(default_factory=list)


class Target:
    def __init__(
        self, options: Options, stand_in: StandIn, with_real_gpu: WithRealGpu, report: Report
    ) -> None:
        self._options, self._stand_in = options, stand_in
        self._with_real_gpu, self._report = with_real_gpu, report
        self._tuned = list(options.tuned)
        self._fixed_at: dict[Overload, str] = {}
        self._built = Built()

    def build(self, overloads: Sequence[Overload]) -> Built:
        overloads = [case for overload in overloads for case in overload.cases()]
        # Survey every overload first, so that one which needs too much stops the build early.
        surveys = [self._survey(overload) for overload in overloads]
        if self._tune([coverage for coverage, _ in surveys]):
            surveys = [(coverage, coverage.survey(self._tuned)) for coverage, _ in surveys]
        self._compile({key: build for _, wanted in surveys for key, build in wanted.items()})
        for coverage, _ in surveys:
            self._built.overloads.append(self._describe(self._widen(self._complete(coverage))))
        return self._built

    def _survey(
        self, overload: Overload
    ) -> tuple[ExportCoverage, dict[Hashable, Callable[[], Cubin]]]:
        device = self._stand_in.device
        counts = devices.whole_gpu_range(device)
        if self._options.multiprocessors or overload in self._fixed_at:
            device.require(devices.MULTIPROCESSORS)
            counts = (device.multiprocessors, device.multiprocessors)
        calls = DeclaredCalls(overload, device, counts)
        coverage = ExportCoverage(calls, self._stand_in, self._options.max_cubins)
        try:
            coverage.trace()
            return coverage, coverage.survey(self._tuned)
        except MultiprocessorsFixed as fixed:
            self._fixed_at[overload] = str(fixed)
            return self._survey(overload)

    def _complete(self, coverage: ExportCoverage) -> ExportCoverage:
        try:
            coverage.complete(self._tuned)
        except MultiprocessorsFixed as fixed:  # The survey looks only at each site's first config.
            self._fixed_at[coverage.calls.overload] = str(fixed)
            return self._complete(self._survey(coverage.calls.overload)[0])
        return coverage

    def _widen(self, narrow: ExportCoverage) -> ExportCoverage:
        """Extends the coverage to MIG slices, unless that fails or changes what whole GPUs get."""
        overload, device = narrow.calls.overload, self._stand_in.device
        span = narrow.calls.space.ranges[MULTIPROCESSORS]
        counts = devices.multiprocessor_range(device.capability)
        is_fixed = self._options.multiprocessors or self._fixed_by(overload)
        if is_fixed or counts == (span.low, span.high) or not _reads_multiprocessors(narrow):
            return narrow
        calls = DeclaredCalls(overload, device, counts)
        wide = ExportCoverage(calls, self._stand_in, self._options.max_cubins)
        try:
            wide.trace()
            self._compile(wide.survey(self._tuned))
            wide.complete(self._tuned)
            is_alike = _promises(wide) == _promises(narrow) and not self._stand_in.fixed_at
        except Exception:  # The wrapper may raise anything. The manifest lists the counts served.
            is_alike = False
        self._stand_in.fixed_at = None  # Code that only a slice reaches may have set it.
        return wide if is_alike else narrow

    def _fixed_by(self, overload: Overload) -> str | None:
        return self._stand_in.fixed_at or self._fixed_at.get(overload)

    def _tune(self, coverages: Sequence[ExportCoverage]) -> bool:
        """Tunes on this machine's GPU, if it suits. Returns whether there are new winners."""
        sites = (s for c in coverages for found in c.plans for s in found.recording.sites)
        if not (self._options.may_tune and any(len(site.candidates) > 1 for site in sites)):
            return False
        with self._with_real_gpu():
            # Tuning makes its data with torch, so torch must have CUDA too.
            if torch_api.has_cuda() and (gpu := devices.find_gpu(self._options.capability)):
                for coverage in coverages:
                    self._tuned += (added := gpu_tuning.tune(coverage, gpu, self._tuned))
                    self._report("tuned", added)
        return len(self._tuned) > len(self._options.tuned)

    def _compile(self, wanted: dict[Hashable, Callable[[], Cubin]]) -> None:
        self._report("wanted", len(wanted))
        compile_all(wanted.values(), self._options.threads, lambda: self._report("compiled", 1))

    def _describe(self, coverage: ExportCoverage) -> BuiltOverload:
        overload, subject = coverage.calls.overload, coverage.calls.subject
        eager, dense = _portable_plans(coverage)
        launches = [launch for plan in eager + dense for launch in plan.launches()]
        for launch in launches:
            if (digest := launch.cubin.digest) not in self._built.cubins:
                self._built.cubins[digest] = _cubin_fields(launch)
                self._built.data[digest] = launch.cubin.data

        self._built.warnings += [f"{subject}: {warning}" for warning in coverage.refusals.warnings]
        if untuned := [name for name, kernel in coverage.autotuned.items() if not kernel["tuned"]]:
            self._built.warnings.append(
                f"{subject} is not tuned: with no tuning record for {', '.join(untuned)}, the "
                "first config that fits is used; build once on such a GPU and keep the record"
            )
        written = sorted({index for plan in eager for index in plan.written_inputs()})
        fields = {
            "capability": coverage.calls.device.capability,
            "multiprocessors": self._multiprocessors(coverage),
            "writes": [overload.parameters[index].name for index in written],
            "distinct": sorted(coverage.distinct),
            "refuses": list(coverage.refusals.texts),
            "autotuned": coverage.autotuned,
            "cubins": sorted({launch.cubin.digest for launch in launches}),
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
            json.loads(json.dumps(fields)),
        )

    def _multiprocessors(self, coverage: ExportCoverage) -> dict[str, int]:
        subject, typical = coverage.calls.subject, self._stand_in.device.multiprocessors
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


def _cubin_fields(launch: Launch) -> CubinFields:
    cubin, shared_bytes = launch.cubin, launch.shared_bytes
    resources = elf.resources(cubin.data, cubin.symbol)
    return {
        "file": f"cubins/{disk_cache.readable(cubin.name)}-{cubin.arch}-{cubin.digest[:12]}.cubin",
        "kernel": cubin.name,
        "arch": cubin.arch,
        "bytes": len(cubin.data),
        "registers": resources.registers,
        "static_shared_bytes": resources.static_shared_bytes,
        "toolkit": resources.toolkit,
        "dynamic_shared_bytes": shared_bytes.constant if shared_bytes.is_constant else None,
    }


def _portable_plans(coverage: ExportCoverage) -> tuple[list[Plan], list[Plan]]:
    """Returns the plans that lay out their results as eager does, and then the dense plans."""
    eager = [results.portable(f.recording.plan) for f in coverage.plans if not f.is_dense]
    dense = [results.portable(f.recording.plan) for f in coverage.plans if f.is_dense]
    return eager, dense


def _reads_multiprocessors(coverage: ExportCoverage) -> bool:
    plans = [found.recording.plan for found in coverage.plans]
    parts = [(*p.guards, p.memory, p.result_tensors, p.result, *map(tuple, p.steps)) for p in plans]
    return MULTIPROCESSORS in leaves_of(*expressions_in(tuple(parts)))


def _promises(coverage: ExportCoverage) -> tuple[object, ...]:
    """Returns what headers and engines are told of an overload, and what its build warns about."""
    eager, dense = _portable_plans(coverage)
    return (
        results.outline(coverage.calls.overload.name, eager, dense),
        results.common_shapes(dense, coverage.calls.space),
        coverage.distinct,
        coverage.refusals.warnings.keys(),
        {name: kernel["tuned"] for name, kernel in coverage.autotuned.items()},
    )
