"""Whole models under cl.patch, beside eager, torch.compile and a static CUDA graph.

Arguments choose among the parts, as in `python benchmarks/training.py norm gla`.
"""

import contextlib
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import corpus
import models
import torch
from liger_kernel.ops import rms_norm, rope, swiglu
from measure import QUICK, print_table, timed

import cubin_launcher as cl

STEPS, ROUNDS = 3, 1 if QUICK else 25
LENGTHS = {"fixed": [0], "changing": [24, 0, 7]}  # By how much each batch is shorter.
Loss = Callable[[torch.nn.Module, torch.Tensor], torch.Tensor]


class Candidate(NamedTuple):
    step: Callable[[torch.Tensor], torch.Tensor]
    setting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def patched() -> contextlib.AbstractContextManager[object]:
    return cl.patch("liger_kernel", "fla")


def compare(
    title: str, candidates: dict[str, Candidate], batches: Sequence[torch.Tensor], tolerance: float
) -> None:
    """Prints each candidate's step until the GPU is done. Eager comes first."""
    first_seconds, peaks, results, marks = {}, {}, {}, {}
    for name, (step, setting) in [*candidates.items()]:
        try:
            with setting():
                start = time.perf_counter()
                # A compiler tries static sizes first, and graphs last.
                for batch in 3 * [*batches]:
                    results[name] = step(batch).detach().clone()
                torch.cuda.synchronize()
                first_seconds[name] = time.perf_counter() - start
                torch.cuda.reset_peak_memory_stats()
                step(batches[-1])
                peaks[name] = torch.cuda.max_memory_allocated()
            torch.testing.assert_close(results[name], results["eager"], rtol=tolerance, atol=0)
        except Exception as error:
            if not name.startswith("`torch.compile`"):
                raise
            # A peer that raises is left out. One whose result differs is timed, and marked.
            print(f"{name} fails on {title}: {type(error).__name__}: {str(error)[:200]}")
            if name in peaks:
                marks[name] = ", with a wrong result"
            else:
                del candidates[name]

    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(ROUNDS):
        for name, (step, setting) in candidates.items():
            with setting():
                step(batches[0])
                torch.cuda.synchronize()
                start = time.perf_counter()
                for batch in itertools.islice(itertools.cycle(batches), STEPS):
                    step(batch)
                torch.cuda.synchronize()
                samples[name].append((time.perf_counter() - start) / STEPS * 1e3)
    times = {name: statistics.median(own) for name, own in samples.items()}
    print_table(
        [title, "ms a step", "Times faster", "Warming up, seconds", "Peak memory ÷ eager's"],
        [
            [
                name + marks.get(name, ""),
                *(ms, times["eager"] / ms, first_seconds[name], peaks[name] / peaks["eager"]),
            ]
            for name, ms in times.items()
        ],
    )


def stepper(model: torch.nn.Module, loss_of: Loss) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns a forward and a backward, which give the loss and the last layer's gradient norm."""
    last = [*model.parameters()][-1]

    def step(tokens: torch.Tensor) -> torch.Tensor:
        model.zero_grad()
        (loss := loss_of(model, tokens)).backward()
        return torch.stack([loss.detach().float(), last.grad.float().norm()])

    return step


