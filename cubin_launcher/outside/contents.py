"""Reading and changing outside dicts, lists, sets and cells.

A look-up guards one key, and an append guards nothing. Whatever else needs the whole container gets
a *copy* that holds traced tensors and symbolic numbers, while the real one never does.
"""

import collections
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..shim.objects import ABSENT
from ..symbolic.numbers import Symbolic, pin, settle
from . import kinds, stores, trust
from .checklist import Read, Test
from .kinds import container_base, is_a, is_plain, items_of, type_of
from .logged import fixed, leaves
from .state import Known, State

_MAX_LENGTH = vars(collections.deque)["maxlen"]
_FACTORY = vars(collections.defaultdict)["default_factory"]


def is_keyed(known: Known) -> bool:
    return is_a(known.value, (dict, set, frozenset))


def pinned(key: Any) -> Any:
    """Returns a key with plain numbers and text in it."""
    if is_a(key, tuple) and not is_plain(key):
        items = [pinned(item) for item in items_of(key)]
        return key if kinds.are_same(items_of(key), items) else kinds.like(key, items)
    return pin(key) if is_a(key, Symbolic) else fixed(key)


def is_new_key(state: State, key: Any) -> bool:
    """Whether no other call can have this key, because part of it equals only itself."""
    if (
        is_plain(key)
        or is_a(key, (Symbolic, str))
        or state.find(key)
        or stores.is_library_definition(key)
    ):
        return False
    if is_a(key, tuple):
        return any(is_new_key(state, item) for item in items_of(key))
    if type_of(key) is types.MethodType:
        return is_new_key(state, key.__self__)
    return is_a(key, torch.Tensor) or type_of(key).__hash__ is object.__hash__


def key_operand(state: State, key: Any) -> object:
    """Returns how a check gets a pinned key, or ABSENT if only this call can have that key."""
    if is_new_key(state, key):
        state.needs_owners |= state.is_sealed
        return ABSENT
    if is_plain(key):
        state.has_number_keys |= any(type_of(leaf) in (int, float) for leaf in leaves(key))
        return key
    if (known := state.find(key)) is not None:
        known.is_compared = True
        return known.access
    if is_a(key, tuple):
        parts = [key_operand(state, item) for item in items_of(key)]
        made = state.access(Read.TUPLE, parts, "a key", stores.real(state, key))
        if type_of(key) is tuple or key.__class__ is torch.Size:
            return made
        return state.access(Read.CALL, [tuple.__new__, type_of(key), made], "a key", made.value)
    if type_of(key) is types.MethodType:
        parts = [key_operand(state, part) for part in (key.__func__, key.__self__)]
        return state.access(Read.CALL, [types.MethodType, *parts], "a key", key)
    return key if stores.is_library_definition(key) else state.hand_over(key, "a key")


def _settle_keys(known: Known) -> None:
    """Pins the symbolic keys that were used so far, before it matters which of them are equal."""
    while known.loose_keys:
        pinned(known.loose_keys.pop())


def entry(state: State, known: Known, key: Any) -> Any:
    """Returns what the wrapper finds under a key, or ABSENT. A member of a set gives True."""
    source = state.numbers.get(id(key))
    if source is not None and not known.changed_keys and known.copy is None:
        known.loose_keys.append(key)  # The check can look up each call's own number.
        return _look_up(state, known, source.value, source, f"{known.label}[{source.label}]")
    key = pinned(key)
    if known.changed_keys:
        _settle_keys(known)
    if known.copy is not None:
        return _found_in(known.copy, key)
    if key not in known.entries:
        if known.library is not None and type_of(key) is str:
            value = _found_in(known.value, key)
            if value is not ABSENT and trust.is_definition(known.library, key, value):
                return value
        operand = key_operand(state, key)
        if operand is ABSENT:
            return ABSENT
        label = known.label_of(key)
        known.entries[key] = _look_up(state, known, stores.real(state, key), operand, label)
    return known.entries[key]


def _found_in(container: Any, key: object) -> Any:
    if is_a(container, dict):
        return dict.get(container, key, ABSENT)
    base = container_base(container)
    if base in (set, frozenset):
        return base.__contains__(container, key) or ABSENT
    size = base.__len__(container)
    return base.__getitem__(container, key) if -size <= key < size else ABSENT


def _look_up(state: State, known: Known, key: object, operand: object, label: str) -> Any:
    value = _found_in(known.value, key)
    if not is_a(known.value, (set, frozenset)):
        return state.read(Read.ITEM, [known.access, operand], label, value)
    return state.read(Read.MEMBER, [known.access, operand], label, value is True) or ABSENT


def item_at(state: State, known: Known, index: Any) -> Any:
    """Returns a list's item, or ABSENT. Appending to the list does not guard its length."""
    if known.copy is None and known.changes and pin(index) < 0:
        appended = _appended(known)
        if -len(appended) <= index:
            return appended[index]
    if known.changes or known.copy is not None:
        return _found_in(whole(state, known), pin(index))
    return entry(state, known, index)


def _appended(known: Known) -> list[object]:
    items: list[object] = []
    for change in known.changes:
        change(items)
    return items


