"""Kernels and wrappers that several test files use."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

import cubin_launcher as cl

SAXPY = """
extern "C" __global__ void saxpy(float a, const float* __restrict__ x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
"""

SIGMOID = """
__global__ void sigmoid(const float* x, int n, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 1.0f / (1.0f + expf(-x[i]));
}
"""
_sigmoid = cl.cuda_kernel(SIGMOID, "sigmoid")

# It computes nothing. A test looks at what it was given.
note = cl.cuda_kernel(
    "__global__ void note(float* x, long n, double value) {}", "note", strided=["x"]
)


def sigmoid(x):
    y = torch.empty_like(x)
    _sigmoid[(x.numel() + 255) // 256, 256](x, x.numel(), y)
    return y


@triton.jit
def scale(x, y, factor, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


def scaled(x, factor=2.0):
    y = torch.empty_like(x)
    scale[(triton.cdiv(x.numel(), 256),)](x, y, factor, x.numel(), BLOCK=256)
    return y


def uncompiled_wrapper():
    """sigmoid(factor * x), by kernels that no other test has used."""
    first, second = triton.jit(scale.fn), cl.cuda_kernel(SIGMOID, "sigmoid")

    def wrapper(x, factor):
        y, z, blocks = torch.empty_like(x), torch.empty_like(x), triton.cdiv(len(x), 256)
        first[(blocks,)](x, y, factor, len(x), BLOCK=256)
        second[blocks, 256](y, len(x), z)
        return z

    return wrapper


@triton.jit
def increment(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)


@triton.jit
def store_floats(out, half: tl.float16, brain: tl.bfloat16, single, double: tl.float64):
    tl.store(out, half.to(tl.float64))
    tl.store(out + 1, brain.to(tl.float64))
    tl.store(out + 2, single.to(tl.float64))
    tl.store(out + 3, double)


@triton.jit
def interleaved(out, absent, n, FLAG: tl.constexpr, m, flag, last):
    tl.store(out, n)
    tl.store(out + 1, m + FLAG)
    tl.store(out + 2, flag)
    tl.store(out + 3, last)


@triton.jit
def negated(value):
    return -value


@triton.jit
def featureful(pointers, sizes, MODE: tl.constexpr, DTYPE: tl.constexpr, FUNCTION: tl.constexpr):
    i = tl.arange(0, 64)
    mask = i < sizes[0] * sizes[1][0]
    value = FUNCTION(tl.load(pointers[0] + i, mask=mask).to(DTYPE))
    if MODE == "double":
        value *= 2
    tl.store(pointers[1] + i, value, mask=mask)


@triton.jit
def copy_tiles(source, target):
    at = [tl.program_id(0) * source.block_shape[0], 0]
    target.store(at, source.load(at) + 1)


def add_one_with_host_descriptors(x):
    y = torch.empty_like(x)
    descriptors = [TensorDescriptor.from_tensor(t, [16, 32]) for t in (x, y)]
    copy_tiles[(triton.cdiv(x.shape[0], 16),)](*descriptors)
    return y


@triton.jit
def copy_tiles_described_on_device(x, y, rows):
    source = tl.make_tensor_descriptor(x, [rows, 32], [32, 1], [16, 32])
    target = tl.make_tensor_descriptor(y, [rows, 32], [32, 1], [16, 32])
    at = [tl.program_id(0) * 16, 0]
    target.store(at, source.load(at) + 1)


def add_one_with_device_descriptors(x):
    y = torch.empty_like(x)
    copy_tiles_described_on_device[(triton.cdiv(x.shape[0], 16),)](x, y, x.shape[0])
    return y


@gluon.jit
def gluon_double(x, y, n, LAYOUT: gl.constexpr):
    i = gl.program_id(0) * 128 + gl.arange(0, 128, layout=LAYOUT)
    gl.store(y + i, gl.load(x + i, mask=i < n) * 2, mask=i < n)


GLUON_LAYOUT = gl.BlockedLayout([1], [32], [4], [0])


@torch.library.triton_op("cubin_launcher_tests::increment", mutates_args={"x"})
def increment_op(x: torch.Tensor) -> None:
    torch.library.wrap_triton(increment)[(triton.cdiv(x.numel(), 128),)](x, x.numel(), 128)


def block_configs(*blocks, **options):
    return [triton.Config({"BLOCK": block}, **options) for block in blocks]


def blocks_for(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def with_views(x, factor):
    """Every kind of result: fresh, a second view, part of a buffer, views of an input, numbers."""
    y, padded = scaled(x, factor), scaled(x)
    numbers = {"block": triton.next_power_of_2(x.shape[1]), "half": factor / 2, "mode": "fast"}
    return y, y.t(), padded[1:], x.view(-1), x[1:, 1:].view(torch.int32), numbers, None


def bumped(x):
    increment[(triton.cdiv(x.numel(), 128),)](x, x.numel(), 128)


def in_place_if_short(x):
    """Like Liger's rope: which inputs it writes depends on the size."""
    y = x if x.numel() < 8 else x.clone()
    bumped(y)
    return y
