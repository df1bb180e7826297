"""What the shim's CPython entry asks of Python. csrc/python/ looks these names up."""

import builtins
import itertools
import types
from collections.abc import Sequence
from typing import Any

import torch

from .. import errors
from ..compat import torch_api
from ..specs import TensorSpec
from . import foreign_tensors
from .arguments import is_on_gpu
from .ffi_functions import as_ffi
from .foreign_tensors import PACKED_NUMPY_DTYPES, TVM_FFI, Framework, Sizes, cupy_framework
from .loader import native
from .numbering import held
from .objects import (
    ABSENT,
    RELEASED,
    Category,
    classify,
    constant,
    field_names,
    is_array,
    make_group,
    spelled_as_text,
)
from .structs import reader_for

__all__ = [
    "ABSENT",
    "PACKED_NUMPY_DTYPES",
    "RELEASED",
    "TVM_FFI",
    "classify",
    "constant",
    "cupy_framework",
    "held",
    "make_group",
    "reader_for",
    "spelled_as_text",
]

_MAX_OBJECTS_TO_SEARCH = 1000

TORCH_DTYPES = {dtype.packed: torch_dtype for dtype, torch_dtype in torch_api.DTYPES.items()}
TORCH_FACTS = tuple(torch_api.FACTS.values())
launch_as_ffi = as_ffi  # This is the `.ffi` of `kernel[grid]`.


def adopt(tensors: Sequence[object], stream: int | None) -> tuple[Framework, int, Sequence[object]]:
    """Imports the tensors that are not torch's. Returns their framework, the call's stream, and
    a tuple with each one's tvm_ffi.Tensor, its handle and whether it is read-only."""
    if stream is None:
        stream = foreign_tensors.current_stream(tensors)
    imported = [foreign_tensors.import_tensor(tensor, stream) for tensor in tensors]
    described = tuple(
        (made, made.__chandle__(), foreign_tensors.is_read_only(tensor))
        for made, tensor in zip(imported, tensors, strict=True)
    )
    return foreign_tensors.framework_of(tensors), stream, described


def first_tensor(owners: Sequence[object], wrapper: object) -> object:
    """Returns a GPU tensor from the objects of a call that has none among its arguments, if one is
    easy to find. The trace is made for that tensor's GPU and framework."""
    is_method = isinstance(wrapper, types.MethodType)
    found: list[Any] = [*owners, wrapper.__self__ if is_method else wrapper]  # type: ignore[attr-defined]
    for value in itertools.islice(found, _MAX_OBJECTS_TO_SEARCH):  # The list grows meanwhile.
        kind = type(value)
        if is_array(value):
            is_jax = classify(kind)[0] == Category.JAX_ARRAY
            if is_jax or (kind is not TensorSpec and is_on_gpu(native().describe_input(value))):
                return value
        elif issubclass(kind, (dict, list, tuple)):
            items = dict.values(value) if issubclass(kind, dict) else value
            found += itertools.islice(items, _MAX_OBJECTS_TO_SEARCH)
        elif not issubclass(kind, (type, types.ModuleType)):
            found += (native().attributes_of(value) or {}).values()
            found += [getattr(value, name, None) for name in field_names(kind)]
    return None


def start_torch_cuda() -> type | None:
    """Returns torch's class of tensors, or None if torch has no GPU."""
    if not torch_api.has_cuda():
        return None
    torch.cuda.init()
    return torch.Tensor


def allocate(framework: Framework | None, *request: Any) -> tuple[object, int]:
    """Returns a new tensor and its address. `request` is as for a framework's `allocate`."""
    if framework is not None:
        return framework.allocate(*request)
    shape, strides, dtype, ordinal, stream, *_ = request
    # Allocate on the call's stream, or torch could hand the block out while a kernel uses it.
    with torch_api.working_on(ordinal, stream):
        tensor = torch_api.empty(shape, strides, TORCH_DTYPES[dtype], ordinal)
    return tensor, tensor.data_ptr()


def view(base: object, shape: Sizes, strides: Sizes, dtype: int, byte_offset: int) -> object:
    return foreign_tensors.framework_of([base]).view(base, shape, strides, dtype, byte_offset)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def error_type(kind: str) -> type[BaseException]:
    return getattr(errors, kind, None) or getattr(builtins, kind, RuntimeError)


def describe_error(error: BaseException) -> tuple[str, str]:
    """Returns the name of the nearest class that `error_type` knows, and the message."""
    known = (kind for kind in type(error).__mro__ if error_type(kind.__name__) is kind)
    return next(known).__name__, str(error)
