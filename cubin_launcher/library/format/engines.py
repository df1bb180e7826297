"""A library's exports as the nodes of an inference engine, in a shared library of their own."""

import json
import os
import platform
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ... import dtypes
from ...errors import CompileError
from .manifest import ExportFields, Manifest, ParameterFields, written_parameters


@dataclass(frozen=True)
class Engine:
    name: str  # It names the option of Library.build, and the adapter in csrc/engines/.
    title: str
    header: str
    subfolders: tuple[str, ...]  # Where packages put the header, under an include folder.
    source: str  # Where the user can get the header.
    symbols: tuple[str, ...]  # What the engine looks up in the shared library.
    dtypes: Mapping[str, int]  # The engine's number for each dtype that it supports.
    max_rank: int | None = None  # Set only if the engine needs every shape as a formula.
    has_optional_inputs: bool = False

    def file_name(self, library: str) -> str:
        return f"lib{library}_{self.name}.so"

    def find_headers(self, given: bool | str | os.PathLike[str]) -> Path:
        """Returns the header's folder. `given` is that folder, a prefix, or True to search."""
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
    has_optional_inputs=True,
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
    """Returns the JSON for csrc/engines/node.cc. Raises ValueError if an export makes no node."""
    types = [
        node_type | {"export": index}
        for index, (name, export) in enumerate(manifest["exports"].items())
        for node_type in _node_types(engine, name, export)
    ]
    library = manifest["name"]
    nodes = {"name": library, "domain": domain_of(library), "digest": digest, "types": types}
    return json.dumps(nodes).encode()


def _node_parameter(parameter: ParameterFields) -> dict[str, object]:
    if "choices" not in parameter:
        return {"name": parameter["name"], "kind": parameter["kind"]}
    is_text = any(isinstance(choice["spellings"][0], str) for choice in parameter["choices"])
    return {"name": parameter["name"], "kind": "text" if is_text else "int", "choice": True}


def _node_types(engine: Engine, name: str, export: ExportFields) -> list[dict[str, object]]:
    """Returns a node type for each combination of input dtypes that the export takes."""

    def refuse(need: str, got: str, remedy: str) -> ValueError:
        return ValueError(f"for {engine.title}, {name}() must {need}, got {got}; {remedy}")

    def tensors(names: tuple[str, ...], optional: Collection[int] = ()) -> list[dict[str, int]]:
        if missing := [dtype for dtype in names if dtype not in engine.dtypes]:
            raise refuse("use dtypes that the engine has", missing[0], "view it as integers")
        return [
            {"dtype": dtypes.BY_NAME[dtype].packed, "engine_dtype": engine.dtypes[dtype]}
            | ({"optional": True} if at in optional else {})
            for at, dtype in enumerate(names)
        ]

    written, outlines = written_parameters(export["overloads"]), set()
    shapes_for: dict[tuple[str, ...], list[object]] = {}
    outputs_for: dict[tuple[str, ...], tuple[str, ...]] = {}
    optional: set[int] = set()  # Among the inputs.
    for index, overload in enumerate(export["overloads"]):
        parameters, results = overload["parameters"], overload["result_tensors"]
        signature = overload["signature"]
        scalars = ("" if "dtype" in p else p["name"] + p["kind"] for p in parameters)
        outlines.add((*scalars, len(results)))
        if len(outlines) > 1:
            need = "have overloads with the same parameters and as many results"
            raise refuse(need, signature, "export that one under another name")
        inputs = tuple(parameter["dtype"] for parameter in parameters if "dtype" in parameter)
        are_optional = [p.get("optional") for p in parameters if "dtype" in p]
        optional |= {at for at, is_optional in enumerate(are_optional) if is_optional}
        if optional and not engine.has_optional_inputs:
            raise refuse("have no optional tensor", signature, "add an export for each case")
        if optional and (all(are_optional) or any("optional" in parameters[at] for at in written)):
            need = "have a tensor that is not optional, and write none that is"
            raise refuse(need, signature, "add an export for each case")
        outputs = tuple(dtype for result in results for dtype in result["dtypes"])
        has_several_dtypes = len(outputs) > len(results)
        outputs += tuple(parameters[position]["dtype"] for position in written)
        if not inputs or not outputs:
            raise refuse("take a tensor, and return or write one", signature, "leave it out")
        if outputs_for.setdefault(inputs, outputs) != outputs or has_several_dtypes:
            need = "have result dtypes that follow from its inputs'"
            raise refuse(need, f"several for {', '.join(inputs)}", "add an export for each")

        # An input that is written is also an output of the node, with the same shape.
        output_shapes = [result["shape"] for result in results]
        for at in written:
            output_shapes.append([["size", at, i] for i in range(len(parameters[at]["shape"]))])
        input_shapes = [parameter["shape"] for parameter in parameters if "shape" in parameter]
        shapes_for.setdefault(inputs, []).append(
            {"overload": index, "inputs": input_shapes, "outputs": output_shapes}
        )
        shapes = (*input_shapes, *output_shapes)
        if engine.max_rank and any(s is None or len(s) > engine.max_rank for s in shapes):
            raise refuse(
                "have results whose shapes are sums, products and quotients of its inputs' sizes, "
                f"and ranks up to {engine.max_rank}",
                signature,
                "leave that result out, or narrow the Dims",
            )
    declared = export["overloads"][0]["parameters"]
    return [
        {
            "parameters": [*map(_node_parameter, declared)],
            "inputs": tensors(inputs, optional),
            "outputs": tensors(outputs),
            "written": written,
            "shapes": shapes_for[inputs],
        }
        for inputs, outputs in outputs_for.items()
    ]
