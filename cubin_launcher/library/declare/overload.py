"""One call of Library.add: a wrapper, its built-in arguments, and the parameters that are left."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...callables.function import check_wrapper, describe
from ...shim import objects
from ...specs import Dim, TensorSpec
from ...tracing.results import group_of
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
        return (
            f"{self.name}: {self.spec.name if isinstance(self.spec, Dim) else self.spec.__name__}"
        )


class _Hole:
    """Where a parameter goes among the wrapper's arguments."""

    def __init__(self, position: int) -> None:
        self.position = position


class Overload:
    def __init__(
        self, name: str, wrapper: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        check_wrapper("Library.add", wrapper)
        self.name, self._wrapper = name, wrapper
        self.parameters: list[Parameter] = []
        labels = labels_for(describe(wrapper)[1], len(args))
        self._args = [self._mark(*pair) for pair in zip(labels, args, strict=False)]
        self._kwargs = {key: self._mark(key, value) for key, value in kwargs.items()}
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
        """Whether this one plainly takes every call that `later` does."""

        def takes(ours: Any, theirs: Any) -> bool:
            is_number = theirs is int or isinstance(theirs, Dim)
            return bool(ours == theirs or (ours in (int, float) and is_number))

        specs = ([parameter.spec for parameter in each.parameters] for each in (self, later))
        return len(self.parameters) == len(later.parameters) and all(map(takes, *specs))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._wrapper

    def __call__(self, *values: Any) -> Any:
        def fill(item: Any) -> Any:
            if type(item) is _Hole:
                return values[item.position]
            group = group_of(item)
            return objects.make_group(group[0], [*map(fill, group[1])]) if group else item

        kwargs = {key: fill(item) for key, item in self._kwargs.items()}
        return self._wrapper(*map(fill, self._args), **kwargs)

    def _mark(self, label: str, value: Any) -> Any:
        if isinstance(value, (TensorSpec, Dim)) or value is int or value is float:
            taken = [parameter.name for parameter in self.parameters]
            self.parameters.append(Parameter(parameter_name(label, taken), value))
            return _Hole(len(taken))
        if hasattr(type(value), "__dlpack__") or value is bool or value is str:
            got = f"the type {value.__name__}" if isinstance(value, type) else "a real tensor"
            raise TypeError(
                f"Library.add({self.name!r}): '{label}' must be a TensorSpec, a Dim, int, float, "
                f"or a value to build in, got {got}; give a TensorSpec for a tensor, and add an "
                "export for each value of a flag"
            )
        if not (group := group_of(value)):
            return objects.plain_scalar(value)
        tag, items = group
        keys = objects.field_names(type(value))
        if isinstance(value, dict):
            keys = tuple(str(key) for key in value for _ in range(2))
        labels = [f"{label}_{key}" for key in (*keys, *range(len(keys), len(items)))]
        return objects.make_group(tag, [*map(self._mark, labels, items)])
