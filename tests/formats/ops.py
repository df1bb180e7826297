"""The library that the stored files beside this one were built from. They are never rebuilt.

cubin-launcher build ops.py --arch sm_90 --tuning tuning-1.json
objcopy --only-section .cubin_launcher build/ops/libops.so library-1.elf
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import cubin_launcher as cl

SOURCE = """
struct Pair { int first, second; };
__global__ void mix(const float* x, Pair pair, float factor, long long n, float* y) {
  y[blockIdx.x] = x[n] * factor + pair.second;
}
"""
mix = cl.cuda_kernel(SOURCE, "mix", cluster=2)


@triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], key=["n"])
@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x"])
def bump(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)


@triton.jit
def copy_tile(source, y):
    target = tl.make_tensor_descriptor(y, [16, 32], [32, 1], [16, 32])
    target.store([0, 0], source.load([0, 0]))


def mixed(x, factor):
    n, zeros, y = len(x), x.new_zeros(8), torch.empty_like(x)
    mix[2 * ((n + 3) // 4), 32](zeros, b"\1\0\0\0\2\0\0\0", math.sqrt(factor), n % 7, y)
    return y, {"rest": y[1:], "n": n, "mode": "fast"}


def bumped(x):
    bump[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, len(x))


def tile(x):
    y = torch.empty_like(x)
    copy_tile[(1,)](TensorDescriptor.from_tensor(x, [16, 32]), y)
    return y


vector = cl.TensorSpec((cl.Dim("n", min=16, max=4096, multiple_of=16),), "float32")
library = cl.Library("ops")
library.add("mixed", mixed, vector, float)
library.add("bumped", bumped, vector)
library.add("tile", tile, cl.TensorSpec((16, 32), "float32"))
