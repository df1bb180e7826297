"""What must hold for a graph that was traced with one plan of an operator.

A graph depends only on the plan's results: the operator picks its plan anew in each call. Torch
compiles again for sizes of 0 and 1, except for a size that depends on data, as in x[mask]. So the
plans for those two are made as well, and the graph serves them if their results are laid out alike.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...compat import torch_compiler
from . import schema
from .operator_plans import Plans, fact_of
from .results import Recipe

# Each triples the number of plans to look at. Any further size gets the plan of its example alone.
_MAX_SMALL_SIZES = 3

_MANY = 2  # Stands for that and more.


class _Case:
    """Each size that may be small is 0, 1 or _MANY here."""

    def __init__(self, sizes: dict[Any, Any], values: Sequence[int]) -> None:
        self._values = dict(zip(sizes, values, strict=True))
        self.chosen = {symbol: n for symbol, n in self._values.items() if n != _MANY}
        others = (sizes[s] < n if n == _MANY else sizes[s] != n for s, n in self._values.items())
        self.is_another = functools.reduce(operator.or_, others)

    def implies(self, condition: Any) -> bool:
        shifted = {s: s + n if n == _MANY else n for s, n in self._values.items()}
        return torch_compiler.holds_where(condition, shifted)

    def are_equal(self, ours: Any, theirs: Any) -> bool:
        if isinstance(ours, tuple) and isinstance(theirs, tuple):
            return len(ours) == len(theirs) and all(map(self.are_equal, ours, theirs))
        return ours is theirs or self.implies(ours == theirs)


def conditions_of(plans: Plans, recipe: Recipe, flat: Sequence[Any], ordinal: int) -> Iterator[Any]:
    """For a call with symbolic sizes, whose example `recipe` serves."""
    fact = functools.partial(fact_of, ordinal=ordinal)
    numbers = (n for x in flat for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    small = dict([*torch_compiler.sizes_that_may_be_small(numbers).items()][:_MAX_SMALL_SIZES])
    if not small:
        yield from recipe.conditions(flat, fact)
        return

    sizes = {symbol: size for symbol, (size, _) in small.items()}
    needs: dict[_Case, dict[str, Any]] = {}  # The conditions of each case, by their text.
    for values in itertools.product(*(range(least, _MANY + 1) for _, least in small.values())):
        case = _Case(sizes, values)
        chosen = {
            s: max(torch_compiler.hint(size), _MANY) for s, size in sizes.items()
        } | case.chosen
        try:
            own = plans.recipe_for(schema.with_plain_sizes(flat, chosen), ordinal)
            is_served = own is recipe or _have_same_results(recipe, own, flat, case)
            conditions = [*own.conditions(flat, fact)]
        except Exception:  # The eager call would raise too, with the wrapper's own error.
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


def _have_same_results(usual: Recipe, other: Recipe, flat: Sequence[Any], case: _Case) -> bool:
    def outline(recipe: Recipe) -> tuple[Any, ...]:
        tensors = []
        layouts = zip(recipe.shapes(flat), recipe.placements(flat), strict=True)
        for output, (shape, (strides, offset)) in zip(recipe.outputs, layouts, strict=True):
            is_empty = any(case.implies(size == 0) for size in shape)
            where = None if is_empty else (output.whole, offset)
            storage = (output.argument, output.first, output.detached)
            tensors.append((output.dtype, storage, shape, significant(shape, strides), where))
        buffers = (b and (b[0], significant(*b[:2]), b[2]) for b in recipe.buffers(flat))
        return tuple(tensors), tuple(buffers), recipe.values(flat)

    def significant(shape: Sequence[Any], strides: Sequence[Any]) -> tuple[Any, ...]:
        """The strides that some element's address depends on."""
        if any(case.implies(size == 0) for size in shape):
            return ()
        pairs = zip(shape, strides, strict=True)
        return tuple(stride for size, stride in pairs if not case.implies(size == 1))

    return case.are_equal(outline(usual), outline(other))
