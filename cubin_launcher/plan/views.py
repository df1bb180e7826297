"""Tensors as a plan knows them: memory, and strided views of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..dtypes import DType
from ..symbolic import expr
from ..symbolic.numbers import Int, larger, number, peek


@dataclass(frozen=True, eq=False)
class Storage:
    """An argument's memory, counted from its first element, or a buffer that the call allocates."""

    label: str
    argument: int | None = None
    read_only: bool = False
    alignment: int = 1  # An argument's alignment, if a library's signature has checked it.
    serial: int = 0  # A buffer's number within its trace.
    bytes: Int = 0  # A buffer's size.

    def address(self) -> Int:
        if self is NULL:
            return 0
        if self.argument is None:
            return number(expr.buffer_address(self.serial))
        return number(expr.address(self.argument, self.alignment))


NULL = Storage("null")


@dataclass(frozen=True, eq=False)
class View:
    storage: Storage
    dtype: DType
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    byte_offset: Int = 0
    covers_storage: bool = True  # It holds each element of its storage once, in some order.

    @property
    def rank(self) -> int:
        return len(self.shape)

    def numel(self) -> Int:
        return math.prod(self.shape)

    def is_empty(self) -> bool:
        return any(size == 0 for size in self.shape)

    def address(self) -> Int:
        return self.storage.address() + self.byte_offset

    def is_contiguous(self, order: Sequence[int] | None = None) -> bool:
        """Whether the view is dense in `order`, outermost first. A size of 1 allows any stride."""
        expected = 1
        for dim in reversed(range(self.rank) if order is None else order):
            if not steps_by(expected, self.shape[dim], self.strides[dim]):
                return self.is_empty()
            expected *= self.shape[dim]
        return True


class Address(View):
    """A place that a wrapper has computed from data_ptr(). It has no dtype to check."""


def steps_by(expected: Int, size: Int, stride: Int) -> bool:
    """Whether an axis has this stride, or has size 1. Only the reason that holds becomes a guard,
    and the stride comes first, so that a dense tensor puts no guard on its sizes."""
    if peek(size) == 1 and peek(stride) != peek(expected):
        return size == 1
    return stride == expected or size == 1


def dense_strides(shape: Sequence[Int], order: Sequence[int] | None = None) -> tuple[Int, ...]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= larger(shape[dim], 1)
    return tuple(strides)
