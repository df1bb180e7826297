"""A struct that is passed by value, laid out as the compiler has it."""

import bisect
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from ..kernels.c_types import CType
from ..kernels.declarations import Field, Type, by_value
from ..plan.plan import BytesArgument, Parameter, Piece, Struct, value_expr
from ..plan.views import View
from ..shim.structs import HIDDEN_OBJECT, OBJECT, POINTER, RAW, Leaf, Packed, Typed
from ..symbolic.numbers import Int, pin
from . import cuda_values
from .checks import check_range, type_name
from .cuda_values import TENSOR_MAP_BYTES, Place, TensorMap

_ANY_POINTER = Type(CType("void", True, False, 1), 8)
_C_NAMES = {"float16": "__half", "float32": "float", "float64": "double", "bool": "bool"}


class Named(NamedTuple):
    """A dataclass, a named tuple or a dict, in a form that the walk over arguments opens."""

    names: tuple[Any, ...]
    values: tuple[object, ...]


def normalized(
    value: Any,
    prepare: Callable[[Any], Any] = lambda value: value,
    load: Callable[[Any, str], object] = getattr,
) -> object:
    """Returns an argument that has only tuples for containers. A trace gives the two functions:
    the first sees each part before it is opened, and the second reads a dataclass's field."""

    def each(items: Any) -> tuple[Any, ...]:
        return tuple(normalized(item, prepare, load) for item in items)

    value = prepare(value)
    if isinstance(value, (Packed, Named, TensorMap, Typed)):
        return type(value)(*each(value))
    if isinstance(value, dict):
        return Named(each(value), each(value.values()))
    if isinstance(value, (tuple, list)):
        names = getattr(value, "_fields", None)
        return each(value) if names is None else Named(names, each(value))
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, (View, BytesArgument)):
        names = tuple(field.name for field in dataclasses.fields(value))
        return Named(names, each(load(value, name) for name in names))
    return value


def lower(place: Place, kind: Type, value: object) -> Parameter:
    """Takes a parameter that is neither a pointer nor a number."""
    pieces = tuple(_pieces(place, kind, value, 0))
    is_whole = len(pieces) == 1 and pieces[0].size == kind.size
    return pieces[0].value if is_whole else Struct(kind.size, pieces)


def _pieces(place: Place, kind: Type, value: Any, start: int) -> Iterator[Piece]:
    if kind.ctype.is_pointer:
        yield Piece(start, 8, cuda_values.pointer_or_address(place, kind.ctype, value))
    elif isinstance(value, (bytes, BytesArgument)):
        yield Piece(start, kind.size, cuda_values.raw_bytes(place, kind, kind.size, value))
    elif cuda_values.is_number(kind.ctype):
        yield Piece(start, kind.size, cuda_values.number(place, kind.ctype, value))
    elif isinstance(value, Packed):
        yield from _packed(place, kind, value, start)
    elif isinstance(value, TensorMap):
        # A CUtensorMap is an array of integers, and so is whatever a file declares in its place.
        scalars = (leaf.type.ctype for leaf in _leaves(kind, "", 0))
        is_other = any(each.is_pointer or "float" in str(each.scalar) for each in scalars)
        if kind.size != TENSOR_MAP_BYTES or is_other:
            raise TypeError(f"{place} must be {kind}, got a TensorMap; check the order")
        yield Piece(start, kind.size, cuda_values.tensor_map(place, value))
    elif kind.item and type(value) is tuple:
        if len(value) > kind.count:
            raise ValueError(
                f"{place} must have at most {kind.count} items for {kind}, got {len(value)}; "
                "launch it in parts"
            )
        for index, item in enumerate(value):
            yield from _pieces(place.part(index), kind.item, item, start + index * kind.item.size)
    elif (kind.fields or kind.size == 1) and type(value) in (tuple, Named):  # It may be empty.
        yield from _fields(place, kind, value, start)
    else:
        _refuse_form(place, kind, value)


def _refuse_form(place: Place, kind: Type, value: object) -> NoReturn:
    forms = "a dataclass, a dict, a tuple, " * bool(kind.fields) + "a list, " * bool(kind.item)
    raise TypeError(
        f"{place} must be {kind.size} bytes for {kind}, got {type_name(value)}; pass {forms}bytes, "
        "a ctypes struct, or a NumPy scalar of a structured dtype"
    )


