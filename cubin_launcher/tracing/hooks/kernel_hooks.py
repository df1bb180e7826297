"""Recording the launches of a wrapper instead of making them."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
import triton.language as tl

from ...compat import triton_api
from ...lowering.cuda_call import CudaCall
from ...lowering.sites import Candidate, Site
from ...lowering.triton_call import TritonCall, bind_arguments
from ...lowering.triton_containers import kernel_arguments
from ...overrides import Hook
from ...plan.views import NULL, View
from ...shim.objects import plain_scalar
from ...symbolic.numbers import peek, pin
from ...symbolic.scope import refuse
from ...tuning import policy
from ..tensor import LAUNCH_DIRECTLY, view_of
from ..trace import current_trace


def _is_foreign_array(value: Any) -> bool:
    if hasattr(value, "__dlpack__"):
        return not hasattr(value, "__array_interface__")
    return hasattr(value, "__cuda_array_interface__")


def _recorded(value: Any) -> Any:
    """A snapshot of an argument, with views in place of tensors."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            view: View = view_of(leaf)
            # As torch does, whose empty tensors have a null data_ptr() even if they are views.
            return replace(view, storage=NULL, byte_offset=0) if view.is_empty() else view
        if _is_foreign_array(leaf):
            what = f"a real {type(leaf).__name__} is captured from outside the arguments"
            raise refuse(what, "pass it as an argument")
        return bytes(leaf) if isinstance(leaf, bytearray) else plain_scalar(leaf)

    return kernel_arguments.map(convert, value)


def record_cuda_call(call: CudaCall) -> None:
    current_trace().add_call(CudaCall(call.kernel, _recorded(call.config), _recorded(call.args)))


class _NotCompiledYet:
    """What a launch returns, in place of Triton's CompiledKernel."""

    def __getattr__(self, name: str) -> NoReturn:
        raise refuse(
            f"a kernel is compiled after the trace, so it has no {name} yet", LAUNCH_DIRECTLY
        )


def _record_launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup:
        raise refuse("a kernel is compiled with warmup(), not launched", LAUNCH_DIRECTLY)
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = bind_arguments(kernel, args, kwargs)
    grid = grid(bound) if callable(grid) else grid
    keywords = {name: _recorded(value) for name, value in kwargs.items()}
    current_trace().add_call(TritonCall(kernel, _recorded(grid), _recorded(args), keywords))
    return _NotCompiledYet()


def _record_tuned_launch(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Follows every candidate now, while the wrapper's closures hold this launch's values."""
    trace = current_trace()
    named = dict(zip(tuner.arg_names, args, strict=False))
    key = _recorded(policy.tuning_key(tuner, {**named, **kwargs}))
    configs = triton_api.pruned_configs(tuner, named, kwargs)
    if len(tuner.configs) > 1:  # A subclass may have loaded a config that is not on the list.
        loaded = tuner.cache.get(kernel_arguments.map(peek, key))
        configs += [loaded] if loaded is not None and loaded not in tuner.configs else []

    def launch(config: Any) -> Any:
        if config.pre_hook is not None:
            config.pre_hook({**named, **kwargs, **config.all_kwargs()})
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    if len(configs) == 1:
        return launch(configs[0])
    candidates = []
    for config in configs:
        with trace.collecting_candidate() as calls:
            launch(config)
        candidates.append(Candidate(calls, config))
    arguments = {k: _recorded(v) for k, v in (named | kwargs).items() if k in tuner.arg_names}
    trace.add_site(Site(candidates, tuner, key, arguments))
    return _NotCompiledYet()


def _refusing(what: str) -> Any:
    def refusal(*args: Any, **kwargs: Any) -> NoReturn:
        raise refuse(what, LAUNCH_DIRECTLY)

    return refusal


def _read_tuner(tuner: Any, name: str) -> Any:
    if name == "best_config":
        raise refuse(
            "configs are chosen after the trace, so there is no best_config", LAUNCH_DIRECTLY
        )
    return object.__getattribute__(tuner, name)


_make_constexpr = tl.constexpr.__init__

HOOKS: list[Hook] = [
    (triton_api.JITFunction, "run", _record_launch),
    (triton_api.Autotuner, "run", _record_tuned_launch),
    (triton_api.Autotuner, "__getattribute__", _read_tuner),
    (*triton_api.AUTOTUNER_BENCHMARK, _refusing("an autotuner times its configs by itself")),
    (triton_api.CompiledKernel, "__getitem__", _refusing("a precompiled kernel is launched")),
    # A kernel defined inside the wrapper can capture one, out of sight of any launch.
    (
        tl.constexpr,
        "__init__",
        lambda self, value: _make_constexpr(self, kernel_arguments.map(pin, value)),
    ),
]
