import math
import threading

import numpy as np
import pytest
import torch
from sample_kernels import SAXPY

import cubin_launcher as cl

saxpy = cl.cuda_kernel(SAXPY, "saxpy")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


@pytest.mark.memcheck
def test_template_kernel_with_half_precision():
    source = """
    #include <cuda_fp16.h>
    template <class T, int N> __global__ void scale(const T* x, T* y) {
      y[threadIdx.x] = x[threadIdx.x] * T(N);
    }"""
    x = torch.randn(64, device="cuda").half()
    y = torch.empty_like(x)
    cl.cuda_kernel(source, "scale<__half, 4>")[1, 64](x, y)
    assert torch.equal(y, x * 4)


@pytest.mark.parametrize(
    "value", [0.125, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8 + 2**-40, 1e-7, 7e4, math.inf, math.nan]
)
def test_scalars_get_the_bits_that_cpp_conversions_give(value):
    source = """
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    __global__ void both(double* out, __half h, __nv_bfloat16 b, float f, double d) {
      double pairs[] = {float(h), float(__double2half(d)), float(b), float(__double2bfloat16(d)),
                        f, float(d)};
      for (int i = 0; i < 6; ++i) out[i] = pairs[i];
    }"""
    out = zeros(3, 2, dtype=torch.float64)
    cl.cuda_kernel(source, "both")[1, 1](out, value, value, value, value)
    torch.testing.assert_close(out[:, 0], out[:, 1], rtol=0, atol=0, equal_nan=True)
    assert out[2, 0] != 0


@pytest.mark.memcheck
def test_structs_vectors_wide_integers_and_null():
    source = """
    struct Affine { char tag; double slope; };
    __global__ void take(long long* out, bool flag, Affine a, float2 v, long long big,
                         unsigned long long huge, const float* absent) {
      long long seen[] = {flag, a.tag, (long long)a.slope, (long long)v.y, big,
                          (long long)(huge >> 1), absent == nullptr};
      for (int i = 0; i < 7; ++i) out[i] = seen[i];
    }"""
    affine = np.array((7, 9.0), np.dtype([("tag", "i1"), ("slope", "f8")], align=True))[()]
    out = zeros(7, dtype=torch.int64)
    kernel = cl.cuda_kernel(source, "take")
    kernel[1, 1](out, True, affine, np.complex64(3 + 4j), 2**40, 2**64 - 2, None)
    assert out.tolist() == [1, 7, 9, 4, 2**40, 2**63 - 1, 1]


@pytest.mark.memcheck
def test_shared_memory_up_to_the_devices_maximum():
    source = """
    __global__ void last(int* out, int bytes) {
      extern __shared__ volatile char memory[];
      memory[bytes - 1] = 5;
      *out = bytes + memory[bytes - 1];
    }"""
    kernel, out = cl.cuda_kernel(source, "last"), zeros(1, dtype=torch.int32)
    limit = torch.cuda.get_device_properties().shared_memory_per_block_optin
    for size in (48 * 1024, 48 * 1024 + 1, limit):
        kernel[1, 1, size](out, size)
        assert out.item() == size + 5
    with pytest.raises(ValueError, match=f"at most {limit} bytes.* got {limit + 1}"):
        kernel[1, 1, limit + 1](out, 1)


def test_grid_of_more_than_two_to_the_32_blocks():
    source = """
    __global__ void corner(int* out) {
      if (blockIdx.x == 16383 && blockIdx.y == 16383 && blockIdx.z == 15) *out = 1;
    }"""
    out = zeros(1, dtype=torch.int32)
    cl.cuda_kernel(source, "corner")[(16384, 16384, 16), 1](out)
    assert out.item() == 1


@pytest.mark.skipif(torch.cuda.get_device_capability() < (9, 0), reason="needs clusters")
@pytest.mark.parametrize(
    ("attribute", "cluster", "size"),
    [("__cluster_dims__(2, 1, 1)", None, 2), ("", 4, 4), ("", 16, 16)],
)
@pytest.mark.memcheck
def test_cluster_launch(attribute, cluster, size):
    source = f"""
    __global__ void {attribute} ranks(int* out) {{
      out[blockIdx.x] = __clusterRelativeBlockRank();
    }}
    """
    out = zeros(32, dtype=torch.int32)
    cl.cuda_kernel(source, "ranks", cluster=cluster)[32, 1](out)
    assert out.tolist() == [i % size for i in range(32)]


