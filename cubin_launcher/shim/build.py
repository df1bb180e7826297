"""Compiling csrc/, once per build directory: the runtime, and the shim that is linked from it."""

import contextlib
import functools
import importlib.resources
import os
import platform
import re
import shlex
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import disk_cache
from ..compat import installation
from ..compat.tvm_ffi_api import tvm_ffi
from ..errors import CompileError, Error
from ..overrides import override
from .slow_builds import build_once

MODULE_NAME = "cubin_launcher_shim"

# Older releases of tvm-ffi would compile as C++17.
_FLAGS = ["-std=c++20", "-fvisibility=hidden", "-ffp-contract=off", "-fno-plt"]
_FLAGS += [installation.abi_flag()]
_STABLE_ABI_FLAG = "-DPy_LIMITED_API=0x030A0000"
_RUNTIME_FOLDERS = (".", "library")
# The runtime and the CPython module are each compiled as one unit, so that a call is inlined across
# files. These files are not on a call's path, so they form a second unit that compiles in parallel.
_APART = (
    *("error.cc", "json.cc", "plan.cc", "program.cc", "text.cc"),
    *("library/archive.cc", "library/shapes.cc", "python/ffi_functions.cc", "python/xla.cc"),
)
_SPARE_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def source_dir() -> Path:
    """Returns csrc/, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


def compiler() -> str:
    return os.environ.get("CXX", "c++")


def check_compiler() -> None:
    if shutil.which(name := shlex.split(compiler())[0]) is None:
        raise CompileError(
            f"building the shim needs a C++20 compiler, and {name!r} was not found; "
            "install g++ 11 or newer, or set CXX"
        )


def shim_path() -> Path:
    """Builds the shim unless the build directory has it. A warm start needs no compiler."""
    versions = sysconfig.get_config_var("SOABI"), installation.torch_build()
    item = _item(MODULE_NAME, (*_RUNTIME_FOLDERS, "python"), *versions)
    build_once(item, _build_shim, announce="the shim")
    return item.path(".so")


def _build_shim() -> dict[str, bytes]:
    includes = {"python": installation.python_headers(), "torch": installation.torch_headers()}
    libraries = {f"lib{name}.so": path for name, path in installation.torch_libraries().items()}
    with _ninja_on_path(), ThreadPoolExecutor(1) as pool:
        runtime = pool.submit(runtime_objects, announce=None)
        objects = {f"python{k}": v for k, v in _compile_folders(["python"], includes).items()}
        flags = ["-L.", *(f"-l:{name}" for name in libraries)]
        shim = link(MODULE_NAME, objects | runtime.result(), flags, libraries)
    installation.check_cxx_library(shim, compiler())
    return {".so": shim}


def runtime_objects(announce: str | None = "the runtime") -> dict[str, bytes]:
    """Returns the runtime's object files by name, and builds them if they are not stored."""
    item = _item("runtime", _RUNTIME_FOLDERS)
    files = build_once(item, lambda: _compile_folders(_RUNTIME_FOLDERS, {}), announce)
    return {f"runtime{suffix}": data for suffix, data in files.items()}


def engine_object(engine: str, headers: Path, header: str) -> bytes:
    """Returns the object file of an engine's adapter. `headers/header` is the engine's header."""

    def compile_adapter() -> dict[str, bytes]:
        # TensorRT's headers include CUDA's, of which Triton has a copy.
        triton = Path(str(importlib.resources.files("triton")))
        includes = {"engine": headers, "cuda": triton / "backends/nvidia/include"}
        sources = [f"engines/{unit}.cc" for unit in ("node", "workspace", engine)]
        return {".o": _compile_unit(sources, includes)}

    version = disk_cache.digest((headers / header).read_bytes())
    item = _item(engine, (*_RUNTIME_FOLDERS, "engines"), version)
    return build_once(item, compile_adapter, announce=f"the adapter for {engine}")[".o"]


def wheel_module() -> bytes:
    """Returns a wheel's CPython module, which has its own runtime and needs only the stable ABI."""

    def build() -> dict[str, bytes]:
        sources = [
            *(s for s in _sources(["wheel"]) if s.endswith(".cc")),
            "python/ffi_functions.cc",
        ]
        unit = _compile_unit(sources, {"python": installation.python_headers()}, [_STABLE_ABI_FLAG])
        exported = b"{ global: PyInit__native; __tvm_ffi_*; local: *; };"
        files = {"module.o": unit, **runtime_objects(announce=None), "exports.map": exported}
        return {".so": link("native", files, ["-Wl,--version-script=exports.map"])}

    item = _item("wheel", (*_RUNTIME_FOLDERS, "python", "wheel"))
    return build_once(item, build, announce="the wheel's module")[".so"]


