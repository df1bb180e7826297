"""One call of Library.add: a wrapper, its built-in arguments, and the parameters that are left."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ... import limits
from ...callables.function import check_wrapper, names_of
from ...shim import objects
from ...specs import Dim, DimExpression, TensorSpec, dims_in, text_of
from ...tracing.trace import call_wrapper
from ..format.names import labels_for, parameter_name
from .choices import Choices, is_choice_type, read_choices
from .solving import Solution

_Spec: TypeAlias = TensorSpec | Dim | DimExpression | Choices | type[int] | type[float]


class Parameter(NamedTuple):
    name: str
    spec: _Spec

    @property
    def dims(self) -> list[Dim]:
        if isinstance(self.spec, TensorSpec):
            return dims_in(*self.spec.shape, *self.spec.strides or ())
        return dims_in(self.spec) if isinstance(self.spec, (Dim, DimExpression)) else []

    def __str__(self) -> str:
        name, spec = self
        if isinstance(spec, TensorSpec):
            text = f"{name}: {spec.dtype}[{', '.join(map(text_of, spec.shape))}]"
            text += (
                f" with strides [{', '.join(map(text_of, spec.strides))}]" if spec.strides else ""
            )
            return text + " or None" * spec.optional
        return f"{name}: {getattr(spec, '__name__', None) or getattr(spec, 'name', spec)}"


def is_parameter(value: object) -> bool:
    is_number = value is int or value is float
    return isinstance(value, (TensorSpec, Dim, DimExpression)) or is_number or is_choice_type(value)


class Overload:
    """The wrapper is traced for each of its `cases`, which are Overloads too."""

    def __init__(
        self,
        name: str,
        wrapper: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        is_warm_up: bool = False,
    ) -> None:
        """The arguments of a warm-up may hold real tensors, which are examples."""
        check_wrapper("Library.add", wrapper)
        self.name, self.__wrapped__, self.is_warm_up = name, wrapper, is_warm_up
        self._caller = f"{name}.compile()" if is_warm_up else f"Library.add({name!r})"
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
                    f"{self._caller}: Dims of one name must be equal, got "
                    f"{self.dims[dim.name]!r} and {dim!r}; rename one"
                )
        # By position: the index of each choice's value, and 0 for each tensor that is absent.
        self.case: dict[int, int] = {}

    def cases(self) -> list[Overload]:
        """Returns a copy for each way to fix the choices, and to pass or omit optional tensors."""
        ways: dict[int, Sequence[int | None]] = {}
        for position, (_, spec) in enumerate(self.parameters):
            if isinstance(spec, Choices):
                ways[position] = range(len(spec.options))
            elif isinstance(spec, TensorSpec) and spec.optional:
                ways[position] = (None, 0)
        if (count := math.prod(map(len, ways.values()))) > limits.MAX_CASES:
            raise ValueError(
                f"{self.name}: its choices and optional tensors may have at most "
                f"{limits.MAX_CASES} combinations, got {count}; build some in, or add an overload "
                "for each combination that is used"
            )
        made = [copy.copy(self) for _ in range(count)]
        for each, chosen in zip(made, itertools.product(*ways.values()), strict=True):
            each.case = {at: way for at, way in zip(ways, chosen, strict=True) if way is not None}
        return made

    def solution(self) -> Solution:
        specs = [None if at in self.case else spec for at, (_, spec) in enumerate(self.parameters)]
        return Solution(self.title, specs)

    @property
    def title(self) -> str:
        """The name and the case, for messages."""
        fixed = ", ".join(f"{self.parameters[at].name}={self._fixed(at)[1]}" for at in self.case)
        return f"{self.name}({fixed})" if fixed else self.name

    def _fixed(self, position: int) -> tuple[object, str]:
        if isinstance(spec := self.parameters[position].spec, Choices):
            value, fields = spec.options[self.case[position]]
            return value, fields["label"]
        return None, "None"

    def __str__(self) -> str:
        ranges = ", ".join(map(str, self.dims.values()))
        return f"{self.name}({', '.join(map(str, self.parameters))})" + f", {ranges}" * bool(ranges)

    def hides(self, later: Overload) -> bool:
        """Whether the parameters alone show that this overload takes every call of `later`."""

        def takes(ours: object, theirs: object) -> bool:
            is_number = theirs is int or isinstance(theirs, (Dim, DimExpression))
            return bool(ours == theirs or (ours in (int, float) and is_number))

        specs = ([parameter.spec for parameter in each.parameters] for each in (self, later))
        return len(self.parameters) == len(later.parameters) and all(map(takes, *specs))

    def __call__(self, *values: object) -> object:
        """Calls the wrapper with `values` in the places of the parameters."""
        args, kwargs = self.arguments(values)
        return call_wrapper(self.__wrapped__, *args, **kwargs)

    def arguments(self, values: Sequence[object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining = (self._fixed(at)[0] if at in self.case else x for at, x in enumerate(values))
        return objects.groups.map_call(
            lambda leaf: next(remaining) if is_parameter(leaf) else leaf, self.args, self.kwargs
        )

    def _find_parameters(self, label: str, value: Any) -> None:
        if is_parameter(value):
            if is_choice_type(value):
                value = read_choices(f"{self._caller}: '{label}'", value)
            taken = [parameter.name for parameter in self.parameters]
            self.parameters.append(Parameter(parameter_name(label, taken), value))
        elif (hasattr(type(value), "__dlpack__") and not self.is_warm_up) or value is str:
            got = f"the type {value.__name__}" if isinstance(value, type) else "a real tensor"
            raise TypeError(
                f"{self._caller}: '{label}' must be a TensorSpec, a Dim, int, float, "
                f"bool, a Literal, an enum or a value to build in, got {got}; give a TensorSpec "
                "for a tensor, and a Literal for text"
            )
        elif group := objects.group_of(value):
            keys = objects.field_names(type(value))
            if isinstance(value, dict):
                keys = tuple(str(key) for key in value for _ in range(2))
            for index, item in enumerate(group[1]):
                part = keys[index] if index < len(keys) else index
                self._find_parameters(f"{label}_{part}", item)
