"""Hearing of each module of a package that is imported, once its code has run."""

import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from .search import Covers

_Listener = Callable[[types.ModuleType], None]


class ImportWatcher:
    """A finder that lets those after it do the work."""

    def __init__(self, covers: Covers, on_import: _Listener) -> None:
        self._covers, self._on_import = covers, on_import

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._covers(name) or self not in (finders := [*sys.meta_path]):
            return None
        later = (f for f in finders[finders.index(self) + 1 :] if hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _WatchingLoader(spec.loader, self._on_import)  # type: ignore[assignment]
        return spec


class _WatchingLoader:
    def __init__(self, loader: Any, on_import: _Listener) -> None:
        self._loader, self._on_import = loader, on_import

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._loader.__reduce_ex__(protocol)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # The module never sees this one.
        self._loader.exec_module(module)
        self._on_import(module)
