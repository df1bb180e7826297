"""The fields of a library's manifest, as JSON holds them. docs/formats.md says what each means."""

import itertools
from collections.abc import Sequence
from typing import TypedDict

from ...symbolic.formulas import Formula

# A kind such as "tensor"; "any" where plans differ; or a group's kind and then its items' types.
ResultType = str | tuple["ResultType", ...]


# How a call may give one value of a choice. A list holds the DLPack code of a dtype.
Spelling = bool | int | str | list[int] | None


class ChoiceFields(TypedDict):
    kind: str  # "none", "bool", "int", "text", "dtype" or "enum".
    label: str  # As Python code writes it.
    spellings: list[Spelling]


class RelationFields(TypedDict):
    place: Formula  # A size, a stride or an integer parameter.
    declared: str
    formula: Formula  # What it must equal.


class _NamedParameter(TypedDict):
    name: str
    kind: str  # "tensor", "int", "float" or "choice".


class ParameterFields(_NamedParameter, total=False):
    dtype: str  # Only a tensor has this field and the next two.
    dlpack_dtype: int
    shape: list[int | str]  # Each size is fixed, or is a key of the overload's "dims".
    dim: str | None  # Only an integer has this: the name of its Dim, or None if it has no range.
    # The rest are of format 2.
    strides: list[int | str]
    optional: bool
    absent: bool  # This overload serves the calls that pass None for the tensor.
    choices: list[ChoiceFields]
    chosen: int  # This overload serves the calls that pass that one of the choices.


class ResultFields(TypedDict):
    optional: bool
    dtypes: list[str]
    shape: list[Formula] | None


class AutotunedFields(TypedDict):
    tuned: bool
    chosen: list[dict[str, object]]
    configs: list[dict[str, object]]


class TargetFields(TypedDict):
    capability: int
    multiprocessors: dict[str, int]
    writes: list[str]
    distinct: list[tuple[int, int]]
    refuses: list[str]
    autotuned: dict[str, AutotunedFields]
    cubins: list[str]  # These three lists hold digests, which name parts of the archive.
    plans: list[str]
    dense_plans: list[str]


class _Relations(TypedDict, total=False):
    relations: list[RelationFields]  # Of format 2.


class OverloadFields(_Relations):
    signature: str
    dims: dict[str, dict[str, int]]
    parameters: list[ParameterFields]
    result: ResultType
    result_tensors: list[ResultFields]
    targets: dict[str, TargetFields]


class ExportFields(TypedDict):
    overloads: list[OverloadFields]
    forms: dict[str, dict[str, str]]


class CubinFields(TypedDict):
    file: str
    kernel: str
    arch: str
    bytes: int
    registers: int
    static_shared_bytes: int
    toolkit: int
    dynamic_shared_bytes: int | None


class Manifest(TypedDict):
    format: int
    name: str
    built_with: dict[str, str]
    archs: dict[str, dict[str, int | None]]
    exports: dict[str, ExportFields]
    cubins: dict[str, CubinFields]


def signatures_of(overloads: Sequence[OverloadFields]) -> list[str]:
    """The cases of one declared overload share a signature, which is listed once."""
    return [*dict.fromkeys(overload["signature"] for overload in overloads)]


def omissible_count(overloads: Sequence[OverloadFields]) -> int:
    """Returns how many of the last parameters a call may leave out. Export::AddOmitted agrees."""
    lists = [overload["parameters"] for overload in overloads]
    if len({len(parameters) for parameters in lists}) > 1:
        return 0
    are_optional = (all(p.get("optional") for p in alike) for alike in zip(*lists, strict=True))
    return len([*itertools.takewhile(bool, reversed([*are_optional]))])


def written_parameters(overloads: Sequence[OverloadFields]) -> list[int]:
    """Returns the positions of the parameters that any plan of these overloads writes."""
    positions: set[int] = set()
    for overload in overloads:
        names = {name for target in overload["targets"].values() for name in target["writes"]}
        positions |= {at for at, each in enumerate(overload["parameters"]) if each["name"] in names}
    return sorted(positions)
