"""One launch of a CUDA kernel, with every argument checked against the parameter's C++ type."""

import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..errors import CompileError
from ..kernels.c_types import CType
from ..kernels.cubin import Cubin
from ..kernels.cuda_program import Program
from ..kernels.declarations import Type
from ..kernels.prebuilt import Prebuilt
from ..plan.plan import Launch, Parameter, Pointer, Scratch, value_expr, value_exprs
from ..shim import occupancy
from ..shim.devices import Device
from ..shim.structs import Packed, Typed
from ..symbolic.expr import const
from ..symbolic.numbers import Int, peek
from . import address_tables, cuda_structs, cuda_values
from .address_tables import WORDS_PER_LAUNCH
from .checks import read_dimensions, type_name
from .cuda_values import Place, TensorMap
from .sites import Loose
from .triton_containers import kernel_arguments

_MAX_BLOCK = (1024, 1024, 64)


@dataclass(frozen=True)
class LaunchOptions:
    strided: tuple[str | int, ...]
    cluster: tuple[int, ...] | None
    cooperative: bool
    dependent: bool


@dataclass(frozen=True)
class CudaDefinition:
    name: str
    code: Program | Prebuilt
    options: LaunchOptions
    is_candidate: bool = False  # It is one of several configs, and is skipped if it does not fit.

    def compile(self, capability: int) -> Cubin:
        return self.code.compile(self.name, capability)


@dataclass(frozen=True)
class CudaCall:
    kernel: CudaDefinition
    config: object  # What was written between the brackets.
    args: Sequence[object]  # They have passed through cuda_structs.normalized.
    is_in_library: bool = False

    is_built_in = False

    @property
    def name(self) -> str:
        return self.kernel.name

    def leaves(self) -> list[object]:
        return kernel_arguments.leaves([self.config, *self.args])

    def constexprs(self) -> dict[str, object]:
        return {}

    def survey(self, device: Device, loose: Loose) -> tuple[Hashable, Callable[[], Cubin]]:
        return self.kernel.code, lambda: self.kernel.compile(device.capability)

    def check_fit(self, device: Device) -> None:
        _, block, shared_bytes = _read_config(self.kernel.name, self.config)
        _check_fit(block, shared_bytes, self.kernel.compile(device.capability), device)

    def lower(self, device: Device, loose: Loose) -> Launch:
        name, options = self.kernel.name, self.kernel.options
        cubin = self.kernel.compile(device.capability)
        grid, block, shared_bytes = _read_config(name, self.config)
        _check_block(block, cubin)
        self._check_cluster(grid, cubin, device)
        if self.kernel.is_candidate:
            self.check_fit(device)
        has_map = any(isinstance(value, TensorMap) for value in self.args)
        if (options.dependent or has_map) and device.capability < 90:
            what = "tensor maps" if has_map else "dependent launches"
            raise ValueError(f"{name}(): {what} need sm_90, got sm_{device.capability}")

        tables: list[Parameter] = []
        parameters = [
            self._parameter(position, *each, cubin, device, tables)
            for position, each in enumerate(self._places(cubin))
        ]
        return Launch(
            cubin,
            value_exprs(grid),
            value_exprs(block),
            value_expr(shared_bytes),
            tuple(parameters),
            cluster=options.cluster,
            cooperative=options.cooperative,
            dependent=options.dependent and not tables,  # It must not start before they are filled.
            setup=_fills(device, tables),
            reaches=tuple(word for word in tables if isinstance(word, Pointer)),
        )

    def _places(self, cubin: Cubin) -> list[tuple[Place, CType]]:
        name, strided = self.kernel.name, self.kernel.options.strided
        types, names = (
            [CType(**fields) for fields in cubin.details["types"]],
            cubin.details["names"],
        )
        if len(self.args) != len(types):
            listed = ", ".join(f"{t} {n or ''}".strip() for t, n in zip(types, names, strict=True))
            raise TypeError(
                f"{name}(): takes {len(types)} arguments, got {len(self.args)}; pass ({listed})"
            )
        roots = [own or position for position, own in enumerate(names)]
        positions = [at for at, ctype in enumerate(types) if not cuda_values.is_number(ctype)]
        choices = {key: roots[at] for at in positions for key in (names[at], at) if key is not None}
        fields = {key for key in strided if "." in str(key) and str(key).split(".")[0] in choices}
        if unknown := [key for key in strided if key not in choices and key not in fields]:
            raise ValueError(
                f"{name}(): 'strided' must list pointer parameters, by name or position, got "
                f"{unknown}; choose from {list(choices)}"
            )
        keys = frozenset(choices.get(key, key) for key in strided)
        places = (Place(name, root, keys, self.is_in_library) for root in roots)
        return [*zip(places, types, strict=True)]

    def _parameter(
        self,
        position: int,
        place: Place,
        ctype: CType,
        cubin: Cubin,
        device: Device,
        tables: list[Parameter],
    ) -> Parameter:
        """Adds to `tables` the words of a list of tensors. They go into scratch memory."""
        value = self.args[position]
        if ctype.entry and type(value) is tuple:
            start = Scratch(8 * len(tables)) if value else const(0)
            tables += (
                cuda_values.pointer_or_address(place.part(i), ctype.entry, x)
                for i, x in enumerate(value)
            )
            return start
        if ctype.is_pointer:
            return cuda_values.pointer(place, ctype, value)
        if cuda_values.is_number(ctype):
            return cuda_values.number(place, ctype, value)
        kind = Type(ctype, cubin.layout.parameter_sizes[position])
        if isinstance(value, tuple) and not isinstance(value, (TensorMap, Typed)):
            kind = self._layout(position, device) or kind
        return cuda_structs.lower(place, kind, value)

    def _layout(self, position: int, device: Device) -> Type | None:
        try:
            types = self.kernel.code.parameter_types(self.kernel.name, device.capability)
        except CompileError as error:
            if not isinstance(self.args[position], Packed):
                raise
            warnings.warn(f"only a struct's size is checked, because {error}", stacklevel=1)
            return None
        return types[position] if types else None

    def _check_cluster(self, grid: tuple[Int, ...], cubin: Cubin, device: Device) -> None:
        chosen, built_in = self.kernel.options.cluster, cubin.layout.cluster
        if chosen and built_in and chosen != built_in:
            raise ValueError(
                f"{cubin.name}(): 'cluster' must be {built_in}, as in the kernel's source, got "
                f"{chosen}; leave it out"
            )
        if chosen and device.capability < 90:
            raise ValueError(f"{cubin.name}(): clusters need sm_90, got sm_{device.capability}")
        for axis, size, step in zip("xyz", grid, chosen or built_in or (), strict=False):
            if size % step != 0:
                raise ValueError(
                    f"{cubin.name}(): grid axis {axis} must be a multiple of the cluster's {step}, "
                    f"got {peek(size)}; round it up"
                )


