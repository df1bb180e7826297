"""ONNX Runtime's CUDA provider, with the CPU's fallback off."""

import shutil

import numpy as np
import pytest
import sample_kernels
import torch
from libraries import build_in_this_process, workers_in_this_process
from liger_kernel.ops.rms_norm import rms_norm_forward
from onnx_models import export, graph_of, make_library, needs_onnxruntime
from sample_kernels import sigmoid

import cubin_launcher as cl

pytestmark = [needs_onnxruntime, pytest.mark.filterwarnings("ignore::FutureWarning")]

rms_norm, gate, bumped = map(cl.jit, (rms_norm_forward, sigmoid, sample_kernels.bumped))


def strict_options():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


def normed_and_gated(x, gain):
    y, *_ = rms_norm(torch.relu(x) + gain, gain, 1e-6, 0.0, "llama", None)
    return gate(y) * x


def with_a_workspace_and_a_write(x, gain):
    bumped(y := x * gain)
    return cl.jit(_chain)(y) + y


def _chain(x):
    return sample_kernels.scaled(sample_kernels.scaled(sample_kernels.scaled(x), 3.0), 0.25)


def bind(session, x, y):
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output(session.get_outputs()[0].name, "cuda", 0, np.float32, y.shape, y.data_ptr())
    return binding


def test_model_built_with_no_gpu_and_moved_matches_torch_at_three_batch_sizes(
    tmp_path, monkeypatch
):
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())  # Before the GPU is hidden.
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # For the process that builds.
        model, folder = export(normed_and_gated, tmp_path / "built", arch)
    session = cl.load_onnx(shutil.move(folder, tmp_path / "server"), strict_options())
    for rows in (1, 7, 64):
        x = torch.randn(rows, 32)
        with torch.no_grad():
            expected = model.cuda()(x.cuda()).cpu()
        torch.testing.assert_close(
            torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), expected
        )


def test_users_stream_and_graph_capture(tmp_path):
    with workers_in_this_process():
        model, folder = export(with_a_workspace_and_a_write, tmp_path, None)
    stream, (x, y) = torch.cuda.Stream(), torch.zeros(2, 16, 32, device="cuda")
    on_stream = cl.load_onnx(folder, strict_options(), user_compute_stream=str(stream.cuda_stream))
    captured = cl.load_onnx(folder, strict_options(), enable_cuda_graph="1")
    model.cuda()
    for session in (on_stream, captured):
        binding = bind(session, x, y)
        for _ in range(5):
            fresh = torch.randn_like(x)
            torch.cuda.synchronize()
            with stream if session is on_stream else torch.cuda.current_stream():
                torch.cuda._sleep(50_000_000)
                x.copy_(fresh)
            if session is captured:
                torch.cuda.synchronize()
            session.run_with_iobinding(binding)
            torch.cuda.synchronize()
            with torch.no_grad():
                torch.testing.assert_close(y, model(fresh))


def test_nodes_of_a_library(tmp_path):
    import onnxruntime

    path = build_in_this_process(make_library(), tmp_path, None, onnxruntime=True)
    options = strict_options()
    options.register_custom_ops_library(str(path.with_name("libops_onnxruntime.so")))

    def session_of(*node, **attributes):
        model = graph_of(*node, **attributes)
        return onnxruntime.InferenceSession(model, options, ["CUDAExecutionProvider"])

    x, outputs = np.random.rand(5, 32).astype("f4"), {"y": "FLOAT", "t": "FLOAT", "n": "INT64"}
    y, t, n = session_of("several", "FLOAT", outputs, factor=0.25, count=2**40).run(None, {"x": x})
    assert (y.tolist(), t.tolist(), n.tolist()) == (
        (x / 2).tolist(),
        (x.T / 2).tolist(),
        [2**40] * 2,
    )
    halves = session_of("scaled", "FLOAT16", {"y": "FLOAT16"}, factor=3.0)
    assert halves.run(None, {"x": np.arange(9, dtype="f2")})[0].tolist() == list(range(0, 27, 3))
    with pytest.raises(Exception, match="INVALID_ARGUMENT.*rows from 1 to 64"):
        halves.run(None, {"x": np.arange(65, dtype="f2")})

    for op in ("bumped", "in_place_if_short"):
        session, (given, result) = (
            session_of(op, "FLOAT", {"y": "FLOAT"}),
            torch.ones(2, 4, device="cuda"),
        )
        torch.cuda.synchronize()
        session.run_with_iobinding(bind(session, given, result))
        assert (given.tolist(), result.tolist()) == ([1] * 4, [2] * 4)
