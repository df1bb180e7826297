"""The tensors that a wrapper is traced with: real torch.Tensors by type, with no data."""

import enum
import functools
import inspect
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from ..compat import torch_api
from ..errors import TraceError
from ..outside.handover import opened
from ..plan.views import View
from ..symbolic.numbers import Int
from ..symbolic.scope import refuse
from .trace import Lifetime, Trace, active_trace, current_trace, suspended

_F = TypeVar("_F", bound=Callable[..., object])

LAUNCH_DIRECTLY = (
    "do it outside the jitted function, or leave this wrapper in Python and launch its kernels "
    "with cl.triton_kernel"
)


class Size(tuple[Int, ...]):
    """A torch.Size that can hold symbolic sizes."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Size(item) if isinstance(index, slice) else item

    def __add__(self, other: object) -> "Size":
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: object) -> "Size":
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def numel(self) -> Int:
        return math.prod(self)


class Gradient(enum.IntEnum):
    NONE = 0
    LEAF = 1  # The tensor requires grad because an argument does.
    RECORDED = 2  # Eager's autograd would have recorded how it was computed.


class History:
    """Autograd's state of a tensor. Its views share this, so all see an in-place update."""

    def __init__(self, gradient: Gradient = Gradient.NONE) -> None:
        self.gradient = gradient


_OWN_ATTRIBUTES: tuple[str, ...] = ("_view", "_trace", "_lifetime", "_history", "_serial")
_OWN_ATTRIBUTES += ("_has_base", "_shares_version")


class TracedTensor(Tensor):
    """A tensor with only the methods that `operation` registers. All others are refused."""

    _view: View  # It is None while the tensor is dormant: real, but no input of this stage.
    _trace: Trace
    _lifetime: Lifetime | None
    _history: History
    _serial: int
    _has_base = False  # Whether autograd takes it for a view, as it does no detached alias.
    _shares_version = True  # A write through `.data` does not bump the version counter.

    @classmethod
    def __torch_function__(cls, func: object, *args: Any, **kwargs: Any) -> NoReturn:
        raise refuse_operation(func) if active_trace() else _escaped()

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        if self._view is None:
            return "<traced tensor>"
        return f"<traced {self._view.dtype} tensor of rank {self._view.rank}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __hash__(self) -> int:
        """It is the same in a replay, which must iterate over a set in the same order."""
        return self._serial

    def __setattr__(self, name: str, value: object) -> None:
        if name in _OWN_ATTRIBUTES:
            super().__setattr__(name, value)
        elif name == "requires_grad":
            self.requires_grad_(value)  # type: ignore[arg-type]
        elif real := getattr(active_trace(), "real", None):
            real.call(setattr, (self, name, value), {})
        else:
            raise refuse(f"a tensor's {name} is set, which a plan cannot repeat", LAUNCH_DIRECTLY)


