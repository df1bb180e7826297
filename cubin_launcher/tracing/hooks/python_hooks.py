"""Making Python's built-ins give symbolic answers. csrc/python/redirect.h says how and why."""

import decimal
import functools
import importlib
import math
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...containers import sequences
from ...outside import attributes, contents, getters, observer
from ...outside.handover import guard_all
from ...outside.logged import fixed
from ...outside.unseen import noticing_changes
from ...overrides import Hook
from ...symbolic.expr import MATH_FUNCTIONS
from ...symbolic.numbers import Int, Symbolic, apply, larger, pin, settle, smaller, to_float
from ...user_code import is_library
from ..tensor import Size, TracedTensor
from ..trace import current_trace, suspended
from . import summation


def _unary(function: Callable[[float], object]) -> Callable[..., object]:
    return lambda *args, **kwargs: NotImplemented if args[1:] or kwargs else function(args[0])


def _of_integers(function: Callable[[Int, Int], Int]) -> Callable[..., object]:
    def pick(*args: Int, **kwargs: object) -> object:
        if kwargs or len(args) < 2 or any(arg.__class__ is not int for arg in args):
            return NotImplemented  # Python's own version compares the values, which records guards.
        return functools.reduce(function, args)

    return pick


def _math_function(name: str) -> Callable[[float], float]:
    return lambda x: apply(
        "math", to_float(x), literals=(name,), exact=lambda x, _: getattr(math, name)(x)
    )


def _log(x: float, base: float | None = None) -> float:
    logarithm = _math_function("log")
    return logarithm(x) if base is None else logarithm(x) / logarithm(base)


def _with_plain_numbers(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **kwargs: function(*map(pin, args), **kwargs)


def _power(*args: Int, **kwargs: Int) -> object:
    has_modulus = len(args) == 3 and args[2] is not None
    return pow(*map(pin, args), **kwargs) if has_modulus else NotImplemented


def _reading_tensors(kind: type, convert: Callable[..., object]) -> Callable[..., object]:
    """A tensor's own __int__ and __float__ could give only a plain number, and so would pin it."""

    def read(*args: object, **kwargs: object) -> object:
        if not isinstance(args[0], TracedTensor):
            return convert(*args, **kwargs)
        real = current_trace().real
        return real.call(kind, args, kwargs) if real else NotImplemented

    return read


# These accept only plain numbers, or would take a symbolic one for another kind of object.
_NEED_PLAIN_NUMBERS = (math.ldexp, complex, decimal.Decimal)

# Maps a built-in to its handler, and to the argument types that redirect a call (empty for all).
REDIRECTS: dict[object, tuple[Callable[..., object], tuple[type, ...]]] = {
    builtin: (handler, (Symbolic,))
    for builtin, handler in {
        float: _unary(lambda x: to_float(settle(x))),
        int: _unary(lambda x: math.trunc(settle(x))),
        min: _of_integers(smaller),
        max: _of_integers(larger),
        **{getattr(math, name): _unary(_math_function(name)) for name in MATH_FUNCTIONS},
        math.log: _log,
        math.pow: lambda x, y: apply("fpow", to_float(x), to_float(y), exact=math.pow),
        math.fabs: _unary(lambda x: abs(to_float(x))),
        math.isnan: _unary(lambda x: x != x),
        math.isinf: _unary(lambda x: abs(x) == math.inf),
        math.isfinite: _unary(lambda x: abs(x) < math.inf),
        pow: _power,
        **{function: _with_plain_numbers(function) for function in _NEED_PLAIN_NUMBERS},
    }.items()
}
if summation.IS_COMPENSATED:
    REDIRECTS[sum] = (summation.traced_sum, ())
if hasattr(math, "sumprod"):
    REDIRECTS[math.sumprod] = (summation.traced_sumprod, ())
if sys.version_info < (3, 12):
    REDIRECTS[sys.settrace] = (observer.keep_events, ())
REDIRECTS[len] = (lambda x: x.__len__(), (TracedTensor,))
for _kind in (int, float):
    REDIRECTS[_kind] = (_reading_tensors(_kind, REDIRECTS[_kind][0]), (Symbolic, TracedTensor))
REDIRECTS[type] = (
    _unary(lambda x: torch.Tensor if isinstance(x, TracedTensor) else x.__class__),
    (Symbolic, Size, TracedTensor),
)


def call_cached(cached: Any, args: tuple[object, ...], kwargs: dict[str, object] | None) -> object:
    """Calls an lru_cache function eagerly on plain values, since its cache outlives the trace."""
    trace, kwargs = current_trace(), kwargs or {}
    module = getattr(cached, "__module__", None) or ""
    state, is_users, given = trace.outside, not is_library(module), [*args, *kwargs.values()]
    # Einops has a rule of its own for a symbolic shape, which is to go around its cache.
    if sequences.leaves(given, TracedTensor) or module.startswith("einops."):
        return state.call(attributes.load(state, cached, "__wrapped__"), *args, **kwargs)
    # A cache or a key that the call has made itself would be new, and so miss, in every call.
    is_new = state.find(cached) is None or any(contents.is_new_key(state, key) for key in given)
    if is_users and not is_new and trace.request.device.is_stand_in:
        trace.asked_stand_in = True  # The cache holds answers for the real GPU.
        args, kwargs = guard_all(state, (args, kwargs))
        with observer.directed_to(None):
            return cached.__wrapped__(*args, **kwargs)
    if is_users and is_new:
        return state.call(attributes.load(state, cached, "__wrapped__"), *args, **kwargs)
    if is_users:
        return getters.ask_cache(state, cached, args, kwargs, suspended(keep_device=True))
    args, kwargs = sequences.map_call(pin, fixed(args), fixed(kwargs))
    with suspended():
        # Copying the arguments outside the trace turns each Size into a real torch.Size.
        args, kwargs = sequences.map_call(lambda value: value, args, kwargs)
        return cached(*args, **kwargs)


IMPORT = (importlib._bootstrap, "_find_and_load")
find_and_load = getattr(*IMPORT)


def _import_for_real(name: str, *args: object) -> object:
    with noticing_changes(current_trace().outside), suspended(keep_device=not is_library(name)):
        return find_and_load(name, *args)


def _counting_filters(name: str, change: int) -> Hook:
    original = getattr(warnings.catch_warnings, name)

    def count(*args: object) -> object:
        if real := current_trace().real:
            real.open_warning_filters += change
        return original(*args)

    return warnings.catch_warnings, name, count


HOOKS: list[Hook] = [
    _counting_filters("__enter__", 1),
    _counting_filters("__exit__", -1),
    (*IMPORT, _import_for_real),
    # Random would seed with a symbolic integer's hash, which differs from a large integer's value.
    (random.Random, "seed", _with_plain_numbers(random.Random.seed)),
]
