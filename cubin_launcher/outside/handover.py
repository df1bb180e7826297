"""Preparing values for code whose reads are not observed."""

import functools
import gc
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from ..shim import objects
from ..shim.loader import native
from ..shim.objects import ABSENT
from ..shim.structs import is_struct
from ..symbolic.numbers import Symbolic, pin
from ..symbolic.scope import refuse
from . import attributes, contents, kinds, logged, stores, trust, unseen
from .checklist import Phase, Read, Test
from .kinds import container_base, is_a, is_plain, items_of, type_of
from .logged import Deferred, Reading, Text, fixed, with_fixed_text
from .state import Known, State
from .trust import Trust

_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_VIEWS += (types.MappingProxyType,)
_TRANSPARENT = {object, type, types.SimpleNamespace, types.ModuleType, types.FunctionType, *_VIEWS}
_TRANSPARENT |= {types.MethodType, types.BuiltinFunctionType, functools.partial, int, float, str}
_TRANSPARENT |= {bytes, property, staticmethod, classmethod}
_PARTS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
}
_PARTS |= {property: ("fget",), staticmethod: ("__func__",), classmethod: ("__func__",)}


def map_items(value: Any, convert: Any) -> Any:
    """Converts the items of a container that the call has made: in place, if it is mutable."""
    before = items_of(value)
    items = tuple(map(convert, before))
    if kinds.are_same(before, items):
        return value
    if container_base(value) in (tuple, frozenset):
        return kinds.like(value, items)
    kinds.refill(value, items)
    return value


def is_native_iterator(value: object) -> bool:
    return kinds.is_native(type_of(value), "__next__")


def _advance(state: State, known: Known) -> None:
    """Allows it only for an iterator that native code has made for this call, as open() does."""
    if known.access.phase is Phase.CHECKS:
        raise refuse(
            f"{known.label} is a generator or an iterator, whose next value a plan would keep",
            "advance it outside the jitted function, and pass the value",
        )
    state.serves_one_call = True


def check_unchanged(state: State, known: Known, reader: str) -> None:
    """Refuses an object in which `reader` would miss one of the wrapper's own stores."""
    own = state.answers.get((known, "__dict__"))
    is_stale = bool(known.late_keys or (own and own.late_keys))
    is_stale |= bool(known.changed_keys) and kinds.has_buffer(known.value)
    if type_of(known.value) in _VIEWS:  # A check reads it before any store is made.
        viewed = (state.known.get(id(each)) for each in gc.get_referents(known.value))
        is_stale = any(each and each.changed_keys for each in viewed)
    if is_stale:
        stores.make_pending(state, f"{known.label} is changed and then read by {reader}")


def opened(state: State, value: Any, done: dict[int, object] | None = None) -> Any:
    """Returns `value` for code that takes traced tensors and symbolic numbers, but looks into
    containers unseen. Each outside container in it is replaced by a copy."""
    kind = type_of(value)
    if kind is Text:
        return value.fixed()
    base, known = container_base(value), state.known.get(id(value))
    if base is None:
        if known is not None and _is_read_natively(known):
            guarded = guard_all(state, known.seen)
            if state.record is not None:  # It may be a copy, with what the object held then.
                return guarded
        if known is None and kind in _VIEWS:
            opened(state, [*value])
        if kind is types.BuiltinFunctionType and container_base(value.__self__):
            guard_all(state, value)  # Whoever gets the method may call it.
        return known.seen if known else value
    done = {} if done is None else done
    if (identity := id(known or value)) in done:
        return done[identity]
    if known is None:
        done[identity] = value
        done[identity] = map_items(value, lambda item: opened(state, item, done))
        return done[identity]
    copy = done[identity] = contents.whole(state, known)
    items = [opened(state, item, done) for item in items_of(copy)]
    if not kinds.are_same(items_of(copy), items):
        copy = done[identity] = kinds.like(copy, items)
        state.add_alias(copy, known)
    return copy


def _is_read_natively(known: Known) -> bool:
    value = known.value
    if is_native_iterator(value):
        return True
    if is_a(value, torch.Tensor):
        return False
    is_data = type_of(value) in _VIEWS or is_a(value, types.SimpleNamespace)
    return is_data or kinds.has_buffer(value) or has_hidden_state(value)


def has_hidden_state(value: object) -> bool:
    """Whether an object keeps something that neither its items nor its attributes show."""
    return kinds.native_base(type_of(value)) not in _TRANSPARENT and not container_base(value)


