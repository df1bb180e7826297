"""Random calls in the ranges that examples/serving declares."""

import random

import torch
from processes import ROOT

DEFINITION = ROOT / "examples" / "serving" / "serving_ops.py"


def calls(count, device, most_rows=1024):
    """Yields each export's name and arguments. The first two rounds are at the ends of a range."""
    rng = random.Random(0)
    for turn in range(count):
        torch.manual_seed(turn)
        rows = (1, most_rows)[turn] if turn < 2 else rng.randint(1, most_rows)
        batch, page_count = min(rows, 256), rng.randint(1, 40)
        cache = torch.randn(page_count, rng.choice([2, 3, 16]), 16, 4, 64, device=device).half()
        starts = torch.randint(1, 4, (batch + 1,), device=device).cumsum(0, dtype=torch.int32)
        pages = torch.randint(page_count, (3 * batch + 3,), device=device, dtype=torch.int32)
        q, sinks = torch.randn(batch, 4, 64, device=device).half(), torch.randn(4, device=device)
        yield "paged_attention", (q, cache[:, 0], cache[:, 1], pages, starts, *[sinks][: turn % 2])

        logits = torch.randn(rows, rng.randint(32, 128), device=device)[:, -32:]
        yield "route", (logits, rng.choice([2, 4]), rng.random() < 0.5)
        yield "quantize", (torch.randn(rows, 64 * rng.randint(1, 16), device=device).half(),)
