"""The GPU that a plan is made for: a real one, or a stand-in for a named architecture."""

import contextlib
import functools
import itertools
from dataclasses import dataclass, replace

import torch

from ..compat import torch_api
from ..errors import DriverError, Error
from ..kernels.arch import parse_arch
from .gpu_table import DEFAULT_SHARED_BYTES, MODELS, max_shared_bytes
from .loader import native

SHARED_MEMORY, MULTIPROCESSORS = "shared memory", "number of multiprocessors"

# If no model of an architecture is known, a library covers GPUs with up to this many.
_MOST_MULTIPROCESSORS = 256


@dataclass(frozen=True)
class Device:
    ordinal: int
    capability: int
    name: str
    multiprocessors: int
    max_shared_bytes: int
    is_stand_in: bool = False
    # The properties that a stand-in does not know. Their fields hold the least that any GPU has.
    unknown: frozenset[str] = frozenset()

    def require(self, what: str) -> None:
        """Raises unless `what` is known."""
        if what in self.unknown:
            other = ", or build a library with multiprocessors=" * (what == MULTIPROCESSORS)
            raise Error(
                f"the {what} of sm_{self.capability} is needed here, and this release does not "
                f"know it; run this on a machine with such a GPU{other}, or upgrade cubin_launcher"
            )


@functools.cache
def real_device(ordinal: int) -> Device:
    return Device(ordinal, *native().describe_device(ordinal))


def capability_of(arch: object, function: str) -> int:
    """Returns the compute capability that `arch` names, or the current GPU's if it is None."""
    return current().capability if arch is None else parse_arch(arch, f"{function}.compile")


def current() -> Device:
    ordinal = torch.cuda.current_device() if torch_api.has_cuda() else native().current_device()
    return real_device(ordinal)


def device_for_example(ordinal: int | None) -> Device:
    """Returns that GPU, or else a stand-in, since a compiler asks for shapes even with no GPU."""
    try:
        return current() if ordinal is None else real_device(ordinal)
    except DriverError:
        return stand_in(90)


def stand_in(capability: int) -> Device:
    """Describes a GPU from the table, or else from a local one. The rest is marked unknown."""
    models, shared_bytes = MODELS.get(capability), max_shared_bytes(capability)
    if models and shared_bytes:
        return Device(0, capability, models.typical, models.typical_count, shared_bytes, True)
    if gpu := find_gpu(capability):
        return replace(gpu, ordinal=0, is_stand_in=True)
    unknown = frozenset([MULTIPROCESSORS] if shared_bytes else [MULTIPROCESSORS, SHARED_MEMORY])
    shared_bytes = shared_bytes or DEFAULT_SHARED_BYTES
    return Device(0, capability, f"NVIDIA sm_{capability}", 1, shared_bytes, True, unknown)


def find_gpu(capability: int) -> Device | None:
    gpus = map(real_device, itertools.count())
    with contextlib.suppress(DriverError, ValueError):  # There is no further GPU.
        return next(gpu for gpu in gpus if gpu.capability == capability)
    return None


def multiprocessor_range(capability: int) -> tuple[int, int]:
    """Returns the fewest and most multiprocessors of the architecture's GPUs and MIG slices."""
    if models := MODELS.get(capability):
        return models.fewest_in_slice or models.fewest, models.most
    return 1, max(_MOST_MULTIPROCESSORS, stand_in(capability).multiprocessors)


def whole_gpu_range(device: Device) -> tuple[int, int]:
    """Returns the fewest and most multiprocessors that a library for this stand-in must serve."""
    if models := MODELS.get(device.capability):
        return models.fewest, models.most
    if MULTIPROCESSORS in device.unknown:
        return multiprocessor_range(device.capability)
    return device.multiprocessors, device.multiprocessors
