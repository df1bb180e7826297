import collections
import copy
import dataclasses
import functools
import logging
import math
import threading
from math import sqrt

import numpy
import pytest
import sample_kernels
import torch
import triton
from fake_driver.tensors import Foreign, empty, watched_allocations
from sample_kernels import SAXPY, increment, scaled

import cubin_launcher as cl
from cubin_launcher.compat.tvm_ffi_api import address_of, tvm_ffi

Pair = collections.namedtuple("Pair", "first second")
saxpy = cl.cuda_kernel(SAXPY, "saxpy")


@dataclasses.dataclass
class Settings:
    rate: float
    bias: torch.Tensor | None = None


def test_one_trace_serves_every_size_and_spelling(driver):
    runs = []
    jitted = cl.jit(lambda x, factor=2.0: runs.append(1) or scaled(x, factor))
    for n, args, kwargs in [(1, (), {}), (17, (0.5,), {}), (4096, (), {"factor": 3.0})]:
        x = empty(n)
        y = jitted(x, *args, **kwargs)
        assert driver.launches[-1].integers[:2] == [x.data_ptr(), y.data_ptr()]
    assert [sent.grid[0] for sent in driver.launches] == [1, 1, 16]
    assert [sent.unpack("QQfiQQ")[2] for sent in driver.launches[1:]] == [0.5, 3.0]
    assert (len(runs), jitted.trace_count) == (3, 1)


def test_a_miss_traces_again_and_the_log_says_why(driver, caplog):
    jitted = cl.jit(lambda x: "long" if len(x) > 100 else "short")
    with caplog.at_level(logging.INFO, "cubin_launcher"):
        assert [jitted(empty(n)) for n in (5, 500, 6, 600)] == ["short", "long", "short", "long"]
        jitted(empty(5).half())
    assert jitted.trace_count == 3
    assert f"100 >= x.shape[0], from {__file__}:" in caplog.messages[1]
    assert "x was float32 tensor of rank 1 and is now float16" in caplog.messages[2]


def test_retracing_again_and_again_warns_with_the_value(driver):
    jitted = cl.jit(lambda x: f"{len(x)}")
    with pytest.warns(UserWarning, match=r"keeps being traced because of x.shape\[0\]"):
        assert [jitted(empty(n)) for n in range(1, 11)] == [str(n) for n in range(1, 11)]


def test_changing_numbers_cause_no_trace(driver):
    def wrapper(x, rate, seed):
        step = float(rate) * sqrt(len(x)) / math.log(seed + 2, 2)
        saxpy[1, 8](step, x, x, int(rate * 100) + min(seed, len(x)))
        return step, type(seed) is int and isinstance(rate, float)

    jitted = cl.jit(wrapper)
    for seed in range(40):
        x, rate = empty(seed + 1), 0.9**seed
        assert jitted(x, rate, seed) == wrapper(x, rate, seed)
        assert driver.launches[-2].params == driver.launches[-1].params
    assert jitted.trace_count == 1


def test_containers_in_and_out(driver):
    def wrapper(pair, table, settings, *rest, **more):
        y = scaled(pair.first, settings.rate)
        return {"pair": Pair(y, [y, table["a"][1]]), "rest": (rest, more, y.shape, y.dtype, None)}

    jitted = cl.jit(wrapper)
    for n in (3, 4):
        x = empty(n)
        result = jitted(Pair(x, 1), {"a": [0, x]}, Settings(0.5), "text", k=n)
        assert result["pair"].first is result["pair"].second[0]
        assert result["pair"].second[1] is x
        assert result["rest"] == (("text",), {"k": n}, torch.Size([n]), torch.float32, None)
    assert jitted.trace_count == 1


def test_views_of_inputs_and_buffers(driver):
    def wrapper(x):
        y = torch.empty_like(x)
        return x[1:].t(), x.view(torch.int16)[2], y[:, 1], y.view(-1)

    x = empty(5, 8)[1:]
    ours, theirs = cl.jit(wrapper)(x), wrapper(x)
    assert [(t.shape, t.stride(), t.dtype, t.storage_offset()) for t in ours] == [
        (t.shape, t.stride(), t.dtype, t.storage_offset()) for t in theirs
    ]
    assert ours[0].data_ptr() == theirs[0].data_ptr()
    assert ours[2].data_ptr() == ours[3].data_ptr() + 4


