"""Finding, with nothing run, a module's autograd.Functions and functions that launch kernels."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from triton import KernelInterface

from ..callables.direct_launch import Launchable
from ..outside import bytecode, kinds
from ..outside.handover import names_in
from ..outside.kinds import container_base, is_a, items_of, type_of
from .patched import Patched

Covers = Callable[[object], bool]  # Whether the module of this name is one of those to patch.

_MAX_ITEMS_TO_SEARCH = 100  # In a table of kernels.


def wrappers_in(module: types.ModuleType, covers: Covers) -> Iterator[Any]:
    """Yields each class and function to patch that the module, or a class in it, holds."""
    pending, seen = [*vars(module).values()], set[int]()
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not is_a(value, type):
            if function := _launcher_behind(value, covers):
                yield function
        elif covers(vars(value).get("__module__")):
            if issubclass(value, torch.autograd.Function):
                yield value
            else:
                pending += vars(value).values()


def _launcher_behind(value: object, covers: Covers) -> types.FunctionType | None:
    """Returns the outermost of the package's own functions around one that launches a kernel."""
    outermost = None
    for layer in _layers(value):
        if type_of(layer) is types.FunctionType and covers(layer.__globals__.get("__name__")):
            if layer.__code__.co_flags & bytecode.RESUMABLE:
                return None
            outermost = outermost or layer
            if any(map(_holds_kernel, _named_by(layer))):
                return outermost
    return None


def _layers(value: object) -> Iterator[Any]:
    """Yields a callable, and then whatever it decorates. A kernel's own code is left out."""
    layers = [value]
    for layer in layers:
        if is_a(layer, (KernelInterface, Launchable)):
            continue
        yield layer
        if is_a(layer, (staticmethod, classmethod)):
            inner = [layer.__func__]  # type: ignore[attr-defined]
        elif is_a(layer, functools.partial):
            inner = [layer.func]  # type: ignore[attr-defined]
        elif type_of(layer) is types.FunctionType:
            inner = [vars(layer).get("__wrapped__"), *_closed_over(layer)]
        else:
            inner = []
        layers += [x for x in inner if callable(x) and not any(x is other for other in layers)]


def _closed_over(function: Any) -> list[object]:
    return [kinds.cell_value(cell) for cell in function.__closure__ or ()]


def _named_by(function: types.FunctionType) -> Iterable[object]:
    """Returns the values of a function's cells, and of the globals and attributes that it names."""
    names = {*names_in(function.__code__)}
    found = _closed_over(function) + [function.__globals__.get(name) for name in names]
    seen = set[int]()
    for value in found:
        if is_a(value, (types.ModuleType, type)) and id(value) not in seen:
            seen.add(id(value))
            found += [vars(value).get(name) for name in names]
    return found


def _holds_kernel(value: object) -> bool:
    is_table = (
        container_base(value) and container_base(value).__len__(value) <= _MAX_ITEMS_TO_SEARCH
    )
    items = items_of(value) if is_table else (value,)
    # A function that another patch covers names only its Patched.
    return any(is_a(item, (KernelInterface, Launchable, Patched)) for item in items)
