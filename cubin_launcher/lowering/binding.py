"""Rebuilding a call's Python arguments from a request, with symbolic sizes and numbers."""

from collections.abc import Callable
from typing import Any

from .. import dtypes
from ..plan.plan import BytesArgument, Plan, Variant
from ..plan.views import Storage, View, dense_strides
from ..shim import objects
from ..shim.arguments import READ_ONLY, FlatArgument, plain_value
from ..shim.request import Request
from ..symbolic import expr
from ..symbolic.numbers import Int, number, peek
from ..symbolic.scope import Guard, Scope

_MakeTensor = Callable[[View, int], object]  # The integer holds the argument's flags.


class Binding:
    """The symbolic arguments of a request. Make it while `scope` is entered. With no `make_tensor`,
    as in a direct launch, a tensor is a bare View and bytes are read from each call."""

    def __init__(
        self, request: Request, scope: Scope, make_tensor: _MakeTensor | None = None
    ) -> None:
        self._request, self._scope, self._make_tensor = request, scope, make_tensor
        self._tensors: dict[int, object] = {}
        self._position = 0
        self.storages: dict[Storage, int] = {}
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        while self._position < len(request.arguments):
            argument = request.arguments[self._position]
            if argument.kind == "group" and argument.tag == objects.KEYWORDS:
                self.kwargs = self.next_value()
            else:
                self.args.append(self.next_value())

    def plan(self, step_count: int) -> Plan:
        """Returns a plan for these arguments and the scope's guards, with empty steps."""
        request, steps = self._request, [list[Variant]() for _ in range(step_count)]
        name, capability, labels = request.function, request.device.capability, (*request.labels,)
        keep_bytes = self._make_tensor is not None
        inputs = tuple(each.as_input(keep_bytes=keep_bytes) for each in request.arguments)
        return Plan(name, capability, inputs, labels, self.storages, self._scope.guards, steps)

    def forget_tensors(self) -> None:
        self._tensors.clear()

    def next_value(self) -> Any:
        """Takes the next argument, which may have been added to the request since it was bound."""
        index, argument = self._position, self._request.arguments[self._position]
        self._position += 1
        if argument.kind == "group":
            return objects.make_group(
                argument.tag, [self.next_value() for _ in range(argument.value)]
            )
        if argument.kind in ("int", "unsigned", "float"):
            declared = self._request.declared
            return number(declared[index][0] if declared else expr.scalar(index, argument.kind))
        if argument.kind == "tensor":
            if argument.value == index:
                self._tensors[index] = self._tensor(index, argument)
            return self._tensors[argument.value]
        if argument.kind == "bytes" and self._make_tensor is None:
            return BytesArgument(index, len(argument.payload))
        return plain_value(argument)

    def _tensor(self, index: int, argument: FlatArgument) -> object:
        info = argument.tensor
        dtype, dims = dtypes.BY_PACKED[info.dtype], range(len(info.shape))
        label, declared = self._request.labels[index], self._request.declared
        alignment = dtype.itemsize if declared else 1
        storage = Storage(label, index, bool(argument.tag & READ_ONLY), alignment)
        self.storages[storage] = index
        if self._make_tensor is None:
            shape = tuple(number(expr.size(index, dim, at_least=0)) for dim in dims)
            strides = tuple(number(expr.stride(index, dim)) for dim in dims)
            return View(storage, dtype, shape, strides)
        if declared:
            shape = tuple(number(size) or 0 for size in declared[index][: len(dims)])
            strides = tuple(map(number, declared[index][len(dims) :])) or dense_strides(shape)
        else:
            shape = tuple(self._size(index, dim, info.shape[dim]) for dim in dims)
            strides = self._strides(index, shape)
        return self._make_tensor(View(storage, dtype, shape, strides), argument.tag)

    def _size(self, index: int, dim: int, example: int) -> Int:
        """Empty tensors get plans of their own, which spares the others many guards."""
        size = expr.size(index, dim, at_least=min(example, 1))
        self._scope.assume(Guard("lt", expr.const(0), size, example > 0))
        return number(size) if example else 0

    def _strides(self, index: int, shape: tuple[Int, ...]) -> tuple[Int, ...]:
        """Each stride that is row-major in this call gets a guard, and becomes a size product."""
        strides, dense = [], 1
        for dim in reversed(range(len(shape))):
            stride = number(expr.stride(index, dim))
            strides.append(dense if peek(stride) == peek(dense) and stride == dense else stride)
            dense *= shape[dim] or 1
        return tuple(reversed(strides))