def _refusing(name: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: TracedTensor.__torch_function__(name)


# These functions of torch reach a TorchFunctionMode, but touch no tensor's data.
HARMLESS = {"device", torch_api.SET_GRAD_MODE, "promote_types", "can_cast"}
QUERIES: set[str] = set()  # The names of the rules that only ask about a tensor.


def or_real(name: str, rule: Callable[..., object], function: Any) -> Callable[..., Any]:
    """Returns `rule` in a form that really calls `function` where it would refuse, if it may."""

    def operate(*args: object, **kwargs: object) -> object:
        if (trace := active_trace()) is None and args and not isinstance(args[0], TracedTensor):
            return function(*args, **kwargs)  # A wrapper has handed out a tensor's bound method.
        if trace is None or trace.real is None:
            return rule(*args, **kwargs)
        return trace.real.operate(rule, function, args, kwargs, is_query=name in QUERIES)

    return operate


_getters: dict[str, Callable[[object], object]] = {}


def getter_of(name: str) -> Callable[[object], object]:
    """Returns one object for each attribute, so that equal checklists have equal keys."""
    return _getters.setdefault(name, operator.attrgetter(name))


def _leave_to_torch(name: str) -> None:
    if function := getattr(Tensor, name, None):
        setattr(TracedTensor, name, or_real(name, _refusing(name.strip("_")), function))


# Torch's own method would fail on a symbolic number before it asked the mode.
for _form in ("", "r", "i"):
    _leave_to_torch(f"__{_form}pow__")
# These never ask a TorchFunctionMode.
for _name in ("set_", "as_subclass", "new", "new_tensor"):
    _leave_to_torch(_name)


def make_dormant(dtype: torch.dtype = torch.float32) -> TracedTensor:
    tensor = torch_api.make_dataless(TracedTensor, dtype)
    tensor._view, tensor._trace, tensor._lifetime = None, current_trace(), None  # type: ignore[assignment]
    tensor._history, tensor._serial = History(), next(tensor._trace.tensor_serials)
    return tensor


def make_tensor(view: View, lifetime: Lifetime | None) -> TracedTensor:
    tensor = make_dormant(torch_api.DTYPES[view.dtype])
    tensor._view, tensor._lifetime = view, lifetime
    tensor._trace.made.append(weakref.ref(tensor))
    return tensor


def is_dormant(value: object) -> bool:
    return isinstance(value, TracedTensor) and value._view is None


def alias(base: Tensor, view: View, *, detach: bool = False) -> TracedTensor:
    """Returns another tensor in the storage of `base`."""
    base = traced(base)
    tensor = make_tensor(view, base._lifetime)
    tensor._shares_version = base._shares_version
    if not detach:
        tensor._history, tensor._has_base = base._history, True
    return tensor


def record_gradient(tensor: Tensor) -> None:
    """Notes that autograd would have recorded the in-place update that `tensor` just had."""
    if view_of(tensor).storage.argument is not None:
        if real := current_trace().real:
            raise real.cutter.refuse_gradients()
        raise refuse(
            "an argument is updated in place in a way that autograd would record",
            "call it under torch.no_grad(), or give it a backward with cl.to_torch",
        )
    traced(tensor)._history.gradient = Gradient.RECORDED


def _escaped() -> TraceError:
    return refuse(
        "a tensor from an earlier trace is used, which has no data",
        "native code or another thread has kept it; pass such a tensor as an argument",
    )


def refuse_outside(array: object, described: str) -> Exception:
    """Returns the error for using the data of an array that could not become an input."""
    trace = current_trace()
    known = trace.outside.find(array)
    if known is None or known.unusable is None:
        name = f" ({known.label})" if known else ""
        what = f"a real {described} is captured from outside the arguments{name}"
        return refuse(what, "pass it as an argument")
    if not isinstance(error := known.unusable, TraceError):
        trace.scope.refusal = trace.scope.refusal or error
        return error
    return refuse(*error.args)


def traced(tensor: object) -> TracedTensor:
    """Returns `tensor` if it belongs to the active trace, and raises otherwise."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, got {tensor.__class__.__name__}")
    if not isinstance(tensor, TracedTensor):
        known = current_trace().outside.find(tensor)
        if known is not None and isinstance(known.seen, TracedTensor):
            return traced(known.seen)
        with suspended():
            described = f"{tensor.dtype} tensor of shape {tuple(tensor.shape)}"
        raise refuse_outside(tensor, described)
    if tensor._trace is not active_trace():
        raise _escaped()
    if tensor._view is None:
        trace = tensor._trace
        if trace.wake is None or trace.outside.find(tensor) is None:
            raise _escaped()
        trace.wake(tensor)
        if tensor._view is None:
            raise refuse_outside(tensor, "tensor")
    return tensor


def view_of(tensor: Tensor) -> View:
    return traced(tensor)._view


def mark_changed(tensor: Tensor) -> None:
    """Bumps the version counter, as any in-place torch operation does."""
    argument = view_of(tensor).storage.argument
    if argument is not None and traced(tensor)._shares_version:
        current_trace().version_bumps.append(argument)


def name_of(function: Any) -> str:
    """Returns the name of a torch function, method or property accessor."""
    name = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def refuse_operation(function: object) -> TraceError:
    name = name_of(function)
    if name in ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"):
        spelled = f"{name.strip('_')}()" if name.startswith("__") else f".{name}()"
        return refuse(f"{spelled} reads a tensor's data on the host", LAUNCH_DIRECTLY)
    what = f"torch's {name} is not one of the operations that cl.jit traces"
    return refuse(what, LAUNCH_DIRECTLY)


# Maps a name to the rule that replaces the tensor method and the torch function of that name.
OPERATIONS: dict[str, Callable[..., object]] = {}
# The rules of the few methods that take their arguments in another order than the function does.
METHODS: dict[str, Callable[..., object]] = {}


def operation(
    *names: str,
    like: Callable[..., object] | None = None,
    method: Callable[..., object] | None = None,
) -> Callable[[_F], _F]:
    """Registers a rule under these names. A call that does not fit its signature, or else that of
    `like`, is refused."""

    def register(function: _F) -> _F:
        for name in names:
            OPERATIONS[name] = checked = _with_checks(name, function, like or function)
            if method is not None:
                METHODS[name] = checked = _with_checks(name, method, method)
            if inspect.isdatadescriptor(inspect.getattr_static(Tensor, name, None)):
                setattr(TracedTensor, name, property(or_real(name, checked, getter_of(name))))
            elif hasattr(Tensor, name):
                setattr(TracedTensor, name, or_real(name, checked, getattr(Tensor, name)))
        return function

    return register


def _with_checks(
    name: str, rule: Callable[..., object], like: Callable[..., object]
) -> Callable[..., object]:
    signature = inspect.signature(like)

    @functools.wraps(rule)
    def checked(*args: object, **kwargs: object) -> object:
        if (trace := active_trace()) is None:
            raise _escaped()
        args, kwargs = opened(trace.outside, (args, kwargs))
        if "input" in kwargs and "input" not in signature.parameters:
            args = (kwargs.pop("input"), *args)
        if "out" in kwargs and kwargs["out"] is None:
            del kwargs["out"]
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            what = f"torch's {name} is not traced with these arguments ({error})"
            raise refuse(what, LAUNCH_DIRECTLY) from None
        return rule(*args, **kwargs)

    return checked


# With symbolic sizes in a row, as in randn(m, n), torch's parser would fail before any refusal.
for _name in ("rand", "randn", "repeat", "tile", "resize_"):
    operation(_name)(_refusing(_name))


def sizes_from(arguments: Sequence[Any], keyword: Any = None) -> tuple[Int, ...]:
    """Returns the sizes of a call in any of torch's forms: f(2, 3), f((2, 3)), f(size=(2, 3))."""
    sizes = keyword if keyword is not None else arguments
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
        sizes = sizes[0]
    for size in sizes:
        if not hasattr(size, "__index__"):
            raise TypeError(f"sizes must be integers, got {size.__class__.__name__}")
    return tuple(size if isinstance(size, int) else size.__index__() for size in sizes)
