"""Arrays that have `__cuda_array_interface__` and no DLPack, such as Numba's."""

from typing import Any

import numpy

from ..compat.tvm_ffi_api import tvm_ffi
from .loader import native

_LEGACY_DEFAULT_STREAM = 1


def has_only_array_interface(array: object) -> bool:
    return not hasattr(array, "__dlpack__")


def is_read_only(array: Any) -> bool:
    return has_only_array_interface(array) and bool(array.__cuda_array_interface__["data"][1])


def ordinal_of(array: Any) -> int:
    """The interface does not name the GPU, so the driver is asked where the address is."""
    current = int(native().current_device())
    found = native().ffi.describe_allocation(array.__cuda_array_interface__["data"][0], current)
    if found is None:
        return current
    _, _, ordinal, is_host_memory = found
    return current if is_host_memory else int(ordinal)


def import_array(array: Any, stream: int | None) -> tvm_ffi.Tensor:
    """It keeps the array alive. If `stream` is given, it waits for the array's pending work."""
    interface, ordinal = array.__cuda_array_interface__, ordinal_of(array)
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
    """The interface is NumPy's own, so NumPy can turn it into DLPack. It never reads the memory."""

    def __init__(self, array: object, interface: dict[str, Any]) -> None:
        self._array = array
        address, _ = interface["data"]
        extents = {key: tuple(interface[key]) for key in ("shape", "strides") if interface.get(key)}
        own = {"shape": (), **extents, "data": (address, False), "version": 3}
        self.__array_interface__ = {**interface, **own}
