"""Replacing a dependency's attributes for one thread, and leaving nothing behind."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import locks

_ABSENT: Any = object()

# An attribute's owner and name, and what a thread sees there instead.
Hook = tuple[Any, str, Callable[..., Any]]


class Override:
    """While a thread is inside `applied`, it alone sees `replacement` as `owner.name`.

    The original is a function or a property. The replacement is a function: it is
    called with the same arguments, or as the property's getter.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._users: list[int] = []  # A thread's id for each open `applied`.
        self._own = _ABSENT
        self._thread = threading.local()

    @contextlib.contextmanager
    def applied(self, replacement: Callable[..., Any] | None) -> Iterator[None]:
        """None gives the thread the original back for a while."""
        outer = getattr(self._thread, "replacement", None)
        self._add_user()
        try:
            self._thread.replacement = replacement
            yield
        finally:
            self._thread.replacement = outer
            self._remove_user()

    def forget_other_threads(self) -> None:
        """In a forked child, where they will never leave `applied`."""
        if self._users:
            locks.keep_own_thread(self._users)
            self._restore_if_unused()

    def _add_user(self) -> None:
        with locks.between_forks:
            if not self._users:
                self._own = vars(self._owner).get(self._name, _ABSENT)
                setattr(self._owner, self._name, self._make_switch())
            self._users.append(threading.get_ident())

    def _remove_user(self) -> None:
        with locks.between_forks:
            self._users.remove(threading.get_ident())
            self._restore_if_unused()

    def _restore_if_unused(self) -> None:
        if self._users:
            return
        if self._own is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)

    def _make_switch(self) -> Any:
        original = inspect.getattr_static(self._owner, self._name)
        if isinstance(original, property):
            assert original.fget is not None
            return property(self._switch(original.fget), original.fset)
        return self._switch(original)

    def _switch(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def switch(*args: Any, **kwargs: Any) -> Any:
            return (getattr(self._thread, "replacement", None) or original)(*args, **kwargs)

        return switch


_overrides: dict[tuple[Any, str], Override] = {}


def override(owner: Any, name: str) -> Override:
    """The one Override of this attribute."""
    return _overrides.setdefault((owner, name), Override(owner, name))


@contextlib.contextmanager
def applied(hooks: Iterable[Hook], *, lifted: bool = False) -> Iterator[None]:
    """This thread sees each replacement; or, if they are `lifted`, each original again."""
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in hooks:
            stack.enter_context(override(owner, name).applied(None if lifted else replacement))
        yield


def _in_child() -> None:
    for each in _overrides.values():
        each.forget_other_threads()


os.register_at_fork(after_in_child=_in_child)
