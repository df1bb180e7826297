"""CUBIN_LAUNCHER_JIT=verify: comparing each jitted call with the plain wrapper.

The plain wrapper runs twice, and each run is undone. New memory holds zeros in the first and NaNs
in the second, so the two show which elements are never written, and how much atomics make the rest
vary. The jitted call comes last, and is the one that counts.
"""

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compat import torch_autograd
from ..errors import Error
from ..outside.kinds import is_plain
from ..shim.loader import native
from ..tracing.trace import active_trace
from ..user_code import user_depth
from .reachable import reachable
from .saved_state import CannotUndo, SavedState, is_dense, torchs_generators

_ALLOCATING = {torch.empty, torch.empty_like, torch.empty_strided}
_ALLOCATING |= {Tensor.new_empty, Tensor.new_empty_strided}
_USING_A_GRAPH = {torch.autograd.backward, torch.autograd.grad, Tensor.backward}
_USING_A_GRAPH |= {Tensor.register_hook}
# A built-in sum adds in another order than torch's, and so may round the other way.
_LEAST_TOLERANCE, _ROUNDINGS = 1e-5, 2
_NOISE_FACTOR = 4  # Two plain runs show only a sample of what atomics can do.
_LEAST_ADDRESS = 2**32  # An integer this large may be an address or an id.

_thread = threading.local()


class _Seen(NamedTuple):
    """A tensor or a plain value that a call has left."""

    text: str  # All that must be equal.
    value: Any


