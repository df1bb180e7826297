"""Replacing a dependency's attributes for one thread, and leaving nothing behind."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator

from . import locks

_ABSENT = object()

# An attribute's owner and name, and what a thread sees there instead.
Hook = tuple[object, str, Callable[..., object]]


class Override:
    """While a thread is inside `applied`, it alone sees `replacement` as `owner.name`.

    The original is a function or a property. The replacement is a function: it is
    called with the same arguments, or as the property's getter.
    """

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._users: list[int] = []  # A thread's id for each open `applied`.
        self._saved = _ABSENT  # What the owner's own __dict__ held under the name.
        self._thread = threading.local()
        self._check: Callable[..., None] | None = None

    def check_first(self, check: Callable[..., None]) -> None:
        """From now on, every thread calls `check`, which may raise, before the original."""
        with locks.between_forks:
            if not (self._users or self._check):
                self._install()
            self._check = check

    @contextlib.contextmanager
    def applied(self, replacement: Callable[..., object] | None) -> Iterator[None]:
        """With None as `replacement`, this thread sees the original inside the block."""
        outer = getattr(self._thread, "replacement", None)
        with locks.between_forks:
            if not (self._users or self._check):
                self._install()
            self._users.append(threading.get_ident())
        try:
            self._thread.replacement = replacement
            yield
        finally:
            self._thread.replacement = outer
            with locks.between_forks:
                self._users.remove(threading.get_ident())
                self._restore_if_unused()

    def forget_other_threads(self) -> None:
        """Is called in a forked child, where the other threads will never leave `applied`."""
        if self._users:
            locks.keep_own_thread(self._users)
            self._restore_if_unused()

    def _install(self) -> None:
        """Replaces the attribute with a switch that calls the current thread's replacement."""
        original = inspect.getattr_static(self._owner, self._name)
        is_property = isinstance(original, property)
        function = original.fget if is_property else original

        @functools.wraps(function)
        def switch(*args: object, **kwargs: object) -> object:
            replacement = getattr(self._thread, "replacement", None)
            if self._check and not replacement:
                self._check(*args, **kwargs)
            return (replacement or function)(*args, **kwargs)

        self._saved = vars(self._owner).get(self._name, _ABSENT)
        setattr(self._owner, self._name, property(switch, original.fset) if is_property else switch)

    def _restore_if_unused(self) -> None:
        if self._users or self._check:
            return
        if self._saved is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._saved)


_overrides: dict[tuple[object, str], Override] = {}


def override(owner: object, name: str) -> Override:
    """The Override of this attribute, which all threads share."""
    return _overrides.setdefault((owner, name), Override(owner, name))


@contextlib.contextmanager
def applied(hooks: Iterable[Hook], *, lifted: bool = False) -> Iterator[None]:
    """Makes this thread see each hook's replacement, or with `lifted` each original again."""
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in hooks:
            stack.enter_context(override(owner, name).applied(None if lifted else replacement))
        yield


def _in_child() -> None:
    for each in _overrides.values():
        each.forget_other_threads()


os.register_at_fork(after_in_child=_in_child)
