"""Turning a State into a checklist, once the wrapper has returned or raised."""

import collections
import contextlib
import contextvars
import types
import warnings
from typing import Any, NamedTuple

import torch

from ..errors import TraceError
from ..shim import objects
from ..symbolic.numbers import Symbolic
from . import handover, kinds, logged, release, stores, unseen
from .checklist import Access, Phase, Read, Test
from .kinds import container_base, is_a, is_plain, type_of
from .state import Known, LateStore, State


class Ending(NamedTuple):
    result: Access | None  # What builds the wrapper's result, unless the plan alone does.
    computed: object  # What the plan is to return.


def close(state: State, returned: object) -> Ending:
    """Ends a trace that has only one stage."""
    _check_handed_out(state)
    has_stores = bool(state.late_stores) or any(
        a.phase is Phase.EARLY and (a.is_store or a.test) for a in state.accesses
    )
    if state.is_sealed:
        computed = logged.fixed(handover.opened(state, returned))
        _store_plain_values(state, warns=True)
        state.accesses = [access for access in state.accesses if access.phase is Phase.CHECKS]
        state.serves_one_call |= has_stores
        return Ending(None, computed)
    if not has_stores and _fits_a_plan(state, returned, set()):
        return Ending(None, logged.fixed(returned))
    builder = build_stores(state, returned)
    result = build_result(state, builder, returned)
    return Ending(result, (tuple(state.early_values), tuple(builder.computed)))


def _check_handed_out(state: State) -> None:
    unseen.check_watched(state)
    for value, before in state.handed_out:  # The wrapper may have put more into them since.
        state.serves_one_call |= (
            before is not None and before.state != unseen.snapshot_of(value).state
        )
        handover.hand_over(state, value, "code that may keep it")
    for known in state.known.values():
        if is_a(known.value, contextvars.ContextVar) and known.late_keys:
            raise stores.refuse_store(f"{known.label} is left set to an object that the call made")


def fail(state: State, error: BaseException) -> None:
    """Makes the stores that eager would have made before it raised, as far as they can be made."""
    _store_plain_values(state, warns=False)
    if type_of(error.args) is tuple:
        error.args = logged.for_logging(error.args)
    error.__dict__ = logged.for_logging(vars(error))


def _fits_a_plan(state: State, value: Any, seen: set[int]) -> bool:
    """Whether the plan alone can return this, which is quicker than building it by accesses."""
    if is_plain(value) or is_a(value, (Symbolic, logged.Text)) or state.tracer.is_traced(value):
        return True
    if state.find(value) is not None or id(value) in seen:
        return False
    if is_a(value, tuple):
        is_usual = objects.group_of(value) is not None and not getattr(value, "__dict__", None)
    else:
        is_usual = type_of(value) in (list, dict)
        seen.add(id(value))
    return is_usual and all(_fits_a_plan(state, item, seen) for item in kinds.items_of(value))


def build_stores(state: State, following: object) -> stores.Builder:
    """Makes the accesses of the late stores, and returns the builder for what is to follow them."""
    if state.is_finishing:
        release.release_among(state, [following, *(store.args for store in state.late_stores)])
    _check_handed_out(state)

    def on_opaque(builder: stores.Builder, value: object) -> Access:
        """As an access it is handed on, so that a replay goes on with this very object."""
        return builder.add(Read.VALUE, [state.keep_for_this_call(value)])

    builder = stores.Builder(state, Phase.LATE, [], on_opaque)
    for store in state.late_stores:
        operands = [builder.operand(value) for value in (store.function, *store.args)]
        access = builder.add(Read.CALL, operands, store.label)
        access.line, access.is_store = store.line, True
    return builder


def build_result(state: State, builder: stores.Builder, returned: object) -> Access:
    def as_constant(builder: stores.Builder, value: object) -> Access:
        """The plan keeps a constant, and refuses all else."""
        release.check_holds_no_tensor(state, value)
        return builder.from_plan(value)

    if not (state.serves_one_call or state.is_finishing):
        builder.on_opaque = as_constant
    return builder.add(Read.VALUE, [builder.operand(returned)])


def _store_plain_values(state: State, *, warns: bool) -> None:
    """Makes each late store once, except those of what this trace has not really made."""
    pending, state.late_stores = state.late_stores, []
    for store in pending:
        if _holds_traced_tensor(state, store.args[1:], set()):
            if warns:
                _warn_of_dropped(store)
            continue
        for known in state.known.values():
            known.late_keys.clear()
        with contextlib.suppress(TraceError):
            target = stores.real(state, store.args[0])
            store.function(target, *(_plain(state, value, set()) for value in store.args[1:]))


