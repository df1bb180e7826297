"""A call that no plan serves yet, as the shim describes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import dtypes
from ..compat import torch_api
from ..specs import TensorSpec
from ..symbolic import expr
from ..symbolic.formulas import definition_of
from . import objects
from .arguments import (
    GPU_DEVICE_TYPES,
    LAZY_CONJUGATE,
    LAZY_NEGATIVE,
    FlatArgument,
    TensorInfo,
    example_address,
    plain_value,
    quoted,
)
from .devices import Device
from .loader import native


def check_usable(
    function: str,
    arguments: Sequence[FlatArgument],
    labels: Sequence[str],
    *,
    takes_objects: bool = False,
    is_direct: bool = False,
) -> None:
    """Raises for an argument that no plan could take."""
    first: tuple[str, TensorInfo] | None = None
    for argument, label in zip(arguments, labels, strict=True):
        subject = f"{function}(): {quoted(label or 'a key')}"
        if argument.kind == "constant":
            _check_constant(subject, argument, takes_objects)
        elif argument.kind == "tensor":
            _check_tensor(subject, argument, is_direct)
            first = first or (label, argument.tensor)
            if argument.tensor.ordinal != first[1].ordinal:
                raise ValueError(
                    f"{subject} must be on {first[1].device}, as {quoted(first[0])} is, got "
                    f"{argument.tensor.device}; move all tensors to one device"
                )


def _check_constant(subject: str, argument: FlatArgument, takes_objects: bool) -> None:
    value = plain_value(argument)
    if isinstance(value, TensorSpec):
        raise TypeError(
            f"{subject} must be a tensor, got a TensorSpec; those are for .compile() and libraries"
        )
    if argument.value != objects.OPAQUE:
        return
    if type(value) is int:
        raise ValueError(f"{subject} must fit in 64 bits, got {value}; pass a smaller number")
    if isinstance(value, torch.Tensor) and not takes_objects:
        raise TypeError(
            f"{subject} must be a dense tensor in GPU memory, got a {type(value).__name__} with "
            f"layout {value.layout} on {value.device}; convert it with .to_dense() or .cuda()"
        )
    if objects.category_of(value) == objects.Category.CUPY_ARRAY:
        raise TypeError(
            f"{subject} must have a dtype that torch has, and strides of whole elements, got "
            f"{value.dtype} with strides {value.strides}; pass a copy of one field"
        )
    if not takes_objects:
        raise TypeError(
            f"{subject} must be a tensor, a number, an immutable value, or a tuple, list, dict or "
            f"dataclass of these, got {type(value).__name__}, which could change unnoticed; pass "
            "its fields instead, or call a cl.jit function from Python, which takes any object"
        )


def _check_tensor(subject: str, argument: FlatArgument, is_direct: bool) -> None:
    info = argument.tensor
    if info.device_type not in GPU_DEVICE_TYPES:
        raise ValueError(
            f"{subject} must be on a CUDA device, got {info.device}; move it there, or pin it"
            + is_direct * ", or pass a tuple of its numbers if the kernel takes them by value"
        )
    if info.dtype not in dtypes.BY_PACKED:
        raise TypeError(
            f"{subject} must have a dtype that torch has, got DLPack code {info.dtype & 0xFF} with "
            f"{info.dtype >> 8 & 0xFF} bits; view it as integers"
        )
    if info.address == 0 and 0 not in info.shape:
        raise ValueError(
            f"{subject} must have memory, got a tensor whose storage is missing or too small; pass "
            "a plain tensor, such as a DTensor's .to_local(), and none whose storage was freed"
        )
    for flag, name, method in (
        (LAZY_NEGATIVE, "negation", "neg"),
        (LAZY_CONJUGATE, "conjugation", "conj"),
    ):
        if argument.tag & flag:
            raise ValueError(
                f"{subject} must hold its values in memory, got a tensor with torch's lazy {name} "
                f"bit; call .resolve_{method}()"
            )


@dataclass(frozen=True)
class Request:
    function: str
    arguments: Sequence[FlatArgument]
    labels: Sequence[str]
    device: Device
    stream: int
    facts: Sequence[int]  # In the order of torch_api.FACTS.
    # In a library, this has each argument's declared value, or its sizes and then any strides.
    declared: Sequence[tuple[expr.Expr, ...]] | None = None
    has_data: bool = True  # False for a compiler's example, whose addresses are made up.
    is_survey: bool = False  # A warm-up wants the plan of such real calls, and no variant yet.

    def fact(self, name: str) -> int:
        if name == "capturing":  # An example is like a capture: nothing can be run on it.
            if not self.has_data:
                return not self.is_survey
            return native().is_capturing(self.device.ordinal, self.stream)
        of_device = {"device": self.device.ordinal, "multiprocessors": self.device.multiprocessors}
        return of_device[name] if name in of_device else self.facts[[*torch_api.FACTS].index(name)]

    def read(self, leaf: expr.Expr) -> expr.Number:
        if leaf.op == "fact":
            return int(self.fact(leaf.literals[0]))
        if leaf.op == "dim":
            return int(expr.Values(self.read)[definition_of(leaf)])
        if leaf.op == "buffer_address":
            return example_address(leaf.literals[0] + 2**10 - 1)
        argument = self.arguments[leaf.literals[0]]
        if leaf.op == "scalar":
            return argument.number()
        if leaf.op == "address":
            return argument.tensor.address
        extents = argument.tensor.shape if leaf.op == "size" else argument.tensor.strides
        return extents[leaf.literals[1]]
