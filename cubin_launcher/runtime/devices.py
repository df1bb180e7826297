"""The GPU that a plan is made for: a real one, or a stand-in for a named architecture."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from ..errors import DriverError
from ..kernels.arch import parse_arch
from . import torch_api
from .shim import native


@dataclass(frozen=True)
class Device:
    ordinal: int
    capability: int
    name: str
    multiprocessors: int
    max_shared_bytes: int
    is_stand_in: bool = False


# The best-known GPU of each architecture: name, multiprocessors, shared memory per block in KiB.
_TYPICAL = {
    75: ("Tesla T4", 40, 64),
    80: ("NVIDIA A100", 108, 163),
    86: ("NVIDIA A10", 72, 99),
    89: ("NVIDIA L40S", 142, 99),
    90: ("NVIDIA H100", 132, 227),
    100: ("NVIDIA B200", 148, 227),
    120: ("NVIDIA GeForce RTX 5090", 170, 99),
}

# The fewest and the most multiprocessors of each architecture's GPUs, MIG slices aside.
_MULTIPROCESSORS = {
    75: (14, 72),
    80: (56, 124),
    86: (16, 84),
    89: (20, 142),
    90: (60, 144),
    100: (132, 160),
    120: (20, 192),
}


@functools.cache
def real_device(ordinal: int) -> Device:
    return Device(ordinal, *native().describe_device(ordinal))


def capability_of(arch: object, function: str) -> int:
    """Of a named architecture, or of the current GPU for None."""
    return _current().capability if arch is None else parse_arch(arch, f"{function}.compile")


def _current() -> Device:
    ordinal = torch.cuda.current_device() if torch_api.has_cuda() else native().current_device()
    return real_device(ordinal)


def current_or_stand_in() -> Device:
    try:
        return _current()
    except DriverError:
        return stand_in(90)


def device_for_example(ordinal: int) -> Device:
    """A compiler asks for shapes even on a machine with no GPU, where a stand-in answers."""
    try:
        return real_device(ordinal)
    except DriverError:
        return stand_in(90)


def _nearest_known(capability: int) -> int:
    return max((known for known in _TYPICAL if known <= capability), default=min(_TYPICAL))


def multiprocessor_range(capability: int) -> tuple[int, int]:
    return _MULTIPROCESSORS[_nearest_known(capability)]


def stand_in(capability: int) -> Device:
    name, multiprocessors, shared_kib = _TYPICAL[_nearest_known(capability)]
    return Device(0, capability, name, multiprocessors, shared_kib * 1024, is_stand_in=True)
