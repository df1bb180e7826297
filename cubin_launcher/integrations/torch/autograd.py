"""An operator's kernel for autograd. torch.library.register_autograd would cost microseconds in
every call, and refuses operators that write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...compat import torch_operators
from .schema import flatten

# From the arguments, the outputs and their gradients, to a gradient for each argument.
Differentiate = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Sequence[Any]]


def make_kernel(
    operator: Any,
    run: Callable[..., Any],
    check: Callable[[Sequence[Any]], None],
    differentiate: Differentiate,
) -> Callable[..., Any]:
    """`run` is what the operator does on real tensors, and `check` may refuse to record a call."""

    def below_autograd(keyset: Any, *args: Any) -> Any:
        if torch_operators.has_only_backend_below_autograd(keyset):
            return run(*args)
        return torch_operators.redispatch_below_autograd(operator, keyset, args)

    def forward(ctx: Any, call: tuple[Any, Sequence[Any]], *flat: Any) -> Any:
        keyset, args = call
        result = below_autograd(keyset, *args)
        outputs = result if isinstance(result, tuple) else (result,)
        ctx.lengths = [len(value) if isinstance(value, list) else None for value in args]
        ctx.others = [None if isinstance(value, (torch.Tensor, list)) else value for value in flat]
        tensors = [value if isinstance(value, torch.Tensor) else None for value in flat]
        ctx.save_for_backward(*tensors, *outputs)
        return result

    def backward(ctx: Any, *grads: Any) -> Any:
        saved = ctx.saved_tensors
        flat = iter([ours if x is None else x for x, ours in zip(saved, ctx.others, strict=False)])
        args = [
            head if length is None else [next(flat) for _ in range(length)]
            for length, head in zip(ctx.lengths, flat, strict=False)
        ]
        gradients = [None]
        found = differentiate(args, saved[len(ctx.others) :], grads)
        for length, gradient in zip(ctx.lengths, found, strict=True):
            items = [None] * length if length is not None and gradient is None else gradient
            gradients += [gradient] if length is None else [None, *items]
        return tuple(gradients)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(operator.name().partition("::")[2], (torch.autograd.Function,), methods)

    def kernel(keyset: Any, *args: Any) -> Any:
        if torch_operators.is_forward_mode_on() and any(map(_has_tangent, flatten(args))):
            raise NotImplementedError(f"{operator.name()} has no forward-mode derivative; use grad")
        if torch.is_grad_enabled() and torch_operators.any_requires_grad(*args):
            check(args)
            result = function.apply((keyset, args), *flatten(args))
            check(args)  # This call's trace may have shown more.
            return result
        return below_autograd(keyset, *args)

    return kernel


def _has_tangent(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and torch.autograd.forward_ad.unpack_dual(value).tangent is not None
