"""A wrapper whose plans and kernels depend on its sizes, its ranges, and random calls in them."""

import random
from typing import Literal

import torch
import triton
import triton.language as tl

import cubin_launcher as cl


def _add_bias(x, bias, y, factor, step, width, shift, SQUARE: tl.constexpr, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * step + i, mask=i < width) * factor + shift
    if bias is not None:
        values += tl.load(bias + i, mask=i < width)
    tl.store(y + row * width + i, values * values if SQUARE else values, mask=i < width)


def uncompiled_wrapper():
    kernel = triton.jit(_add_bias)

    def add_bias(x, bias, factor, shift=0, *, mode="plain"):
        (rows, width), y = x.shape, x.new_empty(x.shape)
        block, warps = max(triton.next_power_of_2(width), 64), 8 if rows > 32 else 4
        given = x, bias, y, factor, x.stride(0), width, shift
        kernel[(rows,)](*given, mode == "square", block, num_warps=warps)
        return y

    return add_bias


def warm(function, arch=None):
    rows, width = cl.Dim("rows", max=64), cl.Dim("width", min=16, max=128, multiple_of=16)
    x = cl.TensorSpec((rows, width), "float32", strides=(width + cl.Dim("gap", min=0, max=8), 1))
    bias = cl.TensorSpec((width,), "float32", optional=True)
    return function.compile(arch, x, bias, float, 0, mode=Literal["plain", "square"])


def calls(count, memory):
    """Yields arguments and keywords. `memory` has 10,000 floats. Some tensors are not aligned."""
    rng = random.Random(0)
    for _ in range(count):
        rows, width = rng.choice([1, 64, rng.randint(1, 64)]), 16 * rng.randint(1, 8)
        x = torch.as_strided(
            memory, (rows, width), (width + rng.randint(0, 8), 1), rng.randint(0, 4)
        )
        bias = rng.choice([None, memory[4:][:width], memory[1:][:width]])
        yield (x, bias, rng.uniform(-2, 2), 0), {"mode": rng.choice(["plain", "square"])}
