"""An operator's kernel for autograd. It replaces torch.library.register_autograd, which costs
microseconds in every call and refuses operators that write an input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ...compat import torch_operators
from .schema import flatten

# Takes the arguments, the outputs and their gradients, and returns a gradient for each argument.
Differentiate = Callable[
    [Sequence[object], Sequence[torch.Tensor], Sequence[torch.Tensor]], Sequence[Any]
]


def make_kernel(
    operator: Any,
    run: Callable[..., object],
    check: Callable[[Sequence[object]], None],
    differentiate: Differentiate,
) -> Callable[..., object]:
    """`run` runs the operator on real tensors. `check` raises if autograd must not record it."""

    def below_autograd(keyset: torch.DispatchKeySet, *args: object) -> object:
        if torch_operators.has_only_backend_below_autograd(keyset):
            return run(*args)
        return torch_operators.redispatch_below_autograd(operator, keyset, args)

    def forward(
        ctx: Any, call: tuple[torch.DispatchKeySet, Sequence[object]], *flat: object
    ) -> object:
        keyset, args = call
        result = below_autograd(keyset, *args)
        outputs = result if isinstance(result, tuple) else (result,)
        ctx.lengths = [len(value) if isinstance(value, list) else None for value in args]
        ctx.others = [None if isinstance(value, (torch.Tensor, list)) else value for value in flat]
        tensors = [value if isinstance(value, torch.Tensor) else None for value in flat]
        ctx.save_for_backward(*tensors, *outputs)
        return result

    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[object, ...]:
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

    def kernel(keyset: torch.DispatchKeySet, *args: object) -> object:
        if torch_operators.is_forward_mode_on() and any(map(_has_tangent, flatten(args))):
            raise NotImplementedError(f"{operator.name()} has no forward-mode derivative; use grad")
        if torch.is_grad_enabled() and torch_operators.any_requires_grad(*args):
            check(args)
            result = function.apply((keyset, args), *flatten(args))
            check(args)  # If this call was traced, more is now known about the wrapper.
            return result
        return below_autograd(keyset, *args)

    return kernel


def _has_tangent(value: object) -> bool:
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
