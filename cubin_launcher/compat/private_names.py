"""Turning a private name that this torch lacks into an error that says so."""

import functools
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from ..errors import Error

_P = ParamSpec("_P")
_T = TypeVar("_T")


def explain_missing_name(error: Exception) -> Exception:
    """Returns an Error if compat/ asked torch for a name that it lacks. Otherwise returns `error`
    itself, which may come from the user's code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    outside = [frame for frame in frames if frame.f_globals.get("__package__") != __package__]
    if any(frame.f_code.co_name != "__getattr__" for frame in outside):
        return error
    return Error(
        f"cubin_launcher needs a private name that torch {torch.__version__} lacks ({error}); "
        "upgrade cubin_launcher, or install an earlier torch"
    )


def uses_private_names(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes a function explain a missing name. Those on a warm call's path do so inline instead."""

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise explain_missing_name(error) from error.__cause__

    return checked


def private_function(find: Callable[[], Callable[..., _T]]) -> Callable[..., _T]:
    """The function that `find` looks up. If torch lacks it, only a call of the result fails."""
    try:
        return find()
    except AttributeError:
        return lambda *args: uses_private_names(find)()(*args)
