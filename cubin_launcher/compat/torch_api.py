"""Torch's private names for tensors and settings, and the calls that need its GPU."""

import contextlib
import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import dtypes
from ..errors import CompileError
from .private_names import uses_private_names

_TensorT = TypeVar("_TensorT", bound=Tensor)

DTYPES = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}

# Up to 2.13, a GPU divides by a number by multiplying with its reciprocal. Torch's source has since
# stopped doing so for some numbers.
ALWAYS_USES_RECIPROCAL = tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 13)

_CPU = torch.device("cpu")
SET_GRAD_MODE = "_set_grad_enabled"  # A TorchFunctionMode sees a change of grad mode by this name.
VERSION = "_version"  # The attribute that counts a tensor's changes.
PROFILER_RANGE = "_record_function"  # It sees a profiler's range by names that start with this.


# What these are told is only logged.
PROFILING_MODULES = ("torch.autograd.profiler", "torch.profiler", "torch.cuda.nvtx")
# The tracer does not observe this code. It switches modes, asks about the GPU, or leads to a hook.
UNOBSERVED_MODULES = (
    *("torch._tensor", "torch.overrides", "torch._ops", "torch._library", "torch.library"),
    *("torch.autograd.function", "torch.autograd.grad_mode"),
    *("torch.amp", "torch.cuda.amp", "torch.utils._contextlib", "torch.utils._python_dispatch"),
    *("torch.cuda.", "torch.cuda._utils", "torch.accelerator", "torch._utils"),
    *("torch._dynamo", "torch.compiler.", "torch._jit_internal", *PROFILING_MODULES),
)
ENTER_AUTOCAST = torch.autocast.__enter__.__code__

# A hook, a fact or the GPU of the plan decides what these answer, or else they do not matter.
_ANSWERED = re.compile(
    r"is_grad_enabled|_set_grad_enabled|is_inference_mode_enabled|_get_tracing_state|_is_tracing"
    r"|_has_torch_function\w*|_are_functorch_transforms_active|_log_api_usage_once|apply"
    r"|_cuda_getDevice(Count)?|_cuda_isInBadFork|device|Size|[fi]info|Disable\w+"
)
_GETTER = re.compile(r"(^|_)(get|is|has|are|can)(_|[A-Z]|env)|_enabled$|warn_only$")
_OPERATOR_MODULES = {f"torch._C._{name}" for name in ("nn", "fft", "linalg", "special", "nested")}


def is_answered_by_tracer(function: Any, args: Sequence[object]) -> bool:
    """Whether a native function of torch reaches the tracer's hooks, or needs none."""
    name = getattr(function, "__name__", "")
    if name in ("is_autocast_enabled", "get_autocast_gpu_dtype"):
        return all(device == "cuda" for device in args)
    return (
        _ANSWERED.fullmatch(name) is not None
        or function is torch.get_default_dtype
        or getattr(function, "__objclass__", None) is torch.Size
        or is_operator(function)
    )


def is_operator(function: Any) -> bool:
    """Whether a native function is one of torch's on tensors, or a method of theirs."""
    return (
        getattr(torch._C._VariableFunctions, getattr(function, "__name__", ""), None) is function
        or getattr(function, "__module__", None) in _OPERATOR_MODULES
        or getattr(function, "__objclass__", None) is torch._C.TensorBase
    )


_GPU_CONTROLS = {"current_stream", "set_stream", "synchronize", "set_device", "set_device_index"}


def controls_gpu(function: Any) -> bool:
    """Whether a Python function in UNOBSERVED_MODULES must run in each call."""
    home = function.__globals__.get("__name__")
    return home in ("torch.cuda", "torch.accelerator") and function.__name__ in _GPU_CONTROLS


@uses_private_names
def replaced_operators() -> set[str]:
    """Returns the names of ATen's operators that torch.library has given another CUDA kernel."""
    found = (re.fullmatch(r"aten/([^./]+)[^/]*/CUDA", key) for key in [*torch.library._impls])
    return {match[1] for match in found if match}


@uses_private_names
def operator_name(function: object) -> str | None:
    """Returns the name of anything in torch.ops."""
    is_listed = isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return str(function) if is_listed else None


@uses_private_names
def handlers(ignored: object = None) -> tuple[int, ...]:
    """Identifies the modes that this thread has put on torch's two stacks."""
    modes = torch.overrides._get_current_function_mode_stack()
    return *(
        id(mode) for mode in modes if mode is not ignored
    ), torch._C._len_torch_dispatch_stack()


@uses_private_names
def is_mode(kind: type) -> bool:
    """Whether entering an instance of the class puts something on one of those stacks."""
    modes = torch.overrides.TorchFunctionMode, torch.utils._python_dispatch.TorchDispatchMode
    return issubclass(kind, (*modes, torch.device))


@contextlib.contextmanager
def without_function_modes(mode: object) -> Iterator[None]:
    """Takes `mode` off the top of the stack of TorchFunctionModes, however often it is there."""
    stack, count = torch.overrides._get_current_function_mode_stack(), 0
    while count < len(stack) and stack[-1 - count] is mode:
        count += 1
        torch._C._pop_torch_function_stack()
    try:
        yield
    finally:
        for _ in range(count):
            torch._C._push_on_torch_function_stack(mode)


def is_getter(name: str) -> bool:
    """Whether a native function of torch or Triton, to judge by its name, only reads a setting."""
    return _GETTER.search(name) is not None and not re.search(r"(^|_)set(_|[A-Z])", name)


