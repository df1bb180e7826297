"""Tracing an operator of torch.library.custom_op or triton_op through its Python body.

What torch's dispatcher does around the body is left to torch where it can be: torch converts plain
placeholders for the traced values, and the traced values then take their places again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat import torch_operators
from ...compat.torch_operators import PythonOperator
from ...containers import sequences
from ...symbolic.numbers import Symbolic, peek, pin, to_float
from ...symbolic.scope import refuse
from ..tensor import TracedTensor, is_dormant, mark_changed, refuse_operation, view_of
from ..trace import current_trace, suspended
from .gradients import through_autograd, without_grad
from .queries import check_on_gpu, is_on_host

_AUTOCAST = "AutocastCUDA"

# The dispatch keys whose kernels a call on CUDA tensors runs on its way to the body.
_KEYS_ABOVE_BODY = ("AutogradCUDA", "Autograd", "ADInplaceOrView", "BackendSelect")


class _Call(NamedTuple):
    """A call as an operator's kernel gets it: only keyword-only parameters are passed by name."""

    overload: Any
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def by_name(self, operator: PythonOperator) -> dict[str, Any]:
        names = (parameter.name for parameter in operator.parameters)
        return dict(zip(names, self.args, strict=False)) | self.kwargs


class _Caught(Exception):
    """Stops torch once it has converted an operator's arguments, and carries them as a _Call."""


