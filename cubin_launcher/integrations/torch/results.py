"""Generates the function that makes a plan's result from an operator's outputs.

It is source text because torch.compile must inline it. The text holds only integers and
this file's own names; every other value of the plan is a variable in its namespace.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ...compat import torch_api
from ...plan.decoding import DecodedPlan
from ...plan.plan import ResultNode
from ...shim import objects
from ...shim.devices import Device
from ...symbolic.expr import Expr, postorder
from ..plans import leaf_value, result_builder, values_in
from .symbolic_sizes import SYMBOLIC_OPERATIONS
from .views import restride

# Takes the operator's flat arguments and its outputs.
ResultMaker = Callable[[Sequence[object], Sequence[torch.Tensor]], object]

_READS = {"scalar": "a[{:d}]", "size": "a[{:d}].shape[{:d}]", "stride": "a[{:d}].stride({:d})"}


def write_result_maker(copies_views: bool, plan: DecodedPlan, device: Device) -> ResultMaker:
    """`copies_views` says that the operator has copied each view that autograd could not follow."""
    writer = _Writer(plan, device)
    tensors = [writer.tensor(position, copies_views) for position in range(len(plan.outputs))]
    result = result_builder(iter(plan.result), writer.leaf, None, writer.group)(iter(tensors))
    text = "\n  ".join(["def make_result(a, outputs):", *writer.lines, f"return {result}"])
    exec(compile(text, "<result>", "exec"), writer.names)
    make_result: ResultMaker = writer.names["make_result"]
    return make_result


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class _Writer:
    """Each method returns the text of one value, and first adds any lines that compute it."""

    def __init__(self, plan: DecodedPlan, device: Device) -> None:
        self._plan, self._fixed = plan, values_in((), device)
        self._variables: dict[Expr, str] = {}
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"restride": restride}

    def _name(self, value: object) -> str:
        self.names[name := f"k{len(self.names)}"] = value
        return name

    def _number(self, root: Expr) -> str:
        for item in postorder(root, self._variables):
            if item.operands:
                operands = [self._variables[operand] for operand in item.operands]
                literals = [self._name(literal) for literal in item.literals]
                text = self._name(SYMBOLIC_OPERATIONS[item.op]) + _tuple(operands + literals)
            elif item.op in _READS:
                text = _READS[item.op].format(*item.literals)
            else:
                text = self._name(self._fixed[item]) if item.is_float else f"{self._fixed[item]:d}"
            self._variables[item] = f"v{len(self._variables)}"
            self.lines.append(f"{self._variables[item]} = {text}")
        return self._variables[root]

    def tensor(self, position: int, copies_views: bool) -> str:
        output = self._plan.outputs[position]
        argument = output.storage.argument
        if copies_views and (argument is None or output.detached):
            return f"outputs[{position}]"
        is_fresh, first = argument is None, self._plan.first_sharing(position)
        source = f"outputs[{first}]" if is_fresh else f"a[{argument:d}]"
        if output.whole:
            return source
        dtype, shape, strides = output.layout
        return "restride" + _tuple(
            [
                source + ".detach()" * output.detached,
                *(_tuple(map(self._number, extents)) for extents in (shape, strides)),
                self._name(torch_api.DTYPES[dtype]),
                self._number(output.byte_offset),
                *(str(bool(flag)) for flag in (output.covers, is_fresh)),
            ]
        )

    def leaf(self, node: ResultNode) -> str:
        if isinstance(node.value, Expr):
            return self._number(node.value) + " % 2**64" * (node.kind == "unsigned")
        return self._name(leaf_value(None, node))

    def group(self, tag: int, items: Sequence[str]) -> str:
        """Writes a container in a form that torch.compile can follow."""
        kind = objects.constant(tag)
        if kind is dict:
            return "{" + ", ".join(map("{}: {}".format, items[::2], items[1::2])) + "}"
        if kind is tuple:
            return _tuple(items)
        if hasattr(kind, "_make"):
            return self._name(kind) + _tuple(items)
        is_sequence = issubclass(kind, (list, tuple))
        make = kind if is_sequence else functools.partial(objects.make_group, tag)
        return f"{self._name(make)}({_tuple(items)})"
