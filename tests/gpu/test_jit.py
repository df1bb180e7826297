import gc
import logging
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sample_kernels
import torch
import tvm_ffi
from cxx_host import compile_host
from sample_kernels import SAXPY, scaled, uncompiled_wrapper

import cubin_launcher as cl

saxpy = cl.cuda_kernel(SAXPY, "saxpy")
SLOW = 200_000_000  # GPU cycles: about a tenth of a second.


def ones(n=1000):
    return torch.ones(n, device="cuda")


@pytest.mark.memcheck
def test_cuda_and_triton_kernels_with_nested_functions_and_float_arithmetic():
    inner = cl.jit(scaled)

    def wrapper(x, rate, *, steps=3):
        y = inner(x, float(rate) / math.sqrt(x.numel()))
        for step in range(steps):
            saxpy[(len(x) + 127) // 128, 128](rate * step, x, y, len(x))
        return {"y": y[1:], "n": len(x), "x": x}

    jitted = cl.jit(wrapper)
    for n, rate in [(100, 0.1), (4097, 0.3), (2, 1e-3)]:
        x = torch.randn(n, device="cuda")
        actual, expected = jitted(x, rate), wrapper(x, rate)
        assert torch.equal(actual["y"], expected["y"])
        assert actual["n"] == n
        assert actual["x"] is x
    assert jitted.trace_count == 1


def test_results_own_torch_storage():
    jitted, other = cl.jit(scaled), torch.cuda.Stream()
    y = jitted(ones(2**20))
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        torch.cuda._sleep(SLOW)
        late_copy = y.clone()
    y.record_stream(other)
    del y
    later = [jitted(ones(2**20), 5.0) for _ in range(4)]
    torch.cuda.synchronize()
    assert (late_copy == 2).all()
    assert later[0].resize_(2**21).numel() == 2**21


def test_launch_follows_torchs_current_stream():
    jitted, x = cl.jit(scaled), ones()
    jitted(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        x.fill_(3)
        results = [jitted(x), jitted.ffi(x)]
    torch.cuda.synchronize()
    assert all((y == 6).all() for y in results)


def test_launch_and_memory_follow_cl_stream():
    jitted, x, stream = cl.jit(lambda x: scaled(scaled(x))), ones(), torch.cuda.Stream()
    jitted(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLOW)
        x.fill_(3)
    with cl.stream(stream):
        y = jitted(x)
    bystanders = [ones() for _ in range(8)]  # Would get the temporary, if it were this stream's.
    torch.cuda.synchronize()
    assert (y == 12).all()
    assert all((tensor == 1).all() for tensor in bystanders)


def test_cupy_launch_follows_cupys_stream_right_after_a_torch_call():
    cupy = pytest.importorskip("cupy")
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() - t < 2e8;); }',
        "spin",
    )
    x, y = cupy.zeros(8, "float32"), cupy.zeros(8, "float32")
    saxpy[1, 8](1.0, x, y, 8)
    with torch.cuda.stream(torch.cuda.Stream()):
        saxpy[1, 8](1.0, ones(), ones(), 8)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        spin((1,), (1,), ())
        x.fill(3)
        saxpy[1, 8](2.0, x, y, 8)
        assert y.get().tolist() == [6.0] * 8


def test_jax_array_is_read_but_never_written():
    jax = pytest.importorskip("jax")
    x, y = jax.numpy.full(8, 3.0), torch.zeros(8, device="cuda")
    saxpy[1, 8](2.0, x, y, 8)
    assert y.tolist() == [6.0] * 8
    with pytest.raises(ValueError, match="'y' may be written.*immutable"):
        saxpy[1, 8](2.0, y, x, 8)


@pytest.mark.parametrize("through_ffi", [False, True])
@pytest.mark.memcheck
def test_tvm_ffi_tensors_in_and_out(through_ffi):
    jitted = cl.jit(lambda x: (scaled(scaled(x)).view(10, -1).t(), x[5:], len(x)))
    x = torch.randn(100, device="cuda")
    y, tail, n = (jitted.ffi if through_ffi else jitted)(tvm_ffi.from_dlpack(x))
    assert isinstance(y, tvm_ffi.Tensor)
    assert torch.equal(torch.from_dlpack(y), (x * 4).view(10, -1).t())
    assert torch.equal(torch.from_dlpack(tail), x[5:])
    assert n == 100


def test_function_of_numbers_alone_gives_a_torch_tensor():
    result = cl.jit(lambda n, value: torch.full((n,), value, device="cuda"))(5, 1.5)
    assert result.tolist() == [1.5] * 5


