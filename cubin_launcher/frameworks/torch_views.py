"""A plan's view of a tensor, in torch operations that autograd and torch.compile follow."""

from __future__ import annotations

import math
from typing import Any

import torch


def restride(
    source: Any, shape: tuple[Any, ...], strides: tuple[Any, ...], dtype: Any, byte_offset: Any
) -> Any:
    """`byte_offset` counts from the first element of `source`."""
    if dtype == source.dtype and byte_offset == 0:
        if source.is_contiguous() and _is_all_of(source, shape, strides):
            return source.view(shape)  # The compilers can fuse through this one.
        return source.as_strided(shape, strides)
    # By slicing, since a compiled graph does not know where its inputs lie in their storage.
    count = 1 + sum((size - 1) * step for size, step in zip(source.shape, source.stride()))  # noqa: B905
    flat = source.as_strided((count if source.numel() else 0,), (1,))
    unit = max(dtype.itemsize, source.dtype.itemsize)
    first, skip = byte_offset // source.dtype.itemsize, byte_offset % source.dtype.itemsize
    per_unit = unit // source.dtype.itemsize
    flat = flat[first:]
    if dtype != source.dtype:
        if torch.compiler.is_compiling():  # It would rebuild the view from its base, in that dtype.
            flat = flat.clone()
        flat = flat[: flat.shape[0] // per_unit * per_unit].view(dtype)[skip // dtype.itemsize :]
    return flat.as_strided(shape, strides)


def _is_all_of(source: Any, shape: tuple[Any, ...], strides: tuple[Any, ...]) -> bool:
    for dim, stride in enumerate(strides):
        if stride != math.prod(shape[dim + 1 :]):
            return False
    return bool(math.prod(shape) == source.numel())
