"""Turning a private name that this torch lacks into an error that says so."""

import functools
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ..errors import Error

_F = TypeVar("_F", bound=Callable[..., Any])


def explain_missing_name(error: Exception) -> Exception:
    """An Error if this folder asked torch for a name that it lacks, and else `error` itself, which
    may be that of the user's code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    outside = [frame for frame in frames if frame.f_globals.get("__package__") != __package__]
    if any(frame.f_code.co_name != "__getattr__" for frame in outside):
        return error
    return Error(
        f"cubin_launcher needs a private name that torch {torch.__version__} lacks ({error}); "
        "upgrade cubin_launcher, or install an earlier torch"
    )


def uses_private_names(function: _F) -> _F:
    """Marks a function that uses private names. Those that a warm call runs do this inline."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise explain_missing_name(error) from error.__cause__

    return cast(_F, checked)


def private_function(find: Callable[[], Any]) -> Callable[..., Any]:
    """For one that few features need, so that only calling it fails where torch lacks it."""
    try:
        return cast(Callable[..., Any], find())
    except AttributeError:
        return lambda *args: uses_private_names(find)()(*args)
