"""The library that library-2.elf was built from. It is never rebuilt.

cubin-launcher build ops_2.py --arch sm_90
objcopy --only-section .cubin_launcher build/ops/libops.so library-2.elf
"""

import enum
from typing import Literal

import torch

import cubin_launcher as cl

note = cl.cuda_kernel("__global__ void note(const int* x, long a, long b, long c) {}", "note")
Mode = enum.Enum("Mode", {"FAST": "quick"})


def noted(starts, x, flag, mode, dtype, bias):
    note[1, 1](starts, x.stride(0), 2 * flag + (bias is not None), len(mode.value))
    return x.new_empty(len(starts) - 1, dtype=dtype)


batch, step = cl.Dim("batch", max=8), cl.Dim("step", min=4, max=64, multiple_of=4)
library = cl.Library("ops")
library.add(
    "noted",
    noted,
    cl.TensorSpec((batch + 1,), "int32"),
    cl.TensorSpec((2 * batch, 4), "float32", strides=(step, 1)),
    bool,
    Mode,
    Literal[torch.int8],
    cl.TensorSpec((4,), "float32", optional=True),
)
