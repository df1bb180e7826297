"""Keeping the interpreter from bypassing the redirects of csrc/python/redirect.h.

From Python 3.11 on, a call site that has run a few times calls type(), len() and most other
built-ins by a shortcut that ignores their call slot. No shortcut is taken while a profiler runs.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from ...shim.loader import native
from ...user_code import refusal

_T = TypeVar("_T")


def _idle_profiler(*_: object) -> None:
    """Does nothing. sys.getprofile() returns it, so that code can save and restore the profiler."""


@contextlib.contextmanager
def without_call_shortcuts() -> Iterator[None]:
    """Raises TraceError if the profiler is gone by the end, since calls may have been missed."""
    if sys.version_info < (3, 11):
        yield
        return
    shim = native()
    is_ours = shim.start_idle_profiler(_idle_profiler)
    try:
        yield
        if not shim.has_profiler():
            raise refusal(
                "the thread's profiler was stopped during the trace, which needs one to see every "
                "call of a built-in",
                "start and stop profilers around the call, not in the wrapper",
            )
    finally:
        if is_ours and sys.getprofile() is _idle_profiler:
            sys.setprofile(None)


def outside_debugger(function: Callable[[], _T]) -> _T:
    """Calls `function`. No profiler runs at a debugger's prompt, so there the call is made as
    ordinary code, and the debugger is kept from stepping into it."""
    if not native().is_in_debugger():
        return function()

    def call() -> _T:
        sys.settrace(None)  # Makes Python 3.11 notice a profiler that was set before.
        return function()

    with contextlib.ExitStack() as stack:
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(None)
        if sys.version_info >= (3, 12):
            tool, register = sys.monitoring.DEBUGGER_ID, sys.monitoring.register_callback
            for event in filter(None, vars(sys.monitoring.events).values()):
                if (callback := register(tool, event, None)) is not None:
                    stack.callback(register, tool, event, callback)
        return sys.call_tracing(call, ())
