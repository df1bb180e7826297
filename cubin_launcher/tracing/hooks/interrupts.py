"""Keeping Ctrl-C from landing halfway through putting a hook in place or taking it away."""

import contextlib
import inspect
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

_SWITCHING = {"__enter__", "__exit__", "enter_context"}

# The handlers that the main thread has replaced, outermost first, each with that thread's id.
_replaced: list[tuple[int, Callable[[int, FrameType | None], object]]] = []


@contextlib.contextmanager
def whole_contexts() -> Iterator[None]:
    """Delays to the end of the block a Ctrl-C that comes while a context is entered or left."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    waiting = False
    # Count the frames that stay on the stack during the block: all but this one and contextlib's.
    outer_depth = len(_names_on_stack(inspect.currentframe())) - 2

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal waiting
        waiting = not _SWITCHING.isdisjoint(_names_on_stack(frame)[:-outer_depth])
        if not waiting:
            previous(number, frame)

    _replaced.append((threading.get_ident(), previous))
    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        _replaced.pop()
        if waiting:
            previous(signal.SIGINT, None)


def _names_on_stack(frame: FrameType | None) -> list[str]:
    """Returns the names of the functions on the stack, innermost first."""
    return [each.f_code.co_name for each, _ in traceback.walk_stack(frame)]


def _in_child() -> None:
    if _replaced and _replaced[0][0] != threading.get_ident():
        signal.signal(signal.SIGINT, _replaced[0][1])
        _replaced.clear()


os.register_at_fork(after_in_child=_in_child)
