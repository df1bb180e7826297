"""A jit function's compile, given ranges: afterwards no call in them traces, compiles or tunes."""

import contextlib
import dataclasses
import enum
import logging
import threading

import pytest
import ranged_calls
import torch
import triton
from fake_driver.tensors import empty, plain_tensors_on_gpu
from sample_kernels import block_configs, blocks_for, increment, note, scale, scaled

import cubin_launcher as cl
from cubin_launcher.compat import torch_api
from cubin_launcher.kernels import triton_compiler

pytestmark = [pytest.mark.usefixtures("driver"), pytest.mark.filterwarnings("error::UserWarning")]

N = cl.Dim("n", max=64)
VECTOR = cl.TensorSpec((N,), "float32")


def revisions(function):
    return [recording.revision for recording in function._plan_cache.recordings]


def sent(driver):
    return [launch.unpack("Qqd")[1] for launch in driver.launches]


def test_ten_thousand_random_calls_need_nothing_new(driver, monkeypatch, caplog):
    function = cl.jit(ranged_calls.uncompiled_wrapper())
    cubins = ranged_calls.warm(function)
    assert len(cubins) == len({cubin.digest for cubin in cubins}) > 8 and not driver.launches
    function.freeze()
    monkeypatch.delattr(triton_compiler, "compile_kernel")
    traces = function.trace_count
    with caplog.at_level(logging.INFO, "cubin_launcher"):
        for args, kwargs in ranged_calls.calls(10_000, empty(10_000)):
            assert function(*args, **kwargs).shape == args[0].shape
    assert (function.trace_count, len(driver.launches), caplog.text) == (traces, 10_000, "")


def test_aligned_calls_get_tritons_own_code_with_no_freeze(driver):
    def code(function, x):
        return {cubin.digest for cubin in function.compile(None, x, 0.5)}

    warmed, plain = cl.jit(scaled), cl.jit(scaled)
    cubins, before = code(warmed, VECTOR), revisions(warmed)
    for n in (1, 2, 16, 63, 64):
        warmed(empty(n), 3.0)
        assert code(warmed, empty(n)) == code(plain, empty(n)) <= cubins
    assert revisions(warmed) == before
    unaligned = code(warmed, empty(33)[1:])
    assert unaligned == code(plain, empty(33)[1:]) and not unaligned & cubins


def test_kernels_are_compiled_in_parallel(monkeypatch):
    both, original = threading.Barrier(2, timeout=60), triton_compiler.compile_kernel
    waiting = iter([both.wait] * 2)

    def compile_kernel(*args):
        next(waiting, int)()
        return original(*args)

    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(triton_compiler, "compile_kernel", compile_kernel)
    assert len(cl.jit(scaled).compile(None, VECTOR)) > 2 and not both.broken


@dataclasses.dataclass
class Metadata:
    lengths: list
    window: int


class Mode(enum.Enum):
    A, B = 1, 2


def test_ranges_lie_in_containers_beside_a_modules_own_tensors(driver):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(3))

        def forward(self, meta, pair, flag, mode):
            count = (meta.window > 4) + 2 * (len(meta.lengths[0]) > 9) + 4 * (pair[1] > 2)
            note[1, 1](self.weight, count + 8 * flag + 16 * (mode is Mode.B), 0.0)

    with plain_tensors_on_gpu(), torch.no_grad():
        layer, example = cl.jit(Layer()), torch.ones(2)
        meta = Metadata([VECTOR], cl.Dim("window", max=8))
        layer.compile(None, meta, (example, cl.Dim("k", max=3)), bool, Mode)
        layer.freeze()
        for i in range(32):
            meta = Metadata([torch.ones(60 if i & 2 else 5)], 7 if i & 1 else 2)
            layer(meta, (example, 3 if i & 4 else 1), bool(i & 8), Mode.B if i & 16 else Mode.A)
    assert sent(driver) == [*range(32)]


def test_an_integer_with_no_range_is_covered_wherever_the_wrapper_takes_it(driver):
    @cl.jit
    def windowed(x, window):
        assert window > 0 or window == -1
        scale[(1,)](x, x, 1.0, window, 16)

    windowed.compile(None, VECTOR, int)
    windowed.freeze()
    for window in (-1, 1, 16, 17, 2**40):
        windowed(empty(3), window)
    assert len(driver.launches) == 5


def test_empty_tensors_built_in_steps_and_the_gpus_properties(driver):
    @cl.jit
    def wrapper(x):
        note[1, 1](x.new_zeros(1), triton.runtime.driver.active.get_current_target().arch, 0.0)
        return (x.t() * 2).half().contiguous()

    wrapper.compile("sm_90", cl.TensorSpec((cl.Dim("n", min=0, max=40), 3), "float32"))
    before = revisions(wrapper)
    assert [wrapper(empty(n, 3)).shape[1] for n in range(41)] == [*range(41)]
    assert revisions(wrapper) == before


def test_a_cache_that_the_first_trace_fills(driver):
    blocks = {}

    @cl.jit
    def wrapper(x):
        if x.dtype not in blocks:
            blocks[x.dtype] = 5
        note[1, 1](x, blocks[x.dtype], 0.0)

    wrapper.compile(None, VECTOR)
    wrapper.freeze()
    wrapper(empty(7)), wrapper(empty(1))
    assert sent(driver) == [5, 5]


