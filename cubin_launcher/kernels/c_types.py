"""The C++ types of a kernel's parameters, and which dtypes they stand for."""

import ctypes
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from .. import dtypes

_SPELLINGS = {
    "bool": "bool",
    "int8": "char, signed char, int8_t",
    "uint8": "unsigned char, uint8_t",
    "int16": "short, int16_t",
    "uint16": "unsigned short, uint16_t, char16_t",
    "int32": "int, int32_t",
    "uint32": "unsigned, unsigned int, uint32_t, char32_t",
    "int64": "long, long long, int64_t, ptrdiff_t, intptr_t",
    "uint64": "unsigned long, unsigned long long, uint64_t, size_t, uintptr_t",
    "float16": "__half, half",
    "bfloat16": "__nv_bfloat16, nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
}
_SCALARS = {
    spelling: dtypes.BY_NAME[name]
    for name, spellings in _SPELLINGS.items()
    for spelling in spellings.split(", ")
}
_VECTOR = re.compile(
    r"(u?)(char|short|int|long|longlong|float|double|half|__half|__nv_bfloat16)([1-4])"
)


@dataclass(frozen=True)
class CType:
    element: str  # The type itself, or what a pointer points to, without qualifiers.
    is_pointer: bool
    is_const: bool  # This and `alignment` describe what a pointer points to.
    alignment: int

    @property
    def scalar(self) -> dtypes.DType | None:
        """The dtype of `element`, or None if that is a struct, a vector or void."""
        return _SCALARS.get(self.element)

    @property
    def tensor_dtypes(self) -> tuple[str, ...] | None:
        """The dtypes that this pointer takes; None if its type does not say, and it takes any."""
        if self.element.endswith("*"):
            return ("int64", "uint64")
        if self.element == "char":
            return ("int8", "uint8")
        if self.scalar is not None:
            return (self.scalar.name,)
        lane = _vector_lane(self.element)
        if lane is None or lane.name.startswith(("int", "uint")):
            return None  # int4 and its kin are the usual way to move 16 bytes of anything.
        pair = {"float2": ("complex64",), "double2": ("complex128",)}.get(self.element, ())
        return (lane.name, *pair)

    def __str__(self) -> str:
        return f"{'const ' * self.is_const}{self.element}{'*' * self.is_pointer}"


def _vector_lane(element: str) -> dtypes.DType | None:
    match = _VECTOR.fullmatch(element)
    return match and _SCALARS.get("unsigned " * bool(match[1]) + match[2].replace("glong", "g"))


def size_of(element: str) -> int | None:
    if lane := _vector_lane(element):
        return lane.itemsize * int(element[-1])
    return _SCALARS[element].itemsize if element in _SCALARS else None


def parse_declaration(declaration: str) -> tuple[CType, str | None] | None:
    """The type and name in "const float* x". None if the type is not one that is known here."""
    words = re.findall(r"[\w:]+|\S", declaration)
    words = [word.removeprefix("std::") for word in words if "restrict" not in word]
    depth = words.count("*")
    split = words.index("*") if depth else len(words)
    base = [word for word in words[:split] if word not in ("const", "volatile")]
    names = [word for word in words[split:] if word not in ("*", "const")]

    def is_known(type_words: list[str]) -> bool:
        text = " ".join(type_words)
        is_struct = len(type_words) == 2 and type_words[0] == "struct"
        return is_struct or size_of(text) is not None or (text == "void" and depth > 0)

    if not depth and not is_known(base):
        base, names = base[:-1], base[-1:]
    if not is_known(base) or len(names) > 1 or not all(map(str.isidentifier, names)):
        return None
    if names and names[0] in _SCALARS:  # "long double" is no long named double.
        return None
    element = " ".join(base) + "*" * (depth - 1)
    size = 8 if depth > 1 else size_of(element) or 1
    is_const = depth == 1 and "const" in words[:split]
    return CType(element, depth > 0, is_const, min(size & -size, 16)), names[0] if names else None


@functools.cache
def _demangler() -> Callable[..., int | None]:
    function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    return function


def demangle(symbol: str) -> str:
    pointer = symbol.startswith("_Z") and _demangler()(symbol.encode(), None, None, None)
    if not pointer:
        return symbol
    text = ctypes.string_at(pointer).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(pointer))
    return text
