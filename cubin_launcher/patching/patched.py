"""What a patched function's calls go to."""

import functools
import operator
from collections.abc import Callable

import torch

from ..callables.function import Function
from ..callables.lessons import reason_of
from ..callables.options import Options, jit_mode
from ..errors import Error
from ..outside.identity import Forwarding
from ..pickling import Reduced
from ..shim.loader import native


class Patched(Forwarding):
    """Calls a lenient jit function while a patch covers it, and otherwise the plain one."""

    without_shim: str | None = None  # Why the shim could not be built, which is not tried again.

    __name__: str
    _mode: str | None = None  # The one in which `function` was made.

    def __init__(self, wrapper: Callable[..., object], name: str) -> None:
        functools.update_wrapper(self, wrapper, updated=())
        self.name = name
        self._wrapper = self._entry = wrapper  # The shim calls `_entry`.

    def switch(self, is_on: bool) -> None:
        if is_on and (mode := jit_mode()) != self._mode:
            self.function: Function[..., object] = Function(
                self._wrapper, Options(is_lenient=True), self.name
            )
            self._mode = mode
        self._entry = self.function if is_on else self._wrapper

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() or not _has_shim():
            return self._wrapper(*args, **kwargs)
        return self._entry(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """So an `apply` that was bound before the patch is still the class's to torch.compile."""
        return other is self or other is self._wrapper

    def __hash__(self) -> int:
        return hash(self._wrapper)

    def __reduce__(self) -> Reduced:
        """Only a pickler that sends code by value gets here, and it is to send the plain code."""
        return operator.itemgetter(0), ((self._wrapper,),)


def _has_shim() -> bool:
    if Patched.without_shim is None:
        try:
            native().call_through_entry(Patched)  # Later calls skip Python.
        except Error as error:
            Patched.without_shim = reason_of(error)
    return Patched.without_shim is None
