"""Recording the launches of a wrapper instead of making them."""

import functools
import operator
import types
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl
from triton import Config

from ...compat import triton_api
from ...compat.triton_api import Autotuner, JITFunction, TensorWrapper
from ...errors import Error
from ...lowering.cuda_call import CudaCall
from ...lowering.cuda_structs import normalized
from ...lowering.sites import Candidate, Site
from ...lowering.triton_call import TritonCall, bind_arguments, refuse_interpreted
from ...lowering.triton_containers import kernel_arguments
from ...outside import attributes, contents, handover, structs
from ...outside.kinds import are_same, is_a, is_plain, like
from ...outside.state import State
from ...overrides import Hook
from ...plan.plan import value_expr
from ...plan.views import NULL
from ...shim.objects import ABSENT, plain_scalar
from ...symbolic.numbers import Symbolic, peek, pin
from ...symbolic.scope import refuse
from ...tuning import policy
from ..addresses import address_of, is_address
from ..tensor import LAUNCH_DIRECTLY, refuse_outside, view_of
from ..trace import current_trace
from .config_effects import ConfigEffects
from .config_stand_ins import needs_config
from .launch_results import result_of_launch


def _is_foreign_array(value: object) -> bool:
    if hasattr(value, "__dlpack__"):
        return not hasattr(value, "__array_interface__")
    return hasattr(value, "__cuda_array_interface__")


def _recorded(value: object) -> Any:
    """Returns a snapshot of an argument, with views in place of tensors."""
    state = current_trace().outside

    def convert(leaf: Any) -> object:
        if isinstance(leaf, torch.Tensor):
            view = view_of(leaf)
            # In torch an empty tensor has a null data_ptr(), even if it is a view.
            return replace(view, storage=NULL, byte_offset=0) if view.is_empty() else view
        if _is_foreign_array(leaf):
            raise refuse_outside(leaf, type(leaf).__name__)
        if not is_a(leaf, Symbolic):
            leaf = handover.guard_all(state, leaf)  # The kernel is compiled for what it holds.
        elif state.real:
            value_expr(leaf)  # It refuses an address, while there is still a way out.
        return bytes(leaf) if isinstance(leaf, bytearray) else plain_scalar(leaf)

    return kernel_arguments.map(convert, _as_seen(state, value))


def _as_seen(state: State, value: Any) -> Any:
    """Returns `value` with a copy of each outside container in it, Triton's own among them."""
    value = handover.opened(state, value)
    if is_a(value, (tuple, list)):
        items = [_as_seen(state, item) for item in value]
        return value if are_same(value, items) else like(value, items)
    if not (is_a(value, (TensorWrapper, tl.constexpr)) or triton_api.is_descriptor(value)):
        return value
    known = state.find(value)
    own = known and attributes.own_attributes(state, known)
    fields = contents.whole(state, own) if own else vars(value)
    vars(copy := object.__new__(type(value))).update(
        (k, _as_seen(state, v)) for k, v in fields.items()
    )
    return copy


def as_launched(value: object) -> object:
    """Opens a CUDA kernel's argument, with a guard or an input for each part from outside."""
    state = current_trace().outside

    def prepare(part: object) -> object:
        part = structs.for_launch(state, part)
        return handover.opened(state, part) if is_a(part, (tuple, list, dict)) else part

    return normalized(value, prepare, functools.partial(attributes.load, state))


def record_cuda_call(call: CudaCall) -> None:
    """Takes arguments from as_launched."""
    trace = current_trace()

    def convert(leaf: Any) -> object:
        return address_of(leaf, trace.storages()) if is_address(leaf) else _recorded(leaf)

    args = kernel_arguments.map(convert, call.args)
    is_in_library = trace.request.declared is not None
    trace.add_call(CudaCall(call.kernel, _recorded(call.config), args, is_in_library))


def _is_for_triton(kernel: object) -> bool:
    """Whether Triton itself must make a launch, because the rest of the call cannot be traced."""
    trace = current_trace()
    return bool(trace.real and trace.real.is_finishing and trace.outside.adopt(kernel))


def _read_if_tensor(size: object) -> object:
    """Triton takes a grid's size from a tensor of one integer, by reading it on the host."""
    if not isinstance(size, torch.Tensor):
        return size
    return current_trace().real.call(operator.index, (size,), {}, is_operator=True)


def _record_launch(
    kernel: JITFunction, *args: object, grid: object, warmup: bool, **kwargs: object
) -> object:
    if _is_for_triton(kernel):
        return current_trace().real.call(
            JITFunction.run, (kernel, *args), {"grid": grid, "warmup": warmup, **kwargs}
        )
    if warmup:
        raise refuse("a kernel is compiled with warmup(), not launched", LAUNCH_DIRECTLY)
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = bind_arguments(kernel, args, kwargs)
    grid = current_trace().outside.call(grid, bound) if callable(grid) else grid
    if current_trace().real and is_a(
        grid := handover.opened(current_trace().outside, grid), (tuple, list)
    ):
        grid = tuple(map(_read_if_tensor, grid))  # type: ignore[arg-type]
    keywords = {name: _recorded(value) for name, value in kwargs.items()}
    site = current_trace().add_call(TritonCall(kernel, _recorded(grid), _recorded(args), keywords))
    return result_of_launch(current_trace(), site)


def _record_tuned_launch(tuner: Autotuner, *args: object, **kwargs: object) -> object:
    trace = current_trace()
    if _is_for_triton(tuner):
        trace.tuned_in.pop(tuner, None)
        return trace.real.call(Autotuner.run, (tuner, *args), kwargs)
    return record_candidates(tuner, args, kwargs)


