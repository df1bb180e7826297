"""A specialised Triton kernel to a Cubin.

The key is the IR that Triton's front end generates, with the settings of the later stages. However
a function or a constant reaches the kernel, it is in the IR.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TypeVar, cast

from .. import disk_cache, limits, locks
from ..compat import triton_api
from ..compat.triton_writes import Writes, find_writes
from ..errors import CompileError
from . import elf
from .cubin import (
    TRITONS_HIDDEN,
    Compiled,
    Cubin,
    Details,
    TritonMetadata,
    find,
    keep,
    log_compile,
    obtain,
)
from .triton_settings import Settings, current_settings

_T = TypeVar("_T")
_ir_digests: dict[Hashable, str] = {}
_compiled_here: dict[Hashable, tuple[Compiled, object]] = {}


def compile_kernel(name: str, specialization: triton_api.Specialization) -> Cubin:
    """Raises CompileError, whose cause is Triton's own error."""
    if not re.fullmatch(r"[\w$.-]+", name):  # Triton makes paths of it.
        raise ValueError(
            f"a Triton kernel's __name__ must have only letters, digits and _$.-, got {name!r}; "
            "rename it"
        )
    settings, capability = current_settings(specialization), specialization.capability
    front_end = _FrontEnd(name, specialization)
    key = disk_cache.digest(f"{front_end.digest(settings)}-{settings.key}-{_own_key()}".encode())
    if settings.allows_reuse:
        return obtain(name, capability, key, lambda: _build(front_end, settings, key))

    # As in Triton, even a kernel that allows no reuse is compiled only once in a process.
    identity = (key, *map(id, settings.hooks))
    if (known := _compiled_here.get(identity)) is None:
        log_compile(name, capability)
        known = _build(front_end, settings, key), settings.hooks  # Holding them keeps ids unique.
        _remember(_compiled_here, identity, known)
    compiled = known[0]
    contents = [*map(disk_cache.digest, [compiled.data, compiled.ptx or b""]), compiled.details]
    return find(name, capability, contents) or keep(name, capability, contents, compiled)


class _FrontEnd:
    """Generates a kernel's IR at most once, so that what is compiled is what was keyed."""

    def __init__(self, name: str, specialization: triton_api.Specialization) -> None:
        self.name, self.specialization = name, specialization

    @locks.cached_property
    def module(self) -> triton_api.ir.module:
        with _reporting(self.name):
            return self.specialization.generate_ir()

    def digest(self, settings: Settings) -> str:
        description = self.specialization.describe()
        if not description.is_complete:
            return disk_cache.digest(str(self.module).encode())
        identity = (description.values, *description.places, settings.key)
        if (digest := _ir_digests.get(identity)) is None:
            digest = disk_cache.digest(str(self.module).encode())
            _remember(_ir_digests, identity, digest)
        return digest


def _build(front_end: _FrontEnd, settings: Settings, key: str) -> Compiled:
    name, specialization, module = front_end.name, front_end.specialization, front_end.module
    # A file that was replaced for a while has other time stamps, even if it has its contents back.
    stamps = settings.file_stamps()
    with _reporting(name):
        kernel = specialization.compile(module, f"{key}{stamps}" if settings.allows_reuse else None)
    if current_settings(specialization).key != settings.key or settings.file_stamps() != stamps:
        raise CompileError(
            f"one of Triton's settings or files changed while {name} was compiled; call it again"
        )
    metadata = {key: getattr(kernel.metadata, key, None) for key in TritonMetadata.__annotations__}
    try:
        layout = elf.read(kernel.kernel).kernels[kernel.name]
    except ValueError as error:  # Triton's own cache has no checksums.
        raise CompileError(
            f"Triton gave no whole CUBIN for {name}: {error}; delete Triton's cache, which is "
            "$TRITON_CACHE_DIR or ~/.triton/cache"
        ) from error
    count = len(layout.parameter_sizes) - len(TRITONS_HIDDEN)
    writes = Writes([True] * count, writes_by_address=True)
    if not settings.replaces_code:
        text = kernel.asm.get("ttir") or kernel.asm["ttgir"]
        with triton_api.parsed_ir(text, specialization.capability) as parsed:
            writes = find_writes(parsed, kernel.name, count)
    names = [*specialization.parameter_names(has_maps=bool(metadata["tensordesc_meta"]))]
    known = {"names": names if len(names) == count else [None] * count}
    details = cast(Details, metadata | writes._asdict() | known)
    return Compiled(kernel.kernel, kernel.asm.get("ptx", "").encode(), kernel.name, details)


@contextlib.contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton's passes raise plain RuntimeErrors too.
        raise CompileError(f"Triton cannot compile {name}:\n{_log_of(error)}") from error


def _remember(memory: dict[Hashable, _T], key: Hashable, value: _T) -> None:
    if len(memory) >= limits.MAX_PLANS:
        memory.clear()
    memory[key] = value


@functools.cache
def _own_key() -> str:
    """The digest of triton_writes.py. Items hold what it found, so it is part of their key."""
    return disk_cache.digest(Path(inspect.getfile(find_writes)).read_bytes())


def _log_of(error: BaseException) -> str:
    """The messages of `error` and its causes, which Triton chains along the kernel's calls."""
    return f"{error}\n{_log_of(error.__cause__)}" if error.__cause__ else str(error)
