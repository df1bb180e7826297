"""A function that is warmed for ranges and frozen computes what its wrapper does."""

import pytest
import ranged_calls
import torch
import triton
from sample_kernels import block_configs, blocks_for, increment, scale

import cubin_launcher as cl


def test_ten_thousand_random_calls_in_the_ranges():
    function = cl.jit(ranged_calls.uncompiled_wrapper())
    ranged_calls.warm(function)
    function.freeze()
    traces = function.trace_count
    for args, kwargs in ranged_calls.calls(10_000, torch.randn(10_000, device="cuda")):
        x, bias, factor, _ = args
        expected = x * factor + (0 if bias is None else bias)
        expected = expected**2 if kwargs["mode"] == "square" else expected
        torch.testing.assert_close(function(*args, **kwargs), expected)
    assert function.trace_count == traces


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_warm_up_tunes_on_data_of_its_own():
    kernel = triton.autotune(block_configs(64, 1024), ["n"])(increment)
    function = cl.jit(lambda x: kernel[blocks_for(len(x))](x, len(x)) and None)
    state, n = torch.cuda.get_rng_state(), cl.Dim("n", max=2**20, tune_at=[64, 2**20])
    function.compile(None, cl.TensorSpec((n,), "float32"))
    function.freeze()
    for size in (1, 48, 1000, 2**20):
        function(x := torch.zeros(size, device="cuda"))
        assert (x == 1).all()
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_triton_compiles_and_tunes_nothing_in_a_real_call():
    plain, tuned = triton.jit(scale.fn), triton.autotune(block_configs(64, 128), ["n"])(increment)

    @cl.untraced
    def helper(x):
        plain[(1,)](x, x, 2.0, len(x), 64)
        tuned[(1,)](x, len(x))

    function = cl.jit(lambda x: helper(x))
    function(torch.ones(32, device="cuda"))
    function.freeze()
    function(x := torch.ones(32, device="cuda"))
    assert (x == 3).all()
    for size, words in ((33, "Triton to compile scale"), (48, "Triton to tune increment")):
        with pytest.raises(cl.TraceError, match=words):
            function(torch.ones(size, device="cuda"))
    helper(torch.ones(33, device="cuda"))
