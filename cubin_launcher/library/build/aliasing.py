"""Finding the parameters that a wrapper tests for being one tensor, as in `if out is x`.

A library's plans are traced with distinct tensors, so it must refuse one tensor for such a pair.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

from ...plan.text import Printer
from ...plan.views import Storage, View
from ...shim.request import Request
from ...symbolic.expr import Expr, Number
from ...symbolic.numbers import expr_of
from ...symbolic.scope import Guard
from ...symbolic.search import GaveUp, Point
from ...tuning.variants import Recording
from ..declare.calls import DeclaredCalls

_Pair = tuple[int, int]
_Trace = Callable[[Request], Recording]


def sensitive_pairs(
    calls: DeclaredCalls, point: Point, recording: Recording, trace: _Trace
) -> set[_Pair]:
    """Returns the pairs whose aliasing matters to `recording`, which was traced at `point`."""
    request, found = calls.request(point), set()
    tensors = [i for i, argument in enumerate(request.arguments) if argument.kind == "tensor"]
    by_point: dict[tuple[tuple[Expr, Number], ...], list[_Pair]] = {}
    for pair in itertools.combinations(tensors, 2):
        ours, theirs = (request.arguments[index].tensor for index in pair)
        if (ours.dtype, len(ours.shape)) != (theirs.dtype, len(theirs.shape)):
            continue
        sizes = zip(*(calls.sizes_of(index) for index in pair), strict=True)
        alike = [Guard("eq", a, b, True) for a, b in sizes]
        is_here = ours.shape == theirs.shape
        try:
            at = point if is_here else calls.space.find([*recording.plan.guards, *alike])
            if at is not None:
                by_point.setdefault(tuple(at.items()), []).append(pair)
        except GaveUp:
            found.add(pair)
    for items, pairs in by_point.items():
        known = recording if dict(items) == point else None
        found.update(_told_apart(calls.request(dict(items)), known, pairs, trace))
    return found


def _told_apart(
    request: Request, known: Recording | None, pairs: list[_Pair], trace: _Trace
) -> list[_Pair]:
    """Returns the pairs whose aliasing changes the trace. `known` saves tracing `request` again."""

    def differs(firsts: Mapping[int, int]) -> bool:
        # Both traces read their sizes from the same leaves, so that their expressions compare.
        own = request.declared or ()
        declared = [own[firsts.get(index, index)] for index in range(len(own))]
        apart = replace(request, declared=declared)
        arguments = [
            t._replace(value=firsts.get(i, t.value)) for i, t in enumerate(request.arguments)
        ]
        try:
            distinct = known if known and declared == own else trace(apart)
            aliased = trace(replace(apart, arguments=arguments))
        except Exception:  # The wrapper may have a check such as `assert out is not x`.
            return True
        asks_more = _guards(aliased, firsts) - _guards(distinct, firsts)
        return bool(asks_more) or _outline(aliased, firsts) != _outline(distinct, firsts)

    alone = [(first, second) for first, second in pairs if differs({second: first})]
    together = {second: first for first, second in reversed(pairs)}
    return pairs if not alone and len(pairs) > 1 and differs(together) else alone


def _guards(recording: Recording, firsts: Mapping[int, int]) -> set[Guard | str]:
    """Returns the guards. Those on addresses become text that names the first of each pair."""
    labels = recording.plan.labels
    show = Printer([labels[firsts.get(index, index)] for index in range(len(labels))])
    return {
        show.guard(guard) if "address" in guard.left.sources | guard.right.sources else guard
        for guard in recording.plan.guards
    }


def _outline(recording: Recording, firsts: Mapping[int, int]) -> object:
    """Returns what the trace did, with each argument's memory named after the first of its pair."""

    def name(storage: Storage) -> int | str:
        index = storage.argument
        return storage.label if index is None else firsts.get(index, index)

    def plain(leaf: object) -> object:
        if isinstance(leaf, View):
            numbers = (*leaf.shape, *leaf.strides, leaf.byte_offset)
            return name(leaf.storage), leaf.dtype, [*map(expr_of, numbers)]
        if isinstance(leaf, (int, float)):
            return expr_of(leaf)
        return getattr(leaf, "__name__", None) or repr(leaf)

    plan = recording.plan
    with recording.scope.entered():
        calls = [call for site in recording.sites for c in site.candidates for call in c.calls]
        launches = [(call.name, [*map(plain, call.leaves())]) for call in calls]
    values = [node.kind if node.kind == "tensor" else node for node in plan.result]
    return launches, values, [(name(t.storage), t.layout, t.byte_offset) for t in plan.outputs()]
