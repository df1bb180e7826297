"""The library that the C++ hosts call: Liger's RMSNorm, unchanged, and a CUDA kernel."""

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


rows = cl.Dim("rows", min=1, max=65536)
x, weight = cl.TensorSpec((rows, 1024), "float32"), cl.TensorSpec((1024,), "float32")

lib = cl.Library("ops")
lib.add("rms_norm", rms_norm_forward, x, weight, float, 0.0, "llama", None)
lib.add("sigmoid", sigmoid, x)
