"""The native form of an autograd.Function: a class whose forward and backward are jit functions.

Its node is torch's own, so saved tensors, hooks and checkpoints behave as they do in eager.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch

from ..compat import torch_autograd
from ..compat.torch_autograd import Methods
from ..shim.loader import native


class Jit(Hashable, Protocol):
    """Makes a jit function with certain options."""

    def __call__(self, wrapper: Callable[..., object], name: str, /) -> Any: ...


class NativeNode(NamedTuple):
    methods: Methods  # Those that it was made from.
    apply: Callable[..., object]
    functions: tuple[Any, ...]


# All jit functions with the same options share a node, as all the layers of a model should.
_nodes = weakref.WeakKeyDictionary[type, dict[Jit, NativeNode]]()


def node_for(kind: type[torch.autograd.Function], methods: Methods, jit: Jit) -> NativeNode:
    nodes = _nodes.setdefault(kind, {})
    if jit not in nodes or nodes[jit].methods != methods:
        named = methods._asdict().items()
        jitted = Methods(*(each and jit(each, f"{kind.__name__}.{name}") for name, each in named))
        backward = native().as_method(jitted.backward)
        apply = torch_autograd.apply_of_copy(kind, jitted._replace(backward=backward), methods)
        nodes[jit] = NativeNode(methods, apply, (*filter(None, jitted),))
    return nodes[jit]
