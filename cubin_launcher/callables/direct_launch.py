"""What both kinds of kernel share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..compat.tvm_ffi_api import tvm_ffi
from ..lowering.binding import Binding
from ..lowering.sites import Candidate, KernelCall, Site
from ..plan.plan import Plan
from ..shim.loader import native
from ..shim.request import Request
from ..symbolic.expr import Values
from ..symbolic.scope import Scope
from ..tuning.variants import Recording
from .plan_cache import PlanCache


class Launcher(Protocol):
    """A kernel with its grid chosen. csrc/python/launcher.cc has the class."""

    def __call__(self, *args: Any, **kwargs: Any) -> None: ...

    @property
    def ffi(self) -> tvm_ffi.Function:
        """The same launch as a tvm-ffi function, which takes its arguments by position."""


class Launchable:
    @property
    def _targets(self) -> tuple[Callable[..., None], Callable[..., None]]:
        """What gets the config and the arguments: if the config is plain, and if it is callable."""
        raise NotImplementedError

    def __getitem__(self, config: Any) -> Launcher:
        Launchable.__getitem__ = native().subscript  # type: ignore[method-assign]
        return self[config]

    def __deepcopy__(self, memo: object) -> Any:
        return self  # As for a plain function.


def make_entry(
    name: str,
    parameter_names: Sequence[str | None],
    make_call: Callable[[Any, list[Any], dict[str, Any]], KernelCall],
    on_trace: Callable[..., Any],
) -> Any:
    """A native callable that takes what was between the brackets, then the kernel's arguments."""

    def record(request: Request) -> Recording:
        with Scope(Values(request.read)).entered() as scope:
            binding = Binding(request, scope)
            call = make_call(binding.args[0], binding.args[1:], binding.kwargs)
        plan = Plan(
            name=name,
            capability=request.device.capability,
            inputs=binding.inputs,
            labels=request.labels,
            arguments=binding.storages,
            guards=scope.guards,
            steps=[[]],
        )
        return Recording(plan, scope, [Site([Candidate([call])])])

    return PlanCache(name, parameter_names, record, traces=False).make_entry(on_trace)
