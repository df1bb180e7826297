"""Walking the containers that a kernel's argument can be."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import triton.language as tl

from ..compat import triton_api
from ..compat.triton_api import TensorWrapper


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Copies the containers that a Triton argument can be, which also takes a snapshot of them."""
    if isinstance(value, (tuple, list)):
        items = [map_leaves(function, item) for item in value]
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)
    if isinstance(value, TensorWrapper):  # From triton.reinterpret.
        wrapper = object.__new__(TensorWrapper)
        wrapper.base, wrapper.dtype = function(value.base), value.dtype
        return wrapper
    if isinstance(value, tl.constexpr):
        return tl.constexpr(map_leaves(function, value.value))
    if triton_api.is_descriptor(value):
        value = copy.copy(value)
        value.base = map_leaves(function, value.base)
        for name in ("shape", "strides", "block_shape"):
            setattr(value, name, map_leaves(function, list(getattr(value, name))))
        return value
    return function(value)


def leaves_in(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves
