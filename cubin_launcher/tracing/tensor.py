"""The tensors that a wrapper is traced with: real torch.Tensors by type, with no data."""

import enum
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..compat import torch_api
from ..errors import TraceError
from ..plan.views import View
from ..symbolic.scope import refuse
from .trace import Lifetime, Trace, active_trace, current_trace, suspended

_F = TypeVar("_F", bound=Callable[..., Any])

LAUNCH_DIRECTLY = (
    "do it outside the jitted function, or leave this wrapper in Python and launch its kernels "
    "with cl.triton_kernel"
)


class Size(tuple[Any, ...]):
    """A torch.Size that can hold symbolic sizes."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Size(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def numel(self) -> Any:
        return math.prod(self)


class Gradient(enum.IntEnum):
    NONE = 0
    LEAF = 1  # It requires grad because an argument does.
    RECORDED = 2  # Eager's autograd would have recorded how it was computed.


class History:
    """Shared by a tensor and its views, all of which show an in-place update of one."""

    def __init__(self, gradient: Gradient = Gradient.NONE) -> None:
        self.gradient = gradient


class TracedTensor(torch.Tensor):
    """Its methods are those that `operation` registers; torch routes all others to a refusal."""

    _view: View
    _trace: Trace
    _lifetime: Lifetime | None
    _history: History
    _shares_version = True  # False for `.data`.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise refuse_operation(function) if active_trace() else _escaped()

    __torch_dispatch__ = __torch_function__

    def __repr__(self) -> str:
        return f"<traced {self._view.dtype} tensor of rank {self._view.rank}>"

    __hash__ = object.__hash__

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name in ("_view", "_trace", "_lifetime", "_history", "_shares_version")
        if not is_ours and name != "requires_grad":
            raise refuse(f"a tensor's {name} is set, which a plan cannot repeat", LAUNCH_DIRECTLY)
        super().__setattr__(name, value)


def _refusing(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: TracedTensor.__torch_function__(name, ())


# Left to torch, `x != n` would fail on the symbolic n, and Python would then answer True.
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(TracedTensor, f"__{_name}__", _refusing(_name))
for _name in ("pow", "mod", "floordiv", "and", "or", "xor", "lshift", "rshift"):
    for _form in ("", "r", "i"):
        setattr(TracedTensor, f"__{_form}{_name}__", _refusing(_name))


def make_tensor(view: View, lifetime: Lifetime | None, *, requires_grad: bool = False) -> Any:
    tensor = torch_api.make_dataless(TracedTensor, torch_api.DTYPES[view.dtype])
    tensor._view, tensor._trace, tensor._lifetime = view, current_trace(), lifetime
    tensor._history = History(Gradient(requires_grad))
    return tensor


def alias(base: Any, view: View, *, detach: bool = False) -> Any:
    tensor = make_tensor(view, base._lifetime)
    tensor._shares_version = base._shares_version
    if not detach:
        tensor._history = base._history
    return tensor


def record_gradient(tensor: Any) -> None:
    """For a tensor that was just computed or updated from one that requires grad."""
    if view_of(tensor).storage.argument is not None:
        raise refuse(
            "an argument is updated in place in a way that autograd would record",
            "call it under torch.no_grad(), or give it a backward with cl.to_torch",
        )
    tensor._history.gradient = Gradient.RECORDED


def _escaped() -> TraceError:
    return refuse(
        "a tensor from an earlier trace is used, which has no data",
        "a jitted wrapper must not keep tensors between calls; pass such a tensor as an argument",
    )


def view_of(tensor: Any) -> View:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, got {tensor.__class__.__name__}")
    if not isinstance(tensor, TracedTensor):
        with suspended():
            described = f"{tensor.dtype} tensor of shape {tuple(tensor.shape)}"
        raise refuse(
            f"a real {described} is captured from outside the arguments", "pass it as an argument"
        )
    if tensor._trace is not active_trace():
        raise _escaped()
    return tensor._view


def mark_changed(tensor: Any) -> None:
    """Bumps the version counter, as any in-place torch operation does."""
    argument = view_of(tensor).storage.argument
    if argument is not None and tensor._shares_version:
        current_trace().version_bumps.append(argument)


def name_of(function: Any) -> str:
    """Of a torch function, method or property getter."""
    name = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def refuse_operation(function: Any) -> TraceError:
    name = name_of(function)
    if name in ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"):
        spelled = f"{name.strip('_')}()" if name.startswith("__") else f".{name}()"
        return refuse(f"{spelled} reads a tensor's data on the host", LAUNCH_DIRECTLY)
    return refuse(
        f"torch's {name} is not one of the operations that cl.jit traces", LAUNCH_DIRECTLY
    )


# By name: what stands in for the tensor method and the torch function of that name.
OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(*names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if active_trace() is None:
                raise _escaped()
            if "input" in kwargs:
                args = (kwargs.pop("input"), *args)
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                what = f"torch's {names[0]} is not traced with these arguments ({error})"
                raise refuse(what, LAUNCH_DIRECTLY) from None
            return function(*args, **kwargs)

        for name in names:
            OPERATIONS[name] = checked
            if inspect.isdatadescriptor(inspect.getattr_static(torch.Tensor, name, None)):
                setattr(TracedTensor, name, property(checked))
            elif hasattr(torch.Tensor, name):
                setattr(TracedTensor, name, checked)
        return function

    return register


# With symbolic sizes in a row, as in randn(m, n), torch's parser would fail before any refusal.
for _name in ("rand", "randn", "repeat", "tile", "resize_"):
    operation(_name)(_refusing(_name))


def sizes_from(arguments: tuple[Any, ...], keyword: Any = None) -> tuple[Any, ...]:
    """Torch takes f(2, 3), f((2, 3)) and f(size=(2, 3))."""
    sizes = keyword if keyword is not None else arguments
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
        sizes = sizes[0]
    for size in sizes:
        if not hasattr(size, "__index__"):
            raise TypeError(f"sizes must be integers, got {size.__class__.__name__}")
    return tuple(size if isinstance(size, int) else size.__index__() for size in sizes)
