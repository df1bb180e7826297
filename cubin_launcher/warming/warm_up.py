"""Giving a jit function the plans and variants of every call in some ranges."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from .. import locks
from ..callables.function import Function
from ..compat import torch_api
from ..errors import DriverError, TraceError
from ..kernels.cubin import Cubin
from ..library.build import gpu_tuning, recorded_configs
from ..library.build.coverage import Coverage, compile_all
from ..library.declare.calls import DeclaredCalls
from ..library.declare.overload import Overload
from ..library.format.tuning_record import Tuned
from ..shim import devices
from ..tuning import policy
from ..user_code import user_depth
from .jit_coverage import JitCoverage, OddCoverage
from .odd_strides import odd_strides

# A first trace may fill a cache, and a second may make an input of a number that has changed.
_MAX_ROUNDS = 4


def warm_up(
    function: Function[..., Any], arch: object, args: Sequence[object], kwargs: dict[str, object]
) -> list[Cubin]:
    name = function._plan_cache.name
    device = _device_for(arch, name)
    cases = Overload(name, function._wrapper, args, kwargs, is_warm_up=True).cases()
    counts = device.multiprocessors, device.multiprocessors
    coverages = [JitCoverage(function, DeclaredCalls(case, device, counts)) for case in cases]
    odd = [OddCoverage(function, calls) for each in coverages for calls in odd_strides(each.calls)]
    _trace_until_settled(function, coverages + odd)
    with locks.delaying_forks():  # Triton, LLVM and NVRTC hold locks of their own.
        for coverage in coverages:  # This refuses a range that needs too much, before any tuning.
            coverage.survey([])
        tuned = _tune(coverages, device)
        coverages += odd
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


def _trace_until_settled(function: Function[..., Any], coverages: list[JitCoverage]) -> None:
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