def link(
    name: str,
    files: Mapping[str, bytes],
    flags: Sequence[str] = (),
    links: Mapping[str, Path] | None = None,
) -> bytes:
    """Returns a shared library made of the .cc and .o files among `files`. No name may need
    quoting in a shell, so `flags` refer to each path in `links` by its key."""
    from tvm_ffi.cpp import build

    with _scratch_folder(links or {}) as folder:
        for file, data in files.items():
            (folder / file).write_bytes(data)
        built = build(
            name,
            sources=[str(folder / file) for file in files if file.endswith((".cc", ".o"))],
            extra_cflags=_FLAGS,
            extra_ldflags=["-ldl", *flags],
            build_directory=str(folder),
        )
        return Path(built).read_bytes()


def _sources(folders: Sequence[str]) -> list[str]:
    root = source_dir()
    paths = (path for folder in folders for path in sorted((root / folder).iterdir()))
    return [path.relative_to(root).as_posix() for path in paths if path.suffix in (".h", ".cc")]


def _item(name: str, folders: Sequence[str], *extra: object) -> disk_cache.Item:
    digests = {s: disk_cache.digest((source_dir() / s).read_bytes()) for s in _sources(folders)}
    key_fields = {
        "sources": digests,
        "flags": _FLAGS,
        "compiler": compiler(),
        "tvm_ffi": tvm_ffi.__version__,
        "system": [platform.machine(), platform.libc_ver(), installation.cxx_library_name()],
        "extra": extra,
    }
    return disk_cache.Item("shim", name, key_fields)


def _compile_folders(folders: Sequence[str], includes: Mapping[str, Path]) -> dict[str, bytes]:
    """Compiles the folders' sources as two units, and returns the object files by suffix."""
    sources = [source for source in _sources(folders) if source.endswith(".cc")]
    units = {
        ".call.o": [source for source in sources if source not in _APART],
        ".apart.o": [source for source in sources if source in _APART],
    }
    with _ninja_on_path(), ThreadPoolExecutor(len(units)) as pool:
        built = pool.map(lambda unit: _compile_unit(unit, includes), units.values())
        return dict(zip(units, built, strict=True))


def _compile_unit(
    sources: Sequence[str], includes: Mapping[str, Path], flags: Sequence[str] = ()
) -> bytes:
    from tvm_ffi.cpp import build_inline

    # Naming the compiler's own folder again would break the order that its headers rely on.
    includes = {name: path for name, path in includes.items() if path != Path("/usr/include")}
    with _scratch_folder(includes) as folder:
        built = build_inline(
            "unit",
            cpp_sources=[f'#include "csrc/{source}"' for source in sources],
            extra_cflags=[*_FLAGS, *flags, *(f"-isystem {name}" for name in includes)],
            build_directory=str(folder),
            output="unit.o",
        )
        return Path(built).read_bytes()


@contextlib.contextmanager
def _scratch_folder(links: Mapping[str, Path]) -> Iterator[Path]:
    """Yields a folder to build in, where links give each path a name that needs no quoting,
    because tvm-ffi quotes none. tvm-ffi's cache is not used: it ignores headers and its version."""
    from tvm_ffi.cpp import extension

    check_compiler()
    parent = _plain_temporary_folder()
    try:
        with contextlib.ExitStack() as stack:
            private = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="cubin_launcher_", dir=parent)
            )
            for name, target in {"csrc": source_dir(), **links}.items():
                Path(private, name).symlink_to(target)
            # tvm-ffi's own files are in the Python environment, whose path may need quoting too.
            for finder in ("find_include_path", "find_dlpack_include_path", "find_libtvm_ffi"):
                found = Path(getattr(tvm_ffi.libinfo, finder)())
                Path(private, finder).symlink_to(found.parent)
                plain = functools.partial(os.path.join, finder, found.name)
                stack.enter_context(override(extension, finder).applied(plain))
            stack.enter_context(_ninja_on_path())
            yield Path(private)
    except RuntimeError as error:
        raise CompileError(f"cannot build native code with {compiler()}:\n{error}") from error
    except OSError as error:
        raise Error(
            f"cannot build native code in {parent}: {error}; make room there, or choose another "
            "folder with TMPDIR"
        ) from error


def _plain_temporary_folder() -> str:
    """Returns a folder whose real path needs no quoting. tvm-ffi would resolve a link to one."""
    preferred = os.path.realpath(tempfile.gettempdir())
    for folder in map(os.path.realpath, (preferred, *_SPARE_TEMPORARY_FOLDERS)):
        if re.fullmatch(r"[\w/.+-]+", folder, re.ASCII) and os.access(folder, os.W_OK):
            return folder
    raise Error(
        f"building native code needs a temporary folder with only letters, digits and _.+- in its "
        f"path, got {preferred!r}; choose another with TMPDIR"
    )


@contextlib.contextmanager
def _ninja_on_path() -> Iterator[None]:
    """Adds ninja's folder to PATH, which lacks it unless the Python environment is activated."""
    import ninja

    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([before, ninja.BIN_DIR])
    try:
        yield
    finally:
        os.environ["PATH"] = before
