"""The fake libcuda.so.1, loaded into this process under the real one's name."""

import contextlib
import ctypes
import functools
import json
import os
import shlex
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cxx_host import CUDA_INCLUDE_DIR, package_dir

from cubin_launcher import disk_cache

HERE = Path(__file__).parent


def build_library(name, sources, *flags):
    """Compiles test-only C++ into the build directory."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    entry = disk_cache.Item(
        "tests", name, [[path.read_text() for path in sources], flags, compiler]
    )
    if entry.read() is None:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                *compiler,
                "-std=c++20",
                "-O1",
                "-shared",
                "-fPIC",
            ]
            command += ["-Wall", "-Wextra", "-Werror", "-o", f"{folder}/out.so"]
            command += [*(path for path in sources if path.suffix == ".cc"), *flags]
            command += ["-isystem", CUDA_INCLUDE_DIR]
            command += ["-isystem", package_dir("tvm_ffi") / "include"]
            subprocess.run(command, check=True)
            entry.write(disk_cache.Stored({}, {".so": Path(folder, "out.so").read_bytes()}))
    return entry.path(".so")


@dataclass
class Launch:
    symbol: str
    device: int
    context: int
    stream: int
    grid: tuple
    block: tuple
    shared: int
    code: bytes
    attributes: dict
    params: list  # As bytes, of the sizes in the CUBIN's own table.
    graph: int  # The number of the graph that held it, or 0.

    def unpack(self, formats):
        """One `struct` format letter for each parameter."""
        return [struct.unpack(f"<{f}", p)[0] for f, p in zip(formats, self.params, strict=True)]

    @property
    def integers(self):
        return [int.from_bytes(p, "little", signed=True) for p in self.params]


def read_launches(log):
    return [
        Launch(
            **record
            | {"grid": tuple(record["grid"]), "block": tuple(record["block"])}
            | {"code": bytes.fromhex(record["code"])}
            | {"params": list(map(bytes.fromhex, record["params"]))}
        )
        for record in map(json.loads, log.splitlines())
    ]


class Driver:
    def __init__(self):
        sources = [HERE / name for name in ("libcuda.cc", "graphs.cc", "exchange.cc", "state.h")]
        self.path = build_library("libcuda", sources, "-Wl,-soname,libcuda.so.1")
        self.lib = ctypes.CDLL(self.path)
        self.lib.fake_launches.restype = ctypes.c_char_p
        self.lib.fake_allocated_bytes.restype = ctypes.c_size_t
        self.lib.fake_new_context.restype = ctypes.c_void_p
        self.lib.fake_exchange_api.restype = ctypes.c_void_p
        self.lib.fake_plain_exchange_api.restype = ctypes.c_void_p

    def reset(self):
        self.lib.fake_reset()
        self.set_torch_stream(0)

    @property
    def launches(self):
        return read_launches(self.lib.fake_launches())

    @property
    def allocated_bytes(self):
        return self.lib.fake_allocated_bytes()

    def count(self, call=""):
        return self.lib.fake_count(call.encode())

    def fail_once(self, call, error=1):
        self.lib.fake_fail_once(call.encode(), error)

    def set_torch_stream(self, handle):
        self.lib.fake_set_torch_stream(ctypes.c_void_p(handle))

    def set_capturing(self, handle):
        self.lib.fake_set_capturing(ctypes.c_void_p(handle))

    def current_context(self):
        context = ctypes.c_void_p()
        self.lib.cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    @contextlib.contextmanager
    def new_context(self, device):
        context = ctypes.c_void_p(self.lib.fake_new_context(device))
        self.lib.cuCtxPushCurrent_v2(context)
        try:
            yield context.value
        finally:
            self.lib.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@functools.cache
def load():
    return Driver()
