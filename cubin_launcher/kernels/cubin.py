"""Machine code for one kernel, with what launching it takes."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypedDict

from .. import disk_cache, locks
from ..pickling import NeverCopied, Reduced
from . import elf

_log = logging.getLogger("cubin_launcher")

# Triton appends two parameters to every kernel.
TRITONS_HIDDEN = ("global_scratch", "profile_scratch")

_PUBLIC = (
    "name",
    "arch",
    "data",
    "path",
    "symbol",
    "block",
    "cluster",
    "shared_bytes",
    "scratch_bytes",
)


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


class KernelDetails(TypedDict):
    name: str
    symbol: str
    types: list[dict[str, Any]]
    names: list[str | None]


class Details(TritonMetadata, total=False):
    """What a kernel's compiler reported. Only a Triton kernel has the inherited fields."""

    written: list[bool]  # This and the next are a Triton kernel's compat.triton_writes.Writes.
    writes_by_address: bool | None
    names: list[str | None]  # Each parameter's name, where that is known.
    types: list[dict[str, Any]]  # A kernel that is not Triton's has each one's CType, as a dict.
    others: list[KernelDetails]  # The rest are a source's. These are its further kernels.
    log: str  # The compiler's warnings.
    build_dir: str  # The build directory in which the CUBIN cites copies of its source texts.
    cited: list[int]  # The positions in Source.texts of those texts.


class Parameter(NamedTuple):
    """One parameter of a kernel, as the driver takes it."""

    name: str | None
    offset: int
    size: int
    is_hidden: bool  # Triton has added it. It is a pointer to scratch memory, or null.


@dataclass(frozen=True, eq=False)
class Cubin(NeverCopied):
    """A compiled kernel: `data` is the CUBIN, and `path` its file in the build directory. The
    properties say what launching it takes."""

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

    @locks.cached_property
    def resources(self) -> elf.Resources:
        return elf.resources(self.data, self.symbol)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        sizes, hidden = self.layout.parameter_sizes, TRITONS_HIDDEN * ("num_warps" in self.details)
        names = self.details.get("names") or [None] * (len(sizes) - len(hidden))
        parts = zip([*names, *hidden], self.resources.parameter_offsets, sizes, strict=True)
        return tuple(Parameter(*part, at >= len(names)) for at, part in enumerate(parts))

    @property
    def block(self) -> tuple[int, ...] | None:
        """The block that it must be launched with, or None if that is the caller's choice."""
        return self.layout.required_block

    @property
    def cluster(self) -> tuple[int, ...] | None:
        """The cluster that it was compiled for. Triton's grid counts clusters, not blocks."""
        count = self.details.get("num_ctas", 1)
        return (count, 1, 1) if count > 1 else self.layout.cluster

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory that it needs. Only Triton knows that of a kernel."""
        return self.details.get("shared", 0)

    @property
    def scratch_bytes(self) -> int:
        """For each block, the memory to which `global_scratch` must point."""
        return self.details.get("global_scratch_size", 0)

    def with_others(self) -> "list[Cubin]":
        """Returns this kernel, and the others that were compiled with it."""
        others = self.details.get("others", [])
        layouts = elf.read(self.data).kernels if others else {}
        return [
            self,
            *(
                replace(
                    self,
                    name=other["name"],
                    symbol=other["symbol"],
                    layout=layouts[other["symbol"]],
                    details={"types": other["types"], "names": other["names"]},
                )
                for other in others
            ),
        ]

    def __reduce__(self) -> Reduced:
        """No public name makes a Cubin, so a pickle holds just its public attributes."""
        state = {key: getattr(self, key) for key in _PUBLIC}
        state["parameters"] = tuple(SimpleNamespace(**p._asdict()) for p in self.parameters)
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
    stored = [*elf.KernelLayout.__annotations__, *Details.__annotations__]
    return disk_cache.Item("kernels", f"{name}_{arch}", [name, arch, stored, key_fields])


def _cubin_of(item: disk_cache.Item, stored: disk_cache.Stored) -> Cubin:
    metadata = stored.metadata
    layout: dict[str, Any] = {
        key: None if value is None else tuple(value) for key, value in metadata["layout"].items()
    }
    stored_as_is = {key: metadata[key] for key in ("name", "arch", "symbol", "details")}
    path, data = item.path(".cubin"), stored.files[".cubin"]
    return Cubin(path=path, data=data, layout=elf.KernelLayout(**layout), **stored_as_is)
