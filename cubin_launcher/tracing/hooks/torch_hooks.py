"""Routing a wrapper's calls of torch to the traced operations, or to a refusal."""

import inspect
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from ...compat import torch_api, torch_operators
from ...containers import sequences
from ...overrides import Hook
from ...symbolic.numbers import Symbolic, pin
from ...symbolic.scope import refuse
from ..ops import computations, creation, queries, views  # noqa: F401 (they register the operations)
from ..ops.custom_ops import call_operator
from ..ops.gradients import through_autograd, without_grad
from ..tensor import (
    OPERATIONS,
    Size,
    TracedTensor,
    mark_changed,
    name_of,
    refuse_operation,
    view_of,
)
from ..trace import active_trace, current_trace, suspended

# They go through the mode, but touch no tensor's data.
_HARMLESS = {"device", torch_api.SET_GRAD_MODE, "promote_types", "can_cast"}


class TracingMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        if active_trace() is None or name in _HARMLESS:
            return function(*args, **kwargs)
        is_real = (
            bool(args)
            and isinstance(args[0], torch.Tensor)
            and not isinstance(args[0], TracedTensor)
        )
        if is_real and name in queries.QUERIES:
            with suspended():
                return function(*args, **kwargs)
        with self:  # Torch has taken the mode off for this call, but what follows is still traced.
            if is_real:
                view_of(args[0])
            if name in OPERATIONS and function in (
                getattr(torch, name, None),
                getattr(torch.Tensor, name, None),
            ):
                return OPERATIONS[name](*args, **kwargs)
            if torch_operators.is_python_operator(function):
                return call_operator(function, args, kwargs)
            if name.startswith(torch_api.PROFILER_RANGE):  # The call has no Python.
                with suspended():
                    return function(*args, **kwargs)
        raise refuse_operation(function)


def _with_plain_numbers(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Reached only by a number that a wrapper kept after its trace."""
    args, kwargs = sequences.map_call(pin, args, kwargs or {})
    return function(*args, **kwargs)


# With this, torch's parser lets a symbolic number through to the mode wherever a number may stand.
Symbolic.__torch_function__ = classmethod(lambda _, *args: _with_plain_numbers(*args))  # type: ignore[attr-defined]


def apply_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for autograd.Function.apply."""
    if torch_api.has_setup_context(function):
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    inputs = [*args, *kwargs.values()]
    needs = tuple(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
    context = torch_api.autograd_context(needs)
    if torch_api.has_setup_context(function):
        result = without_grad(function.forward, *args, **kwargs)
        without_grad(function.setup_context, context, args, result)
    else:
        result = without_grad(function.forward, context, *args, **kwargs)
    for tensor in context.dirty_tensors:
        mark_changed(tensor)
    return through_autograd(result, inputs, context.dirty_tensors, context.non_differentiable)


def _refuse_stream_control(*args: Any, **kwargs: Any) -> NoReturn:
    raise refuse(
        "streams and events are used, but a plan runs in order on the caller's stream",
        "do that around the call",
    )


def _is_capturing(*_: Any) -> Any:
    return bool(current_trace().observe("capturing"))


HOOKS: list[Hook] = [
    (torch.cuda, "current_stream", _refuse_stream_control),
    (torch.cuda, "set_stream", _refuse_stream_control),
    (torch.cuda, "synchronize", _refuse_stream_control),
    (torch.cuda, "is_current_stream_capturing", _is_capturing),
]


def _observing(fact: str) -> Callable[..., Any]:
    def observe(*args: Any) -> Any:
        current_trace().observe(fact)
        return NotImplemented

    return observe


def redirects() -> dict[Any, Callable[..., Any]]:
    """Built-in functions are caught ahead of torch's parser, which would pin their sizes."""
    functions = {name: vars(torch).get(name) for name in OPERATIONS}
    return {
        **{
            f: OPERATIONS[n]
            for n, f in functions.items()
            if isinstance(f, types.BuiltinFunctionType)
        },
        torch.Size: Size,
        torch.is_grad_enabled: _observing("grad_enabled"),
        torch.is_inference_mode_enabled: _observing("inference_mode"),
        torch.is_autocast_enabled: _observing("autocast"),
        torch.get_autocast_dtype: _observing("autocast"),
        torch.get_autocast_gpu_dtype: _observing("autocast"),
        **dict.fromkeys(torch_api.SETTING_GETTERS, _observing("settings")),
    }
