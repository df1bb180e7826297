"""Compiling a C++ program that uses tvm-ffi and the driver API, with no toolkit."""

import importlib.util
import os
import shlex
import subprocess
from pathlib import Path


def package_dir(name: str) -> Path:
    return Path(importlib.util.find_spec(name).origin).parent


CUDA_INCLUDE_DIR = package_dir("triton") / "backends/nvidia/include"


def compile_host(source: Path, program: Path, *flags: object) -> Path:
    tvm_ffi = package_dir("tvm_ffi")
    command = shlex.split(os.environ.get("CXX", "c++"))
    command += ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror"]
    command += ["-isystem", CUDA_INCLUDE_DIR, "-isystem", tvm_ffi / "include", source, *flags]
    command += [tvm_ffi / "lib/libtvm_ffi.so", f"-Wl,-rpath,{tvm_ffi / 'lib'}", "-o", program]
    subprocess.run([*command, "-l:libcuda.so.1", *_driver_folders()], check=True)
    return program


def _driver_folders() -> list[str]:
    """The linker does not look where the loader does."""
    return [f"-L{folder}" for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
