"""Compiling csrc/, once per build directory: the runtime, and the shim that is linked from it."""

from __future__ import annotations

import contextlib
import functools
import importlib.resources
import logging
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

import torch

from .. import store
from ..errors import CompileError, Error
from ..overrides import override
from .ffi import tvm_ffi

MODULE_NAME = "cubin_launcher_shim"

_FLAGS = ["-fvisibility=hidden", "-ffp-contract=off", "-fno-plt"]
_RUNTIME_FOLDERS = (".", "library")
# The rest of the runtime, and of the entry, is one unit each, so that a call is inlined across
# files. These are off that path, and compile beside it.
_APART = (
    *("error.cc", "json.cc", "plan.cc", "program.cc", "text.cc"),
    *("library/archive.cc", "library/shapes.cc", "python/exports.cc", "python/xla.cc"),
)
_TORCH_LIBRARIES = ("c10", "torch_cpu", "torch_python")
_SPARE_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_log = logging.getLogger("cubin_launcher")


def source_dir() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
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


def python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise CompileError(
            f"building the shim needs Python.h, as Triton does, and {folder} has none; "
            "install your Python's development package, such as python3-dev"
        )
    return folder


def shim_path() -> Path:
    """Builds the shim unless the build directory has it. A warm start needs no compiler."""
    versions = sysconfig.get_config_var("SOABI"), torch.__version__, torch.version.git_version
    entry = _entry(MODULE_NAME, (*_RUNTIME_FOLDERS, "python"), *versions)
    if entry.read() is None:
        _log.info("building the shim, once, into %s", entry.path(".so"))
        home = Path(torch.__file__).parent
        includes = {"python": python_headers(), "torch": home / "include"}
        with _ninja_on_path(), ThreadPoolExecutor(1) as pool:
            runtime = pool.submit(runtime_objects)
            objects = {f"python{k}": v for k, v in _compile_folders(["python"], includes).items()}
            flags = ["-Ltorch", *(f"-l{name}" for name in _TORCH_LIBRARIES)]
            linked = link(MODULE_NAME, objects | runtime.result(), flags, {"torch": home / "lib"})
        entry.write(store.Stored({}, {".so": linked}))
    return entry.path(".so")


def runtime_objects() -> dict[str, bytes]:
    """All of csrc/ that knows nothing of Python, as object files by name."""
    entry = _entry("runtime", _RUNTIME_FOLDERS)
    stored = entry.read() or entry.write(store.Stored({}, _compile_folders(_RUNTIME_FOLDERS, {})))
    return {f"runtime{suffix}": data for suffix, data in stored.files.items()}


def engine_object(engine: str, headers: Path, header: str) -> bytes:
    """The adapter of csrc/engines/ for one engine, whose main header is `headers/header`."""
    version = store.digest((headers / header).read_bytes())
    entry = _entry(engine, (*_RUNTIME_FOLDERS, "engines"), version)
    if (stored := entry.read()) is None:
        # TensorRT's headers include CUDA's, of which Triton has a copy.
        triton = Path(str(importlib.resources.files("triton")))
        includes = {"engine": headers, "cuda": triton / "backends/nvidia/include"}
        built = _compile_unit(
            [f"engines/{unit}.cc" for unit in ("node", "workspace", engine)], includes
        )
        stored = entry.write(store.Stored({}, {".o": built}))
    return stored.files[".o"]


def link(
    name: str,
    files: Mapping[str, bytes],
    flags: Sequence[str] = (),
    folders: Mapping[str, Path] | None = None,
) -> bytes:
    """A shared library of the .cc and .o files among `files`. All names must be plain; `flags`
    know `folders` by theirs."""
    from tvm_ffi.cpp import build

    with _workshop(folders or {}) as folder:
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


def _entry(name: str, folders: Sequence[str], *extra: str) -> store.Entry:
    key_fields = {
        "sources": {s: store.digest((source_dir() / s).read_bytes()) for s in _sources(folders)},
        "flags": _FLAGS,
        "compiler": compiler(),
        "tvm_ffi": tvm_ffi.__version__,
        "system": [platform.machine(), platform.libc_ver()],
        "extra": extra,
    }
    return store.Entry("shim", name, key_fields)


def _compile_folders(folders: Sequence[str], includes: Mapping[str, Path]) -> dict[str, bytes]:
    """Object files by suffix."""
    sources = [source for source in _sources(folders) if source.endswith(".cc")]
    units = {
        ".call.o": [source for source in sources if source not in _APART],
        ".apart.o": [source for source in sources if source in _APART],
    }
    with _ninja_on_path(), ThreadPoolExecutor(len(units)) as pool:
        built = pool.map(lambda unit: _compile_unit(unit, includes), units.values())
        return dict(zip(units, built, strict=True))


def _compile_unit(sources: Sequence[str], includes: Mapping[str, Path]) -> bytes:
    from tvm_ffi.cpp import build_inline

    with _workshop(includes) as folder:
        built = build_inline(
            "unit",
            cpp_sources=[f'#include "csrc/{source}"' for source in sources],
            extra_cflags=[*_FLAGS, *(f"-isystem {name}" for name in includes)],
            build_directory=str(folder),
            output="unit.o",
        )
        return Path(built).read_bytes()


@contextlib.contextmanager
def _workshop(links: Mapping[str, Path]) -> Iterator[Path]:
    """tvm-ffi does not quote paths for ninja or the shell, so it sees only plain ones. Its own
    cache is not used: the key there covers neither headers nor its version."""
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
            # Its own files are in the Python environment, whose path may be anything.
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
    """A link to $TMPDIR would not do, because tvm-ffi resolves the paths of sources."""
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
    """pip puts it in the environment's bin, which is not on PATH unless that is activated."""
    import ninja

    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([before, ninja.BIN_DIR])
    try:
        yield
    finally:
        os.environ["PATH"] = before
