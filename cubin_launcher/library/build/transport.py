"""Sending wrappers to a fresh process: by name what it can import, and by value all else."""

import ctypes
import functools
import io
import marshal
import operator
import pkgutil
import sys
import types
from typing import Any

import cloudpickle

from ...callables.function import Function
from ...compat import triton_api
from ...pickling import Reduced
from ...shim.objects import LRU_CACHE
from ...shim.structs import CTYPES_STRUCTS

# Each of these takes its function's name in the module, so pickle cannot find the function there.
_DECORATED = (triton_api.JITCallable, triton_api.Autotuner, triton_api.Heuristics, Function)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        if isinstance(value, (*_DECORATED, LRU_CACHE)) and (name := _importable_name(value)):
            return pkgutil.resolve_name, (name,)
        if isinstance(value, triton_api.JITCallable):
            return triton_api.reduce_by_value(value)
        if isinstance(value, LRU_CACHE):
            return functools.cache, (value.__wrapped__,)
        if isinstance(value, type) and (reduced := _reduce_ctypes_class(value)):
            return reduced
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file that errors name.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _reduce_ctypes_class(kind: Any) -> Reduced | None:
    """cloudpickle cannot make again a class that ctypes has laid out."""
    if not issubclass(kind, (*CTYPES_STRUCTS, ctypes._Pointer)):
        return None
    if name := _importable_name(kind):
        return pkgutil.resolve_name, (name,)
    if issubclass(kind, ctypes._Pointer):
        return ctypes.POINTER, (kind._type_,)
    if kind.__bases__ == (ctypes.Array,):
        return operator.mul, (kind._type_, kind._length_)
    made = {"__dict__", "__weakref__", "_fields_", *(f[0] for f in vars(kind).get("_fields_", ()))}
    own = {name: member for name, member in vars(kind).items() if name not in made}
    # The fields come afterwards, since one may point to the class itself.
    fields = vars(kind).get("_fields_")
    return type, (kind.__name__, kind.__bases__, own), fields, None, None, _set_fields


def _set_fields(kind: Any, fields: object) -> None:
    kind._fields_ = fields


def _importable_name(value: object) -> str | None:
    module = triton_api.innermost(value).__module__
    if module == "__main__" or module not in sys.modules:
        return None
    names = (name for name, held in vars(sys.modules[module]).items() if held is value)
    return next((f"{module}:{name}" for name in names), None)


def dumps(value: object) -> bytes:
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()