def check_positional(kernel: str, named: Mapping[str, object]) -> None:
    if named:
        raise TypeError(f"{kernel}(): takes its arguments by position, got {list(named)}")


def _fills(device: Device, words: Sequence[Parameter]) -> tuple[Launch, ...]:
    starts = range(0, len(words), WORDS_PER_LAUNCH)
    fills = (
        address_tables.fill(device, Scratch(8 * at), words[at : at + WORDS_PER_LAUNCH])
        for at in starts
    )
    return tuple(replace(fill, scratch_bytes_per_block=8 * len(words)) for fill in fills)


def _check_fit(block: tuple[Int, ...], shared_bytes: Int, cubin: Cubin, device: Device) -> None:
    """Makes the runtime's checks now, so that a config is skipped even where nothing is run."""
    threads, room = occupancy.most_threads(cubin.resources), device.max_shared_bytes
    room -= cubin.resources.static_shared_bytes
    if math.prod(block) > threads or shared_bytes > room:
        raise ValueError(
            f"{cubin.name}(): a block may have at most {threads} threads and {room} bytes of "
            f"dynamic shared memory, got {peek(math.prod(block))} and {peek(shared_bytes)}; add a "
            "smaller config"
        )


def _read_config(name: str, config: object) -> tuple[tuple[Int, ...], tuple[Int, ...], Int]:
    if not isinstance(config, tuple) or len(config) not in (2, 3):
        count = len(config) if isinstance(config, tuple) else 1
        raise TypeError(
            f"{name}(): the brackets must hold 2 or 3 items, got {count}; write "
            f"{name}[grid, block] or {name}[grid, block, shared_bytes]"
        )
    grid, block, shared, *_ = *config, 0
    if not isinstance(shared, int):
        raise TypeError(f"{name}(): shared_bytes must be an int, got {type_name(shared)}")
    if not 0 <= shared < 2**63:
        raise ValueError(f"{name}(): shared_bytes must be from 0 to the limit, got {peek(shared)}")
    return read_dimensions(name, "grid", grid), read_dimensions(name, "block", block), shared


def _check_block(block: tuple[Int, ...], cubin: Cubin) -> None:
    for axis, size, limit in zip("xyz", block, _MAX_BLOCK, strict=True):
        if not 1 <= size <= limit:
            raise ValueError(
                f"{cubin.name}(): block axis {axis} must be from 1 to {limit}, got "
                f"{peek(size)}; the order is [grid, block]"
            )
    required = cubin.layout.required_block
    if required is not None and block != required:
        raise ValueError(
            f"{cubin.name}(): the block must be {required}, which the kernel was compiled for, "
            f"got {tuple(map(peek, block))}"
        )
