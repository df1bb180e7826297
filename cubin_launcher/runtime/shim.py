"""Loading the shim. It is both a CPython module and a tvm-ffi module."""

from __future__ import annotations

import atexit
import importlib.util
import threading
from typing import Any

from ..errors import CompileError, DriverError, TraceError
from . import build, torch_api
from .ffi import tvm_ffi

_loading = threading.Lock()
_module: Any = None


def native() -> Any:
    """The module of csrc/python/module.cc, with its tvm-ffi exports as `.ffi`. Opens no driver."""
    global _module
    if _module is None:
        with _loading:
            _module = _module or _load()
    return _module


def _load() -> Any:
    from . import hooks  # Which calls back into the shim.

    torch_api.check_tensor_layout()
    path = build.shim_path()
    exports = tvm_ffi.load_module(str(path))
    spec = importlib.util.spec_from_file_location(build.MODULE_NAME, path)
    assert spec is not None
    module: Any = importlib.util.module_from_spec(spec)
    module.ffi = exports
    module.set_hooks(hooks)
    for error in (CompileError, DriverError, TraceError):
        tvm_ffi.register_error(error)
    atexit.register(module.stop_freeing)
    return module
