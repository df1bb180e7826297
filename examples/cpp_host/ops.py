"""What the C++ hosts call: Liger's RMSNorm, unchanged, a CUDA kernel, and torch code."""

import enum

import torch
from liger_kernel.ops.rms_norm import rms_norm_forward

import cubin_launcher as cl

SOURCE = """
__global__ void sigmoid(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 1 / (1 + expf(-x[i]));
}
"""
kernel = cl.cuda_kernel(SOURCE, "sigmoid")


def sigmoid(x):
    y = torch.empty_like(x)
    kernel[(x.numel() + 255) // 256, 256](x, y, x.numel())
    return y


class Activation(enum.Enum):
    RELU = enum.auto()
    ABS = enum.auto()


def activated(x, activation, bias):
    x = x if bias is None else x + bias
    return x.clamp(min=0) if activation is Activation.RELU else x.abs()


rows = cl.Dim("rows", min=1, max=65536)
x, weight = cl.TensorSpec((rows, 1024), "float32"), cl.TensorSpec((1024,), "float32")

lib = cl.Library("ops")
lib.add("rms_norm", rms_norm_forward, x, weight, float, 0.0, "llama", None)
lib.add("sigmoid", sigmoid, x)

step = cl.Dim("step", min=128, max=4096, multiple_of=16)
columns = cl.TensorSpec((rows, 64), "float32", strides=(step, 1))
lib.add("activated", activated, columns, Activation, cl.TensorSpec((64,), "float32", optional=True))
