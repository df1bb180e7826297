"""The folder that a build writes."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from ... import disk_cache
from ...errors import Error
from ..format import archive
from ..format.engines import ENGINES, Engine, describe_nodes
from ..format.manifest import Manifest
from . import header_names, sources

# A response file, which neither ninja nor the shell reads. Only the exports are visible, so that
# libraries of different releases never bind to each other's runtime. A library is never unloaded,
# because results and captured graphs can outlive the handle to it.
_LINKER_FLAGS = """
-Wl,--version-script=exports.map -Wl,-z,nodelete -Wl,-soname,{file_name} -Wl,-rpath,$ORIGIN
"""
_SYMBOLS = ("__tvm_ffi_*", "cubin_launcher_[0-9]*")
TVM_FFI_FILE = "libtvm_ffi.so"


def _link(
    file_name: str,
    source: str,
    parts: Mapping[str, bytes],
    symbols: Sequence[str],
    **objects: bytes,
) -> bytes:
    from ...shim import build

    inputs = {
        "library.cc": source.encode(),
        **build.runtime_objects(),
        **{f"{name}.o": data for name, data in objects.items()},
        "archive.bin": archive.pack(parts),
        "exports.map": f"{{ global: {'; '.join(symbols)}; local: *; }};".encode(),
        "flags.txt": _LINKER_FLAGS.format(file_name=file_name).encode(),
    }
    return build.link("library", inputs, ["@flags.txt"])


def _engine_library(
    engine: Engine, headers: Path, manifest: Manifest, parts: Mapping[str, bytes]
) -> bytes:
    from ...shim import build

    nodes = describe_nodes(engine, manifest, disk_cache.digest(archive.pack(parts)))
    adapter = build.engine_object(engine.name, headers, engine.header)
    file_name, source = engine.file_name(manifest["name"]), sources.archive_source()
    return _link(file_name, source, {**parts, "nodes": nodes}, engine.symbols, engine=adapter)


def write_library(
    folder: Path,
    manifest: Manifest,
    parts: Mapping[str, bytes],
    plans_text: str,
    engines: Sequence[tuple[Engine, Path]],
) -> Path:
    """Every file appears whole, and none changes unless all could be written.

    `engines` are those to write a library for, each with the folder of its headers.
    """
    from ...compat.tvm_ffi_api import tvm_ffi

    name, home = manifest["name"], Path(tvm_ffi.__file__).parent
    if f"lib{name}.so" == TVM_FFI_FILE:
        clash = f"a library named {name!r} hides the {TVM_FFI_FILE} that it needs"
        if engines:
            raise ValueError(f"Library.build(): {clash}; choose another name")
        warnings.warn(f"{clash}, so only Python can load it; choose another name", stacklevel=3)
    host = header_names.names_for_host(name)
    for_engines = {
        folder / engine.file_name(name): _engine_library(engine, headers, manifest, parts)
        for engine, headers in engines
    }
    if for_engines:  # Nothing else in an engine's process would have loaded it.
        for_engines[folder / TVM_FFI_FILE] = (home / "lib" / TVM_FFI_FILE).read_bytes()
    contents = [
        _link(f"lib{name}.so", sources.library_source(manifest), parts, _SYMBOLS),
        sources.header(name, manifest["exports"], host).encode(),
        sources.cmake_package(manifest, home, host).encode(),
        sources.stub(manifest).encode(),
        plans_text.encode(),
        json.dumps(manifest, indent=1).encode(),
    ]
    files = {folder / facts["file"]: parts[digest] for digest, facts in manifest["cubins"].items()}
    files |= for_engines
    files |= zip(_main_files(folder), contents, strict=True)
    try:
        (folder / "cubins").mkdir(parents=True, exist_ok=True)
        outdated = [path for path in own_files(folder) if path not in files]
        disk_cache.publish(files)
        for path in outdated:
            if not disk_cache.is_draft(path):  # Another build may be writing it.
                path.unlink(missing_ok=True)
    except OSError as error:
        raise Error(
            f"cannot write the library to {folder}: {error.strerror}; make room there, or choose "
            "another folder"
        ) from error
    return _main_files(folder)[0]


def _main_files(folder: Path) -> list[Path]:
    patterns = ("lib{}.so", "{}.h", "{}Config.cmake", "{}.pyi", "plans.txt", "manifest.json")
    return [folder / pattern.format(folder.name) for pattern in patterns]


def own_files(folder: Path) -> list[Path]:
    """What a build wrote there, by the manifest inside the library. Empty if there is none."""
    try:
        manifest = archive.read_archive(_main_files(folder)[0]).manifest
    except (OSError, ValueError, Error):
        return []
    cubins = [folder / "cubins" / Path(facts["file"]).name for facts in manifest["cubins"].values()]
    drafts = filter(disk_cache.is_draft, [*folder.glob(".*"), *folder.glob("cubins/.*")])
    engines = [path for e in ENGINES if (path := folder / e.file_name(folder.name)).is_file()]
    engines += [folder / TVM_FFI_FILE] if engines else []
    return [
        path for path in (*cubins, *drafts, *engines, *_main_files(folder)[::-1]) if path.is_file()
    ]
