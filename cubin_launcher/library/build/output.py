"""Writing a library's folder. `clean` imports this without torch, so some imports are delayed."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from ... import disk_cache
from ...errors import Error
from ..format import archive
from ..format.engines import ENGINES, Engine, describe_nodes
from ..format.manifest import Manifest
from . import sources
from .wheel import make_wheel, wheels_in

# These go in a response file, where neither ninja nor the shell expands $ORIGIN. Only the exports
# are visible, so that libraries of different releases never bind to each other's runtime. A library
# is never unloaded, because results and captured graphs can outlive the handle to it.
_LINKER_FLAGS = """
-Wl,--version-script=exports.map -Wl,-z,nodelete -Wl,-soname,{file_name} -Wl,-rpath,$ORIGIN
"""
_SYMBOLS = ("__tvm_ffi_*", "cubin_launcher_[0-9]*")
TVM_FFI_FILE = "libtvm_ffi.so"


def _link(
    file_name: str, source: str, packed: bytes, symbols: Sequence[str], **extra: bytes
) -> bytes:
    from ...shim import build

    inputs = {
        "library.cc": source.encode(),
        **build.runtime_objects(),
        **{f"{name}.o": data for name, data in extra.items()},
        "archive.bin": packed,
        "exports.map": f"{{ global: {'; '.join(symbols)}; local: *; }};".encode(),
        "flags.txt": _LINKER_FLAGS.format(file_name=file_name).encode(),
    }
    return build.link("library", inputs, ["@flags.txt"])


def write_library(
    folder: Path,
    manifest: Manifest,
    parts: Mapping[str, bytes],
    plans_text: str,
    engines: Sequence[tuple[Engine, Path]],
    wheel: bool | str = False,
) -> Path:
    """Writes every file whole, or changes none of them. Returns the shared library's path.

    `engines` are those to write a library for, each with the folder of its headers. `wheel` is as
    for Library.build.
    """
    from ...compat.tvm_ffi_api import tvm_ffi
    from ...shim import build
    from . import header_names

    name, home = manifest["name"], Path(tvm_ffi.__file__).parent
    if f"lib{name}.so" == TVM_FFI_FILE:
        clash = f"a library named {name!r} hides the {TVM_FFI_FILE} that it needs"
        if engines:
            raise ValueError(f"Library.build(): {clash}; choose another name")
        warnings.warn(f"{clash}, so only Python can load it; choose another name", stacklevel=3)
    host = header_names.names_for_host(name)
    files = {folder / cubin["file"]: parts[digest] for digest, cubin in manifest["cubins"].items()}
    packed = archive.pack(parts, manifest["format"])
    for engine, headers in engines:
        nodes = describe_nodes(engine, manifest, disk_cache.digest(packed))
        adapter = build.engine_object(engine.name, headers, engine.header)
        file, source = engine.file_name(name), sources.archive_source()
        with_nodes = archive.pack({**parts, "nodes": nodes}, manifest["format"])
        files[folder / file] = _link(file, source, with_nodes, engine.symbols, engine=adapter)
    if engines:  # Nothing else in an engine's process would have loaded tvm-ffi.
        files[folder / TVM_FFI_FILE] = (home / "lib" / TVM_FFI_FILE).read_bytes()
    contents = [
        _link(f"lib{name}.so", sources.library_source(manifest), packed, _SYMBOLS),
        sources.header(name, manifest["exports"], host).encode(),
        sources.cmake_package(manifest, home, host).encode(),
        sources.stub(manifest).encode(),
        plans_text.encode(),
        json.dumps(manifest, indent=1).encode(),
    ]
    files |= zip(_main_files(folder), contents, strict=True)
    if wheel:
        library, header, _, stub, _, _ = contents
        own = [library, header, sources.cmake_package(manifest, None, host).encode()]
        inside = {path.name: data for path, data in zip(_main_files(folder), own, strict=False)}
        file, data = make_wheel(manifest, inside, stub, build.wheel_module(), wheel)
        files[folder / file] = data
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
    """Returns the files that a build wrote in `folder`, or [] if it has no readable library."""
    try:
        manifest = archive.read_archive(_main_files(folder)[0]).manifest
    except (OSError, ValueError, Error):
        return []
    cubins = [folder / "cubins" / Path(cubin["file"]).name for cubin in manifest["cubins"].values()]
    drafts = filter(disk_cache.is_draft, [*folder.glob(".*"), *folder.glob("cubins/.*")])
    engines = [path for e in ENGINES if (path := folder / e.file_name(folder.name)).is_file()]
    engines += [folder / TVM_FFI_FILE] if engines else []
    return list(
        filter(
            Path.is_file,
            [*cubins, *drafts, *engines, *wheels_in(folder), *_main_files(folder)[::-1]],
        )
    )
