"""Seconds to build the shim, and to call a wrapper for the first time with nothing cached."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import corpus
import torch
from measure import Call, print_table
from small_kernels import add_first

import cubin_launcher as cl

NAMES = ("rms_norm", "chunk_delta_rule")


def seconds(call: Call) -> tuple[float, object]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def build_shim() -> float:
    from cubin_launcher.shim import loader

    return seconds(loader.native)[0]


def first_calls(name: str, jits: bool) -> tuple[float, ...]:
    """In a new process. The first call includes importing whatever cl.jit needs."""
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=os.environ["CUBIN_LAUNCHER_BUILD_DIR"])
    case = (corpus.PLAIN | corpus.FULL)[name]
    wrapper, (args, kwargs) = case.wrapper, case.arguments(128)
    corpus.shorten_autotuning()
    if not jits:
        return seconds(partial(wrapper, *args, **kwargs))[:1]
    making, jitted = seconds(lambda: cl.jit(wrapper))
    first, result = seconds(partial(jitted, *args, **kwargs))
    with torch.no_grad():  # An input that requires grad needs another plan, and no other kernel.
        later, again = seconds(partial(jitted, args[0].requires_grad_(), *args[1:], **kwargs))
        assert jitted.trace_count == 2
        for actual in (result, again):
            corpus.assert_matches(actual, wrapper(*args, **kwargs), exact=case.exact)
    return making + first, later


def first_call_of_chain(count: int) -> float:
    """Of a wrapper with that many launches, each into a new temporary."""

    def chain(x: torch.Tensor) -> torch.Tensor:
        total = x
        for _ in range(count):
            add_first[(1,)](x, total, total := torch.empty_like(x), 2)
        return total

    time_taken, total = seconds(partial(cl.jit(chain), torch.ones(1, device="cuda")))
    assert total.item() == 1 + 3 * count
    return time_taken


def main() -> None:
    processes = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUBIN_LAUNCHER_BUILD_DIR"] = folder
        shim_seconds = build_shim()
        jobs = [(name, jits) for name in NAMES for jits in (False, True)]
        pools = [processes(1) for _ in jobs]  # Side by side: each uses about one core.
        futures = [pool.submit(first_calls, *job) for pool, job in zip(pools, jobs, strict=True)]
        times = dict(zip(jobs, (future.result() for future in futures), strict=True))
        first_call_of_chain(2)  # Compiles the kernel.
        chains = {n: min(first_call_of_chain(n) for _ in range(3)) for n in (100, 1000)}
    rows = [[name, *times[name, False], *times[name, True]] for name in NAMES]
    print_table(["Seconds", "Triton's first call", "`cl.jit`'s first call", "A later trace"], rows)
    rows = [[count, time_taken, time_taken / chains[100]] for count, time_taken in chains.items()]
    print_table(["Launches", "First call, seconds", "÷ that of 100"], rows)
    print(f"Building the shim: {shim_seconds:.1f} s")


if __name__ == "__main__":
    main()
