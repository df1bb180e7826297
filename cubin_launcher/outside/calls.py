"""Deciding what to call in the place of each callable that a wrapper calls."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from ..compat import torch_api, triton_api
from . import attributes, contents, handover, kinds, logged, natives, release, stores, trust
from .identity import Forwarding
from .interfaces import RealCalls
from .kinds import is_a, type_of
from .state import State
from .trust import Trust

# These look at the frame that calls them, or run code that is observed by itself.
_LEFT_ALONE = (super, globals, eval, exec, compile, __import__, __build_class__)
_RUN_NATIVELY = (Trust.PURE, Trust.THREADS, Trust.LOGGING, Trust.SYSTEM)


class CallingState(State):
    def run(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        return function(*args, **kwargs)

    def call(self, function: Any, /, *args: object, **kwargs: object) -> Any:
        if not trust.only_emits(function, kwargs.values()):
            if (resolved := self.resolve(function)) is function and trust.reads_text_unseen(
                function
            ):
                args, kwargs = logged.with_fixed_text((args, kwargs))
            return self.run(resolved, *args, **kwargs)
        self.is_ignoring_call = True
        try:
            return function(*logged.for_logging(args), **logged.for_logging(kwargs))
        finally:
            self.is_ignoring_call = False

    def hand_over(self, value: object, receiver: str) -> Any:
        return handover.hand_over(self, value, receiver)

    def keep_for_this_call(self, value: object) -> object:
        return release.keep_for_this_call(self, value)

    def resolve(self, function: Any, is_discarded: bool = False) -> Any:
        kind = type_of(function)
        if self.real and self.is_finishing and triton_api.is_of_compiled_kernel(function):
            return functools.partial(self._call_helper, self.real, function)
        if kind is types.FunctionType:
            return self._resolve_function(function, is_discarded)
        if kind is types.MethodType:
            inner, owner = (attributes.load(self, function, n) for n in ("__func__", "__self__"))
            resolved = self.resolve(inner, is_discarded)
            is_same = resolved is function.__func__ and owner is function.__self__
            return function if is_same else types.MethodType(resolved, owner)
        if issubclass(kind, Forwarding):
            return self.resolve(attributes.load(self, function, "_wrapper"), is_discarded)
        if any(function is builtin for builtin in _LEFT_ALONE) or not callable(function):
            return function
        if issubclass(kind, functools.partial) and kinds.is_native(kind, "__call__"):
            return self._resolve_partial(function)
        if (real := self.real) and function is weakref.finalize:  # It keeps a registry of its own.
            return lambda *args, **kwargs: real.call(function, args, kwargs)
        if trust.is_ours(function) or kind is logged.Reading:
            return function

        method = attributes.class_attribute(self, kind, "__call__")
        if type_of(method) is types.FunctionType:
            return function if trust.of(function) not in _RUN_NATIVELY else self._native(function)
        if is_a(method, (Forwarding, staticmethod, classmethod, functools.partialmethod)):
            return self.resolve(attributes.load(self, function, "__call__"), is_discarded)
        # Python does not export the second class, in which pybind11 wraps its methods.
        if issubclass(kind, staticmethod) or kind.__name__ == "instancemethod":
            return self.resolve(attributes.load(self, function, "__func__"), is_discarded)
        if issubclass(kind, type) and trust.of(function) is Trust.USERS:
            attributes.class_attribute(self, function, "__new__")
            if hasattr(function, "_field_defaults"):  # A named tuple's __new__ is not observed.
                handover.opened(self, attributes.load(self, function, "_field_defaults"))
        is_python_class = issubclass(kind, type) and kinds.native_base(function) is object
        if is_python_class and trust.of(function) not in _RUN_NATIVELY:
            attributes.class_attribute(self, function, "__init__")
            return function
        if issubclass(kind, types.BuiltinFunctionType):
            if function.__module__ == "sys" and function.__name__ == "_getframe":
                return function
            self.find(function.__self__)
        return self._native(function, is_discarded)

    def _native(self, function: object, is_discarded: bool = False) -> Callable[..., object]:
        return functools.partial(natives.call_native, self, function, is_discarded)

    def _resolve_function(self, function: Any, is_discarded: bool) -> Any:
        if self.real and (self.real.takes_whole(function) or torch_api.controls_gpu(function)):
            return functools.partial(self._call_helper, self.real, function)
        if self.real and self.real.enters_really and function.__name__ in ("__enter__", "__exit__"):
            return functools.partial(self._use_manager, self.real, function)
        if torch_api.is_compiled(function):
            return self.resolve(attributes.load(self, function, torch_api.UNCOMPILED), is_discarded)
        if function is triton_api.SET_ALLOCATOR:  # A plan has its own scratch memory.
            return lambda allocator: function(allocator)
        if self.real and trust.of(function) is Trust.LIBRARY:
            self._adopt_defaults(function)
        is_generator = function.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
        if self.real and is_generator and trust.of(function) in trust.OBSERVED:
            return functools.partial(self._make_generator, function)
        is_native, self.calling = trust.of(function) in _RUN_NATIVELY, function
        return self._native(function, is_discarded) if is_native else function

    def _adopt_defaults(self, function: types.FunctionType) -> None:
        """A default such as a collective's `op` comes by no read, and would look newly made."""
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if not stores.is_early(self, value) and stores.is_opaque(self, value):
                self.adopt(value)

    def _make_generator(self, function: Any, /, *args: Any, **kwargs: Any) -> object:
        self.generators.add(made := function(*args, **kwargs))
        return made

    def _call_helper(self, real: RealCalls, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Really calls a helper, unless it is given something that only the trace can advance."""
        given = logged.leaves((args, kwargs))
        if any(handover.is_native_iterator(value) and not self.find(value) for value in given):
            self.calling = function
            return self.run(function, *args, **kwargs)
        return real.call(function, args, kwargs)

    def _use_manager(self, real: RealCalls, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and torch_api.is_mode(type_of(args[0])):
            return real.call(method, args, kwargs)
        is_native = trust.of(method) in _RUN_NATIVELY
        return self.run(self._native(method) if is_native else method, *args, **kwargs)

    def _resolve_partial(self, partial: object) -> Callable[..., object]:
        function, bound, keywords = (
            attributes.load(self, partial, name) for name in ("func", "args", "keywords")
        )
        if known := self.find(keywords):
            keywords = contents.whole(self, known) if contents.truth(self, known) else {}
        return lambda *args, **kwargs: self.call(function, *bound, *args, **keywords | kwargs)
