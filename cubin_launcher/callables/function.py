"""cl.jit: a whole host wrapper as one native call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

import triton

from .. import locks, pickling
from ..compat import triton_api
from ..compat.tvm_ffi_api import tvm_ffi
from ..kernels.cubin import Cubin
from ..pickling import Reduced, public
from ..shim.ffi_functions import as_ffi
from ..tracing.hooks.kernel_hooks import is_interpreted
from ..tracing.tracer import record
from .native_callable import NativeCallable, check_graphs
from .plan_cache import PlanCache

if TYPE_CHECKING:
    from ..shim.extension import Entry

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_P = ParamSpec("_P")
_R = TypeVar("_R")


class Function(NativeCallable, Generic[_P, _R]):
    """A wrapper that is traced on its first call, and again whenever no plan's guards hold.

    Call it as you would the wrapper. It raises TraceError for what cannot be traced, TypeError or
    ValueError for a bad argument, and whatever the wrapper itself raises; nothing is then launched.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Function[_P, _R]:
        return super().__new__(_Interpreted if triton.knobs.runtime.interpret else cls)

    def __init__(self, wrapper: Callable[_P, _R], graphs: bool = False) -> None:
        functools.update_wrapper(self, wrapper, updated=())
        self._wrapper, self._graphs = wrapper, graphs
        name, names = names_of(wrapper)
        self._plan_cache = PlanCache(name, names, functools.partial(record, wrapper), traces=True)

    if TYPE_CHECKING:  # At run time, update_wrapper and NativeCallable provide these.
        __name__: str
        __wrapped__: Callable[_P, _R]

        def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...

    def _make_entry(self) -> Entry:
        # Do not look through a decorator: it may treat keywords differently from what it wraps.
        parameters = _positional(self._wrapper, follow_wrapped=False)
        keywords = tuple(p.name if p.kind is p.POSITIONAL_OR_KEYWORD else None for p in parameters)
        defaults = tuple(p.default for p in parameters if p.default is not p.empty)
        return self._plan_cache.make_entry(
            self._wrapper,
            keywords,
            defaults,
            sees_requires_grad=True,
            on_jax=self._call_on_jax_arrays,
            graphs=self._graphs,
        )

    @locks.cached_property
    def ffi(self) -> tvm_ffi.Function:
        """The same function in tvm-ffi's convention: positional arguments, arrays for tuples."""
        return as_ffi(self._entry)

    @property
    def trace_count(self) -> int:
        """How many plans the wrapper has been traced into."""
        return len(self._plan_cache.recordings)

    def compile(self, arch: str | None, /, *args: object, **kwargs: object) -> list[Cubin]:
        """Traces and compiles for `arch`, such as "sm_90", with no GPU; None is the current GPU.

        A TensorSpec or a CPU tensor stands for a tensor. Returns the CUBIN of each launch.
        """
        variants = self._plan_cache.compile(arch, self._entry.describe(*args, **kwargs))
        return [launch.cubin for variant in variants for launch in variant.launches]

    def __copy__(self, memo: object = None) -> Function[_P, _R]:
        return Function(self._wrapper, self._graphs)  # It starts with no plans.

    def __reduce__(self) -> str | Reduced:
        wrapper = self._wrapper
        if own := pickling.find(self, wrapper):
            return own.name if own.name == wrapper.__qualname__ else own.__reduce__()
        found = pickling.find(wrapper, wrapper)
        is_shadowed = found is not None and found.name != wrapper.__qualname__
        return functools.partial(jit, graphs=self._graphs), (found if is_shadowed else wrapper,)

    def explain(self) -> str:
        """Describes each plan's arguments, guards, buffers, launches and written inputs."""
        return self._plan_cache.explain()


class _Interpreted(Function[_P, _R]):
    """A jit function made under TRITON_INTERPRET, where kernels run as Python."""

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self._wrapper(*args, **kwargs)

    @locks.cached_property
    def _entry(self) -> Entry:
        return self._make_entry()  # Only .compile and .ffi use the entry; calls do not.

    def explain(self) -> str:
        return (
            f"{names_of(self)[0]}: TRITON_INTERPRET was set when it was made, so each call runs "
            "the plain wrapper and nothing is traced"
        )


@overload
def jit(wrapper: Callable[_P, _R], *, graphs: bool = False) -> Function[_P, _R]: ...


@overload
def jit(*, graphs: bool = False) -> Callable[[Callable[_P, _R]], Function[_P, _R]]: ...


@public
def jit(wrapper: Any = ..., *, graphs: bool = False) -> object:
    """Makes one native call of a function that allocates tensors and launches kernels.

    With `graphs`, calls that keep having the same grids are sent as one CUDA graph. Without a
    wrapper it gives a decorator.
    """
    check_graphs("jit", graphs)
    if wrapper is ...:
        return functools.partial(jit, graphs=graphs)
    check_wrapper("jit", wrapper)
    if isinstance(wrapper, Function):
        return Function(wrapper._wrapper, graphs or wrapper._graphs)
    return Function(wrapper, graphs)


def check_wrapper(function: str, wrapper: object) -> None:
    kernel = triton_api.innermost(wrapper)
    if isinstance(kernel, triton_api.JITFunction) or is_interpreted(kernel):
        raise TypeError(
            f"{function}(): expected a host function, got a Triton kernel; use cl.triton_kernel, "
            "or launch it from a wrapper"
        )
    if not callable(wrapper):
        raise TypeError(
            f"{function}(): expected a function, got {type(wrapper).__name__}; launch a kernel "
            "from a wrapper that allocates its results"
        )
    if inspect.isfunction(wrapper) and [*inspect.signature(wrapper).parameters][:1] == ["self"]:
        raise TypeError(
            f"{function}(): expected a function, got the method {wrapper.__qualname__}, whose "
            "object could change unnoticed; jit a function of the tensors and settings instead"
        )


def names_of(wrapper: Callable[..., object]) -> tuple[str, list[str]]:
    """Returns the names that messages use for a wrapper and for its positional parameters."""
    wrapper = wrapper._wrapper if isinstance(wrapper, Function) else wrapper
    owner = getattr(wrapper, "__self__", None)
    named = getattr(wrapper, "func", wrapper)
    name = getattr(named, "__name__", type(named).__name__)
    if isinstance(owner, type) and name == "apply" and hasattr(owner, "forward"):
        takes_context = [*inspect.signature(owner.forward).parameters][:1] == ["ctx"]
        name = f"{owner.__name__}.apply"
        wrapper = functools.partial(owner.forward, *[None] * takes_context)
    return name, [parameter.name for parameter in _positional(wrapper, follow_wrapped=True)]


def _positional(wrapper: Callable[..., object], *, follow_wrapped: bool) -> list[inspect.Parameter]:
    if inspect.isbuiltin(wrapper):  # It has no signature. A newer torch's Function.apply is one.
        return []
    parameters = inspect.signature(wrapper, follow_wrapped=follow_wrapped).parameters
    return [parameter for parameter in parameters.values() if parameter.kind in _POSITIONAL]
