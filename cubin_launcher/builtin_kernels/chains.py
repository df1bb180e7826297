"""Merging an elementwise step into a later one that reads what it stores.

The later step computes the value itself, and nothing changes in how it is rounded. Blocks run in
any order, so two steps are merged only if no element depends on what is stored for another.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ..plan.views import Storage, View
from ..symbolic.numbers import Int, always_equal
from .terms import Operand, Position, Step, Walked, rewriter

_W = TypeVar("_W", View, Position)
# For each dimension of the later step, that of the earlier one, or None if it is broadcast.
_Dims = tuple[int | None, ...]

# Beyond these, a kernel would be slow to compile, and run short of registers.
_MAX_PARTS, _MAX_TENSORS = 96, 12


def merged(earlier: Step, later: Step, is_needed: Callable[[Storage], bool]) -> Step | None:
    """Returns one step that does both, or None. `is_needed` says if memory is used after them."""
    written = {view.storage: view for view in earlier.stores}
    links: dict[View, _Dims] = {}
    for view, is_in_place in later.reads():
        if view.storage in written:
            if not is_in_place or (dims := _dims_in(view, written[view.storage])) is None:
                return None
            links[view] = dims
    if not links or _uses_other_arguments(earlier, later) or _uses_other_arguments(later, earlier):
        return None

    shape = next(iter(later.stores)).shape
    moved = functools.cache(lambda dims: rewriter(*[functools.partial(_moved, shape, dims)] * 2))

    def computed(read: Walked) -> Operand:
        if not (isinstance(read, View) and read in links):
            return read
        return moved(links[read])(earlier.stores[written[read.storage]])

    rewrite, dims = rewriter(computed), next(iter(links.values()))
    stores = {view: rewrite(value) for view, value in later.stores.items()}
    is_one_to_one = len({*links.values()}) == 1 and all(
        dim is not None or always_equal(size, 1) for dim, size in zip(dims, shape, strict=True)
    )
    for view, value in earlier.stores.items():
        place = _moved(shape, dims, view)
        is_replaced = is_one_to_one and any(is_same_place(place, own) for own in later.stores)
        if is_needed(view.storage) and not is_replaced:
            if not is_one_to_one or any(own.storage is view.storage for own in later.stores):
                return None
            stores[place] = moved(dims)(value)
    step = Step(stores, later.is_part)
    return step if _is_free_of_races(step) and _is_small(step) else None


def is_same_place(a: View, b: View) -> bool:
    """Whether two views of one step have the same address for each element, in every call."""
    return _start_alike(a, b) and all(
        always_equal(ours, theirs) or always_equal(size, 1)
        for size, ours, theirs in zip(a.shape, a.strides, b.strides, strict=True)
    )


def _start_alike(a: View, b: View) -> bool:
    is_same_memory = a.storage is b.storage and a.dtype == b.dtype
    return is_same_memory and always_equal(a.byte_offset, b.byte_offset)


def _dims_in(read: View, written: View) -> _Dims | None:
    """Returns None unless `read` is all of `written`, perhaps permuted and broadcast."""
    unused = [dim for dim, size in enumerate(written.shape) if not always_equal(size, 1)]
    dims: list[int | None] = []
    for size, stride in zip(read.shape, read.strides, strict=True):
        alike = (
            dim
            for dim in unused
            if always_equal(size, written.shape[dim]) and always_equal(stride, written.strides[dim])
        )
        dims.append(found := next(alike, None))
        if found is not None:
            unused.remove(found)
        elif not (always_equal(size, 1) or always_equal(stride, 0)):
            return None
    return tuple(dims) if _start_alike(read, written) and not unused else None


def _moved(shape: tuple[Int, ...], dims: _Dims, walked: _W) -> _W:
    strides = tuple(0 if dim is None else walked.strides[dim] for dim in dims)
    return replace(walked, shape=shape, strides=strides)


def _uses_other_arguments(writer: Step, other: Step) -> bool:
    """Whether one step writes an argument and the other uses another, which could overlap it."""
    written = {view.storage for view in writer.stores if view.storage.argument is not None}
    used = [*other.stores, *(view for view, _ in other.reads())]
    given = {view.storage for view in used if view.storage.argument is not None}
    return bool(written and given) and len(written | given) > 1


def _is_free_of_races(step: Step) -> bool:
    """A step may overwrite what it reads only with its one result, which waits for the read."""
    return all(
        len(step.stores) == 1 and is_in_place and is_same_place(read, written)
        for read, is_in_place in step.reads()
        for written in step.stores
        if read.storage is written.storage
    )


def _is_small(step: Step) -> bool:
    tensors = len(step.stores) + sum(1 for _ in step.reads())
    return len(step.parts()) <= _MAX_PARTS and tensors <= _MAX_TENSORS
