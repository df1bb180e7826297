"""Torch's private names for autograd.Function, its context, and the other kinds of derivative."""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from .private_names import uses_private_names

# Every autograd.Function's apply is this method, or calls it.
APPLY = uses_private_names(lambda: torch._C._FunctionBase.apply)()
is_in_transform = uses_private_names(lambda: torch._C._are_functorch_transforms_active)()

Context = torch.autograd.function.FunctionCtx
# Reading one of these from a context checks versions and runs hooks, which may allow it only once.
UNPACKING = ("saved_tensors", "saved_variables")
DUAL_LEVEL = forward_ad, "_current_level"  # It is negative unless forward mode is on.

_FLAGS = ("clear_saved_tensors_on_access",)  # Torch's apply reads these from the class.


class Methods(NamedTuple):
    forward: Any
    setup_context: Any  # None if the forward takes the context.
    backward: Any


def methods_of(kind: type[Function], load: Callable[[object, str], Any]) -> Methods | None:
    """Takes a `getattr`. Returns None if torch calls the class's backward in an unusual way."""
    backwards = [f for name in ("backward", "vjp") if (f := load(kind, name)) is not Function.vjp]
    if len(backwards) != 1 or getattr(kind, "boxed_grads_call", False):
        return None
    setup = load(kind, "setup_context") if has_setup_context(kind) else None
    return Methods(load(kind, "forward"), setup, *backwards)


@uses_private_names
def apply_of_copy(kind: type[Function], methods: Methods) -> Callable[..., object]:
    """Returns APPLY for a class like `kind` with other methods. Its nodes are instances of those
    of `kind`, and they call the backward themselves, so that must bind as a method does."""
    members = {name: getattr(kind, name) for name in _FLAGS if hasattr(kind, name)}
    members |= {
        n: staticmethod(m) for n, m in methods._replace(backward=None)._asdict().items() if m
    }
    copy: Any = type(Function)(kind.__name__, (Function,), members)  # type: ignore[misc]
    plain = node_class(kind)
    own = {"__module__": plain.__module__, "apply": methods.backward}
    copy._backward_cls = type(plain.__name__, (plain,), own)
    return super(Function, copy).apply


@uses_private_names
def node_class(kind: type[Function]) -> type:
    return kind._backward_cls


def apply_for_real(kind: type[Function], /, *args: object, **kwargs: object) -> object:
    """Calls APPLY for this class."""
    return super(Function, kind).apply(*args, **kwargs)  # type: ignore[misc]


def is_native_apply(function: Any) -> bool:
    """Whether it is APPLY for some class. From torch 2.14 on, a class's apply is just that."""
    owner = function.__self__ if type(function) is types.BuiltinFunctionType else None
    return issubclass(type(owner), type(Function)) and function.__name__ == "apply"


def is_member_of_nodes(name: str) -> bool:
    """Whether the context that torch makes has this attribute, which a plain Context lacks."""
    return name == "_forward_cls" or hasattr(torch.autograd.function.BackwardCFunction, name)


@uses_private_names
def has_setup_context(kind: type[Function]) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(kind.setup_context))


@uses_private_names
def accumulates(tensor: Tensor) -> bool:
    """Whether a backward adds to its `grad`. Asking a stale view for `is_leaf` would raise."""
    return tensor.requires_grad and not tensor._is_view() and tensor.is_leaf


@uses_private_names
def keeping_versions(tensors: Sequence[Tensor]) -> Any:
    """Returns a context manager that, when it is left, puts back the present version counters."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))
