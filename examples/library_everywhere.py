"""One built library, called from torch, CuPy and JAX with identical bits."""

import numpy
import torch
from square_kernel import square

import cubin_launcher as cl

cl.set_build_dir("build")
lib = cl.Library("ops")
lib.add("square", square, cl.TensorSpec((cl.Dim("n", max=2**20),), "float32"))
path = lib.build("build", arch=None if torch.cuda.is_available() else "sm_90")
print("built", path)

if torch.cuda.is_available():
    import cupy
    import jax

    ops = cl.load(path)
    x = numpy.random.default_rng(0).standard_normal(1000, numpy.float32)
    results = {
        "torch": ops.square(torch.from_numpy(x).cuda()).cpu().numpy(),
        "CuPy": ops.square(cupy.asarray(x)).get(),
        "JAX": numpy.asarray(jax.jit(ops.square)(x)),
    }
    for name, result in results.items():
        assert result.tobytes() == (x * x).tobytes()
        print(f"{name}'s result matches NumPy's, bit for bit")
else:
    print("The launch needs an NVIDIA GPU, and torch sees none here.")
