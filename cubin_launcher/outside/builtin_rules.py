"""Rules for the built-ins that reach into an object by name, or ask which object it is."""

import abc
import json
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..compat import torch_api
from ..shim.objects import ABSENT
from ..symbolic.numbers import Identity, Symbolic, SymInt, cdiv, pin
from ..user_code import callers_module
from . import attributes, contents, getters, handover, kinds, logged, stores, trust
from .checklist import Read
from .kinds import container_base, defined, is_a, type_of
from .logged import Deferred, Reading, Text, fixed
from .state import State
from .trust import Trust

# A rule takes the state and the call's arguments. NotImplemented leaves the call alone.
_Rule = Callable[..., Any]


def _getattr(state: State, owner: object, name: str, default: object = ABSENT) -> object:
    try:
        return attributes.load(state, owner, fixed(name))
    except AttributeError:
        if default is ABSENT:
            raise
        return default


def _hasattr(state: State, owner: object, name: str) -> bool:
    missing = object()
    return _getattr(state, owner, name, missing) is not missing


def _setattr(state: State, owner: object, name: str, value: object = ABSENT) -> None:
    if owner is sys and name in ("stdout", "stderr"):  # It concerns only what is printed.
        setattr(sys, name, stores.real(state, value))
    elif state.find(owner) is not None:
        attributes.assign(state, owner, fixed(name), value)
    elif value is ABSENT:
        state.run(delattr, owner, fixed(name))
    else:
        state.run(setattr, owner, fixed(name), value)


def _vars(state: State, owner: object) -> object:
    return _getattr(state, owner, "__dict__", NotImplemented)


def by_method(name: str) -> _Rule:
    """Makes the rule of a built-in or an operator that only calls this method of a container."""

    def rule(state: State, owner: object, *args: object) -> object:
        known = state.find(owner)
        if known is None or not container_base(known.value):
            return NotImplemented
        method = attributes.class_attribute(state, type_of(known.value), name)
        return NotImplemented if method is ABSENT else state.call(method, known.seen, *args)

    return rule


def get_item(state: State, owner: object, key: object) -> object:
    known = state.find(owner)
    if known is not None:
        is_unread_array = kinds.has_buffer(owner) and known.snapshot is None
        if is_unread_array or type_of(owner) is types.MappingProxyType:
            handover.check_unchanged(state, known, "native code")
            return getters.ask(state, operator.getitem, (owner, key), label=known.label_of(key))
    return by_method("__getitem__")(state, owner, key)


def _len(state: State, value: Any) -> object:
    """Python's own len() would insist on a plain number."""
    known = state.find(value)
    if is_a(value, torch.Tensor):
        is_real = known is not None and not state.tracer.is_traced(known.seen)
        return getters.ask(state, len, (value,)) if is_real else NotImplemented
    method = attributes.class_attribute(state, type_of(value), "__len__")
    if type_of(method) is types.FunctionType and not trust.is_ours(method):
        length = state.call(method, value)
        return length if is_a(length, Symbolic) and length >= 0 else len(range(length))
    if known is not None and kinds.has_buffer(value) and known.snapshot is None:
        return getters.ask(state, len, (value,))
    return by_method("__len__")(state, value)


def _bool(state: State, value: object = False) -> object:
    known = state.find(value)
    for name in ("__bool__", "__len__") if trust.of(type_of(value)) is Trust.USERS else ():
        attributes.class_attribute(state, type_of(value), name)
    return contents.truth(state, known) if known and has_plain_truth(value) else NotImplemented


def has_plain_truth(value: object) -> bool:
    """Whether `value` is a container that is true exactly if it holds something."""
    kind = type_of(value)
    is_plain_container = container_base(value) is not None and kinds.is_native(kind, "__len__")
    return is_plain_container and defined(kind, "__bool__") is ABSENT


