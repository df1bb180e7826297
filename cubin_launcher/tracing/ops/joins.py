"""Making a longer tensor of traced ones: cat, stack and pad."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...builtin_kernels.terms import Gathered, Operand, Position, applied, chosen
from ...shim.objects import plain_scalar
from ...symbolic.numbers import Int, always_equal, to_float
from ...symbolic.scope import refuse
from ..tensor import LAUNCH_DIRECTLY, operation, sizes_from, view_of
from . import steps, strides
from .copies import copy_elements
from .creation import allocate
from .geometry import shown, wrap_dim
from .queries import check_on_gpu

# Each input may need a launch of its own, where torch has one for all.
_INPUTS_WORTH_A_REAL_CALL = 5


def _on_indices(name: str, *operands: Operand) -> Operand:
    return applied(name, torch.int64, *operands)


def _checked(name: str, tensors: Sequence[Tensor], dim: object) -> None:
    is_list = isinstance(tensors, (tuple, list)) and all(isinstance(x, Tensor) for x in tensors)
    if not (is_list and tensors and isinstance(dim, int)):
        raise refuse(f"torch's {name} is not traced with these arguments", LAUNCH_DIRECTLY)
    if len(tensors) >= _INPUTS_WORTH_A_REAL_CALL:
        steps.prefer_torch(f"torch's {name} of many tensors is quicker")
    check_on_gpu(*tensors)


@operation("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Tensor], dim: Int = 0, *, axis: Int | None = None) -> Tensor:
    dim = dim if axis is None else axis
    _checked("cat", tensors, dim)
    if any(x.ndim == 0 for x in tensors):
        raise RuntimeError("cat(): a tensor of rank 0 cannot be concatenated")
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    # Torch lets a vector of no elements stand beside tensors of any rank.
    parts = [x for x in tensors if x.shape != (0,)]
    shape = [*parts[0].shape] if parts else [0]
    dim = wrap_dim(dim, len(shape)) if parts else 0
    for x in parts:
        if x.ndim != len(shape) or any(x.shape[d] != n for d, n in enumerate(shape) if d != dim):
            raise RuntimeError(
                f"cat(): sizes must match except in dimension {dim}, got {shown(shape)} and "
                f"{shown(x.shape)}"
            )
    shape[dim] = sum(x.shape[dim] for x in parts)
    formats = {strides.suggested_format(view_of(x)) for x in tensors}
    memory_format = formats.pop() if len(formats) == 1 else None
    result, start = allocate(tuple(shape), strides.for_format(shape, memory_format), dtype), 0
    for x in parts:
        copy_elements(result.narrow(dim, start, x.shape[dim]), x, is_part=True)
        start += x.shape[dim]
    return steps.computed(result, *tensors)


@operation("stack")
def _stack(tensors: Sequence[Tensor], dim: Int = 0) -> Tensor:
    _checked("stack", tensors, dim)
    first = tensors[0]
    if any(x.shape != first.shape for x in tensors):
        got = " and ".join(str(shown(x.shape)) for x in tensors)
        raise RuntimeError(f"stack(): the tensors must have one shape, got {got}")
    dim = wrap_dim(dim, first.ndim + 1)
    if dim == first.ndim:
        return _cat([x.unsqueeze(dim) for x in tensors], dim)
    return _cat(tensors, dim).view(*first.shape[:dim], len(tensors), *first.shape[dim:])


@operation("pad")
def _pad(
    x: Tensor, pad: Sequence[Int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Reads each element from where the mode says, so that any padding is one launch."""
    check_on_gpu(x)
    view, amounts, value = view_of(x), sizes_from((pad,)), plain_scalar(value)
    if len(amounts) % 2 or len(amounts) > 2 * view.rank:
        raise RuntimeError(
            f"pad(): {shown(amounts)} are not pairs for a tensor of rank {view.rank}"
        )
    pairs = {view.rank - 1 - i: amounts[2 * i : 2 * i + 2] for i in range(len(amounts) // 2)}
    shape = tuple(size + sum(pairs.get(dim, ())) for dim, size in enumerate(view.shape))
    if mode == "constant":
        _check_cropping(x, pairs)
        if all(amount <= 0 for amount in amounts):
            for dim, (before, _) in pairs.items():
                x = x.narrow(dim, -before, shape[dim])
            return x.clone()
    else:
        _check_mirroring(x, pairs, mode, value)
    memory_format = strides.suggested_format(view) if mode == "constant" else None
    result = steps.computed(allocate(shape, strides.for_format(shape, memory_format), x.dtype), x)
    if not isinstance(value, (int, float, type(None))):
        raise refuse("torch's pad reads its value on the host", "pass a number")
    filling = 0 if value is None else to_float(value)
    if view.is_empty():
        result.detach().fill_(filling)
        return result

    source, target = (steps.as_bits(each) if value is None else each for each in (x, result))
    steps.check_computable(source.dtype)
    steps.check_fits(filling, source.dtype)
    padded = {dim: own for dim, own in pairs.items() if not all(always_equal(n, 0) for n in own)}
    wanted = [
        _on_indices("subtract", Position.along(d, shape), own[0]) for d, own in padded.items()
    ]
    indices = [_index_for(mode, at, view.shape[d]) for at, d in zip(wanted, padded, strict=True)]
    fixed = tuple(0 if dim in padded else stride for dim, stride in enumerate(view.strides))
    start = replace(view_of(source), shape=shape, strides=fixed)
    element: Operand = start
    if padded:
        element = Gathered(start, tuple(indices), tuple(view.strides[dim] for dim in padded))
    for at, index in zip(wanted, indices, strict=True) if mode == "constant" else ():
        element = chosen(_on_indices("eq", at, index), element, filling, source.dtype)
    steps.store(target, element)
    return result


def _index_for(mode: str, wanted: Operand, size: Int) -> Operand:
    """Returns the index within `size` that stands for one which may lie outside."""
    if mode == "circular":
        return _on_indices("remainder", wanted, size)
    if mode == "reflect":
        from_end = _on_indices("subtract", size - 1, _on_indices("abs", wanted))
        return _on_indices("subtract", size - 1, _on_indices("abs", from_end))
    return _on_indices("minimum", _on_indices("maximum", wanted, 0), size - 1)


def _check_cropping(x: Tensor, pairs: dict[int, tuple[Int, ...]]) -> None:
    for dim, own in pairs.items():
        if x.shape[dim] + sum(amount for amount in own if amount < 0) < 0:
            raise RuntimeError(f"pad(): {shown(own)} crops more than dimension {dim} has")


def _check_mirroring(
    x: Tensor, pairs: dict[int, tuple[Int, ...]], mode: str, value: object
) -> None:
    """Checks a mode that fills the border from the tensor itself."""
    steps.prefer_torch(f"the strides that torch's pad gives with {mode=} depend on its release")
    is_known = mode in ("reflect", "replicate", "circular") and not value
    has_batch = 1 <= len(pairs) <= 3 and x.ndim - len(pairs) in (1, 2)
    crops = mode == "circular" and any(amount < 0 for own in pairs.values() for amount in own)
    if not (is_known and has_batch) or crops or 0 in x.shape[1:]:
        raise refuse("torch's pad is not traced with these arguments", LAUNCH_DIRECTLY)
    for dim, own in pairs.items():
        size = x.shape[dim]
        most = {"reflect": size - 1, "circular": size}.get(mode)
        if size + sum(own) < 1 or (most is not None and any(amount > most for amount in own)):
            raise RuntimeError(f"pad(): {shown(own)} does not suit dimension {dim} with {mode=}")
