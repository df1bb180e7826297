"""What a wrapper returned, as the result of a plan."""

from collections.abc import Iterator
from typing import Any

import torch

from ..compat import torch_api, triton_api
from ..plan.plan import Copy, Layout, ResultNode, ResultTensor, value_expr
from ..plan.views import Storage, View
from ..shim import objects
from ..shim.objects import Category, group_of
from .tensor import Gradient, view_of
from .trace import Trace, current_trace


class UnsupportedResult(Exception):
    """Its arguments are what is wrong and the way out."""


def _is_detached(tensor: Any) -> bool:
    source = current_trace().inputs.get(view_of(tensor).storage)
    return source is not None and source._history is not tensor._history


def made_dense(value: Any) -> Any:
    """For a caller that owns the results: each tensor row-major, and all of its own buffer."""
    trace, taken = current_trace(), set()

    def make_dense(tensor: Any) -> Any:
        view = view_of(tensor)
        is_own = view.storage.argument is None and view.storage not in taken
        is_dense = view.covers_storage and view.is_contiguous()
        is_reshape = is_dense and not _is_detached(tensor)
        if not (is_own and is_dense):
            first_step = len(trace.sites)
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            source = view.storage.argument
            if (
                source is not None
                and trace.request.arguments[source].tensor.dtype != view.dtype.packed
            ):
                source = None
            steps = tuple(range(first_step, len(trace.sites)))
            trace.copies[view_of(tensor).storage] = Copy(steps, source if is_reshape else None)
        taken.add(view_of(tensor).storage)
        return tensor

    return objects.groups.map(make_dense, value, torch.Tensor)


def outline(value: Any) -> Iterator[Any]:
    """The shape of each container and the identity of all else: what a wrapper must not change."""
    # An autotune pre_hook is meant to change a descriptor.
    group = None if triton_api.is_descriptor(value) else group_of(value)
    if group is None:
        yield id(value), value  # Held, so that no other object can take its id.
    else:
        yield (group[0], len(group[1])), None
        for item in group[1]:
            yield from outline(item)


class Results:
    def __init__(self, value: Any, trace: Trace) -> None:
        self.nodes: list[ResultNode] = []
        self.tensors: list[ResultTensor] = []
        # For each buffer, the layout to allocate it in: that of a result, where one covers it.
        self.buffers: dict[Storage, View] = {}
        self.gradient = Gradient.NONE
        self._inputs, self._copies = trace.inputs, trace.copies
        self._numbers: dict[int, int] = {}
        self._add(value)

    def _add(self, value: Any) -> None:
        value = objects.plain_scalar(value)
        if isinstance(value, torch.Tensor):
            self.nodes.append(ResultNode("tensor", value=self._number_of(value)))
        elif group := group_of(value):
            self.nodes.append(ResultNode("group", group[0], len(group[1])))
            for item in group[1]:
                self._add(item)
        else:
            self.nodes.append(_leaf(value))

    def _number_of(self, tensor: Any) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            view = view_of(tensor)
            self.gradient = max(self.gradient, tensor._history.gradient)
            storage = view.storage
            whole = self._inputs.get(storage) is tensor
            if storage.argument is None and storage not in self.buffers:
                whole = view.covers_storage
                self.buffers[storage] = view if whole else tensor._lifetime.allocated
            layout, offset = Layout.of(view), value_expr(view.byte_offset)
            self.tensors.append(
                ResultTensor(
                    storage,
                    layout,
                    offset,
                    whole,
                    view.covers_storage,
                    _is_detached(tensor),
                    self._copies.get(storage),
                )
            )
        return self._numbers[id(tensor)]


def _leaf(value: Any) -> ResultNode:
    kind = value.__class__
    if value is None:
        return ResultNode("none")
    if kind is bool:
        return ResultNode("bool", value=int(value))
    if kind is float:
        return ResultNode("float", value=value_expr(value))
    if kind is int and -(2**63) <= value < 2**64:
        return ResultNode("int" if value < 2**63 else "unsigned", value=value_expr(value))
    if kind in (str, bytes):
        return (
            ResultNode("text", data=value.encode())
            if kind is str
            else ResultNode("bytes", data=value)
        )
    if kind is torch.dtype:
        return ResultNode("dtype", value=torch_api.dtype_of(value).packed)
    is_constant = objects.classify(kind)[0] == Category.CONSTANT
    is_constant &= not getattr(value, "__closure__", None)  # It would hold this call's values.
    if is_constant and (number := objects.number_of(value)) != objects.OPAQUE:
        return ResultNode("constant", value=number)
    raise UnsupportedResult(
        f"the result holds a {kind.__name__}, which every call would share",
        "return tensors, numbers and immutable values, alone or in tuples, lists and dicts",
    )
