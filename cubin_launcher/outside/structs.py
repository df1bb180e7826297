"""Structs of ctypes and NumPy that a wrapper fills with sizes and addresses.

Both libraries need plain numbers. So the wrapper gets a stand-in, which writes zeros in the place
of symbolic ones and keeps those aside for a launch. Any other use first pins and writes them.
"""

import copy
import ctypes
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy

from ..shim import structs
from ..shim.structs import CTYPES_SCALAR, OBJECT, POINTER, RAW, Node, Packed, Typed
from ..symbolic.numbers import Symbolic, expr_of, peek, pin
from ..symbolic.scope import refuse
from . import handover, kinds, stores
from .checklist import Read
from .kinds import is_a, type_of
from .logged import Deferred
from .state import State

_CTYPES = (ctypes.Structure, ctypes.Array, CTYPES_SCALAR)
_VALUE = operator.attrgetter("value")
_NUMPYS_MAKERS = (numpy.array, numpy.asarray, numpy.zeros, numpy.empty)
_NUMPYS_LAYOUT = ("dtype", "itemsize", "nbytes", "ndim", "shape", "size")


class _Memory:
    """What a struct and the stand-ins of its parts share."""

    def __init__(self, state: State) -> None:
        self.state, self.address = state, 0
        self.aside: dict[int, tuple[str, Any]] = {}  # By offset: the leaf's kind, and its value.
        self.is_settled = False

    def settle(self) -> None:
        self.write_out([*self.aside])
        self.is_settled = True

    def write_out(self, offsets: Sequence[int]) -> None:
        if any(self.aside[offset][0] == OBJECT for offset in offsets):
            raise refuse(
                "a struct that holds a tensor is used outside a kernel's launch",
                "only fill it and pass it to the kernel",
            )
        for offset in offsets:
            kind, value = self.aside.pop(offset)
            data = numpy.array(pin(value)).astype("uint64" if kind == POINTER else kind).tobytes()
            ctypes.memmove(self.address + offset, data, len(data))

    def without_symbols(self, node: Node, start: int, value: Any) -> Any:
        """Returns what the library is to write at `start`, and puts the rest aside."""
        is_alike = type_of(value) is TracedStruct and value._node == node
        moved = [*value._aside()] if is_alike else []  # They may come from this very place.
        for offset in [o for o in self.aside if start <= o < start + structs.size_of(node)]:
            del self.aside[offset]
        parts, kind = structs.parts_of(node), structs.kind_of(node)
        if self.is_settled:
            return self.state.hand_over(value, "a struct")
        if is_alike:
            self.aside |= {start + offset: each for offset, each in moved}
            return value._real
        if parts and is_a(value, (tuple, list)):
            items = handover.opened(self.state, value)
            if len(items) == len(parts) or (len(items) < len(parts) and is_a(node, type)):
                pairs = zip(parts.values(), items, strict=False)
                written = [self.without_symbols(n, start + at, v) for (at, n), v in pairs]
                return written if is_a(value, list) else tuple(written)
        is_float = is_a(value, Symbolic) and isinstance(value, float)
        takes_number = kind in ("float16", "float32", "float64") or (
            not is_float and (kind.startswith(("int", "uint")) or node is ctypes.c_void_p)
        )
        if kind == OBJECT or (is_a(value, Symbolic) and takes_number):
            is_any = kind == OBJECT or kind.startswith("float")
            self.aside[start] = kind, value if is_any else _as_stored(node, kind, value)
            return None if kind == OBJECT else 0
        return self.state.hand_over(value, "a struct")


def _as_stored(node: Node, kind: str, value: Any) -> object:
    """An integer that does not fit is cut short by ctypes, and refused by NumPy."""
    limits = numpy.iinfo("uint64" if kind == POINTER else kind)
    if expr_of(value).is_address and limits.bits == 64:
        return value
    if limits.min <= value <= min(limits.max, 2**63 - 1):
        return value
    if is_a(node, numpy.dtype):
        numpy.array([peek(value)], node)
    return ((value if limits.bits < 64 else pin(value)) - limits.min) % 2**limits.bits + limits.min