def parts_of(state: State, value: Any) -> tuple[Any, ...]:
    """Returns the items, attributes and cells of an object that the call has made."""
    if is_plain(value) or state.find(value) is not None or is_a(value, torch.Tensor):
        return ()
    if type_of(value) is types.FunctionType:
        return tuple(c for c in value.__closure__ or () if id(c) in state.made_cells)
    if type_of(value) is types.CellType:
        return (kinds.cell_value(value),)
    items = kinds.items_of(value) if container_base(value) else ()
    if not stores.can_be_built(value):
        return items
    slots = (kinds.slot_value(slot, value) for slot in kinds.slots_of(type_of(value)))
    return (*items, *slots, getattr(value, "__dict__", None))


def _holds_traced_tensor(state: State, value: object, seen: set[int]) -> bool:
    if state.tracer.is_traced(value):
        return state.find(value) is None
    if is_a(value, stores.Placeholder):
        return True
    if id(value) in seen:
        return False
    seen.add(id(value))
    return any(_holds_traced_tensor(state, part, seen) for part in parts_of(state, value))


def _plain(state: State, value: Any, seen: set[int]) -> Any:
    """Puts this call's values in the place of symbolic ones, with no guard."""
    if stores.is_early(state, value):
        return stores.real(state, value)
    if id(value) in seen:
        return value
    seen.add(id(value))
    if container_base(value):
        value = handover.map_items(value, lambda item: _plain(state, item, seen))
    if type_of(value) is types.FunctionType:
        for cell in parts_of(state, value):
            if (held := kinds.cell_value(cell)) is not objects.ABSENT:
                cell.cell_contents = _plain(state, held, seen)
    elif stores.can_be_built(value):
        _plain(state, getattr(value, "__dict__", None), seen)
        for slot in kinds.slots_of(type_of(value)):
            if (held := kinds.slot_value(slot, value)) is not objects.ABSENT:
                slot.__set__(value, _plain(state, held, seen))
    return value


def _warn_of_dropped(store: LateStore) -> None:
    file, _, line = store.line.rpartition(":")
    what = next((type_of(x).what for x in store.args if is_a(x, stores.Placeholder)), "a tensor")
    warnings.warn_explicit(
        f"{what} is stored in {store.label}, which this route leaves out, since its plan runs "
        "without Python; return a tensor, and store it in the caller",
        UserWarning,
        file or store.line,
        int(line) if line.isdigit() else 0,
    )


def expect_distinct(state: State) -> None:
    """Objects that were not the same in the trace must not be the same in a call."""
    groups: collections.defaultdict[object, list[Known]] = collections.defaultdict(list)
    for known in dict.fromkeys(state.known.values()):
        is_fixed = known.access.test in (Test.IS, Test.IS_WEAKLY) or known.access.read is Read.WEAK
        is_used = known.access.stage == state.stage or known.is_compared
        if is_fixed or not is_used or known.access.phase is not Phase.CHECKS:
            continue
        if known.seen is not known.value:
            # A plan checks by itself which of its inputs are the same, but not a dormant tensor.
            groups[torch.Tensor] += [known] * bool(known.is_compared and state.stage)
        else:
            is_function = type_of(known.value) is types.FunctionType
            groups[id(known.value.__code__) if is_function else type_of(known.value)].append(known)
    for group in groups.values():
        if group and (container_base(group[0].value) or type_of(group[0].value) is types.CellType):
            group = _interfering(group)
        if len(group) > 1:
            names = ", ".join(known.label for known in group[:3]) + " and others" * (len(group) > 3)
            state.read(Read.DISTINCT, [known.access for known in group], f"distinct({names})", True)


def _interfering(containers: list[Known]) -> list[Known]:
    """Returns those for which it would matter if two were one: most are only read."""
    changed = set().union(*(known.changed_keys for known in containers))

    def is_affected(known: Known) -> bool:
        if known.is_compared or known.changed_keys:
            return True
        is_measured = known.copy is not None or known.length is not None or known.truth is not None
        return bool(changed) and (
            is_measured
            or bool(known.loose_keys)
            or ... in changed
            or not changed.isdisjoint(known.entries)
        )

    return [*filter(is_affected, containers)]
