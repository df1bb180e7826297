"""The native methods of outside containers. Those with no rule here run on the container's copy."""

import collections
from collections.abc import Callable
from typing import Any

from ..shim.objects import ABSENT
from . import attributes, contents, handover, kinds, stores, unseen
from .kinds import container_base, is_a, items_of, type_of
from .state import Known, State

# A rule takes the state, the container's record and the method's arguments. It returns
# NotImplemented, having done nothing, for a call that needs the whole container.
_Rule = Callable[..., Any]


def _get_value(state: State, known: Known, key: object) -> object:
    if (value := contents.entry(state, known, key)) is not ABSENT:
        return value
    missing = attributes.class_attribute(state, type_of(known.value), "__missing__")
    if missing is ABSENT:
        raise KeyError(key)
    return state.call(missing, known.seen, key)


def _make_default(state: State, known: Known, key: object) -> object:
    if (factory := attributes.load(state, known.seen, "default_factory")) is None:
        raise KeyError(key)
    contents.set_entry(state, known, key, value := state.call(factory))
    return value


def _get(state: State, known: Known, key: object, default: object = None) -> object:
    value = contents.entry(state, known, key)
    return default if value is ABSENT else value


def _pop(state: State, known: Known, key: object, default: object = ABSENT) -> object:
    if (value := contents.entry(state, known, key)) is not ABSENT:
        contents.set_entry(state, known, key, ABSENT)
        return value
    if default is ABSENT:
        raise KeyError(key)
    return default


def _remove(state: State, known: Known, key: object) -> None:
    _pop(state, known, key)


def _set_default(state: State, known: Known, key: object, default: object = None) -> object:
    if (value := contents.entry(state, known, key)) is ABSENT:
        contents.set_entry(state, known, key, value := default)
    return value


def _update(state: State, known: Known, /, *args: object, **kwargs: object) -> None:
    for key, value in state.call(dict, *args, **kwargs).items():
        contents.set_entry(state, known, key, value)


def _move_to_end(state: State, known: Known, key: object, last: bool = True) -> None:
    key, move = contents.pinned(key), collections.OrderedDict.move_to_end
    if contents.entry(state, known, key) is ABSENT:
        raise KeyError(key)
    contents.change(known, lambda container: move(container, key, last))
    stores.store(state, known, key, f"the order of {known.label}", move, key, last, is_new=True)


def _contains(state: State, known: Known, key: object) -> bool:
    return contents.entry(state, known, key) is not ABSENT


def _pop_any(state: State, known: Known) -> object:
    """Which member comes out depends on the real set's past, so only that set can be asked."""
    if known.late_keys or state.real:
        raise stores.refuse_store(f"{known.label} is changed and then popped from")
    member = set.pop(known.value)
    unseen.forget(state, known)
    return member


def _get_item(state: State, known: Known, index: object) -> object:
    if not isinstance(index, int) or type_of(index) is bool:
        return NotImplemented
    if (value := contents.item_at(state, known, index)) is ABSENT:
        raise IndexError("list index out of range")
    return value


def _extend(state: State, known: Known, items: object) -> None:
    contents.extend(state, known, state.call(tuple, items))


def _extend_in_place(state: State, known: Known, items: object) -> object:
    _extend(state, known, items)
    return known.seen


_ANY: dict[str, _Rule] = {
    "__len__": contents.length,
    "clear": lambda state, known: contents.replace(state, known, ()),
}
_DICT: dict[str, _Rule] = {
    **_ANY,
    "__getitem__": _get_value,
    "__missing__": _make_default,
    "__contains__": _contains,
    "__setitem__": contents.set_entry,
    "__delitem__": _remove,
    "get": _get,
    "pop": _pop,
    "setdefault": _set_default,
    "update": _update,
    "move_to_end": _move_to_end,
}
_SET: dict[str, _Rule] = {
    "pop": _pop_any,
    **_ANY,
    "__contains__": _contains,
    "add": lambda state, known, key: contents.set_entry(state, known, key, True),
    "discard": lambda state, known, key: contents.set_entry(state, known, key, ABSENT),
    "remove": _remove,
}
_SEQUENCE: dict[str, _Rule] = {
    **_ANY,
    "append": lambda state, known, item: contents.extend(state, known, [item]),
    "extend": _extend,
    "__iadd__": _extend_in_place,
}
_RULES: dict[type, dict[str, _Rule]] = {
    dict: _DICT,
    collections.OrderedDict: _DICT,
    set: _SET,
    list: {**_SEQUENCE, "__getitem__": _get_item},
    collections.deque: _SEQUENCE,
}

# These methods look into the items, so nested containers count too.
COMPARING = {"__contains__", "index", "count", "remove", "sort", "__repr__", "__reduce__"}
COMPARING |= {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def call_method(
    state: State, known: Known, method: Any, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    name = method.__name__
    rule = _RULES.get(container_base(known.value), {}).get(name)
    if rule and (answer := rule(state, known, *args, **kwargs)) is not NotImplemented:
        return answer
    copy = handover.opened(state, known.seen) if name in COMPARING else contents.whole(state, known)
    if name not in ("__setitem__", "insert", "appendleft"):  # Those only keep what they are given.
        args = handover.opened(state, args)
    if callable(kwargs.get("key")):
        kwargs = {**kwargs, "key": state.resolve(kwargs["key"])}
    return call_on_copies(state, method, (copy, *args), kwargs)


def call_on_copies(
    state: State, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, object]
) -> Any:
    """Calls native code, and stores what it has changed in the copies among its arguments."""
    copies = [
        (known, copy, items_of(copy))
        for copy in args
        if (known := state.known.get(id(copy))) and container_base(copy) and not is_a(copy, tuple)
    ]
    try:
        answer = state.run(function, *args, **kwargs)
    finally:
        for known, copy, before in copies:
            if not kinds.are_same(before, after := items_of(copy)):
                contents.replace(state, known, after)
    return known.seen if (known := state.known.get(id(answer))) else answer
