"""An operator's parameters: their types in torch's schema, and their place in a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...compat import torch_compiler
from ...containers import sequences
from ...library.format.manifest import ParameterFields
from ...library.format.names import labels_for, parameter_name
from ...shim import objects
from ...shim.arguments import plain_layout
from ...specs import TensorSpec
from ..plans import ExampleTensor

_SCALAR_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str", torch.dtype: "ScalarType"}
_SCALAR_TYPES[torch.SymInt] = "SymInt"
_NUMBER_TYPES = {"bool": bool, "SymInt": int, "float": float}


class Parameter(NamedTuple):
    name: str  # In the schema.
    type: str
    keyword: str | None = None  # Set if the wrapper takes it by name.
    container: Callable[[Any], object] = list  # Makes what the wrapper gets for a list.

    def accept(self, function: str, value: object) -> object:
        """Checks a value's type. Returns it as torch would pass it, in the example's container."""
        if self.type == "float" and isinstance(value, int):
            return float(value)
        found = type_of(value)
        is_empty_list = self.type.endswith("[]") and isinstance(value, (list, tuple)) and not value
        is_allowed = self.type.endswith("?") and (value is None or self.type == f"{found}?")
        if not (found == self.type or is_allowed or is_empty_list):
            raise TypeError(
                f"{function}(): '{self.name}' must be {self.type}, as in the operator's example, "
                f"got {found or value.__class__.__name__}; register another operator for this call"
            )
        return self.container(value) if self.type.endswith("[]") else value

    def as_declared(self, value: object) -> object:
        """Returns a value that torch has accepted, with each number converted as torch did."""
        if (plain := _NUMBER_TYPES.get(self.type.removesuffix("[]"))) is None:
            return value
        return sequences.map(
            lambda x: x if isinstance(x, torch.types.py_sym_types) else plain(x), value
        )


def type_of(value: object) -> str | None:
    if isinstance(value, (torch.Tensor, TensorSpec)):
        return "Tensor"
    if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        kinds = {type_of(item) for item in value} or {"SymInt"}
        return f"{kinds.pop()}[]" if kinds in ({"Tensor"}, {"SymInt"}, {"float"}) else None
    return "Tensor?" if value is None else _SCALAR_TYPES.get(value.__class__)


def from_example(example: object, names: Sequence[str]) -> tuple[list[Parameter], list[object]]:
    """Returns the parameters and their values. A dict at the example's end holds its keywords."""
    if not isinstance(example, (tuple, list)):
        raise TypeError(
            "to_torch(): 'example' must be a tuple of the function's arguments, got "
            f"{type(example).__name__}; tensors may be TensorSpecs"
        )
    args = list(example)
    kwargs = args.pop() if args and type(args[-1]) is dict else {}
    labels = labels_for(names, len(args))
    given = [(label, None, value) for label, value in zip(labels, args, strict=False)]
    parameters: list[Parameter] = []
    values = []
    for label, keyword, value in given + [(key, key, value) for key, value in kwargs.items()]:
        values.append(value := objects.plain_scalar(value))
        if (
            kind := "Tensor?" if getattr(value, "optional", None) is True else type_of(value)
        ) is None:
            raise TypeError(
                f"to_torch(): '{label}' must be a tensor, None, a number, text, a dtype, or a list "
                f"of tensors or numbers, got {type(value).__name__}; bind it with functools.partial"
            )
        is_usable = label.isidentifier() and label.isascii()
        name = label if is_usable else parameter_name(label, [p.name for p in parameters])
        parameters.append(Parameter(name, kind, keyword, value.__class__))
    return parameters, values


def from_manifest(function: str, alike: Sequence[ParameterFields]) -> Parameter:
    """Returns the parameter that serves one position of all overloads of an export."""
    name, kind = alike[0]["name"], alike[0]["kind"]
    if kind != "choice":
        mark = "?" * any("optional" in each for each in alike)
        return Parameter(name, {"tensor": "Tensor", "int": "SymInt", "float": "float"}[kind] + mark)
    values = [choice["spellings"][0] for each in alike for choice in each["choices"]]
    types = {type_of(value) for value in values if value is not None} or {"str"}
    if len(types) > 1:
        raise TypeError(
            f"to_torch(): the values of '{name}' of {function} must be of one type or None, got "
            f"{[*dict.fromkeys(values)]}; export them under other names"
        )
    return Parameter(name, f"{types.pop()}" + "?" * (None in values))


def schema_text(parameters: Sequence[Parameter], written: Collection[int], outputs: int) -> str:
    declared = [
        f"{p.type.replace('Tensor', f'Tensor(a{i}!)') if i in written else p.type} {p.name}"
        for i, p in enumerate(parameters)
    ]
    returns = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    return f"({', '.join(declared)}) -> {returns}"


def flatten(args: Sequence[object]) -> list[Any]:
    """Returns the flat arguments, in which each list is followed by its items."""
    flat = []
    for value in args:
        flat.append(value)
        if isinstance(value, (list, tuple)):
            flat.extend(value)
    return flat


def tensors_among(args: Sequence[object]) -> list[torch.Tensor]:
    return [value for value in flatten(args) if isinstance(value, torch.Tensor)]


def unflatten(flat: Sequence[object], like: Sequence[object]) -> list[object]:
    """Undoes `flatten(like)`, in whose result some tensors may have been replaced."""
    items = iter(flat)
    return [
        [next(items) for _ in value] if isinstance(value, (list, tuple)) else item
        for value, item in zip(like, items, strict=False)
    ]


def positions_in(args: Sequence[object]) -> list[int]:
    """Returns the position of each flat argument's parameter."""
    return [position for position, value in enumerate(args) for _ in flatten([value])]


def map_tensors(function: Callable[[Any], object], args: Sequence[object]) -> list[Any]:
    """Replaces each tensor among an operator's arguments by `function(tensor)`. Whatever is not a
    plain value or a list counts as a tensor, so that TensorRT's objects do too."""

    def visit(value: object) -> object:
        return value if value is None or value.__class__ in _SCALAR_TYPES else function(value)

    return list(sequences.map(visit, args))


def spec_of(tensor: torch.Tensor | TensorSpec) -> TensorSpec:
    return TensorSpec([*map(torch_compiler.hint, tensor.shape)], tensor.dtype)


def with_plain_sizes(
    flat: Sequence[object], chosen: Mapping[Any, int] | None = None
) -> list[object]:
    """Returns ExampleTensors and plain numbers. `chosen` overrides the examples of symbols."""
    made: dict[int, ExampleTensor] = {}
    hint = functools.partial(torch_compiler.hint, chosen=chosen)

    def plain(value: object) -> object:
        if isinstance(value, TensorSpec):
            return ExampleTensor(getattr(torch, value.dtype), *plain_layout(value))
        if not isinstance(value, torch.Tensor):
            return hint(value)
        shape, strides = (tuple(map(hint, extents)) for extents in (value.shape, value.stride()))
        example = ExampleTensor(value.dtype, shape, strides)
        return example if value.is_meta else made.setdefault(id(value), example)

    return [plain(value) for value in flat]
