"""Walking over the Python state that a call can reach, with nothing run."""

import collections
import functools
import gc
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from triton import KernelInterface

from ..compat import torch_autograd
from ..outside import kinds, trust
from ..outside.checklist import as_written
from ..outside.handover import names_in
from ..outside.identity import Forwarding
from ..outside.kinds import container_base, is_a, is_plain, items_of, type_of
from ..outside.trust import Trust
from ..shim.loader import native
from ..shim.objects import ABSENT, LRU_CACHE

_Found = Iterator[tuple[str, Any]]  # Values, each with how the user would write it.

_PARTS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    Forwarding: ("_wrapper",),
}


def reachable(roots: Mapping[str, object]) -> _Found:
    """Yields each object once, and each plain value wherever it is. It follows containers,
    attributes, cells, and the globals that the user's functions name."""
    seen, pending = dict[int, object](), collections.deque(roots.items())
    while pending:
        label, value = pending.popleft()
        if is_plain(value):
            yield as_written(label), value
        elif id(value) not in seen and value is not ABSENT:
            seen[id(value)] = value
            yield as_written(label), value
            pending += _parts_of(label, value)


def attributes_of(value: Any) -> Mapping[str, object] | None:
    """Returns the __dict__ of an object whose attributes are state, and not a library's code."""
    if is_a(value, (KernelInterface, types.ModuleType)):
        return None
    level = trust.of(value)
    if is_a(value, (type, types.FunctionType)):
        return vars(value) if level is Trust.USERS else None
    if is_a(value, threading.local):
        return vars(value)
    is_open = level in trust.OBSERVED or is_a(value, torch_autograd.Context)
    return native().attributes_of(value) if is_open else None


def slots_of(value: object) -> list[Any]:
    return [*kinds.slots_of(type_of(value))] if trust.of(type_of(value)) is Trust.USERS else []


def globals_of(function: types.FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each name in a user's function, with its globals and each module that it names."""
    if trust.of(function) is not Trust.USERS:
        return
    names, namespaces = sorted({*names_in(function.__code__)}), [function.__globals__]
    for namespace in namespaces:
        for name in names:
            if not is_a(value := namespace.get(name), types.ModuleType):
                yield namespace, name
            elif trust.of_module(value.__name__) is Trust.USERS:  # type: ignore[union-attr]
                namespaces += [vars(value)] * all(vars(value) is not each for each in namespaces)


def _parts_of(label: str, value: Any) -> _Found:
    kind = type_of(value)
    if is_a(value, dict):
        for index, (key, item) in enumerate(dict.items(value)):
            yield f"{label}[{key!r}]" if is_plain(key) else f"{label}'s value {index}", item
    elif container_base(value):
        yield from ((f"{label}[{index}]", item) for index, item in enumerate(items_of(value)))
    elif kind is types.CellType:
        yield label, kinds.cell_value(value)
    elif kind is types.FunctionType:
        yield from _parts_of_function(value)
    elif kind is LRU_CACHE:
        held = (item for item in gc.get_referents(value) if is_a(item, torch.Tensor))
        yield from ((f"cached tensor {index} of {label}", x) for index, x in enumerate(held))
    elif kind is types.BuiltinFunctionType and not is_a(value.__self__, types.ModuleType):
        yield label, value.__self__
    elif is_a(value, torch.Tensor) and torch_autograd.accumulates(value):
        yield f"{label}.grad", value.grad
    elif is_a(value, torch_autograd.Context):
        to_save = enumerate(getattr(value, "to_save", None) or ())
        yield from ((f"saved tensor {index}", tensor) for index, tensor in to_save)
    for base, names in _PARTS.items():
        yield from ((label, getattr(value, name)) for name in names if issubclass(kind, base))
    yield from ((f"{label}.{s.__name__}", kinds.slot_value(s, value)) for s in slots_of(value))
    if (attributes := attributes_of(value)) is not None:
        yield from ((f"{label}.{name}", item) for name, item in attributes.items())
        classes = value.__bases__ if is_a(value, type) else [kind]
        yield from ((each.__name__, each) for each in classes)


def _parts_of_function(function: types.FunctionType) -> _Found:
    is_users = trust.of(function) is Trust.USERS
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if is_users or callable(kinds.cell_value(cell)):  # A library's may be a decorator.
            yield name, cell
    if is_users:
        yield "a default", (function.__defaults__, function.__kwdefaults__)
    yield from ((name, namespace.get(name, ABSENT)) for namespace, name in globals_of(function))
