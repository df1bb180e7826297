"""Repeating what a wrapper changes outside itself.

A store of plain values is *early*: the trace really makes it, and later calls do so before they
launch. A store of a new tensor or a new mutable object is *late*: it waits for the end of the call,
so that no other thread can find a symbolic value in it. Meanwhile only the wrapper sees it.
"""

import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy
import torch

from ..compat import torch_autograd
from ..shim.loader import native
from ..shim.objects import ABSENT
from ..symbolic.numbers import Symbolic, settle
from ..symbolic.scope import active_scope, refuse
from ..user_code import user_line
from . import kinds, trust, unseen
from .checklist import Access, Phase, Read, Test
from .kinds import container_base, is_a, is_plain, items_of, type_of
from .logged import Deferred, Reading, Text, for_logging
from .state import Known, LateStore, State
from .trust import Trust

_BUILT_BY_RULES: tuple[type, ...] = (
    types.FunctionType,
    types.MethodType,
    functools.partial,
    slice,
    BaseException,
)
_BUILT_BY_RULES += (weakref.ref,)


def is_early(state: State, value: Any) -> bool:
    """Whether `value` can be stored as it is now."""
    if is_plain(value) or is_a(value, (Symbolic, Text, Reading)) or state.find(value):
        return True
    if is_a(value, tuple) and not native().attributes_of(value):
        return all(is_early(state, item) for item in items_of(value))
    return is_library_definition(value)


def is_library_definition(value: Any) -> bool:
    if type_of(value) is types.FunctionType:
        # A weak container's callback belongs to that container, which is one of its defaults.
        has_owner = any(is_a(default, weakref.ref) for default in value.__defaults__ or ())
        return trust.of(value) is not Trust.USERS and not (value.__closure__ or has_owner)
    is_free_builtin = type_of(value) is types.BuiltinFunctionType and bool(value.__module__)
    return is_free_builtin or trust.home_of(value).startswith("triton.language")


def is_array_of_numbers(value: Any) -> bool:
    return type_of(value) is numpy.ndarray and not value.dtype.hasobject


def _is_plain_array(value: Any) -> bool:
    return is_array_of_numbers(value) and value.base is None


def is_opaque(state: State, value: object) -> bool:
    """Whether a value that the call has made is one that a plan cannot make again."""
    has_rule = is_a(value, (*_BUILT_BY_RULES, Placeholder)) or _is_plain_array(value)
    return not (has_rule or state.tracer.is_traced(value) or can_be_built(value))


def real(state: State, value: Any) -> Any:
    """Returns what an early value is in this call. It records no guard."""
    if (known := state.known.get(id(value))) is not None:
        return known.value
    if is_a(value, tuple) and not is_plain(value):
        items = [real(state, item) for item in items_of(value)]
        if isinstance(value, torch.Size):
            with state.tracer.suspended():
                return torch.Size(items)
        return value if kinds.are_same(items_of(value), items) else kinds.like(value, items)
    return for_logging(value) if is_a(value, (Symbolic, Text, Reading)) else value


def repeat(
    state: State,
    label: str,
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object] = types.MappingProxyType({}),
) -> Access:
    """Makes a call now, and has each later call of the plan make it too."""
    access = Builder(state, Phase.EARLY, state.early_values).call(function, args, kwargs, label)
    if state.real and (refusal := getattr(active_scope(), "refusal", None)):
        raise refusal  # The wrapper is being left, and will be run again.
    access.is_store, named = True, {name: real(state, value) for name, value in kwargs.items()}
    if state.record is not None:
        access.value = state.record.next_store()
        return access
    try:
        # What it sets off, such as a callback or a finalizer, runs by itself in later calls too.
        state.is_ignoring_call = True
        access.value = real(state, function)(*(real(state, value) for value in args), **named)
    except Exception:
        access.value = ABSENT
        state.expect(access, Test.IS, ABSENT)  # The wrapper may count on the exception.
        raise
    finally:
        state.is_ignoring_call = False
    return access


