"""A library's exports as the nodes of an inference engine, in a shared library of their own."""

import json
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import dtypes
from ...errors import CompileError
from .manifest import Manifest, written_parameters


@dataclass(frozen=True)
class Engine:
    """`name` is that of the build's option, and of its adapter in csrc/engines/."""

    name: str
    title: str
    header: str
    subfolders: tuple[str, ...]  # Where packages put the header, under an include folder.
    source: str  # Of the header, for the user.
    symbols: tuple[str, ...]
    dtypes: Mapping[str, int]  # The engine's number for each that it has.
    max_rank: int | None = None  # Set if it must know shapes as formulas, before it has sizes.

    def file_name(self, library: str) -> str:
        return f"lib{library}_{self.name}.so"

    def find_headers(self, given: bool | str | os.PathLike[str]) -> Path:
        """`given` is True to search the system, or the folder, or that of an installation."""
        if not isinstance(given, (bool, str, os.PathLike)):
            raise TypeError(f"'{self.name}' must be True or the headers' folder, got {given!r}")
        variable = f"{self.name.upper()}_INCLUDE_DIR"
        named = os.environ.get(variable) if isinstance(given, bool) else given
        prefixes = [os.environ.get("CONDA_PREFIX", sys.prefix), sys.prefix, "/usr/local", "/usr"]
        roots = [Path(root).expanduser() for root in dict.fromkeys([named] if named else prefixes)]
        for root in roots:
            for folder in (root / a / b for a in ("", "include") for b in ("", *self.subfolders)):
                if (folder / self.header).is_file():
                    return folder.absolute()
        raise CompileError(
            f"a library for {self.title} needs {self.header}, which is not under "
            f"{', '.join(map(str, roots))}; get it from {self.source}, and give its folder as "
            f"{self.name}= or in ${variable}"
        )


_ONNX_DTYPES = """
    undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64
    unsupported unsupported bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
"""

ONNXRUNTIME = Engine(
    name="onnxruntime",
    title="ONNX Runtime",
    header="onnxruntime_c_api.h",
    subfolders=("onnxruntime", "onnxruntime/core/session"),
    source="conda-forge's onnxruntime-cpp, Debian's libonnxruntime-dev or a release's archive",
    symbols=("RegisterCustomOps",),
    dtypes={name: i for i, name in enumerate(_ONNX_DTYPES.split()) if name in dtypes.BY_NAME},
)

_TENSORRT_DTYPES = "float32 float16 int8 int32 bool uint8 float8_e4m3fn bfloat16 int64"

TENSORRT = Engine(
    name="tensorrt",
    title="TensorRT",
    header="NvInferRuntime.h",
    subfolders=(f"{platform.machine()}-linux-gnu",),
    source="the SDK of your major version of TensorRT, or github.com/NVIDIA/TensorRT",
    symbols=("getCreators", "setLoggerFinder"),
    dtypes={name: number for number, name in enumerate(_TENSORRT_DTYPES.split())},
    max_rank=8,
)

ENGINES = (ONNXRUNTIME, TENSORRT)


def domain_of(library: str) -> str:
    return f"cubin_launcher.{library}"


def describe_nodes(engine: Engine, manifest: Manifest, digest: str) -> bytes:
    """What csrc/engines/node.cc reads. Raises ValueError for an export that cannot be a node."""
    types = [
        node_type | {"export": index}
        for index, (name, export) in enumerate(manifest["exports"].items())
        for node_type in _node_types(engine, name, export)
    ]
    name = manifest["name"]
    return json.dumps(
        {"name": name, "domain": domain_of(name), "digest": digest, "types": types}
    ).encode()


def _shapes(overload: Mapping[str, Any], written: Sequence[int]) -> dict[str, list[Any]]:
    """Those of the inputs as declared, and those of the outputs as formulas or None."""
    parameters = overload["parameters"]
    copies = [
        [["size", at, axis] for axis in range(len(parameters[at]["shape"]))] for at in written
    ]
    return {
        "inputs": [parameter["shape"] for parameter in parameters if "shape" in parameter],
        "outputs": [result["shape"] for result in overload["result_tensors"]] + copies,
    }


def _node_types(engine: Engine, name: str, export: Mapping[str, Any]) -> list[dict[str, Any]]:
    def refuse(need: str, got: str, remedy: str) -> ValueError:
        return ValueError(f"for {engine.title}, {name}() must {need}, got {got}; {remedy}")

    def tensors(names: tuple[str, ...]) -> list[dict[str, int]]:
        if missing := [dtype for dtype in names if dtype not in engine.dtypes]:
            raise refuse("use dtypes that the engine has", missing[0], "view it as integers")
        return [
            {"dtype": dtypes.BY_NAME[dtype].packed, "engine_dtype": engine.dtypes[dtype]}
            for dtype in names
        ]

    written, forms = written_parameters(export["overloads"]), set()
    shapes_for: dict[tuple[str, ...], list[Any]] = {}
    outputs_for: dict[tuple[str, ...], tuple[str, ...]] = {}
    for overload in export["overloads"]:
        parameters, results = overload["parameters"], overload["result_tensors"]
        forms.add(
            (*("" if "dtype" in p else p["name"] + p["kind"] for p in parameters), len(results))
        )
        if len(forms) > 1:
            raise refuse(
                "have overloads with the same parameters and as many results",
                overload["signature"],
                "export that one under another name",
            )
        inputs = tuple(parameter["dtype"] for parameter in parameters if "dtype" in parameter)
        outputs = tuple(dtype for result in results for dtype in result["dtypes"])
        outputs += tuple(parameters[position]["dtype"] for position in written)
        if not inputs or not outputs:
            raise refuse(
                "take a tensor, and return or write one", overload["signature"], "leave it out"
            )
        if outputs_for.setdefault(inputs, outputs) != outputs or len(outputs) > len(results) + len(
            written
        ):
            raise refuse(
                "have result dtypes that follow from its inputs'",
                f"several for {', '.join(inputs)}",
                "add an export for each",
            )
        shapes_for.setdefault(inputs, []).append(shapes := _shapes(overload, written))
        every = shapes["inputs"] + shapes["outputs"]
        if engine.max_rank and any(s is None or len(s) > engine.max_rank for s in every):
            raise refuse(
                "have results whose shapes are sums, products and quotients of its inputs' sizes, "
                f"and ranks up to {engine.max_rank}",
                overload["signature"],
                "leave that result out, or narrow the Dims",
            )
    parameters = [
        {"name": p["name"], "kind": p["kind"]} for p in export["overloads"][0]["parameters"]
    ]
    return [
        {
            "parameters": parameters,
            "inputs": tensors(a),
            "outputs": tensors(b),
            "written": written,
            "shapes": shapes_for[a],
        }
        for a, b in outputs_for.items()
    ]