class TracedStruct(Deferred):
    __slots__ = ("_memory", "_node", "_real", "_start")
    _memory: _Memory
    _node: Node
    _real: Any
    _start: int

    def __init__(self, real: Any, node: Node, memory: _Memory, start: int = 0) -> None:
        for name, value in zip(self.__slots__, (memory, node, real, start), strict=True):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def fixed(self) -> Any:
        self._memory.settle()
        return self._real

    def real_operand(self, value: object) -> object:
        return self._memory.state.hand_over(value, "a struct")

    def changing_parts(self) -> tuple[object, ...]:
        return self._real, self._memory.aside

    def _aside(self) -> Iterator[tuple[int, tuple[str, Any]]]:
        span = range(self._start, self._start + structs.size_of(self._node))
        return ((at - self._start, each) for at, each in self._memory.aside.items() if at in span)

    def for_launch(self) -> object:
        aside = {offset: value for offset, (_, value) in sorted(self._aside(), key=lambda x: x[0])}
        if is_a(self._real, CTYPES_SCALAR):
            return _number_of(self._real, aside.get(0, self._real.value))
        own = structs.packed(self._real)
        aside = dict(zip(own.offsets, own.values, strict=True)) | aside
        return own._replace(offsets=tuple(aside), values=tuple(aside.values()))

    def _part(self, key: object) -> tuple[int, Node] | None:
        """An array of one record stands for that record, so an index may lead to all of it."""
        key = pin(key)
        real = self._real
        is_one = is_a(real, numpy.ndarray) and real.dtype.names and real.size == 1
        if is_one and key == (0 if real.ndim == 1 else (0,) * real.ndim):
            return self._start, self._node
        found = structs.parts_of(self._node).get(key) if type_of(key) in (int, str) else None  # type: ignore[call-overload]
        return found and (self._start + found[0], found[1])

    def _read(self, key: Any, read: Any) -> Any:
        part = self._part(key)
        # NumPy gives the field of an array that array's dimensions as well.
        has_more_axes = is_a(key, str) and is_a(self._real, numpy.ndarray) and self._real.ndim
        if part and not has_more_axes and _is_leaf(part[1]):
            kind, value = self._memory.aside.get(part[0], (None, None))
            if kind == OBJECT or (kind and _reads_back(part[1], kind, value)):
                return value
            self._memory.write_out([part[0]] if kind else [])
            return read(self._real, pin(key))
        if part is None or has_more_axes or not structs.parts_of(part[1]):
            return read(self.fixed(), self._memory.state.hand_over(key, "a struct"))
        made = read(self._real, pin(key))
        is_view = is_a(made, (*_CTYPES, numpy.ndarray, numpy.void))  # Characters come as bytes.
        return (
            TracedStruct(made, part[1], self._memory, part[0])
            if is_view
            else read(self.fixed(), key)
        )

    def _write(self, key: Any, value: object, write: Any) -> None:
        is_scalar = key == "value" and is_a(self._real, CTYPES_SCALAR)
        if part := (self._start, self._node) if is_scalar else self._part(key):
            write(self._real, pin(key), self._memory.without_symbols(part[1], part[0], value))
        else:
            write(self.fixed(), *self._memory.state.hand_over((key, value), "a struct"))

    def __getattr__(self, name: str) -> Any:
        if is_a(self._real, _CTYPES):
            return self._read(name, getattr)
        return getattr(self._real if name in _NUMPYS_LAYOUT else self.fixed(), name)

    def __setattr__(self, name: str, value: object) -> None:
        self._write(
            name if is_a(self._real, _CTYPES) else None,
            value,
            lambda own, _, v: setattr(own, name, v),
        )

    def __getitem__(self, key: object) -> Any:
        return self._read(key, lambda own, key: own[key])

    def __setitem__(self, key: object, value: object) -> None:
        self._write(key, value, lambda own, key, value: own.__setitem__(key, value))

    def __len__(self) -> int:
        return len(self._real)

    def __bool__(self) -> bool:
        return bool(self.fixed())

    def __iter__(self) -> Any:
        return iter(self.fixed())

    def __bytes__(self) -> bytes:
        return bytes(self.fixed())

    def __copy__(self) -> object:
        return copy.copy(self.fixed())


def _is_leaf(node: Node) -> bool:
    """Whether reading it gives a value of its own, and not a view of the struct's memory."""
    return node.kind != "V" if is_a(node, numpy.dtype) else node.__base__ is CTYPES_SCALAR


def _reads_back(node: Node, kind: str, value: Any) -> bool:
    """Whether the library would give this number as it is. A null pointer comes as None."""
    if is_a(node, numpy.dtype) or kind.startswith("float") or isinstance(value, bool):
        return False
    return bool(kind != POINTER or expr_of(value).is_address or value != 0)


def _number_of(scalar: object, value: object) -> object:
    if is_a(scalar, ctypes.c_void_p):
        return Typed(POINTER, 0 if value is None else value)
    return Typed("float32", value) if is_a(scalar, ctypes.c_float) else value


