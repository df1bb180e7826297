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
    "uint8": "unsigned char, uint8_t, uchar, char8_t",
    "int16": "short, int16_t",
    "uint16": "unsigned short, uint16_t, ushort, char16_t",
    "int32": "int, int32_t, wchar_t",
    "uint32": "unsigned, unsigned int, uint32_t, uint, char32_t",
    "int64": "long, long long, int64_t, ptrdiff_t, intptr_t, intmax_t, ssize_t",
    "uint64": "unsigned long, unsigned long long, uint64_t, ulong, size_t, uintptr_t, uintmax_t, "
    "cudaTextureObject_t, cudaSurfaceObject_t",
    "float16": "__half, half, nv_half, __nv_half, _Float16",
    "bfloat16": "__nv_bfloat16, nv_bfloat16, __bf16",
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
    r"(u?)(char|short|int|long|longlong|float|double|(?:__|nv_|__nv_)?(?:half|bfloat16))([1-4])"
    r"(?:_(?:16|32)a)?"
)
_ALIASES = {"dim3": "uint3", "cuComplex": "float2", "cuFloatComplex": "float2"}
_ALIASES |= {"cuDoubleComplex": "double2", "CUtensorMap": "CUtensorMap_st"}
TENSOR_MAP = "CUtensorMap_st"

# Classes that hold numbers of one dtype, without their namespaces. The narrow ones also take bytes,
# which is how a framework that lacks their dtype holds them.
_HOLDERS = {
    r"__half2?_raw|half_t|Half": ("float16",),
    r"__nv_bfloat162?_raw|bfloat16_t|BFloat16": ("bfloat16",),
    r"__nv_fp8x[24]_e4m3|float_e4m3_t|Float8_e4m3fn": ("float8_e4m3fn", "uint8"),
    r"__nv_fp8x[24]_e5m2|float_e5m2_t|Float8_e5m2": ("float8_e5m2", "uint8"),
    r"__nv_fp8(x[24])?_e8m0|float_ue8m0_t": ("float8_e8m0fnu", "uint8"),
    r"__nv_fp4(x[24])?_e2m1|float_e2m1_t": ("float4_e2m1fn_x2", "uint8"),
    r"complex<float>": ("complex64", "float32"),
    r"complex<double>": ("complex128", "float64"),
    r"complex<__half>": ("complex32", "float16"),
}
_CONTAINER = re.compile(r"(?:array|Array|atomic)<([^,<>]+)(?:,.*)?>|(.+?) ?(?:\[\d*\])+")
_NAMESPACES = re.compile(r"\b(?:cuda|std|thrust|cutlass|cute|c10|at)::(?:\w+::)*")
_INTEGER_WORDS = ("signed", "unsigned", "short", "long", "int", "char")
_IGNORED_WORDS = re.compile(r"\w*restrict\w*|__grid_constant__|register|typename")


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
        return _dtypes_of(_NAMESPACES.sub("", self.element))

    @property
    def entry(self) -> "CType | None":
        """For a pointer to pointers, the type of those."""
        if not (self.is_pointer and self.element.endswith("*")):
            return None
        words = re.sub(r" (volatile|restrict)\b", "", self.element[:-1]).strip()
        element = words.removesuffix(" const")
        return CType(element, True, element != words, alignment_of(element))

    def __str__(self) -> str:
        return f"{'const ' * self.is_const}{self.element}{'*' * self.is_pointer}"


def _dtypes_of(element: str) -> tuple[str, ...] | None:
    if element.endswith(("*", "* restrict")):
        return ("int64", "uint64")
    if element == "char":
        return ("int8", "uint8")
    if element in _SCALARS:
        return (_SCALARS[element].name,)
    if held := _CONTAINER.fullmatch(element):
        return _dtypes_of((held[1] or held[2]).removesuffix(" const"))
    lane = _vector_lane(element)
    if lane is None:
        return next((own for name, own in _HOLDERS.items() if re.fullmatch(name, element)), None)
    if lane.name.startswith(("int", "uint")):
        return None  # int4 and its kin are the usual way to move 16 bytes of anything.
    pair = {"float2": ("complex64",), "double2": ("complex128",)}.get(element, ())
    return (lane.name, *pair)


def _vector_lane(element: str) -> dtypes.DType | None:
    match = _VECTOR.fullmatch(element)
    return match and _SCALARS.get(
        "unsigned " * bool(match[1]) + match[2].replace("glong", "g long")
    )


def size_of(element: str) -> int | None:
    if element.endswith("*"):
        return 8
    if (match := _VECTOR.fullmatch(element)) and (lane := _vector_lane(element)):
        return lane.itemsize * int(match[3])
    if element in _SCALARS:
        return _SCALARS[element].itemsize
    own = _dtypes_of(element) if element.startswith("complex<") else None
    return dtypes.BY_NAME[own[0]].itemsize if own else {TENSOR_MAP: 128}.get(element)


def alignment_of(element: str) -> int:
    """Returns that of a built-in or a vector type, or else 1."""
    size = size_of(element) or 1
    return min(size & -size, 16)


def parse_declaration(declaration: str) -> tuple[CType, str | None] | None:
    """The type and name in "const float* x". None if the type is not one that is known here."""
    text, extents = re.subn(r"\s*\[[^\]]*\]", "", _NAMESPACES.sub("", declaration))
    text = re.sub(r"\s*<\s*(\w+)\s*>", r"<\1>", text)
    words = [w for w in re.findall(r"[\w:]+(?:<\w+>)?|\S", text) if not _IGNORED_WORDS.fullmatch(w)]
    words = [word.removeprefix("::") for word in words if word not in ("(", ")", "volatile")]
    depth = words.count("*") or min(extents, 1)
    split = words.index("*") if "*" in words else len(words)
    base = [word for word in words[:split] if word != "const"]
    names = [word for word in words[split:] if word not in ("*", "const")]
    if "*" in words and extents and "(" not in text:  # An array of pointers.
        depth += 1
    if "*" not in words and _element_of(base, depth) is None:
        base, names = base[:-1], base[-1:]
    element = _element_of(base, depth)
    if element is None or len(names) > 1 or not all(map(str.isidentifier, names)):
        return None
    if names and names[0] in _SCALARS:  # "long double" is no long named double.
        return None
    is_const = depth > 0 and "const" in words[:split]
    if depth > 1:
        element, is_const = (
            element + " const" * is_const + "*" * (depth - 1),
            "const" in words[split:],
        )
    return CType(element, depth > 0, is_const, alignment_of(element)), names[0] if names else None


def _element_of(words: list[str], depth: int) -> str | None:
    if len(words) == 2 and words[0] in ("struct", "class", "union", "enum"):
        return "int" if words[0] == "enum" else " ".join(words)
    if words and all(word in _INTEGER_WORDS for word in words):
        sign = "unsigned" in words or ("signed" in words and "char" in words)
        size = [word for word in words if word in ("char", "short", "long")] or ["int"]
        words = ["unsigned" if "unsigned" in words else "signed"] * sign + size
    text = _ALIASES.get(" ".join(words), " ".join(words))
    is_known = size_of(text) is not None or (depth > 0 and (text == "void" or _dtypes_of(text)))
    return text if is_known else None


def plain_name(demangled: str) -> str:
    """Returns a variable's name as the user would write it, also if it is local to its file."""
    return re.sub(r"(\(anonymous namespace\)|_INTERNAL_?\w+)::", "", demangled)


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
