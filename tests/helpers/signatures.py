"""A wrapper with every kind of parameter, whose one launch shows what it was given."""

import enum
from typing import Literal

import torch
from sample_kernels import note

import cubin_launcher as cl


class Mode(enum.Enum):
    FAST = "quick"
    SAFE = 7


class Level(enum.IntEnum):
    LOW = 3
    HIGH = 5


rows = cl.Dim("rows", max=64)
step = cl.Dim("step", min=32, max=256, multiple_of=16)
STRIDED = cl.TensorSpec((rows, 32), "float32", strides=(step, 1))
BIAS = cl.TensorSpec((32,), "float32", optional=True)


def chosen(x, causal, kind, mode, bias=None):
    """Sends x's stride, and one digit for each other parameter."""
    assert type(causal) is bool
    digits = 1000 * causal + 100 * ("sum", "mean").index(kind) + 10 * (mode is Mode.SAFE)
    note[1, 1](x.new_empty(1), x.stride(0), digits + (bias is not None))
    return torch.empty(len(x) + causal, device=x.device)


def library_of_choices(bias=BIAS):
    library = cl.Library("ops")
    library.add("f", chosen, STRIDED, bool, Literal["sum", "mean"], Mode, bias)
    return library


def sent(driver):
    """The integer and the float of the last launch of `note`."""
    return (*driver.launches[-1].unpack("Qqd")[1:],)
