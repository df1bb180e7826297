"""Exporting a model with torch.export, while its calls of jit functions go to a handler."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...callables.function import Function
from ...callables.native_callable import NativeCallable
from ...compat import torch_api, torch_compiler
from ...overrides import override
from ...plan.plan import Plan
from ...shim.objects import groups
from ...user_code import refusal
from ..torch.custom_operator import Operator, operator_of
from ..torch.operator_plans import TracedPlans
from .node_call import NodeCall


class Outputs(NamedTuple):
    plan: Plan  # A typical one, for the form of the result.
    tensors: Sequence[Any]  # One for each place in the result.
    written: dict[int, Any]  # The new value of each input that may be written, by its index.


def capture(
    model: Any, inputs: Any, dynamic_shapes: Any, least: int, serve: Callable[[NodeCall], Outputs]
) -> Any:
    """The ExportedProgram. No dynamic size of a call starts below `least`."""
    calls = _Calls(model, least, serve)

    def read_attribute(function: Any, name: str) -> Any:
        if name == "_entry":
            return lambda *args, **kwargs: calls.of_function(function, args, kwargs)
        return object.__getattribute__(function, name)

    with contextlib.ExitStack() as stack:
        stack.enter_context(override(NativeCallable, "__getattribute__").applied(read_attribute))
        stack.enter_context(override(Operator, "call").applied(calls.of_operator))
        stack.enter_context(model.register_forward_hook(lambda *seen: calls.check_reads(seen[-1])))
        stack.enter_context(torch.no_grad())
        stack.enter_context(calls)
        return torch_compiler.export_for_onnx(model, inputs, dynamic_shapes)


def _refuse_export(name: str) -> Exception:
    return refusal(
        f"{name}() is of a built library, which cannot be built into another",
        "use the wrapper that it was built from",
    )


def _count_sharing(tensor: Any, others: Sequence[Any]) -> int:
    return sum(other.untyped_storage() is tensor.untyped_storage() for other in others)


class _Calls(torch.overrides.TorchFunctionMode):
    def __init__(self, model: Any, least: int, serve: Callable[[NodeCall], Outputs]) -> None:
        super().__init__()
        self._model, self._least, self._serve = model, least, serve
        # By storage: the function whose result in eager shares that memory with other tensors,
        # and those with their versions at the time.
        self._shared: dict[Any, tuple[str, list[tuple[Any, int]]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator := operator_of(func):
            return self._of_raw_operator(operator, operator.positional(args, kwargs))
        if getattr(func, "__name__", "") != "__get__":
            self.check_reads([*args, *kwargs.values()])
        return func(*args, **kwargs)

    def check_reads(self, value: Any) -> None:
        """A node's outputs are tensors of their own, so a write to one reaches no other."""
        for tensor in groups.leaves(value, torch.Tensor) if self._shared else ():
            name, others = self._shared.get(tensor.untyped_storage(), ("", []))
            if any(torch_api.version_of(other) != version for other, version in others):
                raise refusal(
                    f"a result of {name}() is a view, and the model changes it or its base in "
                    "place and then uses the other",
                    "change a .clone() instead",
                )

    def of_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(function, Function):
            raise _refuse_export(function.__name__)
        call = NodeCall(function._wrapper, args, kwargs, self._least)
        outputs = self._call(call, call.tensors)
        return call.result(outputs.plan, outputs.tensors)

    def of_operator(self, operator: Operator, values: Any) -> Any:
        call, outputs = self._call_operator(operator, values)
        return call.result(outputs.plan, outputs.tensors)

    def _of_raw_operator(self, operator: Operator, values: Any) -> Any:
        call, (plan, tensors, _) = self._call_operator(operator, values)
        own = {t.storage for t in plan.result_tensors if t.whole and t.storage.argument is None}
        if len(own) != len(tensors):
            raise refusal(
                f"the operator of {call.name}() returns buffers, of which its result has views",
                "call what cl.to_torch returned",
            )
        return tensors[0] if len(tensors) == 1 else tuple(tensors) or None

    def _call_operator(self, operator: Operator, values: Any) -> tuple[NodeCall, Outputs]:
        if not isinstance(plans := operator.plans, TracedPlans):
            raise _refuse_export(plans.name)
        call = NodeCall(plans.wrapper, *plans.wrapper_arguments(values), self._least)
        writable = groups.leaves([values[i] for i in plans.written], torch.Tensor)
        return call, self._call(call, writable)

    def _call(self, call: NodeCall, writable: Sequence[Any]) -> Outputs:
        self.check_reads(call.tensors)
        outputs = self._serve(call)
        for index, value in outputs.written.items():
            tensor = call.tensors[index]
            if _count_sharing(tensor, call.tensors) > 1:
                raise refusal(
                    f"{call.name}() writes a tensor whose memory another argument shares",
                    "pass a .clone()",
                )
            if not any(tensor is other for other in writable):
                continue
            if _count_sharing(tensor, [*self._model.parameters(), *self._model.buffers()]):
                raise refusal(
                    f"{call.name}() may write a parameter or buffer, and a graph keeps no state",
                    "make it an input and an output of the model, or pass a .clone()",
                )
            tensor.copy_(value)
        self._note_shared(call, outputs)
        return outputs

    def _note_shared(self, call: NodeCall, outputs: Outputs) -> None:
        storages = [tensor.storage for tensor in outputs.plan.outputs()]
        for storage in set(storages):
            group = [t for t, own in zip(outputs.tensors, storages, strict=True) if own is storage]
            group += [] if storage.argument is None else [call.tensors[storage.argument]]
            for tensor in group if len(group) > 1 else ():
                others = self._shared.setdefault(tensor.untyped_storage(), (call.name, []))[1]
                others += [
                    (other, torch_api.version_of(other)) for other in group if other is not tensor
                ]
