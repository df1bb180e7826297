"""Telling kinds of Python value apart, without running any code of the value's own."""

import collections
import datetime
import decimal
import fractions
import functools
import pathlib
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy
import torch

from ..shim.objects import ABSENT

# During a trace, type() and isinstance() answer as they would for the real value. This does not.
type_of: Callable[[object], Any] = functools.partial(type.__call__, type)

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# Values of these types never change, and equal ones can stand for each other.
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, types.EllipsisType}
_PLAIN |= {types.NotImplementedType, re.Pattern, decimal.Decimal, fractions.Fraction}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format, pathlib.PosixPath}
_PLAIN |= {types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType}
_PLAIN |= {datetime.timedelta, datetime.date, types.UnionType, torch.finfo, torch.iinfo}
_PLAIN |= {type(sys.flags), type(sys.version_info)}  # Python lets nobody make a copy of these.
_PLAIN_BASES = (numpy.number, numpy.bool_, numpy.dtype, numpy.ufunc)

_CONTAINERS = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque)


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(type_of(value), kinds)


def is_plain(value: Any) -> bool:
    kind = type_of(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_plain, value))
    if kind is slice:
        return is_plain((value.start, value.stop, value.step))
    return kind in _PLAIN or issubclass(kind, _PLAIN_BASES)


def definer(kind: type, name: str) -> type | None:
    """Returns the class from which `kind` has this attribute."""
    return next((base for base in kind.__mro__ if name in vars(base)), None)


def defined(kind: type, name: str) -> Any:
    """Returns a class's attribute as it was defined, with no descriptor applied, or ABSENT."""
    for base in kind.__mro__:
        if (value := vars(base).get(name, ABSENT)) is not ABSENT:
            return value
    return ABSENT


def is_native(kind: type, method: str) -> bool:
    """Whether the class has this method, and it is not written in Python."""
    return is_a(defined(kind, method), (types.WrapperDescriptorType, types.MethodDescriptorType))


def is_native_method(value: Any) -> bool:
    """Whether it is a method of native code that is bound to an instance, as `[].pop` is."""
    if not is_a(value, (types.BuiltinFunctionType, types.MethodWrapperType)):
        return False
    return is_native(type_of(value.__self__), value.__name__)


def is_fixed(kind: type) -> bool:
    """Whether Python forbids changing the class's attributes."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE)


def native_base(kind: type) -> type:
    """Returns the nearest class that makes instances in native code. It is `object` for a class
    whose instances are nothing but their attributes."""
    for base in kind.__mro__:
        own = vars(base)
        is_made_natively = is_a(own.get("__new__"), types.BuiltinFunctionType)
        if is_made_natively or is_fixed(base):
            return base
    return object


def container_base(value: object) -> Any:
    """Returns the built-in container that `value` is an instance of, or None."""
    kind = type_of(value)
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def items_of(container: object) -> tuple[Any, ...]:
    """Returns what the built-in container holds. For a dict that is keys and values in turn."""
    base = container_base(container)
    return tuple(
        chain.from_iterable(base.items(container))
        if issubclass(base, dict)
        else base.__iter__(container)
    )


def refill(container: Any, items: tuple[Any, ...]) -> None:
    """Makes `items`, in the form of `items_of`, all that a mutable container holds."""
    base = container_base(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, items)


def update(container: Any, items: tuple[object, ...]) -> None:
    """Does as `refill`, but disturbs an iterator no more than the same change would in eager."""
    base, before = container_base(container), items_of(container)
    if issubclass(base, dict) and are_same(before[::2], items[::2]):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    elif base is collections.deque and len(before) == len(items):
        for index, item in enumerate(items):
            base.__setitem__(container, index, item)
    elif not are_same(before, items):
        refill(container, items)


def like(container: Any, items: Iterable[Any]) -> Any:
    """Returns a container of the same class with other items. No Python __init__ is run."""
    kind, base = type_of(container), container_base(container)
    if kind is torch.Size:
        return kind(tuple(items))
    if base in (tuple, frozenset):
        return native_base(kind).__new__(kind, tuple(items))
    made = base.__new__(kind)
    if base is collections.deque:
        base.__init__(made, (), container.maxlen)
    if issubclass(kind, collections.defaultdict):
        made.default_factory = container.default_factory
    refill(made, tuple(items))
    return made


def sequence_of(kind: Any, items: Iterable[object]) -> Any:
    """Returns a list, or a tuple of any class. No Python __new__ is run."""
    return [*items] if kind is list else native_base(kind).__new__(kind, tuple(items))


def are_same(first: Iterable[object], second: Iterable[object]) -> bool:
    return [*map(id, first)] == [*map(id, second)]


def slots_of(kind: type) -> Iterator[Any]:
    """Yields the descriptor of each of the class's __slots__."""
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            yield from (v for v in vars(base).values() if is_a(v, types.MemberDescriptorType))


def slot_value(descriptor: Any, owner: object) -> Any:
    try:
        return descriptor.__get__(owner, type_of(owner))
    except AttributeError:
        return ABSENT


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def referent_of(proxy: Any) -> object:
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, AttributeError):
        return ABSENT


def has_buffer(value: Any) -> bool:
    """Whether the value is an array, a ctypes object or the like, whose bytes are its state."""
    if is_a(value, numpy.ndarray):
        return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def buffer_state(value: Any) -> tuple[object, ...]:
    if is_a(value, numpy.ndarray):
        return value.dtype, value.shape, value.tobytes()
    with memoryview(value) as view:
        return view.format, view.shape, view.tobytes()
