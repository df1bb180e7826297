"""cl.untraced: a helper that a jitted function really calls, each time."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from ..pickling import public
from ..symbolic.scope import refuse
from ..tracing.trace import active_trace

_P = ParamSpec("_P")
_R = TypeVar("_R")


@public
def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a function that a jitted one is to really call, each time, with real tensors.

    Anywhere else it is called as before. A strict caller raises TraceError for it.
    """
    if not callable(function) or isinstance(function, (type, torch.nn.Module)):
        raise TypeError(
            f"untraced(): expected a function, got {type(function).__name__}; mark a function "
            "that calls it, or a module's forward"
        )
    is_made_in_trace = active_trace() is not None

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if torch.compiler.is_dynamo_compiling() or (trace := active_trace()) is None:
            return function(*args, **kwargs)
        if trace.real is None:
            raise refuse(
                f"{call.__name__}() is marked with cl.untraced, and so needs a real call",
                "call it outside the jitted function",
            )
        if not is_made_in_trace:
            trace.outside.adopt(function)
        return trace.real.call(function, args, kwargs)

    return call
