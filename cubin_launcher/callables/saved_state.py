"""Saving all the state that a call can reach, so that it can be made more than once."""

import collections
import contextlib
import functools
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from triton import KernelInterface

from ..compat import torch_autograd
from ..outside import kinds, trust
from ..outside.checklist import as_written
from ..outside.handover import names_in
from ..outside.kinds import container_base, is_a, is_plain, items_of, type_of
from ..outside.state import Forwarding
from ..outside.trust import Trust
from ..shim.loader import native
from ..shim.objects import ABSENT

_Found = Iterator[tuple[str, object]]  # Objects, each with how the user would write it.

_OPEN_CLASSES = (torch.nn.Module, torch.Tensor, torch_autograd.Context, types.SimpleNamespace)
_PARTS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    Forwarding: ("_wrapper",),
}


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's own storage holds its elements, unless that has been freed."""
    is_usual = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    is_own = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_usual and is_own and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())


def has_memory(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() > 0


class SavedState:
    """It follows containers, attributes, cells, and the globals that the user's functions name."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._undo: list[Callable[[], object]] = []
        self._storages: set[int] = set()
        seen, pending = dict[int, object](), collections.deque(roots.items())
        while pending:
            label, value = pending.popleft()
            if id(value) not in seen and value is not ABSENT and not is_plain(value):
                seen[id(value)] = value
                self._save(label, value)
                pending += self._parts_of(label, value)
        for generator in (random, numpy.random, *_torchs_generators()):
            self._save_generator(generator)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Takes back what the block changes."""
        counted = [tensor for tensor in self.tensors.values() if not tensor.is_inference()]
        with torch_autograd.keeping_versions(counted):
            try:
                yield
            finally:
                for undo in self._undo:
                    undo()

    def _save(self, label: str, value: Any) -> None:
        if is_a(value, torch.Tensor):
            self._save_tensor(label, value)
        elif container_base(value) not in (None, tuple, frozenset):
            self._undo.append(functools.partial(_refill, value, items_of(value)))
        elif type_of(value) is types.CellType:
            self._save_attribute(value, "cell_contents", kinds.cell_value(value))
        elif is_a(value, numpy.ndarray) and value.flags.writeable:
            self._undo.append(functools.partial(numpy.copyto, value, value.copy()))
        elif is_a(value, numpy.random.Generator):
            self._save_attribute(value.bit_generator, "state", value.bit_generator.state)
        elif is_a(value, (random.Random, numpy.random.RandomState, torch.Generator)):
            self._save_generator(value)

    def _save_generator(self, generator: Any) -> None:
        if hasattr(generator, "get_state"):
            self._undo.append(functools.partial(generator.set_state, generator.get_state()))
        elif not is_a(generator, random.SystemRandom):
            self._undo.append(functools.partial(generator.setstate, generator.getstate()))

    def _save_tensor(self, label: str, tensor: torch.Tensor) -> None:
        if not has_memory(tensor):
            return
        self.tensors[as_written(label)] = tensor
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            self._storages.add(storage.data_ptr())
            self._undo.append(functools.partial(_put_bytes, storage, storage.clone()))
        self._undo.append(functools.partial(_put_layout, tensor, tensor.detach()))
        if tensor.requires_grad and tensor.is_leaf:
            self._save_attribute(tensor, "grad", tensor.grad)

    def _save_attribute(self, owner: object, name: str, value: object) -> None:
        def put_back() -> None:
            now = (
                getattr(owner, name, ABSENT)
                if not is_a(owner, type)
                else vars(owner).get(name, ABSENT)
            )
            if now is not value:
                delattr(owner, name) if value is ABSENT else setattr(owner, name, value)

        self._undo.append(put_back)

    def _parts_of(self, label: str, value: Any) -> _Found:
        kind = type_of(value)
        if is_a(value, dict):
            yield from ((f"{label}[{key!r}]", item) for key, item in dict.items(value))
        elif container_base(value):
            yield from ((f"{label}[{index}]", item) for index, item in enumerate(items_of(value)))
        elif kind is types.CellType:
            yield label, kinds.cell_value(value)
        elif kind is types.FunctionType:
            yield from self._parts_of_function(value)
        elif is_a(value, torch.Tensor) and value.requires_grad and value.is_leaf:
            yield f"{label}.grad", value.grad
        for base, names in _PARTS.items():
            yield from ((label, getattr(value, name)) for name in names if issubclass(kind, base))
        if kind is types.BuiltinFunctionType and is_a(value.__self__, type):
            yield label, value.__self__  # An autograd.Function's apply.

        is_users = trust.of(value) is Trust.USERS and not is_a(value, KernelInterface)
        if is_a(value, type) and is_users:
            yield from (("", base) for base in value.__bases__)
            yield from self._named(value, f"{value.__name__}.", [*vars(value)])
        elif (is_users and kind is not types.FunctionType) or is_a(value, _OPEN_CLASSES):
            yield "", kind
            yield from self._named(value, f"{label}.", [s.__name__ for s in kinds.slots_of(kind)])
            if (attributes := native().attributes_of(value)) is not None:
                self._save(label, attributes)
                yield from ((f"{label}.{name}", item) for name, item in attributes.items())

    def _named(self, owner: object, prefix: str, names: list[str]) -> _Found:
        for name in names:
            is_slot = not is_a(owner, (type, types.ModuleType))
            value = getattr(owner, name, ABSENT) if is_slot else vars(owner)[name]
            self._save_attribute(owner, name, value)
            yield f"{prefix}{name}", value

    def _parts_of_function(self, function: types.FunctionType) -> _Found:
        code = function.__code__
        is_users = trust.of(function) is Trust.USERS
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_users or callable(kinds.cell_value(cell)):  # A library's may be a decorator.
                yield name, cell
        if not is_users:
            return
        yield "a default", (function.__defaults__, function.__kwdefaults__)
        names, namespaces = {*names_in(code)}, [function.__globals__]
        for namespace in namespaces:  # The list grows by each of the user's modules that is named.
            for name in sorted(names):
                value = namespace.get(name, ABSENT)
                if not is_a(value, types.ModuleType):
                    self._undo.append(functools.partial(_put_global, namespace, name, value))
                    yield name, value
                elif trust.of_module(value.__name__) is Trust.USERS and not any(
                    vars(value) is each for each in namespaces
                ):
                    namespaces.append(vars(value))


def _torchs_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def _refill(container: object, items: tuple[object, ...]) -> None:
    if len(now := items_of(container)) != len(items) or not kinds.are_same(now, items):
        kinds.refill(container, items)


def _put_global(namespace: dict[str, object], name: str, value: object) -> None:
    if value is not ABSENT:
        namespace[name] = value
    elif not is_a(namespace.get(name), types.ModuleType):  # An import is not made again.
        namespace.pop(name, None)


def _put_bytes(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)


def _put_layout(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.dtype != saved.dtype or not tensor.is_set_to(saved):
        tensor.data = saved
