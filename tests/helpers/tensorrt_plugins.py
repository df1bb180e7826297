"""Driving a plugin library through tensorrt_host.cc, since no test can count on a builder."""

import ctypes
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_driver import build_library

import cubin_launcher as cl
from cubin_launcher.library.format.engines import TENSORRT


def _headers():
    try:
        return TENSORRT.find_headers(True)
    except cl.CompileError:
        return None


needs_tensorrt_headers = pytest.mark.skipif(
    _headers() is None, reason="needs NvInferRuntime.h in $TENSORRT_INCLUDE_DIR"
)

_DTYPES = {number: getattr(torch, name) for name, number in TENSORRT.dtypes.items()}


class _Dims(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int32), ("sizes", ctypes.c_int64 * 8))


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("now", _Dims), ("dtype", ctypes.c_int32), ("format_and_scale", ctypes.c_int32 * 2)),
        *((name, _Dims) for name in ("least", "most", "best")),
    )


class _Field(ctypes.Structure):
    _fields_ = (
        *(("name", ctypes.c_char_p), ("data", ctypes.c_char_p)),
        *(("kind", ctypes.c_int32), ("length", ctypes.c_int32)),
    )


@functools.cache
def _host():
    source = Path(__file__).with_name("tensorrt_host.cc")
    host = ctypes.CDLL(build_library("tensorrt_host", [source], "-isystem", str(_headers())))
    host.logged.restype, host.configure.restype = ctypes.c_char_p, ctypes.c_int64
    return host


def _checked(answer, failed):
    if failed:
        raise RuntimeError(_host().logged().decode())
    return answer


def _field(name, value):
    """As TensorRT's ONNX parser passes an attribute."""
    if isinstance(value, bytes):
        return _Field(name.encode(), value, 6, len(value) + 1)
    kind, dtype = (5, np.int32) if isinstance(value, int) else (1, np.float32)
    return _Field(name.encode(), dtype(value).tobytes(), kind, 1)


def run_plugin(library, name, inputs, rows=(1, 64), stream=0, registry=None, **attributes):
    """`rows` is the profile's range for axis 0 of the first input. Gives outputs and workspace."""
    fields = [_field(*item) for item in attributes.items()]
    count = _host().create(
        registry, bytes(library), name.encode(), (_Field * len(fields))(*fields), len(fields)
    )
    tensors = (_Tensor * (len(inputs) + _checked(count, count < 0)))()
    for index, (tensor, x) in enumerate(zip(tensors, inputs, strict=False)):
        tensor.dtype = TENSORRT.dtypes[str(x.dtype).removeprefix("torch.")]
        tensor.now, tensor.least, tensor.most = (
            _Dims(x.ndim, (len(x) if index else size, *x.shape[1:])) for size in (len(x), *rows)
        )
    size = _host().configure(tensors, len(inputs), count)
    workspace = inputs[0].new_zeros(_checked(size, size < 0), dtype=torch.uint8)
    outputs = [
        inputs[0].new_zeros(t.now.sizes[: t.now.rank], dtype=_DTYPES[t.dtype])
        for t in tensors[len(inputs) :]
    ]
    data = (ctypes.c_void_p * len(tensors))(*(x.data_ptr() for x in (*inputs, *outputs)))
    pointers = ctypes.c_void_p(workspace.data_ptr()), ctypes.c_void_p(stream)
    return _checked((outputs, workspace), _host().enqueue(data, len(inputs), *pointers))