def store(
    state: State,
    target: Known,
    key: object,
    label: str,
    function: Callable[..., object],
    *args: object,
    is_new: bool = False,
) -> None:
    """Has `function(target, *args)` called, early if it can be. It changes what is under `key`, or
    with `...` anything in the target. Stores that depend on each other stay in order."""
    if state.real:
        state.real.check_no_lock_is_skipped()
        for placeholder in (value for value in args if is_a(value, Placeholder)):
            type_of(placeholder).refuse(placeholder)
    late = target.late_keys
    must_wait = key in late or ... in late or (bool(late) and (key is ... or is_new))
    target.changed_keys.add(key)
    opaque = [value for value in args if not is_early(state, value) and is_opaque(state, value)]
    for value in opaque:
        state.keep_for_this_call(value)
    if must_wait or not all(
        is_early(state, value) or any(value is o for o in opaque) for value in args
    ):
        late.add(key)
        state.late_stores.append(LateStore(function, (target.seen, *args), label, user_line()))
    else:
        undo = _undoing(target, key) if state.real and state.record is None else _do_nothing
        repeat(state, label, function, (target.seen, *args))
        state.undo.append(undo)
        if target.snapshot is not None:
            target.snapshot = unseen.snapshot_of(target.value)


def _do_nothing() -> None:
    pass


def _undoing(target: Known, key: Any) -> Callable[[], object]:
    """Returns a function that puts back what is now under the key or attribute."""
    value, kind = target.value, type_of(target.value)
    owner: Any
    if kind is types.CellType:
        owner, key, before = kind, "cell_contents", kinds.cell_value(value)
    elif container_base(value) is dict and key is not ...:
        if (before := dict.get(value, key, ABSENT)) is ABSENT:
            return functools.partial(dict.pop, value, key, None)
        return functools.partial(dict.__setitem__, value, key, before)
    elif container_base(value):
        return functools.partial(kinds.refill, value, items_of(value))
    elif issubclass(kind, type):
        owner, before = type, vars(value).get(key, ABSENT)
    else:
        owner, before = kinds.native_base(kind), ABSENT
        with contextlib.suppress(AttributeError):
            before = owner.__getattribute__(value, key)
        if before is ABSENT and is_a(value, torch_autograd.Context) and hasattr(kind, key):
            return _do_nothing  # Its native fields cannot be deleted, and will be set again.
    if before is ABSENT:
        return functools.partial(owner.__delattr__, value, key)
    return functools.partial(owner.__setattr__, value, key, before)


class Constant(NamedTuple):
    """A value that every call is to use as it is."""

    value: object


class Placeholder:
    """The base of what a wrapper gets in place of an object that exists only after the trace."""

    __slots__ = ()
    what: str  # How a message names it.

    def refuse(self) -> NoReturn:
        raise refuse(f"{self.what} is used", "leave it unused")

    def resolved(self) -> object:
        """Returns the object that it stands for. Most have none until the trace has ended."""
        type(self).refuse(self)

    def __eq__(self, other: object) -> bool:
        """Two of them, or one and an object of the real class, may be one object in eager."""
        if other is not self and isinstance(other, self.__class__):
            raise refuse(f"{self.what} is compared with another", "leave it unused")
        return other is self

    def __hash__(self) -> NoReturn:
        raise refuse(f"{self.what} is used as a key", "leave it unused")


class Raising(NamedTuple):
    """The result of a wrapper that lets a real call's exception pass."""

    error: BaseException


def _raise(error: BaseException) -> NoReturn:
    try:
        raise error
    finally:
        del error  # It would be in a cycle with this frame, and hold a checkpoint's tensors.


def as_callee(state: State, function: object) -> object:
    """Returns a real call's function for a Builder. One of a library's is the same in each call."""
    if type_of(function) is Constant:
        return function
    is_built = is_a(function, _BUILT_BY_RULES[1:]) or trust.of(function) is Trust.USERS
    is_bound = type_of(function) is types.BuiltinFunctionType and not function.__module__
    return function if (is_built and not is_bound) or state.find(function) else Constant(function)


