"""cl.load: a built library's plans, run by this process's shim."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..plan.scope import refuse
from ..runtime.ffi import tvm_ffi
from ..runtime.shim import native
from .archive import Archive, read_archive
from .interfaces import typed
from .names import FORMS


class Export:
    """One form of a library's export. A call outside its ranges raises TypeError or ValueError."""

    def __init__(self, archive: Archive, index: int, form: int) -> None:
        name, export = list(archive.manifest["exports"].items())[index]
        self.__name__ = name + FORMS[form]
        self.__doc__ = export["forms"][self.__name__]["doc"]
        self._archive, self._overloads = archive, export["overloads"]
        self._source = (_open(archive.data), index, form)
        spellings = {tuple(typed(overload, FORMS[form]).names) for overload in self._overloads}
        names = spellings.pop() if len(spellings) == 1 else ()
        self._entry = native().Entry(name, names, (), True, self._source, self._refuse_trace)

    # A property, so that no Python frame stands between the caller and the native entry.
    __call__: Callable[..., Any] = property(operator.attrgetter("_entry"))  # type: ignore[assignment]

    @functools.cached_property
    def ffi(self) -> tvm_ffi.Function:
        """The same function in tvm-ffi's convention."""
        return native().ffi.library_function(*self._source)

    def __deepcopy__(self, memo: object) -> Any:
        return self  # As for a plain function.

    def __repr__(self) -> str:
        return f"<export {self.__name__} of {self._archive.path}>"

    def _refuse_trace(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refuse(
            f"{self.__name__}() of a built library cannot be traced",
            "call the wrapper that it was built from",
        )


class LoadedLibrary:
    """Has each export as `name`, `name_into` and `name_resolve`, and `preload`."""

    def __init__(self, archive: Archive) -> None:
        self._path = archive.path
        self.preload = native().ffi.library_preload(_open(archive.data))
        for index, name in enumerate(archive.manifest["exports"]):
            for form, suffix in enumerate(FORMS):
                export = Export(archive, index, form)
                setattr(self, name + suffix, export.ffi if suffix == "_resolve" else export)

    def __getattr__(self, name: str) -> NoReturn:
        listed = ", ".join(key for key in vars(self) if not key.startswith("_"))
        raise AttributeError(f"the library has no function {name!r}; it has {listed}")

    def __repr__(self) -> str:
        return f"<library {self._path}>"


def load(path: str | os.PathLike[str]) -> Any:
    """Opens a library that Library.build wrote, or its folder. Makes no driver call."""
    return LoadedLibrary(read_archive(Path(path).expanduser()))


@functools.cache
def _open(archive: bytes) -> int:
    return int(native().ffi.open_library(archive))
