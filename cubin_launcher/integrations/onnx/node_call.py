"""One call of a jit function inside a model that is being exported, as an export of a library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ...callables.function import describe
from ...compat import torch_compiler
from ...library.declare.calls import DeclaredCalls
from ...library.declare.overload import Overload
from ...plan.plan import Plan, ResultNode
from ...shim import devices
from ...shim.objects import groups
from ...specs import Dim, TensorSpec
from ...symbolic import formulas
from ...symbolic.formulas import Formula
from ...tracing.tracer import in_new_thread, record
from ...user_code import refusal
from ..plans import build_result, leaf_value


class _FromSizes:
    """An integer argument that follows from the sizes of the call's tensors."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    def __eq__(self, other: object) -> bool:
        return type(other) is _FromSizes and self.formula == other.formula

    def __repr__(self) -> str:
        return repr(self.formula)


class _NodeBody:
    """The wrapper, with such integers filled in and, if `is_flat`, only its result's tensors."""

    def __init__(self, wrapper: Callable[..., Any], *, is_flat: bool) -> None:
        self.__wrapped__, self.__name__, self._is_flat = wrapper, describe(wrapper)[0], is_flat

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = groups.leaves((args, kwargs), torch.Tensor)
        args, kwargs = groups.map(
            lambda size: formulas.evaluate(size.formula, tensors), (args, kwargs), _FromSizes
        )
        result = self.__wrapped__(*args, **kwargs)
        return tuple(groups.leaves(result, torch.Tensor)) if self._is_flat else result


class _Omitted:
    """In place of a number or a flag in the result, which may differ from one plan to the next."""

    def __init__(self, function: str) -> None:
        self._function = function

    def _refuse(self, *args: Any) -> NoReturn:
        raise refusal(
            f"the model uses a value that {self._function}() returns, and a node has only tensors",
            "use it inside the jitted function, or compute it from the tensors' shapes",
        )


for _name in (
    *("bool", "int", "index", "float", "neg", "eq", "ne", "lt", "le", "gt", "ge", "hash"),
    *(
        side + op
        for op in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
        for side in ("", "r")
    ),
):
    setattr(_Omitted, f"__{_name}__", _Omitted._refuse)


class NodeCall:
    """Equal for calls that one export serves. No dynamic size starts below `least`."""

    def __init__(self, wrapper: Callable[..., Any], args: Any, kwargs: Any, least: int) -> None:
        self.wrapper, self.name, self._least = wrapper, describe(wrapper)[0], least
        self.tensors = groups.leaves((args, kwargs), torch.Tensor)
        self._dims: dict[Any, Dim] = {}
        self._places: dict[Any, Formula] = {}  # Where each dynamic size first appears.
        for index, tensor in enumerate(self.tensors):
            # Strides given as numbers, and whether the wrapper writes a copy, would both differ.
            if not tensor.is_contiguous():
                raise refusal(
                    f"tensor {index} of {self.name}() has strides {tensor.stride()}, and a node's "
                    "inputs are contiguous",
                    "pass its .contiguous()",
                )
            for axis, size in enumerate(tensor.shape):
                self._add_size(size, index, axis)
        self.args, self.kwargs = groups.map(self._declare, (tuple(args), dict(kwargs)))

    def serves(self, other: NodeCall) -> bool:
        def key(call: NodeCall) -> Any:
            declared = (call.args, call.kwargs)
            return (
                call.wrapper,
                repr(declared),
                groups.leaves(declared),
            )  # Only repr tells 1 from 1.0.

        return bool(key(self) == key(other))

    def may_be_empty(self) -> bool:
        return any(dim.min == 0 for dim in self._dims.values())

    def body(self) -> Callable[..., Any]:
        return _NodeBody(self.wrapper, is_flat=True)

    def typical_plan(self, capability: int) -> Plan:
        overload = Overload(
            self.name, _NodeBody(self.wrapper, is_flat=False), self.args, self.kwargs
        )
        calls = DeclaredCalls(
            overload, devices.stand_in(capability), devices.multiprocessor_range(capability)
        )
        return in_new_thread(record, overload, calls.request(calls.space.typical)).plan

    def result(self, plan: Plan, tensors: Sequence[Any]) -> Any:
        """What the wrapper returns, around one tensor for each place that has one."""

        def value_of(leaf: ResultNode) -> object:
            return None if leaf.kind == "none" else _Omitted(self.name)

        def key_of(leaf: ResultNode) -> object:
            return leaf_value(None, leaf) if leaf.kind in ("text", "int") else value_of(leaf)

        return build_result(plan.result, tensors, value_of, key_of=key_of)

    def _add_size(self, size: Any, index: int, axis: int) -> None:
        found = torch_compiler.dynamic_size(size, self._least)
        if found is None or found.expression in self._dims:
            return
        if found.high is None:
            raise refusal(
                f"axis {axis} of tensor {index} of {self.name}() has no largest size, and kernels "
                "are compiled for a range",
                "give each torch.export.Dim a max",
            )
        name = f"size{len(self._dims)}"
        self._dims[found.expression] = Dim(
            name, min=found.low, max=found.high, multiple_of=found.step
        )
        self._places[found.expression] = ["size", index, axis]

    def _declare(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            sizes = [(torch_compiler.dynamic_size(size, self._least), size) for size in value.shape]
            shape = [self._dims[found.expression] if found else int(size) for found, size in sizes]
            return TensorSpec(shape, value.dtype)
        if isinstance(value, _Omitted):
            value._refuse()
        if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return value
        if not (expression := torch_compiler.expression_of(value)).free_symbols:
            return torch_compiler.hint(value)
        return _FromSizes(self._formula(expression, isinstance(value, torch.SymInt)))

    def _formula(self, expression: Any, is_integer: bool = True) -> Formula:
        if expression in self._places:
            return self._places[expression]
        if expression.is_Integer:
            return int(expression)
        op = type(expression).__name__.lower().removeprefix("python")
        if op not in formulas.ALLOWED or not is_integer:
            raise refusal(
                f"{self.name}() is given a number that varies, and that is not an integer made "
                "from the sizes of its own tensors",
                "compute it inside the jitted function",
            )
        return functools.reduce(lambda a, b: [op, a, b], map(self._formula, expression.args))
