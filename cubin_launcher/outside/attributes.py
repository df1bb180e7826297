"""Python's rules for attributes, restated so that each look-up that they make is guarded."""

import sys
import types
import weakref
from typing import Any

import torch

from ..compat import torch_autograd
from ..shim import objects
from ..shim.loader import native
from ..shim.objects import ABSENT
from ..symbolic.scope import refuse_if_returning
from . import contents, getters, kinds, stores, trust
from .checklist import Read
from .identity import Forwarding
from .kinds import defined, is_a, is_fixed, type_of
from .state import Known, State
from .trust import Trust

_NATIVE_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_TENSOR_NAMES = frozenset(dir(torch.Tensor)) - {"__class__", "__dict__", "grad"}


def matters(state: State, owner: Any, name: str) -> bool:
    """Whether anything outside the call has a say in this attribute."""
    kind = type_of(owner)
    if issubclass(kind, torch.Tensor):
        known = state.known.get(id(owner))
        if name in _TENSOR_NAMES:
            return known is not None and (
                known.seen is not owner or _is_overridden(state, known, name)
            )
        state.needs_owners |= known is None and state.is_sealed
        return known is not None
    if kind is super or kind is types.FrameType:
        return True
    if trust.is_ours(kind) and not issubclass(kind, Forwarding):
        return False
    return state.find(owner) is not None or trust.of(kind) is Trust.USERS or is_a(owner, type)


def _is_overridden(state: State, tensor: Known, name: str) -> bool:
    if not (state.real and objects.has_own_rules(type_of(tensor.value))):
        return False
    return kinds.definer(reveal_class(state, tensor), name) not in torch.Tensor.__mro__


def reveal_class(state: State, known: Known) -> type:
    """Returns the class of an outside object. That of an input tensor is only now guarded."""
    if known.seen is not known.value:
        state.expect_type(known.access)
    return type_of(known.value)


def class_attribute(state: State, kind: type, name: str) -> Any:
    """Returns a class's attribute as it was defined, or ABSENT."""
    found = state.class_attributes.setdefault(name, {})
    if kind in found:
        return found[kind]
    value, nearest = ABSENT, None
    for base in kind.__mro__:
        known = None if is_fixed(base) else state.find(base)
        if known is not None and name in known.entries:  # The wrapper has stored it.
            if known.entries[name] is not ABSENT:
                return known.entries[name]
            continue
        nearest = nearest or known
        if (value := vars(base).get(name, ABSENT)) is not ABSENT:
            break
    is_hook = type_of(value) is types.FunctionType and trust.is_ours(value)
    if nearest is None or is_hook or trust.of(nearest.value) not in trust.OBSERVED:
        return value
    label = f"{nearest.value.__name__}.{name}"
    access = state.access(Read.CLASS_ATTRIBUTE, [weakref.ref(nearest.value), name], label, value)
    if is_a(value, _NATIVE_FIELDS):  # It would keep its class alive.
        state.expect_type(access)
        state.register(access)
    else:
        value = state.see(access)
    found[kind] = value
    return value


def load(state: State, owner: Any, name: str) -> Any:
    """Does `getattr(owner, name)`."""
    known = state.find(owner)
    owner = known.seen if known else owner
    if not matters(state, owner, name):
        return getattr(owner, name)
    kind = reveal_class(state, known) if known else type_of(owner)
    try:
        method = class_attribute(state, kind, "__getattribute__")
        if type_of(method) is not types.FunctionType:
            return load_natively(state, method, owner, name)
        if trust.is_ours(method):  # A hook of the tracer's, which may refuse.
            method(owner, name)
            return load_natively(state, object.__getattribute__, owner, name)
        return state.call(method, owner, name)
    except AttributeError:
        if (fallback := class_attribute(state, kind, "__getattr__")) is ABSENT:
            raise
    return state.call(_bound(state, fallback, owner, kind), name)


