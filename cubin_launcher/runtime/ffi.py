"""tvm_ffi, imported without initialising the driver, after which a forked child has no GPU."""

from typing import Any

import torch

from ..overrides import override

# Its import asks this only to add __cuda_stream__ to streams, which torch 2.11 already has.
with override(torch.cuda, "is_available").applied(lambda: False):
    import tvm_ffi

__all__ = ["ffi_function", "tvm_ffi"]


def ffi_function(entry: Any, *bound: Any) -> tvm_ffi.Function:
    """The entry as a tvm-ffi function, with `bound` as its first arguments."""
    symbol, closure = entry.closure(*bound)
    return tvm_ffi.Function.__from_extern_c__(symbol, keep_alive_object=closure)