def verified(
    name: str,
    wrapper: Callable[..., Any],
    jitted: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if active_trace() or getattr(_thread, "is_plain", False) or torch.compiler.is_compiling():
        return wrapper(*args, **kwargs)
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if is_capturing or native().is_torch_observed():
        return jitted(*args, **kwargs)  # It computes nothing yet, or it is the plain wrapper.

    args = (*map(_unpacked, args[:1]), *args[1:])
    roots = {f"argument {index}": value for index, value in enumerate(args)} | kwargs
    roots["self"] = wrapper
    if args and type(args[0]) is _UnpackedContext:
        roots["ctx.saved_tensors"] = args[0].saved_tensors
    if torch.is_grad_enabled() and any(map(_requires_grad, reachable(roots))):
        # A plain run would leave its history in the caller's tensors. The nodes are verified.
        return jitted(*args, **kwargs)
    failure = obstacle = ""
    try:
        saved, outcomes = SavedState(roots), []
        for has_poison in (False, True):
            with _calling_plain(), saved.undone():
                with _Filling(has_poison):
                    result = wrapper(*args, **kwargs)
                outcomes.append(_outcome(result, roots, copies=True))
    except CannotUndo as error:
        obstacle = str(error)
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    if obstacle:
        warnings.warn(f"{name} is not verified, because {obstacle}", stacklevel=user_depth())
    result = jitted(*args, **kwargs)
    if failure:
        raise _differs(name, f"the plain wrapper raises {failure}, and the jitted call does not")
    if not obstacle:
        _compare(name, _outcome(result, roots, copies=False), *outcomes)
    return result


def _requires_grad(found: tuple[str, object]) -> bool:
    return isinstance(found[1], Tensor) and found[1].requires_grad


def _differs(name: str, how: str) -> Error:
    return Error(
        f"{name}(): {how}; if the wrapper gives the same result each time, this is a fault of "
        "cubin_launcher's, which CUBIN_LAUNCHER_JIT=off avoids"
    )


class _UnpackedContext(torch_autograd.Context):
    """Stands for the context of a backward, whose tensors a checkpoint gives out only once."""

    __module__ = torch_autograd.Context.__module__  # A trace guards nothing of this package's.
    __slots__ = ("needs_input_grad", "saved_tensors")
    saved_tensors: tuple[Tensor | None, ...]

    def maybe_clear_saved_tensors(self) -> None:
        pass


def _unpacked(value: Any) -> object:
    saved = ()
    with contextlib.suppress(RuntimeError):  # The backward will raise this if it asks for them.
        saved = (
            getattr(value, "saved_tensors", ()) if isinstance(value, torch_autograd.Context) else ()
        )
    if not saved:
        return value
    context: Any = _UnpackedContext()
    context.__dict__ = vars(value)
    context.needs_input_grad, context.saved_tensors = value.needs_input_grad, saved
    return context


class _Filling(TorchFunctionMode):
    def __init__(self, has_poison: bool) -> None:
        self._has_poison = has_poison

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _USING_A_GRAPH:
            raise CannotUndo(f"it calls autograd's {function.__name__}()")
        made = function(*args, **kwargs or {})
        if function in _ALLOCATING and not torch.compiler.is_compiling() and is_dense(made):
            elements = _as_numbers(made.data)
            elements.fill_(self._has_poison and (math.nan if elements.is_floating_point() else 1))
        return made


def _as_numbers(tensor: Tensor) -> Tensor:
    """Returns a view in a dtype that torch can fill and convert."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    is_packed = str(tensor.dtype).endswith("_x2")
    return tensor.view(torch.uint8) if is_packed else tensor


@contextlib.contextmanager
def _calling_plain() -> Iterator[None]:
    _thread.is_plain = True
    try:
        yield
    finally:
        _thread.is_plain = False


def _outcome(result: object, roots: Mapping[str, object], *, copies: bool) -> dict[str, _Seen]:
    outcome, storages = {}, dict[int, str]()
    states = {f"the random state of {g.device}": g.get_state() for g in torchs_generators()}
    for label, value in reachable({"result": result, **roots, **states}):
        if isinstance(value, Tensor) and is_dense(value):
            text = f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
            if value.numel():
                pairs = zip(value.shape, value.stride(), strict=True)
                text += f" with strides {tuple(step if size > 1 else 1 for size, step in pairs)}"
                first = storages.setdefault(value.untyped_storage().data_ptr(), label)
                text += f", in the memory of {first}" * (first != label)
            data = _as_numbers(value.detach())
            outcome[label] = _Seen(text, data.clone() if copies else data)
        elif is_plain(value) and not (type(value) is int and value >= _LEAST_ADDRESS):
            outcome[label] = _Seen(repr(value), value)
    return outcome


def _compare(
    name: str, ours: dict[str, _Seen], first: dict[str, _Seen], second: dict[str, _Seen]
) -> None:
    absent = _Seen("absent", None)
    for label in dict.fromkeys([*first, *ours]):
        # Outside a result, a label may hold an id that is a cache's key.
        counts = label.startswith("result") or (label in ours and label in first)
        if counts and (how := _difference(*(x.get(label, absent) for x in (ours, first, second)))):
            raise _differs(name, f"{label} {how}")


def _difference(ours: _Seen, first: _Seen, second: _Seen) -> str | None:
    """Says how our value differs from those of the two plain runs, where these agree."""
    if first.text != second.text:
        return None
    if ours.text != first.text:
        are_floats = type(ours.value) is type(first.value) is float
        if are_floats and math.isclose(ours.value, first.value, rel_tol=_LEAST_TOLERANCE):
            return None
        return f"is {ours.text}, and in plain Python {first.text}"
    if not isinstance(got := ours.value, Tensor) or not got.numel():
        return None
    compare = _wrong_floats if got.is_floating_point() else _wrong_integers
    if not (count := int((wrong := compare(got, first.value, second.value)).sum())):
        return None
    errors = (got.double() - first.value.double()).abs().where(wrong, 0)
    place = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    return (
        f"differs from plain Python's in {count:,} of {got.numel():,} elements, by up to "
        f"{errors[place].item():.3g}: at {list(place)} it is {got[place].item():.6g} and not "
        f"{first.value[place].item():.6g}"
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
    noise = (first - second).abs().where(is_finite, 0).max()
    typical = first.abs().where(is_finite, math.nan).nanmedian().nan_to_num()
    limit = _NOISE_FACTOR * noise + tolerance * (first.abs() + typical)
    is_close = (first.isfinite() & ((ours - first).abs() <= limit)) | (ours == first)
    return is_written & ~(is_close | (ours.isnan() & first.isnan()))
