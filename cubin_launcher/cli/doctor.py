"""`cubin-launcher doctor`: tries each thing that the package needs, and says how to mend it."""

from __future__ import annotations

import importlib
import shlex
import subprocess
import tempfile
from collections.abc import Callable

from .. import store
from ..errors import CompileError, Error

_KERNEL = '#include <cuda_bf16.h>\nextern "C" __global__ void probe(__nv_bfloat16* x) { *x = 1.f; }'
_NO_GPU = "building needs none, launching does"


def examine() -> int:
    """The exit status: 1 if something that building needs is broken."""
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("packages", _packages, True),
        ("compiler", _compiler, True),
        ("build directory", _build_directory, True),
        ("NVRTC", _nvrtc, False),
        ("driver", _driver, False),
        ("GPU", _gpus, False),
    ]
    status = 0
    for name, check, is_required in checks:
        try:
            verdict, text = "ok", check()
        except Exception as error:  # Whatever is broken, the other checks still run.
            verdict, text = "FAILED" if is_required else "missing", str(error)
            status |= is_required
        print(f"{verdict:8}{name}: {text}", flush=True)
    return status


def _packages() -> str:
    names = ("torch", "triton", "tvm_ffi")
    try:
        return ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in names)
    except ImportError as error:
        raise Error(f"{error}; install cubin-launcher again, with its dependencies") from error


def _compiler() -> str:
    from ..runtime import build, installation

    build.check_compiler()
    command = shlex.split(build.compiler())
    probe = "#include <Python.h>\n#include <ranges>\n#include <span>\nstd::span<int> probe;"
    flags = [
        "-std=c++20",
        "-fsyntax-only",
        "-isystem",
        str(installation.python_headers()),
        "-xc++",
        "-",
    ]
    done = subprocess.run([*command, *flags], input=probe, capture_output=True, text=True)
    if done.returncode != 0:
        raise CompileError(
            f"{build.compiler()} cannot compile C++20; install g++ 11 or newer, or set CXX\n"
            f"{done.stderr.strip()}"
        )
    return subprocess.check_output([*command, "--version"], text=True).partition("\n")[0]


def _build_directory() -> str:
    root = store.build_dir()
    try:
        with tempfile.TemporaryFile(dir=next(p for p in (root, *root.parents) if p.exists())):
            files = store.own_files(root)
    except OSError as error:
        raise Error(
            f"cannot write to {root}: {error.strerror}; choose another with "
            "CUBIN_LAUNCHER_BUILD_DIR"
        ) from error
    return f"{root}, {len(files)} files, {sum(p.stat().st_size for p in files) / 2**20:.1f} MiB"


def _nvrtc() -> str:
    from ..direct.cuda import cuda_kernel
    from ..kernels import nvrtc

    outer = store.build_dir()
    with tempfile.TemporaryDirectory() as empty:
        store.set_build_dir(empty)
        try:
            cuda_kernel(_KERNEL, "probe").compile("sm_80")
        finally:
            store.set_build_dir(outer)
    return "version {}.{}, with the CUDA headers".format(*nvrtc.version())


def _driver() -> str:
    from cuda.bindings import driver

    try:
        major, minor = divmod(driver.cuDriverGetVersion()[1] // 10, 100)
    except RuntimeError as error:
        raise Error(f"no libcuda.so.1; {_NO_GPU}: install NVIDIA driver 525 or newer") from error
    if major < 12:
        raise Error(f"it supports only CUDA {major}.{minor}; install NVIDIA driver 525 or newer")
    remark = "; code from CUDA 13 tools needs driver 580" if major < 13 else ""
    return f"supports CUDA {major}.{minor}{remark}"


def _gpus() -> str:
    from cuda.bindings import driver

    try:
        (result,), (_, count) = driver.cuInit(0), driver.cuDeviceGetCount()
    except RuntimeError as error:
        raise Error(f"none without a driver; {_NO_GPU}") from error
    if not count:
        raise Error(f"{result.name}; {_NO_GPU}: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    keys = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    wanted = [getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{key}") for key in keys]
    described = []
    for device in (driver.cuDeviceGet(ordinal)[1] for ordinal in range(count)):
        name = driver.cuDeviceGetName(256, device)[1].partition(b"\0")[0].decode()
        major, minor, multiprocessors = (driver.cuDeviceGetAttribute(a, device)[1] for a in wanted)
        described.append(f"{name} (sm_{major}{minor}, {multiprocessors} multiprocessors)")
    return ", ".join(described)
