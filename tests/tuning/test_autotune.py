"""Tuning on the fake driver, with a benchmark whose verdict each test decides."""

import contextlib

import pytest
import triton
from fake_driver.tensors import empty
from sample_kernels import block_configs, blocks_for, increment

import cubin_launcher as cl
from cubin_launcher.compat import torch_api


@pytest.fixture(autouse=True)
def can_tune(driver, monkeypatch):
    monkeypatch.setattr(torch_api, "has_cuda", lambda: True)
    monkeypatch.setattr(torch_api, "current_device", lambda: None)
    monkeypatch.setattr(torch_api, "on_device", lambda ordinal: contextlib.nullcontext())


@pytest.fixture
def tuned(driver):
    """Makes an autotuner for which the config with the fewest blocks is the fastest."""

    def benchmark(run, quantiles):
        run()
        return [driver.launches[-1].grid[0]] * 3

    def make(kernel=increment, key=("n",), **options):
        configs = block_configs(16, 64, 32)
        return triton.autotune(configs, list(key), do_bench=benchmark, **options)(kernel)

    return make


@pytest.fixture(params=["direct", "jit"])
def launcher(request):
    def make(kernel):
        if request.param == "jit":
            return cl.jit(lambda x: kernel[blocks_for(len(x))](x, len(x)) and None)
        direct = cl.triton_kernel(kernel)
        return lambda x: direct[blocks_for(len(x))](x, len(x))

    return make


def grids_on(driver, x):
    return [sent.grid[0] for sent in driver.launches if sent.integers[0] == x.data_ptr()]


def test_each_key_is_tuned_once_on_copies(driver, tuned, launcher):
    kernel = tuned(restore_value=["x"])
    launch, x, y = launcher(kernel), empty(129)[1:], empty(256)
    for tensor in (x, y, x, y):
        launch(tensor)
    assert (grids_on(driver, x), grids_on(driver, y)) == ([2, 2], [4, 4])
    assert len(driver.launches) == 4 + 2 * 3
    assert driver.launches[0].integers[0] % 16 == 4
    assert getattr(launch, "trace_count", 1) == 1
    assert kernel.cache == {}
    assert not {"best_config", "do_bench", "nargs"} & set(vars(kernel))


def test_reset_to_zero_spares_the_callers_tensor(driver, tuned, launcher):
    x = empty(128).fill_(7)
    launcher(tuned(reset_to_zero=["x"]))(x)
    assert (x == 7).all()
    assert len(driver.launches) == 4


def test_pruning_sees_each_calls_arguments(driver, tuned, launcher):
    def prune(configs, named, **kwargs):
        return [config for config in configs if config.kwargs["BLOCK"] * 4 <= named["n"]]

    launch, small, large = (
        launcher(tuned(prune_configs_by={"early_config_prune": prune})),
        empty(64),
        empty(128),
    )
    launch(small)
    launch(large)
    assert (grids_on(driver, small), grids_on(driver, large)) == ([4], [4])


def test_tritons_own_choice_is_used(driver, tuned, launcher):
    kernel, x = tuned(), empty(128)
    kernel.cache[128, "torch.float32"] = kernel.configs[0]
    launcher(kernel)(x)
    assert [sent.grid[0] for sent in driver.launches] == [8]


def test_heuristics_on_either_side_and_a_subclass(driver, tuned, launcher):
    class Noting(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs, launch_pdl=True)

    kernel = tuned(
        triton.heuristics({"launch_cooperative_grid": lambda a: a["BLOCK"] == 64})(increment)
    )
    kernel.__class__ = Noting
    launcher(triton.heuristics({"maxnreg": lambda a: 64})(kernel))(empty(128))
    assert driver.launches[-1].attributes == {"cooperative": 1, "dependent": 1}


def test_capture_takes_the_first_config_and_a_later_call_tunes(driver, tuned, launcher):
    launch, x = launcher(tuned()), empty(128)
    driver.set_capturing(0)
    with pytest.warns(UserWarning, match="first config that fits"):
        launch(x)
    driver.set_capturing(1)
    launch(x)
    driver.set_capturing(0)
    launch(x)
    assert grids_on(driver, x) == [8, 2, 2]


def test_cache_results_keeps_the_winner_in_the_build_directory(driver, tuned, launcher, build_dir):
    for _ in range(2):
        launcher(tuned(cache_results=True))(empty(128))
    assert [sent.grid[0] for sent in driver.launches] == [8, 2, 4, 2, 2]


@pytest.mark.filterwarnings("error:.*plain Python")
@pytest.mark.parametrize("configs", [(32,), (16, 64, 32)])
@pytest.mark.parametrize("has_real_call", [False, True])
def test_best_config_is_that_of_the_launch(driver, monkeypatch, configs, has_real_call):
    def launch_in_python(kernel, x, n, *, grid, warmup, **config):
        by_triton.append(config["BLOCK"])

    def benchmark(run, quantiles):
        """Triton prefers the smallest block, and this package the largest."""
        count = len(by_triton)
        run()
        return [by_triton.pop() if len(by_triton) > count else driver.launches[-1].grid[0]] * 3

    def wrapper(x):
        kernel[blocks_for(len(x))](x, len(x))
        if has_real_call:
            pause()
        return kernel.best_config.kwargs["BLOCK"]

    by_triton, pause = [], cl.untraced(lambda: None)
    kernel = triton.autotune(block_configs(*configs), ["n"], do_bench=benchmark)(increment)
    monkeypatch.setattr(triton.JITFunction, "run", launch_in_python)
    jitted, counts = cl.jit(wrapper), []
    for n in [128, 256] * 4:
        driver.reset(), by_triton.clear()
        block = jitted(x := empty(n))
        assert by_triton + [n // grid for grid in grids_on(driver, x)] == [block]
        counts.append(jitted.trace_count)
    assert (
        not by_triton and counts[-1] == counts[-3] and kernel.best_config.kwargs["BLOCK"] == block
    )
    assert "Triton itself tunes increment: " in jitted.explain()
    has_real_call = False
    with pytest.raises(cl.TraceError, match="there is no best_config"):
        cl.jit(wrapper, strict=True)(x)
