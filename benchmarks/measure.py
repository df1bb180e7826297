"""Timing that the benchmarks share."""

import functools
import importlib.metadata
import itertools
import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch

# Set by `run.py --quick`: every result is still checked, but no figure means much.
QUICK = bool(os.environ.get("CUBIN_LAUNCHER_BENCHMARK_QUICK"))

# More than it takes for a function with graphs=True to make its graph.
WARM_CALLS = 40

Call = Callable[[], object]


class Times(NamedTuple):
    """Microseconds per call."""

    host: float
    sustained: float  # Until the GPU has finished the burst too.


def timed(
    candidates: Mapping[str, Call | Sequence[Call]],
    *,
    calls: int,
    rounds: int,
    whole: Collection[str] = (),
) -> dict[str, Times]:
    """Medians over interleaved bursts, each too short to fill the GPU's queue.

    A candidate that is a list of calls makes them in turn. Those named in `whole` make a burst
    by themselves.
    """
    cycles = {name: itertools.cycle([c] if callable(c) else c) for name, c in candidates.items()}
    samples: dict[str, list[Times]] = {name: [] for name in candidates}
    for cycle in cycles.values():
        for call in itertools.islice(cycle, WARM_CALLS):
            call()
    for _ in range(1 if QUICK else rounds):
        for name, cycle in cycles.items():
            first, *burst = itertools.islice(cycle, 2 if name in whole else calls + 1)
            first()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for call in burst:
                call()
            sent = time.perf_counter()
            torch.cuda.synchronize()
            ends = (sent, time.perf_counter())
            samples[name].append(Times(*((end - start) / calls * 1e6 for end in ends)))
    return {
        name: Times(*map(statistics.median, zip(*times, strict=True)))
        for name, times in samples.items()
    }


def host_microseconds(
    candidates: Mapping[str, Call | Sequence[Call]], *, calls: int, rounds: int
) -> dict[str, float]:
    return {name: t.host for name, t in timed(candidates, calls=calls, rounds=rounds).items()}


def torch_calls_of(jitted: Call) -> Call:
    """Returns what makes only the real calls of torch that a warm call makes, with the very
    arguments that they had. No faster wrapper could save that time."""
    made: list[Call] = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            made.append(functools.partial(function, *args, **kwargs or {}))
            return made[-1]()

    jitted()
    with Recorder():
        jitted()

    def repeat() -> object:
        result = None
        for call in made:
            result = call()
        return result

    return repeat


def machine() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    gpu, driver = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    packages = ("torch", "triton", "apache-tvm-ffi")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cores = len(os.sched_getaffinity(0))
    return f"{gpu}, driver {driver}, {cores} cores, Python {platform.python_version()}, {versions}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
