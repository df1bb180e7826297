"""What cl.to_tensorrt registers computes right results, launched as TensorRT documents."""

import ctypes

import pytest
import torch
from cuda.bindings import driver
from lean_tensorrt import import_tensorrt, needs_bindings, needs_builder
from libraries import library_of
from liger_kernel.ops.rms_norm import rms_norm_forward
from onnx_models import several
from sample_kernels import add_one_with_device_descriptors, sigmoid
from tensorrt_builder import ITensor, Layer, stand_in_for_builder

import cubin_launcher as cl

pytestmark = needs_bindings

ROWS = (1, 8, 4096)
MATRIX = cl.TensorSpec((8, 32), "float32")
AXPY = """
__global__ void axpy(const float* x, const float* w, float a, int rows, float* y, float* z) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (blockIdx.x < rows) y[i] = a * x[i] + w[threadIdx.x], z[i] = -x[i];
}
"""


@pytest.fixture
def plugin_of(monkeypatch, request):
    stand_in_for_builder(monkeypatch)

    def register(function, *example):
        name = f"plugins::{request.function.__name__}"
        return cl.to_tensorrt(cl.to_torch(function, name, example=example or None))

    return register


def checked(returned):
    assert returned[0] == driver.CUresult.CUDA_SUCCESS
    return returned[-1]


def launch_ptx(layer, inputs):
    """Input pointers, then the extra arguments, then output pointers."""
    outputs = layer.allocate_outputs(inputs)
    module = checked(driver.cuModuleLoadData(layer.ptx + b"\0"))
    function = checked(driver.cuModuleGetFunction(module, layer.symbol.encode()))
    grid, block, shared, extra = layer.launch([x.shape for x in inputs])
    values = (*(x.data_ptr() for x in inputs), *extra, *(y.data_ptr() for y in outputs))
    types = [ctypes.c_void_p] * len(inputs) + [ctypes.c_int32] * len(extra)
    types += [ctypes.c_void_p] * len(outputs)
    checked(driver.cuLaunchKernel(function, *grid, *block, shared, 0, (values, tuple(types)), 0))
    torch.cuda.synchronize()
    return outputs


def test_ptx_of_sigmoid(plugin_of):
    layer = Layer(plugin_of(sigmoid, MATRIX)(ITensor((ROWS, 33))), aot=True)
    for rows in (1, 7, 4096):
        x = torch.randn(rows, 33, device="cuda")
        torch.testing.assert_close(launch_ptx(layer, [x]), [torch.sigmoid(x)])


def test_ptx_with_a_float_and_several_tensors(plugin_of):
    def axpy(x, a, w):
        y, z = torch.empty_like(x), torch.empty_like(x)
        cl.cuda_kernel(AXPY, "axpy")[len(x), len(w)](x, w, a, len(x), y, z)
        return y, z

    plugin = plugin_of(axpy, MATRIX, 1.0, cl.TensorSpec((32,), "float32"))
    layer = Layer(plugin(ITensor((ROWS, 64)), -0.3, ITensor((64,))), aot=True)
    x, w = torch.randn(100, 64, device="cuda"), torch.randn(64, device="cuda")
    torch.testing.assert_close(launch_ptx(layer, [x, w]), [-0.3 * x + w, -x])


def test_impl_of_liger_rms_norm_on_a_stream_and_in_a_graph(plugin_of):
    specs, rest = (
        [cl.TensorSpec(shape, "bfloat16") for shape in ((8, 512), (512,))],
        (1e-6, 0.0, "llama", None),
    )
    inputs = ITensor((ROWS, 1024), torch.bfloat16), ITensor((1024,), torch.bfloat16)
    layer = Layer(plugin_of(rms_norm_forward, *specs, *rest)(*inputs, *rest), aot=False)
    with torch.cuda.Stream() as stream:
        for rows in (1, 7, 4096):
            x, w = (torch.randn(s, device="cuda").bfloat16() for s in ((rows, 1024), 1024))
            outputs = layer.enqueue([x, w], stream.cuda_stream)
            assert all(map(torch.equal, outputs, rms_norm_forward(x, w, *rest)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = layer.enqueue([x, w], torch.cuda.current_stream().cuda_stream)
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, outputs, rms_norm_forward(x, w, *rest)))


def test_impl_with_temporaries_and_views(plugin_of):
    layer = Layer(plugin_of(several, MATRIX, 1.0, 1)(ITensor((ROWS, 32)), 0.25, 2**40))
    for rows in (1, 7, 4096):
        x = torch.randn(rows, 32, device="cuda")
        y, transposed, _, filled = several(x, 0.25, 2**40)
        assert all(map(torch.equal, layer.enqueue([x]), (y, transposed, filled)))


def test_impl_of_an_export_with_scratch(plugin_of, build_here):
    spec = cl.TensorSpec((cl.Dim("rows", max=4096), 32), "float32")
    export = build_here(library_of(add_one_with_device_descriptors, spec), arch=None).f
    x = torch.randn(1000, 32, device="cuda")
    assert torch.equal(Layer(plugin_of(export)(ITensor((ROWS, 32)))).enqueue([x])[0], x + 1)


@needs_builder
@pytest.mark.parametrize("aot", [True, False])
def test_model_inside_an_engine_of_torch_tensorrt(aot):
    import_tensorrt()
    torch_tensorrt = pytest.importorskip("torch_tensorrt")
    op = cl.to_torch(sigmoid, f"plugins::in_engine_{aot}", example=(MATRIX,))
    cl.to_tensorrt(op, aot=aot)
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: x * op(x + 1)})()
    inputs = [torch_tensorrt.Input(min_shape=(1, 32), opt_shape=(8, 32), max_shape=(64, 32))]
    engine = torch_tensorrt.compile(
        model, ir="dynamo", inputs=inputs, min_block_size=1, require_full_compilation=True
    )
    for rows in (1, 7, 64):
        x = torch.randn(rows, 32, device="cuda")
        torch.testing.assert_close(engine(x), x * torch.sigmoid(x + 1))
