"""cl.triton_kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from triton import KernelInterface

from .. import locks, pickling
from ..compat import triton_api
from ..errors import Error
from ..kernels.cubin import Cubin
from ..lowering.triton_call import TritonCall, bind_arguments
from ..pickling import public
from ..tracing.trace import active_trace
from .direct_launch import Launchable, Launcher, make_entry
from .direct_tuning import with_own_tuning
from .function import Function

if TYPE_CHECKING:
    from ..shim.extension import Entry


class TritonKernel(Launchable):
    """`kernel[grid](*args, **kwargs)` launches it, as in Triton, on any DLPack tensors."""

    def __init__(self, kernel: KernelInterface) -> None:
        self._kernel = self.__wrapped__ = kernel
        self._function = triton_api.innermost(kernel)

    def compile(self, arch: str | None, /, *args: object, **kwargs: object) -> Cubin:
        """Compiles for `arch`, such as "sm_90", with no GPU, as Triton would for these arguments.

        A TensorSpec or a CPU tensor stands for a tensor. None is the current GPU.
        """

        @functools.wraps(self._function.fn)
        def launch(*args: object, **kwargs: object) -> None:
            self._kernel[(1,)](*args, **kwargs)

        return Function(launch)._compile_example(arch, args, kwargs)[-1]

    def __reduce__(self) -> pickling.Reduced:
        function = self._function.fn
        if own := pickling.find(self, function):
            return own.__reduce__()
        if found := pickling.find(self._kernel, function):
            return triton_kernel, (found,)
        # Triton's own kernels hold a lock, which cloudpickle does not take.
        packed = pickling.pack(self._kernel, triton_api.JITCallable, triton_api.reduce_by_value)
        return triton_kernel, (packed or self._kernel,)

    def __repr__(self) -> str:
        return f"<Triton kernel {self._function.__name__}>"

    @locks.cached_property
    def _targets(self) -> tuple[Callable[..., None], Callable[..., None]]:
        is_bare = self._kernel is self._function and not self._kernel.pre_run_hooks
        return self._entry if is_bare else self._launch_through_python, self._launch_through_python

    @locks.cached_property
    def _entry(self) -> Entry:
        function = self._function

        def record(grid: object, /, *args: object, **kwargs: object) -> None:
            function[grid](*args, **kwargs)

        return make_entry(
            function.__name__,
            function.arg_names,
            lambda grid, args, kwargs: TritonCall(function, grid, tuple(args), kwargs),
            record,
        )

    @locks.cached_property
    def _decorated(self) -> KernelInterface:
        function, entry = self._function, self._entry

        def run(*args: object, grid: object, warmup: bool, **kwargs: object) -> None:
            for hook in function.pre_run_hooks:
                hook(*args, **kwargs)
            if callable(grid):
                grid = grid(bind_arguments(function, args, kwargs))
            entry(grid, *args, **kwargs)

        return with_own_tuning(self._kernel, entry, run)

    def _launch_through_python(self, grid: object, /, *args: object, **kwargs: object) -> None:
        kernel = self._kernel if active_trace() else self._decorated
        kernel.run(*args, grid=grid, warmup=False, **kwargs)


class _InterpretedKernel(TritonKernel):
    """A kernel defined under TRITON_INTERPRET. Triton's interpreter runs each launch."""

    def __getitem__(self, grid: object) -> Launcher:
        return _InterpretedLaunch(self._function.__name__, self._kernel[grid])


class _InterpretedLaunch:
    def __init__(self, name: str, launch: Callable[..., object]) -> None:
        self._name, self._launch = name, launch

    def __call__(self, /, *args: object, **kwargs: object) -> None:
        self._launch(*args, **kwargs)

    @property
    def ffi(self) -> NoReturn:
        raise Error(
            f"{self._name}(): .ffi needs a compiled kernel, got one that was defined under "
            "TRITON_INTERPRET; unset that, or call the launcher itself"
        )


@public
def triton_kernel(kernel: KernelInterface) -> TritonKernel:
    """Wraps a @triton.jit or @gluon.jit kernel, with or without autotune and heuristics."""
    if triton_api.is_interpreted(triton_api.innermost(kernel)):
        return _InterpretedKernel(kernel)
    if not isinstance(triton_api.innermost(kernel), triton_api.JITFunction):
        raise TypeError(
            f"triton_kernel(): expected a @triton.jit kernel, got {type(kernel).__name__}; use "
            "cl.jit for a host function"
        )
    return TritonKernel(kernel)
