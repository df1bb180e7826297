import itertools

import config_users
import pytest
import sample_kernels
import torch
import triton
import triton.language as tl

import cubin_launcher as cl


@pytest.fixture(params=["direct", "jit"])
def launcher(request):
    def make(kernel):
        if request.param == "direct":
            direct = cl.triton_kernel(kernel)
            return lambda *args: direct[sample_kernels.blocks_for(args[-1])](*args)
        return cl.jit(lambda *args: kernel[sample_kernels.blocks_for(args[-1])](*args) and None)

    return make


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + i, mask=i < n, other=0)))


@pytest.mark.parametrize(
    "options", [{}, {"restore_value": ["x"]}, {"reset_to_zero": ["x"]}], ids=str
)
def test_tuning_applies_an_update_once(launcher, options):
    kernel = triton.autotune(sample_kernels.block_configs(64, 256), ["n"], **options)(
        sample_kernels.increment
    )
    launch, x = launcher(kernel), torch.full((1001,), 5.0, device="cuda")
    launch(x[1:], 1000)
    launch(x[1:], 500)
    assert x.tolist() == [5.0] + [7.0] * 500 + [6.0] * 500
    assert kernel.cache == {}


def test_the_faster_config_wins_and_one_that_does_not_fit_is_skipped(launcher):
    @triton.autotune(sample_kernels.block_configs(1, 2, 1024), ["n"])
    @triton.jit
    def report(out, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 2)
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), BLOCK)

    out = torch.zeros(2**20, device="cuda")
    launcher(report)(out, len(out))
    assert (out == 1024).all()


def test_a_configs_pre_hook_runs_on_every_call(launcher):
    configs = sample_kernels.block_configs(64, 256, pre_hook=lambda named: named["total"].zero_())
    launch = launcher(triton.autotune(configs, ["n"])(accumulate))
    x, total = torch.ones(1000, device="cuda"), torch.full((1,), 9.0, device="cuda")
    for _ in range(2):
        launch(x, total, 1000)
        assert total.item() == 1000


def test_tuning_sees_the_indices_that_an_earlier_step_wrote():
    seen = []

    @triton.autotune(
        sample_kernels.block_configs(32, 64),
        ["n"],
        pre_hook=lambda named, reset_only=False: seen.append(named["index"][:1].item()),
    )
    @triton.jit
    def gather(x, index, y, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + i, tl.load(x + tl.load(index + i)))

    @cl.jit
    def pick(x, index):
        y = torch.empty_like(x)
        index += 1
        gather[sample_kernels.blocks_for(len(x))](x, index * 2, y, len(x))
        return y

    x, index = torch.randn(64, device="cuda"), torch.full((64,), 2, device="cuda")
    assert (pick(x, index) == x[6]).all()
    assert set(seen) == {6}
    assert (index == 3).all()


def test_a_first_call_in_a_capture_warns_and_replays(launcher):
    launch = launcher(
        triton.autotune(sample_kernels.block_configs(64, 256), ["n"])(sample_kernels.increment)
    )
    x, graph = torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="first config that fits"), torch.cuda.graph(graph):
        launch(x, 1000)
    graph.replay()
    launch(x, 1000)
    assert (x == 2).all()


def test_direct_tuning_on_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    kernel = triton.autotune(sample_kernels.block_configs(64, 256), ["n"])(sample_kernels.increment)
    x = cupy.zeros(1000, dtype="float32")
    cl.triton_kernel(kernel)[sample_kernels.blocks_for(1000)](x, 1000)
    assert (x == 1).all()


@pytest.mark.parametrize("make", config_users.WRAPPERS.values(), ids=config_users.WRAPPERS)
def test_wrapper_sees_what_the_chosen_config_has_left(make):
    def tune(**options):
        configs = sample_kernels.block_configs(32, 64, 128, **options)
        times = itertools.cycle([2, 1, 3])
        timing = {"do_bench": lambda run, quantiles: [next(times)] * 3}
        return triton.autotune(configs, ["n"], **timing)(sample_kernels.increment)

    jitted = cl.jit(make(tune))
    for n in [256, 1024] * 3:
        assert jitted(x := torch.zeros(n, device="cuda")) == n // 64
        assert (x == 1).all()
    assert "plain Python" not in jitted.explain()


@pytest.mark.parametrize("make", config_users.IN_THE_CALL.values(), ids=config_users.IN_THE_CALL)
def test_strict_wrapper_sees_what_its_one_config_has_left(make):
    def tune():
        configs = sample_kernels.block_configs(64, 32, 128)
        return triton.autotune(configs, ["n"])(sample_kernels.increment)

    jitted = cl.jit(make(tune), strict=True)
    with pytest.warns(UserWarning, match="keeps one config .BLOCK: 64"):
        for n in [256, 1024] * 2:
            assert jitted(x := torch.zeros(n, device="cuda")) == n // 64
            assert (x == 1).all()
