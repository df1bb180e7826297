"""Helpers for pickles that name only the public API and the user's own modules.

A decorated function is pickled by its name, as a plain one is. That takes some searching, because
the name then belongs to what the decorator made.
"""

import io
import pickle
import pkgutil
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")
Reduced = tuple[Any, ...]  # What __reduce__ returns.
# Where a decorator keeps what it wraps: functools' convention, and Triton's.
_INNER_ATTRIBUTES = ("__wrapped__", "fn")
_MAX_DECORATORS = 64


def public(value: _T) -> _T:
    """Marks a name of the API, so that a pickle says `cubin_launcher.<name>` and no submodule."""
    value.__module__ = __package__
    return value


class NeverCopied:
    """A copy of such an object is the object itself, as for a plain function."""

    def __copy__(self: _T, memo: object = None) -> _T:
        return self

    __deepcopy__ = __copy__


class Call(NamedTuple):
    """A value that is unpickled as the result of `function(*args)`."""

    function: Callable[..., object]
    args: tuple[object, ...] = ()

    def __reduce__(self) -> Reduced:
        return self.function, self.args


class Reference(NamedTuple):
    """A value that is unpickled as the object that `module` has under the dotted `name`."""

    module: str
    name: str

    def __reduce__(self) -> Reduced:
        return pkgutil.resolve_name, (f"{self.module}:{self.name}",)


def find(value: object, function: object, pickler: type | None = None) -> Reference | None:
    """A Reference to `value`, if it is one of the layers under the name of `function`.

    Returns None if it is not, or if the running pickler sends that module's functions by value.
    """
    module, name = (getattr(function, key, None) for key in ("__module__", "__qualname__"))
    if not (isinstance(name, str) and module in sys.modules):
        return None
    if _is_sent_by_value(module, pickler or _running_pickler()):
        return None
    layer: object = sys.modules[module]
    for part in name.split("."):
        layer = getattr(layer, part, None)
    for _ in range(_MAX_DECORATORS):
        if layer is value:
            return Reference(module, name)
        inner = next((key for key in _INNER_ATTRIBUTES if hasattr(layer, key)), None)
        if inner is None:
            break
        layer, name = getattr(layer, inner), f"{name}.{inner}"
    return None


def pack(value: object, special: type, reduce: Callable[[Any], Reduced]) -> Call | None:
    """Pickles `value` at once, with `reduce` taking apart each instance of `special`. Returns None
    unless the running pickler can send code by value and yet would fail on `value`."""
    kind: Any = _running_pickler()
    if kind is None or not _can_pickle(kind, lambda: None) or _can_pickle(kind, value):
        return None

    class Extended(kind):
        def reducer_override(self, item: object) -> object:
            if not isinstance(item, special):
                return super().reducer_override(item)
            found = find(item, getattr(item, "fn", None), kind)
            return found.__reduce__() if found else reduce(item)

    Extended(file := io.BytesIO()).dump(value)
    return Call(pickle.loads, (file.getvalue(),))


def _is_sent_by_value(module: str, kind: type | None) -> bool:
    """Whether the pickler sends this module's code, as cloudpickle does for __main__."""
    if kind is None:
        return False
    registered = {"__main__"}
    for base in kind.__mro__:
        home = sys.modules.get(base.__module__)
        registered |= getattr(home, "list_registry_pickle_by_value", set)()
    is_listed = any(f"{module}.".startswith(f"{name}.") for name in registered)
    return is_listed and _can_pickle(kind, lambda: None)


def _can_pickle(kind: type, value: object) -> bool:
    try:
        kind(io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _running_pickler() -> type | None:
    """The class of the pickler that called __reduce__. Only one written in Python can be seen."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "__reduce__":
        frame = frame.f_back
    caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
    return type(caller) if isinstance(caller, (pickle.Pickler, pickle._Pickler)) else None