def _type(state: State, *args: Any, **kwargs: object) -> object:
    if len(args) == 1 and (known := state.known.get(id(args[0]))):
        return attributes.reveal_class(state, known)
    if len(args) == 3 and is_a(args[2], dict):  # Python would name the module that calls type().
        name, bases, members = handover.opened(state, args)
        module = members.get("__module__", callers_module())
        return state.run(type, name, bases, {**members, "__module__": module}, **kwargs)
    state.needs_owners |= state.is_sealed and any(map(state.tracer.is_traced, args))
    is_stand_in = len(args) == 1 and is_a(args[0], (Text, Reading, Deferred, stores.Placeholder))
    return args[0].__class__ if is_stand_in else NotImplemented


def _isinstance(state: State, value: Any, classes: Any) -> bool:
    if not is_a(value, torch.Tensor):
        if (
            state.find(value)
            and is_a(classes, abc.ABCMeta)
            and classes not in type_of(value).__mro__
        ):
            # A protocol goes by attributes, and a class can be registered later.
            return bool(getters.ask(state, isinstance, (value, classes)))
        return bool(state.run(isinstance, value, classes))
    known = state.known.get(id(value))
    for kind in logged.leaves(getattr(classes, "__args__", classes)):
        if torch_api.is_legacy_tensor_type(kind):  # Its native check would see an empty tensor.
            if all(getattr(value, n) == getattr(kind, n) for n in ("dtype", "is_cuda", "layout")):
                return True
            continue
        if is_a(kind, type) and kind is not torch.Tensor and not kinds.is_fixed(kind):
            state.needs_owners |= known is None and state.is_sealed
            if known is not None and kind in attributes.reveal_class(state, known).__mro__:
                return True
        if state.run(isinstance, value, kind):
            return True
    return False


def _id(state: State, value: object) -> object:
    if state.real and is_a(value, torch.Tensor):
        state.real.leave_to_helper("a helper asks for a tensor's id")
    return _address(state, value)


def _address(state: State, value: object) -> object:
    if (known := state.find(value)) is None:
        return NotImplemented
    if (known, id) not in state.answers:
        known.is_compared = True
        address = state.access(Read.CALL, [id, known.access], f"id({known.label})", id(known.value))
        address.in_argument = True  # It is an input at once, since objects come and go.
        number = state.see(address)
        if is_a(number, Symbolic):
            number = Identity.of(number)
            state.numbers[id(number)] = address
        state.answers[known, id] = number
    return state.answers[known, id]


def _hash(state: State, value: object) -> object:
    known = state.find(value)
    if known is not None and not is_a(defined(type_of(value), "__hash__"), types.FunctionType):
        pin(_address(state, value))
    return NotImplemented


def expect_identities(state: State, first: Any, second: Any) -> tuple[object, object]:
    """Guards the answer of `first is second`. Returns two objects that give eager's answer."""
    for value, other in ((first, second), (second, first)):
        if is_a(value, stores.Placeholder):
            return True, value == other
    records = [state.known.get(id(value)) for value in (first, second)]
    are_tensors = is_a(first, torch.Tensor) and is_a(second, torch.Tensor)
    if state.real and are_tensors and any(record and record.was_kept for record in records):
        state.real.leave_to_helper("a helper looks a tensor up among those that it has kept")
    if records[0] and records[1]:
        records[0].is_compared = records[1].is_compared = True
    elif state.is_sealed and are_tensors:
        state.needs_owners |= any(records)
    found = [state.origins.get(id(value)) for value in (first, second)]
    if found[0] and found[1]:  # Strings and tuples are otherwise guarded by what they hold.
        for origin, *others in (found[0], found[1], [found[0][0], found[1][0]]):
            for other in others:
                are_apart = other.value is not origin.value
                label = f"({origin.label} is not {other.label})"
                state.read(Read.DISTINCT, [origin, other], label, are_apart)
        return found[0][0].value, found[1][0].value
    operands = first, second
    is_symbolic = first is not second and any(is_a(value, SymInt) for value in operands)
    if is_symbolic and all(type_of(value) is int or is_a(value, SymInt) for value in operands):
        return True, bool(
            first == second and -5 <= first <= 256
        )  # Python has one of each of these.
    return records[0].seen if records[0] else first, records[1].seen if records[1] else second


