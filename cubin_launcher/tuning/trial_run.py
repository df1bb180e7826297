"""Running the steps of a plan ahead of the real call, on memory that the caller does not see.

Tuning needs real data, because a kernel may read indices that an earlier one wrote.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from .. import dtypes
from ..compat import torch_api
from ..plan import encoding
from ..plan.plan import Input, Launch, Plan, Variant
from ..plan.views import NULL, Storage, View
from ..shim.loader import native
from ..shim.request import Request
from ..symbolic.expr import Values
from ..symbolic.numbers import peek
from .reach import addresses_of
from .trial_memory import Region, TrialMemory


class TrialRun:
    """Launches on trial memory. Use it in the call's scope, on the call's device and stream."""

    def __init__(self, request: Request, values: Values, memory: TrialMemory) -> None:
        self._request, self._values, self._memory = request, values, memory
        self._buffers: dict[Storage, torch.Tensor] = {}

    def run_up_to(self, earlier: Sequence[Launch], written_next: set[Storage]) -> list[Region]:
        """Runs `earlier`. Returns the memory that the next step may change, with its contents."""
        if not earlier:
            return self._memory.regions
        self.prepare(earlier)()
        regions = [
            region
            if torch.equal(region.working, region.before.to(region.working.device))
            else Region(region.working, region.working.clone())
            for region in self._memory.regions
        ]
        # A buffer that no launch has used yet holds nothing on which the next step could depend.
        buffers = [data for key, data in self._buffers.items() if key in written_next and len(data)]
        return regions + [Region(data, data.clone()) for data in buffers]

    def _bytes_of(self, storage: Storage) -> torch.Tensor:
        if storage.argument is not None:
            tensor = self._request.arguments[storage.argument].tensor
            return self._memory.bytes_from(tensor.address, addresses_of(tensor).stop)
        if storage not in self._buffers:
            size = 0 if storage is NULL else peek(storage.bytes)
            ordinal = self._request.device.ordinal
            self._buffers[storage] = torch_api.empty((size,), (1,), torch.uint8, ordinal)
        return self._buffers[storage]

    def tensor(self, view: View) -> torch.Tensor:
        data, dtype = self._bytes_of(view.storage), torch_api.DTYPES[view.dtype]
        shape, strides = tuple(map(peek, view.shape)), tuple(map(peek, view.strides))
        return torch_api.view_of(data, shape, strides, dtype, peek(view.byte_offset))

    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Returns a function that makes the launches through a plan with every value filled in."""
        pointers = [pointer for launch in launches for pointer in launch.pointers()]
        storages = list(dict.fromkeys(pointer.storage for pointer in pointers))
        as_bytes = Input("tensor", dtype=dtypes.BYTE.packed, rank=1)
        plan = Plan(
            name=self._request.function,
            capability=self._request.device.capability,
            inputs=tuple(as_bytes._replace(value=index) for index in range(len(storages))),
            labels=(),
            arguments={storage: index for index, storage in enumerate(storages)},
            guards={},
            steps=[[Variant((), tuple(launches))]],
        )
        answer = (0, 0, *encoding.encode(plan, self._values))
        entry = native().Entry(plan.name, (), (), False, lambda *_: answer, None)
        return functools.partial(entry, *map(self._bytes_of, storages))
