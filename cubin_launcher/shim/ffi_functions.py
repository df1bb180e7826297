"""tvm-ffi functions that hold Python objects, and that Python's collector can still free."""

from collections.abc import Callable
from typing import Any

from ..compat.tvm_ffi_api import tvm_ffi
from .loader import native


def from_entry(entry: Any, *bound: Any) -> tvm_ffi.Function:
    """The entry as a tvm-ffi function, with `bound` as its first arguments."""
    return _collectable(ffi_function(entry, *bound), entry)


def from_callable(function: Callable[..., Any]) -> tvm_ffi.Function:
    return _collectable(tvm_ffi.convert(function), function)


def _collectable(function: tvm_ffi.Function, held: object) -> tvm_ffi.Function:
    """csrc/python/owner.h says how."""
    function._owner = native().Owner(function.__chandle__(), held)
    return function


def ffi_function(entry: Any, *bound: Any) -> tvm_ffi.Function:
    """The entry as a tvm-ffi function, with `bound` as its first arguments."""
    symbol, closure = entry.closure(*bound)
    return tvm_ffi.Function.__from_extern_c__(symbol, keep_alive_object=closure)
