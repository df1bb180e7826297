"""Registers an operator for a jit function or an export when torch.compile meets a call of it.

Where an operator would not behave as the eager call does, the graph breaks instead.
"""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...callables.function import Function
from ...callables.native_callable import NativeCallable
from ...compat import torch_compiler
from ...library.loaded import Export
from . import handoff, schema
from .custom_operator import Operator
from .operator_plans import ExportedPlans, TracedPlans

# For each function, its operators, each with the keywords and the types of argument that it takes.
_operators: WeakKeyDictionary[object, list[tuple[object, Operator]]] = WeakKeyDictionary()
_WHY_BROKEN = (
    "a cubin_launcher function stays in the graph only if its arguments fit an operator's schema, "
    "none requires grad, it can be traced, and it has no tensors or stores outside its arguments; "
    "for gradients, use cl.to_torch"
)
_serials = itertools.count(1)


def call(function: NativeCallable, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """torch.compile traces this function, but really runs `_choose`, which reads its variables."""
    keywords, values = tuple(kwargs), (*args, *kwargs.values())  # noqa: F841 (read by _choose)
    identity = id(function)  # noqa: F841 (guards the graph on this very function)
    torch_compiler.at_compile_time()(_choose)
    operator = handoff.take()
    if operator is None:
        torch_compiler.break_graph(_WHY_BROKEN)
        return function._entry(*args, **kwargs)
    return operator.call(values)


def _choose(context: Any) -> None:
    handoff.give(None)
    function = torch_compiler.compile_time_object(context, "function")
    function._entry  # noqa: B018 (made here, out of torch.compile's sight)
    # The eager call that follows a break raises the same error, to the user.
    with contextlib.suppress(Exception):
        keywords = torch_compiler.compile_time_example(context, "keywords")
        values = torch_compiler.compile_time_example(context, "values")
        operator = _operator_for(function, tuple(keywords), values)
        # The trace ran in another thread, so what it read of that thread's own is not the same.
        if operator and operator.plans.has_same_state():
            text = f"what {operator.plans.name} reads outside its arguments is unchanged"
            torch_compiler.add_guard(operator.plans.has_same_state, text)
            handoff.give(operator)


def _operator_for(
    function: Function[..., object] | Export, keywords: tuple[str, ...], values: Sequence[object]
) -> Operator | None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in schema.tensors_among(values)):
        return None
    kinds = (keywords, [(schema.type_of(x), isinstance(x, tuple)) for x in values])
    known = _operators.setdefault(function, [])
    for operator in (operator for own, operator in known if own == kinds):
        if not operator.plans.has_same_state():
            continue
        with contextlib.suppress(ValueError):  # This call writes or returns something else.
            return operator if operator.acts_as_eager(values) else None

    positional = len(values) - len(keywords)
    plans: ExportedPlans | TracedPlans
    if isinstance(function, Export):
        plans = ExportedPlans(function, None)
        if function._form or keywords != function._keywords[positional:]:
            return None
    else:
        named = dict(zip(keywords, values[positional:], strict=True))
        plans = TracedPlans(function, (*values[:positional], named), None)
    # torch.compile's disk caches know an operator by its name, so the name holds the plan's digest.
    number, label = next(_serials), re.sub(r"\W", "_", plans.name, flags=re.ASCII)
    name = f"cubin_launcher::call_{label}_{plans.digest()[:12]}_{number}"
    known.append((kinds, operator := Operator(name, plans, None)))
    return operator if operator.acts_as_eager(values) else None
