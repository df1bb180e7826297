"""Sending wrappers to a fresh process: by name what it can import, and by value all else."""

import functools
import io
import marshal
import pkgutil
import sys
import types

import cloudpickle

from ...callables.function import Function
from ...compat import triton_api
from ...shim.objects import LRU_CACHE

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
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file that errors name.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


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