def length(state: State, known: Known) -> Any:
    base = container_base(known.value)
    if known.copy is not None or (known.changes and base is not list):
        return base.__len__(whole(state, known))
    if known.length is None:
        count = base.__len__(known.value) if known.before is None else len(known.before)
        known.length = state.read(Read.LENGTH, [known.access], f"len({known.label})", count)
    return known.length + len(_appended(known))


def truth(state: State, known: Known) -> bool:
    if known.changes and container_base(known.value) is list and _appended(known):
        return True
    if known.changes or known.copy is not None:
        return bool(length(state, known))
    if known.truth is None:
        answer = container_base(known.value).__len__(known.value) > 0
        known.truth = state.read(Read.TRUTH, [known.access], f"bool({known.label})", answer)
    return bool(known.truth)


def whole(state: State, known: Known) -> Any:
    """Returns the container's copy, and guards all that is in it."""
    if known.copy is not None:
        return known.copy
    _settle_keys(known)
    value, base = known.value, container_base(known.value)
    if base is collections.deque:
        label = f"{known.label}.maxlen"
        limit = state.access(Read.DESCRIPTOR, [known.access, _MAX_LENGTH], label, value.maxlen)
        state.expect(limit, Test.EQUAL, limit.value)
    if is_a(value, collections.defaultdict):  # The copy has it too.
        label = f"{known.label}.default_factory"
        state.read(Read.DESCRIPTOR, [known.access, _FACTORY], label, value.default_factory)
    source = known.access
    if type_of(value) is not base:
        source = state.access(Read.CALL, [base.__iter__, source], known.label, base.__iter__(value))
    members = tuple(base.__iter__(value)) if known.before is None else known.before
    label = f"list({known.label})" if is_keyed(known) else known.label
    listed = state.access(Read.CALL, [tuple, source], label, members)
    if is_keyed(known) and is_plain(members := listed.value):
        state.expect(listed, Test.EQUAL, members)
    else:
        members = state.see(listed)
    if is_keyed(known):
        members = pinned(members)
    if issubclass(base, dict):
        members = [part for key in members for part in (key, None)]  # type: ignore[assignment]
    copy = kinds.like(value, members)
    for change in known.changes:
        change(copy)
    if issubclass(base, dict):
        for key in [*base.__iter__(copy)]:
            base.__setitem__(copy, key, entry(state, known, key))
    known.copy = copy
    state.add_alias(copy, known)
    return copy


def iterable(state: State, known: Known) -> Any:
    """Does as `whole`, but gives an unchanged set itself, since its copy may have another order."""
    copy = whole(state, known)
    is_unchanged = is_a(copy, (set, frozenset)) and not known.changed_keys
    return known.value if is_unchanged and all(map(is_plain, items_of(copy))) else copy


def change(known: Known, apply: Callable[[Any], object]) -> None:
    """Notes a change that is about to be stored. `apply` makes it in a given container."""
    if known.copy is not None:
        apply(known.copy)
        return
    if known.before is None:
        known.before = tuple(container_base(known.value).__iter__(known.value))
    known.changes.append(apply)


def set_entry(state: State, known: Known, key: Any, value: object) -> None:
    """Stores `value` under a key of a dict or in a set, or with ABSENT removes the key."""
    base, given = container_base(known.value), fixed(key)
    is_loose = any(is_a(settle(leaf), Symbolic) for leaf in leaves(given))
    if known.copy is not None:
        pinned(given)
    elif is_loose:
        known.loose_keys.append(given)
    key = stores.real(state, given) if is_loose else pinned(given)
    rest: tuple[object, ...]
    if base is set:
        method, rest = (set.discard if value is ABSENT else set.add), ()
    else:
        method, rest = (base.pop, (None,)) if value is ABSENT else (base.__setitem__, (value,))
    is_new = _found_in(known.value, stores.real(state, key)) is ABSENT
    change(known, lambda container: method(container, key, *rest))
    known.entries[key] = value
    changed = ... if is_loose else key
    stores.store(state, known, changed, known.label_of(key), method, given, *rest, is_new=is_new)


def extend(state: State, known: Known, items: Iterable[object]) -> None:
    base, added = container_base(known.value), tuple(items)
    change(known, lambda container: container_base(container).extend(container, added))
    label = f"{known.label}.append(...)"
    if len(added) == 1:
        stores.store(state, known, ..., label, base.append, added[0])
    else:
        stores.store(state, known, ..., label, base.extend, added)


def replace(state: State, known: Known, items: tuple[object, ...]) -> None:
    """Makes `items` all that the container holds."""
    if known.copy is None:
        known.copy = kinds.like(known.value, ())
        state.add_alias(known.copy, known)
    kinds.refill(known.copy, items)
    stores.store(state, known, ..., f"the contents of {known.label}", kinds.refill, items)


def set_cell(state: State, cell: Known, value: object) -> None:
    cell.entries[None] = value
    function, rest = (delattr, ()) if value is ABSENT else (setattr, (value,))
    stores.store(state, cell, None, cell.label, function, "cell_contents", *rest)
