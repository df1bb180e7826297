"""The native form of an autograd.Function: a class whose forward and backward are jit functions.

Its node is torch's own, so saved tensors, hooks and checkpoints behave as they do in eager.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch

from ..compat import torch_autograd
from ..compat.torch_autograd import Methods
from ..pickling import Reduced
from ..shim.loader import native


class Jit(Hashable, Protocol):
    """Makes a jit function with certain options."""

    def __call__(self, wrapper: Callable[..., object], name: str, /) -> Any: ...


class NativeNode(NamedTuple):
    methods: Methods  # Those that it was made from.
    apply: Callable[..., object]
    functions: tuple[Any, ...]


class _Nodes(dict[Jit, NativeNode]):
    """All jit functions with the same options share a node, as all the layers of a model should.
    A node refers to its class, so the table is kept with that, and is freed with it."""

    def __reduce__(self) -> Reduced:
        return type(None), ()  # A class that is pickled by value leaves it behind.


def _is_current(node: NativeNode, methods: Methods) -> bool:
    """A node that was frozen with one function must not keep another from being traced."""
    return node.methods == methods and not any(f._plan_cache.is_frozen for f in node.functions)


def node_for(kind: type[torch.autograd.Function], methods: Methods, jit: Jit) -> NativeNode:
    holder: Any = torch_autograd.node_class(kind)
    if (nodes := vars(holder).get("native_nodes")) is None:
        nodes = holder.native_nodes = _Nodes()
    if jit not in nodes or not _is_current(nodes[jit], methods):
        named = methods._asdict().items()
        jitted = Methods(*(each and jit(each, f"{kind.__name__}.{name}") for name, each in named))
        backward = native().as_method(jitted.backward)
        apply = torch_autograd.apply_of_copy(kind, jitted._replace(backward=backward))
        nodes[jit] = NativeNode(methods, apply, (*filter(None, jitted),))
    return nodes[jit]
