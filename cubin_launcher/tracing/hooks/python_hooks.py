"""Making Python's built-ins give symbolic answers. csrc/python/redirect.h says how and why."""

import decimal
import functools
import importlib
import math
import random
from collections.abc import Callable
from typing import Any

import torch

from ...containers import sequences
from ...overrides import Hook
from ...symbolic.expr import MATH_FUNCTIONS
from ...symbolic.numbers import Symbolic, apply, larger, pin, settle, smaller, to_float
from ...user_code import is_library
from ..ops.queries import length
from ..tensor import Size, TracedTensor
from ..trace import current_trace, suspended
from . import summation

LRU_CACHE = type(functools.cache(int))


def _of_one(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: NotImplemented if args[1:] or kwargs else function(args[0])


def _of_integers(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def pick(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < 2 or any(arg.__class__ is not int for arg in args):
            return NotImplemented  # Python's own version compares, which guards.
        return functools.reduce(function, args)

    return pick


def _math_function(name: str) -> Callable[[Any], Any]:
    return lambda x: apply(
        "math", to_float(x), literals=(name,), exact=lambda x, _: getattr(math, name)(x)
    )


def _log(x: Any, base: Any = None) -> Any:
    logarithm = _math_function("log")
    return logarithm(x) if base is None else logarithm(x) / logarithm(base)


def _with_plain_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*map(pin, args), **kwargs)


def _power(*args: Any, **kwargs: Any) -> Any:
    has_modulus = len(args) == 3 and args[2] is not None
    return pow(*map(pin, args), **kwargs) if has_modulus else NotImplemented


# They accept only real numbers, or take a symbolic one for another kind of object.
_NEED_PLAIN_NUMBERS = (math.ldexp, complex, decimal.Decimal)

# By built-in: its stand-in, and the types of argument that call for it.
REDIRECTS: dict[Any, tuple[Callable[..., Any], tuple[type, ...]]] = {
    builtin: (handler, (Symbolic,))
    for builtin, handler in {
        float: _of_one(lambda x: to_float(settle(x))),
        int: _of_one(lambda x: math.trunc(settle(x))),
        min: _of_integers(smaller),
        max: _of_integers(larger),
        **{getattr(math, name): _of_one(_math_function(name)) for name in MATH_FUNCTIONS},
        math.log: _log,
        math.pow: lambda x, y: apply("fpow", to_float(x), to_float(y), exact=math.pow),
        math.fabs: _of_one(lambda x: abs(to_float(x))),
        math.isnan: _of_one(lambda x: x != x),
        math.isinf: _of_one(lambda x: abs(x) == math.inf),
        math.isfinite: _of_one(lambda x: abs(x) < math.inf),
        pow: _power,
        **{function: _with_plain_numbers(function) for function in _NEED_PLAIN_NUMBERS},
    }.items()
}
if summation.IS_COMPENSATED:
    REDIRECTS[sum] = (summation.traced_sum, ())
if hasattr(math, "sumprod"):
    REDIRECTS[math.sumprod] = (summation.traced_sumprod, ())
REDIRECTS[len] = (length, (TracedTensor,))
REDIRECTS[type] = (
    _of_one(lambda x: torch.Tensor if isinstance(x, TracedTensor) else x.__class__),
    (Symbolic, Size, TracedTensor),
)


def call_cached(cached: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """What an lru_cache stores outlives the trace, so it is computed for real, from real values."""
    trace, kwargs = current_trace(), kwargs or {}
    module = getattr(cached, "__module__", None) or ""
    # Einops has a rule of its own for a symbolic shape, which is to go around its cache.
    if sequences.leaves([*args, *kwargs.values()], TracedTensor) or module.startswith("einops."):
        return cached.__wrapped__(*args, **kwargs)
    args, kwargs = sequences.map_call(pin, args, kwargs)
    is_users = not is_library(module)
    if is_users and trace.request.device.is_stand_in:
        trace.asked_stand_in = True
        return cached.__wrapped__(*args, **kwargs)  # The cache is the real GPU's.
    with suspended(keep_device=is_users):
        # Copied again outside the trace, so that each Size becomes a real torch.Size.
        args, kwargs = sequences.map_call(lambda value: value, args, kwargs)
        return cached(*args, **kwargs)


IMPORT = (importlib._bootstrap, "_find_and_load")
find_and_load = getattr(*IMPORT)


def _import_for_real(name: str, *args: Any) -> Any:
    with suspended(keep_device=not is_library(name)):
        return find_and_load(name, *args)


HOOKS: list[Hook] = [
    (*IMPORT, _import_for_real),
    # It would seed with the hash of a symbolic integer, which is not the integer if that is large.
    (random.Random, "seed", _with_plain_numbers(random.Random.seed)),
]
