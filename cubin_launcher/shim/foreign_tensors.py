"""Tensors that are not torch's: importing them, and their framework's stream and memory."""

import functools
import importlib
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from .. import dtypes
from ..compat.tvm_ffi_api import address_of, tvm_ffi
from . import array_interface
from .arguments import GPU_DEVICE_TYPES
from .loader import native
from .objects import Category, category_of

Sizes = tuple[int, ...]

_LEGACY_DEFAULT_STREAM = 1  # DLPack's name for stream 0.


class TvmFfi:
    """For a call with no tensor of torch or CuPy: results are tvm_ffi.Tensors in driver memory."""

    def stream_of(self, ordinal: int) -> int:
        return int(native().environment_stream(ordinal))

    def allocate(
        self,
        shape: Sizes,
        strides: Sizes,
        dtype: int,
        ordinal: int,
        stream: int,
        is_temporary: bool,
        function: str,
    ) -> tuple[Any, int]:
        tensor = native().ffi.allocate(shape, strides, dtype, ordinal, stream, function)
        return tensor, address_of(tensor)

    def view(self, base: Any, shape: Sizes, strides: Sizes, dtype: int, byte_offset: int) -> Any:
        return native().ffi.view(import_tensor(base, None), shape, strides, dtype, byte_offset)


class Cupy:
    """Results are CuPy arrays, from its memory pool."""

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self.current_stream = self._cupy.cuda.get_current_stream  # The shim calls it too.

    def stream_of(self, ordinal: int) -> int:
        return int(self.current_stream(ordinal).ptr)

    def allocate(
        self,
        shape: Sizes,
        strides: Sizes,
        dtype: int,
        ordinal: int,
        stream: int,
        is_temporary: bool,
        function: str,
    ) -> tuple[Any, int]:
        # The pool would hand a temporary out again while the graph still uses it at every replay.
        if is_temporary and native().is_capturing(ordinal, stream):
            return TVM_FFI.allocate(shape, strides, dtype, ordinal, stream, is_temporary, function)
        cuda, kind = self._cupy.cuda, _numpy_dtype(dtype)
        steps = [stride * kind.itemsize for stride in strides]
        size = (
            0 if 0 in shape else sum(map(operator.mul, shape, steps)) - sum(steps) + kind.itemsize
        )
        if cuda.runtime.getDevice() == ordinal and self.current_stream(ordinal).ptr == stream:
            memory = cuda.alloc(size)
        else:  # The pool keeps its blocks by device and by stream.
            with cuda.Device(ordinal), cuda.Stream.from_external(_RawStream(stream)):
                memory = cuda.alloc(size)
        return self._cupy.ndarray(shape, kind, memory, steps), memory.ptr

    def view(self, base: Any, shape: Sizes, strides: Sizes, dtype: int, byte_offset: int) -> Any:
        kind = _numpy_dtype(dtype)
        memory = base.data + byte_offset if base.data.ptr else base.data
        return self._cupy.ndarray(shape, kind, memory, [step * kind.itemsize for step in strides])


class _RawStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _PackedDtypes(dict[Any, int]):
    def __missing__(self, dtype: Any) -> int:
        known = dtypes.BY_NAME.get(dtype.name) if dtype.isnative else None
        return self.setdefault(dtype, known.packed if known else 0)


TVM_FFI = TvmFfi()
PACKED_NUMPY_DTYPES = _PackedDtypes()
cupy_framework = functools.cache(Cupy)


@functools.cache
def _numpy_dtype(packed: int) -> Any:
    name = dtypes.BY_PACKED[packed].name
    if name not in numpy.sctypeDict:
        importlib.import_module("ml_dtypes")  # It teaches NumPy bfloat16 and float8.
    return numpy.dtype(name)


def framework_of(tensors: Sequence[Any]) -> TvmFfi | Cupy:
    has_cupy = Category.CUPY_ARRAY in map(category_of, tensors)
    return cupy_framework() if has_cupy else TVM_FFI


def current_stream(tensors: Sequence[Any]) -> int:
    """Of the first tensor that is on a GPU. The others may be in pinned host memory."""
    ordinals = (ordinal for ordinal in map(_gpu_of, tensors) if ordinal is not None)
    ordinal = next(ordinals, None)
    return 0 if ordinal is None else framework_of(tensors).stream_of(ordinal)


def _gpu_of(tensor: Any) -> int | None:
    if array_interface.has_only_array_interface(tensor):
        return array_interface.ordinal_of(tensor)
    device_type, ordinal = tensor.__dlpack_device__()
    return ordinal if device_type in GPU_DEVICE_TYPES else None


def is_read_only(tensor: Any) -> bool:
    if isinstance(tensor, numpy.ndarray):
        return not tensor.flags.writeable
    return category_of(tensor) == Category.JAX_ARRAY or array_interface.is_read_only(tensor)


def import_tensor(tensor: Any, stream: int | None) -> Any:
    """A tvm_ffi.Tensor. The producer orders its pending work before `stream`, if one is given."""
    if isinstance(tensor, tvm_ffi.Tensor):
        return tensor
    if array_interface.has_only_array_interface(tensor):
        return array_interface.import_array(tensor, stream)
    if isinstance(tensor, numpy.ndarray):  # It exports a read-only array only with a version.
        return tvm_ffi.from_dlpack(tensor.__dlpack__(max_version=(1, 0)))
    if stream is None or _gpu_of(tensor) is None:
        return tvm_ffi.from_dlpack(tensor.__dlpack__())
    return tvm_ffi.from_dlpack(tensor.__dlpack__(stream=stream or _LEGACY_DEFAULT_STREAM))
