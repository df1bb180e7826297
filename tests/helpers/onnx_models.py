"""What the tests of ONNX Runtime share."""

import importlib.util

import pytest
import sample_kernels
import torch

import cubin_launcher as cl
from cubin_launcher.library.format.engines import ONNXRUNTIME


def _is_available():
    try:
        return bool(ONNXRUNTIME.find_headers(True) and importlib.util.find_spec("onnxruntime"))
    except cl.CompileError:
        return False


needs_onnxruntime = pytest.mark.skipif(
    not _is_available(), reason="needs onnxruntime, and its header in $ONNXRUNTIME_INCLUDE_DIR"
)


def several(x, factor, count):
    """A temporary, a strided view, a number, and a result of another dtype."""
    y = sample_kernels.scaled(sample_kernels.scaled(x, factor))
    return y, y.t(), len(x), x.new_full((2,), count, dtype=torch.int64)


def make_library():
    rows = cl.Dim("rows", max=64)
    library = cl.Library("ops")
    library.add("several", several, cl.TensorSpec((rows, 32), "float32"), float, int)
    for dtype in ("float32", "float16"):
        library.add("scaled", sample_kernels.scaled, cl.TensorSpec((rows,), dtype), float)
    library.add("bumped", sample_kernels.bumped, cl.TensorSpec((rows,), "float32"))
    library.add(
        "in_place_if_short", sample_kernels.in_place_if_short, cl.TensorSpec((rows,), "float32")
    )
    return library


def graph_of(op, dtype, outputs, inputs=("x",), **attributes):
    """One node of make_library(), between x and `outputs`, which maps names to dtypes."""
    from onnx import TensorProto, helper

    def info(name, kind):
        return helper.make_tensor_value_info(name, getattr(TensorProto, kind), None)

    node = helper.make_node(op, inputs, list(outputs), domain="cubin_launcher.ops", **attributes)
    given = [info(name, kind) for name, kind in outputs.items() if name]
    graph = helper.make_graph([node], "test", [info(name, dtype) for name in inputs if name], given)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("cubin_launcher.ops", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.gain = torch.nn.Parameter(torch.randn(32))
        self.eval()

    def forward(self, x):
        return self.function(x, self.gain)


def export(function, folder, arch="sm_90", **options):
    """Of `function(x, gain)`, for 1 to 64 rows of 32."""
    model, shapes = Model(function), [{0: torch.export.Dim("rows", max=64)}]
    return model, cl.export_onnx(model, (torch.ones(8, 32),), folder, shapes, arch, **options)
