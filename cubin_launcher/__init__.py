"""Triton and CUDA kernels, and their Python wrappers, as one checked native call."""

import importlib
from typing import TYPE_CHECKING

from . import integrations, old_pickles, warming
from .disk_cache import set_build_dir
from .errors import CompileError, DriverError, Error, TraceError
from .specs import Dim, TensorSpec
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .callables.cuda_kernel import cuda_kernel, load_kernel
    from .callables.cuda_module import cuda_module
    from .callables.function import jit
    from .callables.triton_kernel import triton_kernel
    from .callables.untraced import untraced
    from .integrations.jax.function import to_jax
    from .integrations.onnx.export import export_onnx
    from .integrations.onnx.session import load_onnx
    from .integrations.tensorrt.plugin import to_tensorrt
    from .integrations.torch.custom_operator import to_torch
    from .library.build.library import Library
    from .library.loaded import load
    from .lowering.cuda_values import TensorMap
    from .patching.patch import patch
    from .shim.streams import stream

__all__ = [
    "CompileError",
    "Dim",
    "DriverError",
    "Error",
    "Library",
    "TensorMap",
    "TensorSpec",
    "TraceError",
    "cuda_kernel",
    "cuda_module",
    "export_onnx",
    "jit",
    "load",
    "load_kernel",
    "load_onnx",
    "patch",
    "set_build_dir",
    "stream",
    "to_jax",
    "to_tensorrt",
    "to_torch",
    "triton_kernel",
    "untraced",
]

# These names are imported on first use, because their modules bring in torch and Triton.
_MODULES = {
    "Library": ".library.build.library",
    "TensorMap": ".lowering.cuda_values",
    "cuda_kernel": ".callables.cuda_kernel",
    "cuda_module": ".callables.cuda_module",
    "export_onnx": ".integrations.onnx.export",
    "jit": ".callables.function",
    "load": ".library.loaded",
    "load_kernel": ".callables.cuda_kernel",
    "load_onnx": ".integrations.onnx.session",
    "patch": ".patching.patch",
    "stream": ".shim.streams",
    "to_jax": ".integrations.jax.function",
    "to_tensorrt": ".integrations.tensorrt.plugin",
    "to_torch": ".integrations.torch.custom_operator",
    "triton_kernel": ".callables.triton_kernel",
    "untraced": ".callables.untraced",
}

integrations.register_adapters()
warming.register()
old_pickles.register_old_modules()


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
