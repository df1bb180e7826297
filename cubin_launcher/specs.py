"""Descriptions of arguments, which take their place when compiling with no GPU."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from . import dtypes
from .pickling import public


@public
@dataclass(frozen=True, init=False)
class Dim:
    """A size or an integer of a library's export, which may be anything from `min` to `max`.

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


@public
@dataclass(frozen=True, init=False)
class TensorSpec:
    """A row-major GPU tensor. `dtype` is a name such as "bfloat16", or a dtype.

    In a library a size may be a Dim.
    """

    shape: tuple[int | Dim, ...]
    dtype: str

    def __init__(self, shape: Sequence[int | Dim], dtype: object) -> None:
        try:
            sizes = tuple(size if isinstance(size, Dim) else operator.index(size) for size in shape)
        except TypeError:
            raise TypeError(
                f"TensorSpec(): 'shape' must be a sequence of integers and Dims, got {shape!r}; "
                "write a vector's as (n,)"
            ) from None
        if not all(0 <= (size.min if isinstance(size, Dim) else size) < 2**63 for size in sizes):
            raise ValueError(f"TensorSpec(): sizes must be from 0 to 2^63 - 1, got {sizes}")
        name = dtypes.name_of(dtype)
        if name not in dtypes.BY_NAME:
            raise ValueError(
                f"TensorSpec(): 'dtype' must be one of {', '.join(dtypes.BY_NAME)}, got {dtype!r}"
            )
        vars(self).update(shape=sizes, dtype=name)
