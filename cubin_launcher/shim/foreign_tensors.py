"""Tensors that are not torch's: importing them, and their framework's stream and memory."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy

from .. import dtypes
from ..compat.standalone.cupy_arrays import CupyArrays, PackedDtypes, numpy_dtype
from ..compat.tvm_ffi_api import address_of, tvm_ffi
from .arguments import GPU_DEVICE_TYPES
from .loader import native
from .objects import Category, category_of

Sizes = tuple[int, ...]

_LEGACY_DEFAULT_STREAM = 1  # DLPack's name for stream 0.


class TvmFfi:
    """Serves calls with no tensor of torch or CuPy. Their results are in the driver's memory."""

    def stream_of(self, ordinal: int) -> int:
        return native().environment_stream(ordinal)

    def allocate(
        self,
        shape: Sizes,
        strides: Sizes,
        dtype: int,
        ordinal: int,
        stream: int,
        is_temporary: bool,
        function: str,
    ) -> tuple[tvm_ffi.Tensor, int]:
        tensor = native().ffi.allocate(shape, strides, dtype, ordinal, stream, function)
        return tensor, address_of(tensor)

    def view(self, base: Any, shape: Sizes, strides: Sizes, dtype: int, byte_offset: int) -> object:
        return native().ffi.view(import_tensor(base, None), shape, strides, dtype, byte_offset)


class Cupy:
    """Serves calls on CuPy arrays. Their results are CuPy arrays from its memory pool."""

    def __init__(self) -> None:
        self._arrays = CupyArrays()
        self.current_stream, self.stream_of = self._arrays.current_stream, self._arrays.stream_of

    def allocate(
        self,
        shape: Sizes,
        strides: Sizes,
        dtype: int,
        ordinal: int,
        stream: int,
        is_temporary: bool,
        function: str,
    ) -> tuple[object, int]:
        # The pool would hand a temporary out again while the graph still uses it at every replay.
        if is_temporary and native().is_capturing(ordinal, stream):
            return TVM_FFI.allocate(shape, strides, dtype, ordinal, stream, is_temporary, function)
        return self._arrays.allocate(shape, strides, _numpy_dtype(dtype), ordinal, stream)

    def view(self, base: Any, shape: Sizes, strides: Sizes, dtype: int, byte_offset: int) -> object:
        return self._arrays.view(base, shape, strides, _numpy_dtype(dtype), byte_offset)


Framework = TvmFfi | Cupy
TVM_FFI = TvmFfi()
PACKED_NUMPY_DTYPES = PackedDtypes({name: dtype.packed for name, dtype in dtypes.BY_NAME.items()})
cupy_framework = functools.cache(Cupy)


@functools.cache
def _numpy_dtype(packed: int) -> "numpy.dtype[numpy.generic]":
    return numpy_dtype(dtypes.BY_PACKED[packed].name)


def framework_of(tensors: Sequence[object]) -> Framework:
    has_cupy = Category.CUPY_ARRAY in map(category_of, tensors)
    return cupy_framework() if has_cupy else TVM_FFI


def current_stream(tensors: Sequence[object]) -> int:
    """Returns the current stream for the first tensor that is on a GPU, and not in host memory."""
    ordinals = (ordinal for ordinal in map(_gpu_of, tensors) if ordinal is not None)
    ordinal = next(ordinals, None)
    return 0 if ordinal is None else framework_of(tensors).stream_of(ordinal)


def _gpu_of(tensor: Any) -> int | None:
    if not hasattr(tensor, "__dlpack__"):
        return _gpu_by_address(tensor)
    device_type, ordinal = tensor.__dlpack_device__()
    return ordinal if device_type in GPU_DEVICE_TYPES else None


def is_read_only(tensor: Any) -> bool:
    if isinstance(tensor, numpy.ndarray):
        return not tensor.flags.writeable
    if category_of(tensor) == Category.JAX_ARRAY:
        return True
    return not hasattr(tensor, "__dlpack__") and bool(tensor.__cuda_array_interface__["data"][1])


def import_tensor(tensor: object, stream: int | None) -> tvm_ffi.Tensor:
    """Returns a tensor over the same memory. `stream`, if given, waits for the producer's work."""
    if isinstance(tensor, tvm_ffi.Tensor):
        return tensor
    if not hasattr(tensor, "__dlpack__"):
        return _import_by_array_interface(tensor, stream)
    if isinstance(tensor, numpy.ndarray):  # NumPy exports a read-only array only with a version.
        return tvm_ffi.from_dlpack(tensor.__dlpack__(max_version=(1, 0)))
    if stream is None or _gpu_of(tensor) is None:
        return tvm_ffi.from_dlpack(tensor.__dlpack__())
    return tvm_ffi.from_dlpack(tensor.__dlpack__(stream=stream or _LEGACY_DEFAULT_STREAM))


def _gpu_by_address(array: Any) -> int:
    """Asks the driver which GPU has the array, since `__cuda_array_interface__` does not say."""
    current = native().current_device()
    found = native().ffi.describe_allocation(array.__cuda_array_interface__["data"][0], current)
    if found is None:
        return current
    _, _, ordinal, is_host_memory = found
    return current if is_host_memory else ordinal


def _import_by_array_interface(array: Any, stream: int | None) -> tvm_ffi.Tensor:
    """Imports an array that has no DLPack, such as Numba's. The result keeps the array alive."""
    interface, ordinal = array.__cuda_array_interface__, _gpu_by_address(array)
    subject = f"the __cuda_array_interface__ of a {type(array).__name__}"
    if interface.get("mask") is not None:
        raise TypeError(f"{subject} must have no mask; pass the data and the mask apart")
    try:
        capsule = numpy.asarray(_SeenByNumpy(array, interface)).__dlpack__()
    except (BufferError, TypeError, ValueError) as error:
        raise TypeError(
            f"{subject} must have a dtype that torch has, and strides of whole elements, got "
            f"{interface.get('typestr')!r} with strides {interface.get('strides')} ({error}); pass "
            "a copy"
        ) from error
    pending = interface.get("stream")
    if stream is not None and pending not in (None, stream or _LEGACY_DEFAULT_STREAM):
        native().ffi.wait_for_stream(ordinal, stream, pending)
    return native().ffi.on_gpu(tvm_ffi.from_dlpack(capsule), ordinal)


class _SeenByNumpy:
    """Shows a GPU array to NumPy, which turns it into DLPack without reading its memory."""

    def __init__(self, array: object, interface: dict[str, Any]) -> None:
        self._array = array
        address, _ = interface["data"]
        extents = {key: tuple(interface[key]) for key in ("shape", "strides") if interface.get(key)}
        own = {"shape": (), **extents, "data": (address, False), "version": 3}
        self.__array_interface__ = {**interface, **own}
