"""The same small wrappers, reached by every route that a call can take."""

import functools
import tempfile
import types

import sample_kernels
import torch
from fake_driver.tensors import Foreign
from libraries import build_in_this_process, vector

import cubin_launcher as cl
from cubin_launcher.compat.tvm_ffi_api import tvm_ffi

# "bare" is a library on its own runtime, which is what a C++ host calls.
ROUTES = ("direct", "jit", "ffi", "library", "bare")

_SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
__global__ void take_floats(double* out, __half h, __nv_bfloat16 b, float f, double d) {}
__global__ void take_integers(float* x, int n, unsigned count, long long wide) {}
__global__ void take_tensors(const float* x, float* y) {}
"""
_floats, _integers, _tensors = (
    cl.cuda_kernel(_SOURCE, f"take_{name}") for name in ("floats", "integers", "tensors")
)
_store_floats, _interleaved, _scale, _tiles = map(
    cl.triton_kernel,
    (
        sample_kernels.store_floats,
        sample_kernels.interleaved,
        sample_kernels.scale,
        sample_kernels.copy_tiles_described_on_device,
    ),
)


class Sized(Foreign):
    """Has what the wrappers ask of a tensor when they run untraced."""

    def __len__(self):
        return len(self.tensor)

    def numel(self):
        return self.tensor.numel()


def foreign(*shape, device=0):
    return Sized(torch.empty(shape), device)


def cuda_floats(out, value):
    _floats[1, 1](out, value, value, value, value)


def triton_floats(out, value):
    _store_floats[(1,)](out, value, value, value, value)


def integers(x, n, count, wide):
    _integers[1, 1](x, n, count, wide)


def folded(out, n, m):
    _interleaved[(1,)](out, None, n, 10, 1, True, m)


def cuda_grid(x, across, down, deep):
    _tensors[(across, down, deep), 1](x, x)


def triton_grid(x, across, down, deep):
    _scale[(across, down, deep)](x, x, 2.0, 8, 8)


def shared(x, size):
    _tensors[1, 1, size](x, x)


def cuda_pair(x, y):
    _tensors[1, 1](x, y)


def triton_pair(x, y):
    _scale[(1,)](x, y, 2.0, x.numel(), 1024)


def tiles(x):
    _tiles[(len(x) // 16,)](x, x, len(x))


def product(x, n):
    _integers[1, 1](x, 0, 0, x.numel() * n)


def tall(x, n):
    _tensors[1, 1](x, torch.empty(n, 8, device=x.device))


def roomy(x):
    _tensors[1, 1, 100_000](x, y := torch.empty_like(x))
    return y


def cleared(x):
    return torch.zeros_like(x)


def described(x):
    return sample_kernels.add_one_with_host_descriptors(x)


_MATRIX = cl.TensorSpec((cl.Dim("rows", max=4), cl.Dim("columns", max=100)), "float32")
_DECLARED = {
    cuda_floats: (vector(4, "float64"), float),
    triton_floats: (vector(4, "float64"), float),
    integers: (vector(8), int, int, int),
    folded: (vector(4, "int64"), int, int),
    cuda_grid: (vector(8), int, int, int),
    triton_grid: (vector(8), int, int, int),
    shared: (vector(8), int),
    cuda_pair: (_MATRIX, _MATRIX),
    triton_pair: (_MATRIX, _MATRIX),
    tiles: (cl.TensorSpec((cl.Dim("n", min=16, max=16000, multiple_of=16), 32), "float32"),),
    product: (vector(8), int),
    tall: (vector(8), int),
    roomy: (vector(8),),
    cleared: (vector(8),),
    described: (cl.TensorSpec((16, 32), "float32"),),
}


@functools.cache
def _built():
    library, folder = cl.Library("routes"), tempfile.TemporaryDirectory()
    for wrapper, arguments in _DECLARED.items():
        library.add(wrapper.__name__, wrapper, *arguments)
    return build_in_this_process(library, folder.name), folder  # It is removed when collected.


def library_path():
    return _built()[0]


@functools.cache
def wrappers(route):
    """Has each wrapper of this file as an attribute."""
    if route == "library":
        return cl.load(library_path())
    if route == "bare":
        return tvm_ffi.load_module(str(library_path()))
    make = {"direct": lambda f: f, "jit": cl.jit, "ffi": lambda f: cl.jit(f).ffi}[route]
    return types.SimpleNamespace(**{wrapper.__name__: make(wrapper) for wrapper in _DECLARED})
