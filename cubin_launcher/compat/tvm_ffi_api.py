"""tvm_ffi, imported without initialising the driver, after which a forked child has no GPU."""

import ctypes
from collections.abc import Callable

import torch

from ..overrides import override

# tvm_ffi asks for a GPU only to add __cuda_stream__ to torch's streams, which 2.11 already has.
with override(torch.cuda, "is_available").applied(lambda: False):
    import tvm_ffi

__all__ = ["address_of", "tvm_ffi"]


class _TensorObject(ctypes.Structure):
    """What a tensor's handle points to in tvm-ffi's stable C ABI: a header, then a DLTensor."""

    _fields_ = (
        ("header", ctypes.c_uint64 * 3),
        ("data", ctypes.c_uint64),
        ("device_rank_dtype_shape_strides", ctypes.c_uint64 * 4),
        ("byte_offset", ctypes.c_uint64),
    )


def _read_address(tensor: tvm_ffi.Tensor) -> int:
    fields = _TensorObject.from_address(tensor.__chandle__())
    return int(fields.data + fields.byte_offset)


# This gives the address of a tensor's first element. data_ptr is faster, but came with 0.1.13.
address_of: Callable[[tvm_ffi.Tensor], int] = getattr(tvm_ffi.Tensor, "data_ptr", _read_address)
