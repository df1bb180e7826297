"""Handing an object from code that torch.compile runs to the code that it traces.

The traced code gets an attribute's name, as a constant, and reads that attribute. A dict would not
do, because torch.compile takes a snapshot of a dict when it first sees it.
"""

import threading
from typing import Any

from ...compat import torch_compiler


class _Shelf:
    pass


_shelf = _Shelf()
_thread = threading.local()


def give(value: object) -> None:
    _thread.name = f"item{id(value)}"
    setattr(_shelf, _thread.name, value)


def take() -> Any:
    """Returns the object that this thread last passed to `give`."""
    return getattr(_shelf, _last_name())


@torch_compiler.constant_for_dynamo
def _last_name() -> str:
    return str(_thread.name)
