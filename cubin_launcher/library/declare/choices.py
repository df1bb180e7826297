"""Parameters that take one of a few values: `bool`, a `Literal` or an enum."""

from __future__ import annotations

import enum
import typing
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ... import dtypes
from ..format.manifest import ChoiceFields, Spelling


class Choice(NamedTuple):
    value: object  # What the wrapper gets.
    fields: ChoiceFields


@dataclass(frozen=True)
class Choices:
    options: tuple[Choice, ...]

    def __str__(self) -> str:
        labels = [choice.fields["label"] for choice in self.options]
        return "bool" if labels == ["False", "True"] else f"Literal[{', '.join(labels)}]"


def is_choice_type(value: object) -> bool:
    is_enum = isinstance(value, type) and issubclass(value, enum.Enum)
    return value is bool or is_enum or typing.get_origin(value) is typing.Literal


def read_choices(subject: str, declared: typing.Any) -> Choices:
    values = (False, True) if declared is bool else typing.get_args(declared) or (*declared,)
    if not values:
        raise ValueError(f"{subject} must have a value to choose, got {declared!r}; add one")
    options = [Choice(value, _fields(subject, value)) for value in values]
    for at, (_, later) in enumerate(options):
        for _, earlier in options[:at]:
            if shared := [each for each in later["spellings"] if each in earlier["spellings"]]:
                raise ValueError(
                    f"{subject} must have values that a C++ caller can tell apart, got "
                    f"{earlier['label']} and {later['label']}, which are both {shared[0]!r}; "
                    "leave one out, with a Literal"
                )
    return Choices(tuple(options))


def _fields(subject: str, value: object) -> ChoiceFields:
    spellings: list[Spelling]
    if isinstance(value, enum.Enum):
        spellings = [value.name]
        if _kind_of(value.value) in ("int", "text") and value.value != value.name:
            spellings.insert(0 if isinstance(value, int) else 1, value.value)
        label = f"{type(value).__name__}.{value.name}"
        return {"kind": "enum", "label": label, "spellings": spellings}
    if isinstance(value, torch.dtype) and (dtype := dtypes.BY_NAME.get(dtypes.name_of(value))):
        return {"kind": "dtype", "label": str(value), "spellings": [dtype.name, [dtype.packed]]}
    if (kind := _kind_of(value)) is None:
        raise TypeError(
            f"{subject} must list None, bools, 64-bit integers, text, dtypes or members of an "
            f"enum, got {value!r}; build it in, and add an export for each value"
        )
    return {"kind": kind, "label": repr(value), "spellings": [typing.cast("Spelling", value)]}


def _kind_of(value: object) -> str | None:
    if type(value) is int:
        return "int" if -(2**63) <= value < 2**63 else None
    return {type(None): "none", bool: "bool", str: "text"}.get(type(value))
