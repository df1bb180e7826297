"""The fields of a library's manifest, as JSON holds them. docs/formats.md says what each means."""

from collections.abc import Sequence
from typing import Any, TypedDict

from ...symbolic.formulas import Formula

# A result's type: the kind of a leaf, "any" where plans differ, or a group's kind and its items.
ResultType = str | tuple[Any, ...]


class _NamedParameter(TypedDict):
    name: str
    kind: str  # "tensor", "int" or "float".


class ParameterFields(_NamedParameter, total=False):
    dtype: str  # These three are a tensor's.
    dlpack_dtype: int
    shape: list[int | str]  # Each size is fixed, or is the name of a Dim.
    dim: str | None  # An integer's.


class ResultFields(TypedDict):
    optional: bool
    dtypes: list[str]
    shape: list[Formula] | None


class TargetFields(TypedDict):
    capability: int
    multiprocessors: dict[str, int]
    writes: list[str]
    distinct: list[tuple[int, int]]
    refuses: list[str]
    autotuned: dict[str, dict[str, Any]]
    cubins: list[str]  # Like the plans, each is named by its digest.
    plans: list[str]
    dense_plans: list[str]


class OverloadFields(TypedDict):
    signature: str
    dims: dict[str, dict[str, int]]
    parameters: list[ParameterFields]
    result: ResultType
    result_tensors: list[ResultFields]
    targets: dict[str, TargetFields]


class ExportFields(TypedDict):
    overloads: list[OverloadFields]
    forms: dict[str, dict[str, str]]


class Manifest(TypedDict):
    format: int
    name: str
    built_with: dict[str, str]
    archs: dict[str, dict[str, int | None]]
    exports: dict[str, ExportFields]
    cubins: dict[str, dict[str, Any]]


def written_parameters(overloads: Sequence[OverloadFields]) -> list[int]:
    """The positions of those that any plan of an export writes."""
    return sorted(
        {
            position
            for overload in overloads
            for position, parameter in enumerate(overload["parameters"])
            for target in overload["targets"].values()
            if parameter["name"] in target["writes"]
        }
    )
