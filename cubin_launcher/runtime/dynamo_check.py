"""Checking that this torch lets the package hide its own Python from torch.compile."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

import torch

from ..errors import Error
from . import torch_api


class _Offered(Exception):
    """Dynamo was offered a frame to compile. The argument is its code."""


def _report_frame(frame: Any, *_: object) -> NoReturn:
    raise _Offered(frame.f_code)


def _first_offered(function: Callable[[], None]) -> CodeType | None:
    try:
        set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    except AttributeError:  # hidden_from_dynamo then uses torch.compiler.disable, which is public.
        return None
    outer = set_compiler(_report_frame)
    try:
        function()
    except _Offered as offered:
        code: CodeType = offered.args[0]
        return code
    finally:
        set_compiler(outer)
    return None


@functools.cache
def check_hiding() -> None:
    """Raises Error if torch.compile would get to see a function that is hidden from it."""

    def inner() -> None:
        pass

    if _first_offered(torch_api.hidden_from_dynamo(inner)) is inner.__code__:
        raise Error(
            f"cubin_launcher cannot hide its own code from torch.compile in torch "
            f"{torch.__version__}; upgrade cubin_launcher, or install a torch that it supports"
        )
