"""Running a FILE.py[:object] that defines a library."""

import importlib.util
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

_MODULE_NAME = "__library__"
_thread = threading.local()


class _BuildCalled(BaseException):
    """Ends the file where it would start a build of its own."""


def intercept_build(library: Any) -> None:
    if getattr(_thread, "is_finding", False):
        raise _BuildCalled(library)


def split(file: str) -> tuple[Path, str | None]:
    path, _, name = file.rpartition(":")
    return (Path(path), name) if path and name.isidentifier() else (Path(file), None)


def find(file: str, kind: type) -> Any:
    """The named object, or what it returns if it is a function; or the file's one `kind`."""
    path, name = split(file)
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
        # From the text: a .pyc would miss an edit of the same size within the same second.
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
