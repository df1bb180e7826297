"""cl.jit of a torch module: one that shares its state, and whose calls go to a jit function."""

import copy
import functools
import types
import weakref
from typing import Any

import torch

from ..outside.identity import Forwarding
from ..shim.loader import native


class JitModule(Forwarding):
    """Comes before the module's own class in a class that is made for it.

    An instance has the very __dict__ of the module that it wraps. So the two have the same
    parameters, hooks and mode, and `.to()` or `.eval()` on either changes both.
    """

    __slots__ = ()
    _entry: Any  # The jit function. The shim calls it by this name.
    _wrapper: torch.nn.Module
    _module: torch.nn.Module  # The same, even once a new class has replaced `_wrapper`.

    def __init_subclass__(cls) -> None:
        """Hides the class from the module's own hook, which may register it or want keywords."""

    def __new__(cls, /, *args: object, **kwargs: object) -> Any:
        """A module that makes another of its own class, as a slice does, gets a plain one."""
        plain = next(base for base in cls.__mro__ if not issubclass(base, Forwarding))
        return plain(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> torch.nn.Module:
        return self._wrapper._replicate_for_data_parallel()

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if not torch.compiler.is_dynamo_compiling():
            native().call_through_entry(type(self))  # Later calls skip this frame.
        return self._entry(*args, **kwargs)

    @property
    def trace_count(self) -> int:
        return self._entry.trace_count

    @property
    def ffi(self) -> object:
        return self._entry.ffi

    def explain(self) -> str:
        return self._entry.explain()

    def compile(self, /, *args: object, **kwargs: object) -> object:
        """A jit function's `compile`, which takes the place of torch's."""
        return self._entry.compile(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "__class__":
            # Torch adds a parametrization as a subclass, which the wrapped module would not have.
            call = functools.partial(super().__call__)  # type: ignore[misc]
            object.__setattr__(self, "_entry", self._entry._for(call))
            object.__setattr__(self, "_wrapper", call)

    def __eq__(self, other: object) -> bool:
        """Torch keeps some of a module's state, such as FSDP's, in tables that it is a key of."""
        return other is self or other is self._module

    def __hash__(self) -> int:
        return hash(self._module)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._entry.__reduce__()

    def __copy__(self) -> "JitModule":
        return jit_module(self._entry._for(copy.copy(self._wrapper)))

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        function = copy.deepcopy(self._entry, memo)
        # The module may refer back to this object, which has then been copied meanwhile.
        return memo[id(self)] if id(self) in memo else jit_module(function)


def _freeze(module: JitModule) -> None:
    module._entry.freeze()


# By the id of a module's class, which the class that is made for it keeps alive.
_classes = weakref.WeakValueDictionary[int, type]()


def jit_module(function: Any) -> JitModule:
    """Takes the jit function of a module."""
    module, base = function._wrapper, type(function._wrapper)
    if (kind := _classes.get(id(base))) is None:
        names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        members = {**names, "__slots__": ("_entry", "_wrapper", "_module")}
        if not hasattr(base, "freeze"):  # Many models have one that is about their gradients.
            members["freeze"] = _freeze
        kind = _classes[id(base)] = types.new_class(
            base.__name__, (JitModule, base), {}, lambda body: body.update(members)
        )
    made: JitModule = object.__new__(kind)
    slots = {"_entry": function, "_wrapper": module, "_module": module}
    for name, value in {"__dict__": vars(module), **slots}.items():
        object.__setattr__(made, name, value)
    return made
