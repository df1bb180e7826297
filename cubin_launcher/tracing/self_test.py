"""Checking, before the first trace, that each kind of hook fires in this process.

The hooks rest on internals of CPython, torch and Triton. One that a new release bypassed would give
wrong plans with no error.
"""

from __future__ import annotations

import functools
import math
import platform
import types
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ..compat import torch_api
from ..compat.torch_compiler import check_hiding
from ..errors import Error
from ..shim import devices
from ..shim.arguments import FlatArgument, example_address, example_tensor
from ..shim.request import Request
from ..symbolic import expr
from ..symbolic.expr import MATH_FUNCTIONS, Values
from ..symbolic.numbers import Symbolic, peek
from ..symbolic.scope import Scope
from .hooks.install import hooked
from .hooks.interrupts import whole_contexts
from .hooks.shortcuts import outside_debugger
from .inputs import Inputs
from .tensor import TracedTensor
from .trace import Trace, active_trace, current_trace, tracing_lock

# More calls than the interpreter needs to give a call site its shortcut.
_CALLS_TO_GET_HOT = 80
_SIZE, _FRACTION = 5, 0.5

# A probe takes a traced tensor, a symbolic int and a symbolic float, and says if its hook fired.
_Probe = Callable[[torch.Tensor, int, float], bool]


@functools.cache
def check_hooks() -> None:
    """Raises Error if a hook does not fire. Needs the shim, but no GPU."""
    check_hiding()
    with tracing_lock:
        failures = outside_debugger(_run_probes)
    if failures:
        raise Error(
            f"cubin_launcher cannot trace with Python {platform.python_version()}, torch "
            f"{torch.__version__} and Triton {triton.__version__}: its hooks miss "
            f"{', '.join(failures)}; upgrade cubin_launcher, or install versions that it supports"
        ) from next(filter(None, failures.values()), None)


def _run_probes() -> dict[str, Exception | None]:
    """Returns the name of each probe that failed, with the error that it raised, if any."""
    arguments = [
        example_tensor(0, "float32", (_SIZE,), None, example_address(0)),
        FlatArgument("int", 0, _SIZE, None),
        FlatArgument("float", 0, expr.bits_of(_FRACTION), None),
    ]
    device, facts = devices.stand_in(90), [0] * len(torch_api.FACTS)
    request = Request("probe", arguments, ("x", "n", "a"), device, 0, facts, None, False)
    trace, probes = Trace(request, Scope(Values(request.read))), _make_probes()
    failures: dict[str, Exception | None] = {}
    inputs = Inputs(trace, None)
    with whole_contexts(), trace.scope.entered(), hooked(trace, None):
        symbolic = inputs.bind().args
        for name, probe in probes.items():
            trace.scope.pinned.clear()  # A failed probe pins a number that the next one needs free.
            try:
                if not probe(*symbolic):
                    failures[name] = None
            except Exception as error:
                failures[name] = error
    return failures


def _hot(function: Callable[..., object], *example: object) -> Callable[..., object]:
    """Wraps `function` in a call site of its own, which has often been run with `example`."""
    templates = (lambda f: f(), lambda f, a: f(a), lambda f, a, b: f(a, b))
    site = types.FunctionType(templates[len(example)].__code__.replace(), {})
    for _ in range(_CALLS_TO_GET_HOT):
        site(function, *example)
    return functools.partial(site, function)


def _follows(function: Callable[..., object], pick: Callable[..., tuple[object, ...]]) -> _Probe:
    """Makes a probe that a built-in gives the same answer as for plain values, and pins nothing."""
    example = pick([0] * _SIZE, _SIZE, _FRACTION)
    site, expected = _hot(function, *example), function(*example)

    def probe(*arguments: object) -> bool:
        answer = site(*pick(*arguments))
        is_free = isinstance(answer, (Symbolic, bool, type)) and not current_trace().scope.pinned
        return is_free and bool(peek(answer) == expected)

    return probe


def _make_probes() -> dict[str, _Probe]:
    math_names = (*MATH_FUNCTIONS, "fabs", "isnan", "isinf", "isfinite")
    read_mode, allocate = _hot(torch.is_grad_enabled), torch.empty
    is_for_real = functools.cache(lambda: active_trace() is None)

    floats = [2.0**53, *[_FRACTION] * 3]
    add_up, expected_sum = _hot(sum, floats), sum(floats)

    def observes_mode(*_: object) -> bool:
        read_mode()
        return "grad_enabled" in current_trace().observed

    def allocates(x: torch.Tensor, n: int, a: float) -> bool:
        made = allocate(n, n, dtype=x.dtype, device=x.device)
        return isinstance(made, TracedTensor) and not current_trace().scope.pinned

    return {
        "float()": _follows(float, lambda x, n, a: (n,)),
        "int()": _follows(int, lambda x, n, a: (n,)),
        "len()": _follows(len, lambda x, n, a: (x,)),
        "type()": _follows(type, lambda x, n, a: (n,)),
        "min()": _follows(min, lambda x, n, a: (n, 2)),
        "max()": _follows(max, lambda x, n, a: (n, 9)),
        "sum()": lambda x, n, a: peek(add_up([2.0**53, a, a, a])) == expected_sum,
        "math.pow()": _follows(math.pow, lambda x, n, a: (a, 2.0)),
        **{f"math.{f}()": _follows(getattr(math, f), lambda x, n, a: (a,)) for f in math_names},
        "Python's instructions": _sees_instructions,
        "functools.lru_cache": lambda *_: is_for_real(),
        "autograd.Function.apply": lambda x, n, a: _HasPlainContext.apply(x) is True,
        "torch.is_grad_enabled()": observes_mode,
        "torch.empty()": allocates,
        "torch.Size()": lambda x, n, a: isinstance(torch.Size([n])[0], Symbolic),
        "Triton's launches": lambda x, n, a: _is_recorded(_kernel, x),
        "Triton's autotuner": lambda x, n, a: _is_recorded(_tuned, x),
        "tl.constexpr": lambda x, n, a: not isinstance(tl.constexpr(n).value, Symbolic),
    }


# This is compiled under another name, since the package's own files are not observed.
_READING = compile("lambda: setting.items[0] + len(f'{setting.name}')", "<probe>", "eval")


def _sees_instructions(*_: object) -> bool:
    """Whether reads of a global, an attribute and an item are each guarded, and come out right."""
    state = current_trace().outside
    setting = types.SimpleNamespace(items=[_SIZE], name="four")
    answer = state.call(eval(_READING, {"setting": setting}))
    labels = {access.label for access in state.accesses if access.test}
    return bool(answer == _SIZE + 4) and {"setting", "setting.items[0]", "setting.name"} <= labels


class _HasPlainContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: torch.Tensor) -> bool:
        return not hasattr(type(ctx), "next_functions")  # Autograd would pass its node.


def _idle(x: tl.tensor) -> None:
    pass


def _never_timed(*args: object, **kwargs: object) -> float:
    raise Error("the autotuner ran by itself")


_kernel = triton.JITFunction(_idle)  # Not triton.jit, which TRITON_INTERPRET changes.
_CONFIGS = [triton.Config({}, num_warps=count) for count in (1, 2)]
_tuned = triton.autotune(_CONFIGS, key=[], do_bench=_never_timed)(_kernel)


def _is_recorded(kernel: triton.KernelInterface, x: torch.Tensor) -> bool:
    sites = current_trace().sites
    sites.clear()
    _tuned.configs = [*_CONFIGS]  # A program may have shortened those of every autotuner.
    kernel[(1,)](x)
    return [site.tuner for site in sites] == [_tuned if kernel is _tuned else None]
