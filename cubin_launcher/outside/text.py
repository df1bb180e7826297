"""Rules for making text, which pin nothing until the text is used for more than logging."""

import string
import types
from collections.abc import Callable, Sequence
from typing import Any

from ..symbolic.numbers import Symbolic
from . import handover, logged
from .kinds import container_base, is_a, is_plain, type_of
from .logged import Reading, Text, fixed
from .state import State

_CONVERSIONS = (None, str, repr, ascii)


def operand(state: State, value: Any) -> Any:
    """Returns a value that is to be formatted, with copies of the outside containers in it."""
    if type_of(value) is tuple:
        return tuple(operand(state, item) for item in value)
    has_text = any(is_a(leaf, Text) for leaf in logged.leaves(value)) and not state.find(value)
    return value if has_text else handover.opened(state, value)


def can_wait(state: State, operands: Sequence[object]) -> bool:
    """Whether something in the operands is symbolic, and formatting them runs no user's code."""
    others = [leaf for leaf in logged.leaves(tuple(operands)) if not is_plain(leaf)]
    is_symbolic = (is_a(x, (Symbolic, Text, Reading)) or state.tracer.is_traced(x) for x in others)
    return bool(others) and all(is_symbolic)


def has_tensor(state: State, operands: Sequence[object]) -> bool:
    return any(map(state.tracer.is_traced, logged.leaves(tuple(operands))))


def formatted(state: State, function: Callable[..., Any], *args: Any) -> Any:
    """Does `function(*args)`, which makes text."""
    given = operand(state, args)
    if state.real and has_tensor(state, given):
        return state.real.call(function, given, {})
    return (
        Text.of(function, given) if can_wait(state, given) else state.run(function, *fixed(given))
    )


def format_converted(conversion: int, value: object, spec: str = "") -> str:
    """Formats a field of an f-string. `conversion` is Python's number for !s, !r or !a."""
    convert = _CONVERSIONS[conversion]
    return format(convert(value) if convert else value, spec)


def concatenated(*parts: str) -> str:
    return "".join(parts)


def _formatting(function: Callable[..., Any]) -> Callable[..., object]:
    return lambda state, *args, **kwargs: (
        formatted(state, function, *args) if args and not kwargs else NotImplemented
    )


def _format_with(template: str, args: tuple[object, ...], kwargs: dict[str, object]) -> str:
    return str.format(template, *args, **kwargs)


def _format_fields(state: State, template: str, /, *args: object, **kwargs: object) -> object:
    fields = (field or "" for _, field, _, _ in string.Formatter().parse(template))
    if any("." in field or "[" in field for field in fields):  # Native code follows such a path.
        return _format_with(*handover.guard_all(state, (template, args, kwargs)))
    return formatted(state, _format_with, template, args, kwargs)


def _join(state: State, separator: str, parts: object) -> object:
    if container_base(parts) or is_a(parts, (types.GeneratorType, map)):
        return formatted(state, str.join, separator, state.call(tuple, parts))
    return NotImplemented


# These have the form of those in builtin_rules.py.
RULES: dict[object, Callable[..., Any]] = {
    str.format: _format_fields,
    str.format_map: lambda state, *args: str.format_map(*handover.guard_all(state, args)),
    str.join: _join,
    **{function: _formatting(function) for function in (str, repr, ascii, format)},
}
