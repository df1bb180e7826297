"""cl.patch: one line that jits every wrapper of a package."""

from __future__ import annotations

import importlib.util
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

from .. import locks
from ..callables.function import Function, plain_because
from ..callables.lessons import Counts
from ..pickling import public
from ..user_code import is_library
from .imports import ImportWatcher
from .patched import Patched
from .report import Row, describe
from .search import wrappers_in
from .targets import Target, bind_applies_again, target_of

_lock = locks.new_lock()
_frozen: list[Patch] = []  # Patches may share functions, which stay frozen while any of them is.


class Patch:
    """What `cl.patch` returns. Leaving a `with` block undoes it."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._prefixes = tuple(f"{name}." for name in names)
        self._targets: dict[Target, None] = {}
        self._earlier: dict[Function[..., Any], Counts] = {}  # What other patches had counted.
        self._final_report: str | None = None
        self._watcher = ImportWatcher(self._covers, self._take_import)
        self._plain_because = plain_because()
        if self._plain_because is None:
            with _lock:
                sys.meta_path.insert(0, self._watcher)
                for name, module in _modules():
                    if self._covers(name):
                        self._take(module)
                _bind_all_applies_again()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Makes each function plain again, unless another patch covers it. Plans are kept."""
        with _lock:
            if self._final_report is None:
                self._final_report = self.report()
                sys.meta_path[:] = [f for f in sys.meta_path if f is not self._watcher]
                for target in self._targets:
                    target.uncover()
                _bind_all_applies_again()
                if self in _frozen:
                    self._set_frozen(False)

    def freeze(self) -> None:
        """Until the patch is undone, a call of one of its functions that would trace, compile or
        tune raises TraceError, and does not run as plain Python instead."""
        with _lock:
            if self._final_report is None:
                self._set_frozen(True)

    def _set_frozen(self, is_frozen: bool) -> None:
        _frozen[:] = [other for other in _frozen if other is not self] + [self] * is_frozen
        for target in () if is_frozen else self._targets:
            if not any(target in other._targets for other in _frozen):
                target.patched.function._set_frozen(False)
        for target in (target for patch in _frozen for target in patch._targets):
            target.patched.function._set_frozen(True)

    def report(self) -> str:
        """Returns a table of the functions that were called while the patch was on, with the
        reason and the line of whatever ran in Python."""
        if self._plain_because or Patched.without_shim:
            return f"Every call runs as plain Python: {self._plain_because or Patched.without_shim}"
        if self._final_report is not None:
            return self._final_report
        with _lock:
            targets = sorted(self._targets, key=lambda target: target.patched.name)
        rows = {
            function: self._row(function)
            for t in targets
            for function in t.patched.function._with_nodes()
        }
        uncalled = sum(not rows[target.patched.function].counts.calls for target in targets)
        return describe([row for row in rows.values() if row.counts.calls], uncalled)

    def _row(self, function: Function[..., Any]) -> Row:
        counts = map(operator.sub, function._counts(), self._earlier.get(function, Counts()))
        plans = function._plan_cache
        return Row(plans.name, Counts(*counts), [*plans.lessons.notes])

    def _covers(self, name: object) -> bool:
        return f"{name}.".startswith(self._prefixes)

    def _take(self, module: types.ModuleType) -> None:
        for target in map(target_of, wrappers_in(module, self._covers)):
            if target is not None and target not in self._targets:
                target.cover()
                self._targets[target] = None
                functions = target.patched.function._with_nodes()
                self._earlier |= {each: each._counts() for each in functions}

    def _take_import(self, module: types.ModuleType) -> None:
        with _lock:
            if self._final_report is None:
                self._take(module)
                bind_applies_again(module)
                if self in _frozen:
                    self._set_frozen(True)


def _modules() -> Iterator[tuple[str, types.ModuleType]]:
    """Leaves out a module that is loaded lazily, which a look at its globals would load."""
    for name, module in [*sys.modules.items()]:
        kind = type(module)
        is_usual = kind.__getattribute__ is types.ModuleType.__getattribute__
        if issubclass(kind, types.ModuleType) and is_usual:
            yield name, module


def _bind_all_applies_again() -> None:
    for _, module in _modules():
        bind_applies_again(module)


@public
def patch(*names: str) -> Patch:
    """Jits the autograd.Functions, and the functions that launch kernels, of these packages or
    modules, whether they are imported already or later. Nothing is traced until it is called.

    A call that cannot be native runs as plain Python; `.report()` on the result says why.
    """
    if not names:
        raise TypeError('patch(): expected at least one name, got none; write cl.patch("package")')
    for name in names:
        _check_name(name)
    return Patch(names)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(
            f"patch(): expected the name of a package or a module, got {type(name).__name__}; pass "
            "each name as a string of its own"
        )
    if is_library(name):
        raise ValueError(
            f"patch(): expected a package with kernels of its own, got {name!r}, which tracing "
            "itself relies on; use cl.jit on the functions that call it"
        )
    try:
        is_found = name in sys.modules or importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        is_found = False
    if not is_found:
        raise ValueError(
            f"patch(): expected a module that can be imported, got {name!r}; install it, and give "
            "the name that `import` takes"
        )
