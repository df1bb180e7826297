"""What `doctor` tries. Each check returns what it found, or raises with a remedy.

Each imports what it needs, so that a broken package fails one check and not the command.
"""

import contextlib
import importlib
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .. import disk_cache
from ..errors import CompileError, Error
from .doctor_gpu import Missing, describe_driver, describe_gpus

_CXX_PROBE = b"#include <ranges>\n#include <span>\nstd::span<int> probe;\n"
_WITH_HEADERS = "#include <cuda_bf16.h>\n__global__ void probe(__nv_bfloat16* x) { *x = 1.f; }"


class Check(NamedTuple):
    name: str
    run: Callable[[], str]
    needs: tuple[str, ...] = ()


def main(pipe: int, build_dir: str) -> None:
    os.set_inheritable(pipe, False)
    disk_cache.set_build_dir(build_dir)
    # A hit in Triton's cache would hide that it cannot compile, or cannot write there.
    os.environ["TRITON_ALWAYS_COMPILE"] = "1"
    with open(pipe, "w") as file, contextlib.suppress(KeyboardInterrupt):
        for report in reports():
            print(json.dumps(report), file=file, flush=True)


def reports() -> Iterator[tuple[str, str, str]]:
    """Yields (verdict, name, text) for each check, after first reporting that it is running."""
    passed = set()
    for check in CHECKS:
        if unmet := [name for name in check.needs if name not in passed]:
            yield "skipped", check.name, f"it needs {', '.join(unmet)}"
            continue
        yield "running", check.name, ""
        try:
            verdict, text = "ok", check.run()
            passed.add(check.name)
        except Missing as error:
            verdict, text = "missing", str(error)
        except Exception as error:  # Whatever is broken, the other checks still run.
            prefix = "" if isinstance(error, Error) else f"{type(error).__name__}: "
            verdict, text = "FAILED", f"{prefix}{error}"
        yield verdict, check.name, text
    yield "running", "exit", ""


def _packages() -> str:
    try:
        modules = [importlib.import_module(name) for name in ("torch", "triton", "tvm_ffi")]
        for name in ("function", "cuda_kernel", "triton_kernel"):
            importlib.import_module(f"..callables.{name}", __package__)
    except (ImportError, OSError) as error:
        raise Error(f"{error}; install cubin-launcher again, with its dependencies") from error
    return ", ".join(f"{module.__name__} {module.__version__}" for module in modules)


def _compiler() -> str:
    """Tries the compiler even if the shim is built, since `make demo` builds its own."""
    from ..compat import installation
    from ..shim import build

    build.check_compiler()
    installation.python_headers()
    installation.torch_headers()
    try:
        build.link("probe", {"probe.cc": _CXX_PROBE})
    except CompileError as error:
        raise CompileError(
            f"{build.compiler()} cannot build C++20; install g++ 11 or newer, or set CXX\n{error}"
        ) from error
    command = [*shlex.split(build.compiler()), "--version"]
    return subprocess.check_output(command, text=True).partition("\n")[0]


def _build_directory() -> str:
    root = disk_cache.build_dir()
    try:
        kernels = root / "kernels"
        nearest = next(path for path in (kernels, *kernels.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(bytes(2**16))  # A full disk may still have room for an empty file.
        files = disk_cache.own_files(root)
    except OSError as error:
        raise Error(
            f"cannot write to {root}: {error.strerror}; choose another with "
            "CUBIN_LAUNCHER_BUILD_DIR"
        ) from error
    return f"{root}, {len(files)} files, {sum(p.stat().st_size for p in files) / 2**20:.1f} MiB"


def _shim() -> str:
    from ..shim.loader import native

    return str(native().__file__)


def _self_test() -> str:
    from ..tracing.self_test import check_hooks

    check_hooks()
    return "the tracer's hooks fire"


@contextlib.contextmanager
def _nothing_stored() -> Iterator[None]:
    outer = disk_cache.build_dir()
    with tempfile.TemporaryDirectory() as empty:
        disk_cache.set_build_dir(empty)
        try:
            yield
        finally:
            disk_cache.set_build_dir(outer)


@_nothing_stored()
def _triton() -> str:
    from . import doctor_kernels

    doctor_kernels.compile_triton()
    return "compiles a kernel, directly and from a traced wrapper"


@_nothing_stored()
def _nvrtc() -> str:
    from ..kernels import nvrtc_compiler
    from . import doctor_kernels

    doctor_kernels.compile_cuda()
    return "version {}.{}".format(*nvrtc_compiler.version())


@_nothing_stored()
def _cuda_headers() -> str:
    from ..callables.cuda_kernel import cuda_kernel

    try:
        cuda_kernel(_WITH_HEADERS, "probe").compile("sm_90")
    except CompileError as error:
        raise Missing(f"only kernels that include them need them: {error}") from error
    return "NVRTC finds them"


def _torch_on_gpu() -> str:
    import torch

    if torch.version.cuda is None:
        raise Error(
            f"torch {torch.__version__} was built without CUDA, so it cannot use the GPU; install "
            "a CUDA build of torch"
        )
    try:
        if (torch.ones(4, device="cuda") * 3).tolist() != [3] * 4:
            raise RuntimeError("its own kernel gave a wrong result")
    except RuntimeError as error:
        raise Error(
            f"torch {torch.__version__}, for CUDA {torch.version.cuda}, cannot use the GPU; update "
            f"the driver, or install a torch that is built for this driver and GPU: {error}"
        ) from error
    return f"built for CUDA {torch.version.cuda}, and runs its own kernels"


@_nothing_stored()
def _launch() -> str:
    from . import doctor_kernels

    doctor_kernels.launch_all()
    return "a Triton and a CUDA kernel give the right results"


CHECKS = (
    Check("packages", _packages),
    Check("compiler", _compiler, ("packages",)),
    Check("build directory", _build_directory),
    Check("shim", _shim, ("compiler", "build directory")),
    Check("self-test", _self_test, ("shim",)),
    Check("Triton", _triton, ("self-test",)),
    Check("NVRTC", _nvrtc, ("packages",)),
    Check("CUDA headers", _cuda_headers, ("NVRTC",)),
    Check("driver", describe_driver),
    Check("GPU", describe_gpus),
    Check("torch", _torch_on_gpu, ("packages", "GPU")),
    Check("launch", _launch, ("Triton", "NVRTC", "driver", "torch")),
)
