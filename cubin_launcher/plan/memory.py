"""Placing a plan's buffers. Temporaries whose lifetimes do not overlap share a workspace region."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..dtypes import BYTE
from ..symbolic.expr import Expr, const
from ..symbolic.numbers import Int, cdiv, expr_of, larger, number, peek
from .plan import Buffer, Layout, Memory, value_expr
from .views import Storage, View

# The unit of torch's allocator, so that the budget counts as eager's peak does.
_GRANULE = 512


@dataclass
class _Region:
    bytes: Int
    members: list[Storage] = field(default_factory=list)


def _rounded(storage: Storage) -> Int:
    return cdiv(storage.bytes, _GRANULE) * _GRANULE


def place(
    steps: Sequence[Collection[Storage]],
    results: Mapping[Storage, View],
    eager_peak: Collection[Storage],
) -> Memory:
    """Places the buffers. `steps` has the storages that each step uses, `results` the layout of
    each buffer of the result, and `eager_peak` the buffers that eager holds at its peak."""
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for index, storages in enumerate(steps):
        for storage in storages:
            if storage.argument is None:
                first.setdefault(storage, index)
                last[storage] = index

    buffers = [
        Buffer(storage, Layout.of(view), value_expr(storage.bytes), first.get(storage), None, None)
        for storage, view in results.items()
    ]
    temporaries = [storage for storage in first if storage not in results]
    if not temporaries:
        return Memory(tuple(buffers))

    offset = 0
    for region in _share(temporaries, first, last):
        for storage in region.members:
            size, start = value_expr(storage.bytes), value_expr(offset)
            layout = Layout(BYTE, (size,), (const(1),))
            buffers.append(Buffer(storage, layout, size, first[storage], last[storage], start))
        offset += region.bytes
    budget = sum(_rounded(storage) for storage in eager_peak if storage not in results)
    budget -= sum(_rounded(storage) for storage in results if storage not in eager_peak)
    return Memory(tuple(buffers), value_expr(offset), value_expr(budget))


def _share(
    temporaries: list[Storage], first: Mapping[Storage, int], last: Mapping[Storage, int]
) -> list[_Region]:
    """Groups temporaries by the traced call's sizes. In any call a region fits all its members."""
    regions: list[_Region] = []
    freed_after: dict[int, list[int]] = defaultdict(list)  # The regions that each step frees.
    free: dict[Expr, list[int]] = defaultdict(list)  # For each size, a heap of free regions.
    step = 0
    for storage in temporaries:
        for index in (i for done in range(step, first[storage]) for i in freed_after.pop(done, ())):
            heapq.heappush(free[expr_of(regions[index].bytes)], index)
        step, size = first[storage], _rounded(storage)
        if free:
            nearest = expr_of(size)
            if nearest not in free:
                nearest = min(
                    free, key=lambda own: (abs(peek(number(own)) - peek(size)), free[own][0])
                )
            index = heapq.heappop(free[nearest])
            if not free[nearest]:
                del free[nearest]
        else:
            index = len(regions)
            regions.append(_Region(size))
        regions[index].bytes = larger(regions[index].bytes, size)
        regions[index].members.append(storage)
        freed_after[last[storage]].append(index)
    return regions
