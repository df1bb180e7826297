"""Finding the parameters that a wrapper tests for being one tensor, as in `if out is x`.

A library's plans are traced with distinct tensors, so it must refuse one tensor for such a pair.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..launches.containers import map_leaves
from ..launches.variants import Recording
from ..plan.expr import Expr
from ..plan.layout import Storage, View
from ..plan.scope import Guard
from ..plan.search import GaveUp, Point
from ..plan.symbolic import peek
from ..runtime.request import Request
from .calls import DeclaredCalls


def sensitive_pairs(
    calls: DeclaredCalls, point: Point, recording: Recording, trace: Callable[[Request], Recording]
) -> set[tuple[int, int]]:
    """Among the calls that `recording`, which was traced at `point`, serves."""
    request, found = calls.request(point), set()
    tensors = [i for i, token in enumerate(request.tokens) if token.kind == "tensor"]
    by_point: dict[Any, list[tuple[int, int]]] = {}
    for pair in itertools.combinations(tensors, 2):
        ours, theirs = (request.tokens[index].payload for index in pair)
        if (ours.dtype, len(ours.shape)) != (theirs.dtype, len(theirs.shape)):
            continue
        sizes = zip(*(calls.sizes_of(index) for index in pair), strict=True)
        alike = [Guard("eq", a, b, True) for a, b in sizes]
        try:
            is_here = ours.shape == theirs.shape
            at = point if is_here else calls.space.find([*recording.plan.guards, *alike])
        except GaveUp:
            found.add(pair)
        else:
            if at is not None:
                by_point.setdefault(tuple(at.items()), []).append(pair)
    for items, pairs in by_point.items():
        there = calls.request(at := dict(items))
        found.update(_told_apart(there, recording if at == point else trace(there), pairs, trace))
    return found


def _told_apart(
    request: Request,
    recording: Recording,
    pairs: Sequence[tuple[int, int]],
    trace: Callable[[Request], Recording],
) -> list[tuple[int, int]]:
    def differs(firsts: Mapping[int, int]) -> bool:
        tokens = [t._replace(value=firsts.get(i, t.value)) for i, t in enumerate(request.tokens)]
        try:
            aliased = trace(replace(request, tokens=tokens))
        except Exception:  # Such as `assert out is not x`.
            return True
        return _outline(aliased, firsts) != _outline(recording, firsts)

    # All at once first, since few wrappers ask.
    if not differs({second: first for first, second in reversed(pairs)}):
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
    results = [tensor.storage for tensor in plan.outputs()]
    return launches, numbers, [node.kind for node in plan.result], [*map(name, results)]