def record_candidates(
    tuner: Autotuner, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Records every candidate now, while the wrapper's closures hold this launch's values."""
    trace = current_trace()
    named = dict(zip(tuner.arg_names, args, strict=False))
    key = _recorded(policy.tuning_key(tuner, {**named, **kwargs}))
    # Only Triton's code reads its way to these, so what they hold would pass for the call's own.
    for callback in () if tuner in trace.made_tuners else triton_api.callbacks(tuner):
        if _has_state(callback):
            trace.outside.adopt(callback)

    def launch(config: Config) -> object:
        if config.pre_hook is not None:
            trace.outside.call(config.pre_hook, {**named, **kwargs, **config.all_kwargs()})
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    if trace.real and tuner.base_fn.__code__ in trace.real.cutter.choices.tuners:
        trace.tuned_in.pop(tuner, None)
        if (config := _tritons_choice(trace.outside, tuner, key)) is ABSENT:
            return trace.real.call(Autotuner.run, (tuner, *args), kwargs)
        attributes.assign(trace.outside, tuner, "best_config", config)
        return launch(config)

    configs = _pruned_configs(tuner, named, kwargs)
    if len(tuner.configs) > 1:  # A subclass may have loaded a config that is not on the list.
        loaded = tuner.cache.get(kernel_arguments.map(peek, key))
        configs += [loaded] if loaded is not None and loaded not in tuner.configs else []
    trace.tuned_in[tuner] = trace.outside.stage
    if len(configs) == 1:
        trace.tuned[tuner] = configs[0]
        return launch(configs[0])
    candidates = []
    effects = ConfigEffects(trace, tuner, (args, kwargs, [config.pre_hook for config in configs]))
    for config in configs:
        with effects.of_candidate(), trace.collecting_candidate() as calls:
            launch(config)
        candidates.append(Candidate(calls, config))
    is_tritons = isinstance(triton_api.innermost(tuner), JITFunction)  # Only its hooks need them.
    given = (named | kwargs).items() if is_tritons else ()
    arguments = {name: _recorded(value) for name, value in given if name in tuner.arg_names}
    trace.tuned[tuner] = site = Site(candidates, tuner, key, arguments)
    trace.add_site(site)
    effects.settle(site)
    return result_of_launch(trace, site)


def _has_state(function: Any) -> bool:
    """Whether it holds more than globals and a closure, which a trace notices by itself."""
    if not is_a(function, types.FunctionType):
        return True
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return bool(vars(function)) or not is_plain(defaults)


def _pruned_configs(
    tuner: Autotuner, named: dict[str, object], kwargs: dict[str, object]
) -> list[Config]:
    try:
        return triton_api.pruned_configs(tuner, named, kwargs)
    except triton_api.AutotunerError as error:
        request = current_trace().request
        if not request.device.is_stand_in or request.declared is not None:
            raise
        raise Error(
            f"{request.function}.compile(): {tuner.base_fn.__name__} must have a config for "
            f"sm_{request.device.capability}, and its pruning left none of {len(tuner.configs)}. "
            f"{tuner.base_fn.__module__} may have made them on import, for another GPU or for "
            "none; add the wrapper to a cl.Library, whose build imports it beside a stand-in for "
            "the GPU, or compile on such a GPU"
        ) from error


def _tritons_choice(state: State, tuner: Autotuner, key: tuple[object, ...]) -> Any:
    """Returns the config that Triton would launch, or ABSENT if it would tune first."""
    state.adopt(tuner)
    has_one = len(tuner.configs) == 1
    holder = state.find(attributes.load(state, tuner, "configs" if has_one else "cache"))
    return contents.entry(state, holder, 0 if has_one else key)  # type: ignore[arg-type]


def _left_to_triton(owner: type, name: str, what: str) -> Hook:
    """Returns a hook that refuses `what`, except in a call that is being finished."""

    def call_or_refuse(own: object, /, *args: object, **kwargs: object) -> object:
        if not _is_for_triton(own):
            raise refuse(what, LAUNCH_DIRECTLY)
        return current_trace().real.call(getattr(owner, name), (own, *args), kwargs)

    return owner, name, call_or_refuse


def _read_tuner(tuner: Autotuner, name: str) -> object:
    trace = current_trace()
    if name == "best_config" and not trace.real:
        what = "configs are chosen after the trace, so there is no best_config"
        raise refuse(what, LAUNCH_DIRECTLY)
    if name == "best_config" and tuner in trace.tuned_in and not trace.real.is_finishing:
        raise needs_config(trace, tuner, trace.tuned_in[tuner], "the wrapper reads its best_config")
    return object.__getattribute__(tuner, name)


_init_tuner, _init_constexpr = Autotuner.__init__, tl.constexpr.__init__


def _note_tuner(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> None:
    current_trace().made_tuners.add(tuner)
    _init_tuner(tuner, *args, **kwargs)


def _pin_constexpr(constexpr: tl.constexpr, value: object) -> None:
    """Pins the value, since a kernel that the wrapper defines can capture it without a launch."""
    _init_constexpr(constexpr, kernel_arguments.map(pin, _as_seen(current_trace().outside, value)))


HOOKS: list[Hook] = [
    (JITFunction, "run", _record_launch),
    (Autotuner, "__init__", _note_tuner),
    (Autotuner, "run", _record_tuned_launch),
    (Autotuner, "__getattribute__", _read_tuner),
    _left_to_triton(*triton_api.AUTOTUNER_BENCHMARK, "an autotuner times its configs by itself"),
    _left_to_triton(triton_api.CompiledKernel, "__getitem__", "a precompiled kernel is launched"),
    (tl.constexpr, "__init__", _pin_constexpr),
]


def hooks() -> list[Hook]:
    kind = triton_api.interpreted_type()
    return HOOKS if kind is None else [*HOOKS, (kind, "run", refuse_interpreted)]
