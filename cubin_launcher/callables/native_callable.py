"""The base of jit functions and exports: an entry, which hands some calls to an adapter."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import locks
from ..compat import torch_compiler
from ..pickling import NeverCopied
from ..shim.loader import native
from . import adapters

if TYPE_CHECKING:
    from ..shim.extension import Entry


def check_graphs(function: str, graphs: object) -> None:
    if not isinstance(graphs, bool):
        raise TypeError(
            f"{function}(): 'graphs' must be True or False, got {graphs!r}; the graphs are made "
            "as calls need them"
        )


class NativeCallable(NeverCopied):
    _graphs: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Once any instance has an `_entry`, the class calls that natively, except under Dynamo.
        if torch.compiler.is_dynamo_compiling():
            return adapters.call_under_torch_compile(self, args, kwargs)
        return self._entry(*args, **kwargs)

    def _make_entry(self) -> "Entry":
        raise NotImplementedError

    @locks.cached_property
    def _entry(self) -> "Entry":
        entry = self._make_entry()
        native().call_through_entry(type(self))
        return entry

    @locks.cached_property
    def _for_jax(self) -> Callable[..., object]:
        return adapters.adapt_to_jax(self)

    def _call_on_jax_arrays(self, /, *args: object, **kwargs: object) -> object:
        return self._for_jax(*args, **kwargs)


# The shim may ask for an entry after a graph break.
torch_compiler.keep_from_dynamo(vars(NativeCallable)["_entry"]._compute)
