"""GPU time of the built-in steps on 64 MiB, beside torch's own kernels."""

import functools
import re
import statistics
from collections.abc import Callable

import corpus
import torch
import triton.testing
from measure import print_table

import cubin_launcher as cl

Operation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

OPERATIONS: dict[str, Operation] = {
    "zeros_like(x)": lambda x, y: torch.zeros_like(x),
    "x.clone()": lambda x, y: x.clone(),
    "x.t().contiguous()": lambda x, y: x.t().contiguous(),
    "heads transposed, contiguous()": lambda x, y: (
        x.view(4, -1, 32, 128).transpose(1, 2).contiguous()
    ),
    "x[:, 1:].contiguous()": lambda x, y: x[:, 1:].contiguous(),
    "x.to(float16)": lambda x, y: x.to(torch.float16),
    "x * 0.5": lambda x, y: x * 0.5,
    "x + y": lambda x, y: x + y,
    "x / y": lambda x, y: x / y,
    "x - y[0]": lambda x, y: x - y[0],
    "x.sum()": lambda x, y: x.sum(),
    "x.sum(0)": lambda x, y: x.sum(0),
    "x.sum(1)": lambda x, y: x.sum(1),
    "x.view(4, -1).sum(0)": lambda x, y: x.view(4, -1).sum(0),
    "x.view(-1, 64).mean(1)": lambda x, y: x.view(-1, 64).mean(1),
    "x < y": lambda x, y: x < y,
    "x % y": lambda x, y: x % y,
    "x // y": lambda x, y: x // y,
    "x.maximum(y)": lambda x, y: x.maximum(y),
    "x.clamp(1.25, 1.75)": lambda x, y: x.clamp(1.25, 1.75),
    "where(x < y, x, y)": lambda x, y: torch.where(x < y, x, y),
    **{
        f"x.{name}()": lambda x, y, name=name: getattr(x, name)()
        for name in ("abs", "exp", "log", "sqrt", "rsqrt", "sigmoid")
    },
    "x.amax(1)": lambda x, y: x.amax(1),
    "x.amin(0)": lambda x, y: x.amin(0),
    "cat([x, y], 1)": lambda x, y: torch.cat([x, y], 1),
    "stack([x, y])": lambda x, y: torch.stack([x, y]),
    "pad(x, (1, 3))": lambda x, y: torch.nn.functional.pad(x, (1, 3)),
}
# Here `y` holds indices that suit either dimension of `x`.
OF_INTEGERS: dict[str, Operation] = {
    "arange(x.numel())": lambda x, y: torch.arange(x.numel(), dtype=x.dtype, device=x.device),
    "x // 7": lambda x, y: x // 7,
    "x % (y + 1)": lambda x, y: x % (y + 1),
    "x & y": lambda x, y: x & y,
    "x << 3": lambda x, y: x << 3,
    "x.cumsum(1)": lambda x, y: x.cumsum(1),
    "x.cumsum(0)": lambda x, y: x.cumsum(0),
    "x.view(-1).cumsum(0)": lambda x, y: x.view(-1).cumsum(0),
    "x[y[:, 0]]": lambda x, y: x[y[:, 0]],
    "x.index_select(1, y[0])": lambda x, y: x.index_select(1, y[0]),
    "x.gather(1, y)": lambda x, y: x.gather(1, y),
}
_INEXACT = re.compile("sum\\(|mean|exp|log|rsqrt|sigmoid|%|//")


def gpu_microseconds(calls: list[Callable[[], object]]) -> list[float]:
    """Medians of interleaved runs, by CUDA events, with the L2 cache cleared before each call."""
    bench = functools.partial(triton.testing.do_bench, warmup=2, rep=10, return_mode="median")
    rounds = [[bench(call) for call in calls] for _ in range(5)]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def inputs(dtype: torch.dtype) -> torch.Tensor:
    rows = 2**26 // dtype.itemsize // 4096
    if dtype.is_floating_point:
        return torch.rand(2, rows, 4096, device="cuda").to(dtype) + 1
    return torch.randint(min(rows, 4096), (2, rows, 4096), dtype=dtype, device="cuda")


def compare(operations: dict[str, Operation], *dtypes: torch.dtype) -> None:
    rows = []
    for name, eager in operations.items():
        row: list[object] = [f"`{name}`"]
        for dtype in dtypes:
            x, y = inputs(dtype)
            calls = [functools.partial(f, x, y) for f in (eager, cl.jit(eager, strict=True))]
            is_exact = not (dtype.is_floating_point and _INEXACT.search(name))
            corpus.assert_matches(calls[1](), calls[0](), exact=is_exact)
            theirs, ours = gpu_microseconds(calls)
            row += [theirs, ours / theirs]
        rows.append(row)
    names = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    columns = (title for name in names for title in (f"{name}: torch µs", "Ours ÷ torch"))
    print_table(["Operation", *columns], rows)


def main() -> None:
    compare(OPERATIONS, torch.float32, torch.bfloat16)
    compare(OF_INTEGERS, torch.int32, torch.int64)


if __name__ == "__main__":
    main()
