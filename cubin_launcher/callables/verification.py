"""CUBIN_LAUNCHER_JIT=verify: comparing each jitted call with the plain wrapper.

The plain wrapper runs twice, and each run is undone. New memory holds zeros in the first and NaNs
in the second, so the two show which elements are never written, and how much atomics make the rest
vary. The jitted call comes last, and is the one that counts.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat import torch_autograd
from ..containers import sequences
from ..errors import Error
from ..outside.kinds import is_plain
from ..shim import objects
from ..tracing.trace import active_trace
from .saved_state import SavedState, has_memory, is_dense

_Outcome = dict[str, Any]  # By label: each tensor and plain value that a call has left.

_ALLOCATING = {torch.empty, torch.empty_like, torch.empty_strided}
_ALLOCATING |= {Tensor.new_empty, Tensor.new_empty_strided}
# A built-in sum adds in another order than torch's, and so may round the other way.
_LEAST_TOLERANCE, _ROUNDINGS = 1e-5, 2
_NOISE_FACTOR = 4  # Two plain runs show only a sample of what atomics can do.

_thread = threading.local()


def verified(
    name: str,
    wrapper: Callable[..., Any],
    jitted: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    is_nested = active_trace() or getattr(_thread, "is_plain", False)
    if is_nested or torch_autograd.is_in_transform() or torch.compiler.is_compiling():
        return wrapper(*args, **kwargs)
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return jitted(*args, **kwargs)  # Nothing is computed yet, so nothing can be compared.

    args = (*map(_unpacked, args[:1]), *args[1:])
    positional = {f"argument {index}": value for index, value in enumerate(args)}
    saved = SavedState({**positional, **kwargs, "self": wrapper})
    try:
        first, second = (_run_plain(wrapper, args, kwargs, saved, p) for p in (False, True))
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    else:
        failure = ""
    result = jitted(*args, **kwargs)
    if failure:
        raise _differs(name, f"the plain wrapper raises {failure}, and the jitted call does not")
    ours = _outcome(result, args, saved)
    for label in dict.fromkeys([*first, *ours]):
        if how := _difference(ours.get(label, ...), first.get(label, ...), second.get(label, ...)):
            raise _differs(name, f"{label} {how}")
    return result


def _differs(name: str, how: str) -> Error:
    return Error(
        f"{name}(): {how}; if the wrapper gives the same result each time, this is a fault of "
        "cubin_launcher's, which CUBIN_LAUNCHER_JIT=off avoids"
    )


class _UnpackedContext(torch_autograd.Context):
    """Stands for the context of a backward, whose tensors a checkpoint gives out only once."""

    __module__ = torch_autograd.Context.__module__  # A trace guards nothing of this package's.
    __slots__ = ("needs_input_grad", "saved_tensors")


def _unpacked(value: Any) -> object:
    is_context = isinstance(value, torch_autograd.Context)
    if not (is_context and (saved := getattr(value, "saved_tensors", ()))):
        return value
    context: Any = _UnpackedContext()
    context.__dict__ = vars(value)
    context.needs_input_grad, context.saved_tensors = value.needs_input_grad, saved
    return context


class _Filling(TorchFunctionMode):
    def __init__(self, has_poison: bool) -> None:
        self._has_poison = has_poison

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = function(*args, **kwargs or {})
        if function in _ALLOCATING and not torch.compiler.is_compiling() and has_memory(made):
            is_float = made.is_floating_point() or made.is_complex()
            made.data.fill_(self._has_poison and (math.nan if is_float else 1))
        return made


class _WithHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, _: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


def _run_plain(
    wrapper: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    saved: SavedState,
    has_poison: bool,
) -> _Outcome:
    stand_ins: dict[int, Tensor] = {}

    def detached(value: object) -> object:
        """An update in place would change a tensor's history for good, so this has its own."""
        if not (isinstance(value, Tensor) and value.grad_fn and has_memory(value)):
            return value
        if id(value) not in stand_ins:
            stand_ins[id(value)] = _WithHistory.apply(value.data, value)
        return stand_ins[id(value)]

    # The caller's hooks, such as those of a checkpoint, must see each saved tensor only once.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with _calling_plain(), saved.undone(), own_hooks:
        if torch.is_grad_enabled():
            args = tuple(map(detached, args))
            kwargs = {name: detached(value) for name, value in kwargs.items()}
        with _Filling(has_poison):
            result = wrapper(*args, **kwargs)
        outcome = _outcome(result, args, saved)
        return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in outcome.items()}


