"""Routing a wrapper's calls of torch to the traced operations, or to a refusal."""

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...compat import torch_api, torch_operators
from ...containers import sequences
from ...outside import getters
from ...outside.handover import opened
from ...outside.logged import for_logging
from ...outside.state import State
from ...outside.stores import Constant
from ...overrides import Hook
from ...symbolic.numbers import Symbolic, pin
from ...symbolic.scope import refuse
from ...user_code import is_library
from ..ops import copies, gathers, joins, pointwise, reductions, tables  # noqa: F401 (for rules)
from ..ops.custom_ops import call_operator
from ..ops.gradients import imitating_autograd
from ..tensor import (
    HARMLESS,
    METHODS,
    OPERATIONS,
    QUERIES,
    Size,
    TracedTensor,
    getter_of,
    name_of,
    or_real,
    refuse_operation,
    view_of,
)
from ..trace import active_trace, current_trace, suspended

_FOR_CACHES = {"is_inference", torch_api.VERSION}  # A cache asks these, to tell if it is stale.
_GIVING_PLAIN_NUMBERS = {"__index__", "__int__", "__float__"}  # Python insists on it.


class TracingMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        if active_trace() is None or name in HARMLESS:
            return function(*args, **kwargs)
        if name.startswith(torch_api.PROFILER_RANGE):  # A warm call runs no Python to profile.
            args = for_logging(args)
            with suspended():
                return function(*args, **kwargs)
        trace = current_trace()
        state, real = trace.outside, trace.real
        args, kwargs = opened(state, args), opened(state, dict(kwargs))
        if (
            getattr(function, "__name__", "") == "__get__"
        ):  # Torch makes this object anew each time.
            function = getter_of(name)
        first = args[0] if args else None
        is_real = isinstance(first, torch.Tensor) and not isinstance(first, TracedTensor)
        if is_real and name in QUERIES:
            return getters.ask(
                state, function, args, kwargs, label=_query_label(state, name, first)
            )
        with self:  # Torch has taken the mode off for this call, but what follows is still traced.
            if is_real and not real:
                view_of(args[0])  # This raises the refusal for a real tensor.
            owners = (torch, torch.Tensor, torch.nn.functional)
            if name in METHODS and function is getattr(torch.Tensor, name):
                return or_real(name, METHODS[name], function)(*args, **kwargs)
            if name in OPERATIONS and function in [getattr(owner, name, None) for owner in owners]:
                return or_real(name, OPERATIONS[name], function)(*args, **kwargs)
            if rule := tables.rule_for(name, [*args, *kwargs.values()]):
                return or_real(name, rule, function)(*args, **kwargs)
            if torch_operators.is_python_operator(function):
                return _call_python_operator(function, args, kwargs)
        if not real:
            raise refuse_operation(name)
        if name in _FOR_CACHES:
            real.leave_to_helper(f"a helper asks for a tensor's {name}")
        if getattr(function, "__name__", "") == "__set__":
            function, args = setattr, (args[0], name, args[1])
        answer = real.call(function, args, kwargs, is_operator=True)
        return pin(answer) if name in _GIVING_PLAIN_NUMBERS else answer


def _call_python_operator(function: object, args: tuple[object, ...], kwargs: Any) -> object:
    if (real := current_trace().real) is None:
        return call_operator(function, args, kwargs)
    # The body of one of torch's own would run unobserved, and launches nothing that a plan could.
    home = torch_operators.home_of_body(function)
    is_torchs = home is not None and is_library(home)
    if real.is_for_autograd(given := (*args, *kwargs.values())) or is_torchs:
        return real.call(function, args, kwargs)

    def by_rule() -> object:
        with imitating_autograd(given):
            return call_operator(function, args, kwargs)

    return real.attempt(by_rule, function, args, kwargs)


def _query_label(state: State, name: str, tensor: object) -> str | None:
    known = state.find(tensor)
    return f"{known.label}.{name}" if known else None


def _call_pinned(cls: type, function: Any, _: object, args: Any = (), kwargs: Any = None) -> object:
    """Calls torch with plain numbers. Only a number that outlived its trace gets here."""
    args, kwargs = sequences.map_call(pin, args, kwargs or {})
    return function(*args, **kwargs)


# With this, torch's parser lets a symbolic number through to the mode wherever a number may stand.
Symbolic.__torch_function__ = classmethod(_call_pinned)  # type: ignore[attr-defined]


def _controlling_streams(name: str) -> Hook:
    def call_present(*args: object, **kwargs: object) -> object:
        """A server may have put a function of its own there, to follow the current stream."""
        return getattr(torch.cuda, name)(*args, **kwargs)

    def control(*args: object, **kwargs: object) -> object:
        if real := current_trace().real:
            return real.call(Constant(call_present), args, kwargs, name=name)
        raise refuse(
            "streams and events are used, but a plan runs in order on the caller's stream",
            "do that around the call",
        )

    return torch.cuda, name, control


def _is_capturing(*_: object) -> bool:
    return bool(current_trace().observe("capturing"))


_FROM_DLPACK = torch.from_dlpack


def _from_dlpack(array: Any, **options: object) -> object:
    if isinstance(array, TracedTensor) and not (options or array.requires_grad):
        return array.data  # Like it, this shares the memory but not the version counter.
    return current_trace().outside.call(_FROM_DLPACK, array, **options)


_ENTER_INFERENCE, _EXIT_AUTOCAST = torch.inference_mode.__enter__, torch.autocast.__exit__


def _enter_inference(block: Any) -> object:
    if not block.mode and (trace := current_trace()).real:
        trace.observe("inference_mode")  # It decides whether the block's tensors are real calls.
    return _ENTER_INFERENCE(block)


def _exit_autocast(*args: Any) -> object:
    answer = _EXIT_AUTOCAST(*args)
    if real := current_trace().real:
        real.leave_autocast()
    return answer


HOOKS: list[Hook] = [
    (torch.inference_mode, "__enter__", _enter_inference),
    (torch.autocast, "__exit__", _exit_autocast),
    (torch, "from_dlpack", _from_dlpack),
    *map(_controlling_streams, ("current_stream", "set_stream", "synchronize")),
    (torch.cuda, "is_current_stream_capturing", _is_capturing),
]


def _observing(fact: str) -> Callable[..., object]:
    def observe(*args: object) -> object:
        current_trace().observe(fact)
        return NotImplemented

    return observe


def _default_dtype() -> object:
    (trace := current_trace()).observe("settings")
    return trace.real.cutter.default_dtype if trace.real else NotImplemented


def redirects() -> dict[object, Callable[..., object]]:
    """Returns handlers for torch's built-ins, which run before its parser can pin their sizes."""
    rules = ((name, rule, vars(torch).get(name)) for name, rule in OPERATIONS.items())
    return {
        **{each[2]: or_real(*each) for each in rules if isinstance(each[2], BuiltinFunctionType)},
        torch.Size: Size,
        torch.is_grad_enabled: _observing("grad_enabled"),
        torch.is_inference_mode_enabled: _observing("inference_mode"),
        torch.is_autocast_enabled: _observing("autocast"),
        torch.get_autocast_dtype: _observing("autocast"),
        torch.get_autocast_gpu_dtype: _observing("autocast"),
        **dict.fromkeys(torch_api.SETTING_GETTERS, _observing("settings")),
        torch.get_default_dtype: _default_dtype,
    }