class Builder:
    """Makes the accesses that build a value again in each call. The plan is to compute what is
    added to `computed`: the symbolic numbers and the new tensors."""

    def __init__(
        self,
        state: State,
        phase: Phase,
        computed: list[object],
        on_opaque: Callable[["Builder", object], object] = lambda _, value: value,
    ) -> None:
        """`on_opaque` gives the operand for an object that cannot be built."""
        self._state, self._phase, self.computed = state, phase, computed
        self.on_opaque = on_opaque
        self._built: dict[int, tuple[object, object]] = {}  # By id: the value, and its operand.

    def add(self, read: Read, operands: Sequence[object], label: str = "") -> Access:
        access = self._state.access(read, operands, label)
        access.phase = self._phase
        return access

    def from_plan(self, value: object) -> Access:
        if (Read.COMPUTED, self._phase) not in self._state.answers:
            self._state.answers[Read.COMPUTED, self._phase] = self.add(Read.COMPUTED, [])
        self.computed.append(value)
        all_values = self._state.answers[Read.COMPUTED, self._phase]
        return self.add(Read.ITEM, [all_values, len(self.computed) - 1])

    def operand(self, value: Any) -> object:
        if type_of(value) is Constant:
            return value.value
        if type_of(value) is Raising:
            return self._call(_raise, self.operand(value.error))
        value = value.fixed() if is_a(value, Deferred) else value
        value = settle(value) if is_a(value, Symbolic) else value
        if is_plain(value):
            return value
        if (known := self._state.find(value)) is not None:
            return known.access
        if id(value) in self._state.released:
            return value
        if id(value) not in self._built:
            self._built[id(value)] = value, self._build(value)
        return self._built[id(value)][1]

    def call(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        label: str = "",
    ) -> Access:
        # A sealed trace repeats nothing, so nothing needs to be built for it.
        given = () if self._state.is_sealed else (function, *args, *kwargs.values())
        access = self.add(Read.CALL, [self.operand(value) for value in given], label)
        access.keywords = tuple(kwargs)
        return access

    def real_call(self, name: str, function: object, values: Sequence[object]) -> Access:
        """Builds the tuple of a function and its arguments."""
        call = self._tuple((function, *values))
        call.label, call.is_store = f"{name}()", True
        return call

    def built(self) -> list[tuple[object, object]]:
        """Returns each value that has been built, with its operand."""
        return [*self._built.values()]

    def clear(self) -> None:
        self._built.clear()
        self.computed.clear()

    def _call(self, function: object, *values: object) -> Access:
        return self.add(Read.CALL, [function, *values])

    def _tuple(self, items: Sequence[object]) -> Access:
        return self.add(Read.TUPLE, [self.operand(item) for item in items])

    def _build(self, value: Any) -> object:
        state, kind = self._state, type_of(value)
        if is_a(value, Symbolic) or state.tracer.is_traced(value):
            return self.from_plan(value)
        if issubclass(kind, Placeholder):
            return self.operand(kind.resolved(value))
        if kind is Text and id(value) in state.origins:
            return state.origins[id(value)][0]
        if kind is Text and not any(map(state.tracer.is_traced, value.operands)):
            return self._call(value.function, *map(self.operand, value.operands))
        if kind is Text:
            return value.fixed()
        if kind is Reading:
            is_computed = type_of(value._origin) is tuple
            return self.call(*value._origin) if is_computed else value._origin
        if issubclass(kind, weakref.ref) and weakref.ref.__call__(value) is not None:
            return self._reference(value)
        if kind is functools.partial:
            return self.call(kind, (value.func, *value.args), value.keywords)
        if is_a(value, BaseException):
            made = self.call(kinds.native_base(kind).__new__, (kind, *value.args), {})
            return self.add(Read.VALUE, [made, *self._attributes(value, made)])
        if _is_plain_array(value):
            return self._call(numpy.ndarray.copy, value.copy("K"), "K")
        if kind is types.MethodType:
            return self._call(kind, self.operand(value.__func__), self.operand(value.__self__))
        if kinds.is_native_method(value):
            return self._call(getattr, self.operand(value.__self__), value.__name__)
        if kind is slice:
            return self._call(kind, *map(self.operand, (value.start, value.stop, value.step)))
        if kind is tuple:
            return self._tuple(value)
        if is_a(value, tuple) and value.__class__ is torch.Size:
            return self._call(torch.Size, self._tuple(value))
        if is_library_definition(value):
            return value
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CellType:
            return self._cell(value)
        return self._instance(value) if can_be_built(value) else self.on_opaque(self, value)

    def _reference(self, value: Any) -> object:
        """It must lead to the object that each call builds, and not to the trace's own."""
        kind, target, callback = type_of(value), weakref.ref.__call__(value), value.__callback__
        if is_usual_reference(value):
            key = (value.key,) if kind is weakref.KeyedRef else ()
            return self.call(kind, (target, callback, *key), {})
        is_new = not (self._state.find(target) or self._state.tracer.is_traced(target))
        if is_new and can_be_built(target):
            raise refuse_store("an unusual weak reference leads to a new object")
        return self.on_opaque(self, value)

    def _function(self, function: types.FunctionType) -> Access:
        namespace = self._state.globals_of(function.__globals__).access
        cells = self._tuple(function.__closure__ or ())
        parts = function.__code__, namespace, function.__name__, self.operand(function.__defaults__)
        made = self._call(types.FunctionType, *parts, cells)
        names = (name for name in ("__kwdefaults__", "__dict__") if getattr(function, name))
        steps = [self._call(setattr, made, n, self.operand(getattr(function, n))) for n in names]
        return self.add(Read.VALUE, [made, *steps])

    def _cell(self, cell: types.CellType) -> Access:
        made = self._call(types.CellType)
        self._built[id(cell)] = cell, made
        if (value := kinds.cell_value(cell)) is ABSENT:
            return made
        return self.add(
            Read.VALUE, [made, self._call(setattr, made, "cell_contents", self.operand(value))]
        )

    def _instance(self, value: Any) -> Access:
        kind, base = type_of(value), container_base(value)
        make, own_class = kinds.native_base(kind).__new__, self.operand(kind)
        if base in (tuple, frozenset):
            made = self._call(make, own_class, self._tuple(items_of(value)))
        else:
            made = self._call(make, own_class)
        self._built[id(value)] = value, made  # What it holds may refer back to it.
        steps: list[Access] = []
        if base is collections.deque:
            steps.append(self._call(base.__init__, made, (), self.operand(value.maxlen)))
        if base not in (None, tuple, frozenset) and (items := items_of(value)):
            steps.append(
                self._call(list.extend if base is list else kinds.refill, made, self._tuple(items))
            )
        # An access that nothing needs is dropped, so the finished value names those that fill it.
        return self.add(Read.VALUE, [made, *steps, *self._attributes(value, made)])

    def _attributes(self, value: object, made: Access) -> Iterator[Access]:
        if attributes := native().attributes_of(value):
            own = self.add(Read.ATTRIBUTES, [made])
            yield self._call(kinds.refill, own, self._tuple(items_of(attributes)))
        for slot in _slots(type_of(value)):
            if (item := kinds.slot_value(slot, value)) is not ABSENT:
                yield self._call(type(slot).__set__, slot, made, self.operand(item))


