"""An export's three forms, typed for tvm-ffi's metadata, for C++ and for Python."""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .manifest import OverloadFields, ResultType
from .names import FORMS


def common_type(a: ResultType, b: ResultType) -> ResultType:
    if isinstance(a, str) or isinstance(b, str) or (a[0], len(a)) != (b[0], len(b)):
        return a if a == b else "any"
    return (a[0], *map(common_type, a[1:], b[1:]))


class Typed(NamedTuple):
    """The parameters and the result type of one overload in one form."""

    names: list[str]
    parameters: tuple[str, ...]  # The kind of each; "optional" is a tensor or None.
    result: ResultType
    doc: str


class _Spelling(NamedTuple):
    schema: str
    cxx: str
    python: str


_KINDS = {
    "tensor": _Spelling("ffi.Tensor", "tvm::ffi::Tensor", "Tensor"),
    "int": _Spelling("int", "int64_t", "int"),
    "float": _Spelling("float", "double", "float"),
    "bool": _Spelling("bool", "bool", "bool"),
    "text": _Spelling("ffi.String", "tvm::ffi::String", "str"),
    "bytes": _Spelling("ffi.Bytes", "tvm::ffi::Bytes", "bytes"),
    "dtype": _Spelling("DataType", "::DLDataType", "Any"),
    "none": _Spelling("None", "tvm::ffi::Any", "None"),
    "optional": _Spelling("", "detail::OptionalTensor", "Tensor | None"),
    "resolved": _Spelling("ffi.Map", "Resolved", "Resolved"),
    "any": _Spelling("Any", "tvm::ffi::Any", "Any"),
}


def typed(overload: OverloadFields, suffix: str) -> Typed:
    names = [parameter["name"] for parameter in overload["parameters"]]
    kinds = tuple(parameter["kind"] for parameter in overload["parameters"])
    if suffix == "_resolve":
        return Typed(names, kinds, "resolved", overload["signature"])
    if suffix == "":
        return Typed(names, kinds, overload["result"], overload["signature"])
    outputs = ["optional" if t["optional"] else "tensor" for t in overload["result_tensors"]]
    names += [*(f"result{index}" for index in range(len(outputs))), "workspace"]
    return Typed(names, (*kinds, *outputs, "optional"), "none", overload["signature"])


def keywords(overloads: Sequence[OverloadFields], suffix: str) -> tuple[str | None, ...]:
    """Returns each position's keyword, or None where the overloads disagree about the name."""
    places = {place for each in overloads for place in enumerate(typed(each, suffix).names)}
    positions, names = Counter(at for at, _ in places), Counter(name for _, name in places)
    agreed = {at: name for at, name in places if positions[at] == names[name] == 1}
    return tuple(map(agreed.get, range(len(positions))))


def distinct(overloads: Sequence[OverloadFields], suffix: str) -> list[Typed]:
    """Returns the overloads in one form, merging those that a type system cannot tell apart."""
    merged: dict[tuple[str, ...], Typed] = {}
    for form in (typed(overload, suffix) for overload in overloads):
        key = tuple("tensor" if kind == "optional" else kind for kind in form.parameters)
        if first := merged.get(key):
            kinds = tuple(map(min, first.parameters, form.parameters))  # "optional" sorts first.
            result = common_type(first.result, form.result)
            form = Typed(first.names, kinds, result, f"{first.doc}\n{form.doc}")
        merged[key] = form
    return list(merged.values())


def forms(name: str, overloads: Sequence[OverloadFields]) -> dict[str, dict[str, str]]:
    """Returns, by symbol, what tvm-ffi's get_function_metadata and get_function_doc will give."""
    described = {}
    for suffix in FORMS:
        first, *others = distinct(overloads, suffix)
        schema: dict[str, object] = {"type": "ffi.Function"}
        if not others:  # A schema cannot describe several lists of arguments.
            schema["args"] = [_schema(kind) for kind in (first.result, *first.parameters)]
        signatures = [overload["signature"] for overload in overloads]
        metadata = {"type_schema": json.dumps(schema), "signatures": signatures}
        doc = "\n".join([_PURPOSES[suffix], *signatures])
        described[name + suffix] = {"metadata": json.dumps(metadata), "doc": doc}
    return described


_PURPOSES = {
    "": "Allocates its results.",
    "_into": "Takes each result tensor and the workspace after the parameters; allocates nothing.",
    "_resolve": "Gives the shapes and the workspace size for the _into form; needs no GPU.",
}


def _schema(kind: ResultType) -> dict[str, object]:
    if kind == "optional":
        return {"type": "Optional", "args": [_schema("tensor")]}
    if isinstance(kind, str):
        return {"type": _KINDS[kind].schema}
    if kind[0] == "dict":
        return {"type": "ffi.Map"}
    return {"type": "Tuple", "args": [_schema(item) for item in kind[1:]]}


def cxx_type(kind: ResultType) -> str:
    if isinstance(kind, str):
        return _KINDS[kind].cxx
    if kind[0] == "dict":
        return "tvm::ffi::Map<tvm::ffi::Any, tvm::ffi::Any>"
    if len(kind) == 1:
        return "tvm::ffi::Any"
    return f"tvm::ffi::Tuple<{', '.join(map(cxx_type, kind[1:]))}>"


def python_type(kind: ResultType) -> str:
    if isinstance(kind, str):
        return _KINDS[kind].python
    if kind[0] == "dict":
        return "dict[Any, Any]"
    if kind[0] == "list":
        return f"list[{python_type(functools.reduce(common_type, kind[1:] or ['any']))}]"
    return f"tuple[{', '.join(map(python_type, kind[1:])) or '()'}]"
