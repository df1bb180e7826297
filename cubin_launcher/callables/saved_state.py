"""Saving all the state that a call can reach, so that it can be made more than once."""

import contextlib
import functools
import io
import queue
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch

from ..compat import torch_autograd
from ..outside import kinds, trust
from ..outside.handover import is_native_iterator
from ..outside.kinds import container_base, is_a, items_of, type_of
from ..shim.objects import ABSENT
from .reachable import attributes_of, globals_of, reachable, slots_of


class CannotUndo(Exception):
    """A plain run would change something for good. The argument says what."""


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's own storage holds its elements."""
    is_own = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_own or tensor.is_nested or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor):
        return False
    try:
        return tensor.untyped_storage().data_ptr() != 0 or not tensor.numel()
    except RuntimeError:
        return False


def torchs_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


class SavedState:
    def __init__(self, roots: Mapping[str, object]) -> None:
        """Raises CannotUndo."""
        self._undo: list[Callable[[], object]] = []
        self._tensors: list[torch.Tensor] = []
        self._storages: set[int] = set()
        found = [*reachable(roots)]
        for label, value in found:
            _check_can_be_saved(label, value)
        for _, value in found:
            self._save(value)
            self._save_attributes(value)
        for generator in (random, numpy.random, *torchs_generators()):
            self._save_generator(generator)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Takes back what the block changes."""
        with torch_autograd.keeping_versions([x for x in self._tensors if not x.is_inference()]):
            try:
                yield
            finally:
                for undo in self._undo:
                    undo()

    def _later(self, function: Callable[..., object], *args: object) -> None:
        self._undo.append(functools.partial(function, *args))

    def _save(self, value: Any) -> None:
        if is_a(value, torch.Tensor):
            self._save_tensor(value)
        elif container_base(value) not in (None, tuple, frozenset):
            self._later(_refill, value, items_of(value))
        elif type_of(value) is types.CellType:
            self._later(_put_field, _CONTENTS, value, kinds.cell_value(value))
        elif type_of(value) is types.FunctionType:
            for namespace, name in globals_of(value):
                self._later(_put_global, namespace, name, namespace.get(name, ABSENT))
        elif is_a(value, numpy.ndarray) and value.flags.writeable:
            self._later(numpy.copyto, value, value.copy())
        elif is_a(value, bytearray):
            self._later(value.__setitem__, slice(None), bytes(value))
        elif is_a(value, numpy.random.Generator):
            self._later(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif is_a(value, (random.Random, numpy.random.RandomState, torch.Generator)):
            self._save_generator(value)

    def _save_attributes(self, value: object) -> None:
        for slot in slots_of(value):
            self._later(_put_field, slot, value, kinds.slot_value(slot, value))
        if (attributes := attributes_of(value)) is None:
            return
        if is_a(value, type):
            self._later(_put_class_attributes, value, dict(attributes))
        else:
            self._later(_refill, attributes, items_of(attributes))

    def _save_generator(self, generator: Any) -> None:
        if hasattr(generator, "get_state"):
            self._later(generator.set_state, generator.get_state())
        elif not is_a(generator, random.SystemRandom):
            self._later(generator.setstate, generator.getstate())

    def _save_tensor(self, tensor: torch.Tensor) -> None:
        if not is_dense(tensor):
            return
        self._tensors.append(tensor)
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            self._storages.add(storage.data_ptr())
            self._later(_put_bytes, storage, storage.clone())
        self._later(_put_layout, tensor, tensor.detach(), tensor.requires_grad)
        if torch_autograd.accumulates(tensor):
            self._later(setattr, tensor, "grad", tensor.grad)


def _check_can_be_saved(label: str, value: Any) -> None:
    is_channel = is_a(value, (io.IOBase, queue.Queue, queue.SimpleQueue))
    if (is_channel or is_native_iterator(value)) and not trust.is_stream(value):
        raise CannotUndo(f"{label} is a {type_of(value).__name__}")
    if is_a(value, torch.Tensor) and not (value.is_meta or is_dense(value)):
        raise CannotUndo(f"{label} is a tensor with no plain storage")


_CONTENTS = vars(types.CellType)["cell_contents"]


def _put_field(descriptor: Any, owner: object, value: object) -> None:
    if value is not ABSENT:
        descriptor.__set__(owner, value)
    elif kinds.slot_value(descriptor, owner) is not ABSENT:
        descriptor.__delete__(owner)


def _refill(container: object, items: tuple[object, ...]) -> None:
    if len(now := items_of(container)) != len(items) or not kinds.are_same(now, items):
        kinds.refill(container, items)


def _put_class_attributes(kind: type, attributes: dict[str, object]) -> None:
    for name in vars(kind).keys() - attributes.keys():
        type.__delattr__(kind, name)
    for name, value in attributes.items():
        if vars(kind).get(name, ABSENT) is not value:
            type.__setattr__(kind, name, value)


def _put_global(namespace: dict[str, object], name: str, value: object) -> None:
    if value is not ABSENT:
        namespace[name] = value
    elif not is_a(namespace.get(name), types.ModuleType):  # An import is not made again.
        namespace.pop(name, None)


def _put_bytes(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    """Writes only what has changed, since the memory may be mapped read-only."""
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    empty = functools.partial(torch.empty, 0, dtype=torch.uint8, device=saved.device)
    if not torch.equal(empty().set_(storage), empty().set_(saved)):
        storage.copy_(saved)


def _put_layout(tensor: torch.Tensor, saved: torch.Tensor, requires_grad: bool) -> None:
    now, before = ((x.dtype, x.data_ptr(), x.shape, x.stride()) for x in (tensor, saved))
    if now != before:
        tensor.data = saved
    if tensor.requires_grad != requires_grad and tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
