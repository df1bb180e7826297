"""Values that cost no guard for as long as they reach nothing but print, logging and warnings."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..symbolic.numbers import Symbolic, peek, pin
from ..symbolic.scope import Scope, active_scope, refuse, refuse_if_returning
from .kinds import are_same, container_base, is_a, items_of, like, type_of


class Deferred:
    """The base of a stand-in for an object into which symbolic numbers are yet to be written."""

    __slots__ = ()

    def fixed(self) -> Any:
        """Pins those numbers, and returns the real object."""
        raise NotImplementedError

    def real_operand(self, value: object) -> object:
        """Returns what an operator of the real object is to get for `value`."""
        raise NotImplementedError

    def changing_parts(self) -> tuple[object, ...]:
        """Returns the objects that hold what the wrapper can write into it."""
        return ()


def _on_real(name: str) -> Callable[..., object]:
    def method(deferred: Deferred, *others: object) -> object:
        own = getattr(deferred.fixed(), f"__{name}__", None)
        if own is None and name not in _BINARY:
            raise TypeError(f"{deferred.__class__.__name__!r} object has no __{name}__")
        return own(*map(deferred.real_operand, others)) if own else NotImplemented

    return method


_ARITHMETIC = {"add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"}
_ARITHMETIC |= {"and", "or", "xor", "lshift", "rshift"}
_BINARY = {side + name for name in _ARITHMETIC for side in ("", "r", "i")}
_BINARY |= {"eq", "ne", "lt", "le", "gt", "ge"}
_OTHERS = {"neg", "pos", "abs", "invert", "int", "float", "index", "len", "getitem", "setitem"}
_OTHERS |= {"repr", "str", "format", "reduce_ex"}
for _name in (*_BINARY, *_OTHERS):
    setattr(Deferred, f"__{_name}__", _on_real(_name))


class Text(str):
    """A string that is `function(*operands)`. Any use but logging it pins those operands."""

    function: Callable[..., object]
    operands: tuple[object, ...]
    _fix: Callable[[], object] | None
    _scope: Scope | None

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        operands: Sequence[object],
        fix: Callable[[], object] | None = None,
    ) -> Text:
        """`fix`, if it is given, makes the text hold for every call."""
        text = cls(function(*map(for_logging, operands)))
        text.function, text._fix, text._scope = function, fix, active_scope()
        text.operands = _copied(tuple(operands), lambda leaf: leaf)
        return text

    def fixed(self) -> str:
        if self._scope is not None and self._scope.latest.is_tracing:
            with self._scope.latest.entered():
                (self._fix or (lambda: _copied(self.operands, _fixed_leaf)))()
        return str.__str__(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str

    def __add__(self, other: object) -> str:
        return Text.of(operator.add, (self, other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: object) -> str:
        return Text.of(operator.add, (other, self)) if isinstance(other, str) else NotImplemented

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[str]]:
        return str, (self.fixed(),)


# These give text again, and cannot fail because of what the text is.
_ONLY_RESHAPING = {"upper", "lower", "title", "strip", "lstrip", "rstrip", "replace", "zfill"}
_ONLY_RESHAPING |= {"ljust", "rjust", "center"}


def _using_text(name: str) -> Callable[..., object]:
    def method(text: Text, *args: object, **kwargs: object) -> object:
        if name in _ONLY_RESHAPING and not kwargs:
            return Text.of(getattr(str, name), (text, *args))
        return getattr(fixed(text), name)(*map(fixed, args), **kwargs)

    return method


for _name, _value in vars(str).items():
    if callable(_value) and _name not in (*vars(Text), "__new__", "__getattribute__"):
        setattr(Text, _name, _using_text(_name))


class Reading:
    """What a clock said, or something computed from that. It can only be logged or stored."""

    __slots__ = ("_origin", "_source", "_value")

    def __init__(self, value: object, source: str, origin: object) -> None:
        """`origin` is the access that reads the clock, or else (function, args, kwargs)."""
        self._value, self._source, self._origin = value, source, origin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def _used(self) -> Any:
        if getattr(active_scope(), "serves_one_call", False):
            return self._value
        raise refuse(
            f"the time from {self._source} is used, and a plan would keep it",
            "only log or store it, or read the clock outside the jitted function and pass the time",
        )

    def __getattr__(self, name: str) -> Reading:
        return computed_from_clock(getattr, self, name)

    @classmethod
    def __torch_function__(cls, _: object, __: object, args: Any = (), kwargs: Any = None) -> None:
        fixed((args, kwargs))


def computed_from_clock(function: Callable[..., Any], *args: object, **kwargs: object) -> Reading:
    source = next(leaf for leaf in leaves((args, kwargs)) if type_of(leaf) is Reading)._source
    value = function(*for_logging(args), **for_logging(kwargs))
    return Reading(value, source, (function, *_copied((args, kwargs), lambda leaf: leaf)))


def _computing(name: str, *, reflected: bool = False) -> Callable[..., object]:
    builtins = {"round": round, "divmod": divmod, "call": lambda f, *a, **k: f(*a, **k)}
    function: Any = builtins.get(name) or getattr(operator, name)
    return lambda *args, **kwargs: computed_from_clock(
        function, *(args[::-1] if reflected else args), **kwargs
    )


def _using(name: str) -> Callable[..., object]:
    def method(reading: Reading, *others: object) -> object:
        return getattr(reading._used(), f"__{name}__")(*map(fixed, others))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod"):
    setattr(Reading, f"__{_name}__", _computing(_name))
    setattr(Reading, f"__r{_name}__", _computing(_name, reflected=True))
for _name in ("neg", "pos", "abs", "round", "call", "getitem"):
    setattr(Reading, f"__{_name}__", _computing(_name))
for _name in ("bool", "hash", "index", "int", "float", "eq", "ne", "lt", "le", "gt", "ge", "iter"):
    setattr(Reading, f"__{_name}__", _using(_name))
for _name in ("repr", "str", "format", "len", "and", "rand", "xor", "rxor", "rshift"):
    setattr(Reading, f"__{_name}__", _using(_name))


def _is_opened(value: object) -> bool:
    return type_of(value) in (list, dict) or is_a(value, tuple)


def leaves(value: object, seen: set[int] | None = None) -> list[Any]:
    """Returns what is in nested tuples, lists and dicts."""
    if not _is_opened(value):
        return [value]
    if id(value) in (seen := seen or set()):
        return []
    seen.add(id(value))
    return [leaf for item in items_of(value) for leaf in leaves(item, seen)]


def _copied(value: object, convert: Callable[[Any], object], within: tuple[int, ...] = ()) -> Any:
    if not _is_opened(value):
        return convert(value)
    if id(value) in within:
        return value
    before = items_of(value)
    items = [_copied(item, convert, (*within, id(value))) for item in before]
    is_unchanged = container_base(value) is tuple and are_same(before, items)
    return value if is_unchanged else like(value, items)


def _logged_leaf(value: Any) -> object:
    kind = type_of(value)
    if kind is Text:
        return str.__str__(value)
    return value._value if kind is Reading else peek(value) if is_a(value, Symbolic) else value


def _fixed_leaf(value: Any) -> object:
    if is_a(value, torch.Tensor):
        refuse_if_returning(
            "a tensor is turned into text, which reads its data", "only log that text"
        )
    return (
        pin(fixed(value)) if type_of(value) in (Text, Reading) or is_a(value, Symbolic) else value
    )


def for_logging(value: object) -> Any:
    """Returns `value` with this call's plain numbers and text in it, and records no guard."""
    return _copied(value, _logged_leaf)


def with_fixed_text(value: Any) -> Any:
    """Returns `value` with each Text as a plain string."""
    has_text = any(type_of(leaf) is Text for leaf in leaves(value))
    return _copied(value, lambda x: x.fixed() if type_of(x) is Text else x) if has_text else value


def fixed(value: Any) -> Any:
    """Does as `with_fixed_text`, and refuses the reading of a clock."""
    kind = type_of(value)
    if kind is Reading:
        return value._used()
    if kind is Text:
        return value.fixed()
    is_affected = _is_opened(value) and any(type_of(x) in (Text, Reading) for x in leaves(value))
    return _copied(value, fixed) if is_affected else value
