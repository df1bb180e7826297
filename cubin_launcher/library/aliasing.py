"""Finding the parameters that a wrapper tests for being one tensor, as in `if out is x`.

A library's plans are traced with distinct tensors, so it must refuse one tensor for such a pair.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..launches.triton_call import map_leaves
from ..launches.variants import Recording
from ..plan.expr import Expr
from ..plan.layout import Storage, View
from ..plan.symbolic import peek
from ..runtime.request import Request


def sensitive_pairs(
    request: Request, recording: Recording, trace: Callable[[Request], Recording]
) -> list[tuple[int, int]]:
    """`recording` is of `request`, whose tensors are distinct."""
    tensors = [i for i, token in enumerate(request.tokens) if token.kind == "tensor"]
    pairs = [
        (first, second)
        for first, second in itertools.combinations(tensors, 2)
        if request.tokens[first].payload[:2] == request.tokens[second].payload[:2]
    ]

    def differs(firsts: Mapping[int, int]) -> bool:
        tokens = [t._replace(value=firsts.get(i, t.value)) for i, t in enumerate(request.tokens)]
        try:
            aliased = trace(replace(request, tokens=tokens))
        except Exception:  # Such as `assert out is not x`.
            return True
        return _outline(aliased, firsts) != _outline(recording, firsts)

    # All at once first, since few wrappers ask.
    if not pairs or not differs({second: first for first, second in reversed(pairs)}):
        return []
    return [(first, second) for first, second in pairs if differs({second: first})]


def _outline(recording: Recording, firsts: Mapping[int, int]) -> Any:
    """What the traced call did, with each argument's memory named after the first of its pair."""
    plan, values = recording.plan, recording.scope.values

    def name(storage: Storage) -> Any:
        index = storage.argument
        return storage.label if index is None else firsts.get(index, index)

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, View):
            return name(leaf.storage), leaf.dtype, map_leaves(peek, (leaf.shape, leaf.byte_offset))
        return peek(leaf) if isinstance(leaf, (int, float, str)) else None

    with recording.scope.entered():
        calls = [call for site in recording.sites for call in site.candidates[0].calls]
        launches = [(call.name, repr([*map(plain, call.leaves())])) for call in calls]
    numbers = [values[node.value] for node in plan.result if isinstance(node.value, Expr)]
    results = [plan.result_tensors[n.value].storage for n in plan.result if n.kind == "tensor"]  # type: ignore[index]
    return launches, numbers, [node.kind for node in plan.result], [*map(name, results)]
