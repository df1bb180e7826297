"""What jit functions and libraries' exports share: a native entry, which hands some calls to a
framework's adapter."""

from typing import Any

import torch

from .. import locks
from ..shim.loader import native
from . import adapters


def check_graphs(function: str, graphs: object) -> None:
    if not isinstance(graphs, bool):
        raise TypeError(
            f"{function}(): 'graphs' must be True or False, got {graphs!r}; the graphs are made "
            "as calls need them"
        )


class NativeCallable:
    _graphs: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Only the first call and torch.compile come here: `_entry` points the class's slot past it.
        if torch.compiler.is_dynamo_compiling():
            return adapters.call_under_torch_compile(self, args, kwargs)
        return self._entry(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> Any:
        return self  # As for a plain function.

    def _make_entry(self) -> Any:
        raise NotImplementedError

    @locks.cached_property
    def _entry(self) -> Any:
        entry = self._make_entry()
        native().call_through_entry(type(self))
        return entry

    @locks.cached_property
    def _for_jax(self) -> Any:
        return adapters.adapt_to_jax(self)

    def _call_on_jax_arrays(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._for_jax(*args, **kwargs)
