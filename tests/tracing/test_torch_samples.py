"""OpInfo samples get torch's dtypes, shapes, strides and errors. tests/gpu has the values."""

import re

import pytest
import torch
import torch_samples
from fake_driver.tensors import plain_tensors_on_gpu

import cubin_launcher as cl
from cubin_launcher.tracing.self_test import check_hooks
from cubin_launcher.tracing.trace import Trace


@pytest.fixture(autouse=True)
def without_launches(driver, monkeypatch):
    """Every sample would compile a kernel of its own."""
    check_hooks()
    monkeypatch.setattr(Trace, "add_call", lambda *_: None)
    with plain_tensors_on_gpu():
        yield


@pytest.mark.parametrize("name", torch_samples.NAMES)
def test_result_has_torchs_layout(name):
    dtypes = (torch.int32, torch.float16)
    assert [f for dtype in dtypes for f in torch_samples.compare(name, dtype, "cpu", values=False)]


def test_call_that_torch_refuses_raises():
    anchor, count = torch.empty(1), 0
    for name in torch_samples.NAMES:
        wrapper = torch_samples.wrapper_for(name)
        for args, kwargs in torch_samples.error_samples(name, "cpu"):
            try:
                wrapper(anchor, args, kwargs)
            except (RuntimeError, TypeError, IndexError, ValueError) as error:
                # A bad index is the kernel's to find, and a step has no limit on its rank.
                if not re.search("index.* out of (bounds|range)|64 dims", str(error)):
                    with pytest.raises((type(error), cl.TraceError)):
                        print(name, error, cl.jit(wrapper, strict=True)(anchor, args, kwargs))
                    count += 1
    assert count > 50
