"""Letting an object that a plan cannot make, such as an iterator or a class, leave the trace.

It may hold traced tensors, symbolic numbers and copies of outside containers. Usually that is
refused, and the wrapper runs as plain Python. A call that is being finished cannot start again, so
there the object is *released*: the real values take their places inside it.
"""

import collections
import gc
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch

from ..shim.loader import native
from ..shim.objects import ABSENT
from ..symbolic.numbers import Symbolic
from . import bytecode, handover, kinds, stores, trust
from .kinds import container_base, is_a, is_plain, items_of, type_of
from .logged import Deferred, Reading, Text
from .state import State

_FRAME_NAMES = {types.GeneratorType: "gi_frame", types.CoroutineType: "cr_frame"}
_FRAME_NAMES[types.AsyncGeneratorType] = "ag_frame"
_NOT_LOOKED_INTO = (torch.Tensor, stores.Constant, types.CodeType, types.FrameType)
# An iterator's position in one of these means nothing in another with the same items.
_NOT_INDEXED = (dict, set, frozenset, collections.deque)


def keep_for_this_call(state: State, value: object) -> object:
    """Prepares an opaque object for being stored. If a cache keeps it, the next trace finds it."""
    if state.is_finishing:
        _Release(state).real(value)
    elif handover.is_native_iterator(value) and trust.home_of(value) != "_io":
        raise stores.refuse_store("a new generator or iterator is stored")
    else:
        check_holds_no_tensor(state, value)
    state.serves_one_call = True
    state.handed_out.append((value, None))
    return handover.hand_over(state, value, "an object that is stored outside")


def check_holds_no_tensor(state: State, value: object) -> None:
    if any(map(state.tracer.is_traced, _reached_from(state, [value]))):
        raise stores.refuse_store(f"a tensor is kept in a new {type_of(value).__name__}")


def release_among(state: State, values: Iterable[object]) -> None:
    """Comes before these values are built, so that nothing which an opaque object among them holds
    gets a twin. It also catches up on what the wrapper has since put into released objects."""
    release = _Release(state)
    for value in [*state.released.values()]:
        release.fill(value)
    for value in _reached_from(state, values):
        if _is_open(state, value) and not _can_be_built(state, value):
            release.real(value)


def _can_be_built(state: State, value: object) -> bool:
    if is_a(value, weakref.ref):
        return stores.is_usual_reference(value)
    return is_a(value, types.CellType) or not stores.is_opaque(state, value)


def _is_open(state: State, value: object) -> bool:
    """Whether the call may have made the object, and put a traced value into it."""
    if value is ABSENT or is_plain(value) or is_a(value, _NOT_LOOKED_INTO):
        return False
    is_bound = is_a(value, types.MethodType) or kinds.is_native_method(value)
    is_ours = trust.is_ours(value) and not (is_bound or container_base(value))
    return not (is_ours or stores.is_library_definition(value) or state.find(value))


def _reached_from(state: State, values: Iterable[object]) -> Iterator[object]:
    pending, seen = [*values], set[int]()
    for value in pending:
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            pending += _parts_of(value) if _is_open(state, value) else ()


def _parts_of(value: Any) -> Iterable[object]:
    if type_of(value) is types.FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if is_a(value, type):
        return vars(value).values()
    if _is_array_of_objects(value):
        return [*value.flat]
    if frame := _frame_of(value):
        items = (native().frame_item(frame, index) for index in bytecode.waiting_items(frame))
        return *items, *_exceptions_in(value)
    return gc.get_referents(value)


def _is_array_of_objects(value: Any) -> bool:
    return type_of(value) is numpy.ndarray and value.dtype == object


def _frame_of(value: object) -> types.FrameType | None:
    """Returns the frame of a generator or a coroutine that is waiting to go on."""
    name = _FRAME_NAMES.get(type_of(value))
    if name is None or getattr(value, name.replace("frame", "running")):
        return None
    return getattr(value, name)


def _exceptions_in(generator: object) -> tuple[object, ...]:
    """The one that an `except` block is handling is not in the generator's frame."""
    return tuple(part for part in gc.get_referents(generator) if is_a(part, BaseException))


class _Release:
    def __init__(self, state: State) -> None:
        self._state, self._filled = state, set[int]()
        self._with_new_keys = set[int]()

    def real(self, value: Any) -> Any:
        """Returns what is to be in the place of `value`."""
        state = self._state
        value = state.original_of(value)
        if is_a(value, Deferred):
            return value.fixed()
        if is_a(value, stores.Placeholder):
            raise stores.refuse_store(f"{type_of(value).what} is stored")
        if id(value) in state.known or is_a(value, (Symbolic, Text, Reading)):
            return stores.real(state, value)
        if container_base(value) in (tuple, frozenset) and type_of(value) is not torch.Size:
            return stores.real(state, handover.map_items(value, self.real))
        if _is_open(state, value):
            state.released[id(value)] = value
            self.fill(value)
        return value

    def fill(self, value: Any) -> None:
        if id(value) in self._filled:
            return
        self._filled.add(id(value))
        if container_base(value):
            self._fill_items(value)
        if is_a(value, type):
            for name, item in [*vars(value).items()]:
                if (real := self.real(item)) is not item:
                    type.__setattr__(value, name, real)
        elif _is_array_of_objects(value):
            for place, item in numpy.ndenumerate(value):
                if (real := self.real(item)) is not item:
                    value[place] = real
        elif frame := _frame_of(value):
            for index in bytecode.waiting_items(frame):
                item = native().frame_item(frame, index)
                if (real := self.real(item)) is not item:
                    native().set_frame_item(frame, index, real)
            self.real(_exceptions_in(value))
        elif type_of(value) not in _FRAME_NAMES:
            self._fill_fields(value)

    def _fill_items(self, container: Any) -> None:
        before = items_of(container)
        items = tuple(map(self.real, before))
        step = 2 if is_a(container, dict) else 1
        has_keys = is_a(container, (dict, set, frozenset))
        if has_keys and not kinds.are_same(before[::step], items[::step]):
            self._with_new_keys.add(id(container))
            # The wrapper still has the traced keys, which only an outside container understands.
            self._state.adopt(container)
        if not is_a(container, (tuple, frozenset)):
            kinds.update(container, items)

    def _fill_fields(self, value: Any) -> None:
        self.real(native().attributes_of(value))
        target = weakref.ref.__call__(value) if is_a(value, weakref.ref) else None
        if self.real(target) is not target:
            raise stores.refuse_store("an unusual weak reference leads to a new object")
        # An extension's class may keep pointers into what its fields refer to.
        is_pythons = trust.home_of(kinds.native_base(type_of(value))) in trust.GENERIC_MODULES
        for part in {id(part): part for part in _parts_of(value)}.values():
            if handover.is_native_iterator(value) and is_a(part, _NOT_INDEXED):
                self._state.released[id(part)] = part
                self.fill(part)
                if id(part) in self._with_new_keys:
                    raise stores.refuse_store("an iterator runs over keys that are traced values")
            elif (real := self.real(part)) is not part and not (
                is_pythons and native().replace_field(value, part, real)
            ):
                raise stores.refuse_store(f"a new {type_of(value).__name__} holds a traced value")