def load_natively(state: State, method: Any, owner: Any, name: str) -> Any:
    """Does `method(owner, name)`, for a __getattribute__ that is native code."""
    known = state.find(owner)
    kind = type_of(known.value if known else owner)
    if kind is super:
        return _load_from_super(state, owner, name)
    if kind is types.FrameType and name == "f_locals":
        refuse_if_returning(
            "a frame's f_locals is read, which no guard can follow", "pass those values"
        )
    if kind is types.FrameType and name == "f_globals":
        return state.globals_of(owner.f_globals).seen
    if issubclass(kind, type):
        return _load_from_class(state, owner, name)
    is_usual = native().is_usual_getattribute(method) or kind is types.MethodType
    if not (is_usual or issubclass(kind, types.ModuleType)):
        if known is None:
            return method(owner, name)
        if name == "__dict__" and known.changed_keys:
            stores.make_pending(state, f"{known.label} is changed and its __dict__ is then read")
        return getters.ask(state, method, (owner, name), label=f"{known.label}.{name}")

    attribute = class_attribute(state, kind, name)
    own = ABSENT if _is_data_descriptor(attribute) else _own_attribute(state, known, owner, name)
    if own is not ABSENT:
        return own
    if attribute is not ABSENT:
        return _bound(state, attribute, owner, kind, name)
    if kind is types.MethodType:
        return load(state, load(state, owner, "__func__"), name)
    if issubclass(kind, types.ModuleType):
        if (fallback := _own_attribute(state, known, owner, "__getattr__")) is not ABSENT:
            is_users = trust.of(fallback) is Trust.USERS
            return state.call(fallback, name) if is_users else fallback(name)
        raise AttributeError(f"module '{owner.__name__}' has no attribute '{name}'")
    raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")


def own_attributes(state: State, known: Known) -> Known | None:
    attributes = native().attributes_of(known.value)
    return None if attributes is None else state.attributes_of(known, attributes)


def _own_attribute(state: State, known: Known | None, owner: object, name: str) -> Any:
    if known is None:
        return (native().attributes_of(owner) or {}).get(name, ABSENT)
    attributes = own_attributes(state, known)
    return ABSENT if attributes is None else contents.entry(state, attributes, name)


def _is_data_descriptor(attribute: object) -> bool:
    kind = type_of(attribute)
    is_settable = any(defined(kind, name) is not ABSENT for name in ("__set__", "__delete__"))
    return is_settable and defined(kind, "__get__") is not ABSENT


def _bound(state: State, attribute: Any, owner: Any, kind: type, name: str = "") -> Any:
    """Applies a descriptor. `owner` is None where it is read from the class `kind`."""
    get = defined(type_of(attribute), "__get__")
    if get is ABSENT:
        return attribute
    if not is_a(get, types.WrapperDescriptorType):
        return state.call(
            class_attribute(state, type_of(attribute), "__get__"), attribute, owner, kind
        )
    if is_a(attribute, (staticmethod, classmethod)):
        function = load(state, attribute, "__func__")
        if is_a(attribute, classmethod) and is_a(function, property) and sys.version_info < (3, 13):
            return _bound(state, function, kind, type_of(kind), name)
        return function if is_a(attribute, staticmethod) else types.MethodType(function, kind)
    known = None if owner is None else state.find(owner)
    if is_a(attribute, property) and owner is not None and attribute.fget is not None:
        function = load(state, attribute, "fget")
        if known is None or type_of(function) is types.FunctionType:
            return state.call(function, owner)
        return getters.ask(state, function, (owner,), label=f"{known.label}.{name}")
    if known is not None and _is_data_descriptor(attribute):
        return _field(state, known, attribute, name)
    return get(attribute, owner, kind)


def _field(state: State, known: Known, descriptor: Any, name: str) -> Any:
    """Reads a slot, or another field that native code keeps."""
    if name == "__class__":
        return reveal_class(state, known)
    if name == "__dict__" and not is_a(known.value, type):
        return own_attributes(state, known).seen  # type: ignore[union-attr]
    if name == "__dict__" and known.changed_keys:
        stores.make_pending(state, f"{known.label} is changed and its __dict__ is then read")
    if is_a(known.value, type) and name in ("__name__", "__qualname__", "__module__", "__mro__"):
        return kinds.slot_value(descriptor, known.value)
    if (
        state.real
        and name in torch_autograd.UNPACKING
        and is_a(known.value, torch_autograd.Context)
    ):
        return state.real.call(
            getattr, (known.seen, name), {}, is_operator=True, name=f"{known.label}.{name}"
        )
    if (known, name) not in state.answers:
        with state.tracer.suspended():
            value = kinds.slot_value(descriptor, known.value)
        source = state.known.get(id(descriptor))
        operands = [known.access, source.access if source else descriptor]
        label = "self" if name == "__self__" and known.access.read is Read.WRAPPER else None
        label = label or f"{known.label}.{name}"
        state.answers[known, name] = state.read(Read.DESCRIPTOR, operands, label, value)
    if (value := state.answers[known, name]) is ABSENT:
        raise AttributeError(f"'{type_of(known.value).__name__}' object has no attribute '{name}'")
    return value


