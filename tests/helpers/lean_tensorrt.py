"""TensorRT's real Python bindings where its builder cannot be installed: over the lean runtime."""

import ctypes
import functools
import importlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

HAS_BUILDER = bool(importlib.util.find_spec("tensorrt"))
needs_builder = pytest.mark.skipif(not HAS_BUILDER, reason="needs TensorRT's builder")
needs_bindings = pytest.mark.skipif(
    not (HAS_BUILDER or importlib.util.find_spec("tensorrt_lean_libs")),
    reason="needs tensorrt-cu13-bindings and tensorrt-lean-cu13-libs",
)

# What the bindings link to and the lean runtime lacks. Each function returns null.
_MISSING = {
    "nvinfer": ["createInferBuilder_INTERNAL", "getBuilderPluginRegistry"],
    "nvinfer_plugin": ["initLibNvInferPlugins"],
    "nvonnxparser": [
        "createNvOnnxParser_INTERNAL",
        "createNvOnnxParserRefitter_INTERNAL",
        "getNvOnnxParserVersion",
    ],
}


@functools.cache
def import_tensorrt():
    if not HAS_BUILDER:
        (lean,) = Path(importlib.util.find_spec("tensorrt_lean_libs").origin).parent.glob(
            "libnvinfer_lean.so.*"
        )
        ctypes.CDLL(lean)
        for name, functions in _MISSING.items():
            # The loader knows a library by its soname, whatever file it came from.
            path = f"/proc/{os.getpid()}/fd/{os.memfd_create(name)}"
            flags = ["-shared", "-fPIC", f"-Wl,--no-as-needed,-soname,lib{name}.so{lean.suffix}"]
            source = "".join(f'extern "C" void* {f}() {{ return nullptr; }}' for f in functions)
            command = ["c++", *flags, lean, "-xc++", "-", "-o", path]
            subprocess.run(command, input=source, text=True, check=True)
            ctypes.CDLL(path)
        sys.modules["tensorrt"] = importlib.import_module("tensorrt_bindings")
        for module in (".plugin", ".plugin._lib"):
            sys.modules[f"tensorrt{module}"] = importlib.import_module(f"tensorrt_bindings{module}")
    trt = __import__("tensorrt.plugin")  # Before Torch-TensorRT puts a proxy in its place.
    if not HAS_BUILDER:
        _import_torch_tensorrt_without_its_runtime()
    return trt


def _import_torch_tensorrt_without_its_runtime():
    """Its converters are Python. It asks for a GPU, and skips its native half if that is absent."""

    def is_file(path, real=os.path.isfile):
        return "libtorchtrt" not in str(path) and real(path)

    if importlib.util.find_spec("torch_tensorrt"):
        gpu = {"get_device_capability": lambda: (9, 0), "current_device": lambda: 0}
        with (
            mock.patch("os.path.isfile", is_file),
            mock.patch.multiple("torch.cuda", **gpu),
            mock.patch("torch._C._CudaDeviceProperties", object, create=True),
        ):
            importlib.import_module("torch_tensorrt")