def _are_rivals(a: Field, b: Field) -> bool:
    """Whether they are of two members of one union."""
    return any(dict(a.unions).get(union, member) != member for union, member in b.unions)


def _completed(kind: Type, given: Iterable[Field] = ()) -> list[Field]:
    """Adds each field that goes with those given. Of other unions that is the first member."""
    fields = [*given]
    for field in kind.fields:
        if field not in fields and not any(_are_rivals(field, other) for other in fields):
            fields.append(field)
    return fields


def _by_position(place: Place, kind: Type, value: tuple[Any, ...]) -> list[tuple[Field, object]]:
    """As in C++'s braces, a union takes its first member, and a struct that only wraps an array or
    another struct takes that one's items."""
    fields = _completed(kind)
    only_wraps = len(fields) == 1 and (fields[0].type.item or fields[0].type.fields)
    if only_wraps and not (len(value) == 1 and isinstance(value[0], (tuple, bytes, BytesArgument))):
        return [(fields[0], value)]
    if len(value) != len(fields):
        raise TypeError(
            f"{place} must have {len(fields)} items for {kind}, got {len(value)}; pass "
            f"({', '.join(field.name for field in fields)})"
        )
    return [*zip(fields, value, strict=True)]


def _by_name(place: Place, kind: Type, value: Named) -> list[tuple[Field, object]]:
    fields = {field.name: field for field in kind.fields}
    if len(fields) < len(kind.fields):
        raise TypeError(
            f"{place} must be a tuple, since {kind} has two fields of one name, got named fields"
        )
    given = [fields[name] for name in value.names if name in fields]
    missing = [field.name for field in _completed(kind, given)[len(given) :]]
    unknown = [name for name in value.names if name not in fields]
    if missing or unknown:
        faults = [f"none for {missing}"] * bool(missing) + [f"unknown {unknown}"] * bool(unknown)
        raise TypeError(
            f"{place} must have the fields of {kind}, {[*fields]}, got {' and '.join(faults)}; "
            "give None or 0 for one that is unused"
        )
    for a, b in itertools.combinations([field for field in given if field.unions], 2):
        if _are_rivals(a, b):
            raise TypeError(
                f"{place} must have one member of a union, got {a.name} and {b.name}; leave one out"
            )
    return [*zip(given, value.values, strict=True)]


def _fields(place: Place, kind: Type, value: Any, start: int) -> Iterator[Piece]:
    bit_fields: dict[int, Int] = {}  # By offset, each byte that they take.
    for field, item in (_by_name if isinstance(value, Named) else _by_position)(place, kind, value):
        if field.bits is None:
            yield from _pieces(place.part(field.name), field.type, item, start + field.offset)
        else:
            for offset, byte in _bytes_of_bits(place.part(field.name), field, item):
                bit_fields[offset] = bit_fields.get(offset, 0) | byte
    yield from (Piece(start + offset, 1, value_expr(byte)) for offset, byte in bit_fields.items())


