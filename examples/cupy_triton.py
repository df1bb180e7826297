"""A Triton kernel on CuPy arrays: CuPy's stream and memory pool, and a CuPy array back."""

import torch
import triton
import triton.language as tl

import cubin_launcher as cl


@triton.jit
def gelu_kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i, mask=i < n)
    tl.store(y + i, values * tl.sigmoid(1.702 * values), mask=i < n)


@cl.jit
def gelu(x):
    y = torch.empty_like(x)  # torch only describes the result; the caller's framework makes it.
    gelu_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y


cl.set_build_dir("build")

if torch.cuda.is_available():
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.linspace(-4, 4, 10_000, dtype=cupy.float32)
        y = gelu(x)
        cupy.testing.assert_allclose(y, x / (1 + cupy.exp(-1.702 * x)), rtol=1e-5)
    print(f"the result is a {type(y).__module__}.{type(y).__name__}, and matches CuPy's own")
else:
    print("built", gelu.compile("sm_90", cl.TensorSpec((10_000,), "float32"))[0].path)
    print("The launch needs an NVIDIA GPU, and torch sees none here.")