def _is(state: State, first: object, second: object) -> bool:
    return operator.is_(*expect_identities(state, first, second))


def counted_range(start: int, stop: int, step: int = 1) -> Iterable[int]:
    """Stands for range() in a loop. It pins the number of turns, and neither of the ends."""
    if not all(isinstance(each, int) for each in (start, stop, step)) or step == 0:
        return range(start, stop, step)
    turns = cdiv(stop - start, step) if step > 0 else cdiv(start - stop, -step)
    return (start + turn * step for turn in range(turns))


def _weak_reference(state: State, value: object, *callback: object) -> object:
    if state.find(value) is None or not all(each is None or state.find(each) for each in callback):
        return NotImplemented
    return getters.ask(state, weakref.ref, (value, *callback))


def _copy_state(method: Any) -> _Rule:
    """Makes the rule of a method by which copy and pickle take an object's attributes."""

    def rule(state: State, owner: object, *args: object) -> object:
        if (known := state.find(owner)) is None:
            return NotImplemented
        own = None if container_base(owner) else attributes.own_attributes(state, known)
        if own is None or [*kinds.slots_of(type_of(owner))]:
            return method(handover.guard_all(state, owner), *args)
        parts = state.run(method, known.value, *args)
        attributes_now = dict(contents.whole(state, own))
        if method.__name__ == "__getstate__":
            return attributes_now if is_a(parts, dict) else parts
        is_usual = is_a(parts, tuple) and len(parts) > 2 and is_a(parts[2], dict)
        is_usual = is_usual and not is_a(
            defined(type_of(owner), "__getstate__"), types.FunctionType
        )
        return (*parts[:2], attributes_now, *parts[3:]) if is_usual else parts

    return rule


def _dir(state: State, owner: object) -> object:
    known = state.find(owner)
    if known is None:
        return NotImplemented
    own = attributes.own_attributes(state, known)
    if own is not None and own.changed_keys:
        raise stores.refuse_store(f"{known.label} is changed and then read by dir()")
    return [*getters.ask(state, _names_of, (owner,))]


def _names_of(owner: object) -> tuple[str, ...]:
    return tuple(dir(owner))


def call_getter_object(state: State, getter: Any, owner: object) -> object:
    """Calls an attrgetter, an itemgetter or a methodcaller."""
    make, parts = getter.__reduce__()
    if is_a(getter, operator.methodcaller):
        given: list[Any] = [*getattr(make, "args", ()), *parts]
        name, *args = given
        return state.call(
            attributes.load(state, owner, name), *args, **getattr(make, "keywords", {})
        )
    found = []
    for part in parts:
        value = owner
        if is_a(getter, operator.itemgetter):
            value = state.call(operator.getitem, owner, part)
        else:
            for name in part.split("."):
                value = attributes.load(state, value, name)
        found.append(value)
    return found[0] if len(found) == 1 else tuple(found)


def _load_json(state: State, file: object, **options: object) -> object:
    return state.call(json.loads, state.call(attributes.load(state, file, "read")), **options)


RULES: dict[object, _Rule] = {
    getattr: _getattr,
    hasattr: _hasattr,
    setattr: _setattr,
    delattr: _setattr,
    vars: _vars,
    dir: _dir,
    len: _len,
    bool: _bool,
    type: _type,
    isinstance: _isinstance,
    id: _id,
    hash: _hash,
    weakref.ref: _weak_reference,
    operator.getitem: get_item,
    operator.setitem: by_method("__setitem__"),
    operator.delitem: by_method("__delitem__"),
    operator.contains: by_method("__contains__"),
    operator.truth: _bool,
    operator.is_: _is,
    operator.is_not: lambda state, first, second: not _is(state, first, second),
    json.load: _load_json,
    **{
        method: _copy_state(method)
        for name in ("__reduce_ex__", "__reduce__", "__getstate__")
        if (method := vars(object).get(name))
    },
}
