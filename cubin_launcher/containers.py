"""The one walk over nested containers.

What counts as a container depends on who looks at a value, so there are three walkers:
`sequences` here, `groups` in shim/objects.py for what the shim opens, and `kernel_arguments` in
lowering/triton_containers.py for what Triton opens.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

# A container's items, and a function that makes a container of the same kind from new items.
Opened = tuple[Iterable[object], Callable[[list[object]], object]]


class Walker:
    def __init__(self, open_container: Callable[[object], Opened | None]) -> None:
        """`open_container` takes a container apart, and returns None for any other value."""
        self._open = open_container

    def map(self, function: Callable[[Any], object], value: object, kind: type = object) -> Any:
        """A copy of `value` in which each leaf of type `kind` is replaced by `function(leaf)`."""
        if (opened := self._open(value)) is None:
            return function(value) if isinstance(value, kind) else value
        items, rebuild = opened
        return rebuild([self.map(function, item, kind) for item in items])

    def map_call(
        self,
        function: Callable[[Any], object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Applies `map` to the positional arguments of a call, and then to its keywords."""
        positional = tuple(self.map(function, value) for value in args)
        return positional, {name: self.map(function, value) for name, value in kwargs.items()}

    def leaves(self, value: object, kind: type = object) -> list[Any]:
        """The leaves of type `kind`, in the order in which `map` visits them."""
        if (opened := self._open(value)) is None:
            return [value] if isinstance(value, kind) else []
        return [leaf for item in opened[0] for leaf in self.leaves(item, kind)]


def _open_sequence(value: object) -> Opened | None:
    if isinstance(value, (tuple, list)):
        return value, getattr(value, "_make", value.__class__)
    return None


sequences = Walker(_open_sequence)
