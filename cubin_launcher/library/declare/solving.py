"""Working out each Dim from a call, where it may appear only as in `batch + 1`, or as a stride."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...specs import Dim, DimExpression, Extent, TensorSpec, bounds_of, dims_in, text_of
from ...symbolic import expr
from ...symbolic.algebra import build
from ...symbolic.expr import Expr, const
from ...symbolic.formulas import Formula, defined_leaf, formula_of, stride_matters
from ..format.manifest import RelationFields


class Place(NamedTuple):
    """A size, a stride or an integer of a call, and what it is declared to be."""

    op: str
    position: tuple[int, ...]  # The parameter, and for a tensor the axis.
    extent: Extent

    def read(self) -> Expr:
        """The runtime checks the range of a size or an integer before any relation."""
        if self.op == "stride":
            return expr.stride(*self.position)
        step = self.extent.multiple_of if isinstance(self.extent, Dim) else 1
        return expr.node(self.op, (), self.position, bounds=bounds_of(self.extent), multiple=step)


class Solution:
    """`specs` has each parameter's TensorSpec or Dim, and anything else for one that has none."""

    def __init__(self, subject: str, specs: Sequence[object]) -> None:
        self._subject, self._places = subject, [*_places_in(specs)]
        self.leaves: dict[Dim, Expr] = {}  # For plans, which serve only calls that fit.
        self._nearest: dict[Dim, Expr] = {}  # For the check: a value in range, whatever the call.
        for place in self._places:
            if place.op != "stride" and self._unknowns(place) == [place.extent]:
                (dim,) = dims_in(place.extent)
                self.leaves[dim] = self._nearest[dim] = place.read()
        while open_places := [place for place in self._places if self._unknowns(place)]:
            self._solve_one(open_places)

    def expression(self, extent: Extent) -> Expr:
        return _evaluated(extent, self.leaves)

    def relations(self) -> list[RelationFields]:
        """Returns what the runtime must check, beyond each size's range and that of plain Dims."""
        return [
            {
                "place": [place.op, *place.position],
                "declared": text_of(place.extent),
                "formula": self._formula(_evaluated(place.extent, self._nearest)),
            }
            for place in self._places
            if place.op == "stride" or isinstance(place.extent, DimExpression)
        ]

    def _unknowns(self, place: Place) -> list[Dim]:
        return [d for d in dims_in(place.extent) if d.min < d.max and d not in self.leaves]

    def _solve_one(self, places: list[Place]) -> None:
        solvable = [place for place in places if self._inverse(place, self.leaves) is not None]
        if not solvable:
            raise ValueError(
                f"{self._subject}: a call must tell the value of each Dim, got "
                f"{' and '.join(dim.name for dim in self._unknowns(places[0]))} only in "
                f"{text_of(places[0].extent)}; make one a size or an integer parameter of its own, "
                "with a min of 1 if it is a factor"
            )
        first = min(solvable, key=lambda place: place.op == "stride")
        (dim,) = self._unknowns(first)
        alike = [place for place in solvable if self._unknowns(place) == [dim]]
        alike = alike if first.op == "stride" else [first]
        value = self._read_from(alike, self.leaves)
        if not any(self._matters(place) is const(1) for place in alike):
            value = _clamped(value, dim)
        self._nearest[dim] = _clamped(self._read_from(alike, self._nearest), dim)
        bounds, formula = (dim.min, dim.max), self._formula(value)
        self.leaves[dim] = defined_leaf(dim.name, formula, bounds, dim.multiple_of)

    def _read_from(self, places: list[Place], known: Mapping[Dim, Expr]) -> Expr:
        """Returns the one unknown, as the first of the places that matters in a call has it."""
        *earlier, (value, _) = [(self._inverse(p, known), self._matters(p)) for p in places]
        for own, matters in reversed(earlier):
            assert own is not None and value is not None
            otherwise = build("mul", build("sub", const(1), matters), value)
            value = build("add", build("mul", matters, own), otherwise)
        assert value is not None
        return value

    def _matters(self, place: Place) -> Expr:
        if place.op != "stride":
            return const(1)
        parameter, axis = place.position
        sizes = [p.read() for p in self._places if (p.op, p.position[0]) == ("size", parameter)]
        return stride_matters(sizes, axis)

    def _inverse(self, place: Place, known: Mapping[Dim, Expr]) -> Expr | None:
        """Solves `place = factor * unknown + rest`, if it has that form and the factor is not 0."""
        dim, *others = self._unknowns(place)
        factor = None if others else _factor_of(dim, place.extent, known)
        if factor is None or factor.low <= 0 <= factor.high:
            return None
        rest = _evaluated(place.extent, {**known, dim: const(0)})
        return build("floordiv", build("sub", place.read(), rest), factor)

    def _formula(self, item: Expr) -> Formula:
        if (formula := formula_of(item, with_strides=True)) is None:
            raise ValueError(
                f"{self._subject}: the Dims must follow from a call in a few steps, got a long "
                "chain of them; make some a size or an integer parameter of their own"
            )
        return formula


def _places_in(specs: Sequence[object]) -> Iterator[Place]:
    for index, spec in enumerate(specs):
        if isinstance(spec, (Dim, DimExpression)):
            yield Place("scalar", (index,), spec)
        elif isinstance(spec, TensorSpec):
            for op, extents in (("size", spec.shape), ("stride", spec.strides or ())):
                yield from (Place(op, (index, axis), own) for axis, own in enumerate(extents))


def _evaluated(extent: Extent, known: Mapping[Dim, Expr]) -> Expr:
    if isinstance(extent, DimExpression):
        return build(extent.op, _evaluated(extent.left, known), _evaluated(extent.right, known))
    if isinstance(extent, Dim):
        return const(extent.min) if extent.min == extent.max else known[extent]
    return const(extent)


def _factor_of(dim: Dim, extent: Extent, known: Mapping[Dim, Expr]) -> Expr | None:
    """Returns by how much `extent` grows with each step of `dim`, or None if that varies."""
    if not isinstance(extent, DimExpression) or dim not in dims_in(extent):
        return const(int(extent == dim))
    factor: Callable[[Extent], Expr | None] = functools.partial(_factor_of, dim, known=known)
    if extent.op != "mul":
        left, right = factor(extent.left), factor(extent.right)
        return left and right and build(extent.op, left, right)
    fixed, varying = sorted((extent.left, extent.right), key=lambda side: dim in dims_in(side))
    inner = None if dim in dims_in(fixed) else factor(varying)
    return inner and build("mul", _evaluated(fixed, known), inner)


def _clamped(value: Expr, dim: Dim) -> Expr:
    inside = build("min", build("max", value, const(dim.min)), const(dim.max))
    return build("sub", inside, build("mod", inside, const(dim.multiple_of)))
