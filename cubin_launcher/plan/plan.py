"""The parts of a plan. csrc/plan.h has the same ones, with slots in place of expressions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import NamedTuple

from ..dtypes import DType
from ..kernels.cubin import Cubin
from ..symbolic.expr import BUFFER_ALIGNMENT, MIN_BUFFER_ALIGNMENT, Expr, Number, const
from ..symbolic.numbers import Int, expr_of
from ..symbolic.scope import ALIGNED_BUFFERS, Guard, refuse
from .views import Storage, View


class Input(NamedTuple):
    """What one flat argument must be; see Argument in csrc/call.h."""

    kind: str
    tag: int = 0
    value: int = 0
    data: bytes | None = None
    dtype: int = 0
    rank: int = 0


def value_expr(value: Number) -> Expr:
    """Returns the expression of a number that a launch or a result uses. Refuses an address."""
    expr = expr_of(value)
    if expr.is_address or "buffer_address" in expr.sources:
        raise refuse(
            "a tensor's address is passed on as a number, which hides what is read and written",
            "pass the tensor itself",
        )
    return expr


def value_exprs(values: Iterable[Int]) -> tuple[Expr, ...]:
    return tuple(map(value_expr, values))


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    @classmethod
    def of(cls, view: View) -> Layout:
        return cls(view.dtype, value_exprs(view.shape), value_exprs(view.strides))


@dataclass(frozen=True)
class Pointer:
    storage: Storage
    byte_offset: Expr
    written: bool


@dataclass(frozen=True)
class TensorMap:
    base: Pointer
    shape: tuple[Expr, ...]  # The innermost dimension comes first.
    byte_strides: tuple[Expr, ...]
    box: tuple[int, ...]
    element_type: int
    element_bytes: int
    swizzle: int
    fill_nan: bool


@dataclass(frozen=True)
class Scratch:
    """An address in the launch's scratch memory."""

    byte_offset: int = 0


@dataclass(frozen=True)
class BytesArgument:
    """Bytes that are read from the call, not built into the plan."""

    argument: int
    size: int


class Piece(NamedTuple):
    offset: int
    size: int
    value: Parameter


@dataclass(frozen=True)
class Struct:
    """Zeros, over which each piece is written in turn."""

    size: int
    pieces: tuple[Piece, ...]


Parameter = Expr | Pointer | TensorMap | Scratch | BytesArgument | bytes | Struct


@dataclass(frozen=True)
class Clearing:
    """A run of bytes that a launch only zeroes. The runtime may have the driver do it instead."""

    start: Pointer
    bytes: Expr


@dataclass(frozen=True)
class Launch:
    cubin: Cubin
    grid: tuple[Expr, ...]
    block: tuple[Expr, ...]
    shared_bytes: Expr
    parameters: tuple[Parameter, ...]
    scratch_bytes_per_block: int = 0
    cluster: tuple[int, ...] | None = None
    spread: bool = False
    cooperative: bool = False
    dependent: bool = False
    clears: Clearing | None = None
    reaches: tuple[Pointer, ...] = ()  # The memory whose addresses it finds in a table.
    setup: tuple[Launch, ...] = ()  # These must come just before it. A variant lists them itself.

    def values(self) -> list[Parameter]:
        """Returns the parameters, with each struct's pieces in its place."""
        nested = (
            [piece.value for piece in p.pieces] if isinstance(p, Struct) else [p]
            for p in self.parameters
        )
        return [value for values in nested for value in values]

    def pointers(self) -> list[Pointer]:
        bases = [p.base if isinstance(p, TensorMap) else p for p in (*self.values(), *self.reaches)]
        return [base for base in bases if isinstance(base, Pointer)]


@dataclass(frozen=True)
class Variant:
    conditions: tuple[Guard, ...]
    launches: tuple[Launch, ...]
    note: str = ""  # The autotune config, as explain() shows it.


@dataclass(frozen=True)
class Buffer:
    storage: Storage
    layout: Layout
    bytes: Expr  # It is evaluated so that a size beyond 64 bits is refused.
    first_step: int | None
    last_step: int | None
    workspace_offset: Expr | None  # None if the buffer is part of the result.


@dataclass(frozen=True)
class Memory:
    buffers: tuple[Buffer, ...] = ()
    workspace_bytes: Expr = field(default=const(0))
    workspace_budget: Expr = field(default=const(0))


class Copy(NamedTuple):
    """The steps that copy a result tensor only because a dense plan needs it dense."""

    steps: tuple[int, ...]
    reshapes: int | None  # The argument from which the copy differs only in shape, if any.


@dataclass(frozen=True)
class ResultTensor:
    storage: Storage
    layout: Layout
    byte_offset: Expr
    whole: bool  # The tensor is the argument or buffer itself, so no view is needed.
    covers: bool  # The tensor has each element of its storage once.
    detached: bool  # A view of an argument that autograd would not follow back to it.
    copy: Copy | None = None


class ResultNode(NamedTuple):
    """One part of a result, in prefix order. `value` is a number's Expr, or a tensor's index."""

    kind: str
    tag: int = 0
    value: Expr | int = 0
    data: bytes = b""


@dataclass
class Plan:
    """What a family of calls does. Steps gain variants as calls need them; nothing else changes."""

    name: str
    capability: int
    inputs: tuple[Input, ...]
    labels: tuple[str, ...]  # How messages name each input.
    arguments: Mapping[Storage, int]
    guards: Mapping[Guard, str]  # Each with the line that caused it.
    steps: list[list[Variant]]
    memory: Memory = field(default_factory=Memory)
    result_tensors: tuple[ResultTensor, ...] = ()
    result: tuple[ResultNode, ...] = (ResultNode("none"),)
    version_bumps: tuple[int, ...] = ()

    def launches(self) -> Iterator[Launch]:
        return (launch for step in self.steps for v in step for launch in v.launches)

    def outputs(self) -> list[ResultTensor]:
        """Returns the result's tensors in order. A tensor that is returned twice appears twice."""
        indices = (node.value for node in self.result if node.kind == "tensor")
        return [self.result_tensors[index] for index in indices if isinstance(index, int)]

    def buffer_alignment(self) -> int:
        conditions = (variant.conditions for step in self.steps for variant in step)
        is_wide = any(ALIGNED_BUFFERS in guards for guards in (self.guards, *conditions))
        return BUFFER_ALIGNMENT if is_wide else MIN_BUFFER_ALIGNMENT

    def written_inputs(self) -> list[int]:
        written = {p.storage for launch in self.launches() for p in launch.pointers() if p.written}
        return sorted(index for storage, index in self.arguments.items() if storage in written)


def expressions_in(part: object) -> Iterator[Expr]:
    """Yields every expression in a part of a plan, or in a tuple of parts."""
    if isinstance(part, Expr):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from expressions_in(item)
    elif is_dataclass(part) and not isinstance(part, (Cubin, Storage)):
        yield from expressions_in(tuple(vars(part).values()))
