"""Putting all of the tracer's hooks in place for one trace, and taking them away again."""

import contextlib
import os
import threading
from collections.abc import Iterator

from ... import locks, overrides
from ...compat import torch_api, torch_autograd
from ...outside import observer
from ...shim.loader import native
from ...shim.objects import LRU_CACHE
from ..ops.gradients import apply_function
from ..trace import Trace, activated
from . import device_hooks, kernel_hooks, one_config, python_hooks, shortcuts, torch_hooks
from .device_hooks import StandIn

# The thread's id for each open trace. Traces nest if an lru_cache function calls a jit function.
_redirecting: list[int] = []


@contextlib.contextmanager
def hooked(trace: Trace, stand_in: StandIn | None) -> Iterator[None]:
    trace.hooks = kernel_hooks.hooks() + one_config.hooks() + torch_hooks.HOOKS + python_hooks.HOOKS
    trace.device_hooks = device_hooks.hooks_for(trace, stand_in)
    trace.function_mode = torch_hooks.TracingMode()
    with (
        torch_api.plain_triton_launches(),
        _redirected(),
        overrides.applied(trace.hooks + trace.device_hooks),
        trace.function_mode,
        shortcuts.without_call_shortcuts(),
        observer.observing(),
        activated(trace),
    ):
        yield


@contextlib.contextmanager
def _redirected() -> Iterator[None]:
    shim = native()
    _redirecting.append(threading.get_ident())
    try:
        if len(_redirecting) == 1:
            for builtin, (handler, types) in python_hooks.REDIRECTS.items():
                shim.redirect(builtin, handler, types)
            for builtin, handler in torch_hooks.redirects().items():
                shim.redirect(builtin, handler, ())
            shim.redirect_method(torch_autograd.APPLY, apply_function)
            shim.redirect_instances(LRU_CACHE, python_hooks.call_cached)
        yield
    finally:
        with locks.between_forks:
            _redirecting.remove(threading.get_ident())
            if not _redirecting:
                shim.undo_redirects()


def _in_child() -> None:
    if _redirecting:
        locks.keep_own_thread(_redirecting)
        if not _redirecting:
            native().undo_redirects()


os.register_at_fork(after_in_child=_in_child)
