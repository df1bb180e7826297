"""CUDA kernels with structs, tables, tensor maps, variables and configs, and wrappers for them."""

import ctypes
import dataclasses
from typing import NamedTuple

import numpy
import torch
import triton
import triton.language as tl

import cubin_launcher as cl

STRUCTS = """
struct Tensors { const float* __restrict__ x; float* y; };
struct Params : Tensors { int n; float scale; long long steps[2]; bool negates; };
__global__ void affine(const __grid_constant__ Params p) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < p.n) p.y[i] = (p.negates ? -p.scale : p.scale) * p.x[i * p.steps[0]] + p.steps[1];
}

__global__ void add_up(const float* const* parts, int count, float* total) {
  total[threadIdx.x] = 0;
  for (int i = 0; i < count; ++i) total[threadIdx.x] += parts[i][threadIdx.x];
}

struct Batch { float* tensors[4]; int sizes[4]; };
__global__ void bump_all(Batch batch) {
  if (threadIdx.x < batch.sizes[blockIdx.x]) batch.tensors[blockIdx.x][threadIdx.x] += 1;
}
"""
structs = cl.cuda_module(STRUCTS, ["affine", "add_up", "bump_all"])
affine, add_up, bump_all = (structs[name] for name in ("affine", "add_up", "bump_all"))


@dataclasses.dataclass
class Params:
    n: int  # The order need not be the compiler's.
    x: object
    y: object
    scale: float
    steps: list
    negates: bool = False


class ParamsTuple(NamedTuple):
    x: object
    y: object
    n: int
    scale: float
    steps: tuple
    negates: bool


def ctypes_params(pointer):
    rest = [("n", ctypes.c_int), ("scale", ctypes.c_float), ("steps", ctypes.c_int64 * 2)]
    fields = [("x", pointer), ("y", pointer), *rest, ("negates", ctypes.c_bool)]
    return type("Params", (ctypes.Structure,), {"_fields_": fields})


def numpy_params(pointer):
    rest = [("n", "i4"), ("scale", "f4"), ("steps", "i8", (2,)), ("negates", "?")]
    return numpy.dtype([("x", pointer), ("y", pointer), *rest], align=True)


WithAddresses, WithTensors = ctypes_params(ctypes.c_void_p), ctypes_params(ctypes.py_object)
WITH_ADDRESSES, WITH_TENSORS = numpy_params("u8"), numpy_params("O")


def _ctypes_by_field(x, y, n, scale):
    params = WithAddresses()
    params.x, params.y = ctypes.c_void_p(x.data_ptr()), y.data_ptr()
    params.n, params.scale = n, scale
    params.steps[0], params.steps[1] = x.stride(0), n
    return params


def _numpy_by_field(x, y, n, scale):
    params = numpy.zeros(1, dtype=WITH_ADDRESSES)
    params["x"], params[0]["y"] = x.data_ptr(), y.data_ptr()
    params["n"], params["scale"], params["steps"] = n, scale, [1, n]
    return params


FORMS = {
    "dataclass": lambda x, y, n, a: Params(n, x, y, a, [1, n]),
    "addresses_in_dataclass": lambda x, y, n, a: Params(n, x.data_ptr(), y.data_ptr(), a, [1, n]),
    "named_tuple": lambda x, y, n, a: ParamsTuple(x, y, n, a, (1, n), False),
    "dict": lambda x, y, n, a: dict(vars(Params(n, x, y, a, [1, n]))),
    "tuple": lambda x, y, n, a: (x, y, n, a, (1, n), False),
    "ctypes": lambda x, y, n, a: WithAddresses(x.data_ptr(), y.data_ptr(), n, a, steps=(1, n)),
    "tensors_in_ctypes": lambda x, y, n, a: WithTensors(x, y, n, a, (ctypes.c_int64 * 2)(1, n)),
    "ctypes_by_field": _ctypes_by_field,
    "numpy": lambda x, y, n, a: numpy.array(
        [(x.data_ptr(), y.data_ptr(), n, a, (1, n), False)], WITH_ADDRESSES
    ),
    "tensors_in_numpy": lambda x, y, n, a: numpy.array((x, y, n, a, (1, n), False), WITH_TENSORS),
    "numpy_by_field": _numpy_by_field,
}


