"""The memory on which an autotuner's configs are tried, so that the caller sees none of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from ..compat import torch_api
from ..symbolic.expr import BUFFER_ALIGNMENT

_ROW_BYTES = 256  # Changes are looked for, and undone, in pieces of this size.


class Region(NamedTuple):
    """Two tensors of bytes: what trials write, and what it held before them."""

    working: torch.Tensor
    before: torch.Tensor


class TrialMemory:
    """Copies `spans` of the caller's memory, and trials run on the copies. With `in_place` they run
    on the caller's memory, which is restored from the copies when the context ends."""

    def __init__(self, ordinal: int, spans: Iterable[range], *, in_place: bool) -> None:
        self._ordinal, self._is_in_place = ordinal, in_place
        self._regions: dict[range, Region] = {}
        if in_place:  # What other streams have still to write must be in the copies.
            torch.cuda.synchronize(ordinal)
        merged = _merged(spans)
        for span in merged:
            real = torch_api.bytes_at(span.start, len(span), ordinal)
            copy = _aligned_copy(real)
            if in_place and any(copy.data_ptr() in other for other in merged):
                copy = real.cpu()  # The span is a whole memory pool, from which torch allocates.
            self._regions[span] = Region(real, copy) if in_place else Region(copy, real)
        self.regions = list(self._regions.values())

    def __enter__(self) -> TrialMemory:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_in_place:
            for working, before in self.regions:
                working.copy_(before)
            torch.cuda.synchronize(self._ordinal)

    def covers(self, address: int) -> bool:
        return any(address in span for span in self._regions)

    def bytes_from(self, address: int, stop: int) -> torch.Tensor:
        """Returns the bytes that a trial must use for the caller's between these addresses."""
        if stop <= address:
            return torch_api.empty((0,), (1,), torch.uint8, self._ordinal)
        for span, region in self._regions.items():
            if address in span and stop <= span.stop:
                return region.working[address - span.start :]
        return torch_api.bytes_at(address, stop - address, self._ordinal)


def _merged(spans: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def _aligned_copy(data: torch.Tensor) -> torch.Tensor:
    """Copies `data` to an address with the same alignment, so that the same CUBIN suits both."""
    skew = data.data_ptr() % BUFFER_ALIGNMENT
    whole_words = (skew + len(data) + 15) // 16 * 16  # This lets it be viewed as any dtype.
    return data.new_empty(whole_words)[skew : skew + len(data)].copy_(data)


def repeatable(launch: Callable[[], object], regions: Sequence[Region]) -> Callable[[], None]:
    """Returns a function that runs `launch` and undoes it, so each trial sees what the real launch
    will. Otherwise a kernel that appends to a list or advances an index would run out of bounds."""
    undoings: list[Callable[[], object]] | None = None

    def run() -> None:
        nonlocal undoings
        if undoings is None:
            for working, before in regions:
                working.copy_(before)
        launch()
        if undoings is None:
            undoings = [undo for undo in map(_undoing, regions) if undo is not None]
        for undo in undoings:
            undo()

    return run


def _undoing(region: Region) -> Callable[[], object] | None:
    """Returns a function that undoes only what changed, as a full copy would drown the timing."""
    working, before = region.working, region.before.to(region.working.device)
    width = math.gcd(len(working), _ROW_BYTES)
    offsets = (tensor.storage_offset() | tensor.data_ptr() for tensor in (working, before))
    word = torch.int64 if math.gcd(width, *offsets) % 8 == 0 else torch.uint8
    rows, old_rows = (x.view(word).view(-1, width // word.itemsize) for x in (working, before))
    changed = (rows != old_rows).any(1).nonzero().flatten()
    if len(changed) == 0:
        return None
    if 4 * len(changed) > len(rows):
        return lambda: working.copy_(before)
    saved = old_rows[changed]
    return lambda: rows.index_copy_(0, changed, saved)
