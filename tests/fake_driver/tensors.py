"""Tensors in host memory that say they are on a GPU."""

import contextlib
import ctypes
import functools

import torch

import fake_driver
from cubin_launcher import disk_cache
from cubin_launcher.compat import installation, torch_api
from cubin_launcher.tuning import reach

_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_EXCHANGE_API = b"dlpack_exchange_api"


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank_dtype_shape_strides", ctypes.c_uint64 * 3),
        ("byte_offset", ctypes.c_uint64),
    )


class Foreign:
    """A DLPack producer of no known framework."""

    def __init__(self, tensor, device=0, byte_offset=0):
        self.tensor, self.device, self.byte_offset = tensor, device, byte_offset
        self.streams_asked = []

    def data_ptr(self):
        return self.tensor.data_ptr()

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream=None):
        self.streams_asked.append(stream)
        capsule = torch.utils.dlpack.to_dlpack(self.tensor)
        exported = _DLTensor.from_address(_get_pointer(capsule, b"dltensor"))
        exported.device_type, exported.device_id = self.__dlpack_device__()
        exported.data -= self.byte_offset
        exported.byte_offset = self.byte_offset
        return capsule


def _tensor_type(device):
    real = ctypes.c_void_p(_get_pointer(torch.Tensor.__dlpack_c_exchange_api__, _EXCHANGE_API))
    api = fake_driver.load().lib.fake_exchange_api(real, device)
    members = {"__dlpack_c_exchange_api__": _new_capsule(api, _EXCHANGE_API, None)}
    return type(f"OnDevice{device}", (torch.Tensor,), members)


_TYPES = [_tensor_type(0), _tensor_type(1)]
_plain_api = fake_driver.load().lib.fake_plain_exchange_api()
torch.Tensor.__dlpack_c_exchange_api__ = _new_capsule(_plain_api, _EXCHANGE_API, None)


def gpu(tensor, device=0):
    return tensor.as_subclass(_TYPES[device])


def empty(*shape, dtype=torch.float32, device=0):
    return gpu(torch.empty(shape, dtype=dtype), device)


def _bytes_at(address, count, device):
    memory = (ctypes.c_char * count).from_address(address)
    return gpu(torch.frombuffer(memory, dtype=torch.uint8), device)


def stand_in_for_torch_cuda(patch):
    """Gives host memory wherever the package would ask torch for GPU memory."""

    def allocate(shape, strides, dtype, device=0):
        return gpu(torch.empty_strided(shape, strides, dtype=dtype), device)

    patch.setattr(torch_api, "empty", allocate)
    patch.setattr(reach, "torch_segments", lambda device: [])
    patch.setattr(torch_api, "bytes_at", _bytes_at)
    patch.setattr(torch_api, "working_on", lambda device, stream: contextlib.nullcontext())


@functools.cache
def _allocator():
    c10 = installation.torch_libraries()["c10"]
    flags = ["-isystem", str(installation.torch_headers()), str(c10), installation.abi_flag()]
    flags += [
        f"-DTORCH_{disk_cache.digest(repr(installation.torch_build()).encode())}"
    ]  # For the key.
    sources = [fake_driver.HERE / "allocator.cc"]
    return ctypes.PyDLL(fake_driver.build_library("allocator", sources, *flags))


@contextlib.contextmanager
def watched_allocations():
    """New tensors hold zeros. Gives a list of the bytes that they hold in all, after each one."""
    history = []
    note = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda live: history.append(live - before))
    before = _allocator().fake_watch_allocations(True, note)
    try:
        yield history
    finally:
        _allocator().fake_watch_allocations(False, None)


@contextlib.contextmanager
def plain_tensors_on_gpu():
    """The package takes every torch tensor for a GPU's. Results are zeros, and so comparable."""
    fake_driver.load().lib.fake_put_plain_tensors_on_gpu(True)
    try:
        with watched_allocations():
            yield
    finally:
        fake_driver.load().lib.fake_put_plain_tensors_on_gpu(False)
