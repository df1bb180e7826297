"""Gives a wheel's package its functions, when the first of them is asked for."""

import functools
import importlib
import json
import pkgutil
from pathlib import Path
from typing import Any

import tvm_ffi

from . import frameworks

_FOLDER = Path(__file__).parent
_ALLOCATING, _INTO = 0, 1  # These mirror Form in csrc/library/library.h.


class Export(functools.partial[Any]):
    """One form of an export. As a partial, it is called with no Python between."""

    ffi: tvm_ffi.Function
    package: str
    __name__: str

    def __repr__(self) -> str:
        return f"<export {self.package}.{self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.package}:{self.__name__}",)


def install(members: dict[str, Any]) -> None:
    """`members` are the globals of the package."""
    contents = json.loads((_FOLDER / "contents.json").read_bytes())
    names = members["__all__"] = ["preload", *(form["name"] for form in contents["forms"])]

    def find(name: str) -> object:
        if name not in names:
            listed = ", ".join(names)
            raise AttributeError(f"{members['__name__']} has no function {name!r}; it has {listed}")
        for key, function in _functions(members["__name__"], contents).items():
            members.setdefault(key, function)  # Another thread may have been quicker.
        return members[name]

    members.update(__getattr__=find, __dir__=lambda: [*{*members, *names}])


def _functions(package: str, contents: dict[str, Any]) -> dict[str, object]:
    native = importlib.import_module("._native", __package__)
    frameworks.DTYPE_CODES.update(contents["dtypes"])
    native.set_callbacks(frameworks)
    runtime = tvm_ffi.load_module(native.__file__)
    with open(_FOLDER.parent / contents["file"], "rb") as file:
        file.seek(contents["offset"])
        library = runtime.open_library(file.read(contents["size"]))

    functions = {"preload": runtime.library_preload(library)}
    for each in contents["forms"]:
        name, index, form = each["name"], each["export"], each["form"]
        ffi = functions[name] = runtime.library_function(library, index, form, False)
        if form in (_ALLOCATING, _INTO):
            binding = tuple(each["keywords"]), each["omissible"]
            export = Export(native.make_entry(library, index, form == _INTO, ffi, *binding))
            vars(export).update(ffi=ffi, package=package, __name__=name, __doc__=each["doc"])
            functions[name] = export
    return functions
