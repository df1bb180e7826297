"""One launch of a CUDA kernel, with every argument checked against the parameter's C++ type."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from ..kernels.c_types import CType
from ..kernels.cubin import Cubin
from ..plan.plan import BytesArgument, Launch, Parameter, value_expr, value_exprs
from ..plan.views import View
from ..shim.devices import Device
from ..symbolic.expr import const
from ..symbolic.numbers import Int, apply, peek, to_float
from .checks import check_range, pointer_to, read_dimensions, type_name
from .sites import Loose
from .triton_containers import kernel_arguments

_MAX_BLOCK = (1024, 1024, 64)


@dataclass(frozen=True)
class CudaDefinition:
    name: str
    compile: Callable[[int], Cubin]
    strided: tuple[str | int, ...]
    cluster: tuple[int, ...] | None
    cooperative: bool


@dataclass(frozen=True)
class CudaCall:
    kernel: CudaDefinition
    config: object  # What was written between the brackets.
    args: Sequence[object]

    is_built_in = False

    @property
    def name(self) -> str:
        return self.kernel.name

    def leaves(self) -> list[object]:
        return kernel_arguments.leaves([self.config, *self.args])

    def constexprs(self) -> dict[str, object]:
        return {}

    def survey(self, device: Device, loose: Loose) -> tuple[Hashable, Callable[[], Cubin]]:
        return self.kernel, lambda: self.kernel.compile(device.capability)

    def lower(self, device: Device, loose: Loose) -> Launch:
        name, cubin = self.kernel.name, self.kernel.compile(device.capability)
        grid, block, shared_bytes = _read_config(name, self.config)
        _check_block(block, cubin)
        self._check_cluster(grid, cubin, device)

        types = [CType(**fields) for fields in cubin.details["types"]]
        names = cubin.details["names"]
        if len(self.args) != len(types):
            listed = ", ".join(f"{t} {n or ''}".strip() for t, n in zip(types, names, strict=True))
            raise TypeError(
                f"{name}(): takes {len(types)} arguments, got {len(self.args)}; pass ({listed})"
            )
        strided = self._strided_positions(types, names)
        parameters = []
        for position, (ctype, value) in enumerate(zip(types, self.args, strict=True)):
            label = names[position] or position
            subject = f"{name}(): " + (f"'{label}'" if names[position] else f"argument {label}")
            if ctype.is_pointer:
                remedy = None if position in strided else f"strided=[{label!r}]"
                parameters.append(_pointer(subject, ctype, value, remedy))
            else:
                size = cubin.layout.parameter_sizes[position]
                parameters.append(_by_value(subject, ctype, size, value))
        return Launch(
            cubin,
            value_exprs(grid),
            value_exprs(block),
            value_expr(shared_bytes),
            tuple(parameters),
            cluster=self.kernel.cluster,
            cooperative=self.kernel.cooperative,
        )

    def _check_cluster(self, grid: tuple[Int, ...], cubin: Cubin, device: Device) -> None:
        chosen, built_in = self.kernel.cluster, cubin.layout.cluster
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

    def _strided_positions(self, types: list[CType], names: list[str | None]) -> set[int]:
        positions = [position for position, ctype in enumerate(types) if ctype.is_pointer]
        pointers = {key: at for at in positions for key in (names[at], at) if key is not None}
        if unknown := [key for key in self.kernel.strided if key not in pointers]:
            raise ValueError(
                f"{self.kernel.name}(): 'strided' must list pointer parameters, by name or "
                f"position, got {unknown}; choose from {list(pointers)}"
            )
        return {pointers[key] for key in self.kernel.strided}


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


def _pointer(subject: str, ctype: CType, value: object, strided_remedy: str | None) -> Parameter:
    if value is None:
        return const(0)
    if not isinstance(value, View):
        raise TypeError(
            f"{subject} must be a tensor or None for {ctype}, got {type_name(value)}; check the "
            "order of the arguments"
        )
    accepted = ctype.tensor_dtypes
    if accepted is not None and value.dtype.name not in accepted:
        raise TypeError(
            f"{subject} must be {' or '.join(accepted)}, got {value.dtype}; cast it or compile a "
            f"{value.dtype} variant"
        )
    if strided_remedy and not value.is_contiguous():
        raise ValueError(
            f"{subject} must be contiguous, got shape {tuple(map(peek, value.shape))} with strides "
            f"{tuple(map(peek, value.strides))}; make it contiguous, or give {strided_remedy} if "
            "the kernel handles strides"
        )
    if value.address() % ctype.alignment != 0:
        raise ValueError(
            f"{subject} must be aligned to {ctype.alignment} bytes for {ctype}, got an address "
            f"{peek(value.address() % ctype.alignment)} bytes past that; pass a fresh copy"
        )
    return pointer_to(value, subject, written=not ctype.is_const)


def _by_value(subject: str, ctype: CType, size: int, value: object) -> Parameter:
    dtype = ctype.scalar
    if dtype is None or dtype.name.startswith("float8"):
        return _bytes(subject, ctype, size, value)
    is_float = "float" in dtype.name
    if is_float and isinstance(value, (int, float)):
        wide = to_float(value)
        return value_expr(wide if dtype.bits == 64 else apply(f"{dtype.name}_bits", wide))
    if not isinstance(value, int):
        wanted = "a number" if is_float else "an integer"
        remedy = "convert it with int()" if isinstance(value, float) else "check the order"
        raise TypeError(f"{subject} must be {wanted} for {ctype}, got {type_name(value)}; {remedy}")
    bits = 1 if dtype.name == "bool" else dtype.bits
    check_range(subject, value, str(ctype), bits, signed=dtype.name.startswith("int"))
    return value_expr(value)


def _bytes(subject: str, ctype: CType, size: int, value: object) -> Parameter:
    if not isinstance(value, (bytes, BytesArgument)):
        raise TypeError(
            f"{subject} must be {size} bytes for {ctype}, got {type_name(value)}; pass bytes, or a "
            "NumPy scalar of a structured dtype"
        )
    length = len(value) if isinstance(value, bytes) else value.size
    if length != size:
        raise ValueError(
            f"{subject} must be {size} bytes for {ctype}, got {length}; match its fields and "
            "padding, as numpy.dtype(..., align=True) does"
        )
    return value
