"""Keeping Ctrl-C from landing halfway through putting a hook in place or taking it away."""

from __future__ import annotations

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_SWITCHING = {"__enter__", "__exit__", "enter_context"}


@contextlib.contextmanager
def whole_contexts() -> Iterator[None]:
    """An interrupt that comes while a context is entered or left waits until the block ends."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    waiting = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal waiting
        waiting = any(f.f_code.co_name in _SWITCHING for f, _ in traceback.walk_stack(frame))
        if not waiting:
            previous(number, frame)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if waiting:
            previous(signal.SIGINT, None)
