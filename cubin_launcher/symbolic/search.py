"""Finding a call for which some guards hold, or proving that there is none, by branch and bound."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from . import expr
from .expr import INT_MAX, INT_MIN, Expr, Number, Values, const, leaves_of, nodes_of
from .scope import Guard, all_hold
from .spans import Span, span_of

Point = Mapping[Expr, Number]  # One call, as a value for each leaf.
_Box = dict[Expr, Span]  # A set of calls, as a range for each leaf.

_SMALL_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)
_RELATIONS = {"eq": {0}, "feq": {0}, "lt": {-1}, "flt": {-1}, "fle": {-1, 0}}


class GaveUp(Exception):
    """A search looked at `max_boxes` boxes and still had no answer."""


@dataclass
class Space:
    """The calls that must be served: a range for each leaf, and a typical call."""

    ranges: Mapping[Expr, Span]
    typical: Point
    # The guards that `cover` could neither meet nor rule out. Calls that meet one may be left out.
    undecided: list[Guard] = field(default_factory=list)
    max_boxes: int = 20_000  # Each search gives up after this many boxes.

    def fixing(self, values: Point) -> Space:
        ranges = {**self.ranges, **{leaf: Span.between(n, n) for leaf, n in values.items()}}
        return replace(self, ranges=ranges, typical={**self.typical, **values}, undecided=[])

    def values_along(
        self, leaf: Expr, item: Expr, given: Iterable[Guard], start: Point, samples: int
    ) -> set[Number]:
        """Samples the values that `item` takes in calls that meet `given`, as one leaf varies."""
        span, guards = self.ranges[leaf], [guard for guard in given if leaf in _leaves(guard)]
        whole = range(span.low, span.high + 1, span.step or 1)
        stride = (span.high - span.low) // whole.step // samples + 1
        defined = Guard("defined", item, item, True)
        found = set()
        for value in {*whole[:samples], *whole[::stride]}:
            values = Values({**start, leaf: value}.__getitem__)
            if all_hold((*guards, defined), values):
                found.add(values[item])
        return found

    def cover(
        self, given: Iterable[Guard], start: Point, serve: Callable[[Point], Iterable[Guard]]
    ) -> None:
        """Calls `serve` until every call that meets `given` meets the guards of one of its answers.

        `start` meets `given`, and `serve` returns guards that hold at its point.
        """
        pending = [(dict.fromkeys(given), start)]
        while pending:
            region, point = pending.pop()
            for guard in serve(point):
                if guard in region:
                    continue
                opposite = _opposite(guard)
                if opposite and (other := self._meeting(opposite, region, point)):
                    pending.append(({**region, opposite: None}, other))
                region[guard] = None

    def find(self, guards: Iterable[Guard]) -> Point | None:
        """Returns a call that meets the guards, or None if no call does. May raise GaveUp."""
        found = _Search(self, list(guards)).run()
        return None if found is None else {**self.typical, **found}

    def may_meet(self, guards: Iterable[Guard]) -> bool:
        """Returns False only if the search proves that no call meets the guards."""
        try:
            return self.find(guards) is not None
        except GaveUp:
            return True

    def _meeting(self, guard: Guard, region: Iterable[Guard], point: Point) -> Point | None:
        guards = _connected(guard, region)
        try:
            # Try without the remainders first, since they multiply the work and seldom decide.
            plain = [g for g in guards if not _has_remainder(g)]
            if len(plain) < len(guards) and _Search(self, plain).run() is None:
                return None
            found = _Search(self, guards).run()
        except GaveUp:
            self.undecided.append(guard)
            return None
        return None if found is None else {**point, **found}


def _opposite(guard: Guard) -> Guard | None:
    """Returns a guard that holds where this one fails, if one is known. For "defined", that is
    where Python raises; an overflow is left for the call itself to refuse."""
    if guard.op != "defined":
        return guard.negated()
    item = guard.left
    if not item.operands or (last := item.operands[-1]).is_constant:
        return None
    name = item.literals[0] if item.op == "math" else item.op
    if name in ("lshift", "rshift"):
        return Guard("lt", last, const(0), True)
    relation = {"fdiv": "feq", "sqrt": "flt", "log": "fle", "log2": "fle", "log10": "fle"}.get(name)
    return Guard(relation, last, const(0.0), True) if relation else None


@functools.lru_cache(4096)
def _has_remainder(guard: Guard) -> bool:
    return any(item.op == "mod" for item in nodes_of(guard.left, guard.right))


@functools.lru_cache(4096)
def _leaves(guard: Guard) -> frozenset[Expr]:
    return frozenset(leaves_of(guard.left, guard.right))


def _connected(first: Guard, others: Iterable[Guard]) -> list[Guard]:
    """Returns `first` and the guards that share a leaf with it, directly or through others."""
    leaves, chosen, rest = _leaves(first), [first], {guard: _leaves(guard) for guard in others}
    while touching := [guard for guard, own in rest.items() if own & leaves]:
        for guard in touching:
            leaves |= rest.pop(guard)
        chosen += touching
    return chosen


@dataclass
class _Limits:
    """What is known of one integer expression from the guards that compare it with constants."""

    low: int = INT_MIN
    high: int = INT_MAX
    excluded: set[int] = field(default_factory=set)

    def add(self, relations: set[int], constant: int) -> None:
        if -1 not in relations:
            self.low = max(self.low, constant + (0 not in relations))
        if 1 not in relations:
            self.high = min(self.high, constant - (0 not in relations))
        if 0 not in relations:
            self.excluded.add(constant)

    def narrow(self, span: Span) -> Span | None:
        if span.only:
            allowed = (n for n in span.only if self.low <= n <= self.high)
            return Span.of(n for n in allowed if n not in self.excluded)
        if (inside := span.within(self.low, self.high)) is None:
            return None
        low, high, step = inside.low, inside.high, inside.step or 1
        while low in self.excluded:
            low += step
        while high in self.excluded:
            high -= step
        return inside.within(low, high)

    def allows_all(self, span: Span) -> bool:
        is_inside = self.low <= span.low and span.high <= self.high
        return is_inside and not any(map(span.has, self.excluded))


class _Search:
    def __init__(self, space: Space, guards: Sequence[Guard]) -> None:
        self._space, self._guards = space, guards
        self._limits: dict[Expr, _Limits] = {}
        # For other comparisons, the signs that left - right may have.
        self._signs: dict[tuple[Expr, Expr], set[int]] = {}
        for guard in guards:
            if guard.op != "defined":
                self._add(guard)
        evaluated = [guard.left for guard in guards if guard.op == "defined"]
        self._nodes = nodes_of(*self._limits, *itertools.chain(*self._signs), *evaluated)

    def _add(self, guard: Guard) -> None:
        signs = _RELATIONS[guard.op] if guard.outcome else {-1, 0, 1} - _RELATIONS[guard.op]
        left, right = guard.left, guard.right
        if left.is_constant or (not right.is_constant and right.order < left.order):
            left, right, signs = right, left, {-sign for sign in signs}
        if right.is_constant and not left.is_float:
            self._limits.setdefault(left, _Limits()).add(signs, right.constant)
        else:
            possible = {0} if left is right else {-1, 0, 1}
            self._signs[left, right] = self._signs.get((left, right), possible) & signs

    def run(self) -> Point | None:
        ranges = self._space.ranges
        pending = [{leaf: ranges[leaf] for leaf in self._nodes if leaf in ranges}]
        for _ in range(self._space.max_boxes):
            if not pending:
                return None
            box = pending.pop()
            if (open_questions := self._narrow(box)) is None:
                continue
            point = {leaf: _nearest(span, self._space.typical[leaf]) for leaf, span in box.items()}
            if self._holds_at(point):
                return point
            pending += self._split(box, open_questions or list(box), point)
        raise GaveUp

    def _holds_at(self, point: Point) -> bool:
        # The limits come first, since they stand for many guards at once.
        if self._narrow({leaf: Span(n, n, 0) for leaf, n in point.items()}) is None:
            return False
        return all_hold(self._guards, Values(point.__getitem__))

    def _narrow(self, box: _Box) -> list[Expr] | None:
        """Shrinks the box in place, and returns the expressions whose guards hold in only part of
        it. Returns None if some guard holds nowhere in it."""
        spans: dict[Expr, Span] = {}
        open_questions = []
        for item in self._nodes:
            if item.operands:
                span = span_of(item, [spans[operand] for operand in item.operands])
            else:
                span = Span.of([item.constant]) if item.is_constant else box[item]
            if span and (limits := self._limits.get(item)) and not limits.allows_all(span):
                span = limits.narrow(span)
                open_questions.append(item)
            if span is None:
                return None
            spans[item] = span
            if item in box:
                box[item] = span
        for (left, right), allowed in self._signs.items():
            possible = _possible_signs(spans[left], spans[right])
            if not possible & allowed:
                return None
            if possible - allowed and left is not right:
                open_questions += [left, right]
        return open_questions

    def _split(self, box: _Box, questions: list[Expr], point: Point) -> list[_Box]:
        """Splits the box by a leaf's remainder, or else into halves with that of `point` last."""
        for question in questions:
            for leaf, period in _periods(question).items():
                if parts := _by_remainder(box[leaf], period):
                    return [box | {leaf: part} for part in parts]
        wide = [leaf for leaf in leaves_of(*questions) if not box[leaf].is_single]
        wide = wide or [leaf for leaf in box if not box[leaf].is_single]
        if not wide:
            return []
        leaf = max(wide, key=lambda leaf: _width(box[leaf]))
        halves = sorted(_halves(box[leaf]), key=lambda half: half.low <= point[leaf] <= half.high)
        return [box | {leaf: half} for half in halves]