@pytest.mark.parametrize("through_ffi", [False, True])
def test_other_producers_get_tvm_ffi_tensors_in_driver_memory(driver, through_ffi):
    jitted, before = cl.jit(lambda x: (scaled(scaled(x))[2:], len(x))), driver.allocated_bytes
    y, n = (jitted.ffi if through_ffi else jitted)(Foreign(torch.empty(10)))
    assert isinstance(y, tvm_ffi.Tensor)
    assert (tuple(y.shape), n) == ((8,), 10)
    assert address_of(y) == driver.launches[-1].integers[1] + 8
    assert driver.allocated_bytes == before + 40
    del y
    assert driver.allocated_bytes == before


def test_two_arguments_being_one_tensor_is_guarded(driver):
    jitted, x = cl.jit(lambda a, b: a is b), empty(4)
    assert [jitted(x, x), jitted(x, empty(4)), jitted(x, x)] == [True, False, True]


def test_size_product_past_63_bits_is_refused(driver):
    jitted = cl.jit(lambda x, n: scaled(x.new_empty(n, n, n)))
    jitted(empty(1), 2)
    with pytest.raises(ValueError, match=r"fewer than 2\^63 bytes"):
        jitted(empty(1), 2**21)
    assert len(driver.launches) == 1


def test_wrappers_own_exception_reaches_the_caller_with_nothing_launched(driver):
    class TooLong(Exception):
        pass

    @cl.jit
    def wrapper(x):
        scaled(x)
        if len(x) > 8:
            raise TooLong(f"{len(x)} elements")

    wrapper(empty(8))
    with pytest.raises(TooLong, match="9 elements"):
        wrapper(empty(9))
    assert len(driver.launches) == 1


def test_cached_helper_keeps_plain_values(driver):
    @functools.lru_cache
    def block_for(n):
        return min(n, 8)

    jitted = cl.jit(lambda x: block_for(len(x)))
    assert [jitted(empty(n)) for n in (4, 16, 4)] == [4, 8, 4]
    assert type(block_for(4)) is int


def test_device_queries_answer_for_the_calls_gpu(driver):
    @cl.jit
    def facts(x):
        with torch.cuda.device(x.device):
            count = torch.cuda.get_device_properties(x.device).multi_processor_count
        return count, torch.cuda.get_device_capability(), x.device, x.is_cuda

    facts.compile("sm_90", cl.TensorSpec((1,), "float32"))
    assert facts(empty(1, device=1)) == (114, (9, 0), torch.device("cuda:1"), True)
    assert facts(empty(1))[::2] == (114, torch.device("cuda:0"))


def test_compiled_plan_serves_the_first_call(driver):
    jitted = cl.jit(scaled)
    (cubin,) = jitted.compile("sm_90", cl.TensorSpec((64,), torch.float32))
    jitted(empty(128))
    assert jitted.trace_count == 1
    assert "scale(x, buffer1, factor, x.shape[0], 0, 0)" in jitted.explain()
    assert cubin.path.name in jitted.explain()


def test_jitted_functions_and_direct_launches_nest(driver):
    inner, direct = cl.jit(scaled), cl.triton_kernel(increment)

    @cl.jit
    def outer(x):
        y = inner(x)
        direct[(1,)](y, len(y), 8)
        direct[sample_kernels.blocks_for(len(y))](y, len(y), 8)
        sample_kernels.increment_op(y)

    for _ in range(2):
        outer(empty(20))
    assert [sent.symbol for sent in driver.launches] == ["scale", *["increment"] * 3] * 2
    assert inner.trace_count == 0


def test_hooks_act_on_the_tracing_thread_only_and_leave_nothing(driver):
    def hooked():
        return (
            vars(triton.JITFunction)["run"],
            torch.cuda.is_available,
            dict(vars(triton.runtime.Autotuner)),
        )

    seen, before = [], hooked()

    def bystander():
        seen.append((torch.ones(2).sum().item(), torch.cuda.is_available(), float("1.5")))

    @cl.jit
    def wrapper(x):
        thread = threading.Thread(target=bystander)
        thread.start()
        thread.join()

    wrapper(empty(1))
    assert seen == [(2.0, False, 1.5)]
    assert hooked() == before


def live_bytes(wrapper, x):
    """Of a warm call's allocations, noted after each one."""
    jitted = cl.jit(wrapper)
    jitted(x)
    with watched_allocations() as history:
        jitted(x)
    return history


def test_temporaries_share_one_workspace(driver):
    def wrapper(x):
        kept = [x]
        for _ in range(6):
            kept.append(scaled(kept[-1]))
        return kept[-1]

    assert live_bytes(wrapper, empty(1024)) == [2 * 4096, 3 * 4096]
    assert all(sent.integers[0] != sent.integers[1] for sent in driver.launches)


def test_peak_is_eagers_even_where_a_workspace_would_exceed_it(driver):
    assert max(live_bytes(lambda x: scaled(scaled(scaled(scaled(x)))), empty(1024))) == 2 * 4096


