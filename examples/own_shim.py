"""A Triton kernel behind a few lines of your own C++. Its CUBIN says all that the launch takes."""

import torch
import triton
import triton.language as tl
import tvm_ffi.cpp
from cuda import pathfinder

import cubin_launcher as cl

SHIM = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/cuda/cubin_launcher.h>

TVM_FFI_EMBED_CUBIN(cubin);

void square(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
  static auto kernel = TVM_FFI_EMBED_CUBIN_GET_KERNEL(cubin, SYMBOL);
  void *x_data = x.data_ptr(), *y_data = y.data_ptr(), *hidden = nullptr;
  int n = x.numel();
  void* parameters[] = {PARAMETERS};
  auto stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  TVM_FFI_CHECK_CUBIN_LAUNCHER_CUDA_ERROR(
      kernel.Launch(parameters, {(n + 255u) / 256, 1, 1}, {BLOCK}, stream, SHARED_BYTES));
}
"""


@triton.jit
def square_kernel(x_data, y_data, n, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    x = tl.load(x_data + i, mask=i < n)
    tl.store(y_data + i, x * x, mask=i < n)


cl.set_build_dir("build")
# Triton compiles for what it can tell of the examples: here aligned tensors, and any 32-bit n.
spec = cl.TensorSpec((1001,), "float32")
arch = None if torch.cuda.is_available() else "sm_90"
cubin = cl.triton_kernel(square_kernel).compile(arch, spec, spec, 1001, TILE=256)
assert cubin.scratch_bytes == 0, "the hidden parameters may be null"

macros = {
    "TVM_FFI_CUBIN_LAUNCHER_USE_DRIVER_API": 1,
    "SYMBOL": f'"{cubin.symbol}"',
    "PARAMETERS": ", ".join("&hidden" if p.is_hidden else f"&{p.name}" for p in cubin.parameters),
    "BLOCK": ", ".join(map(str, cubin.block)),
    "SHARED_BYTES": cubin.shared_bytes,
}
source = "".join(f"#define {name} {value}\n" for name, value in macros.items()) + SHIM

if torch.cuda.is_available():
    headers = map(pathfinder.find_nvidia_header_directory, ("cudart", "nvcc"))
    shim = tvm_ffi.cpp.load_inline(
        "own_shim",
        cpp_sources=source,
        functions="square",
        embed_cubin={"cubin": cubin.path.read_bytes()},
        extra_include_paths=[*filter(None, headers)],
        extra_ldflags=[pathfinder.load_nvidia_dynamic_lib("cuda").abs_path],
        build_directory="build/own_shim",
    )
    x = torch.randn(5000, device="cuda")
    shim.square(x, y := torch.empty_like(x))
    torch.testing.assert_close(y, x * x)
    print("launched", cubin.path, "and it matches torch")
else:
    print("built", cubin.path, "with", cubin.parameters)
    print("The launch needs an NVIDIA GPU, and torch sees none here.")