def _possible_signs(left: Span, right: Span) -> set[int]:
    if right.low != right.low:  # NaN, which makes every comparison false, as "greater" does.
        return {1}
    overlap = left.low <= right.high and right.low <= left.high
    signs = {-1: left.low < right.high, 0: overlap, 1: left.high > right.low}
    return {sign for sign, is_possible in signs.items() if is_possible}


def _nearest(span: Span, wanted: Number) -> Number:
    value: Number = min(max(wanted, span.low), span.high)
    return value if isinstance(value, float) else value - (value - span.low) % (span.step or 1)


def _periods(root: Expr) -> dict[Expr, int]:
    """Returns, for each leaf, the period with which the remainders in `root` repeat."""
    needed = {root: 1}
    for item in reversed(nodes_of(root)):
        period = needed.get(item, 1)
        constant = next((abs(o.constant) for o in item.operands if o.is_constant), 0)
        if item.op == "mod" and item.operands[1].is_constant:
            period = constant
        elif item.op == "floordiv" and item.operands[1].is_constant and period > 1:
            period *= constant
        elif item.op == "mul":
            period //= math.gcd(period, constant or 1)
        elif item.op not in ("add", "sub", "min", "max"):
            period = 1
        for operand in item.operands:
            needed[operand] = math.lcm(needed.get(operand, 1), period)
    return {leaf: needed[leaf] for leaf in leaves_of(root) if needed[leaf] > 1}


