"""Which built-in steps share a launch, or need none. tests/gpu checks their values."""

import re

import pytest
import torch
from fake_driver.tensors import empty, plain_tensors_on_gpu
from sample_kernels import scaled

import cubin_launcher as cl
from cubin_launcher.compat import torch_api


@pytest.fixture(autouse=True)
def division_is_a_step(monkeypatch):
    monkeypatch.setattr(torch_api, "ALWAYS_USES_RECIPROCAL", True)


def symbols(driver, wrapper, *args):
    cl.jit(wrapper)(*args)
    return [launch.symbol.removesuffix("_step") for launch in driver.launches]


@pytest.mark.parametrize("is_known", [True, False])
def test_division_by_a_number_is_left_to_a_torch_that_may_differ(driver, monkeypatch, is_known):
    monkeypatch.setattr(torch_api, "ALWAYS_USES_RECIPROCAL", is_known)
    with plain_tensors_on_gpu():
        assert symbols(driver, lambda x: x / 13, torch.ones(4)) == ["elementwise"] * is_known


def test_few_zeros_are_written_by_the_driver(driver):
    function = cl.jit(lambda x, n: x.new_zeros(len(x), n, dtype=torch.float16))
    for rows, symbol in [(2, "memset"), (128, "memset"), (129, "elementwise_step")]:
        result = function(empty(rows), 4)
        sent = driver.launches[-1]
        assert (sent.symbol, sent.integers[0]) == (symbol, result.data_ptr())
        assert symbol != "memset" or sent.integers[1] == result.nbytes


def test_part_of_an_input_is_cleared_from_its_own_start(driver):
    x = empty(8, 4)
    cl.jit(lambda x: x[3].zero_())(x)
    assert [sent.integers for sent in driver.launches] == [[x[3].data_ptr(), 16]]


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x: torch.ones_like(x),
        lambda x: torch.full_like(x, -0.0),
        lambda x: x.fill_(len(x) - 8),
        lambda x: x[:, 0].zero_(),
        lambda x: x[:, :2].zero_(),
        lambda x: x.new_empty_strided((4, 2), (4, 1)).zero_(),
        lambda x: x * 0,
    ],
    ids=["ones", "negative zero", "zero by chance", "column", "columns", "gaps", "product"],
)
def test_other_fills_are_kernels(driver, wrapper):
    assert symbols(driver, wrapper, empty(8, 4)) == ["elementwise"]


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x: x.sum() / len(x),
        lambda x: x.sum(0).to(torch.float16),
        lambda x: x.mean(1, keepdim=True) + 1e-6,
        lambda x: x.sum(1).mul_(3),
        lambda x: (2 - x.sum(0)).sqrt() > 1,
    ],
    ids=["quotient", "cast", "mean", "in place", "chain"],
)
def test_sum_and_the_step_that_finishes_it_are_one_launch(driver, wrapper):
    result = cl.jit(wrapper)(empty(8, 4))
    assert [(s.symbol, s.integers[0]) for s in driver.launches] == [
        ("reduction_step", result.data_ptr())
    ]


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x: (total := x.sum(0), total / 2),
        lambda x: x.sum(0)[1:] / 2,
        lambda x: x.sum(0)[:2] / 2,
        lambda x: x.sum(0).view(torch.int32) * 2,
        lambda x: x.sum(0) + x[0],
        lambda x: x[0].copy_(x.sum(0)),
        lambda x: x.sum().expand(4).contiguous(),
        lambda x: x.view(2, 4, 4).sum(0).t().contiguous(),
    ],
)
def test_sum_stays_apart_where_merging_would_change_the_result(driver, wrapper):
    assert symbols(driver, wrapper, empty(8, 4)) == ["reduction", "elementwise"]


