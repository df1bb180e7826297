"""The containers that a kernel's argument can be. Mapping over one also takes a snapshot of it."""

import copy
from collections.abc import Sequence
from typing import TypeVar

import triton.language as tl

from ..compat.triton_api import TensorWrapper, is_descriptor
from ..containers import Opened, Walker

_T = TypeVar("_T")


def _reinterpreted(base: object, dtype: tl.dtype) -> TensorWrapper:
    """Makes a TensorWrapper without __init__, which asks `base` for data that it may not have."""
    vars(made := object.__new__(TensorWrapper)).update(base=base, dtype=dtype)
    return made


def _with_fields(value: _T, names: Sequence[str], items: Sequence[object]) -> _T:
    vars(made := copy.copy(value)).update(zip(names, items, strict=True))
    return made


def _open(value: object) -> Opened | None:
    if isinstance(value, (tuple, list)):
        return value, getattr(value, "_make", list if isinstance(value, list) else tuple)
    if isinstance(value, TensorWrapper):  # From triton.reinterpret.
        return [value.base], lambda items: _reinterpreted(items[0], value.dtype)
    if isinstance(value, tl.constexpr):
        return [value.value], lambda items: tl.constexpr(*items)
    if is_descriptor(value):
        names = ("base", "shape", "strides", "block_shape")
        base, *extents = (getattr(value, name) for name in names)
        return [base, *map(list, extents)], lambda items: _with_fields(value, names, items)
    return None


kernel_arguments = Walker(_open)