def for_unobserved(state: State, function: object, value: Any) -> Any:
    """Returns an argument for Python code that is not observed. Another package's may be a
    decorator that only hands its arguments on, so there containers are left as they are."""
    if trust.home_of(function) == logged.__name__:
        return value
    if type_of(function).__name__ == "Launcher" and trust.is_ours(function) and is_struct(value):
        return value  # The launch reads its fields, which can then be inputs.
    return opened(state, value) if trust.is_ours(function) else with_fixed_text(value)


def guard_all(state: State, value: object) -> Any:
    """Guards all that can be reached from `value` through items and attributes."""
    return _Handover(state, None).real(value)


def hand_over(state: State, value: object, receiver: str, *, runs_it: bool = False) -> Any:
    """Returns the real thing for `value`, and guards all that can be reached from it. Refuses a
    tensor. With `runs_it`, the receiver may call functions where they are not observed."""
    return _Handover(state, receiver, runs_it).real(value)


class _Handover:
    def __init__(self, state: State, receiver: str | None, runs_it: bool = False) -> None:
        self._state, self._receiver, self._runs_it = state, receiver, runs_it
        self._done: dict[int, object] = {}

    def real(self, value: Any) -> Any:
        if is_plain(value) or value is ABSENT:
            return value
        if is_a(value, (Symbolic, Text, Reading)):
            return pin(fixed(value))
        if is_a(value, Deferred):
            return value.fixed()
        state = self._state
        known = state.find(value)
        if objects.is_array(value):
            if self._receiver is None:
                return value
            if state.is_finishing:  # No plan is left to miss it.
                return stores.real(state, value)
            raise refuse(
                f"a tensor is given to {self._receiver}, whose work would drop out of the plan",
                "do that outside the jitted function, or launch its kernel with cl.cuda_kernel",
            )
        if type_of(value) is types.BuiltinFunctionType and container_base(value.__self__):
            self.real(value.__self__)
        if is_a(value, tuple) and known is None:
            return stores.real(state, map_items(value, self.real))
        if id(known or value) not in self._done:
            self._done[id(known or value)] = value
            if known is None:
                return self._made(value)
            self._outside(known)
            self._done[id(known)] = self._as_it_was(known) if state.record else known.value
        done = self._done[id(known or value)]
        return known.value if known and done is known.seen else done

    def _as_it_was(self, known: Known) -> object:
        """In a replay, returns a copy of an object that is no longer as its stage found it."""
        state, value = self._state, known.value
        if type_of(value) is bytearray or stores.is_array_of_numbers(value):
            if (known, "copy") not in state.answers:
                dtype, shape, data = state.answers[known, bytes]
                is_bytes = type_of(value) is bytearray
                copy = (
                    bytearray(data)
                    if is_bytes
                    else numpy.frombuffer(data, dtype).reshape(shape).copy()
                )
                state.answers[known, "copy"] = copy
                state.earlier_arrays.append((copy, unseen.snapshot_of(copy)))
            return state.answers[known, "copy"]
        if container_base(value):
            items = [self.real(item) for item in items_of(contents.whole(state, known))]
            is_set = is_a(value, (set, frozenset))
            is_same = {*items} == value if is_set else kinds.are_same(items, items_of(value))
            return value if is_same else kinds.like(value, items)
        own = state.answers.get((known, "__dict__"))
        if (
            own is None
            or _is_closed(value)
            or has_hidden_state(value)
            or [*kinds.slots_of(type_of(value))]
        ):
            return value
        if (earlier := self.real(own.seen)) is own.value or not stores.can_be_built(value):
            return value
        base: Any = kinds.native_base(type_of(value))
        vars(copy := base.__new__(type_of(value))).update(earlier)
        return copy

    def _made(self, value: Any) -> Any:
        """Replaces the symbolic values in an object that the call has made."""
        kind = type_of(value)
        if container_base(value):
            value = map_items(value, self.real)
        if kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType:
            self.real((value.__func__, value.__self__))
        elif issubclass(kind, type):
            for name, item in [*vars(value).items()]:
                if (plain := self.real(item)) is not item:
                    setattr(value, name, plain)
        elif kind is slice:
            return slice(*self.real((value.start, value.stop, value.step)))
        elif issubclass(kind, functools.partial):
            state = self.real((value.func, value.args, value.keywords, vars(value)))
            value.__setstate__(state)
        elif issubclass(kind, BaseException):
            value.args = self.real(value.args)
        elif kind is numpy.ndarray and value.dtype == object:
            for place, item in numpy.ndenumerate(value):
                if (plain := self.real(item)) is not item:
                    value[place] = plain
        elif kind in _VIEWS:
            self.real([*value])
        elif self._runs_it and is_a(value, types.GeneratorType):
            raise refuse(f"a generator is given to {self._receiver}", "pass a list")
        if not _is_closed(value):
            self.real(native().attributes_of(value))
            for slot in kinds.slots_of(kind):
                if (item := kinds.slot_value(slot, value)) is not ABSENT:
                    slot.__set__(value, self.real(item))
            self._methods(kind)
        return value

    def _outside(self, known: Known) -> None:
        state, value = self._state, known.value
        check_unchanged(state, known, self._receiver or "native code")
        if is_native_iterator(value):
            _advance(state, known)
        if container_base(value):
            unseen.watch(state, known)
            for item in items_of(contents.whole(state, known)):
                self.real(item)
        elif type_of(value) in _VIEWS:
            source = known.access
            if is_mapping := type_of(value) is types.MappingProxyType:
                source = state.access(
                    Read.CALL, [type_of(value).items, source], known.label, value.items()
                )
            items = tuple(value.items() if is_mapping else value)
            self.real(state.read(Read.CALL, [tuple, source], known.label, items))
        elif kinds.has_buffer(value) and known.snapshot is None:
            label, now = f"the bytes of {known.label}", kinds.buffer_state(value)
            if state.real and self._receiver and state.varies(label, hash(now)):
                raise refuse(f"{label} keep changing", "pass them as a tensor")
            unseen.watch(state, known)
            found = state.access(Read.CALL, [kinds.buffer_state, known.access], label, now)
            state.expect(found, Test.EQUAL, found.value)
            state.answers[known, bytes] = found.value
        elif type_of(value) is types.FunctionType:
            self._function(value)
            self.real(self._optional(value, "__wrapped__"))
        elif parts := _PARTS.get(kinds.native_base(type_of(value))):
            for name in parts:
                self.real(attributes.load(state, value, name))
        elif is_a(value, type):
            self._methods(value)
        elif is_a(value, BaseException):
            self.real(attributes.load(state, value, "args"))
        elif known.access.phase is Phase.CHECKS and not kinds.has_buffer(value):
            is_code = is_a(value, (types.ModuleType, types.BuiltinFunctionType))
            if has_hidden_state(value) or (_is_closed(value) and not is_code):
                state.expect_identity(known.access)
        if not _is_closed(value):
            if own := attributes.own_attributes(state, known):
                self.real(own.seen)
            for slot in kinds.slots_of(type_of(value)):
                self.real(self._optional(value, slot.__name__))
            self._methods(type_of(value))

    def _optional(self, owner: object, name: str) -> object:
        try:
            return attributes.load(self._state, owner, name)
        except AttributeError:
            return None

    def _methods(self, kind: type) -> None:
        if self._runs_it:
            for base in kind.__mro__:
                for name in [*vars(base)] if trust.of(base) is Trust.USERS else ():
                    if name == "__call__" or not name.startswith("__"):
                        self.real(attributes.class_attribute(self._state, kind, name))

    def _function(self, function: types.FunctionType) -> None:
        """Guards what a function can read: its cells, and the globals that its code names."""
        state = self._state
        if not self._runs_it or trust.of(function) is not Trust.USERS:
            return
        if state.find(function) is None:
            function.__defaults__ = self.real(function.__defaults__)
            function.__kwdefaults__ = self.real(function.__kwdefaults__)
        names, found = {*names_in(function.__code__)}, []
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name == "__class__":
                continue
            if id(cell) not in state.made_cells and (known := state.adopt(cell)):
                unseen.watch(state, known)
                found.append(state.contents_of(known))
            elif (value := kinds.cell_value(cell)) is not ABSENT:
                found.append(value)
                cell.cell_contents = self.real(value)
        namespace = state.globals_of(function.__globals__)
        unseen.watch(state, namespace)
        found += [contents.entry(state, namespace, name) for name in sorted(names)]
        modules: list[object] = []
        while found:
            value = found.pop()
            if callable(value) and (trust.is_clock(value) or trust.draws_at_random(value)):
                what = f"{self._receiver} runs code that reads a clock or a random generator"
                raise refuse(what, "do that outside the jitted function")
            if not is_a(value, types.ModuleType):
                self.real(value)
            elif not any(value is module for module in modules):
                modules.append(value)
                found += [self._optional(value, name) for name in sorted(names & {*vars(value)})]


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if is_a(constant, types.CodeType):
            yield from names_in(constant)


def _is_closed(value: object) -> bool:
    """Whether an object's attributes are part of code, and not data that was handed over."""
    if is_a(value, (type, types.ModuleType, types.FunctionType, types.MethodType)):
        return True
    if objects.field_names(type_of(value)) or objects.is_constexpr(type_of(value)):
        return False
    return trust.of(value) not in (*trust.OBSERVED, Trust.PURE) or trust.is_stream(value)
