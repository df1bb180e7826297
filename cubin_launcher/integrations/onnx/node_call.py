"""One call of a jit function inside a model that is being exported, as an export of a library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from ...callables.function import names_of
from ...compat import torch_compiler
from ...library.declare.calls import DeclaredCalls
from ...library.declare.overload import Overload
from ...plan.plan import Plan, ResultNode
from ...shim import devices
from ...shim.objects import groups
from ...specs import Dim, TensorSpec
from ...symbolic import formulas
from ...symbolic.formulas import Formula
from ...tracing.trace import call_wrapper
from ...tracing.tracer import in_new_thread, record
from ...user_code import refusal
from ..plans import leaf_value, result_builder


class _FromSizes:
    """An integer argument that follows from the sizes of the call's tensors."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    def __eq__(self, other: object) -> bool:
        return type(other) is _FromSizes and self.formula == other.formula

    def __repr__(self) -> str:
        return repr(self.formula)


class _NodeBody:
    """Calls the wrapper with each _FromSizes evaluated. With `is_flat`, returns only tensors."""

    def __init__(self, wrapper: Callable[..., object], *, is_flat: bool) -> None:
        self.__wrapped__, self.__name__, self._is_flat = wrapper, names_of(wrapper)[0], is_flat

    def __call__(self, *args: object, **kwargs: object) -> object:
        tensors = groups.leaves((args, kwargs), torch.Tensor)
        args, kwargs = groups.map(
            lambda size: formulas.evaluate(size.formula, tensors), (args, kwargs), _FromSizes
        )
        result = call_wrapper(self.__wrapped__, *args, **kwargs)
        return tuple(groups.leaves(result, torch.Tensor)) if self._is_flat else result


class _Omitted:
    """Replaces a number or a flag in a result, which may differ between plans. Any use raises."""

    def __init__(self, function: str) -> None:
        self._function = function

    def _refuse(self, *args: object) -> NoReturn:
        raise refusal(
            f"the model uses a value that {self._function}() returns, and a node has only tensors",
            "use it inside the jitted function, or compute it from the tensors' shapes",
        )


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHER_USES = ("bool", "int", "index", "float", "neg", "eq", "ne", "lt", "le", "gt", "ge", "hash")
for _name in (*_OTHER_USES, *_ARITHMETIC, *(f"r{op}" for op in _ARITHMETIC)):
    setattr(_Omitted, f"__{_name}__", _Omitted._refuse)


class NodeCall:
    """A call with its tensors declared as TensorSpecs. No dynamic size starts below `least`."""

    def __init__(
        self,
        wrapper: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        least: int,
    ) -> None:
        self.wrapper, self.name, self._least = wrapper, names_of(wrapper)[0], least
        self.tensors: list[torch.Tensor] = groups.leaves((args, kwargs), torch.Tensor)
        self._dims: dict[object, Dim] = {}  # By the SymPy expression of each dynamic size.
        self._places: dict[object, Formula] = {}  # Where each dynamic size first appears.
        for index, tensor in enumerate(self.tensors):
            # The node would see other strides, and `.contiguous()` in the wrapper would not copy.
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
        """Whether one export serves both calls. Only the repr tells 1 from 1.0."""
        ours, theirs = (self.args, self.kwargs), (other.args, other.kwargs)
        is_alike = (self.wrapper, repr(ours)) == (other.wrapper, repr(theirs))
        return is_alike and groups.leaves(ours) == groups.leaves(theirs)

    def may_be_empty(self) -> bool:
        return any(dim.min == 0 for dim in self._dims.values())

    def body(self, *, is_flat: bool = True) -> Callable[..., object]:
        return _NodeBody(self.wrapper, is_flat=is_flat)

    def typical_plan(self, capability: int) -> Plan:
        overload = Overload(self.name, self.body(is_flat=False), self.args, self.kwargs)
        device = devices.stand_in(capability)
        calls = DeclaredCalls(overload, device, devices.multiprocessor_range(capability))
        return in_new_thread(record, overload, calls.request(calls.space.typical)).plan

    def result(self, plan: Plan, tensors: Sequence[torch.Tensor]) -> object:
        """Builds the wrapper's result around `tensors`, with an _Omitted for each other value."""

        def value_of(leaf: ResultNode) -> object:
            return None if leaf.kind == "none" else _Omitted(self.name)

        def key_of(leaf: ResultNode) -> object:
            return leaf_value(None, leaf) if leaf.kind in ("text", "int") else value_of(leaf)

        return result_builder(iter(plan.result), value_of, key_of)(iter(tensors))

    def _add_size(self, size: int | torch.SymInt, index: int, axis: int) -> None:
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
        dim = Dim(name, min=found.low, max=found.high, multiple_of=found.step)
        self._dims[found.expression] = dim
        self._places[found.expression] = ["size", index, axis]

    def _declare(self, value: object) -> object:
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
