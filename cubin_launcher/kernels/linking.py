"""nvJitLink, which assembles PTX and links relocatable code."""

import functools
import importlib.metadata
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import disk_cache
from ..errors import CompileError
from . import elf
from .arch import compiler_target

_RELOCATABLE = re.compile(r"-dc$|--device-c$|-rdc|--relocatable-device-code|-ewp|--extensible")


def assembled(ptx: bytes, name: str, capability: int) -> bytes:
    from cuda.core import ObjectCode

    return _link(f"assemble the PTX of {name}", capability, ObjectCode.from_ptx(ptx, name=name))


def linked(cubin: bytes, name: str, capability: int) -> bytes:
    """Links relocatable code with CUDA's device runtime. Any other CUBIN is returned as it is."""
    if not elf.is_relocatable(cubin):
        return cubin
    from cuda.core import ObjectCode

    key()
    runtime = ObjectCode.from_library(_device_runtime().read_bytes(), name="libcudadevrt.a")
    return _link(f"link {name}", capability, ObjectCode.from_cubin(cubin, name=name), runtime)


def _link(what: str, capability: int, *codes: Any) -> bytes:
    from cuda.core import Linker, LinkerOptions

    # The linker's own cache would initialise the driver.
    options = LinkerOptions(arch=compiler_target(capability), no_cache=True)
    try:
        return bytes(Linker(*codes, options=options).link("cubin").code)
    except Exception as error:  # cuda.core's errors have no common base.
        raise CompileError(f"cannot {what}:\n{error}") from error


def key_for(options: Sequence[str]) -> list[object]:
    """Returns the linker's part of the key of a compile with these options."""
    if not any(map(_RELOCATABLE.match, options)):
        return []
    return [*key(), disk_cache.library_fingerprint(_device_runtime())]


@functools.cache
def key() -> list[object]:
    from cuda import pathfinder
    from cuda.bindings import nvjitlink

    try:
        version = nvjitlink.version()
    except RuntimeError as error:
        raise CompileError(
            "assembling PTX and linking need nvJitLink; pip install 'cuda-toolkit[nvjitlink]', or "
            f"this package's cu12 or cu13 extra:\n{error}"
        ) from error
    library = Path(pathfinder.load_nvidia_dynamic_lib("nvJitLink").abs_path)
    fingerprint = disk_cache.library_fingerprint(library)
    return [version, fingerprint, importlib.metadata.version("cuda-core")]


@functools.cache
def _device_runtime() -> Path:
    from cuda import pathfinder

    try:
        return Path(pathfinder.find_static_lib("cudadevrt"))
    except RuntimeError as error:
        raise CompileError(
            "relocatable code is linked with libcudadevrt.a; pip install 'cuda-toolkit[cudart]', "
            f"or this package's cu12 or cu13 extra:\n{error}"
        ) from error
