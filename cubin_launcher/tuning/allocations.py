"""Finding the allocation around an address. A kernel may use all of it, not only its view."""

import bisect
from typing import Any

import torch

from ..shim.loader import native


class Untunable(Exception):
    """Trial launches could not be kept from the caller's memory. The message says why."""


def torch_segments(ordinal: int) -> list[dict[str, Any]]:
    """The memory that torch's own allocator has from the driver, and the blocks made of it."""
    if torch.cuda.get_allocator_backend() != "native":
        return []
    return [segment for segment in torch.cuda.memory_snapshot() if segment["device"] == ordinal]


class Allocations:
    """Those that are alive now, as ranges of addresses."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        blocks = (block for segment in torch_segments(ordinal) for block in segment["blocks"])
        self._blocks = sorted(
            (block["address"], block["size"], block["state"] == "active_allocated")
            for block in blocks
        )

    def around(self, address: int) -> range | None:
        """The driver knows only the large segments that torch divides, so torch is asked first."""
        if index := bisect.bisect(self._blocks, address, key=lambda block: block[0]):
            start, size, is_alive = self._blocks[index - 1]
            if address < start + size:
                return range(start, start + size) if is_alive else None
        if not 0 < address < 2**63:
            return None
        if (found := native().ffi.describe_allocation(address, self._ordinal)) is None:
            return None
        start, size, ordinal, _ = found
        if ordinal != self._ordinal:
            raise Untunable(f"it reaches memory of cuda:{ordinal}")
        return range(start, start + size)

    def covering(self, span: range) -> range:
        """`span`, widened to whole allocations at both ends."""
        first, last = (self.around(address) or span for address in (span[0], span[-1]))
        return range(first.start, last.stop)
