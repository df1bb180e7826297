"""The functions that tensorrt.plugin calls. Imported only once TensorRT is known to be there."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from types import GenericAlias, SimpleNamespace
from typing import TYPE_CHECKING, Any

import tensorrt as trt
import tensorrt.plugin as trtp

from ... import dtypes
from ...library.format.engines import TENSORRT
from ...shim import streams
from ...shim.loader import native
from ...symbolic import formulas
from ..torch.schema import map_tensors
from .aot import Unfit
from .build_queries import Operand, Range, check_type
from .node_attribute import decode

if TYPE_CHECKING:
    from ...shim.extension import Entry

_Descs = Sequence[trtp.TensorDesc]
_Tensors = Sequence[trtp.Tensor]

_DTYPE_NAMES = {number: name for name, number in TENSORRT.dtypes.items()}


def _on_shapes(function: Callable[..., object]) -> Callable[..., object]:
    return lambda a, b: function(trtp.ShapeExpr(a), trtp.ShapeExpr(b))


_OPERATIONS = {
    **{name: _on_shapes(getattr(operator, name)) for name in ("add", "sub", "mul", "floordiv")},
    "mod": _on_shapes(lambda a, b: a - a // b * b),
    "min": _on_shapes(trtp.min),
    "max": _on_shapes(trtp.max),
}


class Callbacks:
    def __init__(self, name: str, answers: Any, inputs: int, has_attribute: bool) -> None:
        self._name, self._answers = name, answers
        self._inputs, self._has_attribute = inputs, has_attribute

    def register(self, outputs: int, entry: Entry | None) -> None:
        """Registers the plugin, with `impl` if there is an entry to run, else with `aot_impl`."""
        descs = GenericAlias(tuple, (trtp.TensorDesc,) * outputs)
        trtp.register(self._name)(self._callback(self._describe, trtp.TensorDesc, (), descs))
        if entry is None:
            launch = tuple[str, bytes, trtp.KernelLaunchParams, trtp.SymIntExprs]
            lower = self._callback(self._lower, trtp.TensorDesc, ("outputs", "tactic"), launch)
            trtp.aot_impl(self._name)(lower)
        else:
            self._run_node = entry.node
            trtp.impl(self._name)(
                self._callback(self._run, trtp.Tensor, ("outputs", "stream"), None)
            )

    def layer(self, tensors: Sequence[trt.ITensor], arguments: bytes) -> object:
        if others := [type(x).__name__ for x in tensors if not isinstance(x, trt.ITensor)]:
            raise TypeError(
                f"{self._name}: each tensor must be an ITensor, got a {others[0]}; add it to the "
                "network as an input or a constant"
            )
        operands = [
            Operand(self._dtype_name(x), tuple(None if size < 0 else size for size in x.shape))
            for x in tensors
        ]
        self._answers.add_example(decode(arguments, operands)[0])
        namespace, name = self._name.split("::")
        attributes = {"arguments": arguments} if self._has_attribute else {}
        return getattr(getattr(trtp.op, namespace), name)(*tensors, **attributes)

    def _callback(
        self, method: Callable[..., object], tensor: type, last: Sequence[str], result: object
    ) -> Callable[..., object]:
        """Wraps `method` in the signature from which TensorRT reads inputs and attributes."""
        types: dict[str, type] = {f"input{index}": tensor for index in range(self._inputs)}
        types |= {"arguments": bytes} if self._has_attribute else {}
        types |= dict.fromkeys(last, inspect.Parameter.empty)
        kind, count = inspect.Parameter.POSITIONAL_OR_KEYWORD, self._inputs

        def callback(*args: object, **kwargs: object) -> object:
            named = dict(zip(types, args, strict=False)) | kwargs
            return method(args[:count], named.get("arguments"), *[named[name] for name in last])

        callback.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, kind, annotation=type_) for name, type_ in types.items()],
            return_annotation=result,
        )
        return callback

    def _describe(self, descs: _Descs, arguments: bytes | None) -> _Descs:
        """Returns the outputs' types. TensorRT asks first with only ranks, then with sizes."""
        values = decode(arguments, [*map(self._operand, descs)])[0]
        is_fake = descs[0].shape_expr._is_dummy  # A tensor of rank 0 has no size to ask.
        described = []
        for dtype, shape, _ in (self._answers.types if is_fake else self._answers.results)(values):
            check_type(self._name, dtype, len(shape))
            # These must not be plain numbers: TensorRT 10.13 and 10.14 would hand those to the
            # expression builder of an earlier call, which is gone.
            fakes = [trtp.ShapeExpr() for _ in shape]
            sizes = fakes if is_fake else self._evaluate(shape, descs, arguments)
            kind = trt.DataType(TENSORRT.dtypes[dtype])
            described.append(trtp.from_shape_expr(tuple(sizes), kind))
        return tuple(described)

    def _lower(
        self, descs: _Descs, arguments: bytes | None, outputs: _Descs, tactic: int
    ) -> tuple[str, bytes, trtp.KernelLaunchParams, trtp.SymIntExprs]:
        operands = [self._operand(desc, _profile(desc.shape)) for desc in descs]
        try:
            launch = self._answers.launch(decode(arguments, operands)[0])
        except Unfit as reason:
            raise ValueError(
                f"{self._name} must fit aot_impl at every shape of the engine's profile, but "
                f"{reason}; change the profile, or register the operator with aot=False in the "
                "first place"
            ) from None
        numbers = [*map(trtp.SymInt32, self._evaluate(launch.numbers, descs, arguments))]
        extra = trtp.SymIntExprs.from_tuple(tuple(numbers[7:]))
        return launch.cubin.symbol, launch.ptx(), trtp.KernelLaunchParams(*numbers[:7]), extra

    def _run(
        self, inputs: _Tensors, arguments: bytes | None, outputs: _Tensors, stream: int
    ) -> None:
        tensor_at, ordinal = native().ffi.tensor_at, native().current_device()

        def borrow(given: trtp.Tensor) -> object:
            dtype = dtypes.BY_NAME[self._dtype_name(given)].packed
            return tensor_at([*given.shape], [*given.strides], dtype, given.data_ptr, ordinal)

        values, unused = decode(arguments, [*map(borrow, inputs)])
        with streams.stream(stream):
            self._run_node(*values, (unused, *map(borrow, outputs)))

    def _dtype_name(self, tensor: trt.ITensor | trtp.TensorDesc | trtp.Tensor) -> str:
        check_type(self._name, name := _DTYPE_NAMES.get(int(tensor.dtype), str(tensor.dtype)), 0)
        return name

    def _operand(self, desc: trtp.TensorDesc, profile: tuple[Range, ...] = ()) -> Operand:
        sizes = [
            size.constant_value() if not size.is_fake and size.is_constant else None
            for size in desc.shape_expr
        ]
        return Operand(self._dtype_name(desc), tuple(sizes), profile)

    def _evaluate(
        self, wanted: Sequence[formulas.Formula], descs: _Descs, arguments: bytes | None
    ) -> list[trtp.ShapeExpr | int]:
        values = map_tensors(
            lambda desc: SimpleNamespace(shape=desc.shape_expr), decode(arguments, descs)[0]
        )
        parameters = self._answers.parameters(values)
        return [formulas.evaluate(formula, parameters, _OPERATIONS) for formula in wanted]


def _profile(shape: trtp.Shape) -> tuple[Range, ...]:
    corners = (shape.min, shape.opt, shape.max) if shape.is_dynamic else (tuple(shape),) * 3
    return tuple(map(Range, *corners))
