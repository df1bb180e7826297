"""Running a FILE.py[:object] that defines a library."""

import importlib.util
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")
_MODULE_NAME = "__library__"
_thread = threading.local()


class _BuildCalled(BaseException):
    """Stops running the file at the point where it would start a build of its own."""


def intercept_build(library: object) -> None:
    if getattr(_thread, "is_finding", False):
        raise _BuildCalled(library)


def find(file: str, kind: type[_T]) -> _T:
    """Runs the file. Returns the named object (a function is called), or else its only `kind`."""
    stem, _, suffix = file.rpartition(":")
    path, name = (Path(stem), suffix) if stem and suffix.isidentifier() else (Path(file), None)
    if not path.is_file():
        raise ValueError(f"expected FILE.py or FILE.py:object, got {file!r}, and {path} is no file")
    loader = SourceFileLoader(_MODULE_NAME, str(path.absolute()))
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))  # As `python FILE.py` does.
    built = []
    _thread.is_finding = True
    try:
        # Compile the text, since a .pyc would miss an edit of the same size in the same second.
        exec(loader.source_to_code(path.read_bytes(), loader.path), vars(module))
    except _BuildCalled as called:
        built = list(called.args)
    finally:
        _thread.is_finding = False

    defined = {key: value for key, value in vars(module).items() if isinstance(value, kind)}
    if name is None:
        found = built or list({id(value): value for value in defined.values()}.values())
    else:
        value = getattr(module, name, None)
        found = [value() if callable(value) else value]
    if len(found) != 1 or not isinstance(found[0], kind):
        raise ValueError(
            f"{file} must define one cl.Library, or name it or a function that returns it as "
            f"FILE.py:object; its libraries are {list(defined) or 'none'}"
        )
    return found[0]
