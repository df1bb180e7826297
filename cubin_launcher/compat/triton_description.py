"""What Triton's front end can reach from a kernel and its constexprs, as plain data.

Running the front end takes milliseconds, and a wrapper may launch one kernel a thousand times.
Within a process, two complete descriptions that are equal give the same IR, so it need only run
for the first. No stored CUBIN is keyed by a description.
"""

import ast
import dataclasses
import enum
import functools
import inspect
import os
import struct
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import JITCallable, JITFunction

_TRITON_FOLDER = os.path.dirname(triton.__file__) + os.sep
_ABSENT = object()


def is_tritons(function: object) -> bool:
    """Whether the function's code is in Triton's package, whatever functools.wraps claims."""
    code = getattr(inspect.unwrap(function, stop=_is_foreign), "__code__", None)  # type: ignore[arg-type]
    return code is not None and code.co_filename.startswith(_TRITON_FOLDER)


def _is_foreign(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and not code.co_filename.startswith(_TRITON_FOLDER)


class Description:
    """`values` tells what is computed, and `places` where each function was written.

    It is not complete if the front end could run the user's own Python, such as a
    constexpr_function or an object's methods, because that may read anything.
    """

    def __init__(self, *roots: object) -> None:
        self.is_complete = True
        self.places: list[tuple[str, int, str]] = []
        self._numbers: dict[int, int] = {}
        self.values = self._describe(roots)

    def _describe(self, value: Any) -> Hashable:
        kind = type(value)
        if value is None or kind in (bool, int, str, bytes):
            return repr(value)
        if kind is float:
            return struct.pack("d", value)  # Tells NaNs and zeros apart.
        if kind in (tuple, list) or _is_plain_named_tuple(kind):
            return kind.__name__, getattr(kind, "_fields", ()), *map(self._describe, value)
        if kind is dict:
            return "dict", *map(self._describe, value.items())
        if name := _name_in_triton(value):
            return name, getattr(value, "src", None)
        if isinstance(value, JITFunction):
            return self._describe_function(value)
        if name := _name_in_triton(kind):
            if kind is tl.constexpr:
                return name, self._describe(value.value)
            if kind is tl.tuple:
                return name, self._describe([value.type.fields, value.values])
            if isinstance(value, (tl.dtype, enum.Enum)) or hasattr(kind, "__members__"):
                return name, repr(value)
            if dataclasses.is_dataclass(value):  # Gluon's layouts.
                return name, self._describe(vars(value))
        self.is_complete = False
        return "object", kind.__qualname__

    def _describe_function(self, function: JITFunction) -> Hashable:
        if id(function) in self._numbers:
            return "function", self._numbers[id(function)]
        self._numbers[id(function)] = len(self._numbers)
        code, reached = function.fn.__code__, []
        file = getattr(function, "file_name", code.co_filename)  # Triton 3.6 has only the latter.
        self.places.append((file, function.starting_line_number, "".join(function.raw_src)))
        cells = dict(zip(code.co_freevars, function.fn.__closure__ or (), strict=True))
        for name, *attributes in _dotted_names(function.src):
            if name in function.arg_names:
                continue
            value = _contents(cells[name]) if name in cells else function.__globals__.get(name)
            # Triton reads the global of a local's name until the local is first assigned.
            is_code = callable(value) or type(value) in (tl.constexpr, types.ModuleType)
            if value is None or (name in code.co_varnames and not is_code):
                continue
            reached.append((name, *attributes, self._follow(value, attributes)))
        added = {name: vars(function)[name] for name in vars(function).keys() - _usual_attributes()}
        return (
            self._describe(type(function)),
            function.src,
            self._describe([function.__name__, function._fn_name, function.noinline]),
            self._describe([function._repr, sorted(added.items())]),
            self._describe([p.default for p in function.params if p.has_default]),
            *reached,
        )

    def _follow(self, value: object, attributes: list[str]) -> Hashable:
        """Describes `value`, or if it is a module, only the attribute that is taken from it."""
        for attribute in attributes:
            if type(value) is not types.ModuleType or "__getattr__" in vars(value):
                break
            value = vars(value).get(attribute, _ABSENT)
        return "absent" if value is _ABSENT else self._describe(value)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None


def _is_plain_named_tuple(kind: type) -> bool:
    if kind.__bases__ != (tuple,) or not hasattr(kind, "_fields"):
        return False
    return all(name.startswith("_") or name in kind._fields for name in vars(kind))


def _name_in_triton(value: Any) -> str | None:
    """The full name of one of Triton's own functions or classes, whose code its version fixes."""
    function = value.fn if isinstance(value, JITCallable) and hasattr(value, "fn") else value
    if isinstance(function, types.FunctionType):
        if not is_tritons(function):
            return None
    elif not isinstance(value, type):
        return None
    module, name = function.__module__, function.__qualname__
    is_there = module.startswith("triton.") and getattr(sys.modules.get(module), name, 0) is value
    return f"{module}.{name}" if is_there else None


@functools.cache
def _usual_attributes() -> frozenset[str]:
    """The attributes of any jit function, with the one that Gluon's gain at their first launch."""
    return frozenset([*vars(tl.zeros), "ASTSource", "CompiledKernel", "compile", "__wrapped__"])


@functools.lru_cache(maxsize=4096)
def _dotted_names(source: str) -> list[tuple[str, ...]]:
    """Each name that the function's body reads, with the attributes that follow it."""

    def within(node: ast.AST) -> Iterator[tuple[str, ...]]:
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield node.id, *attributes
        for child in ast.iter_child_nodes(node):
            yield from within(child)

    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    return sorted({name for statement in definition.body for name in within(statement)})
