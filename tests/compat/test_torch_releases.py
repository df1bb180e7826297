"""A torch that lacks one of the private names that the package uses."""

import re

import pytest
import torch
from fake_driver import tensors
from sample_kernels import scale, scaled

import cubin_launcher as cl
from cubin_launcher.compat import torch_compiler


@pytest.mark.parametrize("name", ["_FrameAction", "_FrameExecStrategy"])
def test_calls_need_none_of_dynamos_frame_names(name, driver, monkeypatch):
    def wrapper(x, settings):
        assert not torch.compiler.is_compiling()
        return scaled(x, settings["factor"])

    jitted = cl.jit(wrapper)
    compiled = torch.compile(lambda x: jitted(x, {"factor": 2.0}) + 1, backend="eager")
    monkeypatch.delattr(torch._C._dynamo.eval_frame, name)
    with tensors.plain_tensors_on_gpu():
        x = torch.zeros(4)
        cl.triton_kernel(scale)[(1,)](x, x, 2.0, 4, 16)
        assert cl.jit(scaled)(x).shape == compiled(x).shape == (4,)
    assert [launch.symbol for launch in driver.launches] == ["scale"] * 3


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._library.triton, "set_wrap_triton_enabled"),
        (torch._C, "_is_tracing"),
        (torch.autograd.forward_ad, "_current_level"),
    ],
)
def test_missing_private_name_is_reported_with_the_release(owner, name, driver, monkeypatch):
    message = f"torch {re.escape(torch.__version__)} lacks .*{name}.*upgrade cubin_launcher"
    with tensors.plain_tensors_on_gpu(), monkeypatch.context() as patch:
        x = torch.zeros(4)
        patch.delattr(owner, name)
        with pytest.raises(cl.Error, match=message):
            cl.to_torch(scaled, "tests::without_a_name", (x,))(x)


def test_attribute_error_of_the_users_model_is_not_blamed_on_torch():
    class Model(torch.nn.Module):
        def forward(self, x):
            return self.missing(x)

    with pytest.raises(AttributeError, match="missing"):
        torch_compiler.export_for_onnx(Model(), (torch.zeros(4),), None)