def test_a_stride_that_means_nothing_may_be_anything(driver):
    def wrapper(x, y):
        scale[(1,)](x, y, 1.0, x.stride(0), 16)
        return x * 2, y.contiguous()

    function, rows = cl.jit(wrapper), cl.Dim("rows", min=0, max=8)
    function.compile(None, *[cl.TensorSpec((rows, 4, 1, 16), "float32")] * 2)
    function.freeze()
    last_token, decoding = empty(1, 7, 4, 1, 16)[:, -1], empty(3, 1, 4, 16).transpose(1, 2)
    for x in (last_token, decoding, last_token.expand(1, 4, 1, 16)):
        for y in (x.view_as(x), empty(*x.shape)):
            assert x.is_contiguous()
            for ours, eager in zip(function(x, y), cl.jit(wrapper)(x, y), strict=True):
                assert ours.stride() == eager.stride()
    assert driver.launches[0].unpack("QQfiQQ")[3] == 7 * 64


def test_a_stride_that_is_built_into_the_code_is_named():
    function = cl.jit(lambda x: scale[(1,)](x, x, 1.0, 1, x.stride(0)) and None)
    with pytest.warns(UserWarning, match="size 1 has another stride.*constexpr BLOCK of scale"):
        function.compile(None, cl.TensorSpec((N, 16), "float32"))
    function.freeze()
    function(empty(1, 16))


def test_a_buffer_that_the_first_call_makes_is_named(driver):
    buffers = {}

    @cl.jit
    def wrapper(x):
        if "own" not in buffers:
            buffers["own"] = x.new_empty(3)
        note[1, 1](buffers["own"], len(x), 0.0)

    with pytest.warns(UserWarning, match=r"keeps a new tensor in buffers\['own'\] at .*first make"):
        wrapper.compile(None, VECTOR)
    with plain_tensors_on_gpu():
        wrapper(torch.ones(2)), wrapper.compile(None, VECTOR), wrapper.freeze()
        wrapper(torch.ones(1)), wrapper(torch.ones(64))
    assert sent(driver) == [2, 1, 64]


def test_another_architecture_needs_no_such_gpu():
    assert {cubin.arch for cubin in cl.jit(scaled).compile("sm_80", VECTOR)} == {"sm_80"}


@pytest.fixture
def tuned(driver):
    def benchmark(run, quantiles):
        """The largest block wins at a large size, and the smallest at a small one."""
        run()
        blocks, n = driver.launches[-1].grid[0], driver.launches[-1].unpack("QiQQ")[1]
        return [blocks if n > 100 else -blocks] * 3

    kernel = triton.autotune(block_configs(32, 16, 64), ["n"], do_bench=benchmark)(increment)
    return kernel, cl.jit(lambda x: kernel[blocks_for(len(x))](x, len(x)) and None)


def test_each_size_takes_the_winner_at_the_nearest_key(driver, tuned, monkeypatch):
    monkeypatch.setattr(torch_api, "has_cuda", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch_api, "current_device", lambda: None)
    monkeypatch.setattr(torch_api, "on_device", lambda ordinal: contextlib.nullcontext())
    kernel, function = tuned
    kernel.cache[4096, "torch.float32"] = kernel.configs[0]
    state = torch.get_rng_state()
    function.compile(None, cl.TensorSpec((cl.Dim("n", max=4096, tune_at=[64, 256]),), "float32"))
    assert len(driver.launches) == 6 and torch.equal(state, torch.get_rng_state())
    function.freeze()
    for n in (96, 320, 3200):
        function(empty(n))
    assert [launch.grid[0] for launch in driver.launches[6:]] == [96 // 16, 320 // 64, 3200 // 32]


def test_a_kernel_that_cannot_be_tuned_is_named(driver, tuned):
    with pytest.warns(UserWarning, match="increment could not be tuned, so the first config"):
        tuned[1].compile(None, VECTOR)
    tuned[1].freeze()
    tuned[1](empty(64))
    assert [launch.grid[0] for launch in driver.launches] == [2]


@pytest.mark.parametrize("x", [VECTOR, cl.TensorSpec((8,), "float32")])
def test_configs_that_were_made_for_no_gpu_name_the_remedy(x):
    def prune(configs, named, **kwargs):
        is_hopper = torch.cuda.get_device_capability() >= (9, 0)
        return [config for config in configs if is_hopper == (config.num_stages > 1)]

    configs = block_configs(16, 32, num_stages=1)
    kernel = triton.autotune(configs, [], {"early_config_prune": prune})(increment)
    with pytest.raises(cl.Error, match=r"pruning left none of 2.*on import.*to a cl\.Library"):
        cl.jit(lambda x: kernel[(1,)](x, len(x)) and None).compile("sm_100", x)


def only_even(x):
    assert len(x) % 2 == 0


def pinning(x, n):
    scale[(1,)](x, x, 1.0, 1, n)


def storing(x, seen=[]):  # noqa: B006
    seen.append(threading.Lock())


@pytest.mark.parametrize(
    ("wrapper", "args", "error", "words"),
    [
        (only_even, [VECTOR], AssertionError, r"\(while warming only_even .* n = \d+.*narrow"),
        (lambda x: x.sum().item(), [VECTOR], cl.TraceError, "real calls is warmed by calling it"),
        (pinning, [VECTOR, int], TypeError, "'n' must have a range, because the constexpr BLOCK"),
        (pinning, [VECTOR, cl.Dim("k", max=10**6)], ValueError, "a warm-up may need at most 1024"),
        (pinning, [VECTOR, cl.Dim("n", max=2)], ValueError, r"compile\(\): Dims of one name"),
        (storing, [VECTOR], cl.TraceError, "traced anew each time|warmed by calling it"),
    ],
)
def test_ranges_that_cannot_be_covered(driver, wrapper, args, error, words):
    with pytest.raises(error, match=words):
        cl.jit(wrapper).compile(None, *args)
    assert not driver.launches
