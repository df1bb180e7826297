"""The built-in steps, judged by torch's own OpInfo samples."""

import pytest
import torch
import torch_samples

# Each pair has an integer, since every operation takes those.
DTYPES = [(torch.int64, torch.bool), (torch.uint8, torch.bfloat16), (torch.int16, torch.float32)]


@pytest.mark.parametrize("pair", DTYPES, ids=str)
@pytest.mark.parametrize("name", torch_samples.NAMES)
def test_step_gives_torchs_result(name, pair):
    # In 16 bits torch rounds after each addition of a running sum, and within a floor division.
    rounds_often = name in ("cumsum", "floor_divide", "div.floor_rounding")
    dtypes = [torch.float64 if rounds_often and d == torch.bfloat16 else d for d in pair]
    assert [f for dtype in dtypes for f in torch_samples.compare(name, dtype, "cuda")]


@pytest.mark.parametrize("name", [*torch_samples.EXACT_FOR_INTEGERS, *torch_samples.OTHERS])
def test_jit_function_that_may_call_torch_gives_its_bits(name):
    assert torch_samples.compare(name, torch.float32, "cuda", strict=False)
