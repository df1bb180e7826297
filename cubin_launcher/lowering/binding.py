"""A request's flat arguments as the Python values that they came from, made symbolic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import dtypes
from ..plan.plan import BytesArgument, Input
from ..plan.views import Storage, View, dense_strides
from ..shim import objects
from ..shim.request import READ_ONLY, Request, Token, plain_value
from ..symbolic import expr
from ..symbolic.numbers import Int, number, peek
from ..symbolic.scope import Guard, Scope


class Binding:
    """Made inside `scope`. With no `make_tensor`, as in a direct launch, a tensor is a bare View
    and bytes are read from each call."""

    def __init__(
        self, request: Request, scope: Scope, make_tensor: Callable[[View, int], Any] | None = None
    ) -> None:
        self._request, self._scope, self._make_tensor = request, scope, make_tensor
        self._tensors: dict[int, Any] = {}
        self._position = 0
        self.storages: dict[Storage, int] = {}
        self.inputs: tuple[Input, ...] = tuple(
            token.as_input(keep_bytes=make_tensor is not None) for token in request.tokens
        )
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        while self._position < len(request.tokens):
            token = request.tokens[self._position]
            if token.kind == "group" and token.tag == objects.KEYWORDS:
                self.kwargs = self._next()
            else:
                self.args.append(self._next())

    def _next(self) -> Any:
        index, token = self._position, self._request.tokens[self._position]
        self._position += 1
        if token.kind == "group":
            return objects.make_group(token.tag, [self._next() for _ in range(token.value)])
        if token.kind in ("int", "unsigned", "float"):
            declared = self._request.declared
            return number(declared[index][0] if declared else expr.scalar(index, token.kind))
        if token.kind == "tensor":
            if token.value == index:
                self._tensors[index] = self._tensor(index, token)
            return self._tensors[token.value]
        if token.kind == "bytes" and self._make_tensor is None:
            return BytesArgument(index, len(token.payload))
        return plain_value(token)

    def _tensor(self, index: int, token: Token) -> Any:
        info = token.payload
        dtype, dims = dtypes.BY_PACKED[info.dtype], range(len(info.shape))
        label, alignment = (
            self._request.labels[index],
            dtype.itemsize if self._request.declared else 1,
        )
        storage = Storage(label, index, bool(token.tag & READ_ONLY), alignment)
        self.storages[storage] = index
        if self._make_tensor is None:
            shape = tuple(number(expr.size(index, dim, at_least=0)) for dim in dims)
            strides = tuple(number(expr.stride(index, dim)) for dim in dims)
            return View(storage, dtype, shape, strides)
        if self._request.declared:
            shape = tuple(number(size) or 0 for size in self._request.declared[index])
            strides = dense_strides(shape)
        else:
            shape = tuple(self._size(index, dim, info.shape[dim]) for dim in dims)
            strides = self._strides(index, shape)
        return self._make_tensor(View(storage, dtype, shape, strides), token.tag)

    def _size(self, index: int, dim: int, example: int) -> Int:
        """Empty tensors get plans of their own, which spares the others many guards."""
        size = expr.size(index, dim, at_least=min(example, 1))
        self._scope.assume(Guard("lt", expr.const(0), size, example > 0))
        return number(size) if example else 0

    def _strides(self, index: int, shape: tuple[Int, ...]) -> tuple[Int, ...]:
        """A stride that is the row-major one in the example is guarded to stay so, and replaced."""
        strides, dense = [], 1
        for dim in reversed(range(len(shape))):
            stride = number(expr.stride(index, dim))
            strides.append(dense if peek(stride) == peek(dense) and stride == dense else stride)
            dense *= shape[dim] or 1
        return tuple(reversed(strides))
