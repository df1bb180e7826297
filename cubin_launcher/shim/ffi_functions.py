"""tvm-ffi functions that hold Python objects, and that Python's collector can still free."""

from collections.abc import Callable

from ..compat.tvm_ffi_api import tvm_ffi
from .loader import native


def as_ffi(target: Callable[..., object], *bound: object) -> tvm_ffi.Function:
    """Returns `target` as a tvm-ffi function, with `bound` as its first arguments."""
    if hasattr(target, "closure"):  # It is an entry, which tvm-ffi can call without Python.
        symbol, closure = target.closure(*bound)
        function = tvm_ffi.Function.__from_extern_c__(symbol, keep_alive_object=closure)
        return _collectable(function, target)

    def call(*args: object) -> object:
        return target(*bound, *args)

    return _collectable(tvm_ffi.convert(call), call)


def _collectable(function: tvm_ffi.Function, held: object) -> tvm_ffi.Function:
    """Shows the collector that `function` refers to `held`; see csrc/python/owner.h."""
    function._owner = native().Owner(function.__chandle__(), held)
    return function