def test_sum_that_a_later_kernel_reads_is_kept(driver):
    def wrapper(x):
        total = x.sum(0)
        return total / 2, scaled(total)

    assert symbols(driver, wrapper, empty(8, 4)) == ["reduction", "elementwise", "scale"]


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x, n: ((x * 2 + 1).abs().sqrt() / x).half(),
        lambda x, n: torch.where((x > 0) & (x < 1), x, -x).clamp(-2, 2),
        lambda x, n: (torch.arange(8, device=x.device) // 2 % 3 << 1)[:, None] + x,
        lambda x, n: x[n + 1] * 2,
        lambda x, n: (first := x + 1, first * 2),
        lambda x, n: (x + 1).t() * 2,
        lambda x, n: x.add_(1).mul_(2),
        lambda x, n: torch.nn.functional.pad(x, (1, 2)) - 1,
    ],
    ids=["arithmetic", "logic", "arange", "index", "two results", "transposed", "in place", "pad"],
)
def test_chain_of_elementwise_steps_is_one_launch(driver, wrapper):
    assert symbols(driver, wrapper, empty(8, 4), empty(3, dtype=torch.int64)) == ["elementwise"]


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x, y, n: (x + 1)[1:] * 2,
        lambda x, y, n: (x + 1)[n],
        lambda x, y, n: (first := x[0] + 1, first * y),
        lambda x, y, n: x.add_(1) + y,
        lambda x, y, n: x.copy_((x * 2).t()),
    ],
    ids=["slice", "gathered from", "broadcast and kept", "may overlap", "other elements"],
)
def test_chain_is_cut_where_an_element_needs_another(driver, wrapper):
    launched = symbols(driver, wrapper, empty(4, 4), empty(4, 4), empty(3, dtype=torch.int64))
    assert launched == ["elementwise"] * 2


@pytest.mark.parametrize("name", ["exp", "log", "rsqrt", "sigmoid"])
def test_step_that_may_round_otherwise_is_only_for_strict_callers(driver, name):
    def wrapper(x):
        return getattr(x, name)()

    with plain_tensors_on_gpu():
        x = torch.rand(4)
        assert cl.jit(wrapper)(x).equal(wrapper(x)) and not driver.launches
        cl.jit(wrapper, strict=True)(x)
    assert [launch.symbol for launch in driver.launches] == ["elementwise_step"]


def test_copies_of_arguments_share_a_launch_in_twos(driver):
    tensors = [empty(size, 64).t() for size in (128, 256, 512)]
    launched = symbols(driver, lambda *xs: [x.contiguous() for x in xs], *tensors)
    assert launched == ["two_copies", "elementwise"]
    assert driver.launches[0].grid == ((128 + 256) * 64 // 2048, 1, 1)


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x, y: (first := x.clone(), first[1:].clone()),
        lambda x, y: (x.clone(), x.copy_(y)),
        lambda x, y: torch.empty_like(x).copy_(x).copy_(y),
        lambda x, y: (x.clone(), y.half()),
    ],
    ids=["of the first", "into its source", "into one buffer", "other dtype"],
)
def test_copies_that_depend_on_each_other_or_differ_stay_apart(driver, wrapper):
    assert symbols(driver, wrapper, empty(64), empty(64)) == ["elementwise"] * 2


@pytest.mark.parametrize(
    ("wrapper", "dtypes", "instructions"),
    [
        (lambda x, y: x.mul_(y), "float16 bfloat16", {"mul.rn.f32"}),
        (lambda x, y: x.add_(y), "float16 bfloat16", {"add.rn.f32"}),
        (lambda x: x.to(torch.int16), "float32", {"cvt.rzi.s32.f32"}),
        (lambda x: x.to(torch.uint8), "float64", {"cvt.rzi.s64.f64"}),
        (lambda x: x.sub(3, alpha=0.3), "float32", {"fma.rn.f32"}),
        (lambda x, y: x / y, "float32 float32", {"div.rn.f32"}),
    ],
)
@pytest.mark.parametrize("fuses_by_default", "01")
def test_arithmetic_has_torchs_instructions(
    wrapper, dtypes, instructions, fuses_by_default, monkeypatch
):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", fuses_by_default)
    specs = [cl.TensorSpec((64,), dtype) for dtype in dtypes.split()]
    ptx = cl.jit(wrapper).compile("sm_90", *specs)[0].path.with_suffix(".ptx").read_text()
    pattern = r"\b(?:(?:add|mul|fma|div)[.\w]*\.b?f\d\d\w*|cvt\.rzi[.\w]*)"
    assert set(re.findall(pattern, ptx)) == instructions
