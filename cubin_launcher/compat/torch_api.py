"""Every private name of torch that the package uses, and the calls that need torch's GPU."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from .. import dtypes
from ..dtypes import DType
from ..errors import CompileError
from .private_names import uses_private_names

DTYPES = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}


# Every autograd.Function's apply is this method, or calls it.
AUTOGRAD_APPLY = uses_private_names(lambda: torch._C._FunctionBase.apply)()

# Names under which a TorchFunctionMode sees a change of grad mode, and the start of those of a
# profiler's range.
SET_GRAD_MODE, PROFILER_RANGE = "_set_grad_enabled", "_record_function"


def dtype_of(torch_dtype: Any) -> DType:
    return dtypes.BY_NAME[dtypes.name_of(torch_dtype)]


def autocast_state() -> int:
    """0 when autocast is off for CUDA, else its dtype, packed."""
    if not torch.is_autocast_enabled("cuda"):
        return 0
    return dtype_of(torch.get_autocast_dtype("cuda")).packed


# Wrappers choose dtypes, precisions and atomics by these.
SETTING_GETTERS = uses_private_names(
    lambda: (
        torch.get_default_dtype,
        torch._C._get_cublas_allow_tf32,
        torch._C._get_float32_matmul_precision,
        torch._C._get_fp32_precision_getter,
        torch._C._get_deterministic_algorithms,
    )
)()


def settings() -> int:
    """A number that changes with what SETTING_GETTERS answer."""
    precisions = (
        torch._C._get_fp32_precision_getter(name, "matmul") for name in ("cuda", "mkldnn")
    )
    state = (torch.get_default_dtype(), torch._C._get_deterministic_algorithms(), *precisions)
    return _settings_seen.setdefault(state, len(_settings_seen))


_settings_seen: dict[tuple[Any, ...], int] = {}


def portable_settings() -> tuple[Any, str, bool]:
    """What SETTING_GETTERS read, for adopt_settings in another process."""
    cuda, cpu = (torch._C._get_fp32_precision_getter(name, "matmul") for name in ("cuda", "mkldnn"))
    precision = "highest" if cuda != "tf32" else "medium" if cpu == "bf16" else "high"
    return torch.get_default_dtype(), precision, torch._C._get_deterministic_algorithms()


@uses_private_names
def adopt_settings(dtype: Any, precision: str, deterministic: bool) -> None:
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    torch._C._set_deterministic_algorithms(deterministic)


# State that a wrapper can observe, in the order of Fact in csrc/call.h.
FACTS: dict[str, Callable[[], int]] = {
    "grad_enabled": torch.is_grad_enabled,
    "inference_mode": torch.is_inference_mode_enabled,
    "autocast": autocast_state,
    "settings": settings,
}


@uses_private_names
def check_tensor_layout() -> None:
    """csrc/python/torch.cc takes a tensor's TensorImpl from right behind the object's header."""
    probe = torch.empty(0, device="cpu")
    if ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value != probe._cdata:
        raise CompileError(
            f"the shim cannot read the tensors of torch {torch.__version__}; upgrade cubin_launcher"
        )


# Bound now, because a trace for a stand-in GPU makes torch.cuda say yes.
has_cuda: Callable[[], bool] = torch.cuda.is_available


def on_device(ordinal: int) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(ordinal) if has_cuda() else contextlib.nullcontext()


@contextlib.contextmanager
def working_on(ordinal: int, stream: int) -> Iterator[None]:
    """Makes torch allocate and launch on this device and stream."""
    chosen = (
        torch.cuda.ExternalStream(stream, ordinal)
        if stream > 1  # 0 and 1 both name the legacy default stream.
        else torch.cuda.default_stream(ordinal)
    )
    with torch.cuda.device(ordinal), torch.cuda.stream(chosen):
        yield


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, ordinal: int) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{ordinal}")


def bytes_at(address: int, count: int, ordinal: int) -> Any:
    """A uint8 tensor over memory that someone else owns."""
    interface = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
    holder = SimpleNamespace(__cuda_array_interface__=interface)
    return torch.as_tensor(holder, device=f"cuda:{ordinal}")


def view_of(
    base: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, byte_offset: int
) -> Any:
    """`byte_offset` counts from the first element of `base`."""
    base = base.detach()
    start = base.storage_offset() * base.element_size() + byte_offset
    if dtype != base.dtype:
        # Through a view of no elements, which any dtype fits and which keeps the version counter.
        base = base.as_strided((0,), (1,), 0).view(dtype)
    return base.as_strided(shape, strides, start // dtype.itemsize)


@uses_private_names
def make_dataless(subclass: type, dtype: Any) -> Any:
    return torch.Tensor._make_wrapper_subclass(subclass, (0,), dtype=dtype, device="cpu")


@uses_private_names
def plain_triton_launches() -> contextlib.AbstractContextManager[None]:
    """Makes torch.library.wrap_triton return the kernel itself, in this thread."""
    return torch._library.triton.set_wrap_triton_enabled(False)


def autograd_context(needs_input_grad: tuple[bool, ...]) -> Any:
    context = torch.autograd.function.FunctionCtx()
    context.needs_input_grad = needs_input_grad
    context.dirty_tensors = context.non_differentiable = ()
    return context


@uses_private_names
def has_setup_context(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


@uses_private_names
def version_of(tensor: Any) -> int:
    return int(tensor._version)
