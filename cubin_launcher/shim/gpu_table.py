"""What is known of each architecture without a GPU to ask.

Shared memory and registers follow CCCL's cuda/__device/arch_traits.h, to which a test holds them.
"""

from typing import NamedTuple

DEFAULT_SHARED_BYTES = 48 * 1024  # A block may use this much on every GPU.
REGISTERS_PER_MULTIPROCESSOR = 65536

_SHARED_KIB_PER_MULTIPROCESSOR = {
    **dict.fromkeys((50, 53, 60, 62, 75), 64),
    **dict.fromkeys((52, 61, 70), 96),
    **dict.fromkeys((86, 88, 89, 120, 121), 100),
    **dict.fromkeys((80, 87), 164),
    **dict.fromkeys((90, 100, 103, 107, 110), 228),
}


class Models(NamedTuple):
    """The GPUs of one architecture, by their numbers of multiprocessors."""

    typical: str
    typical_count: int
    fewest: int
    most: int
    fewest_in_slice: int | None = None  # A lower bound, where MIG can cut a GPU up.


MODELS = {
    70: Models("Tesla V100", 80, 80, 84),
    75: Models("Tesla T4", 40, 14, 72),
    80: Models("NVIDIA A100", 108, 56, 124, 14),
    86: Models("NVIDIA A10", 72, 16, 84),
    87: Models("Orin", 16, 4, 16),
    89: Models("NVIDIA L40S", 142, 20, 142),
    90: Models("NVIDIA H100", 132, 60, 144, 8),
    100: Models("NVIDIA B200", 148, 132, 160, 16),
    103: Models("NVIDIA B300", 148, 132, 160, 16),
    107: Models("NVIDIA Rubin", 224, 160, 224, 16),
    110: Models("NVIDIA Thor", 20, 12, 20, 4),
    120: Models("NVIDIA GeForce RTX 5090", 170, 20, 192, 16),
    121: Models("NVIDIA GB10", 48, 16, 48),
}


def reserved_shared_bytes(capability: int) -> int:
    """Returns how much shared memory the driver keeps for itself in each block."""
    return 1024 if capability >= 80 else 0


def max_shared_bytes(capability: int) -> int | None:
    """Returns the most shared memory that a block can opt in to, or None for an unlisted GPU."""
    if (kib := _SHARED_KIB_PER_MULTIPROCESSOR.get(capability)) is None:
        return None
    can_opt_in = capability >= 70
    return kib * 1024 - reserved_shared_bytes(capability) if can_opt_in else DEFAULT_SHARED_BYTES


def shared_bytes_per_multiprocessor(capability: int, per_block: int) -> int:
    """Returns the table's figure, or else derives one from the driver's limit `per_block`."""
    kib = _SHARED_KIB_PER_MULTIPROCESSOR.get(capability)
    return kib * 1024 if kib else per_block + reserved_shared_bytes(capability)


def residents_per_multiprocessor(capability: int) -> tuple[int, int]:
    """Returns how many threads and how many blocks one multiprocessor can run at once."""
    if capability in (75, 107):
        return 1024, 16
    if capability in (86, 87, 88):
        return 1536, 16
    return (1536, 24) if capability == 89 or capability >= 110 else (2048, 32)


def registers_per_block(capability: int) -> int:
    return REGISTERS_PER_MULTIPROCESSOR // (2 if capability in (53, 62) else 1)
