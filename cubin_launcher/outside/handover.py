"""Preparing values for code whose reads are not observed."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from ..shim import objects
from ..shim.loader import native
from ..shim.objects import ABSENT
from ..symbolic.numbers import Symbolic, pin
from ..symbolic.scope import refuse
from . import attributes, contents, kinds, stores, trust, unseen
from .checklist import Read, Test
from .kinds import container_base, is_a, is_plain, items_of, type_of
from .logged import Reading, Text, fixed, with_fixed_text
from .state import Known, State
from .trust import Trust

_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_VIEWS += (types.MappingProxyType,)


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


def refuse_iterator(known: Known) -> Exception:
    return refuse(
        f"{known.label} is a generator or an iterator, whose next value a plan would keep",
        "advance it outside the jitted function, and pass the value",
    )


def opened(state: State, value: Any, done: dict[int, object] | None = None) -> Any:
    """Returns `value` for code that takes traced tensors and symbolic numbers, but looks into
    containers unseen. Each outside container in it is replaced by a copy."""
    kind = type_of(value)
    if kind is Text:
        return value.fixed()
    base, known = container_base(value), state.known.get(id(value))
    if base is None:
        if known is not None and _is_read_natively(known):
            guard_all(state, known.seen)
        if known is None and kind in _VIEWS:
            opened(state, [*value])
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
        raise refuse_iterator(known)
    is_data = type_of(value) in _VIEWS or is_a(value, types.SimpleNamespace)
    return is_data or (not is_a(value, torch.Tensor) and kinds.has_buffer(value))


def for_unobserved(state: State, function: object, value: Any) -> Any:
    """Returns an argument for Python code that is not observed. Another package's may be a
    decorator that only hands its arguments on, so there containers are left as they are."""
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
        state = self._state
        known = state.find(value)
        if objects.is_array(value):
            if self._receiver is None:
                return value
            raise refuse(
                f"a tensor is given to {self._receiver}, whose work would drop out of the plan",
                "do that outside the jitted function, or launch its kernel with cl.cuda_kernel",
            )
        if is_a(value, tuple) and known is None:
            return stores.real(state, map_items(value, self.real))
        if id(known or value) not in self._done:
            self._done[id(known or value)] = value
            if known is None:
                return self._made(value)
            self._outside(known)
        return known.value if known else value

    def _made(self, value: Any) -> Any:
        """Replaces the symbolic values in an object that the call has made."""
        kind = type_of(value)
        if container_base(value):
            value = map_items(value, self.real)
        if kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType:
            self.real((value.__func__, value.__self__))
        elif kind is slice:
            return slice(*self.real((value.start, value.stop, value.step)))
        elif issubclass(kind, functools.partial):
            state = self.real((value.func, value.args, value.keywords, vars(value)))
            value.__setstate__(state)
        elif issubclass(kind, BaseException):
            value.args = self.real(value.args)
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
        if known.late_keys and self._receiver is not None:
            what = f"{known.label} is changed and then given to {self._receiver}"
            raise stores.refuse_store(what)
        if is_native_iterator(value) and kinds.is_fixed(type_of(value)):
            raise refuse_iterator(known)
        if container_base(value):
            unseen.watch(state, known)
            for item in items_of(contents.whole(state, known)):
                self.real(item)
        elif type_of(value) in _VIEWS:
            source = known.access
            if is_mapping := type_of(value) is types.MappingProxyType:
                source = state.access(Read.CALL, [type_of(value).items, source], known.label)
            items = tuple(value.items() if is_mapping else value)
            self.real(state.read(Read.CALL, [tuple, source], known.label, items))
        elif kinds.has_buffer(value) and known.snapshot is None:
            unseen.watch(state, known)
            label = f"the bytes of {known.label}"
            found = state.access(
                Read.CALL, [kinds.buffer_state, known.access], label, kinds.buffer_state(value)
            )
            state.expect(found, Test.EQUAL, found.value)
        elif type_of(value) is types.FunctionType:
            self._function(value)
        elif is_a(value, (types.MethodType, functools.partial)):
            is_method = is_a(value, types.MethodType)
            for name in ("__func__", "__self__") if is_method else ("func", "args", "keywords"):
                self.real(attributes.load(state, value, name))
        elif is_a(value, type):
            self._methods(value)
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
        names, found = {*_names_in(function.__code__)}, []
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


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if is_a(constant, types.CodeType):
            yield from _names_in(constant)


def _is_closed(value: object) -> bool:
    """Whether an object's attributes are part of code, and not data that was handed over."""
    if is_a(value, (type, types.ModuleType, types.FunctionType, types.MethodType)):
        return True
    if objects.field_names(type_of(value)) or objects.is_constexpr(type_of(value)):
        return False
    return trust.of(value) not in trust.OBSERVED or trust.is_stream(value)
