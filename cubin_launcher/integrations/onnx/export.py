"""cl.export_onnx: a model that calls jit functions, as an ONNX file and a library of its nodes.

The model is exported twice. The first export finds its calls, from which the library is built. The
second needs what only that library knows: the results' shapes, and the inputs that may be written.
"""

import functools
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ... import disk_cache
from ...compat import torch_api
from ...library.build.library import Library, parse_archs
from ...library.build.output import TVM_FFI_FILE
from ...library.format import engines
from ...library.format.archive import Archive, read_archive
from ...library.format.manifest import written_parameters
from ...pickling import public
from ...plan.plan import Plan
from ...symbolic import formulas
from ...user_code import refusal
from ..torch.symbolic_sizes import SYMBOLIC_OPERATIONS
from .model_export import Outputs, export_program
from .node_call import NodeCall
from .session import MODEL_FILE

_log = logging.getLogger("cubin_launcher")


@public
def export_onnx(
    model: torch.nn.Module,
    example_inputs: Sequence[object],
    directory: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    arch: str | Sequence[str] | None = None,
    *,
    name: str = "ops",
    **build_options: Any,
) -> Path:
    """Writes `model.onnx` and the library of its custom nodes into `directory`, and returns that.

    `dynamic_shapes` is torch.export's; each Dim needs a max. `name` is the library's, and `arch`
    and the other keywords are as for Library.build. With `arch` it needs no GPU.
    """
    if not isinstance(model, torch.nn.Module) or not isinstance(example_inputs, (tuple, list)):
        raise TypeError(
            f"export_onnx(): expected an nn.Module and a tuple of its inputs, got "
            f"{type(model).__name__} and {type(example_inputs).__name__}; write one input as (x,)"
        )
    folder, inputs = Path(directory).expanduser().absolute(), tuple(example_inputs)
    options: dict[str, Any] = {"onnxruntime": True, "tuning": folder / f"{name}.tuning.json"}
    options |= build_options
    for engine in engines.ENGINES:
        if options.get(engine.name):
            engine.find_headers(options[engine.name])  # Fails before the slow part starts.

    def export(nodes: _Nodes) -> None:
        export_program(model, inputs, dynamic_shapes, nodes.least, nodes.declare)
        if not nodes.known:
            raise ValueError(
                "export_onnx(): the model must call a jit function or a cl.to_torch operator, got "
                "one that calls none; use torch.onnx.export"
            )
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export", dir=folder) as private:
            built = nodes.library.build(private, arch, **options)
            emit = functools.partial(nodes.emit, read_archive(built))
            program = export_program(model, inputs, dynamic_shapes, nodes.least, emit)
            exported = torch.onnx.export(program, dynamic_shapes=dynamic_shapes, verbose=False)
            assert exported is not None
            _drop_unused_outputs(exported.model.graph, engines.domain_of(name))
            exported.save(built.with_name(MODEL_FILE))
            libraries = [engine.file_name(name) for engine in engines.ENGINES]
            for pattern in (TVM_FFI_FILE, *libraries, f"{MODEL_FILE}.data", MODEL_FILE):
                for path in built.parent.glob(pattern):
                    path.replace(folder / path.name)

    nodes = _Nodes(name, parse_archs(arch)[0], least=0)
    try:
        export(nodes)
    except Exception as error:
        # Torch gives a Dim with no min the min 0, so the user may never have meant that size.
        if not nodes.may_be_empty:
            raise
        reason = f"{type(error).__name__}: {error}"
    else:
        return folder
    export(_Nodes(name, parse_archs(arch)[0], least=1))
    _log.warning(
        "export_onnx(): the nodes take no empty input, because for a size of 0: %s. Give each "
        "torch.export.Dim min=1 if that is meant",
        reason,
    )
    return folder


class _Nodes:
    """Serves the model's calls: `declare` in the first export, and `emit` in the second."""

    def __init__(self, name: str, capability: int, *, least: int) -> None:
        self.library, self.name, self._capability = Library(name), name, capability
        self.least, self.may_be_empty = least, False
        # Each distinct call, with the name of its export and a typical plan.
        self.known: list[tuple[NodeCall, str, Plan]] = []

    def declare(self, call: NodeCall) -> Outputs:
        self.may_be_empty |= call.may_be_empty()
        if (found := self._find(call)) is None:
            label = disk_cache.readable(call.name).lstrip("_0123456789")[:80] or "call"
            name = f"{label}_{len(self.known)}"
            self.library.add(name, call.body(), *call.args, **call.kwargs)
            self.known.append((call, name, call.typical_plan(self._capability)))
            found = self.known[-1][1:]
        plan, tensors = found[1], []
        for dtype, sizes, _ in (tensor.layout for tensor in plan.outputs()):
            shape = _shape(call, [formulas.formula_of(size) for size in sizes])
            tensors.append(call.tensors[0].new_empty(shape, dtype=torch_api.DTYPES[dtype]))
        return Outputs(plan, tensors, {})

    def emit(self, archive: Archive, call: NodeCall) -> Outputs:
        if (found := self._find(call)) is None:
            raise refusal(
                f"{call.name}() was given other arguments when the model was exported again",
                "make the model's forward free of side effects",
            )
        name, plan = found
        overloads = archive.manifest["exports"][name]["overloads"]
        results, written = overloads[0]["result_tensors"], written_parameters(overloads)
        inputs = [call.tensors[index] for index in written]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{engines.domain_of(self.name)}::{name}",
            call.tensors,
            {"library_digest": disk_cache.digest(archive.data), "plugin_namespace": self.name},
            dtypes=[getattr(torch, r["dtypes"][0]) for r in results] + [x.dtype for x in inputs],
            shapes=[_shape(call, r["shape"]) for r in results] + [x.shape for x in inputs],
            version=1,
        )
        count = len(results)
        return Outputs(plan, outputs[:count], dict(zip(written, outputs[count:], strict=True)))

    def _find(self, call: NodeCall) -> tuple[str, Plan] | None:
        if not call.tensors:
            raise refusal(f"{call.name}() takes no tensor, as a node must", "pass one")
        return next(((name, plan) for known, name, plan in self.known if known.serves(call)), None)


def _shape(call: NodeCall, sizes: Sequence[Any] | None) -> list[int]:
    if sizes is None or None in sizes:
        raise refusal(
            f"the shape of a result of {call.name}() is not one formula of sums, products and "
            "quotients of its inputs' sizes",
            "leave that result out, in a function around the wrapper, or narrow the Dims",
        )
    return [formulas.evaluate(size, call.tensors, SYMBOLIC_OPERATIONS) for size in sizes]


def _drop_unused_outputs(graph: Any, domain: str) -> None:
    """Marks outputs that nothing uses, so that those that are only copies are not computed. ONNX
    Runtime sees that they have no name; a TensorRT plugin sees only attributes, of 32 bits."""
    import onnx_ir

    for node in (node for node in graph.all_nodes() if node.domain == domain):
        unused = [i for i, x in enumerate(node.outputs) if not (x.uses() or x.is_graph_output())]
        bits = sum(1 << index for index in unused if index < 31)
        node.attributes["unused_outputs"] = onnx_ir.AttrInt64("unused_outputs", bits)
        for index in unused:
            node.outputs[index].name = ""
