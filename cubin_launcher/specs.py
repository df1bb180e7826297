"""Descriptions of arguments, which take their place when compiling with no GPU."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from . import dtypes
from .pickling import Reduced, public

_SIGNS = {"add": "+", "sub": "-", "mul": "*"}


class _Arithmetic:
    def __add__(self, other: Extent) -> DimExpression:
        return _combined("add", self, other)

    def __radd__(self, other: int) -> DimExpression:
        return _combined("add", other, self)

    def __sub__(self, other: Extent) -> DimExpression:
        return _combined("sub", self, other)

    def __rsub__(self, other: int) -> DimExpression:
        return _combined("sub", other, self)

    def __mul__(self, other: Extent) -> DimExpression:
        return _combined("mul", self, other)

    def __rmul__(self, other: int) -> DimExpression:
        return _combined("mul", other, self)

    def __floordiv__(self, other: object) -> NoReturn:
        raise TypeError(
            "Dims can be added, subtracted and multiplied, got a division; make the quotient a "
            "Dim, and write the dividend as a product"
        )

    __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __floordiv__


def _combined(op: str, left: object, right: object) -> DimExpression:
    try:
        made = DimExpression(op, _as_extent(left), _as_extent(right))
    except TypeError:
        raise TypeError(
            f"a Dim must be combined with an integer or a Dim, got {left!r} {_SIGNS[op]} {right!r}"
        ) from None
    if not all(-(2**63) <= bound < 2**63 for bound in bounds_of(made)):
        raise ValueError(f"{made} must fit in 64 bits, got {bounds_of(made)}; narrow its Dims")
    return made


@public
@dataclass(frozen=True, init=False)
class Dim(_Arithmetic):
    """A size, a stride or an integer, which may be anything from `min` to `max`.

    Wherever one Dim appears in a call, it has one value. `tune_at` lists the sizes at which a build
    on a GPU tunes.
    """

    name: str
    min: int
    max: int
    multiple_of: int
    tune_at: tuple[int, ...]

    def __init__(
        self,
        name: str,
        *,
        min: int = 1,
        max: int,
        multiple_of: int = 1,
        tune_at: Sequence[int] = (),
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
            raise ValueError(f"Dim(): 'name' must be an identifier, such as 'rows', got {name!r}")
        try:
            low, high, step, *sizes = map(operator.index, (min, max, multiple_of, *tune_at))
        except TypeError:
            raise TypeError(
                f"Dim({name!r}): 'min', 'max' and 'multiple_of' must be integers and 'tune_at' a "
                f"list of them, got {min!r}, {max!r}, {multiple_of!r} and {tune_at!r}"
            ) from None
        if not (0 < step < 2**63 and -(2**63) <= low <= high // step * step and high < 2**63):
            raise ValueError(
                f"Dim({name!r}): the range must fit in 64 bits and hold a multiple of a positive "
                f"'multiple_of', got {low} to {high} and {step}"
            )
        low, high = -(-low // step) * step, high // step * step
        if outside := [size for size in sizes if size not in range(low, high + 1, step)]:
            raise ValueError(
                f"Dim({name!r}): 'tune_at' must hold values of the Dim, from {low} to {high} in "
                f"steps of {step}, got {outside}"
            )
        vars(self).update(name=name, min=low, max=high, multiple_of=step, tune_at=tuple(sizes))

    def __str__(self) -> str:
        steps = f" in steps of {self.multiple_of}" if self.multiple_of > 1 else ""
        return f"{self.name} from {self.min} to {self.max}{steps}"


@dataclass(frozen=True, repr=False)
class DimExpression(_Arithmetic):
    """A sum, a difference or a product of Dims and integers."""

    op: str
    left: Extent
    right: Extent

    def __reduce__(self) -> Reduced:
        return getattr(operator, self.op), (self.left, self.right)

    def __repr__(self) -> str:
        def shown(side: Extent, is_bound: bool) -> str:
            is_sum = isinstance(side, DimExpression) and side.op != "mul"
            return f"({side})" if is_sum and is_bound else text_of(side)

        left, right = shown(self.left, self.op == "mul"), shown(self.right, self.op != "add")
        return f"{left} {_SIGNS[self.op]} {right}"


Extent: TypeAlias = int | Dim | DimExpression  # A size or a stride.


def text_of(extent: Extent) -> str:
    return extent.name if isinstance(extent, Dim) else str(extent)


def dims_in(*extents: Extent) -> list[Dim]:
    found: list[Dim] = []
    for each in extents:
        if not isinstance(each, int):
            found += [each] if isinstance(each, Dim) else dims_in(each.left, each.right)
    return [*dict.fromkeys(found)]


def bounds_of(extent: Extent) -> tuple[int, int]:
    if not isinstance(extent, DimExpression):
        return (extent.min, extent.max) if isinstance(extent, Dim) else (extent, extent)
    corners = itertools.product(bounds_of(extent.left), bounds_of(extent.right))
    values = [*itertools.starmap(getattr(operator, extent.op), corners)]
    return min(values), max(values)


def _as_extent(value: Any) -> Extent:
    return value if isinstance(value, (Dim, DimExpression)) else operator.index(value)


@public
@dataclass(frozen=True, init=False)
class TensorSpec:
    """A GPU tensor. `dtype` is a name such as "bfloat16", or a dtype.

    `strides` count elements, and are row-major by default. A size or a stride may be a Dim, or sums
    and products of them. With `optional`, a call may pass None instead.
    """

    shape: tuple[Extent, ...]
    dtype: str
    strides: tuple[Extent, ...] | None = None  # The first release's pickles lack these two.
    optional: bool = False

    def __init__(
        self,
        shape: Sequence[Extent],
        dtype: object,
        *,
        strides: Sequence[Extent] | None = None,
        optional: bool = False,
    ) -> None:
        sizes = _read_extents("shape", "sizes", shape)
        steps = None if strides is None else _read_extents("strides", "strides", strides)
        if steps is not None and len(steps) != len(sizes):
            raise ValueError(
                f"TensorSpec(): 'strides' must have one item for each of the {len(sizes)} sizes, "
                f"got {len(steps)}; leave it out for a contiguous tensor"
            )
        name = dtypes.name_of(dtype)
        if name not in dtypes.BY_NAME:
            raise ValueError(
                f"TensorSpec(): 'dtype' must be one of {', '.join(dtypes.BY_NAME)}, got {dtype!r}"
            )
        if not isinstance(optional, bool):
            raise TypeError(f"TensorSpec(): 'optional' must be True or False, got {optional!r}")
        vars(self).update(shape=sizes, dtype=name, strides=steps, optional=optional)

    def __repr__(self) -> str:
        more = f", strides={self.strides}" * (self.strides is not None)
        more += ", optional=True" * self.optional
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype!r}{more})"


def _read_extents(argument: str, plural: str, given: Sequence[Extent]) -> tuple[Extent, ...]:
    try:
        extents = tuple(map(_as_extent, given))
    except TypeError:
        raise TypeError(
            f"TensorSpec(): '{argument}' must be a sequence of integers and Dims, got {given!r}; "
            "write a vector's as (n,)"
        ) from None
    if not all(0 <= bound < 2**63 for extent in extents for bound in bounds_of(extent)):
        raise ValueError(f"TensorSpec(): {plural} must be from 0 to 2^63 - 1, got {extents}")
    return extents
