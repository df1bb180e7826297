"""The plugin library computes right results under a host that does what TensorRT would."""

import torch
from lean_tensorrt import import_tensorrt, needs_builder
from libraries import build_in_this_process, workers_in_this_process
from liger_kernel.ops.rms_norm import rms_norm_forward
from onnx_models import export, make_library, needs_onnxruntime, several
from tensorrt_plugins import needs_tensorrt_headers, run_plugin

import cubin_launcher as cl
from gpu.test_onnx import normed_and_gated

pytestmark = needs_tensorrt_headers


def test_enqueue_matches_eager(tmp_path):
    made, rows = make_library(), cl.Dim("rows", max=64)
    specs = cl.TensorSpec((rows, 512), "bfloat16"), cl.TensorSpec((512,), "bfloat16")
    made.add("rms_norm", rms_norm_forward, *specs, float, 0.0, "llama", None)
    library = build_in_this_process(made, tmp_path, None, tensorrt=True).with_name(
        "libops_tensorrt.so"
    )
    with torch.cuda.Stream() as stream:
        for size in (1, 7, 64):
            x = torch.randn(size, 32, device="cuda")
            outputs, _ = run_plugin(
                library, "several", [x], stream=stream.cuda_stream, factor=0.25, count=9
            )
            y, transposed, _, filled = several(x, 0.25, 9)
            assert all(map(torch.equal, outputs, (y, transposed, filled)))

            x, weight = (
                torch.randn(size, 512, device="cuda").bfloat16(),
                torch.randn(512, device="cuda").bfloat16(),
            )
            outputs, _ = run_plugin(
                library, "rms_norm", [x, weight], stream=stream.cuda_stream, eps=2**-20
            )
            assert all(
                map(torch.equal, outputs, rms_norm_forward(x, weight, 2**-20, 0.0, "llama", None))
            )

            x = torch.ones(size, device="cuda")
            (y,), _ = run_plugin(library, "bumped", [x], stream=stream.cuda_stream)
            assert (x.tolist(), y.tolist()) == ([1] * size, [2] * size)


@needs_builder
@needs_onnxruntime
def test_exported_model_inside_an_engine(tmp_path):
    trt = import_tensorrt()
    builder = trt.Builder(logger := trt.Logger())
    with workers_in_this_process():
        model, folder = export(normed_and_gated, tmp_path, None, tensorrt=True)
    assert builder.get_plugin_registry().load_library(str(folder / "libops_tensorrt.so"))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(folder / "model.onnx"))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("x", (1, 32), (8, 32), (64, 32))
    config.add_optimization_profile(profile)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    context = engine.create_execution_context()
    for rows in (1, 7, 64):
        x, y = (torch.randn(rows, 32, device="cuda") for _ in "xy")
        context.set_input_shape("x", x.shape)
        assert context.execute_v2([x.data_ptr(), y.data_ptr()])
        with torch.no_grad():
            torch.testing.assert_close(y, model.cuda()(x))
