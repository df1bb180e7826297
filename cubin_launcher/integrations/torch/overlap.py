"""Whether two strided tensors have a byte in common."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch

from ...compat import torch_compiler, torch_operators
from ...shim.arguments import example_address

# Bounds NumPy's search, which is exponential for strides that no slicing gives.
_MAX_WORK: Any = 100_000


class Extent(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]  # In elements.
    itemsize: int


@functools.lru_cache(1024)
def extents_overlap(first: Extent, second: Extent, distance: int) -> bool:
    """`second` starts `distance` bytes after `first`. Returns True if the search gives up."""

    def array(extent: Extent, address: int) -> numpy.ndarray:  # Its memory is never touched.
        interface = {
            "shape": tuple(extent.shape),
            "strides": tuple(stride * extent.itemsize for stride in extent.strides),
            "typestr": f"|V{extent.itemsize}",
            "data": (address, True),
            "version": 3,
        }
        return numpy.asarray(SimpleNamespace(__array_interface__=interface))

    start = example_address(0) + abs(distance)
    try:
        return numpy.shares_memory(array(first, start), array(second, start + distance), _MAX_WORK)
    except (RuntimeError, OverflowError):
        return True


def tensors_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Fake tensors are compared at the sizes of their example."""
    if not torch_operators.share_storage(first, second):
        return False
    (ours, start), (theirs, other_start) = _extent_and_offset(first), _extent_and_offset(second)
    return extents_overlap(ours, theirs, other_start - start)


def _extent_and_offset(tensor: Any) -> tuple[Extent, int]:
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    if type(tensor) is not torch.Tensor:
        shape, strides = (tuple(map(torch_compiler.hint, numbers)) for numbers in (shape, strides))
        offset = torch_compiler.hint(offset)
    return Extent(shape, strides, tensor.itemsize), offset * tensor.itemsize