def is_autocast_getter(name: str) -> bool:
    return "autocast" in name and is_getter(name)


def is_legacy_tensor_type(kind: object) -> bool:
    """Whether `kind` is a class such as torch.cuda.FloatTensor."""
    return type(kind).__name__ == "tensortype"


UNCOMPILED = "_torchdynamo_orig_callable"


def is_compiled(function: Any) -> bool:
    """Whether torch.compile or torch.compiler.disable made the function. What it wraps is then its
    attribute UNCOMPILED."""
    is_dynamos = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return is_dynamos and UNCOMPILED in vars(function)


def is_left_whole(function: Any) -> bool:
    """Whether a function is really called where that is possible: one that torch.compile made, or
    one of FSDP's hooks, which only move parameters."""
    if is_compiled(function):
        return not vars(function).get("_torchdynamo_disable")
    return str(function.__globals__.get("__name__")).startswith("torch.distributed.fsdp")


def dtype_of(torch_dtype: torch.dtype) -> dtypes.DType:
    return dtypes.BY_NAME[dtypes.name_of(torch_dtype)]


def autocast_state() -> int:
    """The packed dtype of CUDA's autocast, or 0 if autocast is off."""
    if not torch.is_autocast_enabled("cuda"):
        return 0
    return dtype_of(torch.get_autocast_dtype("cuda")).packed


# Wrappers call these functions to choose dtypes, precisions and atomics.
SETTING_GETTERS = uses_private_names(
    lambda: (
        torch.get_default_dtype,
        torch._C._get_cublas_allow_tf32,
        torch._C._get_float32_matmul_precision,
        torch._C._get_fp32_precision_getter,
        torch._C._get_deterministic_algorithms,
    )
)()
_settings_seen: dict[tuple[object, ...], int] = {}


def settings() -> int:
    """A number that changes with what SETTING_GETTERS answer."""
    cuda, cpu = (torch._C._get_fp32_precision_getter(name, "matmul") for name in ("cuda", "mkldnn"))
    state = (torch.get_default_dtype(), torch._C._get_deterministic_algorithms(), cuda, cpu)
    return _settings_seen.setdefault(state, len(_settings_seen))


def portable_settings() -> tuple[torch.dtype, str, bool]:
    """What SETTING_GETTERS read, for adopt_settings in another process."""
    cuda, cpu = (torch._C._get_fp32_precision_getter(name, "matmul") for name in ("cuda", "mkldnn"))
    precision = "highest" if cuda != "tf32" else "medium" if cpu == "bf16" else "high"
    return torch.get_default_dtype(), precision, torch._C._get_deterministic_algorithms()


@uses_private_names
def adopt_settings(dtype: torch.dtype, precision: str, deterministic: bool) -> None:
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    torch._C._set_deterministic_algorithms(deterministic)


# These functions read torch's facts, in the order of Fact in csrc/call.h.
FACTS: dict[str, Callable[[], int]] = {
    "grad_enabled": torch.is_grad_enabled,
    "inference_mode": torch.is_inference_mode_enabled,
    "autocast": autocast_state,
    "settings": settings,
}


@uses_private_names
def check_tensor_layout() -> None:
    """Raises unless TensorImpl* follows a tensor's header, as csrc/python/torch.cc assumes."""
    probe = torch.empty(0, device="cpu")
    if ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value != probe._cdata:
        raise CompileError(
            f"the shim cannot read the tensors of torch {torch.__version__}; upgrade cubin_launcher"
        )


# This is bound at import, because a trace for a stand-in replaces it with one that returns True.
has_cuda: Callable[[], bool] = torch.cuda.is_available


def current_device() -> int | None:
    return torch.cuda.current_device() if has_cuda() else None


def on_device(ordinal: int) -> contextlib.AbstractContextManager[object]:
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


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, ordinal: int) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{ordinal}")


def bytes_at(address: int, count: int, ordinal: int) -> Tensor:
    """A uint8 tensor over memory that someone else owns."""
    interface = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
    holder = SimpleNamespace(__cuda_array_interface__=interface)
    return torch.as_tensor(holder, device=f"cuda:{ordinal}")


def view_of(
    base: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, byte_offset: int
) -> Tensor:
    """A view of the storage of `base` that starts `byte_offset` bytes after its first element."""
    base = base.detach()
    start = base.storage_offset() * base.element_size() + byte_offset
    if dtype != base.dtype:
        # A view of no elements can take any dtype, and still shares the version counter.
        base = base.as_strided((0,), (1,), 0).view(dtype)
    return base.as_strided(shape, strides, start // dtype.itemsize)


@uses_private_names
def make_dataless(subclass: type[_TensorT], dtype: torch.dtype) -> _TensorT:
    """Native code that asks this tensor for its sizes reaches the class's __torch_dispatch__."""
    return Tensor._make_wrapper_subclass(
        subclass, (0,), dtype=dtype, device=_CPU, dispatch_sizes_strides_policy="sizes"
    )


@uses_private_names
def plain_triton_launches() -> contextlib.AbstractContextManager[None]:
    """Makes torch.library.wrap_triton return the kernel itself, in this thread."""
    return torch._library.triton.set_wrap_triton_enabled(False)


@uses_private_names
def version_of(tensor: Tensor) -> int:
    return tensor._version
