"""What the direct launches of Triton kernels and of CUDA kernels share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from ..compat.tvm_ffi_api import tvm_ffi
from ..lowering.binding import Binding
from ..lowering.sites import Candidate, KernelCall, Site
from ..pickling import NeverCopied
from ..shim.loader import native
from ..shim.request import Request
from ..symbolic.expr import Values
from ..symbolic.scope import Scope
from ..tuning.variants import Recording
from .plan_cache import PlanCache

if TYPE_CHECKING:
    from ..shim.extension import Entry


class Launcher(Protocol):
    """A kernel with its grid chosen. csrc/python/launcher.cc has the class."""

    def __call__(self, *args: object, **kwargs: object) -> None: ...

    @property
    def ffi(self) -> tvm_ffi.Function:
        """The same launch as a tvm-ffi function, which takes its arguments by position."""


class Launchable(NeverCopied):
    @property
    def _targets(self) -> tuple[Callable[..., None], Callable[..., None]]:
        """A Launcher calls the first of these if its grid is plain, and the second if callable."""
        raise NotImplementedError

    def __getitem__(self, config: object) -> Launcher:
        # The shim may not be loaded at import, so the first use installs the native method.
        Launchable.__getitem__ = native().subscript  # type: ignore[method-assign]
        return self[config]


def make_entry(
    name: str,
    parameter_names: Sequence[str | None],
    make_call: Callable[[object, list[object], dict[str, object]], KernelCall],
    on_trace: Callable[..., object],
    takes_structs: bool = False,
) -> Entry:
    """Returns an entry that takes what was between the brackets, then the kernel's arguments."""

    def record(request: Request) -> Recording:
        with Scope(Values(request.read)).entered() as scope:
            binding = Binding(request, scope)
            call = make_call(binding.args[0], binding.args[1:], binding.kwargs)
        return Recording(binding.plan(1), scope, [Site([Candidate([call])])])

    entry = PlanCache(name, parameter_names, record, traces=False).make_entry(on_trace)
    if takes_structs:
        entry.take_structs()
    return entry
