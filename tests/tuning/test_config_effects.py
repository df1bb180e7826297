"""After an autotuned launch, a wrapper sees what the chosen config has left, as in eager."""

import functools
import io

import config_users
import pytest
import torch
import triton
import triton.language as tl
from fake_driver.tensors import empty, plain_tensors_on_gpu
from libraries import library_of, vector
from sample_kernels import block_configs, blocks_for, copy_tiles, increment
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings(
    "error:.*plain Python", "error:.*each config in turn", "error:.*keeps one config"
)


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
def test_strict_function_keeps_the_first_config_in_every_plan(driver, make):
    jitted = cl.jit(make(tune), strict=True)
    with pytest.warns(UserWarning, match="of increment have left.*keeps one config .BLOCK: 16"):
        counts = [jitted(torch.zeros(n)) for n in [128, 256] * 2]
    assert counts == programs(driver) == [8, 16] * 2


USES = {
    "grid": lambda x, n: increment[n,](x, 1, 16),
    "argument": lambda x, n: increment[1,](x, n, 16),
    "constexpr": lambda x, n: increment[1,](x, 1, n),
    "tuned": lambda x, n: tune()[lambda meta: (n,)](x, 128),
    "size": lambda x, n: increment[1,](x.new_empty(n), 1, 16),
    "strides": lambda x, n: increment[1,](x.as_strided((1,), (n,)), 1, 16),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_number_that_only_reaches_a_later_launch_fixes_the_config(driver, use):
    def wrapper(x):
        tune()[(kept := config_users.Slotted()).grid](x, len(x))
        use(x, kept.programs)

    with pytest.warns(UserWarning, match="keeps one config"):
        cl.jit(wrapper, strict=True)(torch.zeros(128))
    assert programs(driver)[0] == 8


def test_strict_wrapper_that_needs_the_config_is_run_once():
    def wrapper(x):
        log.write("called")
        return inner(x)

    log, inner = io.StringIO(), config_users.in_slots(tune)
    with pytest.warns(UserWarning, match="keeps one config"):
        assert cl.jit(wrapper, strict=True)(torch.zeros(128)) == 8
    assert log.getvalue() == "called"


def test_only_the_launch_whose_config_matters_goes_untuned(driver):
    def wrapper(x):
        memo = {}

        def grid(meta):
            return (memo.setdefault(meta["BLOCK"], triton.cdiv(len(x), meta["BLOCK"])),)

        tune()[grid](x, len(x))
        tune()[blocks_for(len(x))](x, len(x))

    with pytest.warns(UserWarning, match="keeps one config") as caught:
        cl.jit(wrapper, strict=True)(torch.zeros(128))
    assert programs(driver) == [8, 4] and len(caught) == 1


@triton.jit
def picky(x, n, BLOCK: tl.constexpr, LIMIT: tl.constexpr = 64):
    tl.static_assert(BLOCK < LIMIT)
    tl.store(x, n)


def test_config_that_fits_is_found_again_for_another_constexpr(driver):
    def wrapper(x, limit):
        kernel[(kept := config_users.Slotted()).grid](x, len(x), LIMIT=limit)
        return kept.programs

    kernel = triton.autotune(block_configs(64, 16), ["LIMIT"])(picky)
    jitted = cl.jit(wrapper, strict=True)
    with pytest.warns(UserWarning, match="keeps one config"):
        counts = [jitted(torch.zeros(128), limit) for limit in (100, 50, 100)]
    assert counts == programs(driver, "picky") == [2, 8, 2]


def test_library_keeps_the_first_config_that_fits(build_here, driver):
    kernel = triton.autotune(block_configs(64, 16, 32), ["n"])(picky)
    library = library_of(config_users.in_slots(lambda: kernel), vector(cl.Dim("n", min=1, max=300)))
    with pytest.warns(UserWarning, match="keeps one config .BLOCK: 16"):
        ops = build_here(library)
    assert [ops.f(empty(n)) for n in (1, 128, 300)] == programs(driver, "picky") == [1, 8, 19]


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


@pytest.mark.parametrize("strict", [False, True])
def test_grid_may_read_a_struct_that_the_wrapper_has_made(driver, strict):
    def wrapper(x):
        struct = config_users.Struct(len(x))
        kernel[lambda meta: (struct.value // meta["BLOCK"],)](x, len(x))

    kernel, jitted = tune(), cl.jit(wrapper, strict=strict)
    jitted(torch.zeros(128)), jitted(torch.zeros(256))
    assert programs(driver) == [4, 16] and "Triton itself" not in jitted.explain()


@triton.jit
def tiles(source, target, n, BLOCK: tl.constexpr):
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
    with pytest.warns(UserWarning, match="of tiles have left"):
        cl.jit(wrapper, strict=True)(x, True)
    assert programs(driver, "copy_tiles") == [4, 8]


def test_descriptor_that_a_strict_wrapper_stores_has_the_block_shape_that_ran(driver):
    def wrapper(x):
        both = [TensorDescriptor.from_tensor(t, [1, 32]) for t in (x, torch.empty_like(x))]
        kernel[blocks_for(len(x))](*both, len(x))
        kept["source"] = both[0]

    kernel, kept = tune(tiles, pre_hook=replace_block_shapes), {}
    with pytest.warns(UserWarning, match="keeps one config"):
        cl.jit(wrapper, strict=True)(torch.zeros(128, 32))
    assert kept["source"].block_shape == [16, 32] and programs(driver, "tiles") == [8]


@gluon.jit
def gluon_tiles(source, n, BLOCK: gl.constexpr):
    gl.static_assert(source.layout.swizzle_byte_width == 2 * BLOCK)


def test_strict_launch_is_tuned_unless_the_wrapper_reads_what_a_hook_has_set(driver):
    def set_tile(named):
        source = named["source"]
        source.block_shape = [32, named["BLOCK"] // 2]
        source.layout = layouts[named["BLOCK"]]

    def wrapper(x, uses_it):
        source = GluonDescriptor.from_tensor(x, [32, 32], gl.NVMMASharedLayout(128, 32, 2))
        for _ in range(2):
            kernel[blocks_for(len(x))](source, len(x))
        return uses_it and source.layout is layouts[16]

    layouts = {block: gl.NVMMASharedLayout(2 * block, 32, 2) for block in (16, 32, 64)}
    kernel = tune(gluon_tiles, pre_hook=set_tile)
    kernel.cache[128,] = kernel.configs[1]
    jitted = cl.jit(wrapper, strict=True)
    jitted(torch.zeros(128, 32), False)
    with pytest.warns(UserWarning, match="keeps one config"):
        assert jitted(torch.zeros(128, 32), True) is True
    assert programs(driver, "gluon_tiles") == [4, 4, 4, 8]


def test_unused_descriptors_cost_no_trace_when_a_real_call_follows(driver):
    def wrapper(x, uses_them):
        both = [TensorDescriptor.from_tensor(t, [1, 32]) for t in (x, torch.empty_like(x))]
        kernel[blocks_for(len(x))](*both, len(x))
        return both[0].block_shape[0] if uses_them.item() else None

    kernel, jitted = tune(tiles, pre_hook=replace_block_shapes), cl.jit(wrapper)
    kernel.cache = {(64 * n,): kernel.configs[n % 3] for n in range(1, 7)}
    counts = []
    for n in range(1, 6):
        assert jitted(torch.zeros(64 * n, 32), torch.tensor(0)) is None
        counts.append(jitted.trace_count)
    assert counts[1] == counts[-1] and "Triton itself" not in jitted.explain()
    driver.reset()
    assert [jitted(torch.zeros(64 * n, 32), torch.tensor(1)) for n in (4, 6, 6)] == [32, 16, 16]
    assert programs(driver, "tiles") == [8, 24, 24]


@pytest.mark.parametrize("strict", [False, True])
def test_grid_may_fill_a_cache(driver, strict):
    def grid(meta):
        if "limit" not in cache:
            cache["limit"] = 3
        return (min(cache["limit"], meta["n"] // meta["BLOCK"]),)

    cache, kernel = {}, tune()
    jitted = cl.jit(lambda x: kernel[grid](x, len(x)) and None, strict=strict)
    for _ in range(3):
        jitted(torch.zeros(128))
    assert programs(driver) == [3] * 3 and "Triton itself" not in jitted.explain()


@pytest.mark.parametrize("strict", [False, True])
def test_hook_that_the_wrapper_makes_may_hold_its_tensors(driver, strict):
    def wrapper(x):
        hook = functools.partial(lambda y, named: y.zero_(), y := torch.empty_like(x))
        tune(pre_hook=hook)[blocks_for(len(x))](y, len(x))

    jitted = cl.jit(wrapper, strict=strict)
    jitted(torch.zeros(128)), jitted(torch.zeros(128))
    assert programs(driver) == [4, 4] and jitted.trace_count == 1


def test_wrapper_may_depend_on_the_config_of_a_tuner_that_it_makes(driver):
    def wrapper(x):
        (kernel := tune())[(kept := config_users.Slotted()).grid](x, len(x))
        return kept.programs, kernel.best_config.kwargs["BLOCK"]

    assert cl.jit(wrapper)(torch.zeros(128)) == (4, 32) and programs(driver) == [4]


def test_cuda_kernels_grid_leaves_the_chosen_value_past_a_real_call(driver):
    def wrapper(x):
        def grid(macros):
            kept.programs = macros["BLOCK"]
            return kept.programs, 32

        kept = config_users.Slotted()
        kernel[grid](x)
        x.exp()
        return kept.programs

    source = 'extern "C" __global__ void fill(float* x) { x[0] = BLOCK; }'
    kernel = cl.cuda_kernel(source, "fill", configs=[{"BLOCK": 1}, {"BLOCK": 2}, {"BLOCK": 3}])
    jitted = cl.jit(wrapper)
    with pytest.warns(UserWarning, match="keeps one config"):
        assert [jitted(torch.zeros(8)) for _ in range(3)] == programs(driver, "fill") == [1] * 3


def test_cuda_kernels_one_config_is_the_first_that_fits_each_call(driver):
    def wrapper(x):
        def grid(macros):
            kept.programs = macros["BLOCK"]
            return kept.programs, 32, len(x) * macros["BLOCK"]

        kept = config_users.Slotted()
        kernel[grid](x)
        return kept.programs

    source = 'extern "C" __global__ void fill(float* x) { x[0] = BLOCK; }'
    kernel = cl.cuda_kernel(source, "fill", configs=[{"BLOCK": 64}, {"BLOCK": 2}])
    jitted = cl.jit(wrapper, strict=True)
    with pytest.warns(UserWarning, match="keeps one config"):
        counts = [jitted(torch.zeros(n)) for n in (16, 8192, 16)]
    assert counts == programs(driver, "fill") == [64, 2, 64]
