"""The fields of a library's manifest, as JSON holds them. docs/formats.md says what each means."""

from collections.abc import Sequence
from typing import TypedDict

from ...symbolic.formulas import Formula

# A kind such as "tensor"; "any" where plans differ; or a group's kind and then its items' types.
ResultType = str | tuple["ResultType", ...]


class _NamedParameter(TypedDict):
    name: str
    kind: str  # "tensor", "int" or "float".


class ParameterFields(_NamedParameter, total=False):
    dtype: str  # Only a tensor has this field and the next two.
    dlpack_dtype: int
    shape: list[int | str]  # Each size is fixed, or is the name of a Dim.
    dim: str | None  # Only an integer has this: the name of its Dim, or None if it has no range.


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


def written_parameters(overloads: Sequence[OverloadFields]) -> list[int]:
    """Returns the positions of the parameters that any plan of these overloads writes."""
    positions: set[int] = set()
    for overload in overloads:
        names = {name for target in overload["targets"].values() for name in target["writes"]}
        positions |= {at for at, each in enumerate(overload["parameters"]) if each["name"] in names}
    return sorted(positions)
