"""Finding the allocation around an address. A kernel may use all of it, not only its view."""

import bisect
import operator
from typing import Any

import torch

from ..shim.loader import native


class Untunable(Exception):
    """Trial launches could not be kept from the caller's memory. The message says why."""


def torch_segments(ordinal: int) -> list[dict[str, Any]]:
    """Returns the segments that torch's own allocator has from the driver, with their blocks."""
    if torch.cuda.get_allocator_backend() != "native":
        return []
    return [segment for segment in torch.cuda.memory_snapshot() if segment["device"] == ordinal]


class Allocations:
    """The allocations that are alive now on one GPU, as ranges of addresses."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        blocks = (block for segment in torch_segments(ordinal) for block in segment["blocks"])
        self._blocks = sorted(map(operator.itemgetter("address", "size", "state"), blocks))

    def around(self, address: int) -> range | None:
        """Returns the allocation at `address`. Asks torch first: the driver sees only segments."""
        if index := bisect.bisect(self._blocks, address, key=lambda block: block[0]):
            start, size, state = self._blocks[index - 1]
            if address < start + size:
                return range(start, start + size) if state == "active_allocated" else None
        if not 0 < address < 2**63:
            return None
        if (found := native().ffi.describe_allocation(address, self._ordinal)) is None:
            return None
        start, size, ordinal, _ = found
        if ordinal != self._ordinal:
            raise Untunable(f"it reaches memory of cuda:{ordinal}")
        return range(start, start + size)

    def covering(self, span: range) -> range:
        """Returns `span`, widened to whole allocations at both ends."""
        first, last = (self.around(address) or span for address in (span[0], span[-1]))
        return range(first.start, last.stop)