def test_first_call_inside_a_capture_replays_after_the_function_is_gone():
    jitted, x, graph = cl.jit(lambda x: scaled(scaled(x)) + 1), ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = jitted(x)
    del jitted
    gc.collect()
    x.fill_(2)
    graph.replay()
    assert (y == 9).all()


def test_sixteen_threads_share_a_cold_function_while_another_runs_eager_triton(build_dir, caplog):
    jitted = cl.jit(uncompiled_wrapper())
    start, done = threading.Barrier(17), threading.Event()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(100 + 16 * number, device="cuda")
            start.wait()
            for factor in map(float, range(50)):
                torch.testing.assert_close(jitted(x, factor), torch.sigmoid(x * factor))

    def run_eagerly():
        x, calls = ones(1000), 0
        start.wait()
        while not done.is_set():
            calls += 1
            assert (scaled(x, float(calls)) == calls).all()
        return calls

    with caplog.at_level(logging.DEBUG, "cubin_launcher"), ThreadPoolExecutor(17) as pool:
        eager = pool.submit(run_eagerly)
        try:
            list(pool.map(work, range(16)))
        finally:
            done.set()
    assert eager.result() > 0
    assert jitted.trace_count == 1
    compiled = [message.split()[1] for message in caplog.messages if "compiling" in message]
    assert compiled == ["scale", "sigmoid"]


def chain(x):
    for _ in range(6):
        x = scaled(x)
    return x


def shrinking(x):
    y = scaled(scaled(x))
    return scaled(y[: len(x) // 2]), scaled(y[: len(x) // 4])


@pytest.mark.parametrize("wrapper", [chain, shrinking, lambda x: (scaled(x) + scaled(x)).sum()])
def test_peak_memory_is_no_more_than_eagers(wrapper):
    def peak(function):
        function(x)
        torch.cuda.reset_peak_memory_stats()
        function(x)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"]

    x = ones(2**22)
    jitted = cl.jit(wrapper)
    torch.testing.assert_close(jitted(x), wrapper(x))
    assert peak(jitted) <= peak(wrapper) + 8192


def test_version_counters_and_gradients():
    x = ones()
    cl.jit(lambda x: sample_kernels.increment[(1,)](x, 8, 8) and None)(x)
    assert x._version == 0
    cl.jit(lambda x: x.mul_(2))(x)
    assert x._version == 1
    cl.jit(lambda x: x.view(10, -1))(x).zero_()
    assert x._version == 2

    jitted, weight = cl.jit(lambda x: x * 2, strict=True), ones().requires_grad_()
    with torch.no_grad():
        assert (jitted(weight) == 2).all()
    with pytest.raises(cl.TraceError, match="cl.to_torch"):
        jitted(weight)


def test_running_out_of_memory_is_torchs_error():
    function = cl.jit(lambda x, n: (scaled(x), x.new_empty(n)))
    x = ones()
    gc.collect()
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        function(x, 2**42)
    assert torch.cuda.memory_allocated() == before
    assert torch.equal(function(x, 4)[0], 2 * x)


def test_results_come_from_torchs_current_pool_and_work_with_its_operators():
    function, x, pool = cl.jit(lambda x: (y := scaled(x), y[1:])), ones(), torch.cuda.MemPool()
    function(x)
    with torch.cuda.use_mem_pool(pool):
        y, view = function(x)
    assert [segment["address"] for segment in pool.snapshot()] == [y.data_ptr()]
    assert torch._C._dispatch_keys(y) == torch._C._dispatch_keys(view) == torch._C._dispatch_keys(x)
    assert (y.device, view.add_(1).sum().item(), y._version) == (x.device, 3 * 999, 1)


def test_results_come_from_an_allocator_that_was_plugged_in(run_python, tmp_path):
    source = tmp_path / "allocator.cc"
    source.write_text("""
        #include <cuda.h>
        extern "C" {
        CUdeviceptr last;
        CUdeviceptr take(size_t bytes, int, void*) { return cuMemAlloc(&last, bytes) ? 0 : last; }
        void give(CUdeviceptr, size_t, int, void*) {}
        }
    """)
    library = compile_host(source, tmp_path / "allocator.so", "-shared", "-fPIC")
    script = f"""
        import ctypes, torch, sample_kernels, cubin_launcher as cl

        plugged = torch.cuda.memory.CUDAPluggableAllocator("{library}", "take", "give")
        torch.cuda.memory.change_current_allocator(plugged)
        torch.cuda.synchronize()
        y = cl.jit(sample_kernels.scaled)(torch.ones(8, device="cuda"))
        assert y.data_ptr() == ctypes.c_uint64.in_dll(ctypes.CDLL("{library}"), "last").value
        assert y.tolist() == [2] * 8
    """
    run_python(script)
