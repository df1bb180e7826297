"""The objects in pickles-1.zip and model-1.pt, which the first release wrote, once.

python -c "import pickled; pickled.write()"
"""

import functools
import pickle
import tempfile
import zipfile
from pathlib import Path

import torch

import cubin_launcher as cl

SOURCE = """
#include "factor.h"
extern "C" __global__ void scale(const float* x, float* y, int n) { y[n] = x[n] * FACTOR + SHIFT; }
"""
SIGNATURE = "const float* x, float* y, int n"
OPTIONS = {
    "options": ["-DSHIFT=1"],
    "headers": {"factor.h": "#define FACTOR 2"},
    "strided": ["x"],
    "cluster": 2,
}
scale = cl.cuda_kernel(SOURCE, "scale", **OPTIONS)


def scaled(x, n=0):
    y = torch.empty_like(x)
    scale[2, 32](x, y, n)
    return y


def in_place(x, y):
    scale[2, 32](x, y, 0)


def nested(pair, *, settings):
    return scaled(pair[0], pair[1] + settings["shift"])


def backward(inputs, results, grads):
    return grads


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scaled(x)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0))
        self.function, self.kernel = cl.jit(scaled), scale


def objects():
    with tempfile.TemporaryDirectory() as folder:  # A pickle must not need the file.
        (path := Path(folder, "scale.cu")).write_text(SOURCE)
        from_file = cl.cuda_kernel(path, "scale", **OPTIONS)
    cubin, rows = scale.compile("sm_90"), cl.Dim("rows", min=2, max=64, multiple_of=2, tune_at=[8])
    vector, library = cl.TensorSpec((rows,), "float32"), cl.Library("kept")
    library.add("plain", cl.jit(scaled), vector, int)
    library.add("nested", nested, (vector, rows), settings={"shift": 1})
    ops = cl.load("library-1.elf", graphs=True)
    ptx = cubin.path.with_suffix(".ptx").read_bytes()
    return {
        "jit": cl.jit(scaled),
        "jit_with_graphs": cl.jit(functools.partial(scaled, n=3), graphs=True),
        "jit_of_apply": cl.jit(Scaled.apply),
        "cuda_from_text": scale,
        "cuda_from_file": from_file,
        "loaded_cubin": cl.load_kernel(cubin.data, "scale", signature=SIGNATURE, strided=[0]),
        "loaded_ptx": cl.load_kernel(ptx, "scale", signature=SIGNATURE, cooperative=True),
        "cubin": cubin,
        "spec": vector,
        "library": library,
        "exports": [ops.bumped, ops.mixed_into],
        "jax_with_backward": cl.to_jax(scaled, backward),
        "jax_with_writes": cl.to_jax(in_place, writes=["y"]),
        "jax_of_export": cl.to_jax(ops.bumped),
        "errors": [kind("why") for kind in (cl.CompileError, cl.DriverError, cl.TraceError)],
        "public_names": {name: getattr(cl, name) for name in cl.__all__},
    }


def write():
    with zipfile.ZipFile("pickles-1.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in objects().items():
            archive.writestr(name, pickle.dumps(value))
    torch.save(Model(), "model-1.pt")