def call_operator(function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    operator, call = _converted(_Call(function, args, kwargs))
    tensors = sequences.leaves([*call.args, *call.kwargs.values()], Tensor)
    if tensors and all(isinstance(x, TracedTensor) and is_on_host(x) for x in tensors):
        check_on_gpu(*tensors)  # Torch would run the operator's kernel for the CPU.
    if tensors and _AUTOCAST in operator.is_own and torch.is_autocast_enabled("cuda"):
        return _call_under_autocast(operator, call)

    given = call.by_name(operator)
    body = _choose_body(operator, given, tensors)
    names = [p.name for p in operator.parameters if p.alias_info and p.alias_info.is_write]
    written = sequences.leaves([given.get(name) for name in names], Tensor)
    for tensor in written:
        mark_changed(tensor)
    if any(tensor.requires_grad for tensor in tensors):
        result = without_grad(body, *call.args, **call.kwargs)
    else:
        result = body(*call.args, **call.kwargs)
    _check_aliases(operator, tensors, written, result)
    result = _converted_result(call, result)
    if isinstance(result, tuple):  # An output may itself be a list, which autograd records too.
        return tuple(through_autograd(item, tensors, written) for item in result)
    return through_autograd(result, tensors, written)


class _Placeholders:
    def __init__(self) -> None:
        self._made: list[Tensor] = []  # They are kept alive, so that no id is used twice.
        self._tensors: dict[int, Tensor] = {}

    def plain(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return peek(value)
        with suspended():  # It has one element, so that torch may try to read it as a number.
            self._made.append(torch.zeros((), dtype=torch.int64, device="cpu"))
        self._tensors[id(self._made[-1])] = value
        return self._made[-1]

    def restore(self, given: object, converted: object) -> object:
        """Puts the traced values of `given` back into what torch made of their placeholders."""
        if isinstance(converted, (tuple, list)):
            # One number may stand for all of a list of fixed length.
            sources = given if isinstance(given, (tuple, list)) else [given] * len(converted)
            items = [self.restore(*pair) for pair in zip(sources, converted, strict=True)]
            return items if isinstance(converted, list) else tuple(items)
        if isinstance(converted, Tensor):
            return self._tensors.get(id(converted), converted)
        if isinstance(given, Symbolic):
            if isinstance(converted, bool):
                return bool(given)
            if isinstance(converted, float):
                return to_float(given)
            if isinstance(converted, int) and isinstance(given, int) and converted == peek(given):
                return given
        sequences.map(pin, given)  # Torch used the value itself, as for a device's index.
        return converted

    def restore_call(self, operator: PythonOperator, given: _Call, converted: _Call) -> _Call:
        values = given.by_name(operator)
        for parameter in operator.parameters:
            # Torch leaves out an argument that equals the schema's default, and the body then has
            # its own default, which may be of another type. So the plan depends on that equality.
            if parameter.has_default_value() and parameter.name in values:
                _guard_equality(values[parameter.name], parameter.default_value)
        restored = {
            name: self.restore(values.get(name), value)
            for name, value in converted.by_name(operator).items()
        }
        args = tuple(restored.values())[: len(converted.args)]
        return _Call(converted.overload, args, {name: restored[name] for name in converted.kwargs})


def _guard_equality(value: object, default: object) -> bool:
    if isinstance(default, list):
        items = value if isinstance(value, (tuple, list)) else [value] * len(default)
        return len(items) == len(default) and all(map(_guard_equality, items, default))
    return not isinstance(value, Symbolic) or bool(value == default)


def _converted(call: _Call) -> tuple[PythonOperator, _Call]:
    """Converts the arguments by the schema. Raises torch's own error if they do not fit it."""
    function, args, kwargs = call

    def catch(overload: object, *arguments: Any) -> None:
        if torch_operators.operator_name(overload) != torch_operators.operator_name(function):
            raise refuse_operation("item")  # A tensor was given for a number.
        raise _Caught(_Call(overload, *arguments))

    placeholders = _Placeholders()
    with _pinning_on_error([*args, *kwargs.values()]):
        plain = sequences.map_call(placeholders.plain, args, kwargs)
        converted = _caught(torch_operators.call_without_kernels, function, *plain, catch)
    if not torch_operators.is_python_operator(converted.overload):
        raise refuse_operation(converted.overload)
    operator = torch_operators.python_operator(converted.overload)
    return operator, placeholders.restore_call(operator, call, converted)


@contextlib.contextmanager
def _pinning_on_error(values: object) -> Iterator[None]:
    """Pins `values` if torch rejects them, since the wrapper may catch the error and go on."""
    try:
        yield
    except Exception:
        sequences.map(pin, values)
        raise


def _caught(function: Callable[..., object], *args: object) -> _Call:
    try:
        function(*args)
    except _Caught as caught:
        return caught.args[0]
    raise refuse("an operator has a kernel that cl.jit cannot trace", "call its body instead")


def _converted_result(call: _Call, result: object) -> object:
    def answer(overload: object, *_: object) -> object:
        if overload is not call.overload:
            raise refuse_operation("item")
        return plain

    placeholders = _Placeholders()
    plain = sequences.map(placeholders.plain, result)
    args, kwargs = sequences.map_call(placeholders.plain, call.args, call.kwargs)
    with _pinning_on_error(result):
        converted = torch_operators.call_without_kernels(call.overload, args, kwargs, answer)
    return placeholders.restore(result, converted)


def _call_under_autocast(operator: PythonOperator, call: _Call) -> object:
    """Lets the rule of register_autocast cast the tensors, then calls with autocast off."""

    class Catching(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is call.overload:
                raise _Caught(_Call(func, args, kwargs or {}))
            return func(*args, **kwargs or {})

    _check_own(operator, _AUTOCAST)
    with Catching():
        plain = sequences.map_call(peek, call.args, call.kwargs)
        cast = _caught(torch_operators.call_kernel, call.overload, _AUTOCAST, *plain)
    cast = _Placeholders().restore_call(operator, call, cast)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_enabled, "cuda", True)
        torch.set_autocast_enabled("cuda", False)
        return call_operator(*cast)


def _check_own(operator: PythonOperator, *keys: str) -> None:
    for key in keys:
        if not operator.is_own.get(key, True):
            raise refuse(
                f"{operator.name} has a kernel for {key} from torch.library.impl or C++, which "
                "cannot be traced",
                "use the operator's own register_kernel and register_autocast, or call that "
                "kernel's function instead",
            )


def _choose_body(
    operator: PythonOperator, given: dict[str, Any], tensors: list[Tensor]
) -> Callable[..., object]:
    device = "cuda" if tensors else None
    if tensors and not any(isinstance(tensor, TracedTensor) for tensor in tensors):
        view_of(tensors[0])  # This raises the refusal for a real tensor.
    if not tensors and "BackendSelect" in operator.is_own:
        device = given["device"].type
    _check_own(operator, *_KEYS_ABOVE_BODY, *(["CUDA"] if device == "cuda" else []))
    if device is not None and device in operator.bodies:
        return operator.bodies[device]
    _check_own(operator, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    if None not in operator.bodies or (device and not tensors):
        raise NotImplementedError(
            f"{operator.name} must have a kernel for {device or 'calls with no tensor'}, got "
            f"kernels for {[*filter(None, operator.bodies)]}; add one with register_kernel"
        )
    return operator.bodies[None]


def _storage_of(tensor: Tensor) -> object:
    """A real call in the body may give a tensor that no plan can take. That stands for itself."""
    is_planned = isinstance(tensor, TracedTensor) and not is_dormant(tensor)
    return view_of(tensor).storage if is_planned or not current_trace().real else id(tensor)


def _check_aliases(
    operator: PythonOperator, inputs: list[Tensor], written: list[Tensor], result: object
) -> None:
    outputs = sequences.leaves(result, Tensor)
    if operator.returns_written:
        if [*map(id, outputs)] != [*map(id, written)]:
            raise RuntimeError(
                f"{operator.name} is tagged as in-place or out=, so it must return the tensors "
                "that it writes, got others"
            )
    elif not operator.is_view:
        taken = {_storage_of(x) for x in inputs if isinstance(x, TracedTensor)}
        storages = [*map(_storage_of, outputs)]
        if len(set(storages) - taken) < len(storages):
            raise RuntimeError(
                f"the outputs of {operator.name} may not alias any inputs or each other, got one "
                "that does; return a .clone() of it"
            )
