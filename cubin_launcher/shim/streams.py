"""Choosing the stream of a launch by hand."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from ..pickling import public
from ..symbolic.scope import active_scope, refuse
from .loader import native


class _Stream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


@public
@contextlib.contextmanager
def stream(stream: int | _Stream) -> Iterator[None]:
    """Launch on `stream` in this thread, instead of on the tensors' framework's current stream.

    `stream` is a raw handle, or an object with `__cuda_stream__`, as the streams of torch, CuPy and
    cuda.core are. Ordering it after the work that made the inputs is up to the caller.
    """
    if active_scope() is not None:
        raise refuse("a traced wrapper cannot change streams", "put cl.stream around the call")
    outer = native().swap_stream(_handle_of(stream))
    try:
        yield
    finally:
        native().swap_stream(outer)


def _handle_of(stream: object) -> int:
    handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
    if not isinstance(handle, int) or isinstance(handle, bool):
        raise TypeError(
            "stream(): 'stream' must be an integer handle or have __cuda_stream__, got "
            f"{type(stream).__name__}; pass a stream of torch, CuPy or cuda.core"
        )
    if not 0 <= handle < 2**64:
        raise ValueError(f"stream(): a handle must be from 0 to 2^64 - 1, got {handle}")
    return handle
