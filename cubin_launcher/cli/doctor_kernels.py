"""The Triton kernel and the CUDA kernel that `doctor` compiles and launches."""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ..callables.cuda_kernel import cuda_kernel
from ..callables.function import jit
from ..callables.triton_kernel import triton_kernel
from ..compat.tvm_ffi_api import tvm_ffi
from ..errors import Error
from ..specs import TensorSpec

_COUNT, _BLOCK, _BLOCKS = 1000, 256, 4

_SOURCE = """
__global__ void twice(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 2 * x[i];
}
"""


@triton.jit
def _twice_kernel(x, y, n, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


def _twice(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    _twice_kernel[(triton.cdiv(x.numel(), _BLOCK),)](x, y, x.numel(), BLOCK=_BLOCK)
    return y


def compile_triton() -> None:
    spec = TensorSpec((_COUNT,), "float32")
    triton_kernel(_twice_kernel).compile("sm_90", spec, spec, _COUNT, BLOCK=_BLOCK)
    jit(_twice).compile("sm_90", spec)


def compile_cuda() -> None:
    cuda_kernel(_SOURCE, "twice").compile("sm_90")


def launch_all() -> None:
    """Launches in each of the quick start's ways on torch's GPU. Raises if a result is wrong."""
    direct, share = triton_kernel(_twice_kernel)[(_BLOCKS,)], tvm_ffi.from_dlpack
    ways: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
        "a traced wrapper": lambda x, y: y.copy_(jit(_twice)(x)),
        "a Triton kernel": lambda x, y: direct(x, y, _COUNT, BLOCK=_BLOCK),
        "a tvm-ffi function": lambda x, y: direct.ffi(share(x), share(y), _COUNT, _BLOCK),
        "a CUDA kernel": lambda x, y: cuda_kernel(_SOURCE, "twice")[_BLOCKS, _BLOCK](x, y, _COUNT),
    }
    wrong = []
    # Each way gets its own values, so that what an earlier one left cannot pass for a result.
    for first, (way, launch) in enumerate(ways.items(), 1):
        values = range(first, first + _COUNT)
        x = torch.tensor(values, dtype=torch.float32, device="cuda")
        launch(x, y := torch.zeros_like(x))
        if y.tolist() != [2 * value for value in values]:
            wrong.append(way)
    if wrong:
        raise Error(
            f"wrong results from {', '.join(wrong)}; do not use the package here until you have "
            "found the cause, such as a faulty driver or GPU"
        )
