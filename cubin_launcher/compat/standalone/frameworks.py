"""What a wheel's native module asks of Python. csrc/wheel/ looks these names up."""

import builtins
import enum
import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .cupy_arrays import CupyArrays, PackedDtypes, Sizes, numpy_dtype

TORCH, CUPY, OTHER = 1, 2, 4  # These mirror Arrays in csrc/wheel/arguments.h.
_LIST = 1  # This mirrors GroupTag in csrc/call.h.

DTYPE_CODES: dict[str, int] = {}  # The package fills it.
PACKED_NUMPY_DTYPES = PackedDtypes(DTYPE_CODES)


def _dtype_finder(by_name: Callable[[str], object]) -> Callable[[int], object]:
    names = {code: name for name, code in DTYPE_CODES.items()}
    return functools.cache(lambda code: by_name(names[code]))


class Torch:
    def __init__(self) -> None:
        torch = self._torch = sys.modules["torch"]
        self.dtype_of = _dtype_finder(functools.partial(getattr, torch))
        self.is_grad_enabled = torch.is_grad_enabled
        self.mark_changed = torch.autograd.graph.increment_version
        # Inductor's allocation takes a third of empty_strided's time, but does not start CUDA.
        self.current_device = getattr(torch._C, "_cuda_getDevice", None)
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        is_ready = self.current_device is not None and torch.cuda.is_initialized()
        self.quick_empty = getattr(guards, "_empty_strided_cuda", None) if is_ready else None

    def empty(self, shape: Sizes, strides: Sizes, dtype: Any, beside: Any, ordinal: int) -> object:
        device = f"cuda:{ordinal}" if beside is None else beside.device
        return self._torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def view(self, base: Any, shape: Sizes, strides: Sizes, dtype: Any, byte_offset: int) -> object:
        start = base.storage_offset() * base.itemsize + byte_offset
        if base.dtype != dtype:
            count = base.untyped_storage().nbytes() // base.itemsize
            flat = base.detach().as_strided((count,), (1,), 0).view(self._torch.uint8)
            base = flat[: len(flat) - len(flat) % dtype.itemsize].view(dtype)
        return base.as_strided(shape, strides, start // dtype.itemsize)


class Cupy(CupyArrays):
    def __init__(self) -> None:
        super().__init__()
        self.dtype_of = _dtype_finder(numpy_dtype)


def _packages_of(kind: type) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}


@functools.cache
def classify(kind: type) -> tuple[int, object]:
    """Returns the kind of array that a class is, or 0, and for torch its DLPack exchange table."""
    if not hasattr(kind, "__dlpack__"):
        return 0, None
    if "torch" not in (packages := _packages_of(kind)):
        return CUPY if "cupy" in packages else OTHER, None
    if (table := getattr(kind, "__dlpack_c_exchange_api__", None)) is None:
        version = sys.modules["torch"].__version__
        raise RuntimeError(f"torch must be 2.11 or newer, got {version}; upgrade it, or call .ffi")
    return TORCH, table


_FRAMEWORKS = {TORCH: functools.cache(Torch), CUPY: functools.cache(Cupy)}


def framework_for(arrays: int, function: str) -> object:
    """Returns None for a call that is to follow tvm-ffi's conventions."""
    if arrays in (0, OTHER):
        return None
    if arrays not in _FRAMEWORKS:
        raise TypeError(
            f"{function}(): the tensors must all be torch's, or all CuPy's, or none of either, got "
            "a mix, whose streams would race; convert them with from_dlpack"
        )
    return _FRAMEWORKS[arrays]()


def plain(value: Any) -> object:
    """Returns the number or the text that an export reads for a value, or else the value."""
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str):
        return str(value)
    packages, name = _packages_of(type(value)), type(value).__name__
    if "torch" in packages and name == "dtype":
        return str(value).removeprefix("torch.")
    return value.item() if "numpy" in packages and name.startswith("bool") else value


def call_through_ffi(function: Callable[..., object], arguments: Sequence[object]) -> object:
    if any(_packages_of(type(value)) & {"jax", "jaxlib"} for value in arguments):
        raise TypeError(
            "a wheel's functions take no JAX array, which is immutable and has XLA's stream; use "
            "cubin_launcher.to_jax, on what cubin_launcher.load gives for the package's folder"
        )
    return function(*map(plain, arguments))


def make_group(tag: int, items: tuple[object, ...]) -> object:
    return list(items) if tag == _LIST else dict(zip(items[::2], items[1::2], strict=True))


def error_type(kind: str) -> type[BaseException]:
    return getattr(builtins, kind, RuntimeError)
