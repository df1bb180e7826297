"""cl.load: a built library's plans, run by this process's shim."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from ..callables.native_callable import NativeCallable, check_graphs
from ..compat.tvm_ffi_api import tvm_ffi
from ..pickling import Reduced, public
from ..shim.loader import native
from ..symbolic.scope import refuse
from .format.archive import Archive, read_archive, reading, unpack
from .format.interfaces import keywords
from .format.manifest import omissible_count
from .format.names import FORMS


class Export(NativeCallable):
    """One form of a library's export. A call outside its ranges raises TypeError or ValueError."""

    def __init__(self, library: LoadedLibrary, index: int, form: int) -> None:
        archive, graphs = library._archive, library._graphs
        self._library, self._archive, self._graphs = library, archive, graphs
        name, export = list(archive.manifest["exports"].items())[index]
        self.__name__ = name + FORMS[form]
        self.__doc__ = export["forms"][self.__name__]["doc"]
        self._source, self._form = (_open(archive.data), index), form
        self._overloads = export["overloads"]
        self._keywords = keywords(self._overloads, FORMS[form])
        self.ffi: tvm_ffi.Function = native().ffi.library_function(*self._source, form, graphs)

    def __reduce__(self) -> Reduced:
        return getattr, (self._library, self.__name__)

    def _make_entry(self) -> Any:  # For the _into form, it returns a method of the entry.
        suffix = FORMS[self._form]
        name = self.__name__.removesuffix(suffix)
        handlers = self._call_in_trace, self._call_on_jax_arrays
        defaults = (None,) * (0 if suffix else omissible_count(self._overloads))
        entry = native().Entry(
            name, self._keywords, defaults, True, self._source, *handlers, self._graphs
        )
        return entry.into if suffix == "_into" else entry

    def __repr__(self) -> str:
        return f"<export {self.__name__} of {self._archive.path}>"

    def _call_in_trace(self, *args: object, **kwargs: object) -> object:
        from ..tracing.trace import current_trace  # A library is to load without Triton.

        if (trace := current_trace()).real:
            trace.outside.adopt(self)
            return trace.real.call(self, args, kwargs, name=self.__name__)
        raise refuse(
            f"{self.__name__}() of a built library cannot be traced",
            "call the wrapper that it was built from",
        )


class LoadedLibrary:
    """An open library. It has `preload`, and `f`, `f_into` and `f_resolve` for each export `f`."""

    def __init__(self, archive: Archive, graphs: bool) -> None:
        self._archive, self._graphs = archive, graphs
        self.preload = native().ffi.library_preload(_open(archive.data))
        for index, name in enumerate(archive.manifest["exports"]):
            for form, suffix in enumerate(FORMS):
                export = Export(self, index, form)
                setattr(self, name + suffix, export.ffi if suffix == "_resolve" else export)

    def __getattr__(self, name: str) -> Any:
        listed = ", ".join(key for key in vars(self) if not key.startswith("_"))
        raise AttributeError(f"the library has no function {name!r}; it has {listed}")

    def __repr__(self) -> str:
        return f"<library {self._archive.path}>"

    def __reduce__(self) -> Reduced:
        return functools.partial(load, graphs=self._graphs), (self._archive.data,)


@public
def load(path: str | os.PathLike[str] | bytes, *, graphs: bool = False) -> LoadedLibrary:
    """Opens a library that Library.build wrote, given its file or folder. Makes no driver call.

    `graphs` is as for cl.jit. Unpickling passes the archive's bytes in place of a path.
    """
    check_graphs("load", graphs)
    archive = unpack(path) if isinstance(path, bytes) else read_archive(Path(path).expanduser())
    native()
    with reading(archive.path):
        return LoadedLibrary(archive, graphs)


@functools.cache
def _open(archive: bytes) -> int:
    return native().ffi.open_library(archive)
