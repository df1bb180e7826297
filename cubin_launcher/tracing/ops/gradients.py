"""What autograd does around a function that has its own backward, on traced tensors."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from ...compat import torch_autograd
from ...containers import sequences
from ...outside import attributes, getters, trust
from ...outside.state import State
from ...outside.trust import Trust
from ..tensor import (
    Gradient,
    TracedTensor,
    alias,
    is_dormant,
    mark_changed,
    record_gradient,
    traced,
    view_of,
)
from ..trace import active_trace, current_trace, suspended


def without_grad(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with suspended():  # Saving the mode must not count as the wrapper reading it.
        mode = torch.no_grad()
        mode.__enter__()
    try:
        return function(*args, **kwargs)
    finally:
        with suspended():
            mode.__exit__(None, None, None)


def through_autograd(
    result: object, inputs: object, dirty: Sequence[Tensor] = (), constant: Sequence[Tensor] = ()
) -> object:
    """Returns the outputs as autograd hands them back from a function with its own backward."""
    tensors = sequences.leaves(inputs, Tensor)
    recorded = any(x.requires_grad for x in tensors) and torch.is_grad_enabled()

    def wrap(output: object) -> object:
        if not isinstance(output, Tensor):
            return output
        is_real = is_dormant(output) or not isinstance(output, TracedTensor)
        if is_real and not recorded and not any(output is x for x in tensors):
            return output  # No plan may be able to take it, and eager gives the same object.
        is_differentiable = output.is_floating_point() or output.is_complex()
        is_tracked = recorded and is_differentiable and all(output is not c for c in constant)
        if any(output is tensor for tensor in dirty):
            if is_tracked:
                record_gradient(output)
            return output
        if current_trace().real and not recorded:  # Torch detaches no more than it must.
            is_input = any(output is x for x in tensors)
            if not output.requires_grad:
                return alias(output, view_of(output)) if is_input else output
            if traced(output)._has_base and not (is_input or torch.is_grad_enabled()):
                return output
        wrapped = alias(output, view_of(output), detach=True)
        wrapped._history.gradient = Gradient.RECORDED if is_tracked else Gradient.NONE
        return wrapped

    if isinstance(result, (tuple, list)):
        return getattr(result, "_make", type(result))(map(wrap, result))
    return wrap(result)


def apply_function(function: type[Function], /, *args: object, **kwargs: object) -> object:
    """Replaces autograd.Function.apply during a trace."""
    trace, given = current_trace(), _tensors_among((*args, *kwargs.values()))
    if trace.real and trace.real.is_for_autograd(given):
        return _apply_really(function, args, kwargs)
    with imitating_autograd(given):
        return _apply(function, args, kwargs)


def _tensors_among(inputs: Sequence[object]) -> list[Tensor]:
    """A Function's node knows nothing of a tensor that is in a list or a tuple."""
    return [value for value in inputs if isinstance(value, Tensor)]


def _apply_really(
    function: type[Function], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Has torch record the call, with a forward and a backward that are native if they can be."""
    trace, name = current_trace(), f"{function.__name__}.apply"
    state, real = trace.outside, trace.real
    methods = None
    # Torch's own, such as a checkpoint's, launch nothing and would gain nothing.
    if (
        state.find(function)
        and trust.of(function.forward) is not Trust.LIBRARY
        and not real.is_finishing
    ):
        methods = torch_autograd.methods_of(function, functools.partial(_load_method, state))
    if methods and methods.setup_context:
        args, kwargs = _with_defaults(methods.forward, args, kwargs)
    if methods is None or kwargs:
        return real.call(torch_autograd.apply_for_real, (function, *args), kwargs, name=name)
    getters.ask(state, torch_autograd.is_in_transform, ())  # Torch would go another way there.
    return real.call(real.cutter.runner.native_apply(function, methods), args, {}, name=name)


def _load_method(state: State, function: object, name: str) -> object:
    """Guards by identity, since a node calls this very function and not just one with its code."""
    method = attributes.load(state, function, name)
    if known := state.find(getattr(method, "__func__", method)):
        state.expect_identity(known.access)
    return method


def _with_defaults(
    forward: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    bound = inspect.signature(forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args, bound.kwargs


@contextlib.contextmanager
def imitating_autograd(given: Sequence[object]) -> Iterator[None]:
    """Notes, if autograd would record a call with these arguments, that no stage may end in it."""
    trace = current_trace()
    count = bool(trace.real and trace.real.would_record(given))
    trace.imitates_autograd += count
    try:
        yield
    finally:
        trace.imitates_autograd -= count


class _Context(torch_autograd.Context):
    """The context of a forward that is traced straight through."""

    __module__ = torch_autograd.Context.__module__  # So a real call can be given a copy.
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def __getattr__(self, name: str) -> NoReturn:
        trace = active_trace()
        if trace and trace.real and torch_autograd.is_member_of_nodes(name):
            raise trace.real.cutter.refuse_gradients(f"ctx.{name} needs a node of autograd's")
        raise AttributeError(f"the context has no attribute {name!r}")


def _apply(function: type[Function], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    state = current_trace().outside
    forward = attributes.load(state, function, "forward")
    if torch_autograd.has_setup_context(function):
        args, kwargs = _with_defaults(forward, args, kwargs)
    inputs = [*args, *kwargs.values()]
    needs = tuple(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    context = _Context(needs)
    if torch_autograd.has_setup_context(function):
        result = without_grad(state.call, forward, *args, **kwargs)
        without_grad(
            state.call, attributes.load(state, function, "setup_context"), context, args, result
        )
    else:
        result = without_grad(state.call, forward, context, *args, **kwargs)
    for tensor in context.dirty_tensors:
        mark_changed(tensor)
    result = tuple(result) if isinstance(result, tuple) else result
    return through_autograd(
        result, _tensors_among(inputs), context.dirty_tensors, context.non_differentiable
    )
