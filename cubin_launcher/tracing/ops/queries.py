"""What a wrapper may ask about a traced tensor."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from ...compat import torch_api
from ...shim.arguments import IN_HOST_MEMORY
from ...symbolic.numbers import Int
from ...symbolic.scope import refuse
from ...user_code import is_library
from ..tensor import (
    QUERIES,
    Gradient,
    History,
    Size,
    TracedTensor,
    getter_of,
    is_dormant,
    operation,
    or_real,
    traced,
    view_of,
)
from ..trace import current_trace
from . import strides
from .geometry import wrap_dim


def _pick(extents: tuple[Int, ...], dim: Int) -> Int:
    if not extents:
        raise IndexError("a tensor of rank 0 has no dimension to ask for")
    return extents[wrap_dim(dim, len(extents))]


@operation("size", "shape")
def _size(x: Tensor, dim: Int | None = None) -> Int | tuple[Int, ...]:
    return Size(view_of(x).shape) if dim is None else _pick(view_of(x).shape, dim)


@operation("stride")
def _stride(x: Tensor, dim: Int | None = None) -> Int | tuple[Int, ...]:
    return view_of(x).strides if dim is None else _pick(view_of(x).strides, dim)


@operation("__len__")
def length(x: Tensor) -> Int:
    if view_of(x).rank == 0:
        raise TypeError("len() of a 0-d tensor")
    return view_of(x).shape[0]


@operation("is_contiguous")
def is_contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    order = strides.format_order(memory_format, view_of(x).rank)
    return order is not None and view_of(x).is_contiguous(order)


@operation("data_ptr")
def _data_ptr(x: Tensor) -> Int:
    return 0 if view_of(x).is_empty() else view_of(x).address()


@operation("storage_offset")
def storage_offset(x: Tensor) -> Int:
    view = view_of(x)
    if view.storage.argument is not None:
        raise refuse(
            "DLPack does not carry an argument's storage_offset()", "test data_ptr() % 16 instead"
        )
    return view.byte_offset // view.dtype.itemsize


def is_on_host(tensor: Tensor) -> bool:
    argument = view_of(tensor).storage.argument
    arguments = current_trace().request.arguments
    return argument is not None and bool(arguments[argument].tag & IN_HOST_MEMORY)


def check_on_gpu(*operands: object) -> None:
    """Refuses pinned host memory, which kernels take but torch would compute with on the CPU."""
    if any(isinstance(x, Tensor) and is_on_host(x) for x in operands):
        raise refuse(
            "torch computes with, or copies, a tensor in pinned host memory",
            "do that outside the jitted function; views of it and launches on it are traced",
        )


@operation("is_pinned")
def _is_pinned(x: Tensor) -> bool:
    if is_on_host(x) and view_of(x).is_empty():
        # A tensor with no elements has no address about which the driver could be asked.
        raise refuse("is_pinned() is asked of an empty CPU tensor", "ask before the call")
    return is_on_host(x)


def _dtype(x: Tensor) -> torch.dtype:
    return torch_api.DTYPES[view_of(x).dtype]


def _for_any_input(answer: object) -> Callable[[Tensor], object]:
    def ask(x: Tensor) -> object:
        traced(x)  # A real call's result may be one that no plan can take.
        return answer

    return ask


_ANSWERS: dict[str, Callable[..., object]] = {
    "dtype": _dtype,
    "dim ndim ndimension": lambda x: view_of(x).rank,
    "numel nelement": lambda x: view_of(x).numel(),
    "element_size itemsize": lambda x: view_of(x).dtype.itemsize,
    "nbytes": lambda x: view_of(x).numel() * view_of(x).dtype.itemsize,
    "is_floating_point": lambda x: _dtype(x).is_floating_point,
    "is_complex": lambda x: _dtype(x).is_complex,
    "is_signed": lambda x: _dtype(x).is_signed,
    "device": lambda x: torch.device("cpu") if is_on_host(x) else current_trace().device,
    "get_device": lambda x: -1 if is_on_host(x) else current_trace().device.index,
    "layout": _for_any_input(torch.strided),
    "is_cuda": lambda x: not is_on_host(x),
    "is_cpu": is_on_host,
    "is_meta is_xpu is_mps is_sparse is_quantized is_nested is_neg is_conj": _for_any_input(False),
    "is_same_size": lambda x, other: view_of(x).shape == view_of(other).shape,
}
for _names, _answer in _ANSWERS.items():
    operation(*_names.split())(_answer)

# A wrapper may also ask these of a real tensor that it captured. The answers are then constants.
QUERIES.update(" ".join(_ANSWERS).split())
QUERIES.update(("size", "shape", "stride", "__len__", "is_contiguous", "requires_grad"))


@operation("requires_grad_")
def _set_requires_grad(x: Tensor, requires_grad: bool = True) -> Tensor:
    if requires_grad != x.requires_grad:
        if view_of(x).storage.argument is not None:
            raise refuse("an argument's requires_grad is changed", "change it before the call")
        traced(x)._history = History(Gradient.RECORDED if requires_grad else Gradient.NONE)
    return x


_ask_requires_grad = or_real(
    "requires_grad", lambda x: bool(traced(x)._history.gradient), getter_of("requires_grad")
)


def _get_requires_grad(x: TracedTensor) -> bool:
    if not is_library(sys._getframe(1).f_globals.get("__name__")):
        x._trace.observed.add("requires_grad")
    return bool(_ask_requires_grad(x) if is_dormant(x) else x._history.gradient)


TracedTensor.requires_grad = property(_get_requires_grad)  # type: ignore[assignment]
