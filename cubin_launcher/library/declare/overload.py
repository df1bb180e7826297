"""One call of Library.add: a wrapper, its built-in arguments, and the parameters that are left."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from ...callables.function import check_wrapper, names_of
from ...shim import objects
from ...specs import Dim, TensorSpec
from ...tracing.trace import call_wrapper
from ..format.names import labels_for, parameter_name


class Parameter(NamedTuple):
    name: str
    spec: TensorSpec | Dim | type[int] | type[float]

    @property
    def dims(self) -> list[Dim]:
        sizes = self.spec.shape if isinstance(self.spec, TensorSpec) else [self.spec]
        return [size for size in sizes if isinstance(size, Dim)]

    def __str__(self) -> str:
        if isinstance(self.spec, TensorSpec):
            sizes = ", ".join(str(getattr(size, "name", size)) for size in self.spec.shape)
            return f"{self.name}: {self.spec.dtype}[{sizes}]"
        kind = self.spec.name if isinstance(self.spec, Dim) else self.spec.__name__
        return f"{self.name}: {kind}"


def _is_parameter(value: object) -> TypeGuard[TensorSpec | Dim | type[int] | type[float]]:
    return isinstance(value, (TensorSpec, Dim)) or value is int or value is float


class Overload:
    def __init__(
        self, name: str, wrapper: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        check_wrapper("Library.add", wrapper)
        self.name, self.__wrapped__ = name, wrapper
        self.parameters: list[Parameter] = []
        labels = labels_for(names_of(wrapper)[1], len(args))
        for label, value in (*zip(labels, args, strict=False), *kwargs.items()):
            self._find_parameters(label, value)
        # Containers are copied, so that changing a list after Library.add leaves the export alone.
        self.args, self.kwargs = objects.groups.map_call(objects.plain_scalar, args, kwargs)
        self.dims: dict[str, Dim] = {}
        for dim in (dim for parameter in self.parameters for dim in parameter.dims):
            if self.dims.setdefault(dim.name, dim) != dim:
                raise ValueError(
                    f"Library.add({name!r}): Dims of one name must be equal, got "
                    f"{self.dims[dim.name]!r} and {dim!r}; rename one"
                )

    def __str__(self) -> str:
        ranges = ", ".join(map(str, self.dims.values()))
        return f"{self.name}({', '.join(map(str, self.parameters))})" + f", {ranges}" * bool(ranges)

    def hides(self, later: Overload) -> bool:
        """Whether the parameters alone show that this overload takes every call of `later`."""

        def takes(ours: object, theirs: object) -> bool:
            is_number = theirs is int or isinstance(theirs, Dim)
            return bool(ours == theirs or (ours in (int, float) and is_number))

        specs = ([parameter.spec for parameter in each.parameters] for each in (self, later))
        return len(self.parameters) == len(later.parameters) and all(map(takes, *specs))

    def __call__(self, *values: object) -> object:
        """Calls the wrapper with `values` in the places of the parameters."""
        remaining = iter(values)
        args, kwargs = objects.groups.map_call(
            lambda leaf: next(remaining) if _is_parameter(leaf) else leaf, self.args, self.kwargs
        )
        return call_wrapper(self.__wrapped__, *args, **kwargs)

    def _find_parameters(self, label: str, value: object) -> None:
        if _is_parameter(value):
            taken = [parameter.name for parameter in self.parameters]
            self.parameters.append(Parameter(parameter_name(label, taken), value))
        elif hasattr(type(value), "__dlpack__") or value is bool or value is str:
            got = f"the type {value.__name__}" if isinstance(value, type) else "a real tensor"
            raise TypeError(
                f"Library.add({self.name!r}): '{label}' must be a TensorSpec, a Dim, int, float, "
                f"or a value to build in, got {got}; give a TensorSpec for a tensor, and add an "
                "export for each value of a flag"
            )
        elif group := objects.group_of(value):
            keys = objects.field_names(type(value))
            if isinstance(value, dict):
                keys = tuple(str(key) for key in value for _ in range(2))
            for index, item in enumerate(group[1]):
                part = keys[index] if index < len(keys) else index
                self._find_parameters(f"{label}_{part}", item)
