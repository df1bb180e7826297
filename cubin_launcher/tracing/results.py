"""What a wrapper returned, as the result of a plan."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..compat import torch_api, triton_api
from ..plan.plan import Copy, Layout, ResultNode, ResultTensor, value_expr
from ..plan.views import Storage, View
from ..shim import objects
from ..shim.objects import Category, group_of
from .tensor import Gradient, TracedTensor, traced, view_of
from .trace import Trace, current_trace


class UnsupportedResult(Exception):
    """A plan cannot give what the wrapper returned. The arguments are the reason and the remedy."""


def _is_detached(tensor: Tensor) -> bool:
    source = current_trace().inputs.get(view_of(tensor).storage)
    return source is not None and traced(source)._history is not traced(tensor)._history


def made_dense(value: object) -> object:
    """Returns `value` with a copy of each tensor that is not contiguous in a buffer of its own."""
    trace, taken = current_trace(), set()

    def make_dense(tensor: Tensor) -> Tensor:
        view = view_of(tensor)
        is_own = view.storage.argument is None and view.storage not in taken
        is_dense = view.covers_storage and view.is_contiguous()
        is_reshape = is_dense and not _is_detached(tensor)
        if not (is_own and is_dense):
            first_step = len(trace.sites)
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            source, arguments = view.storage.argument, trace.request.arguments
            if source is not None and arguments[source].tensor.dtype != view.dtype.packed:
                source = None
            steps = tuple(range(first_step, len(trace.sites)))
            trace.copies[view_of(tensor).storage] = Copy(steps, source if is_reshape else None)
        taken.add(view_of(tensor).storage)
        return tensor

    return objects.groups.map(make_dense, value, Tensor)


def outline(value: object) -> Iterator[tuple[object, object]]:
    """Yields a mark for each part of `value`: a container's tag and length, or else an id."""
    # An autotune pre_hook is meant to change a descriptor.
    group = None if triton_api.is_descriptor(value) else group_of(value)
    if group is None:
        yield id(value), value  # The caller holds the object, so that no other can take its id.
    else:
        yield (group[0], len(group[1])), None
        for item in group[1]:
            yield from outline(item)


class Results:
    def __init__(self, value: object, trace: Trace) -> None:
        self.nodes: list[ResultNode] = []
        self.tensors: list[ResultTensor] = []
        # The layout to allocate each returned buffer in. It is a result's own if that covers it.
        self.buffers: dict[Storage, View] = {}
        self.gradient = Gradient.NONE
        self._inputs, self._copies = trace.inputs, trace.copies
        self._indices: dict[int, int] = {}
        # Autograd treats a view otherwise, so a buffer is best given to a result that is none.
        self._bases: dict[Storage, Tensor] = {}
        for tensor in map(traced, objects.groups.leaves(value, Tensor)) if trace.real else ():
            if tensor._lifetime and not tensor._has_base and tensor._view.covers_storage:
                self._bases.setdefault(tensor._view.storage, tensor)
        self._add(value)

    def _add(self, value: object) -> None:
        value = objects.plain_scalar(value)
        if isinstance(value, Tensor):
            self.nodes.append(ResultNode("tensor", value=self._index_of(traced(value))))
        elif group := group_of(value):
            self.nodes.append(ResultNode("group", group[0], len(group[1])))
            for item in group[1]:
                self._add(item)
        else:
            self.nodes.append(_leaf(value))

    def _index_of(self, tensor: TracedTensor) -> int:
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = len(self.tensors)
            view, storage = tensor._view, tensor._view.storage
            self.gradient = max(self.gradient, tensor._history.gradient)
            whole, covers = self._inputs.get(storage) is tensor, view.covers_storage
            base = self._bases.get(storage)
            if (
                tensor._lifetime is not None
                and storage not in self.buffers
                and (base is None or base is tensor)
            ):
                whole = covers
                self.buffers[storage] = view if whole else tensor._lifetime.allocated
            layout, offset = Layout.of(view), value_expr(view.byte_offset)
            is_alias = base is not None and base is not tensor and not tensor._has_base
            detached, copy = is_alias or _is_detached(tensor), self._copies.get(storage)
            result = ResultTensor(storage, layout, offset, whole, covers, detached, copy)
            self.tensors.append(result)
        return self._indices[id(tensor)]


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
    if kind is str:
        return ResultNode("text", data=value.encode())
    if kind is bytes:
        return ResultNode("bytes", data=value)
    if kind is torch.dtype:
        return ResultNode("dtype", value=torch_api.dtype_of(value).packed)
    is_constant = objects.classify(kind)[0] == Category.CONSTANT
    is_constant &= not getattr(value, "__closure__", None)  # A closure holds one call's values.
    if is_constant and (number := objects.number_of(value)) != objects.OPAQUE:
        return ResultNode("constant", value=number)
    raise UnsupportedResult(
        f"the result holds a {kind.__name__}, which every call would share",
        "return tensors, numbers and immutable values, alone or in tuples, lists and dicts",
    )
