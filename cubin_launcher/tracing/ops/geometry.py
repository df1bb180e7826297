"""The shapes and strides of views, by the rules of eager torch. Each comparison is a guard."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...dtypes import DType
from ...plan.views import View, dense_strides, steps_by
from ...symbolic.numbers import Int, always_equal, cdiv, larger, peek, pin, smaller

Ints = Int | Sequence[Int]  # Torch takes sizes and dimensions one by one, or in a sequence.


def shown(sizes: Sequence[Int]) -> list[int]:
    return [peek(size) for size in sizes]


def wrap_dim(dim: Int, rank: int) -> int:
    dim, rank = pin(dim), max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range; expected {-rank} to {rank - 1}")
    return int(dim % rank)


def is_row_major(view: View) -> bool:
    """Whether the strides are row-major in every call, even for sizes of 1. Records no guard."""
    return all(map(always_equal, view.strides, dense_strides(view.shape)))


def infer_shape(shape: Sequence[Int], numel: Int) -> tuple[Int, ...]:
    unknown = [dim for dim, size in enumerate(shape) if size < 0]
    known = math.prod(size for dim, size in enumerate(shape) if dim not in unknown)
    if not unknown and known == numel:
        return tuple(shape)
    if len(unknown) == 1 and shape[unknown[0]] == -1 and known > 0 and numel % known == 0:
        return tuple(numel // known if dim in unknown else size for dim, size in enumerate(shape))
    raise RuntimeError(f"shape '{shown(shape)}' is invalid for input of size {peek(numel)}")


def reshaped(view: View, shape: tuple[Int, ...]) -> View | None:
    """Returns `view` in a new shape, or None if its elements would have to move."""
    if is_row_major(view):
        return replace(view, shape=shape, strides=dense_strides(shape))
    if view.is_empty():
        if view.shape == shape:
            return view
        return replace(view, shape=shape, strides=dense_strides(shape))

    # Each run of dimensions that is evenly spaced in memory must be made of whole new dimensions.
    strides: list[Int] = []
    remaining = list(shape)
    for run_size, run_stride in _even_runs(view):
        taken = 1
        while remaining and (taken != run_size or remaining[-1] == 1):
            strides.append(taken * run_stride)
            taken *= remaining.pop()
        if taken != run_size:
            return None
    return replace(view, shape=shape, strides=tuple(reversed(strides)))


def _even_runs(view: View) -> list[tuple[Int, Int]]:
    """Returns the size and stride of each evenly spaced run of dimensions, innermost first."""
    runs = [(view.shape[-1], view.strides[-1])]
    for size, stride in zip(view.shape[-2::-1], view.strides[-2::-1], strict=True):
        run_size, run_stride = runs[-1]
        if steps_by(run_size * run_stride, size, stride):
            runs[-1] = (run_size * size, run_stride)
        else:
            runs.append((size, stride))
    return runs


def retyped(view: View, dtype: DType) -> View:
    old, new = view.dtype.itemsize, dtype.itemsize
    if old == new:
        return replace(view, dtype=dtype)
    problem = f"cannot view {view.dtype} as {dtype}"
    if view.rank == 0 or view.strides[-1] != 1:
        raise RuntimeError(f"{problem}: the last stride must be 1")
    scaled = [extent * old for extent in (*view.strides[:-1], view.shape[-1])]
    if any(extent % new != 0 for extent in (*scaled, view.address())):
        raise RuntimeError(f"{problem}: sizes, strides and offset must be whole elements")
    *strides, last = (extent // new for extent in scaled)
    return replace(view, dtype=dtype, shape=(*view.shape[:-1], last), strides=(*strides, 1))


def permuted(view: View, dims: Sequence[int]) -> View:
    """Reorders the dimensions, and drops those that `dims` leaves out, which must have size 1."""
    shape = tuple(view.shape[dim] for dim in dims)
    return replace(view, shape=shape, strides=tuple(view.strides[dim] for dim in dims))


def unsqueezed(view: View, dim: int) -> View:
    stride = view.shape[dim] * view.strides[dim] if dim < view.rank else 1
    shape, strides = list(view.shape), list(view.strides)
    shape.insert(dim, 1)
    strides.insert(dim, stride)
    return replace(view, shape=tuple(shape), strides=tuple(strides))


def expanded(view: View, sizes: Sequence[Int]) -> View:
    added = len(sizes) - view.rank
    problem = "cannot expand a tensor of shape {} to {}"
    if added < 0:
        raise RuntimeError(problem.format(shown(view.shape), shown(sizes)))
    shape: list[Int] = []
    strides: list[Int] = []
    for dim, wanted in reversed(list(enumerate(sizes, -added))):
        size = view.shape[dim] if dim >= 0 else 1
        stride = view.strides[dim] if dim >= 0 else shape[0] * strides[0] if view.rank else 0
        if not (wanted == size or (wanted == -1 and dim >= 0)):
            if size != 1 or wanted < 0:
                raise RuntimeError(problem.format(shown(view.shape), shown(sizes)))
            size, stride = wanted, 0
        shape.insert(0, size)
        strides.insert(0, stride)
    return replace(view, shape=tuple(shape), strides=tuple(strides), covers_storage=False)


def broadcast_shape(a: Sequence[Int], b: Sequence[Int]) -> tuple[Int, ...]:
    rank = max(len(a), len(b))
    shape = []
    for left, right in zip(*((1,) * (rank - len(s)) + tuple(s) for s in (a, b)), strict=True):
        if always_equal(right, 1) or (not always_equal(left, 1) and (left == right or right == 1)):
            shape.append(left)
        elif left == 1:
            shape.append(right)
        else:
            raise RuntimeError(f"shapes {shown(a)} and {shown(b)} do not broadcast")
    return tuple(shape)


def _part(view: View, dim: int, start: Int, length: Int, step: Int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    offset = view.byte_offset + start * strides[dim] * view.dtype.itemsize
    shape[dim], strides[dim] = length, strides[dim] * step
    return View(view.storage, view.dtype, tuple(shape), tuple(strides), offset, False)


def sliced(view: View, dim: int, bounds: slice) -> View:
    size, step = view.shape[dim], 1 if bounds.step is None else bounds.step
    if step <= 0:
        raise ValueError("step must be greater than zero")

    def clamp(position: Int) -> Int:
        return larger(position + size, 0) if position < 0 else smaller(position, size)

    start = 0 if bounds.start is None else clamp(bounds.start)
    stop = size if bounds.stop is None else clamp(bounds.stop)
    if always_equal(start, 0) and always_equal(stop, size) and always_equal(step, 1):
        return view
    return _part(view, dim, start, cdiv(larger(stop - start, 0), step), step)


def narrowed(view: View, dim: int, start: Int, length: Int) -> View:
    size = view.shape[dim]
    if not -size <= start <= size:
        raise IndexError(f"start {peek(start)} is out of range for size {peek(size)}")
    start = start + size if start < 0 else start
    if length < 0 or start + length > size:
        end = f"start ({peek(start)}) + length ({peek(length)})"
        raise RuntimeError(f"{end} exceeds the size ({peek(size)})")
    return _part(view, dim, start, length)


def selected(view: View, dim: int, index: Int) -> View:
    size = view.shape[dim]
    position = index + size if index < 0 else index
    if not 0 <= position < size:
        raise IndexError(
            f"index {peek(index)} is out of bounds for dimension {dim} with size {peek(size)}"
        )
    others = [other for other in range(view.rank) if other != dim]
    return permuted(_part(view, dim, position, 1), others)


def storage_length(shape: Sequence[Int], strides: Sequence[Int]) -> Int:
    """Returns how many elements of storage lie from a tensor's first to its last, inclusive."""
    if all(map(always_equal, strides, dense_strides(shape))):
        return math.prod(shape)
    if any(size == 0 for size in shape):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
