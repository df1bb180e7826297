"""Triton and CUDA kernels, and their Python wrappers, as one checked native call."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import CompileError, DriverError, Error, TraceError
from .specs import Dim, TensorSpec
from .store import set_build_dir

if TYPE_CHECKING:
    from .direct.cuda import cuda_kernel, load_kernel
    from .direct.triton import triton_kernel
    from .engines.onnx_export import export_onnx
    from .engines.onnx_session import load_onnx
    from .engines.tensorrt_plugin import to_tensorrt
    from .frameworks.jax_call import to_jax
    from .frameworks.torch_operator import to_torch
    from .function import jit
    from .library.library import Library
    from .library.loading import load
    from .runtime.streams import stream

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Dim",
    "DriverError",
    "Error",
    "Library",
    "TensorSpec",
    "TraceError",
    "cuda_kernel",
    "export_onnx",
    "jit",
    "load",
    "load_kernel",
    "load_onnx",
    "set_build_dir",
    "stream",
    "to_jax",
    "to_tensorrt",
    "to_torch",
    "triton_kernel",
]

# Imported on first use, because they bring in torch and Triton.
_MODULES = {
    "cuda_kernel": ".direct.cuda",
    "load_kernel": ".direct.cuda",
    "triton_kernel": ".direct.triton",
    "jit": ".function",
    "Library": ".library.library",
    "load": ".library.loading",
    "to_jax": ".frameworks.jax_call",
    "to_torch": ".frameworks.torch_operator",
    "export_onnx": ".engines.onnx_export",
    "load_onnx": ".engines.onnx_session",
    "to_tensorrt": ".engines.tensorrt_plugin",
    "stream": ".runtime.streams",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
