"""Which of the caller's memory some launches may write, and whether a copy can stand in for it.

A kernel that gets its memory as pointer parameters can be given copies. One that finds its memory
by other means, such as a table of addresses, would not find the copies, so it is tuned in place.
"""

import bisect
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import dtypes
from ..compat import torch_api
from ..kernels.cubin import Cubin
from ..kernels.cuda_program import users_variables
from ..plan.plan import Launch
from ..shim.arguments import TensorInfo
from ..shim.loader import native
from ..shim.request import Request
from ..symbolic.expr import Expr, Values
from .trial_memory import TrialMemory

_WORD = 8
_ADDRESSES = range(2**33, 2**57)  # The driver maps memory in this range.
_MAX_TABLE_BYTES = 2**20  # Larger memory is taken for data, unless its dtype is that of addresses.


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


def addresses_of(tensor: TensorInfo) -> range:
    """Returns the addresses from the tensor's lowest byte to its highest."""
    if 0 in tensor.shape:
        return range(0)
    itemsize = dtypes.BY_PACKED[tensor.dtype].itemsize
    steps = zip(tensor.shape, tensor.strides, strict=True)
    reaches = [(size - 1) * stride * itemsize for size, stride in steps]
    start = tensor.address + sum(reach for reach in reaches if reach < 0)
    return range(start, start + sum(map(abs, reaches)) + itemsize)


def _variables_of(cubin: Cubin, ordinal: int) -> set[range]:
    """Returns the addresses of the __device__ variables, which a CUDA kernel may write."""
    own = users_variables(cubin).values() if "types" in cubin.details else ()
    find = functools.partial(native().ffi.variable_address, cubin.digest, cubin.data)
    starts = {find(each.symbol, ordinal): each.size for each in own if not each.is_constant}
    return {range(start, start + size) for start, size in starts.items()}


def _holds_words(tensor: TensorInfo) -> bool:
    return dtypes.BY_PACKED[tensor.dtype].name in ("int64", "uint64")


class Reach:
    """Collects what launches are given, and then makes the memory on which to try them."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._given: set[TensorInfo] = set()
        self._written: set[TensorInfo] = set()
        self._numbers: set[int] = set()
        self._variables: set[range] = set()
        self._writes_by_address = self._may_write_by_address = self._is_in_place = False

    def add_launches(self, launches: Iterable[Launch], request: Request, values: Values) -> None:
        for launch in launches:
            # Only Triton's IR is analysed. A CUDA kernel may do anything with what it is given.
            by_address = launch.cubin.details.get("writes_by_address")
            self._writes_by_address |= by_address is True and not launch.reaches
            self._variables |= _variables_of(launch.cubin, self._ordinal)
            self._may_write_by_address |= by_address is not False
            for pointer in launch.pointers():
                if (index := pointer.storage.argument) is not None:
                    is_written = pointer.written and not pointer.storage.read_only
                    self.add_tensor(request.arguments[index].tensor, written=is_written)
            for parameter in launch.values() if by_address is not False else ():
                if isinstance(parameter, Expr):
                    self._numbers.add(int(values[parameter]) if not parameter.is_float else 0)
                elif isinstance(parameter, bytes):
                    whole_words = parameter[: len(parameter) // _WORD * _WORD]
                    self._numbers.update(memoryview(whole_words).cast("q"))

    def add_tensor(self, tensor: TensorInfo, *, written: bool) -> None:
        if addresses_of(tensor):
            self._given.add(tensor)
            self._written |= {tensor} if written else set()

    def add_declared_write(self, tensor: TensorInfo) -> None:
        """Adds a tensor that the autotuner restores or zeroes. Call it after `add_launches`."""
        # A kernel that does not write through the tensor's own pointer would miss a copy of it.
        is_indirect = tensor not in self._written or self._may_write_by_address
        self._is_in_place |= bool(addresses_of(tensor)) and is_indirect
        self.add_tensor(tensor, written=True)

    def trial_memory(self) -> TrialMemory:
        """Returns the memory for trials. Raises Untunable if their writes could not be undone."""
        allocations = Allocations(self._ordinal)
        elsewhere = list(self._found_by_offset(allocations))
        if self._may_write_by_address:
            elsewhere += self._found_by_address(allocations)
        if self._writes_by_address and not elsewhere:
            raise Untunable("it writes to addresses that cannot be found in its arguments")
        elsewhere += self._variables
        written = [allocations.covering(addresses_of(tensor)) for tensor in self._written]
        in_place = self._is_in_place or bool(elsewhere)
        return TrialMemory(self._ordinal, [*written, *elsewhere], in_place=in_place)

    def _words_in(self, span: range) -> torch.Tensor:
        start, stop = -(-span.start // _WORD) * _WORD, span.stop // _WORD * _WORD
        if stop <= start:
            return torch.empty(0, dtype=torch.int64, device="cpu")
        return torch_api.bytes_at(start, stop - start, self._ordinal).view(torch.int64)

    def _found_by_address(self, allocations: Allocations) -> set[range]:
        """Follows every word that could be an address, as a conservative garbage collector does."""

        def addresses_in(span: range) -> list[int]:
            words = self._words_in(span)
            return words[(words >= _ADDRESSES.start) & (words < _ADDRESSES.stop)].unique().tolist()

        pending = [number for number in self._numbers if number in _ADDRESSES]
        for tensor in self._given:
            if _holds_words(tensor) or len(addresses_of(tensor)) <= _MAX_TABLE_BYTES:
                pending += addresses_in(addresses_of(tensor))
        found: set[range] = set()
        while pending:
            allocation = allocations.around(pending.pop())
            if allocation is not None and allocation not in found:
                found.add(allocation)
                pending += addresses_in(allocation) if len(allocation) <= _MAX_TABLE_BYTES else []
        return found

    def _found_by_offset(self, allocations: Allocations) -> Iterator[range]:
        """Yields the allocations that a kernel could reach from a pointer by a table of offsets."""
        for table in filter(_holds_words, self._given):
            if self._written and len(span := addresses_of(table)) <= _MAX_TABLE_BYTES:
                offsets = self._words_in(span).unique().tolist()
                for base in self._written:
                    for unit in {1, dtypes.BY_PACKED[base.dtype].itemsize}:
                        targets = (base.address + offset * unit for offset in offsets)
                        yield from self._other_tensors_at(targets, base, allocations)

    def _other_tensors_at(
        self, ascending: Iterable[int], base: TensorInfo, allocations: Allocations
    ) -> list[range]:
        """Returns the allocations at the addresses, other than that of `base`."""
        own = allocations.covering(addresses_of(base))
        found: list[range] = []
        for address in ascending:
            if address in own or (found and address in found[-1]):
                continue
            if (allocation := allocations.around(address)) is None:
                return []  # An address leads nowhere, so the table does not hold offsets.
            found.append(allocation)
        return found
