"""Locks that are safe across a fork.

A child has only the thread that forked, so nothing would release what another thread held. The
package therefore makes every lock with `new_lock`, and changes process-wide state `between_forks`.
"""

from __future__ import annotations

# Both take a lock of their own before a fork. Imported first, they do so after the wait below.
import concurrent.futures.thread  # noqa: F401
import contextlib
import logging  # noqa: F401
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, overload

_T = TypeVar("_T")

# Bounded, because the other thread may run a user's hook that in turn waits for the fork.
_LONGEST_DELAY_SECONDS = 30

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_delaying: list[int] = []  # A thread's id for each open `delaying_forks`.

# No fork happens while it is held. For a few lines that wait for nothing and must be seen whole.
between_forks = threading.RLock()
_delay_ended = threading.Condition(between_forks)


def new_lock() -> threading.RLock:
    """A re-entrant lock. If another thread holds it at a fork, it is free in the child."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Another thread's fork waits for this block. For compilers and imports, whose locks are not
    ours to free. Several threads can be inside at once. Also a decorator."""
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


def keep_own_thread(threads: list[int]) -> None:
    """In a child: drops the ids of the threads that stayed with the parent."""
    threads[:] = [thread for thread in threads if thread == threading.get_ident()]


class cached_property(Generic[_T]):
    """Like functools', which before Python 3.12 holds one lock for all instances of the class.

    Threads that race may each compute a value, and all get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> cached_property[_T]: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> _T: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, self._compute(instance))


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
            lock._at_fork_reinit()  # What the standard library does with its own locks.


os.register_at_fork(
    before=_before_fork, after_in_parent=between_forks.release, after_in_child=_in_child
)
