"""A call that no plan serves yet, as the shim describes it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import dtypes
from ..compat import torch_api
from ..plan.plan import Input
from ..specs import Dim, TensorSpec
from ..symbolic import expr
from . import objects
from .devices import Device
from .loader import native

# Mirror TensorFlag in csrc/call.h.
REQUIRES_GRAD, READ_ONLY, LAZY_NEGATIVE, LAZY_CONJUGATE, IN_HOST_MEMORY = 1, 2, 4, 8, 16

CUDA = 2  # DLPack's number.
GPU_DEVICE_TYPES = (CUDA, 13)  # And managed memory.
_DEVICE_NAMES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}
_ALIGNED_ADDRESS = 2**40


class TensorInfo(NamedTuple):
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    device_type: int
    ordinal: int

    @property
    def device(self) -> str:
        name = _DEVICE_NAMES.get(self.device_type, f"DLPack device type {self.device_type}")
        return f"cuda:{self.ordinal}" if name == "cuda" else name


class Token(NamedTuple):
    """One flat argument; see Argument in csrc/call.h."""

    kind: str
    tag: int
    value: int
    payload: Any

    def number(self) -> expr.Number:
        if self.kind == "float":
            return expr.float_from_bits(self.value)
        return self.value % 2**64 if self.kind == "unsigned" else self.value

    def as_input(self, *, keep_bytes: bool) -> Input:
        if self.kind == "tensor":
            info = self.payload
            return Input("tensor", self.tag, self.value, None, info.dtype, len(info.shape))
        if self.kind in ("text", "bytes"):
            keep = keep_bytes or self.kind == "text"
            return Input(self.kind, 0, len(self.payload), self.payload if keep else None)
        if self.kind in ("int", "unsigned", "float"):
            return Input(self.kind)
        return Input(self.kind, self.tag, self.value)


def describe_input(item: Input) -> str:
    if item.kind == "tensor":
        dtype = dtypes.BY_PACKED[item.dtype]
        notes = {REQUIRES_GRAD: ", requires grad", IN_HOST_MEMORY: ", in pinned host memory"}
        noted = "".join(note for flag, note in notes.items() if item.tag & flag)
        return f"{dtype} tensor of rank {item.rank}{noted}"
    if item.kind == "group":
        length = item.value // 2 if item.tag in (objects.DICT, objects.KEYWORDS) else item.value
        return f"{objects.constant(item.tag).__name__} of {length}"
    if item.kind in ("int", "unsigned", "float"):
        return f"any {item.kind}"
    if item.kind == "bytes":
        return f"{item.value} bytes"
    return repr(plain_value(Token(item.kind, item.tag, item.value, item.data)))


def plain_value(token: Token) -> Any:
    """Of an argument that a plan fixes."""
    match token.kind:
        case "bool":
            return bool(token.value)
        case "text":
            return token.payload.decode()
        case "dtype":
            return torch_api.DTYPES[dtypes.BY_PACKED[token.value]]
        case "constant" if token.value != objects.OPAQUE:
            return objects.constant(token.value)
    return token.payload


def read_tokens(described: Sequence[tuple[Any, ...]]) -> list[Token]:
    return [
        Token(kind, tag, value, TensorInfo(*payload) if kind == "tensor" else payload)
        for kind, tag, value, payload in described
    ]


def example_address(index: int) -> int:
    return (index + 1) * _ALIGNED_ADDRESS


def as_aligned(tokens: Sequence[Token]) -> list[Token]:
    return [
        t._replace(payload=t.payload._replace(address=example_address(t.value)))
        if t.kind == "tensor"
        else t
        for t in tokens
    ]


def dense_token(index: int, dtype: str, shape: tuple[int, ...], address: int) -> Token:
    """Argument `index`, as a row-major tensor on the first GPU."""
    sizes = [max(size, 1) for size in shape]
    strides = tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))
    info = TensorInfo(dtypes.BY_NAME[dtype].packed, shape, strides, address, CUDA, 0)
    return Token("tensor", 0, index, info)


def as_examples(tokens: list[Token]) -> list[Token]:
    """For compiling only: a TensorSpec, or a tensor anywhere, stands for a tensor on the GPU."""
    examples = []
    for index, token in enumerate(tokens):
        if token.kind == "tensor":
            token = token._replace(payload=token.payload._replace(device_type=CUDA, ordinal=0))
        elif token.kind == "constant" and isinstance(spec := plain_value(token), TensorSpec):
            shape = tuple(size for size in spec.shape if not isinstance(size, Dim))
            if shape != spec.shape:
                raise TypeError(
                    f"compile(): a TensorSpec must have plain sizes, got {spec.shape}; ranges are "
                    "for cl.Library"
                )
            token = dense_token(index, spec.dtype, shape, example_address(index))
        examples.append(token)
    return examples


def label_tokens(
    tokens: Sequence[Token], names: Sequence[str | None], *, has_config: bool
) -> tuple[str, ...]:
    """How the user would write each flat argument. Empty for a key, which is not one itself."""
    labels: list[str] = []

    def visit(label: str) -> None:
        token = tokens[len(labels)]
        labels.append("" if token.kind == "group" and token.tag == objects.KEYWORDS else label)
        if token.kind != "group":
            return
        kind = objects.constant(token.tag)
        if issubclass(kind, dict):
            for _ in range(token.value // 2):
                key = tokens[len(labels)]
                text = key.payload.decode() if key.kind == "text" else key.number()
                visit("")
                visit(str(text) if token.tag == objects.KEYWORDS else f"{label}[{text!r}]")
        else:
            fields = objects.field_names(kind) and (*objects.field_names(kind), "__dict__")
            for index in range(token.value):
                visit(f"{label}.{fields[index]}" if fields else f"{label}[{index}]")

    if has_config:
        visit("[...]")
    position = 0
    while len(labels) < len(tokens):
        visit((names[position] if position < len(names) else None) or f"argument {position}")
        position += 1
    return tuple(labels)


def quoted(label: str) -> str:
    return label if label.startswith("argument ") else f"'{label}'"


def check_usable(function: str, tokens: Sequence[Token], labels: Sequence[str]) -> None:
    """Raises for an argument that no plan could take."""
    first: tuple[str, TensorInfo] | None = None
    for token, label in zip(tokens, labels, strict=True):
        subject = f"{function}(): {quoted(label or 'a key')}"
        if token.kind == "constant":
            _check_constant(subject, token)
        elif token.kind == "tensor":
            _check_tensor(subject, token)
            first = first or (label, token.payload)
            if token.payload.ordinal != first[1].ordinal:
                raise ValueError(
                    f"{subject} must be on {first[1].device}, as {quoted(first[0])} is, got "
                    f"{token.payload.device}; move all tensors to one device"
                )


def _check_constant(subject: str, token: Token) -> None:
    value = plain_value(token)
    if isinstance(value, TensorSpec):
        raise TypeError(
            f"{subject} must be a tensor, got a TensorSpec; those are for .compile() and libraries"
        )
    if token.value != objects.OPAQUE:
        return
    if isinstance(value, int):
        raise ValueError(f"{subject} must fit in 64 bits, got {value}; pass a smaller number")
    if isinstance(value, torch.Tensor):
        raise TypeError(
            f"{subject} must be a dense tensor in GPU memory, got a {type(value).__name__} with "
            f"layout {value.layout} on {value.device}; convert it with .to_dense() or .cuda()"
        )
    if objects.category_of(value) == objects.Category.CUPY_ARRAY:
        raise TypeError(
            f"{subject} must have a dtype that torch has, and strides of whole elements, got "
            f"{value.dtype} with strides {value.strides}; pass a copy of one field"
        )
    raise TypeError(
        f"{subject} must be a tensor, a number, an immutable value, or a tuple, list, dict or "
        f"dataclass of these, got {type(value).__name__}, which could change unnoticed; pass its "
        "fields instead, or bind it with functools.partial"
    )


def _check_tensor(subject: str, token: Token) -> None:
    info = token.payload
    if info.device_type not in GPU_DEVICE_TYPES:
        raise ValueError(
            f"{subject} must be on a CUDA device, got {info.device}; move it there, or pin it"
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
        if token.tag & flag:
            raise ValueError(
                f"{subject} must hold its values in memory, got a tensor with torch's lazy {name} "
                f"bit; call .resolve_{method}()"
            )


@dataclass(frozen=True)
class Request:
    function: str
    tokens: Sequence[Token]
    labels: tuple[str, ...]
    device: Device
    stream: int
    facts: Sequence[int]  # In the order of torch_api.FACTS.
    # In a library: for each argument the sizes, or the value, that its signature has checked.
    declared: Sequence[tuple[expr.Expr, ...]] | None = None
    has_data: bool = True  # False for a compiler's example, whose addresses are made up.

    def fact(self, name: str) -> int:
        if name == "capturing":  # An example is like a capture: nothing can be run on it.
            return not self.has_data or native().is_capturing(self.device.ordinal, self.stream)
        of_device = {"device": self.device.ordinal, "multiprocessors": self.device.multiprocessors}
        return of_device[name] if name in of_device else self.facts[[*torch_api.FACTS].index(name)]

    def read(self, leaf: expr.Expr) -> expr.Number:
        if leaf.op == "fact":
            return int(self.fact(leaf.literals[0]))
        if leaf.op == "buffer_address":
            return int((leaf.literals[0] + 2**10) * _ALIGNED_ADDRESS)
        token = self.tokens[leaf.literals[0]]
        if leaf.op == "scalar":
            return token.number()
        if leaf.op == "address":
            return int(token.payload.address)
        extents = token.payload.shape if leaf.op == "size" else token.payload.strides
        return int(extents[leaf.literals[1]])
