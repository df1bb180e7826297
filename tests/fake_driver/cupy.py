"""As much of CuPy as the package touches, over host memory."""

import contextlib
import types

import numpy
import torch

from .tensors import Foreign

state = types.SimpleNamespace(device=0, streams={}, allocations=[])


class MemoryPointer:
    def __init__(self, held, offset, device):
        self.held, self.offset, self.device_id = held, offset, device
        self.ptr = held.data_ptr() + offset

    def __add__(self, offset):
        return MemoryPointer(self.held, self.offset + offset, self.device_id)


class ndarray:
    __module__ = "cupy"

    def __init__(self, shape, dtype, memptr, strides):
        self.shape, self.dtype, self.data, self.strides = shape, dtype, memptr, tuple(strides)
        self.streams_asked = []
        dense = numpy.empty(shape, dtype).strides
        self._c_contiguous = self.strides == dense

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, stream=None):
        self.streams_asked.append(stream)
        flat = self.data.held[self.data.offset :].view(getattr(torch, self.dtype.name))
        steps = [stride // self.dtype.itemsize for stride in self.strides]
        return Foreign(flat.as_strided(self.shape, steps), self.data.device_id).__dlpack__()


def get_current_stream(device):
    return types.SimpleNamespace(ptr=state.streams.get(device, 0))


def alloc(size):
    state.allocations.append((size, state.device, state.streams.get(state.device, 0)))
    return MemoryPointer(torch.empty(size, dtype=torch.uint8), 0, state.device)


@contextlib.contextmanager
def _changed(name, value):
    outer = getattr(state, name)
    setattr(state, name, value)
    yield
    setattr(state, name, outer)


def using_stream(handle):
    return _changed("streams", state.streams | {state.device: handle})


cuda = types.SimpleNamespace(
    alloc=alloc,
    get_current_stream=get_current_stream,
    runtime=types.SimpleNamespace(getDevice=lambda: state.device),
    Device=lambda device: _changed("device", device),
    Stream=types.SimpleNamespace(from_external=lambda s: using_stream(s.__cuda_stream__()[1])),
)


def like(array, device=0):
    """With the shape, strides and dtype of a NumPy array."""
    memory = MemoryPointer(torch.empty(4096, dtype=torch.uint8), 0, device)
    return ndarray(array.shape, array.dtype, memory, array.strides)
