"""What must hold for a graph that was traced with one plan of an operator.

A graph depends only on the plan's results: the operator picks its plan anew in each call. Torch
compiles again for sizes of 0 and 1, except for a size that depends on data, as in x[mask]. So the
plans for those two are made as well, and the graph serves them if their results are laid out alike.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...compat import torch_compiler
from ...plan.decoding import DecodedPlan
from ...plan.plan import Layout
from ...shim.devices import Device
from ...symbolic.expr import Values
from ..plans import leaf_value, values_in
from . import schema
from .operator_plans import Plans
from .symbolic_sizes import SYMBOLIC_OPERATIONS, Condition, condition_of

# Each such size triples the number of plans to look at. Further ones get only their example's plan.
_MAX_SMALL_SIZES = 3

_MANY = 2  # Stands for any size of 2 or more.


class _Case:
    """One way to set each size that may be small to 0, 1 or _MANY. Sizes are keyed by symbol."""

    def __init__(self, sizes: dict[Any, Any], values: Sequence[int]) -> None:
        self._values = dict(zip(sizes, values, strict=True))
        self.chosen = {symbol: n for symbol, n in self._values.items() if n != _MANY}
        others = (sizes[s] < n if n == _MANY else sizes[s] != n for s, n in self._values.items())
        self.is_another = functools.reduce(operator.or_, others)

    def implies(self, condition: Condition) -> bool:
        shifted = {s: s + n if n == _MANY else n for s, n in self._values.items()}
        return torch_compiler.holds_where(condition, shifted)

    def are_equal(self, ours: object, theirs: object) -> bool:
        if isinstance(ours, tuple) and isinstance(theirs, tuple):
            return len(ours) == len(theirs) and all(map(self.are_equal, ours, theirs))
        return ours is theirs or self.implies(ours == theirs)


def conditions_of(
    plans: Plans, usual: DecodedPlan, flat: Sequence[object], device: Device
) -> Iterator[Condition]:
    """Yields the conditions for a call with symbolic sizes. `usual` is the plan of its example."""
    values = values_in(flat, device, SYMBOLIC_OPERATIONS)
    numbers = (n for x in flat for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    small = dict([*torch_compiler.sizes_that_may_be_small(numbers).items()][:_MAX_SMALL_SIZES])
    if not small:
        yield from (condition_of(guard, values) for guard in usual.guards)
        return

    sizes = {symbol: size for symbol, (size, _) in small.items()}
    large = {symbol: max(torch_compiler.hint(size), _MANY) for symbol, size in sizes.items()}
    needs: dict[_Case, dict[str, Condition]] = {}  # The conditions of each case, by their text.
    for counts in itertools.product(*(range(least, _MANY + 1) for _, least in small.values())):
        case = _Case(sizes, counts)
        try:
            own = plans.find(schema.with_plain_sizes(flat, large | case.chosen), device)
            is_served = own is usual or _have_same_results(usual, own, values, case)
            conditions = [condition_of(guard, values) for guard in own.guards]
        except Exception:  # The wrapper may refuse these sizes, as it would in eager.
            if not case.chosen:  # A graph that served only sizes of 0 and 1 would be of no use.
                raise
            is_served = False
        if is_served:
            needs[case] = {str(c): c for c in conditions if not case.implies(c)}
        else:
            yield case.is_another

    for case, needed in needs.items():
        for text, condition in needed.items():
            # Torch learns more from a plain condition, such as that two sizes are equal.
            is_common = all(text in own or other.implies(condition) for other, own in needs.items())
            yield condition if is_common else case.is_another | condition


def _have_same_results(usual: DecodedPlan, other: DecodedPlan, values: Values, case: _Case) -> bool:
    def outline(plan: DecodedPlan) -> tuple[object, ...]:
        parts: list[object] = []
        for position, output in enumerate(plan.outputs):
            is_empty = any(case.implies(size == 0) for size in values.each(output.layout.shape))
            where = None if is_empty else (output.whole, values[output.byte_offset])
            buffer = plan.buffers.get(output.storage)
            storage = output.storage.argument, plan.first_sharing(position), output.detached
            layouts = significant(output.layout), buffer and significant(buffer)
            parts.append((layouts, storage, where))
        for node in plan.result:
            is_leaf = node.kind not in ("tensor", "group")
            form = node.kind, node.tag, node.kind == "group" and node.value
            parts.append(leaf_value(values, node) if is_leaf else form)
        return tuple(parts)

    def significant(layout: Layout) -> tuple[object, ...]:
        """Returns the layout without the strides on which no element's address depends."""
        shape = values.each(layout.shape)
        if any(case.implies(size == 0) for size in shape):
            return layout.dtype, shape, ()
        pairs = zip(shape, values.each(layout.strides), strict=True)
        return layout.dtype, shape, tuple(step for n, step in pairs if not case.implies(n == 1))

    return case.are_equal(outline(usual), outline(other))
