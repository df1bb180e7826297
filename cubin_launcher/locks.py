"""Locks that are safe across a fork.

A child has only the thread that forked, so nothing would release what another thread held. The
package therefore makes every lock with `new_lock`, and changes process-wide state `between_forks`.
"""

from __future__ import annotations

# concurrent.futures and logging each take a lock before a fork. Fork handlers run in reverse order
# of registration, so importing them here makes them take it only after `_before_fork` has waited.
import concurrent.futures.thread  # noqa: F401
import contextlib
import logging  # noqa: F401
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, overload

_T = TypeVar("_T")

# The delay is bounded, because the delaying thread may run user code that waits for the fork.
_LONGEST_DELAY_SECONDS = 30

_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_delaying: list[int] = []  # A thread's id for each open `delaying_forks`.

# No fork happens while this is held. It is for short changes that a child must not see half done.
between_forks = threading.RLock()
_delay_ended = threading.Condition(between_forks)


def new_lock() -> threading.RLock:
    """A re-entrant lock. If another thread holds it at a fork, it is free in the child."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Makes another thread's fork wait until this block ends. It is for compilers and imports,
    whose locks we cannot free in the child. Several threads can be inside at once."""
    thread = threading.get_ident()
    try:
        with between_forks:
            _delaying.append(thread)
        yield
    finally:
        with between_forks:
            with contextlib.suppress(ValueError):  # Ctrl-C came before the append.
                _delaying.remove(thread)
            _delay_ended.notify_all()


@contextlib.contextmanager
def released(lock: threading.RLock) -> Iterator[None]:
    """Lets other threads have the lock during the block, however often this one has taken it."""
    count = 0
    try:
        with contextlib.suppress(RuntimeError):
            while True:
                lock.release()
                count += 1
        yield
    finally:
        for _ in range(count):
            lock.acquire()


def keep_own_thread(threads: list[int]) -> None:
    """Drops, in a forked child, the ids of the threads that stayed with the parent."""
    threads[:] = [thread for thread in threads if thread == threading.get_ident()]


class cached_property(Generic[_T]):
    """A cached property with no lock. Before Python 3.12, functools' holds one for all instances.

    Threads that race may each compute a value, and all get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> cached_property[_T]: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> _T: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def _before_fork() -> None:
    between_forks.acquire()
    _delay_ended.wait_for(lambda: {*_delaying} <= {threading.get_ident()}, _LONGEST_DELAY_SECONDS)


def _in_child() -> None:
    between_forks.release()
    keep_own_thread(_delaying)
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            # The standard library resets its own locks in the same way.
            lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(
    before=_before_fork, after_in_parent=between_forks.release, after_in_child=_in_child
)