def affine_with(form):
    def wrapper(x, scale):
        y, n = torch.empty_like(x), len(x)
        affine[(n + 63) // 64, 64](FORMS[form](x, y, n, scale))
        return y

    return wrapper


def sum_of_list(x, y):
    total = torch.empty_like(x)
    add_up[1, len(x)]([x, y * 2, x], 3, total)
    return total


def sum_of_table(x, y):
    doubled = y * 2
    table = torch.tensor([x.data_ptr(), doubled.data_ptr(), x.data_ptr()], device=x.device)
    other = x * 5  # It must not take the memory of `doubled`.
    add_up[1, len(x)](table.clone(), 3, total := torch.empty_like(x))
    return total + other * 0


@triton.jit
def _bump_through(table):
    target = tl.load(table + 2 * tl.program_id(0)).to(tl.pointer_type(tl.float32))
    mask = tl.arange(0, 64) < tl.load(table + 2 * tl.program_id(0) + 1)
    tl.store(target + tl.arange(0, 64), tl.load(target + tl.arange(0, 64), mask) + 1, mask)


def bump_through_table(x, y):
    rows = [[x.data_ptr(), len(x)], [y.data_ptr() + 4, len(y) - 1]]
    _bump_through[(2,)](torch.tensor(rows, dtype=torch.int64).to(x.device))


def bump_in_array(x, y):
    bump_all[2, 64]({"tensors": [x, y[1:]], "sizes": [len(x), len(y) - 1]})


TILES = r"""
#include <cuda.h>
struct Job { CUtensorMap map; float* out; };

__device__ void copy_tile(const CUtensorMap* map, float* out) {
  __shared__ alignas(128) float tile[8][32];
  __shared__ alignas(8) unsigned long long barrier;
  unsigned at = __cvta_generic_to_shared(&barrier), to = __cvta_generic_to_shared(tile);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(at));
    asm volatile("fence.proxy.async;");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 1024;" ::"r"(at));
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(map), "r"(0), "r"(8 * blockIdx.x), "r"(at) : "memory");
  }
  __syncthreads();
  asm volatile("{ .reg .pred p; wait: mbarrier.try_wait.parity.shared.b64 p, [%0], 0;"
               " @!p bra wait; }" ::"r"(at) : "memory");
  out[256 * blockIdx.x + threadIdx.x] = tile[threadIdx.x / 32][threadIdx.x % 32];
}
__global__ void alone(const __grid_constant__ CUtensorMap map, float* out) { copy_tile(&map, out); }
__global__ void inside(const __grid_constant__ Job job) { copy_tile(&job.map, job.out); }
"""
tiles = cl.cuda_module(TILES, ["alone", "inside"])


def padded_twice(x):
    """Each result is `x`, with rows up to a multiple of 8 and 32 columns."""
    count = (len(x) + 7) // 8
    zeros, nans = x.new_empty(8 * count, 32), x.new_empty(8 * count, 32)
    tiles["alone"][count, 256](cl.TensorMap(x, (8, 32), readonly=True), zeros)
    job = {"map": cl.TensorMap(x, [8, 32], fill_nan=True, readonly=True), "out": nans}
    tiles["inside"][count, 256](job)
    return zeros, nans


VARIABLES = """
#include <cuda_fp16.h>
__device__ float stored;
__constant__ float taps[2][4];
namespace counts { __device__ unsigned launches; }
__device__ __half2 pairs[3];
struct Mixed { int a; float b; };
__device__ Mixed mixed;
__global__ void put(float value) { stored = value, ++counts::launches; }
template <int N> __global__ void get(float* out) { *out = N * stored; }
extern "C" __global__ void weigh(float* x) {
  x[threadIdx.x] *= taps[threadIdx.x / 4][threadIdx.x % 4];
}
"""
KERNELS = ["put", "get<2>", "weigh"]

SCALING = """
template <int Items> __global__ void scale(float* x, int n) {
  static_assert(Items < 100, "too many");
  __shared__ float waste[WASTE];
  waste[threadIdx.x % WASTE] = 0;
  __syncthreads();
  for (int turn = 0; turn < DELAY; ++turn) __nanosleep(1000);
  int first = (blockIdx.x * blockDim.x + threadIdx.x) * Items;
  for (int i = first; i < min(first + Items, n); ++i) x[i] = 2 * x[i] + waste[i % WASTE];
}
"""


def config(items=1, block=64, delay=0, waste=1):
    return {"ITEMS": items, "BLOCK": block, "DELAY": delay, "WASTE": waste}


UNFIT = [config(items=100), config(waste=2**20), config(block=2048)]


def tuned_scale(*configs):
    kernel = cl.cuda_kernel(SCALING, "scale<ITEMS>", configs=configs, key=["n"])

    def geometry(meta):
        return triton.cdiv(meta["n"], meta["ITEMS"] * meta["BLOCK"]), meta["BLOCK"]

    def double(x):
        kernel[geometry](x, x.shape[0])

    return double


HOST_CODE = """
#include <cstdio>
#include <thrust/complex.h>
#include <vector>
template <class T> __global__ void square(thrust::complex<T>* z) {
  z[threadIdx.x] *= z[threadIdx.x];
}
namespace { __global__ void fill(float* x) { x[threadIdx.x] = VALUE; } }
int main() {
  std::vector<float> host(4);
  fill<<<1, 4>>>(host.data());
  std::printf("%f", host[0]);
}
"""

NESTED = """
__global__ void leaf(int* x) { x[threadIdx.x] = 7; }
__global__ void root(int* x) { leaf<<<1, 4>>>(x); }
"""
