"""The docs' snippets compute what their text says."""

import pytest
from lean_tensorrt import needs_bindings
from onnx_models import needs_onnxruntime
from quick_start import write_example
from tensorrt_plugins import needs_tensorrt_headers


def test_readme_example(run_python, tmp_path):
    assert "tensor([2., 2., 2., 2.]" in run_python(write_example(tmp_path).read_text())


@pytest.mark.parametrize(
    ("page", "check"),
    [
        ("guide", "(y == 2).all() and 0 < busy_fraction(lambda: scale(x, 2.0)) < 1"),
        ("kernels", "(y == 5).all() and (out == 6).all() and (z == 3).all() and result == 10"),
        ("jit", "(y == 1).all()"),
        ("real-calls", "y.shape == (5, 2) and (y == 16).all() and norms == [32]"),
        ("training", "x.grad.abs().max() < 1e-6 and '3 of 3 calls were native' in patch.report()"),
        ("builtin-steps", "where[[0, 17, 39]].tolist() == [112, 33, 87]"),
        ("calls", "(y == 2).all()"),
        ("graphs", "(ops.sigmoid(0 * x[0, :8].float()) == 0.5).all()"),
        ("libraries", "(y == 1).all()"),
        ("torch", "(y == 9).all()"),
        ("jax", "(y == 1).all() and (cache == 2).all()"),
        pytest.param(
            "onnxruntime",
            "torch.allclose(torch.tensor(y), torch.sigmoid(x * model.gain))",
            marks=needs_onnxruntime,
        ),
        pytest.param(
            "tensorrt",
            "plugin.aot and trt.get_plugin_registry().get_creator('sigmoid_0', '1', 'ops')",
            marks=[needs_bindings, needs_onnxruntime, needs_tensorrt_headers],
        ),
    ],
)
def test_page(run_python, page, check):
    script = f"""
        import snippets
        print(bool(eval({check!r}, vars(snippets.run_page({page!r}, "cuda")))))
    """
    assert run_python(script).split()[-1] == "True"
