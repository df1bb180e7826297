"""Knowing that this thread is inside the call of a frozen function, where nothing new is made."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ..compat import triton_api
from ..errors import TraceError
from ..overrides import override
from .loader import native


class Frozen(TraceError):
    need: str  # What the call would have needed, and why.


def is_inside() -> bool:
    return native().frozen_caller() is not None


def refuse(need: str) -> None:
    """Raises inside a frozen call. `need` completes the words "this call needs"."""
    if (caller := native().frozen_caller()) is not None:
        error = Frozen(
            f"{caller}() is frozen, and this call needs {need}; make such a call before .freeze(), "
            "or cover it with .compile()"
        )
        error.need = need
        raise error


@contextlib.contextmanager
def call_of(name: str) -> Iterator[None]:
    """Does for a call that Python serves what the shim does for one through a frozen entry."""
    outer = native().swap_frozen_caller(native().frozen_caller() or name)
    try:
        yield
    finally:
        native().swap_frozen_caller(outer)


@functools.cache
def watch_triton() -> None:
    """A real call may launch through Triton, which then compiles and tunes by itself."""

    def before_compiling(kernel: Any, /, *_: object, **__: object) -> None:
        refuse(f"Triton to compile {kernel.__name__}, which it has not launched with such values")

    def before_timing(tuner: Any, /, *_: object, **__: object) -> None:
        refuse(f"Triton to tune {tuner.base_fn.__name__}, for a new value of {tuner.keys} or dtype")

    override(*triton_api.COMPILATION).check_first(before_compiling)
    override(*triton_api.AUTOTUNER_BENCHMARK).check_first(before_timing)