def _bytes_of_bits(place: Place, field: Field, value: Any) -> Iterator[tuple[int, Int]]:
    assert field.bits is not None
    (lowest, width), ctype = field.bits, field.type.ctype
    cuda_values.number(place, ctype, value)
    is_signed = str(ctype.scalar).startswith("int")
    check_range(str(place), value, f"{width} bits", width, signed=is_signed)
    for byte in range(lowest // 8, (lowest + width + 7) // 8):
        shift, mask = lowest - 8 * byte, ((1 << width) - 1 << lowest) >> 8 * byte & 0xFF
        part = (value & 0xFF) << shift if shift >= 0 else value >> -shift
        yield field.offset + byte, part & mask


def _packed(place: Place, kind: Type, value: Packed, start: int) -> Iterator[Piece]:
    """The struct's own layout counts, so that its fields may have any names."""
    yield Piece(start, kind.size, cuda_values.raw_bytes(place, kind, kind.size, value.data))
    own = {leaf[1]: Leaf(tuple(leaf[0]), *leaf[1:]) for leaf in json.loads(value.layout)}
    theirs = {field.offset: field for field in _leaves(kind, "", 0)}
    if any(leaf.kind == HIDDEN_OBJECT for leaf in own.values()):
        raise TypeError(
            f"{place} must not have a py_object in a union or beside a bit field, got one; make it "
            "a c_void_p, or pass a dataclass or a dict"
        )
    _check_layout(place, kind, own, theirs)
    offsets = [*map(pin, value.offsets)]
    for name, offset, held, *_ in theirs.values() if isinstance(value.data, bytes) else ():
        if held.ctype.is_pointer and offset not in offsets:
            address = int.from_bytes(value.data[offset : offset + 8], "little")
            cuda_values.check_address(place._replace(path=place.path + name), address)
    for offset, item in zip(offsets, value.values, strict=True):
        leaf, field = own[offset], theirs.get(offset)
        is_known = field is not None and field.type.size == leaf.size
        part = place._replace(path=place.path + (field.name if field else _spelled(leaf)))
        own_type = field.type if field and is_known and _agree(leaf, field, strictly=True) else None
        yield from _pieces(part, own_type or _type_of(leaf), item, start + offset)


def _type_of(leaf: Leaf) -> Type:
    if leaf.kind in (OBJECT, POINTER):
        return _ANY_POINTER
    return Type(by_value(_C_NAMES.get(leaf.kind, f"{leaf.kind}_t")), leaf.size)


def _leaves(kind: Type, path: str, start: int) -> Iterator[Field]:
    """Leaves out unions and bit fields, whose bytes may hold anything."""
    if kind.item:
        for index in range(kind.count):
            yield from _leaves(kind.item, f"{path}[{index}]", start + index * kind.item.size)
    for field in kind.fields:
        if not (field.unions or field.bits):
            yield from _leaves(field.type, f"{path}.{field.name}", start + field.offset)
    if kind.ctype.is_pointer or kind.ctype.scalar:
        yield Field(path, start, kind)


def _spelled(leaf: Leaf) -> str:
    return "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in leaf.path)


def _is_bytes(leaf: Leaf) -> bool:
    is_item = bool(leaf.path) and isinstance(leaf.path[-1], int)
    return leaf.kind == RAW or (is_item and leaf.kind in ("uint8", "int8"))


def _agree(leaf: Leaf, field: Field, *, strictly: bool = False) -> bool:
    """An array of bytes may stand for anything, on either side, and an integer for a float that
    NumPy and ctypes lack."""
    theirs = "pointer" if field.type.ctype.is_pointer else str(field.type.ctype.scalar)
    if (leaf.offset, leaf.size) != (field.offset, field.type.size):
        is_half = leaf.kind.startswith("complex") and 2 * field.type.size == leaf.size
        is_bytes = _is_bytes(leaf) or (theirs in ("uint8", "int8") and field.name.endswith("]"))
        return is_bytes or (is_half and "float" in theirs)
    if "float" in leaf.kind or "float" in theirs:
        is_bits = "int" in leaf.kind and leaf.size <= 2
        return leaf.kind == theirs or (not strictly and (is_bits or leaf.kind == RAW))
    if strictly:  # Its own sign decides which numbers fit.
        return theirs in ("pointer", leaf.kind)
    return leaf.kind != "big-endian"


def _check_layout(place: Place, kind: Type, own: dict[int, Leaf], theirs: dict[int, Field]) -> None:
    starts, by_name = sorted(own), {_spelled(leaf): leaf for leaf in own.values()}
    ends = ((f, byte) for f in theirs.values() for byte in (f.offset, f.offset + f.type.size - 1))
    for field, byte in ends:
        leaf = by_name.get(field.name, own[starts[max(bisect.bisect(starts, byte) - 1, 0)]])
        is_there = leaf.offset <= byte < leaf.offset + leaf.size
        if not (is_there and _agree(leaf, field)):
            has_one = is_there or field.name in by_name
            got = (
                f"{leaf.kind} {_spelled(leaf)[1:]} at byte {leaf.offset}" if has_one else "padding"
            )
            raise TypeError(
                f"{place} must have {field.type} {field.name[1:]} at byte {field.offset}, as "
                f"{kind} does, got {got}; match its fields and their order"
            )