@pytest.mark.memcheck
def test_cooperative_launch_synchronises_the_grid():
    source = """
    #include <cooperative_groups.h>
    __global__ void count(int* total, int* seen) {
      atomicAdd(total, 1);
      cooperative_groups::this_grid().sync();
      seen[blockIdx.x] = *(volatile int*)total;
    }"""
    kernel = cl.cuda_kernel(source, "count", cooperative=True)
    total, seen = zeros(1, dtype=torch.int32), zeros(16, dtype=torch.int32)
    kernel[16, 32](total, seen)
    assert seen.tolist() == [16 * 32] * 16
    with pytest.raises(cl.DriverError, match="COOPERATIVE_LAUNCH_TOO_LARGE.*smaller grid"):
        kernel[1_000_000, 32](total, seen)


@pytest.mark.parametrize("suffix", [".cubin", ".ptx"])
@pytest.mark.memcheck
def test_loaded_kernel_computes(suffix):
    path = saxpy.compile().path.with_suffix(suffix)
    x, y = torch.randn(100, device="cuda"), zeros(100)
    cl.load_kernel(path, "saxpy", signature="float, const float*, float*, int")[1, 128](
        2, x, y, 100
    )
    assert torch.equal(y, 2 * x)


def test_first_cuda_action_of_a_thread_cold_and_warm():
    kernel = cl.cuda_kernel(SAXPY + "// not loaded yet", "saxpy", options=["-lineinfo"])
    x, y = zeros(8) + 1, zeros(8)
    for _ in range(2):
        thread = threading.Thread(target=kernel[1, 8], args=(1.0, x, y, 8))
        thread.start()
        thread.join()
    assert y.tolist() == [2.0] * 8


def test_very_first_launch_inside_a_capture_replays_after_the_kernel_is_gone():
    kernel = cl.cuda_kernel(SAXPY.replace("+= a", "+= 3 * a"), "saxpy")
    x, y = zeros(8) + 1, zeros(8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel[1, 8](1.0, x, y, 8)
    del kernel
    graph.replay()
    graph.replay()
    assert y.tolist() == [6.0] * 8


def test_child_launches_after_compile_and_fork(run_python):
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    script = f"""
        import os, torch, cubin_launcher as cl
        from sample_kernels import SAXPY, scaled

        kernel = cl.cuda_kernel(SAXPY + f"// {{os.getpid()}}", "saxpy")
        ptx = kernel.compile("{arch}").path.with_suffix(".ptx")
        cl.load_kernel(ptx, "saxpy", signature="float, float*, float*, int").compile("{arch}")
        jitted = cl.jit(scaled)
        jitted.compile("{arch}", cl.TensorSpec((8,), "float32"))
        if os.fork() == 0:
            x = torch.ones(8, device="cuda")
            y = jitted(x)
            kernel[1, 8](1.0, x, y, 8)
            print(y.sum().item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script).strip() == "24.0"


def test_launches_again_after_the_device_was_reset(run_python):
    run_python("""
        import ctypes, cubin_launcher as cl
        from cubin_launcher import dtypes
        from cubin_launcher.shim.loader import native

        cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        store = cl.cuda_kernel("__global__ void store(int* x, int n) { *x = n; }", "store")
        for value in (1, 2):
            assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0) == 0
            assert cuda.cuCtxSetCurrent(handle) == cuda.cuMemAlloc_v2(ctypes.byref(handle), 4) == 0
            int32 = dtypes.BY_NAME["int32"].packed
            x = native().ffi.tensor_at((1,), (1,), int32, handle.value, 0)
            store[1, 1](x, value)
            assert cuda.cuMemcpyDtoH_v2(ctypes.byref(stored := ctypes.c_int()), handle, 4) == 0
            assert stored.value == value
            assert cuda.cuDevicePrimaryCtxReset_v2(0) == 0
    """)
