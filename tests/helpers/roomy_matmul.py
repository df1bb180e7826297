"""A wrapper that tries a kernel with too many stages first, as some packages do."""

import torch
import triton
import triton.language as tl


@triton.jit
def square_kernel(x, y, n):
    rows = 64 * tl.program_id(0) + tl.arange(0, 64)
    columns = 64 * tl.program_id(1) + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, n, 64):
        inner = start + tl.arange(0, 64)
        left = tl.load(x + rows[:, None] * n + inner)
        total += tl.dot(left, tl.load(x + inner[:, None] * n + columns))
    tl.store(y + rows[:, None] * n + columns, total)


def square(x):
    y, grid = torch.empty_like(x), (len(x) // 64,) * 2
    try:
        square_kernel[grid](x, y, len(x), num_stages=20)
    except triton.OutOfResources:
        square_kernel[grid](x, y, len(x), num_stages=2)
    return y
