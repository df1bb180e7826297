"""cl.load: a built library's plans, run by this process's shim."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, NoReturn

from ..native_callable import NativeCallable, check_graphs
from ..plan.scope import refuse
from ..runtime.ffi import tvm_ffi
from ..runtime.shim import native
from .archive import Archive, read_archive, reading
from .interfaces import typed
from .names import FORMS


class Export(NativeCallable):
    """One form of a library's export. A call outside its ranges raises TypeError or ValueError."""

    def __init__(self, archive: Archive, index: int, form: int, graphs: bool) -> None:
        name, export = list(archive.manifest["exports"].items())[index]
        self.__name__ = name + FORMS[form]
        self.__doc__ = export["forms"][self.__name__]["doc"]
        self._archive, self._overloads = archive, export["overloads"]
        self._source, self._form, self._graphs = (_open(archive.data), index), form, graphs

    def _make_entry(self) -> Any:
        suffix = FORMS[self._form]
        spellings = {tuple(typed(overload, suffix).names) for overload in self._overloads}
        names = spellings.pop() if len(spellings) == 1 else ()
        name, handlers = (
            self.__name__.removesuffix(suffix),
            (self._refuse_trace, self._call_on_jax_arrays),
        )
        entry = native().Entry(name, names, (), True, self._source, *handlers, self._graphs)
        return entry.into if suffix == "_into" else entry

    @functools.cached_property
    def ffi(self) -> tvm_ffi.Function:
        """The same function in tvm-ffi's convention."""
        return native().ffi.library_function(*self._source, self._form, self._graphs)

    def __repr__(self) -> str:
        return f"<export {self.__name__} of {self._archive.path}>"

    def _refuse_trace(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refuse(
            f"{self.__name__}() of a built library cannot be traced",
            "call the wrapper that it was built from",
        )


class LoadedLibrary:
    """Has each export as `name`, `name_into` and `name_resolve`, and `preload`."""

    def __init__(self, archive: Archive, graphs: bool) -> None:
        self._path = archive.path
        self.preload = native().ffi.library_preload(_open(archive.data))
        for index, name in enumerate(archive.manifest["exports"]):
            for form, suffix in enumerate(FORMS):
                export = Export(archive, index, form, graphs)
                setattr(self, name + suffix, export.ffi if suffix == "_resolve" else export)

    def __getattr__(self, name: str) -> NoReturn:
        listed = ", ".join(key for key in vars(self) if not key.startswith("_"))
        raise AttributeError(f"the library has no function {name!r}; it has {listed}")

    def __repr__(self) -> str:
        return f"<library {self._path}>"


def load(path: str | os.PathLike[str], *, graphs: bool = False) -> Any:
    """Opens a library that Library.build wrote, or its folder. Makes no driver call.

    `graphs` is as for cl.jit.
    """
    check_graphs("load", graphs)
    archive = read_archive(Path(path).expanduser())
    native()
    with reading(archive.path):
        return LoadedLibrary(archive, graphs)


@functools.cache
def _open(archive: bytes) -> int:
    return int(native().ffi.open_library(archive))
