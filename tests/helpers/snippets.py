"""Running the Python of a page of the docs, around the names that its text takes for granted."""

import math
import re
import typing
from pathlib import Path
from types import SimpleNamespace

import sample_kernels
import torch
import triton
import triton.language as tl

import cubin_launcher as cl

DOCS = Path(__file__).parents[2] / "docs"


def blocks_of(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)


def run_page(page, device):
    """In the working directory. Returns the names afterwards."""
    names = {"cl": cl, "torch": torch, **GIVEN[page](device)}
    for block in blocks_of(page):
        exec(compile(block, f"{page}.md", "exec"), names)
    return SimpleNamespace(**names)


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


@triton.jit
def scale_kernel(x, y, factor, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, factor * tl.load(x + i, mask=i < n), mask=i < n)


def _kernels(device):
    built = cl.cuda_kernel("__global__ void k(const float* x, float* y, int n) {}", "k")
    Path("k.cubin").write_bytes(built.compile("sm_90").data)
    x, y, out = (torch.ones(32, device=device) for _ in range(3))
    launch = {"grid": (1,), "block": 32, "shared_bytes": 64, "x": x, "y": y, "out": out, "n": 32}
    launch |= {"z": x.clone(), "scratch": x.clone(), "result": x[:1].clone(), "math": math}
    spec = cl.TensorSpec((4096,), "float32")
    return {"source": sample_kernels.SAXPY, "add_kernel": add_kernel, "spec": spec, **launch}


def _rms_norm(device):
    from liger_kernel.ops.rms_norm import rms_norm_forward

    x, w = (torch.ones(shape, device=device).bfloat16() for shape in ((8, 4096), 4096))
    return {"rms_norm_forward": rms_norm_forward, "x": x, "w": w}


def _graphs(device):
    _library().build("build", "sm_90")
    return _rms_norm(device)


def _calls(device):
    return {"s": 2, "softmax": cl.jit(sample_kernels.scaled), "x": torch.ones(8, device=device)}


def _square(x):
    return x * x


def _jax(device):
    import jax

    def decode_step(x, cache):
        sample_kernels.bumped(cache)
        return x * x

    wrappers = {"square_wrapper": _square, "update_in_place": sample_kernels.bumped}
    arrays = {"x": jax.numpy.ones(8), "cache": jax.numpy.zeros(8)}
    return {"jax": jax, "decode_step": decode_step, **wrappers, **arrays}


def _library():
    library = cl.Library("ops")
    library.add("sigmoid", sample_kernels.sigmoid, cl.TensorSpec((cl.Dim("n", max=64),), "float32"))
    return library


def _model(device):
    from onnx_models import Model

    sigmoid = cl.jit(sample_kernels.sigmoid)
    model = Model(lambda x, gain: sigmoid(x * gain))
    return {"model": model, "x": torch.ones(8, 32), "lib": _library()}


def _tensorrt(device):
    from lean_tensorrt import HAS_BUILDER, import_tensorrt

    trt, batch = import_tensorrt(), torch.export.Dim("batch", max=64)
    parser = SimpleNamespace(parse_from_file=lambda path: Path(path).read_bytes())
    if HAS_BUILDER:
        parser = trt.OnnxParser(trt.Builder(logger := trt.Logger()).create_network(), logger)
    return _model(device) | {
        "sigmoid": sample_kernels.sigmoid,
        "trt": trt,
        "parser": parser,
        "batch": batch,
    }


def _guide(device):
    return {"triton": triton, "scale_kernel": scale_kernel, "x": torch.ones(1024, device=device)}


def _outside_state(device):
    return {"model": SimpleNamespace(norm=torch.nn.RMSNorm(8))}


def _real_calls(device):
    x, w = torch.ones(8, 4, device=device), torch.ones(4, 2, device=device)
    lengths = torch.tensor([3, 5], device=device)
    return {"scaled": sample_kernels.scaled, "norms": [], "x": x, "w": w, "lengths": lengths}


def _training(device):
    from liger_kernel.transformers.softmax import LigerSoftmax

    x = torch.randn(4, 32, device=device, requires_grad=True)
    return {"softmax": LigerSoftmax(), "x": x, "grad": torch.ones_like(x)}


GIVEN = {
    "builtin-steps": lambda device: {
        "positions": torch.arange(40, device=device),
        "block_table": torch.tensor([7, 2, 5], device=device),
    },
    "training": _training,
    "real-calls": _real_calls,
    "outside-state": _outside_state,
    "guide": _guide,
    "kernels": _kernels,
    "jit": _rms_norm,
    "graphs": _graphs,
    "calls": _calls,
    "libraries": lambda device: {"typing": typing, **_rms_norm(device)},
    "torch": lambda device: {"square": cl.jit(_square), "x": torch.full((8,), 3.0, device=device)},
    "jax": _jax,
    "onnxruntime": _model,
    "tensorrt": _tensorrt,
}
