"""The lists of what is known to be safe. Code that is on none of them is observed or repeated."""

import _random
import enum
import io
import os
import pprint
import sys
import time
import types
from collections.abc import Iterable
from typing import Any

import torch

from ..compat import torch_api, triton_api
from ..shim.objects import ABSENT
from ..user_code import is_library
from .kinds import is_a, is_plain, type_of


class Trust(enum.Enum):
    """How far the code of a module is trusted."""

    USERS = enum.auto()  # It is observed.
    LIBRARY = enum.auto()  # It is observed, but its functions and classes are taken not to change.
    UNOBSERVED = enum.auto()  # What it reads either never changes, or has a hook of the tracer's.
    LOGGING = enum.auto()  # It runs at trace time alone.
    PURE = enum.auto()  # It is given plain values, and its answer depends on nothing else.
    THREADS = enum.auto()
    SYSTEM = enum.auto()  # It deals with files and processes, so a plan that uses it is not kept.


OBSERVED = (Trust.USERS, Trust.LIBRARY)

# A name covers the modules below it too, unless it ends in a dot. The longest name counts.
_MODULES = {
    Trust.UNOBSERVED: (
        *("cubin_launcher", "einops", "abc", "enum", "typing", "importlib", "inspect"),
        *("_frozen_importlib", "_frozen_importlib_external", "traceback"),
        *torch_api.UNOBSERVED_MODULES,
        *triton_api.UNOBSERVED_MODULES,
    ),
    Trust.LOGGING: ("logging", "warnings", "_warnings", "_py_warnings"),
    Trust.PURE: (
        *("numpy", "json", "_json", "re", "_sre", "_struct", "_string", "_codecs", "_ctypes"),
        *("decimal", "_decimal", "_statistics", "cmath", "unicodedata", "binascii", "zlib"),
        *("_hashlib", "_blake2", "_md5", "_sha1", "_sha2", "_sha256", "_sha512", "_sha3"),
        *("datetime", "_datetime", "array", "_typing", "_abc", "textwrap"),
    ),
    Trust.SYSTEM: ("subprocess", "tempfile", "glob", "asyncio.runners"),
    Trust.THREADS: ("threading", "_thread", "queue", "_queue", "concurrent"),
}
_BY_NAME = {name: trust for trust, names in _MODULES.items() for name in names}

# Their native functions reach an argument only through its own methods, so they are given symbolic
# values as they are.
GENERIC_MODULES = {"builtins", "math", "itertools", "operator", "_operator", "functools", "types"}
GENERIC_MODULES |= {"_functools", "collections", "_collections", "_heapq", "_bisect", "weakref"}

_EMITTERS = {"debug", "info", "warning", "warn", "error", "exception", "critical", "log"}
_EMITTERS |= {"warn_explicit", "simplefilter", "filterwarnings"}

_CLOCKS = {"time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime"}
_CLOCKS |= {f"{name}_ns" for name in _CLOCKS}
_CLOCKS |= {"strftime", "ctime", "asctime", "localtime", "gmtime", "now", "utcnow", "today"}


def _of_module(name: str) -> Trust:
    parts = name.split(".")
    covering = [f"{name}.", *(".".join(parts[:count]) for count in range(len(parts), 0, -1))]
    listed = next((_BY_NAME[each] for each in covering if each in _BY_NAME), None)
    if name.startswith("namedtuple_"):  # The globals of a named tuple's generated __new__.
        return Trust.UNOBSERVED
    return listed or (Trust.LIBRARY if is_library(name) else Trust.USERS)


_by_module: dict[object, Trust] = {}


def of_module(name: object) -> Trust:
    # An lru_cache would not do, since a trace redirects its calls.
    if (trust := _by_module.get(name)) is None:
        trust = _by_module[name] = _of_module(name) if isinstance(name, str) else Trust.USERS
    return trust


def home_of(value: Any) -> str:
    """Returns the name of the module whose code a function, class or other object runs."""
    kind = type_of(value)
    if kind is types.FunctionType:
        return str(value.__globals__.get("__name__"))  # Unlike __module__, wraps() leaves it alone.
    if kind is types.MethodType:
        return home_of(value.__func__)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType, types.MethodWrapperType):
        return home_of(value.__objclass__)
    if kind is types.BuiltinFunctionType:
        owner = value.__self__
        return value.__module__ or home_of(owner)
    is_cythons = kind.__name__ in ("cython_function_or_method", "fused_cython_function")
    return str((value if is_cythons or issubclass(kind, type) else kind).__module__)


def of(value: object) -> Trust:
    return of_module(home_of(value))


def is_ours(value: object) -> bool:
    return home_of(value).partition(".")[0] == __name__.partition(".")[0]


def is_definition(module: str, name: str, value: object) -> bool:
    """Whether a global of torch, Triton or the standard library is part of its code, as opposed to
    a setting or other state."""
    if is_a(value, (types.ModuleType, torch.dtype, torch.memory_format, torch.layout)):
        return True
    if is_plain(value):
        has_settings = module.partition(".")[0] in ("torch", "triton")
        return module != "builtins" and (
            not has_settings or name.isupper() or name.startswith("__")
        )
    return callable(value) or is_stream(value) or of(value) in (Trust.UNOBSERVED, Trust.LOGGING)


def is_stream(value: object) -> bool:
    return value is sys.stdout or value is sys.stderr


def _bound_to(function: Any) -> object:
    is_bound = is_a(function, (types.MethodType, types.BuiltinFunctionType))
    return function.__self__ if is_bound else ABSENT


def only_emits(function: Any, arguments: Iterable[object]) -> bool:
    """Whether a call does nothing but print, log or warn."""
    if function is print:  # Printing to a file is a store.
        return all(is_stream(value) or not is_a(value, io.IOBase) for value in arguments)
    if is_stream(_bound_to(function)) or function is pprint.pprint or function is pprint.pp:
        return True
    return of(function) is Trust.LOGGING and getattr(function, "__name__", "") in _EMITTERS


def reads_text_unseen(function: object) -> bool:
    """Whether text that a Python callable is given could take effect where nothing is observed."""
    is_profiling = home_of(function).startswith(torch_api.PROFILING_MODULES)
    return is_a(function, types.BuiltinFunctionType) or not (
        of(function) in OBSERVED or is_profiling
    )


def is_clock(function: Any) -> bool:
    is_about_time = home_of(function) in (time.__name__, "datetime", "_datetime")
    return is_about_time and getattr(function, "__name__", "") in _CLOCKS


def is_generator(value: object) -> bool:
    """Whether `value` is a random generator, or the class of one."""
    kind: Any = value if is_a(value, type) else type_of(value)
    is_numpys = str(kind.__module__).startswith("numpy.random")
    return is_numpys or issubclass(kind, (_random.Random, torch.Generator))


def draws_at_random(function: Any) -> bool:
    """Whether a function draws from a generator that it is not given, or from the system's."""
    is_systems = function is os.urandom or function is getattr(os, "getrandom", os.urandom)
    is_hidden = is_generator(_bound_to(function))
    return is_systems or is_hidden or home_of(function).startswith(("numpy.random", "_uuid"))