def test_results_are_never_shared_between_calls(driver):
    jitted, x = cl.jit(scaled), empty(8)
    assert len({y.data_ptr() for y in [jitted(x) for _ in range(5)]}) == 5


def test_dataclass_keeps_attributes_that_are_not_fields(driver):
    @dataclasses.dataclass
    class Head:
        size: int
        scale = 1.0

        def __post_init__(self):
            self.scale = self.size**-0.5

    jitted = cl.jit(lambda head: (head.scale, Head(4 * head.size)))
    for size, scale in [(4, 0.5), (16, 0.25)]:
        seen, wider = jitted(Head(size))
        assert (seen, wider.scale) == (scale, scale / 2)
    assert jitted.trace_count == 1


def test_torchs_settings_are_guarded_once_read(driver):
    jitted = cl.jit(
        lambda x: (torch.empty(1, device=x.device), torch.backends.cuda.matmul.allow_tf32)
    )
    assert not jitted(empty(1))[1]
    try:
        torch.backends.cuda.matmul.allow_tf32 = True
        assert jitted(empty(1))[1]
        torch.set_default_dtype(torch.float64)
        assert jitted(empty(1))[0].dtype == torch.float64
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.set_default_dtype(torch.float32)


def test_promotion_of_integers_follows_the_default_dtype(driver):
    jitted, x = cl.jit(lambda x: (x * 0.5, x / 2)), empty(1, dtype=torch.int32)
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            assert [y.dtype for y in jitted(x)] == [dtype] * 2
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("value", [numpy.int32(3), numpy.float16(3), numpy.True_, 3, 3.0, True])
def test_full_takes_eagers_dtype_from_its_value(driver, value):
    jitted = cl.jit(lambda x: torch.full((2,), value, device=x.device))
    assert jitted(empty(1)).dtype == torch.full((2,), value).dtype


def test_power_with_a_modulus(driver):
    assert [*map(cl.jit(lambda n: pow(n, 2, 5)), (3, 4))] == [4, 1]


def test_autocasts_dtype_is_guarded(driver):
    jitted = cl.jit(lambda x: torch.get_autocast_dtype("cuda"))
    torch.set_autocast_enabled("cuda", True)
    try:
        for dtype in (torch.bfloat16, torch.float16):
            torch.set_autocast_dtype("cuda", dtype)
            assert jitted(empty(1)) == dtype
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_equal_constexprs_of_other_bits_or_types_are_told_apart(driver):
    jitted = cl.jit(lambda constant: repr(constant.value))
    for value in (0.0, -0.0, (1,), (True,)):
        assert jitted(triton.language.constexpr(value)) == repr(value)


def test_64_bit_seed_is_split_with_no_new_trace(driver):
    def split(seed):
        return seed & 0xFFFFFFFF, seed >> 32, seed % 1024

    jitted = cl.jit(split)
    for seed in (2**63, 2**64 - 1, 0xDEADBEEF12345678):
        assert jitted(seed) == split(seed)
    assert jitted.trace_count == 1


def test_in_place_operation_on_another_producers_tensor(driver):
    x = Foreign(torch.empty(8))
    assert cl.jit(lambda x: x.zero_())(x) is x
    assert driver.launches[0].integers[0] == x.data_ptr()


def test_function_survives_a_deep_copy_of_its_owner():
    owner = [cl.jit(scaled), saxpy, cl.triton_kernel(increment)]
    assert copy.deepcopy(owner) == owner


def test_cached_helper_may_call_a_function_that_another_thread_is_waiting_to_trace(driver):
    inner = cl.jit(lambda n: n + 1)
    other = threading.Thread(target=inner, args=(1,), daemon=True)

    @functools.cache
    def helper():
        other.start()
        other.join(0.5)  # It cannot finish: it waits for its turn to trace.
        return inner(2)

    assert cl.jit(lambda: helper())() == 3
    other.join()
    assert inner.trace_count == 1


@pytest.mark.parametrize("on_type", [True, False])
def test_captured_array_with_only_the_cuda_array_interface_is_refused(driver, on_type):
    interface = {"shape": (8,), "typestr": "<f4", "data": (4096, False), "version": 3}
    array = type("DeviceArray", (), {"__cuda_array_interface__": interface} if on_type else {})()
    array.__cuda_array_interface__ = interface
    kernel = cl.cuda_kernel("__global__ void k(float* x) {}", "k")
    with pytest.raises(cl.TraceError, match=r"a real DeviceArray is captured .* \(array\)"):
        cl.jit(lambda: kernel[1, 1](array)).ffi()
