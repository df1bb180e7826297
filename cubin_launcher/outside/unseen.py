"""Noticing changes that code which is not observed, such as an import, makes during a trace.

The wrapper must then read the new state, and the plan serves only the call that is being traced.
Such changes mostly happen once, so the next trace can be kept.
"""

import array
import contextlib
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy

from ..shim.objects import ABSENT
from . import kinds
from .kinds import container_base, is_a
from .state import Known, State

_CELL_CONTENTS = vars(types.CellType)["cell_contents"]


class Snapshot(NamedTuple):
    state: object
    held: object  # The objects whose ids are in `state`, so that no others can take those ids.


def _of_objects(objects: Iterable[object]) -> Snapshot:
    held = tuple(objects)
    return Snapshot(tuple(map(id, held)), held)


def can_change(value: Any) -> bool:
    """Whether it is a mutable container, a cell, a class, an object with slots or a buffer."""
    if is_a(value, type):
        return not kinds.is_fixed(value)
    is_mutable = container_base(value) not in (None, tuple, frozenset)
    is_buffer = not is_a(value, (bytes, numpy.number)) and kinds.has_buffer(value)
    return is_mutable or is_buffer or is_a(value, types.CellType) or bool(_slots_of(value))


def _slots_of(value: object) -> list[Any]:
    kind = kinds.type_of(value)
    return [*kinds.slots_of(kind)] if kinds.native_base(kind) is object else []


def snapshot_of(value: Any) -> Snapshot:
    """Takes a container, a cell, a class, an object with slots or a buffer."""
    if is_a(value, type):
        return snapshot_of({**vars(value)})
    if is_a(value, types.CellType):
        return _of_objects([kinds.cell_value(value)])
    if container_base(value):
        return _of_objects(kinds.items_of(value))
    if slots := _slots_of(value):
        return _of_objects(kinds.slot_value(slot, value) for slot in slots)
    return Snapshot(kinds.buffer_state(value), None)


def _of_what_was_read(known: Known) -> Snapshot:
    is_measured = not (known.copy is known.length is known.truth is None)
    if is_measured or not is_a(known.value, dict):
        return snapshot_of(known.value)
    keys = filter(kinds.is_plain, known.entries)
    return _of_objects(dict.get(known.value, key, ...) for key in keys)


def watch(state: State, known: Known) -> None:
    """Looks out for changes until the trace ends, since another thread may make them later."""
    if known.snapshot is None:
        known.snapshot = snapshot_of(known.value)
        state.watched.append(known)


def check_watched(state: State) -> None:
    for known in state.watched:
        before, known.snapshot = known.snapshot, snapshot_of(known.value)
        if before.state != known.snapshot.state:
            state.undo.append(functools.partial(restore, known.value, before))
            forget(state, known)


def take_back_changes(state: State) -> bool:
    """Undoes what has just been changed in the watched objects. Returns whether there was any."""
    pairs = [(known.value, known.snapshot) for known in state.watched] + state.earlier_arrays
    changed = [
        (value, before) for value, before in pairs if before.state != snapshot_of(value).state
    ]
    for value, before in changed:
        restore(value, before)
    return bool(changed)


def restore(value: Any, before: Any) -> None:
    if slots := [_CELL_CONTENTS] if is_a(value, types.CellType) else _slots_of(value):
        for slot, held in zip(slots, before.held, strict=True):
            slot.__set__(value, held)
            if held is ABSENT:
                slot.__delete__(value)
    elif is_a(value, type):
        held = dict(zip(before.held[::2], before.held[1::2], strict=True))
        for name in vars(value).keys() - held.keys():
            delattr(value, name)
        for name in (name for name in held if held[name] is not vars(value).get(name, ABSENT)):
            setattr(value, name, held[name])
    elif container_base(value):
        kinds.refill(value, before.held)
    elif is_a(value, numpy.void):  # It is a row of an array, but its own buffer is read-only.
        row = numpy.frombuffer(before.state[2], value.dtype)[0]
        for name in value.dtype.names:
            value[name] = row[name]
    elif is_a(value, numpy.ndarray):
        dtype, shape, data = before.state
        value[...] = numpy.frombuffer(data, dtype).reshape(shape)
    elif is_a(value, (bytearray, array.array)):
        value[:] = (
            before.state[2]
            if is_a(value, bytearray)
            else array.array(value.typecode, before.state[2])
        )
    else:
        memoryview(value).cast("B")[:] = before.state[2]


@contextlib.contextmanager
def noticing_changes(state: State) -> Iterator[None]:
    """Looks for changes that the block makes to anything that the wrapper has read."""
    read = [
        (known, _of_what_was_read(known))
        for known in {*state.known.values()}
        if (known.entries or not (known.copy is known.length is known.truth is None))
        and (container_base(known.value) or is_a(known.value, types.CellType))
    ]
    try:
        yield
    finally:
        for known, before in read:
            if before.state != _of_what_was_read(known).state:
                forget(state, known)


def forget(state: State, known: Known) -> None:
    state.serves_one_call = True
    if ... in known.late_keys:
        return
    known.copy = known.length = known.truth = known.before = None
    known.entries = {key: known.entries[key] for key in known.late_keys & {*known.entries}}
    known.changes.clear()
