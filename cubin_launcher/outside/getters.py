"""Guarding a read that only native code can make, by having each call make it again."""

import contextlib
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..shim.objects import ABSENT, LRU_CACHE
from ..symbolic.scope import refuse
from . import contents, stores, unseen
from .checklist import Phase, Read
from .kinds import is_a, is_plain, type_of
from .logged import leaves
from .state import State

_NO_KEYWORDS: Mapping[str, object] = types.MappingProxyType({})


def _key(function: object, args: Sequence[object], names: Sequence[str] = ()) -> object:
    return id(function), *((type(a), repr(a)) if is_plain(a) else id(a) for a in args), *names


def remember(state: State, function: object, args: Sequence[object], answer: object) -> None:
    """Notes what a getter will say once a store has been made."""
    state.answers[_key(function, args)] = answer, function, args


def label_of(state: State, function: Any, args: Sequence[object]) -> str:
    def show(value: object) -> str:
        known = state.known.get(id(value))
        return known.label if known else repr(value) if is_plain(value) else "..."

    known = state.known.get(id(function))
    name = known.label if known else getattr(function, "__name__", type(function).__name__)
    return f"{name}({', '.join(map(show, args))})"


def ask(
    state: State,
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object] = _NO_KEYWORDS,
    *,
    label: str | None = None,
    after_stores: bool = False,
    context: contextlib.AbstractContextManager[None] | None = None,
) -> Any:
    """Calls a function that changes nothing, and treats its answer as an outside value.

    With `after_stores`, the answer may depend on the wrapper's own stores, so it is checked among
    those. The trace makes the call inside `context`, or else while it is suspended.
    """
    given = [contents.pinned(value) for value in (*args, *kwargs.values())]
    for placeholder in (leaf for leaf in leaves(given) if is_a(leaf, stores.Placeholder)):
        raise refuse(f"{type_of(placeholder).what} is looked up", "leave it unused")
    key = _key(function, given, [*kwargs])
    if after_stores or key not in state.answers:
        known = state.find(function)
        operands: list[object] = [known.access if known else function]
        for value in given:
            operand = contents.key_operand(state, value)
            operands.append(state.hand_over(value, "native code") if operand is ABSENT else operand)
        real = [stores.real(state, value) for value in given]
        label = label or label_of(state, function, given)
        if type_of(function) is LRU_CACHE:
            state.narrow_to_this_call()
        access = state.access(Read.CALL, operands, label, ABSENT)
        access.keywords = tuple(kwargs)
        access.phase = max(access.phase, Phase.EARLY if after_stores else Phase.CHECKS)
        try:
            if not access.is_recorded:
                with context or state.tracer.suspended():
                    named = dict(zip(kwargs, real[len(args) :], strict=True))
                    access.value = function(*real[: len(args)], **named)
        finally:
            state.answers[key] = state.see(access), function, given
    if (answer := state.answers[key][0]) is ABSENT:  # It raised, or the attribute was deleted.
        if len(given) == 2 and is_a(given[1], str) and "getattribute" in repr(function):
            raise AttributeError(given[1])
        with state.tracer.suspended():
            answer = function(*(stores.real(state, value) for value in args), **kwargs)
        if state.record is not None:
            raise refuse(
                f"{label or label_of(state, function, given)} raised earlier in this call, and "
                "does not now that the wrapper is run again to trace the rest",
                "mark the helper that asks it with cl.untraced",
            )
    return answer


def ask_cache(
    state: State,
    cached: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    context: contextlib.AbstractContextManager[None],
) -> Any:
    """Asks an lru_cache. Each call asks again, and so has eager's answer after a cache_clear()."""
    holders = [known for leaf in leaves([*args, *kwargs.values()]) if (known := state.find(leaf))]
    dicts = [state.answers.get((known, "__dict__")) for known in holders]
    is_changed = any(known.changed_keys for known in (*holders, *filter(None, dicts)))
    for known in holders if is_changed else ():
        state.hand_over(known.seen, "a cache")  # Its hash may depend on what was just stored in it.
    code = getattr(inspect.unwrap(cached), "__code__", None)
    names = {*code.co_names} if code else set()
    for known in {*state.known.values()}:  # On a miss, its body reads what the wrapper has stored.
        if names & known.late_keys:
            raise stores.refuse_store(f"{known.label} is changed and then read by a cached helper")
        is_changed |= bool(names & known.changed_keys)
    is_changed |= "functools" in state.changed_natively  # By cache_clear().
    with unseen.noticing_changes(state):
        return ask(state, cached, args, kwargs, after_stores=is_changed, context=context)
