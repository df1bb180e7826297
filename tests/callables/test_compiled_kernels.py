"""A wrapper that uses Triton's compiled kernel after a real call gets Triton's own object."""

import functools
import types

import kernel_users
import pytest
import torch
import triton
from fake_driver.tensors import plain_tensors_on_gpu
from sample_kernels import increment
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*plain Python")

registers_of = functools.lru_cache(lambda kernel: kernel.n_regs)


@pytest.fixture
def tritons_launches(driver, monkeypatch):
    """Triton really compiles and caches. Its launches are noted here, and ours in `driver`."""
    launches = []

    class Launcher(CudaLauncher):
        def __init__(self, source, metadata):
            pass

        def __call__(self, *args):
            assert {type(value) for value in args if torch.is_tensor(value)} == {torch.Tensor}
            launches.append(args)

    stand_in = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=Launcher,
        utils=types.SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
            load_binary=lambda *args: (None, None, 24, 0, 1024),
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in)
    with plain_tensors_on_gpu():
        yield launches
    increment.device_caches.clear()


def own_launches(driver):
    return [launch for launch in driver.launches if launch.symbol == "increment"]


@pytest.mark.parametrize("wrapper", kernel_users.UNTUNED)
def test_kernel_is_eagers_and_nothing_is_launched_twice(driver, tritons_launches, wrapper):
    jitted, x = cl.jit(wrapper), torch.zeros(160)
    for _ in range(3):
        driver.reset(), tritons_launches.clear()
        result = jitted(x)
        count = len(own_launches(driver)) + len(tritons_launches)
        tritons_launches.clear()
        assert result == wrapper(x) and count == len(tritons_launches)


def test_kernel_is_that_of_this_call_when_the_stage_was_traced_for_another(tritons_launches):
    def wrapper(x, is_wanted):
        kernel = kernel_users.launch(x)
        return kernel if is_wanted.item() else None

    jitted = cl.jit(wrapper)
    assert [jitted(torch.zeros(160), torch.tensor(0)) for _ in range(2)] == [None, None]
    assert not tritons_launches and not increment.device_caches
    given = torch.zeros(161), torch.tensor(1)
    assert jitted(*given) is wrapper(*given) is not wrapper(torch.zeros(160), given[1])


def test_hook_of_a_kernel_that_triton_has_never_run_is_called_once(tritons_launches):
    seen, kernel = [], triton.jit(increment.fn)
    kernel.add_pre_run_hook(lambda x, n, *_, **__: seen.append(int(n)))
    result = cl.jit(lambda x: (kernel[2,](x, len(x), 128), x.exp()))(x := torch.zeros(160))
    assert seen == [160]
    kernel.pre_run_hooks.clear()
    assert result[0] is kernel[2,](x, len(x), 128)


@pytest.mark.parametrize("then", [len, torch.exp])
@pytest.mark.parametrize(
    "ask",
    [
        lambda first, second, known: (first is second, known is not first),
        lambda first, second, known: (first == second, known != first),
        lambda first, second, known: (first in {known}, len({first, second})),
        lambda first, second, known: first in [None, known],
        lambda first, second, known: registers_of(first),
        lambda first, second, known: type(first) is type(known),
    ],
)
def test_kernels_compare_as_in_eager(tritons_launches, ask, then):
    def wrapper(x):
        first, second = kernel_users.launch(x), kernel_users.launch(x)
        then(x)
        return ask(first, second, known)

    known, jitted = kernel_users.launch(x := torch.zeros(160)), cl.jit(wrapper)
    assert [jitted(x), jitted(x)] == [wrapper(x)] * 2


def test_kernel_is_told_from_none_without_triton(tritons_launches):
    jitted = cl.jit(lambda x: ((k := kernel_users.launch(x)) is None, k in [None]), strict=True)
    assert jitted(torch.zeros(160)) == (False, False) and not increment.device_caches


def test_direct_launch_gives_none_in_a_wrapper_too(tritons_launches):
    direct = cl.triton_kernel(increment)
    assert cl.jit(lambda x: (direct[2,](x, len(x), 128), x.exp()))(torch.zeros(160))[0] is None


@pytest.mark.parametrize("best", [0, 1])
def test_tuned_kernel_is_that_of_the_config_that_ran(driver, tritons_launches, monkeypatch, best):
    tuned, x = kernel_users.tuned, torch.zeros(160)
    monkeypatch.setattr(tuned, "cache", {(160, "torch.float32"): tuned.configs[best]})
    result = (jitted := cl.jit(kernel_users.tunes_it))(x)
    assert [launch.grid[0] for launch in own_launches(driver)] == [(5, 3)[best]]
    assert not tritons_launches and result == kernel_users.tunes_it(x)
    assert "plain Python" not in jitted.explain()
    # The first call has only shown that the config matters. The second finds the kernel returned.
    with pytest.warns(UserWarning, match="plain Python.*compiled kernel that a launch returns"):
        assert jitted(x) == result
    assert [launch.grid[0] for launch in own_launches(driver)] == [(5, 3)[best]] * 2


def test_autotuner_that_times_by_itself_does_so_for_real(tritons_launches):
    class Timing(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            self.nargs = dict(zip(self.arg_names, args, strict=False))
            return [self._bench(*args, config=config, **kwargs) for config in self.configs]

    def do_bench(launch, **_):
        return launch() or len(tritons_launches)

    configs = kernel_users.tuned.configs
    timing = Timing(increment, increment.arg_names, configs, [], None, None, do_bench=do_bench)
    assert cl.jit(lambda x: timing[1,](x.exp(), len(x)))(torch.zeros(16)) == [1, 2]
