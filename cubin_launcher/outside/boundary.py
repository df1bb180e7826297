"""Taking a State across a real call, which may change whatever the wrapper has read so far."""

import sys
import types
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..shim.loader import native
from ..symbolic.numbers import Symbolic
from . import attributes, contents, stores
from .checklist import Access, Phase, Read, Test
from .kinds import container_base, is_a, is_native_method, items_of, type_of, update
from .logged import Reading, Text
from .record import Source
from .state import Known, State

# What is built of these never changes, so the wrapper can go on with its own.
_UNCHANGING = (tuple, frozenset, slice, Symbolic, Text, Reading, types.MethodType, weakref.ref)


def twins_built_by(state: State, builder: stores.Builder) -> list[tuple[object, Access]]:
    """Returns each mutable object of the call's that has been built again, with its access. From
    the next stage on the wrapper's own object only stands for that *twin*."""
    return [
        (value, operand)  # type: ignore[misc]
        for value, operand in builder.built()
        if type_of(operand) is Access
        and not (
            is_a(value, _UNCHANGING) or is_native_method(value) or state.tracer.is_traced(value)
        )
    ]


def lasting_accesses(state: State) -> list[Access]:
    """Returns this stage's accesses that the wrapper may come back to in a later one."""
    lasting = [*(known.access for known in state.known.values()), *state.clocks]
    return [access for access in dict.fromkeys(lasting) if access.stage == state.stage]


def forget_contents(state: State) -> None:
    """Forgets what known objects hold, and each tensor and copy that the wrapper has dropped."""
    texts = [text for text in state.kept if type_of(text) is Text]
    origins = {id(text): state.origins[id(text)] for text in texts}
    state.clear_reads()
    state.kept, state.origins = [*texts], origins
    copies = {id(known.copy) for known in state.known.values()}
    state.aliases.sort(key=lambda alias: id(alias) not in copies)  # The current copy comes first.
    for known in state.known.values():
        known.clear()
    while _drop_unused_aliases(state):
        pass
    tensors = [(known, _loosened(state, known)) for known in _traced_inputs(state)]
    for known, reference in tensors:
        if (tensor := reference()) is not None:
            known.seen, known.unusable = tensor, None
            state.known[id(tensor)] = state.known[id(known.value)] = known


def _traced_inputs(state: State) -> list[Known]:
    return [k for k in dict.fromkeys(state.known.values()) if state.tracer.is_traced(k.seen)]


def _loosened(state: State, known: Known) -> weakref.ref[Any]:
    del state.known[id(known.seen)], state.known[id(known.value)]
    reference, known.seen = weakref.ref(known.seen), None
    return reference


def _drop_unused_aliases(state: State) -> bool:
    """Containers take no weak references, so their counts are compared with an unused object's."""
    aliases = [object(), *state.aliases]
    state.aliases.clear()
    unused, *counts = map(sys.getrefcount, aliases)
    for index, count in enumerate(counts, 1):
        if count > unused:
            state.aliases.append(aliases[index])
        else:
            del state.known[id(aliases[index])]
    return len(state.aliases) < len(counts)


def begin_next_stage(state: State, sources: Mapping[Access, Source]) -> None:
    """Turns each of the last stage's accesses into one that finds the same value in a later stage.
    State.take_in adds it to that stage if it is needed."""
    for access, source in sources.items():
        if source.read is not Read.TUPLE:
            access.read, access.operands, access.keywords = source.read, (source.operand,), ()
            access.phase, access.test, access.expected = Phase.CHECKS, Test.NONE, None
            access.is_store, access.same_as = False, None
    state.stage += 1
    state.clear_accesses()


def adopt_made(
    state: State, made: Iterable[tuple[object, Access]], values: Sequence[object]
) -> None:
    """Makes known the real tensor of each traced one that the last stage made, and each twin."""
    for (own, access), value in zip(made, values, strict=True):
        access.value, access.in_argument = value, True
        if state.tracer.is_traced(own):
            state.register(access, own)
        else:
            state.add_alias(own, twin := state.register(access))
            if fields := stores.can_be_built(own) and native().attributes_of(own):
                state.add_alias(fields, attributes.own_attributes(state, twin))  # type: ignore[arg-type]


def refresh_copies(state: State, *, may_have_changed: bool) -> None:
    """Brings up to date each copy or twin's original that the wrapper still holds, since a loop or
    a dict's view may be reading it. From here on it is its container's copy."""
    for alias in [*state.aliases]:
        known = state.known[id(alias)]
        if container_base(alias) in (None, tuple, frozenset):
            continue
        is_first = known.copy is None
        if may_have_changed:
            update(alias, items_of(contents.whole(state, known)))
        known.copy = alias if is_first else known.copy


def see_outcome(
    state: State, register: int, result: object, error: object, label: str, *, is_fresh: bool
) -> Any:
    """Returns what the wrapper is to get from a real call, or raises the call's exception.
    `is_fresh` says that nothing else holds a list that the call has returned."""
    found = state.access(Read.CARRIED, [register], label, result)
    failure = state.access(Read.CARRIED, [register + 1], f"the exception of {label}", error)
    found.in_argument = failure.in_argument = True
    found.is_fresh = is_fresh
    state.outcome = [found, failure]
    state.see(failure)
    seen = state.see(found)
    if error is not None:
        raise error  # type: ignore[misc]
    return seen
