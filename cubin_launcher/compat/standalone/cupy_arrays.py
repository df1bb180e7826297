"""CuPy's streams, memory and dtypes."""

import importlib
import operator
import sys
from typing import Any, NamedTuple

Sizes = tuple[int, ...]


class CupyArrays:
    """Make it once CuPy has been imported. Each `dtype` is NumPy's."""

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self.current_stream = self._cupy.cuda.get_current_stream  # The shim calls it too.

    def stream_of(self, ordinal: int) -> int:
        return int(self.current_stream(ordinal).ptr)

    def allocate(
        self, shape: Sizes, strides: Sizes, dtype: Any, ordinal: int, stream: int
    ) -> tuple[object, int]:
        """Returns an array from CuPy's pool, and its address."""
        cuda = self._cupy.cuda
        steps = [stride * dtype.itemsize for stride in strides]
        last_offset = sum(map(operator.mul, shape, steps)) - sum(steps)
        size = 0 if 0 in shape else last_offset + dtype.itemsize
        if cuda.runtime.getDevice() == ordinal and self.current_stream(ordinal).ptr == stream:
            memory = cuda.alloc(size)
        else:  # The pool keeps its blocks by device and by stream.
            with cuda.Device(ordinal), cuda.Stream.from_external(_RawStream(stream)):
                memory = cuda.alloc(size)
        return self._cupy.ndarray(shape, dtype, memory, steps), memory.ptr

    def view(self, base: Any, shape: Sizes, strides: Sizes, dtype: Any, byte_offset: int) -> object:
        memory = base.data + byte_offset if base.data.ptr else base.data
        return self._cupy.ndarray(shape, dtype, memory, [step * dtype.itemsize for step in strides])


class _RawStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class PackedDtypes(dict[Any, int]):
    """The DLPack code of each of NumPy's dtypes, or 0. `codes` has them by name."""

    def __init__(self, codes: dict[str, int]) -> None:
        self._codes = codes

    def __missing__(self, dtype: Any) -> int:
        return self.setdefault(dtype, self._codes.get(dtype.name, 0) if dtype.isnative else 0)


def numpy_dtype(name: str) -> Any:
    numpy = importlib.import_module("numpy")
    if name not in numpy.sctypeDict:
        importlib.import_module("ml_dtypes")  # It teaches NumPy bfloat16 and float8.
    return numpy.dtype(name)