def _by_remainder(span: Span, period: int) -> list[Span]:
    missing = period // math.gcd(period, span.step)
    prime = next((prime for prime in _SMALL_PRIMES if missing % prime == 0), None)
    if prime is None:
        return []
    step, firsts = span.step * prime, range(span.low, span.high + 1, span.step)[:prime]
    return [Span.between(low, span.high - (span.high - low) % step, step) for low in firsts]


def _rank(value: Number) -> int:
    """Returns an integer as it is, and for a float its place in the order of all floats."""
    if isinstance(value, int):
        return value
    return expr.bits_of(abs(value)) * (-1 if value < 0 else 1)


def _width(span: Span) -> float:
    """Returns the width relative to the values, because sizes are mostly multiplied."""
    low, high = _rank(span.low), _rank(span.high)
    return (high - low) / (max(low, -high, 0) + 1)


def _halves(span: Span) -> list[Span]:
    low, high = _rank(span.low), _rank(span.high)
    if low < 0 <= high:
        middle = -1
    elif low >= 0 and high > 4 * low and isinstance(span.low, int):
        middle = math.isqrt(low * high)
    else:
        middle = (low + high) // 2
    if isinstance(span.low, float):
        ranks = middle, middle + 1
        below, above = (math.copysign(expr.float_from_bits(abs(n)), n) for n in ranks)
        return [Span(span.low, below), Span(above, span.high)]
    return [half for half in (span.within(low, middle), span.within(middle + 1, high)) if half]
