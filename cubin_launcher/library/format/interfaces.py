"""An export's three forms, typed for tvm-ffi's metadata, for C++ and for Python."""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .manifest import (
    ChoiceFields,
    OverloadFields,
    ParameterFields,
    ResultType,
    omissible_count,
    signatures_of,
)
from .names import FORMS, parameter_name


def common_type(a: ResultType, b: ResultType) -> ResultType:
    if isinstance(a, str) or isinstance(b, str) or (a[0], len(a)) != (b[0], len(b)):
        return a if a == b else "any"
    return (a[0], *map(common_type, a[1:], b[1:]))


class ParameterType(NamedTuple):
    kind: str  # A key of _KINDS. "optional" is a tensor or None.
    choices: tuple[ChoiceFields, ...] = ()
    has_default: bool = False

    @property
    def enum(self) -> str | None:
        """The name of its class in C++, if all its choices are members of one enum."""
        classes = {choice["label"].rpartition(".")[0] for choice in self.choices}
        is_enum = self.kind == "enum" and len(classes) == 1
        return parameter_name(classes.pop(), ()) if is_enum else None

    @property
    def cxx(self) -> str:
        as_parameter = {"tensor": "tvm::ffi::TensorView", "any": "tvm::ffi::AnyView"}
        kind = "any" if self.kind in ("enum", "none") else self.kind
        return (
            f"enum detail::enums::{self.enum}"
            if self.enum
            else as_parameter.get(kind) or _KINDS[kind].cxx
        )

    @property
    def python(self) -> str:
        if not self.choices or (self.kind, len(self.choices)) == ("bool", 2):
            return _KINDS[self.kind].python
        if any(choice["kind"] == "dtype" for choice in self.choices):
            return "Any"
        spellings = (spelling for choice in self.choices for spelling in choice["spellings"])
        has_members = any(choice["kind"] == "enum" for choice in self.choices)
        return "_enum.Enum | " * has_members + f"_typing.Literal[{', '.join(map(repr, spellings))}]"


def _type_of(parameter: ParameterFields) -> ParameterType:
    if choices := parameter.get("choices"):
        kind, *others = {choice["kind"] for choice in choices}
        return ParameterType("any" if others else kind, tuple(choices))
    return ParameterType("optional" if parameter.get("optional") else parameter["kind"])


def _either(a: ParameterType, b: ParameterType) -> ParameterType:
    """Merges two types that C++ cannot tell apart. "optional" sorts before "tensor"."""
    added = tuple(choice for choice in b.choices if choice not in a.choices)
    choices = a.choices + added if a.choices and b.choices else ()
    return ParameterType(min(a.kind, b.kind), choices)


class Typed(NamedTuple):
    """The parameters and the result type of one overload in one form."""

    names: list[str]
    parameters: tuple[ParameterType, ...]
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
    "enum": _Spelling("Any", "", ""),
    "resolved": _Spelling("ffi.Map", "Resolved", "Resolved"),
    "any": _Spelling("Any", "tvm::ffi::Any", "Any"),
}


def typed(overload: OverloadFields, suffix: str) -> Typed:
    names = [parameter["name"] for parameter in overload["parameters"]]
    kinds = tuple(map(_type_of, overload["parameters"]))
    if suffix == "_resolve":
        return Typed(names, kinds, "resolved", overload["signature"])
    if suffix == "":
        return Typed(names, kinds, overload["result"], overload["signature"])
    outputs = ["optional" if t["optional"] else "tensor" for t in overload["result_tensors"]]
    names += [*(f"result{index}" for index in range(len(outputs))), "workspace"]
    return Typed(
        names, (*kinds, *map(ParameterType, [*outputs, "optional"])), "none", overload["signature"]
    )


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
        key = tuple("" if p.kind in ("tensor", "optional") else p.cxx for p in form.parameters)
        if first := merged.get(key):
            kinds = tuple(map(_either, first.parameters, form.parameters))
            lines = dict.fromkeys([*first.doc.splitlines(), form.doc])
            result = common_type(first.result, form.result)
            form = Typed(first.names, kinds, result, "\n".join(lines))
        merged[key] = form
    required = len(overloads[0]["parameters"]) - omissible_count(overloads)
    if suffix == "_into" or not omissible_count(overloads):
        return list(merged.values())
    return [_with_defaults(form, required) for form in merged.values()]


def _with_defaults(form: Typed, required: int) -> Typed:
    marked = (each._replace(has_default=at >= required) for at, each in enumerate(form.parameters))
    return form._replace(parameters=tuple(marked))


def forms(name: str, overloads: Sequence[OverloadFields]) -> dict[str, dict[str, str]]:
    """Returns, by symbol, what tvm-ffi's get_function_metadata and get_function_doc will give."""
    described = {}
    for suffix in FORMS:
        first, *others = distinct(overloads, suffix)
        schema: dict[str, object] = {"type": "ffi.Function"}
        if not others:  # A schema cannot describe several lists of arguments.
            kinds = (parameter.kind for parameter in first.parameters)
            schema["args"] = [_schema(kind) for kind in (first.result, *kinds)]
        signatures = signatures_of(overloads)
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