def _load_from_class(state: State, kind: type, name: str) -> Any:
    metaclass = type_of(kind)
    shared = class_attribute(state, metaclass, name)
    own = ABSENT if _is_data_descriptor(shared) else class_attribute(state, kind, name)
    if own is not ABSENT:
        return _bound(state, own, None, kind, name)
    if shared is ABSENT:
        raise AttributeError(f"type object '{kind.__name__}' has no attribute '{name}'")
    return _bound(state, shared, kind, metaclass, name)


def _load_from_super(state: State, proxy: Any, name: str) -> Any:
    owner, start, kind = (
        kinds.slot_value(vars(super)[field], proxy)
        for field in ("__self__", "__thisclass__", "__self_class__")
    )
    later = kind.__mro__[kind.__mro__.index(start) + 1 :] if kind and name != "__class__" else ()
    for base in later:
        attribute = class_attribute(state, base, name)
        if name in vars(base):
            return _bound(state, attribute, None if owner is kind else owner, kind, name)
    return getattr(proxy, name)


def assign(state: State, owner: Any, name: str, value: object) -> None:
    """Does `setattr(owner, name, value)` for an outside object, or with ABSENT `delattr`."""
    known = state.find(owner)
    assert known is not None
    if state.real and is_a(known.value, torch.Tensor) and name in ("grad", "data"):
        state.real.call(setattr, (known.seen, name, None if value is ABSENT else value), {})
        return
    if state.tracer.is_traced(known.seen) and name in _TENSOR_NAMES:
        setattr(known.seen, name, value)
        return
    special, rest = ("__delattr__", ()) if value is ABSENT else ("__setattr__", (value,))
    method = class_attribute(state, reveal_class(state, known), special)
    state.call(method, known.seen, name, *rest)


def assign_natively(state: State, method: Any, known: Known, name: str, value: object) -> None:
    """Does the same for a __setattr__ or __delattr__ that is native code."""
    kind, label = reveal_class(state, known), f"{known.label}.{name}"
    rest = () if value is ABSENT else (value,)
    attribute = class_attribute(state, kind, name)
    if _is_data_descriptor(attribute):
        if is_a(attribute, property):
            if (function := load(state, attribute, "fset" if rest else "fdel")) is None:
                raise AttributeError(f"property '{name}' of '{kind.__name__}' cannot be changed")
            state.call(function, known.seen, *rest)
            return
        special = "__set__" if rest else "__delete__"
        function = class_attribute(state, type_of(attribute), special)
        if not is_a(function, types.WrapperDescriptorType):
            state.call(function, attribute, known.seen, *rest)
            return
        if name in ("__class__", "__dict__", "__code__", "__bases__"):
            raise stores.refuse_store(f"{label} is replaced")
    if not rest:
        load_natively(state, defined(kind, "__getattribute__"), known.seen, name)  # It may raise.

    if issubclass(kind, type):
        known.entries[name] = value
        state.class_attributes.pop(name, None)
    elif _is_data_descriptor(attribute):
        state.answers[known, name] = value
    elif (attributes := own_attributes(state, known)) and _has_usual_attributes(kind):
        contents.set_entry(state, attributes, name, value)
        return
    else:
        getters.remember(state, defined(kind, "__getattribute__"), (known.seen, name), value)
    stores.store(state, known, name, label, method, name, *rest)


def _has_usual_attributes(kind: type) -> bool:
    method = defined(kinds.native_base(kind), "__getattribute__")
    return issubclass(kind, types.ModuleType) or native().is_usual_getattribute(method)
