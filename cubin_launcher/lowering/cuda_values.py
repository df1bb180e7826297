"""The values that a CUDA kernel takes, each checked against a C++ type."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..kernels.c_types import CType
from ..kernels.declarations import by_value
from ..pickling import public
from ..plan import plan
from ..plan.plan import BytesArgument, Parameter, Pointer, value_expr, value_exprs
from ..plan.views import Address, View
from ..shim.structs import POINTER, Typed
from ..symbolic.expr import Expr, const
from ..symbolic.numbers import Symbolic, apply, peek, pin, to_float
from .checks import check_range, pointer_to, type_name

TENSOR_MAP_BYTES = 128
ADDRESS = by_value("unsigned long long")

# CUtensorMapDataType. Any other dtype is moved as the unsigned integer of its size.
_MAP_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_MAP_TYPES_BY_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = (0, 32, 64, 128)


@public
class TensorMap(NamedTuple):
    """Stands for a CUtensorMap over `tensor`, with tiles of the shape `box`, at each launch.

    `swizzle` is 0, 32, 64 or 128 bytes. With `fill_nan`, a load outside the tensor gives NaN in
    place of 0. Unless it is `readonly`, the tensor counts as written.
    """

    tensor: Any
    box: Sequence[int]
    swizzle: int = 0
    fill_nan: bool = False
    readonly: bool = False


class Place(NamedTuple):
    """A parameter of a kernel, or a part of one."""

    kernel: str
    root: str | int
    strided: frozenset[str | int]  # The places that may take tensors with any strides.
    is_in_library: bool
    path: str = ""

    def __str__(self) -> str:
        is_named = isinstance(self.root, str)
        label = f"'{self.root}{self.path}'" if is_named else f"argument {self.root}{self.path}"
        return f"{self.kernel}(): {label}"

    def part(self, key: str | int) -> "Place":
        return self._replace(path=self.path + (f".{key}" if isinstance(key, str) else f"[{key}]"))

    def key(self) -> str | int:
        """Returns what `strided` lists for it. One key covers all the items of an array."""
        field = self.path.partition("[")[0]
        return f"{self.root}{field}" if field else self.root


def pointer(place: Place, ctype: CType, value: object) -> Pointer | Expr:
    if value is None:
        return const(0)
    if isinstance(value, Typed) and value.kind == POINTER:
        if not isinstance(value.value, View):
            check_address(place, value.value)
            return number(place, ADDRESS, value.value)
        value = value.value
    if not isinstance(value, View):
        is_table = type(value) is tuple and ctype.entry
        raise TypeError(
            f"{place} must be a tensor or None for {ctype}, got {type_name(value)}; "
            + ("make a tensor of the addresses" if is_table else "check the order of the arguments")
        )
    accepted = None if isinstance(value, Address) else ctype.tensor_dtypes
    if accepted is not None and value.dtype.name not in accepted:
        raise TypeError(
            f"{place} must be {' or '.join(accepted)}, got {value.dtype}; cast it or compile a "
            f"{value.dtype} variant"
        )
    if place.strided.isdisjoint((place.root, place.key())) and not value.is_contiguous():
        raise ValueError(
            f"{place} must be contiguous, got shape {tuple(map(peek, value.shape))} with strides "
            f"{tuple(map(peek, value.strides))}; make it contiguous, or give "
            f"strided=[{place.key()!r}] if the kernel handles strides"
        )
    if value.address() % ctype.alignment != 0:
        raise ValueError(
            f"{place} must be aligned to {ctype.alignment} bytes for {ctype}, got an address "
            f"{peek(value.address() % ctype.alignment)} bytes past that; pass a fresh copy"
        )
    return pointer_to(value, str(place), written=not ctype.is_const)


def pointer_or_address(place: Place, ctype: CType, value: object) -> Pointer | Expr:
    """In a struct or a list, a bare integer cannot be an argument that is out of order."""
    is_address = isinstance(value, int) and not isinstance(value, bool)
    return pointer(place, ctype, Typed(POINTER, value) if is_address else value)


def check_address(place: Place, address: object) -> None:
    is_fixed = isinstance(address, int) and not isinstance(address, Symbolic)
    if place.is_in_library and is_fixed and address:
        raise ValueError(
            f"{place} must point into an argument of the export, got the fixed address "
            f"{address:#x}, which means nothing in another process; pass that tensor as an argument"
        )


def is_number(ctype: CType) -> bool:
    """Whether a Python number is passed for it. An 8-bit float is passed as its byte."""
    return bool(ctype.scalar and not (ctype.is_pointer or ctype.scalar.name.startswith("float8")))


def number(place: Place, ctype: CType, value: object) -> Pointer | Expr:
    dtype = ctype.scalar
    assert dtype is not None
    is_float = "float" in dtype.name
    if isinstance(value, Typed):
        is_rounded_here = value.kind not in (POINTER, dtype.name)
        value = ctypes.c_float(pin(value.value)).value if is_rounded_here else value.value
    if isinstance(value, Address) and dtype.bits == 64 and not is_float:
        return pointer_to(value, str(place), written=True)
    if is_float and isinstance(value, (int, float)):
        wide = to_float(value)
        return value_expr(wide if dtype.bits == 64 else apply(f"{dtype.name}_bits", wide))
    if not isinstance(value, int):
        wanted = "a number" if is_float else "an integer"
        remedy = "convert it with int()" if isinstance(value, float) else "check the order"
        raise TypeError(f"{place} must be {wanted} for {ctype}, got {type_name(value)}; {remedy}")
    bits = 1 if dtype.name == "bool" else dtype.bits
    check_range(str(place), value, str(ctype), bits, signed=dtype.name.startswith("int"))
    return value_expr(value)


def raw_bytes(place: Place, ctype: object, size: int, value: bytes | BytesArgument) -> Parameter:
    length = len(value) if isinstance(value, bytes) else value.size
    if length != size:
        raise ValueError(
            f"{place} must be {size} bytes for {ctype}, got {length}; match its fields and "
            "padding, as numpy.dtype(..., align=True) does"
        )
    return value


def tensor_map(place: Place, value: TensorMap) -> plan.TensorMap:
    view, swizzle = value.tensor, pin(value.swizzle)
    if not isinstance(view, View) or view.dtype.itemsize not in _MAP_TYPES_BY_SIZE:
        raise TypeError(
            f"{place} must map a tensor with elements of up to 8 bytes, got "
            f"{view.dtype if isinstance(view, View) else type_name(view)}; write "
            "cl.TensorMap(tensor, box)"
        )
    size, is_float = view.dtype.itemsize, _MAP_TYPES.get(view.dtype.name, 0) >= 6
    box: list[Any] = [*map(pin, value.box if isinstance(value.box, (tuple, list)) else [value.box])]
    is_shape = 1 <= len(box) == view.rank <= 5 and all(isinstance(n, int) for n in box)
    if not (is_shape and all(0 < n <= 256 for n in box) and box[-1] * size % 16 == 0):
        raise ValueError(
            f"{place} must have a box with a size from 1 to 256 for each of 1 to 5 dimensions, the "
            f"last a multiple of 16 bytes, got {box} for {view.dtype} of rank {view.rank}"
        )
    if swizzle not in _SWIZZLES or 0 < swizzle < box[-1] * size:
        raise ValueError(
            f"{place} must have a swizzle of 0, or of 32, 64 or 128 bytes that holds a row of the "
            f"box, got {swizzle!r} for rows of {box[-1] * size} bytes"
        )
    if value.fill_nan and not is_float:
        raise ValueError(
            f"{place} can fill with NaN only a float of 16 to 64 bits, got {view.dtype}"
        )
    outer = zip(view.shape[:-1], view.strides, strict=False)
    strides = [16 if step * size % 16 and extent == 1 else step * size for extent, step in outer]
    base = pointer_to(view, str(place), written=not value.readonly)
    if not (
        isinstance(base, Pointer)
        and all(0 < extent <= 2**32 for extent in view.shape)
        and (view.strides[-1] == 1 or view.shape[-1] == 1)
        and view.address() % 16 == 0
        and all(stride % 16 == 0 and 0 <= stride < 2**40 for stride in strides)
    ):
        raise ValueError(
            f"{place} must map a tensor that is not empty, with a last stride of 1, and its start "
            f"and other strides aligned to 16 bytes, got shape {[*map(peek, view.shape)]} with "
            f"strides {[*map(peek, view.strides)]}; map a padded copy"
        )
    return plan.TensorMap(
        base=base,
        shape=value_exprs(view.shape[::-1]),
        byte_strides=value_exprs(strides[::-1]),
        box=tuple(box[::-1]),
        element_type=_MAP_TYPES.get(view.dtype.name, _MAP_TYPES_BY_SIZE[size]),
        element_bytes=size,
        swizzle=_SWIZZLES.index(swizzle),
        fill_nan=bool(value.fill_nan),
    )
