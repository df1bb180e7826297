"""Compiling CUDA C++ with NVRTC."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import nvrtc

from .. import disk_cache
from ..errors import CompileError
from . import cuda_source, linking, nvrtc_client
from .arch import compiler_target
from .cubin import Cubin, find, keep, log_compile
from .cuda_source import OWN_HEADERS, PROBE_HEADER, Output, Source
from .nvrtc_includes import IncludeLists

_DEVICE_BY_DEFAULT = "-default-device"
_SIGNS_OF_HOST_CODE = re.compile(r'\bhost\b|"std\b|std::|<<<|\bmain\(|"cuda[A-Z]')
_USE_NVCC = "if the file has host code or needs C++'s library, give compiler='nvcc'"


def obtain(source: Source, capability: int, salt: object = None) -> Cubin:
    """Returns the CUBIN of the source's first kernel. Raises CompileError with NVRTC's log."""
    key_fields = {
        "text": source.text,
        "probe": disk_cache.digest_of_file(str(PROBE_HEADER)),
        "path": source.path and str(source.path),
        "kernels": source.kernels,
        "options": _options(source, capability),
        "headers": source.headers,
        "toolkit": [_toolkit_key(), len(_system_folders()), linking.key_for(source.options)],
        "salt": salt,
    }
    lists = IncludeLists(source.label, key_fields, _system_folders())
    for states in lists.current_states():
        if cubin := find(source.label, capability, [key_fields, states]):
            return cubin
    log_compile(source.label, capability)
    files: dict[str, bytes | None] = {}
    compile_for = functools.partial(run, source, capability, files=files)
    compiled = cuda_source.build(source, capability, compile_for, _hint_for)
    return keep(source.label, capability, [key_fields, lists.add(files)], compiled)


def run(
    source: Source,
    capability: int,
    kernels: Sequence[str],
    ending: str,
    *,
    files: dict[str, bytes | None] | None = None,
) -> Output:
    """Adds to `files` those that NVRTC looked for."""
    text, *headers = source.cited_texts()
    expressions = [
        f"&{name}"
        for position, kernel in enumerate(kernels)
        for name in (kernel, cuda_source.signature_of(position, kernel))
    ]
    own = f"--pre-include={PROBE_HEADER.name}"
    named = dict(zip((name for name, _ in source.headers), headers, strict=True))

    def run_with(*more: str) -> nvrtc_client.Output:
        output = nvrtc_client.run(
            f"{source.text if source.path else text}\n\n{ending}",
            # NVRTC searches beside this name. With a bare one it searches the working directory.
            source.path or OWN_HEADERS / "source.cu",
            named | {PROBE_HEADER.name: PROBE_HEADER.read_text()},
            [own, *more, *_options(source, capability), *(f"-I{f}" for f in _system_folders())],
            expressions,
            source.cited_names(),
        )
        (files if files is not None else {}).update(output.files)
        return output

    # cuda.h, and many a small helper, declare functions without __device__.
    if (output := run_with()).cubin is None and _DEVICE_BY_DEFAULT in output.log:
        output = run_with(_DEVICE_BY_DEFAULT)
    symbols = [*zip(output.lowered[::2], output.lowered[1::2], strict=True)]
    return Output(output.cubin, output.ptx, symbols, source.readable_log(output.log))


def _hint_for(log: str) -> str:
    if missing := re.search(r'open source file "([^"]+)"', log):
        major = version()[0]
        return (
            f"; if {missing[1]} is CUDA's, pip install 'cuda-toolkit[cudart,cccl,"
            f"{'crt' if major >= 13 else 'nvcc'}]=={major}.*' (this package's cu{major} extra); "
            f"if it is yours, add options=['-I...']; {_USE_NVCC}"
        )
    return f"; {_USE_NVCC}" if _SIGNS_OF_HOST_CODE.search(log) else ""


def _options(source: Source, capability: int) -> list[str]:
    options = [f"--gpu-architecture={compiler_target(capability)}"]
    # NVRTC's own cache would load the driver, and keep a second copy of each result.
    options += ["--no-cache"] if version() >= (12, 9) else []
    options += [f"-I{source.path.parent}"] if source.path else []
    return [*options, *source.options]


@functools.cache
def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, pathfinder.DynamicLibNotFoundError) as error:
        raise CompileError(
            "NVRTC is not installed; pip install 'cuda-toolkit[nvrtc]', or this package's cu12 or "
            f"cu13 extra:\n{error}"
        ) from error
    return major, minor


@functools.cache
def _system_folders() -> tuple[Path, ...]:
    found = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    # nvcc's headers may be of another version, so they are used only if cudart's lack crt/.
    if not (found[0] and Path(found[0], "crt").is_dir()):
        found.append(pathfinder.find_nvidia_header_directory("nvcc"))
    return (*dict.fromkeys(Path(folder) for folder in found if folder), OWN_HEADERS)


@functools.cache
def _toolkit_key() -> list[object]:
    builtins = nvrtc_client.library().parent.glob("libnvrtc-builtins.so.{}.{}".format(*version()))
    return [version(), *map(disk_cache.library_fingerprint, [nvrtc_client.library(), *builtins])]
