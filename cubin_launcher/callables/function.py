"""cl.jit: a whole host wrapper as one native call."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    TypeVar,
    get_origin,
    overload,
)

import torch
import triton

from .. import locks, pickling
from ..compat import triton_api
from ..compat.tvm_ffi_api import tvm_ffi
from ..kernels.cubin import Cubin
from ..outside.identity import Forwarding
from ..pickling import Reduced, public
from ..shim import frozen, objects
from ..shim.ffi_functions import as_ffi
from ..specs import Dim, DimExpression, TensorSpec, dims_in
from . import adapters
from .jit_plans import JitPlans
from .lessons import Counts
from .module import JitModule, jit_module
from .native_callable import NativeCallable, check_graphs
from .options import DEFAULTS, MODE_VARIABLE, Options, jit_mode
from .verification import verified

if TYPE_CHECKING:
    from ..shim.extension import Entry

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VERIFY = f"{MODE_VARIABLE}=verify"
_P = ParamSpec("_P")
_R = TypeVar("_R")


class Function(NativeCallable, Forwarding, Generic[_P, _R]):
    """A wrapper that is traced on its first call, and again whenever no plan's guards hold.

    Call it as you would the wrapper. It raises TypeError or ValueError for a bad argument, whatever
    the wrapper itself raises, and if it is strict TraceError for what cannot be traced. Nothing
    since the last real call is then launched.
    """

    def __new__(
        cls, wrapper: object, options: Options = DEFAULTS, name: str = ""
    ) -> Function[_P, _R]:
        is_method = _takes_self(wrapper)
        if _switch() is not None:
            return super().__new__(_SwitchedMethod if is_method else _Switched)
        return super().__new__(_Method if is_method else cls)

    def __init__(
        self, wrapper: Callable[_P, _R], options: Options = DEFAULTS, name: str = ""
    ) -> None:
        functools.update_wrapper(self, wrapper, updated=())
        self._wrapper, self._options, self._graphs = wrapper, options, options.graphs
        own_name, names = names_of(wrapper)
        self._plan_cache = JitPlans(
            name or own_name, names, wrapper, options, _Jit(options, _switch())
        )

    if TYPE_CHECKING:  # At run time, update_wrapper and NativeCallable provide these.
        __name__: str
        __wrapped__: Callable[_P, _R]

        def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...

    def _make_entry(self) -> Entry:
        # Do not look through a decorator: it may treat keywords differently from what it wraps.
        # The shim notices an edit of a function's parameters, but not of another callable's.
        is_function = inspect.isfunction(getattr(self._wrapper, "__func__", self._wrapper))
        parameters = _positional(self._wrapper, follow_wrapped=False) if is_function else []
        keywords = tuple(p.name if p.kind is p.POSITIONAL_OR_KEYWORD else None for p in parameters)
        defaults = tuple(p.default for p in parameters if p.default is not p.empty)
        entry = self._plan_cache.make_entry(
            self._wrapper,
            keywords,
            defaults,
            sees_requires_grad=True,
            on_jax=self._wrapper if self._options.is_lenient else self._call_on_jax_arrays,
            graphs=self._graphs,
        )
        self._plan_cache.attach(entry)
        entry.set_frozen(self._plan_cache.name if self._plan_cache.is_frozen else None)
        return entry

    @locks.cached_property
    def ffi(self) -> tvm_ffi.Function:
        """The same function in tvm-ffi's convention: positional arguments, arrays for tuples."""
        return as_ffi(self._entry)

    @property
    def trace_count(self) -> int:
        """How often the wrapper has been traced into plans."""
        return self._plan_cache.trace_count

    def compile(self, arch: str | None, /, *args: object, **kwargs: object) -> list[Cubin]:
        """Traces and compiles for `arch`, such as "sm_90", with no GPU; None is the current GPU.

        A TensorSpec or a CPU tensor stands for a tensor. Returns the CUBIN of each launch. Dims,
        Literals and optional tensors are ranges, of which every call is covered.
        """
        if _has_ranges((args, kwargs)):
            return adapters.warm_up(self, arch, args, kwargs)
        return self._compile_example(arch, args, kwargs)

    def _compile_example(
        self, arch: str | None, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> list[Cubin]:
        described = self._entry.describe_with_owners(*args, **kwargs)
        variants = self._plan_cache.compile(arch, *described)
        return [launch.cubin for variant in variants for launch in variant.launches]

    def freeze(self) -> None:
        """From now on, a call that would trace, compile or tune raises TraceError instead."""
        self._set_frozen(True)

    def _set_frozen(self, is_frozen: bool) -> None:
        if is_frozen:
            frozen.watch_triton()
        for function in self._with_nodes():  # Autograd calls a backward from a thread of its own.
            plans = function._plan_cache
            plans.is_frozen = is_frozen
            if entry := vars(function).get("_entry"):
                entry.set_frozen(plans.name if is_frozen else None)

    def _counts(self) -> Counts:
        lessons, entry = self._plan_cache.lessons, vars(self).get("_entry")
        calls, plain, real = entry.counts() if entry else (0, 0, 0)
        return Counts(
            calls, plain + lessons.plain_calls, self.trace_count, real + lessons.real_calls
        )

    def _for(self, wrapper: Callable[_P, _R]) -> Function[_P, _R]:
        """Returns a jit function with the same options and no plans."""
        return Function(wrapper, self._options)

    def __copy__(self, memo: object = None) -> Function[_P, _R]:
        return self._for(self._wrapper)

    def __deepcopy__(self, memo: Any = None) -> Function[_P, _R]:
        """A bound method, a partial or a module is copied with its state, as the plain one is."""
        wrapper = self._wrapper
        copied = copy.deepcopy(wrapper, memo)
        if memo and id(self) in memo:  # The wrapper's object holds this function too.
            return memo[id(self)]
        is_same = copied is wrapper or (inspect.ismethod(wrapper) and copied == wrapper)
        return self if is_same else self._for(copied)

    def __reduce__(self) -> str | Reduced:
        wrapper = self._wrapper
        if own := pickling.find(self, wrapper):
            return own.name if own.name == wrapper.__qualname__ else own.__reduce__()
        found = pickling.find(wrapper, wrapper)
        is_shadowed = found is not None and found.name != wrapper.__qualname__
        options = {"graphs": self._graphs} | ({"strict": True} if self._options.strict else {})
        return functools.partial(jit, **options), (found if is_shadowed else wrapper,)

    def explain(self) -> str:
        """Describes each plan's inputs, guards, stores, buffers, launches and written inputs."""
        return "\n".join(each._plan_cache.explain() for each in self._with_nodes())

    def _with_nodes(self) -> list[Function[..., Any]]:
        """Returns this function, and those of the autograd nodes that it has led to."""
        found: list[Function[..., Any]] = [self]
        for function in found:
            found += (f for f in [*function._plan_cache.lessons.node_functions] if f not in found)
        return found


class _BoundMethod(functools.partial[Any]):
    """A types.MethodType would not bind `compile`, and torch.compile takes one for Python code."""

    func: Function[..., Any]

    @property
    def __self__(self) -> object:
        return self.args[0]

    @property
    def ffi(self) -> tvm_ffi.Function:
        return self.func._for(functools.partial(self.func._wrapper, *self.args)).ffi

    def compile(self, arch: str | None, /, *args: object, **kwargs: object) -> list[Cubin]:
        return self.func.compile(arch, *self.args, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("trace_count", "explain", "freeze", "__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)

    def __eq__(self, other: object) -> bool:
        is_bound = isinstance(other, _BoundMethod)
        return is_bound and other.func is self.func and other.__self__ is self.__self__  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.func, id(self.__self__)))

    def __reduce__(self) -> Reduced:
        return getattr, (self.__self__, self.func.__name__)


class _Method(Function[_P, _R]):
    """A jit function whose first parameter is `self`. In a class, it is bound as a method is."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _BoundMethod(self, instance)


class _Switched(Function[_P, _R]):
    """A jit function whose calls an environment variable has sent through Python."""

    def __init__(
        self, wrapper: Callable[_P, _R], options: Options = DEFAULTS, name: str = ""
    ) -> None:
        super().__init__(wrapper, options, name)
        self._switch = _switch()

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if self._switch != _VERIFY or torch.compiler.is_dynamo_compiling():
            return self._wrapper(*args, **kwargs)
        return verified(self._plan_cache.name, self._wrapper, self._entry, args, kwargs)

    @locks.cached_property
    def _entry(self) -> Entry:
        return self._make_entry()  # The class's calls must not go straight to it.

    def explain(self) -> str:
        if self._switch == _VERIFY:
            return super().explain()
        return (
            f"{self._plan_cache.name}: {self._switch} was set when it was made, so each call runs "
            "the plain wrapper and nothing is traced"
        )


class _SwitchedMethod(_Switched[_P, _R], _Method[_P, _R]):
    pass


class _Jit(NamedTuple):
    options: Options
    switch: str | None  # It keeps apart the nodes that were made under different ones.

    def __call__(self, wrapper: Callable[..., object], name: str, /) -> Function[..., object]:
        return Function(wrapper, self.options, name)


def _has_ranges(arguments: object) -> bool:
    def is_range(value: object) -> bool:
        if isinstance(value, TensorSpec):
            return value.optional or bool(dims_in(*value.shape, *value.strides or ()))
        return isinstance(value, (Dim, DimExpression)) or get_origin(value) is Literal

    try:
        return any(map(is_range, objects.groups.leaves(arguments)))
    except RecursionError:  # An argument refers to itself, which a plain example may.
        return False


def _switch() -> str | None:
    """Returns the setting, if there is one, that changes how new jit functions are called."""
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET"
    return None if (mode := jit_mode()) == "on" else f"{MODE_VARIABLE}={mode}"


def plain_because() -> str | None:
    """Returns the setting, if there is one, under which new jit functions never trace."""
    return None if (switch := _switch()) == _VERIFY else switch


@overload
def jit(
    wrapper: Callable[_P, _R], *, graphs: bool = False, strict: bool = False
) -> Function[_P, _R]: ...


@overload
def jit(
    *, graphs: bool = False, strict: bool = False
) -> Callable[[Callable[_P, _R]], Function[_P, _R]]: ...


@public
def jit(wrapper: Any = ..., *, graphs: bool = False, strict: bool = False) -> object:
    """Makes one native call of a function that allocates tensors and launches kernels.

    The wrapper may be any callable. For a torch module the result is a module with the same state.
    With `graphs`, calls that keep having the same grids are sent as one CUDA graph. With `strict`,
    whatever would need a real call or plain Python raises TraceError. Without a wrapper it gives a
    decorator.
    """
    check_graphs("jit", graphs)
    if not isinstance(strict, bool):
        raise TypeError(f"jit(): 'strict' must be True or False, got {strict!r}; pass one of those")
    if wrapper is ...:
        return functools.partial(jit, graphs=graphs, strict=strict)
    function = function_of(wrapper, graphs, strict)
    return jit_module(function) if isinstance(function._wrapper, torch.nn.Module) else function


def function_of(wrapper: Any, graphs: bool = False, strict: bool = False) -> Function[..., Any]:
    check_wrapper("jit", wrapper)
    wrapper = wrapper._entry if isinstance(wrapper, JitModule) else wrapper
    if isinstance(wrapper, Function):
        graphs, strict = graphs or wrapper._graphs, strict or wrapper._options.strict
        wrapper = wrapper._wrapper
    return Function(wrapper, Options(graphs, strict))


def check_wrapper(function: str, wrapper: object) -> None:
    kernel = triton_api.innermost(wrapper)
    if isinstance(kernel, triton_api.JITFunction) or triton_api.is_interpreted(kernel):
        raise TypeError(
            f"{function}(): expected a host function, got a Triton kernel; use cl.triton_kernel, "
            "or launch it from a wrapper"
        )
    if not callable(wrapper):
        raise TypeError(
            f"{function}(): expected a function, got {type(wrapper).__name__}; launch a kernel "
            "from a wrapper that allocates its results"
        )


def _takes_self(wrapper: Any) -> bool:
    return inspect.isfunction(wrapper) and names_of(wrapper)[1][:1] == ["self"]


def names_of(wrapper: Callable[..., object]) -> tuple[str, list[str]]:
    """Returns the names that messages use for a wrapper and for its positional parameters."""
    wrapper = wrapper._wrapper if isinstance(wrapper, (Function, JitModule)) else wrapper
    if isinstance(wrapper, torch.nn.Module):
        forward = getattr(type(wrapper), "forward", None)  # An unpickled module may still be empty.
        names = names_of(forward)[1][1:] if inspect.isfunction(forward) else []
        return type(wrapper).__name__, names
    owner = getattr(wrapper, "__self__", None)
    named = getattr(wrapper, "func", wrapper)
    name = getattr(named, "__name__", type(named).__name__)
    if isinstance(owner, type) and name == "apply" and hasattr(owner, "forward"):
        takes_context = [*inspect.signature(owner.forward).parameters][:1] == ["ctx"]
        name = f"{owner.__name__}.apply"
        wrapper = functools.partial(owner.forward, *[None] * takes_context)
    return name, [parameter.name for parameter in _positional(wrapper, follow_wrapped=True)]


def _positional(wrapper: Callable[..., object], *, follow_wrapped: bool) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(wrapper, follow_wrapped=follow_wrapped).parameters
    except ValueError:  # Native code may have none, as a newer torch's Function.apply does not.
        return []
    return [parameter for parameter in parameters.values() if parameter.kind in _POSITIONAL]