def make(state: State, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """Returns a stand-in if this call makes a struct, the size if it asks for that of one, and
    otherwise NotImplemented."""
    if is_a(function, type) and issubclass(function, _CTYPES):
        return _make_with_ctypes(state, function, args, kwargs)
    if function is ctypes.sizeof and args and type_of(args[0]) is TracedStruct:
        return ctypes.sizeof(args[0]._real)
    if any(function is maker for maker in _NUMPYS_MAKERS):
        return _make_with_numpy(state, function, args, kwargs)
    return NotImplemented


def _make_with_ctypes(
    state: State, kind: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> object:
    has_own_methods = any(
        callable(value) or is_a(value, property)
        for base in kind.__mro__
        if base.__module__ not in ("builtins", "ctypes", "_ctypes")
        for name, value in vars(base).items()
        if name != "_type_"
    )
    is_scalar = issubclass(kind, CTYPES_SCALAR)
    keys: list[Any] = ["value"] if is_scalar else [*structs.parts_of(kind)]
    given = dict(zip(keys, args, strict=False))
    is_usual = len(given) == len(args) and kwargs.keys() <= {*keys} - given.keys()
    if (
        has_own_methods
        or not (keys and is_usual)
        or (is_scalar and not any(is_a(a, Symbolic) for a in args))
    ):
        return NotImplemented
    made = TracedStruct(real := kind(), kind, memory := _Memory(state))
    memory.address = ctypes.addressof(real)
    for key, value in (given | dict(kwargs)).items():
        (made.__setattr__ if is_a(key, str) else made.__setitem__)(key, value)
    return made


def _make_with_numpy(
    state: State, maker: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> object:
    if not args or len(args) + len(kwargs) != 2 or kwargs.keys() - {"dtype"}:
        return NotImplemented
    first, spelled = (*args, *kwargs.values())
    if not is_a(spelled, (numpy.dtype, list, dict)):
        return NotImplemented
    dtype, memory = numpy.dtype(state.hand_over(spelled, "NumPy")), _Memory(state)
    if not dtype.names:
        return NotImplemented
    if maker in (numpy.zeros, numpy.empty):
        real = numpy.zeros(state.hand_over(first, "NumPy"), dtype)
    elif type_of(first := handover.opened(state, first)) is tuple:
        real = numpy.array(memory.without_symbols(dtype, 0, first), dtype)
    elif type_of(first) is list and len(first) == 1 and type_of(first[0]) is tuple:
        real = numpy.array([memory.without_symbols(dtype, 0, first[0])], dtype)
    else:
        return NotImplemented
    memory.address = real.ctypes.data
    return TracedStruct(real, dtype, memory) if real.size == 1 else real


def for_launch(state: State, value: Any) -> object:
    """Returns a struct as a Packed, a number of ctypes' as a number, and all else as it is."""
    if type_of(value) is TracedStruct:
        return value.for_launch()
    is_scalar = is_a(value, CTYPES_SCALAR)
    if not (is_scalar or structs.is_struct(value)):
        return value
    if (known := state.find(value)) is None:
        return _number_of(value, value.value) if is_scalar else structs.packed(value)
    if any(each.changed_keys and kinds.has_buffer(each.value) for each in state.known.values()):
        raise stores.refuse_store("a struct from outside the call is changed and then launched")

    def read(function: Callable[[Any], object], what: str) -> Any:
        with state.tracer.suspended():
            found = function(known.value)
        return state.read(Read.CALL, [function, known.access], f"{known.label}{what}", found)

    if is_scalar:
        return _number_of(value, read(_VALUE, ".value"))
    node = structs.node_of(value)
    if is_a(node, numpy.dtype):  # Unlike a struct of ctypes, an array has no layout in its class.
        read(structs.node_of, ".dtype")
    offsets = tuple(leaf.offset for leaf in structs.leaves_of(node))
    return Packed(
        structs.packed(value).layout, bytes(structs.size_of(node)), offsets, read(_values_in, "")
    )


@functools.lru_cache(maxsize=1024)
def _leaves_of(node: Node) -> tuple[structs.Leaf, ...]:
    return tuple(structs.leaves_of(node))


def _values_in(struct: Any) -> tuple[object, ...]:
    """Each call reads these again, so a number that changes becomes an input."""
    _, data, offsets, held = structs.packed(struct)

    def read(_: object, offset: int, size: int, kind: str) -> object:
        if kind == OBJECT:
            return held[offsets.index(offset)]
        if kind in (RAW, structs.HIDDEN_OBJECT, "big-endian") or kind.startswith("complex"):
            return data[offset : offset + size]
        return numpy.frombuffer(data, "uint64" if kind == POINTER else kind, 1, offset).item()

    return tuple(read(*leaf) for leaf in _leaves_of(structs.node_of(struct)))
