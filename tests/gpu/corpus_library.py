"""A library of three third-party wrappers and a CUDA kernel, for `cubin-launcher build`."""

import corpus
from sample_kernels import SAXPY

import cubin_launcher as cl

kernel = cl.cuda_kernel(SAXPY, "saxpy")


def saxpy(a, x, y):
    result = y.clone()
    kernel[(len(x) + 255) // 256, 256](a, x, result, len(x))
    return result


def make_library():
    library, vector = corpus.library(), cl.TensorSpec((cl.Dim("n", max=2**20),), "float32")
    library.add("saxpy", saxpy, float, vector, vector)
    corpus.shorten_autotuning()
    return library
