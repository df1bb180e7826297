"""After an autotuned launch, a wrapper sees what the chosen config has left, as in eager."""

import config_users
import pytest
import torch
import triton
from fake_driver.tensors import plain_tensors_on_gpu
from sample_kernels import block_configs, blocks_for, copy_tiles, increment
from triton.tools.tensor_descriptor import TensorDescriptor

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("error:.*plain Python", "error:.*each config in turn")


@pytest.fixture(autouse=True)
def on_gpu(driver):
    with plain_tensors_on_gpu():
        yield


def tune(kernel=increment, key="n", **options):
    """Triton has chosen the middle config for 128 elements, and the first for 256."""
    tuner = triton.autotune(block_configs(16, 32, 64, **options), [key])(kernel)
    tuner.cache = {
        (128, "torch.float32"): tuner.configs[1],
        (256, "torch.float32"): tuner.configs[0],
    }
    return tuner


def programs(driver, symbol="increment"):
    return [launch.grid[0] for launch in driver.launches if launch.symbol == symbol]


@pytest.mark.parametrize("make", config_users.WRAPPERS.values(), ids=config_users.WRAPPERS)
def test_wrapper_goes_on_with_the_values_of_the_config_that_ran(driver, make):
    jitted, counts = cl.jit(make(tune)), []
    for n in [128, 256] * 3:
        driver.reset()
        assert [jitted(torch.zeros(n))] == programs(driver) == [{128: 4, 256: 16}[n]]
        counts.append(jitted.trace_count)
    assert counts[-1] == counts[-3] and "Triton itself tunes increment" in jitted.explain()


@pytest.mark.parametrize("make", config_users.IN_THE_CALL.values(), ids=config_users.IN_THE_CALL)
def test_strict_function_refuses_such_a_value(driver, make):
    with pytest.raises(cl.TraceError, match="config.*; compute that from the arguments alone"):
        cl.jit(make(tune), strict=True)(torch.zeros(128))
    assert not programs(driver)


@pytest.mark.parametrize("make", config_users.OUTSIDE.values(), ids=config_users.OUTSIDE)
def test_strict_function_warns_of_a_store_outside_the_call(make):
    with pytest.warns(UserWarning, match="of increment change .* each config in turn"):
        cl.jit(make(tune), strict=True)(torch.zeros(128))


def test_hook_changes_outside_state_once_in_each_call():
    seen, x = [], torch.zeros(128)
    kernel = tune(pre_hook=lambda named: seen.append(named["BLOCK"]))
    jitted = cl.jit(lambda x: kernel[blocks_for(len(x))](x, len(x)) and None)
    for _ in range(3):
        jitted(x)
    assert seen == [32] * 3


@pytest.mark.parametrize("strict", [False, True])
def test_what_is_unused_or_alike_for_all_configs_needs_no_choice(driver, strict):
    def wrapper(x):
        def grid(meta):
            seen["calls"] += 1
            seen["block"], seen["length"] = meta["BLOCK"], [len(x) + 1]
            return blocks_for(len(x))(meta)

        seen = {"calls": 0}
        kernel[grid](x, len(x))
        return seen["calls"], seen["length"]

    kernel, jitted = tune(), cl.jit(wrapper, strict=strict)
    assert [jitted(torch.zeros(n)) for n in (128, 256)] == [(1, [129]), (1, [257])]
    assert programs(driver) == [4, 16]
    assert jitted.trace_count == 1 and "Triton itself" not in jitted.explain()


@triton.jit
def tiles(source, target, n, BLOCK: triton.language.constexpr):
    copy_tiles(source, target)


def replace_block_shapes(named):
    named["source"].block_shape = named["target"].block_shape = [named["BLOCK"], 32]


def change_block_shapes(named):
    named["source"].block_shape[0] = named["target"].block_shape[0] = named["BLOCK"]


@pytest.mark.parametrize("hook", [replace_block_shapes, change_block_shapes])
def test_descriptor_keeps_the_block_shape_of_the_config_that_ran(driver, hook):
    def wrapper(x, uses_it):
        both = [TensorDescriptor.from_tensor(t, [1, 32]) for t in (x, torch.empty_like(x))]
        for _ in range(2):
            kernel[blocks_for(len(x))](*both, len(x))
        if uses_it:
            copy_tiles[len(x) // both[0].block_shape[0],](*both)

    kernel, jitted, x = tune(tiles, pre_hook=hook), cl.jit(wrapper), torch.zeros(128, 32)
    kernel.cache[128,] = kernel.configs[1]
    for function in (jitted, cl.jit(wrapper, strict=True)):
        function(x, False)
    assert programs(driver, "tiles") == [4] * 4 and "Triton itself" not in jitted.explain()
    jitted(x, True)
    assert programs(driver, "copy_tiles") == [4]
    with pytest.raises(cl.TraceError, match="differs between the configs of tiles"):
        cl.jit(wrapper, strict=True)(x, True)
