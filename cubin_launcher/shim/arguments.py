"""A call's arguments as the shim describes them: one flat list, with containers opened."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from .. import dtypes
from ..compat import torch_api
from ..plan.plan import Input
from ..specs import TensorSpec, dims_in
from ..symbolic import expr
from . import objects

# These mirror TensorFlag in csrc/call.h.
REQUIRES_GRAD, READ_ONLY, LAZY_NEGATIVE, LAZY_CONJUGATE, IN_HOST_MEMORY = 1, 2, 4, 8, 16
HAS_OWN_RULES = 32

CUDA = 2  # DLPack's device type for GPU memory.
GPU_DEVICE_TYPES = (CUDA, 13)  # 13 is CUDA's managed memory.
_DEVICE_NAMES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}
_ALIGNED_ADDRESS = 2**40

# The shim describes a call by giving the fields of each FlatArgument.
Described = Sequence[tuple[str, int, int, Any]]


class TensorInfo(NamedTuple):
    dtype: int  # DLPack's code, bits and lanes, packed into one number.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    device_type: int
    ordinal: int

    @property
    def device(self) -> str:
        name = _DEVICE_NAMES.get(self.device_type, f"DLPack device type {self.device_type}")
        return f"cuda:{self.ordinal}" if name == "cuda" else name

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, if no stride is negative."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + 1


class FlatArgument(NamedTuple):
    """One flat argument; see Argument in csrc/call.h."""

    kind: str
    tag: int
    value: int
    payload: Any  # A TensorInfo, the bytes of text, or the object itself if it has no number.

    @property
    def tensor(self) -> TensorInfo:
        assert isinstance(self.payload, TensorInfo)
        return self.payload

    def with_tensor(self, **changes: Any) -> "FlatArgument":
        return self._replace(payload=self.tensor._replace(**changes))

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
        notes[HAS_OWN_RULES] = ", of a class with rules of its own"
        noted = "".join(note for flag, note in notes.items() if item.tag & flag)
        return f"{dtype} tensor of rank {item.rank}{noted}"
    if item.kind == "group":
        length = item.value // 2 if item.tag in (objects.DICT, objects.KEYWORDS) else item.value
        return f"{objects.constant(item.tag).__name__} of {length}"
    if item.kind in ("int", "unsigned", "float"):
        return f"any {item.kind}"
    if item.kind == "bytes":
        return f"{item.value} bytes"
    if item.kind == "constant" and item.value == objects.OPAQUE:
        return "an object"
    return repr(plain_value(FlatArgument(item.kind, item.tag, item.value, item.data)))


def plain_value(argument: FlatArgument) -> Any:
    """Returns the Python value of an argument that a plan fixes, such as a bool or a dtype."""
    match argument.kind:
        case "bool":
            return bool(argument.value)
        case "text":
            return argument.payload.decode()
        case "dtype":
            return torch_api.DTYPES[dtypes.BY_PACKED[argument.value]]
        case "constant" if argument.value != objects.OPAQUE:
            return objects.constant(argument.value)
    return argument.payload


def read_arguments(described: Described) -> list[FlatArgument]:
    return [
        FlatArgument(kind, tag, value, TensorInfo(*payload) if kind == "tensor" else payload)
        for kind, tag, value, payload in described
    ]


def is_on_gpu(described: Described) -> bool:
    first = read_arguments(described)[0]
    return first.kind == "tensor" and first.tensor.device_type in GPU_DEVICE_TYPES


def example_address(index: int) -> int:
    return (index + 1) * _ALIGNED_ADDRESS


def as_aligned(arguments: Sequence[FlatArgument]) -> list[FlatArgument]:
    return [
        t.with_tensor(address=example_address(t.value)) if t.kind == "tensor" else t
        for t in arguments
    ]


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a contiguous tensor. As in torch, a size of 0 counts as 1."""
    return tuple(math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))


def example_tensor(
    index: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None, address: int
) -> FlatArgument:
    """Returns flat argument number `index` as a tensor on the first GPU, row-major by default."""
    strides = strides or row_major(shape)
    info = TensorInfo(dtypes.BY_NAME[dtype].packed, shape, strides, address, CUDA, 0)
    return FlatArgument("tensor", 0, index, info)


def plain_layout(spec: TensorSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape: Any = spec.shape
    if dims_in(*shape, *spec.strides or ()):
        raise TypeError(
            f"an example must have plain sizes and strides, got {spec}; ranges are for cl.Library "
            "and for the arguments of a jit function's .compile()"
        )
    return shape, cast("tuple[int, ...]", spec.strides) or row_major(shape)


def as_examples(
    arguments: list[FlatArgument], ordinal: int = 0, start: int = 0
) -> list[FlatArgument]:
    """Turns each TensorSpec, and each tensor on any device, into a GPU tensor to compile for.
    `start` is the index of the first argument."""
    examples = []
    for index, argument in enumerate(arguments, start):
        if argument.kind == "tensor":
            argument = argument.with_tensor(device_type=CUDA, ordinal=ordinal)
        elif argument.kind == "constant" and isinstance(spec := plain_value(argument), TensorSpec):
            argument = example_tensor(
                index, spec.dtype, *plain_layout(spec), example_address(index)
            ).with_tensor(ordinal=ordinal)
        examples.append(argument)
    return examples


def label_arguments(
    arguments: Sequence[FlatArgument], names: Sequence[str | None], *, has_config: bool
) -> tuple[str, ...]:
    """Returns how the user would write each flat argument. A dict's keys get empty labels."""
    labels: list[str] = []
    if has_config:
        _label_next("[...]", arguments, labels)
    position = 0
    while len(labels) < len(arguments):
        name = names[position] if position < len(names) else None
        _label_next(name or f"argument {position}", arguments, labels)
        position += 1
    return tuple(labels)


def _label_next(label: str, arguments: Sequence[FlatArgument], labels: list[str]) -> None:
    """Adds the labels of the first argument that has none, and of all that it holds."""
    argument = arguments[len(labels)]
    is_keywords = argument.kind == "group" and argument.tag == objects.KEYWORDS
    labels.append("" if is_keywords else label)
    if argument.kind != "group":
        return
    kind = objects.constant(argument.tag)
    if issubclass(kind, dict):
        for _ in range(argument.value // 2):
            key = arguments[len(labels)]
            text = key.payload.decode() if key.kind == "text" else key.number()
            _label_next("", arguments, labels)
            _label_next(str(text) if is_keywords else f"{label}[{text!r}]", arguments, labels)
    else:
        fields = objects.field_names(kind) and (*objects.field_names(kind), "__dict__")
        for index in range(argument.value):
            part = f".{fields[index]}" if fields else f"[{index}]"
            _label_next(label + part, arguments, labels)


def quoted(label: str) -> str:
    return label if label.startswith("argument ") else f"'{label}'"