def _slots(kind: type) -> list[Any]:
    factory = vars(collections.defaultdict)["default_factory"]
    return [*kinds.slots_of(kind), *[factory] * issubclass(kind, collections.defaultdict)]


def can_be_built(value: object) -> bool:
    """Whether an object is nothing but its class, its items and its attributes."""
    base = kinds.native_base(type_of(value))
    is_transparent = base in (object, types.SimpleNamespace) or container_base(value) is not None
    # Unobserved code's callables, such as kernels, hold locks and caches.
    is_data = trust.of(value) is Trust.UNOBSERVED and not callable(value)
    return is_transparent and (trust.of(value) in trust.OBSERVED or is_data)


def is_harmless_callback(callback: object) -> bool:
    """Whether a weak reference's callback may also come for the trace's own copy of an object."""
    return callback is None or trust.home_of(callback) in ("weakref", "_weakrefset")


def is_usual_reference(value: Any) -> bool:
    """Whether a plan can make this weak reference again."""
    is_usual_class = type_of(value) in (weakref.ref, weakref.KeyedRef)
    return is_usual_class and is_harmless_callback(value.__callback__)


def make_pending(state: State, what: str) -> None:
    """Refuses `what`, which needs the stores so far to have been made. A call that is being
    finished makes them instead."""
    if not (state.real and state.real.is_finishing):
        raise refuse_store(what)
    state.real.call(Constant(_do_nothing), (), {}, is_operator=True)


def refuse_store(what: str) -> Exception:
    return refuse(f"{what}, which a plan cannot repeat", "do that outside the jitted function")
