"""Exporting a model with torch.export, while its calls of jit functions go to a handler."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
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
    plan: Plan  # The plan of a typical call, which gives the result's containers.
    tensors: Sequence[torch.Tensor]  # One for each place in the result that has a tensor.
    written: dict[int, torch.Tensor]  # By index, the new value of each input that may be written.


_Serve = Callable[[NodeCall], Outputs]


def export_program(
    model: torch.nn.Module,
    inputs: tuple[object, ...],
    dynamic_shapes: Any,
    least: int,
    serve: _Serve,
) -> torch.export.ExportedProgram:
    """Exports the model, with `serve` answering its calls. No dynamic size starts below `least`."""
    calls = _Calls(model, least, serve)

    def read_attribute(function: NativeCallable, name: str) -> object:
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


def _count_sharing(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> int:
    return sum(other.untyped_storage() is tensor.untyped_storage() for other in others)


class _Calls(torch.overrides.TorchFunctionMode):
    def __init__(self, model: torch.nn.Module, least: int, serve: _Serve) -> None:
        super().__init__()
        self._model, self._least, self._serve = model, least, serve
        # For the storage of each tensor that would share memory with others in eager: the function
        # that made it so, and those other tensors with their versions at the time.
        self._shared: dict[torch.UntypedStorage, tuple[str, list[tuple[torch.Tensor, int]]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator := operator_of(func):
            return self._of_raw_operator(operator, operator.positional(args, kwargs))
        if getattr(func, "__name__", "") != "__get__":
            self.check_reads([*args, *kwargs.values()])
        return func(*args, **kwargs)

    def check_reads(self, value: object) -> None:
        """Refuses a tensor that eager would have changed through a view: a node returns copies."""
        for tensor in groups.leaves(value, torch.Tensor) if self._shared else ():
            name, others = self._shared.get(tensor.untyped_storage(), ("", []))
            if any(torch_api.version_of(other) != version for other, version in others):
                raise refusal(
                    f"a result of {name}() is a view, and the model changes it or its base in "
                    "place and then uses the other",
                    "change a .clone() instead",
                )

    def of_function(
        self, function: Any, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        if not isinstance(function, Function):
            raise _refuse_export(function.__name__)
        call = NodeCall(function._wrapper, args, kwargs, self._least)
        outputs = self._call(call, call.tensors)
        return call.result(outputs.plan, outputs.tensors)

    def of_operator(self, operator: Operator, values: Sequence[object]) -> object:
        call, outputs = self._call_operator(operator, values)
        return call.result(outputs.plan, outputs.tensors)

    def _of_raw_operator(self, operator: Operator, values: Sequence[object]) -> object:
        call, (plan, tensors, _) = self._call_operator(operator, values)
        own = {t.storage for t in plan.result_tensors if t.whole and t.storage.argument is None}
        if len(own) != len(tensors):
            raise refusal(
                f"the operator of {call.name}() returns buffers, of which its result has views",
                "call what cl.to_torch returned",
            )
        return tensors[0] if len(tensors) == 1 else tuple(tensors) or None

    def _call_operator(
        self, operator: Operator, values: Sequence[object]
    ) -> tuple[NodeCall, Outputs]:
        if not isinstance(plans := operator.plans, TracedPlans):
            raise _refuse_export(plans.name)
        call = NodeCall(plans.wrapper, *plans.wrapper_arguments(values), self._least)
        writable = groups.leaves([values[i] for i in plans.written], torch.Tensor)
        return call, self._call(call, writable)

    def _call(self, call: NodeCall, writable: Sequence[torch.Tensor]) -> Outputs:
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
                others += [(x, torch_api.version_of(x)) for x in group if x is not tensor]
