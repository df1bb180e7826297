"""Finding the user's own line on the stack."""

import itertools
import sys
import traceback
from types import FrameType

from .errors import TraceError

_LIBRARIES = {"cubin_launcher", "torch", "triton", "numpy", "einops", *sys.stdlib_module_names}


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def is_own_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "cubin_launcher"


def callers_module() -> object:
    """The name of the module of the innermost frame that is not this package's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next(itertools.filterfalse(is_own_frame, frames)).f_globals.get("__name__")


def user_line() -> str:
    """The file and line of the innermost frame that is in none of _LIBRARIES."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "<unknown>"


def user_depth() -> int:
    """The `stacklevel` with which the caller's warning names the user's line."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    modules = (frame.f_globals.get("__name__") for frame in frames)
    return 1 + len([*itertools.takewhile(is_library, modules)])


def describe_error(error: BaseException) -> str:
    """Returns the last of the user's lines that an exception has passed, its class and its text."""
    if isinstance(error, TraceError):
        return str(error)
    lines = [
        f"{frame.f_code.co_filename}:{line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame.f_globals.get("__name__"))
    ]
    return f"{''.join(lines[-1:])}{type(error).__name__}: {error}"


def refusal(what: str, remedy: str) -> TraceError:
    return TraceError(f"{user_line()}: {what}; {remedy}")