def replaying(
    step: Callable[[torch.Tensor], torch.Tensor], batch: torch.Tensor
) -> Candidate | None:
    """Returns None if the step waits for the GPU, which a capture does not allow."""
    static, side = batch.clone(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(static)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(static)
        except RuntimeError:
            return None
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step(static)
    return Candidate(lambda tokens: (static.copy_(tokens), graph.replay(), result)[-1])


def train(title: str, model: torch.nn.Module, loss_of: Loss, length: int) -> None:
    corpus.shorten_autotuning()
    for kind, shorter_by in LENGTHS.items():
        lengths = [length - tokens for tokens in shorter_by]
        batches = [*itertools.islice(models.batches(lengths), len(lengths))]
        step = stepper(model, loss_of)
        candidates = {"eager": Candidate(step), "`cl.patch`": Candidate(step, patched)}
        for mode in () if QUICK else ("default", "reduce-overhead"):
            compiled = torch.compile(model, mode=mode)
            candidates[f"`torch.compile`, {mode}"] = Candidate(stepper(compiled, loss_of))
        # The packed step copies its offsets from the host, which a graph would not do again.
        can_capture = kind == "fixed" and loss_of is not models.packed_gla_loss
        if can_capture and (graph := replaying(step, batches[0])):
            candidates["a static CUDA graph"] = graph
        compare(f"{title}, {kind} lengths", candidates, batches, tolerance=0.05)
        torch.compiler.reset()


class Idle(torch.autograd.Function):
    """Costs what torch's node for a Python function does, with the sum of the weight's parts."""

    @staticmethod
    def forward(ctx, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return grad, torch.empty_like(ctx.saved_tensors[1])


def norm() -> None:
    x, grad = (torch.randn(16, 1024, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    x, weight = x.requires_grad_(), torch.ones_like(x[0], requires_grad=True)

    def layers(function: Callable[..., torch.Tensor], *rest: object) -> Sequence[torch.Tensor]:
        y = functools.reduce(lambda y, _: function(y, *rest), range(32), x)
        return torch.autograd.grad(y, (x, weight), grad.clone())  # Liger overwrites it.

    apply = rms_norm.LigerRMSNormFunction.apply
    calls = {
        "eager": functools.partial(layers, apply, weight, 1e-6),
        "`cl.jit` of `apply`": functools.partial(layers, cl.jit(apply), weight, 1e-6),
        "torch's `rms_norm`": functools.partial(layers, torch.rms_norm, (1024,), weight, 1e-6),
        "a `Function` that launches nothing": functools.partial(layers, Idle.apply, weight),
    }
    corpus.assert_matches(calls["`cl.jit` of `apply`"](), calls["eager"](), exact=False)
    times = {name: t.sustained / 32 for name, t in timed(calls, calls=4, rounds=50).items()}
    rows = [[name, own, times["eager"] / own] for name, own in times.items()]
    print_table(["Liger's RMSNorm, forward and backward", "µs a layer", "Times faster"], rows)


@torch.no_grad()
def generating() -> None:
    @contextlib.contextmanager
    def by_hand() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for (module, name), function in jitted.items():
                stack.enter_context(mock.patch.object(module, name, function))
            yield

    def generate(tokens: torch.Tensor) -> torch.Tensor:
        counts = {"min_new_tokens": 16, "max_new_tokens": 16}
        mask = torch.ones_like(tokens)
        return model.generate(
            tokens, attention_mask=mask, do_sample=False, pad_token_id=0, **counts
        )

    inner = (rms_norm, "rms_norm_forward"), (rope, "rope_forward"), (swiglu, "swiglu_forward")
    model, jitted = models.llama().eval(), {each: cl.jit(getattr(*each)) for each in inner}
    settings = {"eager": contextlib.nullcontext, "`cl.patch`": patched, "jitted by hand": by_hand}
    candidates = {name: Candidate(generate, setting) for name, setting in settings.items()}
    compare("Llama, 16 new tokens", candidates, [next(models.batches([16]))], tolerance=0)


def gpu_bound() -> None:
    step = stepper(models.llama(width=2048, layers=16), models.llama_loss)
    candidates = {"eager": Candidate(step), "`cl.patch`": Candidate(step, patched)}
    compare("A large Llama", candidates, [next(models.batches([2048], rows=4))], tolerance=0.01)


PARTS = {
    "norm": norm,
    "llama": lambda: train("Llama", models.llama(), models.llama_loss, 128),
    "generating": generating,
    "gla": lambda: train("GLA", models.gla(), models.gla_loss, 256),
    "packed": lambda: train("Packed GLA", models.gla(), models.packed_gla_loss, 256),
    "gpu_bound": gpu_bound,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        torch.manual_seed(0)
        PARTS[part]()