@contextlib.contextmanager
def _calling_plain() -> Iterator[None]:
    _thread.is_plain = True
    try:
        yield
    finally:
        _thread.is_plain = False


def _outcome(result: object, args: tuple[Any, ...], saved: SavedState) -> _Outcome:
    leaves = objects.groups.leaves(result)
    outcome = {f"result {index}": leaf for index, leaf in enumerate(leaves)}
    for context in sequences.leaves(args[:1], torch_autograd.Context):
        to_save = enumerate(getattr(context, "to_save", None) or ())
        outcome |= {f"saved tensor {index}": tensor for index, tensor in to_save}
        outcome |= {f"ctx.{name}": value for name, value in vars(context).items()}
    outcome |= saved.tensors
    return {
        label: value
        for label, value in outcome.items()
        if is_plain(value) or (isinstance(value, Tensor) and is_dense(value))
    }


def _shown(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    return "absent" if value is ... else repr(value)


def _difference(ours: Any, first: Any, second: Any) -> str | None:
    """Says how our value differs from those of the two plain runs, where these agree."""
    if _shown(first) != _shown(second):
        return None
    if _shown(ours) != _shown(first):
        are_floats = all(type(value) is float for value in (ours, first))
        if are_floats and math.isclose(ours, first, rel_tol=_LEAST_TOLERANCE):
            return None
        return f"is {_shown(ours)}, and in plain Python {_shown(first)}"
    if not isinstance(ours, Tensor):
        return None
    if ours.is_complex():
        ours, first, second = (torch.view_as_real(x.resolve_conj()) for x in (ours, first, second))
    compare = _wrong_floats if ours.is_floating_point() else _wrong_integers
    if not (count := int((wrong := compare(ours.detach(), first, second)).sum())):
        return None
    errors = (ours.detach().double() - first.double()).abs().where(wrong, 0)
    place = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    return (
        f"differs from plain Python's in {count:,} of {ours.numel():,} elements, by up to "
        f"{errors[place].item():.3g}: at {list(place)} it is {ours[place].item():.6g} and not "
        f"{first[place].item():.6g}"
    )


def _wrong_integers(ours: Tensor, first: Tensor, second: Tensor) -> Tensor:
    is_stable = first == second
    if not (is_stable | ((first == 0) & (second == 1))).all():
        return torch.zeros_like(is_stable)  # It depends on the order of atomics, or on garbage.
    return is_stable & (ours != first)


def _wrong_floats(ours: Tensor, first: Tensor, second: Tensor) -> Tensor:
    tolerance = max(_ROUNDINGS * torch.finfo(ours.dtype).eps, _LEAST_TOLERANCE)
    wide = torch.float64 if ours.dtype == torch.float64 else torch.float32
    ours, first, second = (x.to(wide) for x in (ours, first, second))
    is_written = first.isnan() | ~second.isnan()
    is_finite = first.isfinite() & second.isfinite()
    noise = (first - second).abs().where(is_finite, 0).max() if first.numel() else 0
    typical = first.abs().where(is_finite, 0).sum() / is_finite.sum().clamp(min=1)
    limit = _NOISE_FACTOR * noise + tolerance * (first.abs() + typical)
    is_close = (first.isfinite() & ((ours - first).abs() <= limit)) | (ours == first)
    return is_written & ~(is_close | (ours.isnan() & first.isnan()))
