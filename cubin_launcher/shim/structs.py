"""Structs as ctypes and NumPy hold them: bytes, with a layout of their own."""

import ctypes
import dataclasses
import functools
import json
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy

from . import numbering
from .loader import native

CTYPES_STRUCTS = (ctypes.Structure, ctypes.Union, ctypes.Array)
CTYPES_SCALAR: Any = ctypes.c_int.__base__
RAW, OBJECT, POINTER = "raw", "object", "pointer"
HIDDEN_OBJECT = "hidden object"  # Raw bytes that may hold the address of a Python object.

Node = Any  # A ctypes class or a NumPy dtype.


class Packed(NamedTuple):
    """A struct's bytes. Each of `values` takes the place of what they have at its offset."""

    layout: str  # The JSON of its leaves.
    data: Any
    offsets: tuple[int, ...]
    values: tuple[object, ...]


class Typed(NamedTuple):
    """A number of ctypes' whose kind still matters: a POINTER, or a float32 yet to be rounded."""

    kind: str
    value: Any


class Leaf(NamedTuple):
    path: tuple[str | int, ...]
    offset: int
    size: int
    kind: str  # A dtype's name, or one of those above.


def size_of(node: Node) -> int:
    return node.itemsize if isinstance(node, numpy.dtype) else ctypes.sizeof(node)


def _fields_of(kind: type) -> list[Any]:
    return [field for base in kind.__mro__[::-1] for field in vars(base).get("_fields_", ())]


def _has_object(kind: Any) -> bool:
    parts = [kind._type_] if issubclass(kind, ctypes.Array) else [f[1] for f in _fields_of(kind)]
    return issubclass(kind, ctypes.py_object) or any(map(_has_object, parts))


def parts_of(node: Node) -> dict[str | int, tuple[int, Node]]:
    """Returns the offset and the node of each field or item. A union counts as raw bytes, and so
    does a struct with a bit field."""
    if isinstance(node, numpy.dtype):
        if node.subdtype is None:
            return {name: node.fields[name][1::-1] for name in node.names or ()}  # type: ignore[index]
        count, item = node.shape[0], numpy.dtype((node.base, node.shape[1:]))
    elif issubclass(node, ctypes.Array):
        count, item = node._length_, node._type_
    else:
        fields = _fields_of(node)
        is_plain = issubclass(node, ctypes.Structure) and all(len(field) == 2 for field in fields)
        return {name: (getattr(node, name).offset, own) for name, own in fields} if is_plain else {}
    return {index: (index * size_of(item), item) for index in range(count)}


def kind_of(node: Node) -> str:
    if not isinstance(node, numpy.dtype):
        if not issubclass(node, CTYPES_SCALAR) or node._type_ in "PzZu":
            is_raw = issubclass(node, (*CTYPES_STRUCTS, ctypes.c_wchar))
            return HIDDEN_OBJECT if _has_object(node) else RAW if is_raw else POINTER
        node = numpy.dtype(node)
    name = "int64" if node.kind in "Mm" else node.name  # A date or a duration is a count.
    return RAW if node.kind in "VSU" else name if node.isnative else "big-endian"


def leaves_of(node: Node, path: tuple[str | int, ...] = (), start: int = 0) -> Iterator[Leaf]:
    if not (parts := parts_of(node)):
        yield Leaf(path, start, size_of(node), kind_of(node))
    for key, (offset, part) in parts.items():
        yield from leaves_of(part, (*path, key), start + offset)


def node_of(value: Any) -> Node | None:
    """Returns None unless the value is a struct, or an array that can only be passed by value."""
    if isinstance(value, CTYPES_STRUCTS):
        return type(value)
    if isinstance(value, (numpy.ndarray, numpy.void)) and value.dtype.names:
        return value.dtype if value.size == 1 else numpy.dtype((value.dtype, value.shape))
    return None


def is_struct(value: object) -> bool:
    kinds = (*CTYPES_STRUCTS, numpy.ndarray, numpy.void)
    return issubclass(type.__call__(type, value), kinds) and node_of(value) is not None


def _packer_for(node: Node) -> Callable[[Any], tuple[Any, ...]]:
    leaves = [*leaves_of(node)]
    offsets = tuple(leaf.offset for leaf in leaves if leaf.kind == OBJECT)
    return functools.partial(native().pack_struct, json.dumps(leaves), offsets)


_kept_packer_for = functools.lru_cache(maxsize=1024)(_packer_for)


def packed(value: Any) -> Packed:
    is_ctypes = isinstance(value, CTYPES_STRUCTS)
    return Packed(*(_kept_packer_for(node_of(value)) if is_ctypes else _pack_numpy)(value))


def _pack_numpy(value: Any) -> Any:
    """Returns None for an array or a scalar that is no struct."""
    if not (dtype := value.dtype).names:
        return None
    if value.size == 1:
        return _kept_packer_for(dtype)(value)
    return _kept_packer_for(node_of(value))(numpy.ascontiguousarray(value))


def reader_for(kind: type) -> tuple[int, object]:
    """Tells the shim how a CUDA kernel's launch reads an instance: a group's tag, and either the
    names of its fields or a function. That returns the group's items, a number, or None."""
    if dataclasses.is_dataclass(kind) and not issubclass(kind, (dict, tuple, list)):
        names = tuple(field.name for field in dataclasses.fields(kind))
        return numbering.by_identity(kind), names
    if issubclass(kind, CTYPES_STRUCTS):
        return numbering.by_identity(Packed), _packer_for(kind)
    if issubclass(kind, (numpy.ndarray, numpy.void)):
        return numbering.by_identity(Packed), _pack_numpy
    if issubclass(kind, ctypes.c_void_p):
        return numbering.by_identity(Typed), lambda address: (POINTER, address.value or 0)
    return 0, operator.attrgetter("value") if issubclass(kind, CTYPES_SCALAR) else None
