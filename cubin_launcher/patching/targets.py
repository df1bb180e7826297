"""Sending the calls of one function, or of one autograd.Function, to its Patched.

A function object is changed in place, and not replaced. So it is covered wherever a reference to it
is kept, and its identity, signature and pickle stay what they were.
"""

import abc
import inspect
import itertools
import types
from typing import Any

import torch

from ..compat import torch_autograd
from ..pickling import Reduced
from .patched import Patched

_serials = itertools.count()
# By the id of the function or class. They outlast a patch, so that the next one has their plans.
_targets: dict[int, "Target"] = {}


class Target(abc.ABC):
    patched: Patched
    _patches = 0  # How many cover it now.

    def cover(self) -> None:
        self._patches += 1
        if self._patches == 1:
            self.patched.switch(True)
            self._install()

    def uncover(self) -> None:
        self._patches -= 1
        if self._patches == 0:
            self.patched.switch(False)
            self._remove()

    @abc.abstractmethod
    def is_current(self) -> bool:
        """Whether nothing else, such as a reloader, has changed the code since."""

    @abc.abstractmethod
    def _install(self) -> None: ...

    @abc.abstractmethod
    def _remove(self) -> None: ...


def target_of(value: Any) -> Target | None:
    """Returns None for a class whose `apply` is no class method."""
    if id(value) not in _targets or not _targets[id(value)].is_current():
        if not isinstance(value, type):
            _targets[id(value)] = _FunctionTarget(value)
        elif (apply := _plain_apply(value)) is not None:
            _targets[id(value)] = _ApplyTarget(value, apply)
        else:
            return None
    return _targets[id(value)]


def _name_of(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


class _FunctionTarget(Target):
    def __init__(self, function: types.FunctionType) -> None:
        self._function, self._own_code = function, function.__code__
        plain = types.FunctionType(
            self._own_code, function.__globals__, None, None, function.__closure__
        )
        plain.__name__, plain.__qualname__ = function.__name__, function.__qualname__
        plain.__module__ = function.__module__
        vars(plain).update(vars(function))
        self.patched = Patched(plain, _name_of(function))
        # A constant of the code would need no global, but torch.compile takes only literals there.
        name = f"_cubin_launcher_{next(_serials)}"
        function.__globals__[name] = self.patched
        self._forwarding_code = _forwarding_to(name, self._own_code)

    def is_current(self) -> bool:
        return any(self._function.__code__ is c for c in (self._own_code, self._forwarding_code))

    def _install(self) -> None:
        self._function.__code__ = self._forwarding_code

    def _remove(self) -> None:
        if self.is_current():
            self._function.__code__ = self._own_code


def _forwarding_to(name: str, code: types.CodeType) -> types.CodeType:
    """Returns code with the same parameters, cells and place that only calls the global `name`."""
    named = code.co_argcount + code.co_kwonlyargcount
    has_args, has_kwargs = (
        bool(code.co_flags & f) for f in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)
    )
    positional = [f"p{index}" for index in range(code.co_argcount)]
    keywords = {code.co_varnames[index]: f"p{index}" for index in range(code.co_argcount, named)}
    rest, more = ["*args"] * has_args, ["**kwargs"] * has_kwargs
    declared = [*positional, *(rest or ["*"] * bool(keywords)), *keywords.values(), *more]
    passed = [
        *positional,
        *rest,
        *(f"**{{{key!r}: {value}}}" for key, value in keywords.items()),
        *more,
    ]
    cells = ", ".join(f"c{index}" for index in range(len(code.co_freevars)))
    source = (
        f"def outer({cells}):\n"
        f"  def inner({', '.join(declared)}): return {name}({', '.join(passed)}); [{cells}]"
    )
    made = compile(source, code.co_filename, "exec")
    for _ in ("outer", "inner"):
        made = next(constant for constant in made.co_consts if inspect.iscode(constant))
    same = ("co_name", "co_qualname", "co_firstlineno", "co_freevars", "co_posonlyargcount")
    return made.replace(
        co_varnames=code.co_varnames[: named + has_args + has_kwargs],
        **{field: getattr(code, field) for field in same if hasattr(code, field)},
    )


class _PatchedApply(classmethod):  # type: ignore[type-arg]
    """It serves one class alone. A subclass may inherit another `apply` from a later base."""

    def __init__(self, patched: Patched, kind: type) -> None:
        super().__init__(patched)
        self.own, self._bound = vars(kind).get("apply"), types.MethodType(patched, kind)

    def __get__(self, instance: object, owner: Any = None) -> Any:
        if owner is (kind := self._bound.__self__):
            return self._bound
        return self.own.__get__(instance, owner) if self.own else super(kind, owner).apply  # type: ignore[arg-type]

    def __reduce__(self) -> Reduced:
        """A class that is pickled by value gets the plain method."""
        return classmethod, (self.__func__,)


def _plain_apply(kind: type) -> Any:
    """Returns a function that takes the class and the arguments of its `apply`."""
    found = (vars(base).get("apply") for base in kind.__mro__)
    apply = next(filter(None, (x.own if isinstance(x, _PatchedApply) else x for x in found)))
    if isinstance(apply, types.ClassMethodDescriptorType):
        return torch_autograd.apply_for_real
    return apply.__func__ if isinstance(apply, classmethod) else None


class _ApplyTarget(Target):
    def __init__(self, kind: Any, apply: Any) -> None:
        self._kind, self._own = kind, vars(kind).get("apply")
        self.patched = Patched(apply, f"{_name_of(kind)}.apply")
        self.patched.__name__ = "apply"  # A bound method is pickled by this name.
        self._method = _PatchedApply(self.patched, kind)

    def is_current(self) -> bool:
        return any(vars(self._kind).get("apply") is each for each in (self._own, self._method))

    def _install(self) -> None:
        type.__setattr__(self._kind, "apply", self._method)  # A metaclass may forbid the usual way.

    def _remove(self) -> None:
        if not self.is_current():
            return
        if self._own is None:
            type.__delattr__(self._kind, "apply")
        else:
            type.__setattr__(self._kind, "apply", self._own)

    def rebound(self, method: Any) -> object:
        """Returns the same call as `method`, through the Patched only while that is on."""
        plain = self.patched._wrapper
        is_native = plain is torch_autograd.apply_for_real
        is_same_native = is_native and torch_autograd.is_native_apply(method)
        function = plain if is_same_native else getattr(method, "__func__", None)
        if function is not plain and function is not self.patched:
            return method
        if is_native and not self._patches:
            return super(torch.autograd.Function, self._kind).apply  # type: ignore[misc]
        return types.MethodType(self.patched if self._patches else plain, self._kind)


def bind_applies_again(module: types.ModuleType) -> None:
    """Brings up to date each global such as `rms_norm = RMSNormFunction.apply`."""
    for name, value in [*vars(module).items()]:
        is_bound = type(value) in (types.MethodType, types.BuiltinFunctionType)
        if is_bound and isinstance(target := _targets.get(id(value.__self__)), _ApplyTarget):
            vars(module)[name] = target.rebound(value)
