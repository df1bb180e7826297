"""Checking the user's names, which are the only text of theirs that reaches generated code."""

import ctypes
import keyword
import re
from collections.abc import Collection, Sequence

# The suffix of each form of an export, in the order of Form in csrc/library/library.h.
FORMS = ("", "_into", "_resolve")

_CXX_WORDS = """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit
    decltype default delete do double dynamic_cast enum explicit export extern false float friend
    goto inline int long mutable namespace new noexcept not_eq nullptr operator or_eq private
    protected public register reinterpret_cast requires short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true typedef typeid typename typeof
    union unsigned using virtual void volatile wchar_t xor xor_eq
    EOF I NULL errno int64_t linux main stderr stdin stdout unix
"""
# What the generated header and stub define or use themselves.
_OWN_WORDS = """
    Any Resolved Sequence StreamScope Tensor bytes detail dict list overload preload self std str
    tuple tvm workspace
"""
_RESERVED = {*keyword.kwlist, *_CXX_WORDS.split(), *_OWN_WORDS.split()}
_MAX_LENGTH = 100


def check_name(function: str, name: object) -> str:
    pattern = rf"[A-Za-z]\w{{0,{_MAX_LENGTH - 1}}}"
    if not (isinstance(name, str) and re.fullmatch(pattern, name, re.ASCII)):
        raise (ValueError if isinstance(name, str) else TypeError)(
            f"{function}(): 'name' must be up to {_MAX_LENGTH} letters, digits and underscores, "
            f"starting with a letter, got {name!r}; it becomes a C++ identifier"
        )
    if name in _RESERVED:
        raise ValueError(
            f"{function}(): 'name' must not be reserved in C++, Python or the generated header, "
            f"got {name!r}; choose another"
        )
    return str.__str__(name)  # str() of a string enum would give "Class.member".


def check_library_name(name: object) -> str:
    checked = check_name("Library", name)
    if hasattr(ctypes.CDLL("libm.so.6"), checked):  # This also finds the functions of libc.
        raise ValueError(
            f"Library(): 'name' becomes a C++ namespace, so it must not be a function of C, got "
            f"{name!r}; choose another"
        )
    return checked


def labels_for(names: Sequence[str], count: int) -> list[str]:
    """Returns `names`, followed by made-up labels until `count` positional arguments have one."""
    return [*names, *(f"argument{i}" for i in range(len(names), count))]


def parameter_name(label: str, taken: Collection[str]) -> str:
    name = re.sub(r"[\W_]+", "_", label, flags=re.ASCII).strip("_")
    name = name if name[:1].isalpha() else f"argument{name}"
    while name in _RESERVED or name in taken or re.fullmatch(r"result\d+", name):
        name += "_"
    return name


def unique_symbol(library: str, function: str) -> str:
    return f"cubin_launcher_{len(library)}{library}_{function}"
