"""Routing a wrapper's calls of torch to the traced operations, or to a refusal."""

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from ...compat import torch_api, torch_operators
from ...containers import sequences
from ...outside import getters
from ...outside.handover import opened
from ...outside.logged import for_logging
from ...outside.state import State
from ...overrides import Hook
from ...symbolic.numbers import Symbolic, pin
from ...symbolic.scope import refuse
from ..ops import computations, creation, queries, views  # noqa: F401 (they register the operations)
from ..ops.custom_ops import call_operator
from ..tensor import OPERATIONS, Size, TracedTensor, name_of, refuse_operation, view_of
from ..trace import active_trace, current_trace, suspended

# These functions of torch reach the mode, but touch no tensor's data.
_HARMLESS = {"device", torch_api.SET_GRAD_MODE, "promote_types", "can_cast"}


class TracingMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        if active_trace() is None or name in _HARMLESS:
            return function(*args, **kwargs)
        if name.startswith(torch_api.PROFILER_RANGE):  # A warm call runs no Python to profile.
            args = for_logging(args)
            with suspended():
                return function(*args, **kwargs)
        state = current_trace().outside
        args, kwargs = opened(state, args), opened(state, dict(kwargs))
        first = args[0] if args else None
        is_real = isinstance(first, torch.Tensor) and not isinstance(first, TracedTensor)
        if is_real and name in queries.QUERIES:
            return getters.ask(
                state, function, args, kwargs, label=_query_label(state, name, first)
            )
        with self:  # Torch has taken the mode off for this call, but what follows is still traced.
            if is_real:
                view_of(args[0])  # This raises the refusal for a real tensor.
            owners = (torch, torch.Tensor)
            if name in OPERATIONS and function in [getattr(owner, name, None) for owner in owners]:
                return OPERATIONS[name](*args, **kwargs)
            if torch_operators.is_python_operator(function):
                return call_operator(function, args, kwargs)
        raise refuse_operation(function)


def _query_label(state: State, name: str, tensor: object) -> str | None:
    known = state.find(tensor)
    return f"{known.label}.{name}" if known else None


def _call_pinned(cls: type, function: Any, _: object, args: Any = (), kwargs: Any = None) -> object:
    """Calls torch with plain numbers. Only a number that outlived its trace gets here."""
    args, kwargs = sequences.map_call(pin, args, kwargs or {})
    return function(*args, **kwargs)


# With this, torch's parser lets a symbolic number through to the mode wherever a number may stand.
Symbolic.__torch_function__ = classmethod(_call_pinned)  # type: ignore[attr-defined]


def _refuse_stream_control(*args: object, **kwargs: object) -> NoReturn:
    raise refuse(
        "streams and events are used, but a plan runs in order on the caller's stream",
        "do that around the call",
    )


def _is_capturing(*_: object) -> bool:
    return bool(current_trace().observe("capturing"))


HOOKS: list[Hook] = [
    (torch.cuda, "current_stream", _refuse_stream_control),
    (torch.cuda, "set_stream", _refuse_stream_control),
    (torch.cuda, "synchronize", _refuse_stream_control),
    (torch.cuda, "is_current_stream_capturing", _is_capturing),
]


def _observing(fact: str) -> Callable[..., object]:
    def observe(*args: object) -> object:
        current_trace().observe(fact)
        return NotImplemented

    return observe


def redirects() -> dict[object, Callable[..., object]]:
    """Returns handlers for torch's built-ins, which run before its parser can pin their sizes."""
    rules = ((vars(torch).get(name), rule) for name, rule in OPERATIONS.items())
    return {
        **{function: rule for function, rule in rules if isinstance(function, BuiltinFunctionType)},
        torch.Size: Size,
        torch.is_grad_enabled: _observing("grad_enabled"),
        torch.is_inference_mode_enabled: _observing("inference_mode"),
        torch.is_autocast_enabled: _observing("autocast"),
        torch.get_autocast_dtype: _observing("autocast"),
        torch.get_autocast_gpu_dtype: _observing("autocast"),
        **dict.fromkeys(torch_api.SETTING_GETTERS, _observing("settings")),
    }
