"""Machine code for one kernel, with what launching it takes."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypedDict

from .. import disk_cache, locks
from ..pickling import NeverCopied, Reduced
from . import elf

_log = logging.getLogger("cubin_launcher")

_LAYOUT_FIELDS = [*elf.KernelLayout.__annotations__]  # They are in the key, as items store them.


class TritonMetadata(TypedDict, total=False):
    """The fields of Triton's own metadata that a launch needs, under Triton's names."""

    num_warps: int
    num_ctas: int
    shared: int
    tmem_size: int | None
    global_scratch_size: int
    global_scratch_align: int
    profile_scratch_size: int
    launch_cooperative_grid: bool
    launch_pdl: bool
    tensordesc_meta: list[dict[str, Any]] | None


class Details(TritonMetadata, total=False):
    """What a kernel's compiler reported. Only a Triton kernel has the inherited fields."""

    written: list[bool]  # This and the next are a Triton kernel's compat.triton_writes.Writes.
    writes_by_address: bool | None
    types: list[dict[str, Any]]  # Every other kernel has each parameter's CType, as a dict.
    names: list[str | None]  # It also has each parameter's name, where that is known.
    log: str  # The rest are NVRTC's alone. This holds its warnings.
    build_dir: str  # The build directory in which the CUBIN cites copies of its source texts.
    cited: list[int]  # The positions in Source.texts of those texts.


@dataclass(frozen=True, eq=False)
class Cubin(NeverCopied):
    """A compiled kernel: `data` is the CUBIN, and `path` its file in the build directory."""

    name: str
    arch: str
    path: Path
    data: bytes = field(repr=False)
    symbol: str = field(repr=False)
    layout: elf.KernelLayout = field(repr=False)
    details: Details = field(repr=False)

    @locks.cached_property
    def digest(self) -> str:
        return disk_cache.digest(self.data)

    def __reduce__(self) -> Reduced:
        """No public name makes a Cubin, so a pickle holds just its public attributes."""
        state = {key: vars(self)[key] for key in ("name", "arch", "data", "path")}
        return SimpleNamespace, (), state


class Compiled(NamedTuple):
    data: bytes
    ptx: bytes | None
    symbol: str
    details: Details


def obtain(name: str, capability: int, key_fields: object, build: Callable[[], Compiled]) -> Cubin:
    """The Cubin in the build directory under `key_fields`. `build` runs only if there is none."""
    if cubin := find(name, capability, key_fields):
        return cubin
    log_compile(name, capability)
    return keep(name, capability, key_fields, build())


def log_compile(name: str, capability: int) -> None:
    _log.debug("compiling %s for sm_%s", name, capability)


def find(name: str, capability: int, key_fields: object) -> Cubin | None:
    item = _item(name, capability, key_fields)
    stored = item.read()
    return None if stored is None else _cubin_of(item, stored)


def keep(name: str, capability: int, key_fields: object, compiled: Compiled) -> Cubin:
    metadata = {
        "name": name,
        "arch": f"sm_{capability}",
        "symbol": compiled.symbol,
        "layout": asdict(elf.read(compiled.data).kernels[compiled.symbol]),
        "details": compiled.details,
    }
    files = {".cubin": compiled.data} | ({".ptx": compiled.ptx} if compiled.ptx else {})
    item = _item(name, capability, key_fields)
    return _cubin_of(item, item.write(disk_cache.Stored(metadata, files)))


def _item(name: str, capability: int, key_fields: object) -> disk_cache.Item:
    arch = f"sm_{capability}"
    return disk_cache.Item("kernels", f"{name}_{arch}", [name, arch, _LAYOUT_FIELDS, key_fields])


def _cubin_of(item: disk_cache.Item, stored: disk_cache.Stored) -> Cubin:
    metadata = stored.metadata
    layout: dict[str, Any] = {
        key: None if value is None else tuple(value) for key, value in metadata["layout"].items()
    }
    stored_as_is = {key: metadata[key] for key in ("name", "arch", "symbol", "details")}
    path, data = item.path(".cubin"), stored.files[".cubin"]
    return Cubin(path=path, data=data, layout=elf.KernelLayout(**layout), **stored_as_is)
