"""The faults that only a real driver can show: lost contexts, captures, ordering and fork."""

import threading

import pytest
import sample_kernels
import torch
from libraries import build_in_this_process, vector

import cubin_launcher as cl
from cubin_launcher.compat.tvm_ffi_api import tvm_ffi

SLOW = 200_000_000  # GPU cycles: about a tenth of a second.


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    library = cl.Library("ops")
    library.add("scaled", sample_kernels.scaled, vector(cl.Dim("n", max=4096)))
    rows = cl.Dim("rows", min=16, max=16000, multiple_of=16)
    library.add(
        "tiles",
        sample_kernels.add_one_with_device_descriptors,
        cl.TensorSpec((rows, 32), "float32"),
    )
    return str(build_in_this_process(library, tmp_path_factory.mktemp("library"), arch=None))


@pytest.fixture(params=[cl.load, tvm_ffi.load_module], ids=["cl", "bare"])
def ops(request, path):
    return request.param(path)


def check_two_streams(add_one):
    inputs = [torch.randn(rows, 32, device="cuda") for rows in (16, 16000) * 10]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for index, x in enumerate(inputs):
        with torch.cuda.stream(streams[index // 2 % 2]):
            results.append(add_one(x))
    torch.cuda.synchronize()
    assert all(torch.equal(y, x + 1) for x, y in zip(inputs, results, strict=True))


def test_direct_launches_on_two_streams_keep_their_descriptors_apart():
    kernel = cl.triton_kernel(sample_kernels.copy_tiles_described_on_device)

    def add_one(x):
        kernel[(len(x) // 16,)](x, y := torch.empty_like(x), len(x))
        return y

    check_two_streams(add_one)


def test_library_calls_on_two_streams_keep_their_descriptors_apart(ops):
    check_two_streams(ops.tiles)


def test_library_computes_unaligned_and_odd_sizes_after_aligned_ones(ops):
    x = torch.randn(4096, device="cuda")
    for part in (x[:32], x[1:33], x[:17], x[:1], x[:5], x[1:]):
        assert torch.equal(ops.scaled(part), 2 * part)


def test_library_waits_for_a_slow_producer(ops):
    x = torch.zeros(1000, device="cuda")
    ops.scaled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        y = ops.scaled(x.fill_(3))
    torch.cuda.synchronize()
    assert (y == 6).all()


def test_library_call_is_a_threads_first_cuda_action(ops):
    x, results = tvm_ffi.from_dlpack(torch.ones(100, device="cuda")), []
    torch.cuda.synchronize()
    for _ in ("cold", "warm"):
        thread = threading.Thread(target=lambda: results.append(ops.scaled(x)))
        thread.start()
        thread.join()
    torch.cuda.synchronize()
    assert [torch.from_dlpack(y).sum().item() for y in results] == [200, 200]


@pytest.mark.parametrize(
    "make",
    ["cl.jit(sample_kernels.scaled)", "cl.load(path).scaled", "tvm_ffi.load_module(path).scaled"],
)
def test_processs_first_launch_inside_a_capture_replays_after_collection(run_python, path, make):
    script = f"""
        import gc, torch, sample_kernels, cubin_launcher as cl
        from cubin_launcher.compat.tvm_ffi_api import tvm_ffi

        path = {path!r}
        function, x, graph = {make}, torch.zeros(100, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = function(x)
        del function
        gc.collect()
        x.fill_(3)
        graph.replay()
        print(y.sum().item())
    """
    assert run_python(script).strip() == "600.0"


def test_contexts_a_b_a_each_run_the_kernel_and_stay_current(run_python):
    script = """
        import ctypes, cubin_launcher as cl
        from cubin_launcher import dtypes
        from cubin_launcher.shim.loader import native

        cuda, int32 = ctypes.CDLL("libcuda.so.1"), dtypes.BY_NAME["int32"].packed
        a, b, address, current = (ctypes.c_void_p() for _ in range(4))
        assert cuda.cuInit(0) == 0
        for context in (a, b):
            assert cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
        store = cl.cuda_kernel("__global__ void store(int* x, int n) { *x = n; }", "store")
        for value, context in enumerate((a, b, a), 1):
            assert cuda.cuCtxSetCurrent(context) == 0
            assert cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(4)) == 0
            x = native().ffi.tensor_at((1,), (1,), int32, address.value, 0)
            store[1, 1, 50_000](x, value)  # More shared memory than a kernel gets unasked.
            assert cuda.cuCtxGetCurrent(ctypes.byref(current)) == 0
            stored = ctypes.c_int()
            assert cuda.cuMemcpyDtoH_v2(ctypes.byref(stored), address, ctypes.c_size_t(4)) == 0
            print(stored.value, current.value == context.value)
    """
    assert run_python(script).splitlines() == ["1 True", "2 True", "3 True"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_call_runs_on_its_tensors_gpu_while_another_is_current(ops):
    for function in (cl.jit(sample_kernels.scaled), ops.scaled):
        for device in (0, 1, 0):
            x = torch.randn(100, device=device)
            y = function(x)
            assert (y.device, torch.cuda.current_device()) == (x.device, 0)
            assert torch.equal(y, 2 * x)


def test_kernel_fault_is_explained_and_the_process_exits_cleanly(run_python, path):
    script = f"""
        import pytest, torch, sample_kernels, cubin_launcher as cl
        from cubin_launcher.compat.tvm_ffi_api import tvm_ffi

        store = cl.cuda_kernel("__global__ void store(float* x) {{ *x = 1; }}", "store")[1, 1]
        x, path = torch.ones(100, device="cuda"), {path!r}
        functions = cl.jit(sample_kernels.scaled), cl.load(path).scaled
        functions += (tvm_ffi.load_module(path).scaled,)
        kept = [f(given) for f in functions for given in (x, tvm_ffi.from_dlpack(x))]
        store(x)
        store(None)
        with pytest.raises(RuntimeError, match="illegal memory access"):
            torch.cuda.synchronize()
        try:
            store(x)
        except cl.DriverError as error:
            print(error)
    """
    assert "for store with CUDA_ERROR_ILLEGAL_ADDRESS (700); an earlier" in run_python(script)


def test_child_calls_a_library_that_its_parent_loaded(run_python, path):
    script = f"""
        import os, torch, cubin_launcher as cl
        from cubin_launcher.compat.tvm_ffi_api import tvm_ffi

        functions = cl.load({path!r}).scaled, tvm_ffi.load_module({path!r}).scaled
        if os.fork() == 0:
            x = torch.ones(8, device="cuda")
            print(*(function(x).sum().item() for function in functions), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script).split() == ["16.0", "16.0"]
