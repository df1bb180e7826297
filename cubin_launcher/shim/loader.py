"""Loading the shim. It is both a CPython module and a tvm-ffi module."""

from __future__ import annotations

import atexit
import importlib.util
import inspect
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

from .. import locks
from ..compat import torch_api, torch_compiler
from ..compat.tvm_ffi_api import tvm_ffi
from ..errors import CompileError, DriverError, Error, TraceError
from . import build

if TYPE_CHECKING:
    from .extension import Shim

_loading = locks.new_lock()
_module: Shim | None = None
_callbacks: ModuleType


def register_callbacks(module: ModuleType) -> None:
    """Names the module of callbacks. It imports this one, so importing it here would be a cycle."""
    global _callbacks
    _callbacks = module


def native() -> Shim:
    """Returns the shim, which is built and loaded on first use. This does not open the driver."""
    global _module
    if _module is None:
        with _loading:
            _module = _module or _load()
    return _module


def _load() -> Shim:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise Error(
            "cubin_launcher needs a Python with the GIL, which guards the shim's tables and the "
            "tracer's hooks, got a free-threaded build; use the ordinary build of this version"
        )
    torch_api.check_tensor_layout()
    return _import(build.shim_path())


@locks.delaying_forks()
def _import(path: Path) -> Shim:
    exports = tvm_ffi.load_module(str(path))
    spec = importlib.util.spec_from_file_location(build.MODULE_NAME, path)
    assert spec is not None
    module = cast("Shim", importlib.util.module_from_spec(spec))
    module.ffi = exports
    module.set_callbacks(_callbacks)
    # After a graph break, torch.compile would try to compile each function that the shim calls.
    for function in (*vars(_callbacks).values(), *torch_api.FACTS.values()):
        if inspect.isfunction(function):
            torch_compiler.keep_from_dynamo(function)
    for error in (CompileError, DriverError, TraceError):
        tvm_ffi.register_error(error)
    atexit.register(module.stop_freeing)
    return module
