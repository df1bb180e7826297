"""The symbolic values of a call: its arguments, and the inputs that the wrapper finds outside."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..compat import torch_api
from ..errors import TraceError
from ..lowering.binding import Binding
from ..outside.calls import CallingState
from ..outside.checklist import Read
from ..outside.kinds import are_same, is_a, type_of
from ..plan.views import View
from ..shim import objects
from ..shim.arguments import (
    REQUIRES_GRAD,
    FlatArgument,
    as_examples,
    read_arguments,
)
from ..shim.loader import native
from ..shim.request import check_usable
from ..specs import TensorSpec
from ..symbolic.numbers import Symbolic
from ..symbolic.scope import Scope
from .tensor import Gradient, History, TracedTensor, make_dormant
from .trace import Trace, suspended


@dataclass
class PythonCall:
    """What a trace knows of a call whose plan stays in Python, and so can have a checklist."""

    owners: tuple[object, ...]  # The object that each flat argument is.
    is_torch: bool = True  # Whether torch makes the results.
    is_example: bool = False
    history: dict[Hashable, object] = field(default_factory=dict)  # See State.
    scope: Scope | None = (
        None  # That of an example's latest trace, which tells what led to an error.
    )


class Inputs:
    """Binds the arguments of a trace, whose request must have lists that can grow."""

    def __init__(self, trace: Trace, call: PythonCall | None) -> None:
        self._trace, self._call = trace, call
        if call and call.is_example:
            call.scope = trace.scope
        trace.outside = CallingState(self, call.history if call else None)
        trace.wake = self._wake
        self._waking: TracedTensor | None = None

    def bind(self) -> Binding:
        trace = self._trace
        binding = self.binding = Binding(trace.request, trace.scope, self._make_tensor)
        indices = itertools.count()
        if self._call is None:
            for constant in objects.groups.leaves((binding.args, binding.kwargs)):
                if not is_a(constant, (Symbolic, torch.Tensor)):
                    trace.outside.adopt(constant)
            return binding
        binding.args = [self._tie(value, indices) for value in binding.args]
        next(indices)  # The group of the keywords, if there are any.
        tied = ((self._tie(k, indices), self._tie(v, indices)) for k, v in binding.kwargs.items())
        binding.kwargs = dict(tied)
        return binding

    def bind_nothing(self) -> None:
        """Begins a later stage, which has no inputs but those that the wrapper comes to use."""
        self.binding = Binding(self._trace.request, self._trace.scope, self._make_tensor)

    def make_dormant(self) -> object:
        return make_dormant()

    def _wake(self, tensor: Any) -> None:
        known = self._trace.outside.known[id(tensor)]
        if known.unusable is None:
            self._waking = tensor
            try:
                made = self._trace.outside.as_input(known.access)
            finally:
                self._waking = None
            known.unusable = made if isinstance(made, Exception) else None

    def _make_tensor(self, view: View, flags: int) -> torch.Tensor:
        tensor = (
            self._waking if self._waking is not None else make_dormant(torch_api.DTYPES[view.dtype])
        )
        tensor._view, tensor._shares_version = view, True
        tensor._history = History(Gradient(bool(flags & REQUIRES_GRAD)))
        return self._trace.inputs.setdefault(view.storage, tensor)

    def _tie(self, value: Any, indices: Iterator[int]) -> Any:
        """Ties an argument to the caller's own object, whose identity and attributes then count."""
        assert self._call is not None
        state, request, index = self._trace.outside, self._trace.request, next(indices)
        kind, owner = request.arguments[index].kind, self._call.owners[index]
        if kind == "group":
            value = tuple(self._tie(item, indices) for item in value)
        if owner is None or is_a(owner, TensorSpec):
            return value
        access = state.access(Read.ARGUMENT, [index], request.labels[index], owner)
        access.in_argument = True
        if kind == "constant":
            return state.see(access)
        if kind == "tensor":
            if id(owner) not in state.known:  # A plan checks by itself which tensors are the same.
                state.register(access, value)
            return value
        is_unchanged = kind == "text" or are_same(owner, value)  # type: ignore[arg-type]
        return state.note_origin(access, owner if is_unchanged else value)

    def make_input(self, value: object, label: str, in_argument: bool) -> object:
        request = self._trace.request
        arguments: Any = request.arguments
        try:
            argument = self._describe(value, label, in_argument, len(arguments))
        except (TypeError, ValueError, BufferError) as error:
            if in_argument:
                return error.with_traceback(None)
            what, _, remedy = str(error).partition("(): ")[2].partition("; ")
            # The line is added if, and where, the wrapper uses the tensor's data.
            return TraceError(
                what or f"'{label}' cannot be read ({error})", remedy or "pass a tensor"
            )
        arguments.append(argument)
        request.labels.append(label)  # type: ignore[attr-defined]
        return self.binding.next_value()

    def _describe(self, value: object, label: str, in_argument: bool, index: int) -> FlatArgument:
        """Raises the error that `value` would cause as an argument."""
        call, request = self._call, self._trace.request
        assert call is not None
        is_torchs = is_a(value, torch.Tensor)
        if (record := self._trace.outside.record) is not None and objects.is_array(value):
            if (argument := record.described(value)) is None:
                raise ValueError(f"{request.function}(): '{label}' must be a tensor on the GPU")
            return argument._replace(value=index)
        is_foreign = objects.is_array(value) and not is_torchs
        with suspended() if is_foreign else contextlib.nullcontext():
            (argument,) = read_arguments(native().describe_input(value))
        if call.is_example:
            (argument,) = as_examples([argument], request.device.ordinal, index)
        # To say what is wrong with a sparse tensor, say, the check must ask the real one.
        with suspended() if is_torchs and argument.kind != "tensor" else contextlib.nullcontext():
            check_usable(request.function, [argument], [label])
        if argument.kind != "tensor":
            return argument
        subject = f"{request.function}(): '{label}'"
        if argument.tensor.ordinal != request.device.ordinal:
            raise ValueError(
                f"{subject} must be on cuda:{request.device.ordinal}, as the call is, got "
                f"{argument.tensor.device}; move all tensors to one device"
            )
        if is_torchs != call.is_torch and not in_argument:
            raise TypeError(
                f"{subject} must be an array of the caller's framework, got a "
                f"{type_of(value).__name__} from outside the arguments; pass it as an argument"
            )
        return argument._replace(value=index)

    def is_traced(self, value: object) -> bool:
        return type_of(value) is TracedTensor

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        return suspended()
