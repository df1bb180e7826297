"""cl.load: a built library's plans, run by this process's shim."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, NoReturn

from ..callables.native_callable import NativeCallable, check_graphs
from ..compat.tvm_ffi_api import tvm_ffi
from ..shim.loader import native
from ..symbolic.scope import refuse
from .format.archive import Archive, read_archive, reading
from .format.interfaces import keywords
from .format.names import FORMS


class Export(NativeCallable):
    """One form of a library's export. A call outside its ranges raises TypeError or ValueError."""

    def __init__(self, archive: Archive, index: int, form: int, graphs: bool) -> None:
        name, export = list(archive.manifest["exports"].items())[index]
        self.__name__ = name + FORMS[form]
        self.__doc__ = export["forms"][self.__name__]["doc"]
        self._archive, self._overloads = archive, export["overloads"]
        self._source, self._form, self._graphs = (_open(archive.data), index), form, graphs
        self._keywords = keywords(self._overloads, FORMS[form])
        # The same function in tvm-ffi's convention.
        self.ffi: tvm_ffi.Function = native().ffi.library_function(*self._source, form, graphs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_archive", "_source", "_form", "_graphs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Opens the archive again: the handle in `_source` is an address of another process."""
        _, index = state["_source"]
        Export.__init__(self, state["_archive"], index, state["_form"], state["_graphs"])

    def _make_entry(self) -> Any:
        suffix = FORMS[self._form]
        name = self.__name__.removesuffix(suffix)
        handlers = self._refuse_trace, self._call_on_jax_arrays
        entry = native().Entry(
            name, self._keywords, (), True, self._source, *handlers, self._graphs
        )
        return entry.into if suffix == "_into" else entry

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
        self._archive, self._graphs = archive, graphs
        self.preload = native().ffi.library_preload(_open(archive.data))
        for index, name in enumerate(archive.manifest["exports"]):
            for form, suffix in enumerate(FORMS):
                export = Export(archive, index, form, graphs)
                setattr(self, name + suffix, export.ffi if suffix == "_resolve" else export)

    def __getattr__(self, name: str) -> NoReturn:
        listed = ", ".join(key for key in vars(self) if not key.startswith("_"))
        raise AttributeError(f"the library has no function {name!r}; it has {listed}")

    def __repr__(self) -> str:
        return f"<library {self._archive.path}>"

    def __reduce__(self) -> tuple[type[LoadedLibrary], tuple[Archive, bool]]:
        return LoadedLibrary, (self._archive, self._graphs)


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
