"""What autograd does around a function that has its own backward, on traced tensors."""

from collections.abc import Callable
from typing import Any

import torch

from ...containers import sequences
from ..tensor import Gradient, alias, record_gradient, view_of
from ..trace import suspended


def without_grad(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with suspended():  # So that saving the mode does not count as the wrapper looking at it.
        mode = torch.no_grad()
        mode.__enter__()
    try:
        return function(*args, **kwargs)
    finally:
        with suspended():
            mode.__exit__(None, None, None)


def through_autograd(result: Any, inputs: Any, dirty: Any = (), constant: Any = ()) -> Any:
    """The outputs as autograd hands them back from a function that has its own backward."""
    tensors = sequences.leaves(inputs, torch.Tensor)
    recorded = any(x.requires_grad for x in tensors) and torch.is_grad_enabled()

    def wrap(output: Any) -> Any:
        if not isinstance(output, torch.Tensor):
            return output
        is_differentiable = output.is_floating_point() or output.is_complex()
        is_tracked = recorded and is_differentiable and all(output is not c for c in constant)
        if any(output is tensor for tensor in dirty):
            if is_tracked:
                record_gradient(output)
            return output
        wrapped = alias(output, view_of(output), detach=True)
        wrapped._history.gradient = Gradient.RECORDED if is_tracked else Gradient.NONE
        return wrapped

    if isinstance(result, (tuple, list)):
        return getattr(result, "_make", type(result))(map(wrap, result))
    return wrap(result)
