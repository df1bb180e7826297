"""Running a wrapper once, symbolically, and making a plan of what it did."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from ..builtin_kernels import fusion
from ..compat import torch_api
from ..errors import TraceError
from ..lowering.binding import Binding
from ..outside import ending, trust
from ..outside.checklist import Read
from ..outside.state import Forwarding
from ..plan import memory
from ..shim.request import Request
from ..symbolic import expr
from ..symbolic.expr import Values
from ..symbolic.scope import Guard, Scope
from ..tuning import policy
from ..tuning.variants import Recording
from .hooks.device_hooks import StandIn
from .hooks.install import hooked
from .hooks.interrupts import whole_contexts
from .hooks.shortcuts import outside_debugger
from .inputs import Inputs, PythonCall
from .results import Results, UnsupportedResult, made_dense, outline
from .self_test import check_hooks
from .tensor import Gradient
from .trace import Trace, tracing_lock

# The facts for `scope_without` where the caller need not be torch. The wrapper then sees torch's
# modes off, and the first GPU.
ZEROED_FACTS = (*torch_api.FACTS, "capturing", "device")

_T = TypeVar("_T")


def record(
    function: Callable[..., object],
    request: Request,
    scope: Scope | None = None,
    stand_in: StandIn | None = None,
    *,
    dense: bool = False,
) -> Recording:
    """Traces `function` for `request`. Raises TraceError, or whatever the wrapper itself raises.

    `stand_in` is the GPU that a library is built for, and `dense` asks for a dense plan.
    """
    trace = Trace(request, scope or Scope(Values(request.read)))
    return _trace(function, trace, None, stand_in, dense).recording


class Traced(NamedTuple):
    recording: Recording
    request: Request  # With the inputs that the wrapper found outside its arguments.
    is_reusable: bool  # Whether a later call from Python may use it, if its checklist passes.
    gate: frozenset[Guard]  # The guards that decide which keys the checklist looks up.


def record_call(
    function: Callable[..., object], request: Request, call: PythonCall | None
) -> Traced:
    """Does as `record` for a jit function's own plans. With no `call`, the trace is frozen."""
    request = replace(request, arguments=[*request.arguments], labels=[*request.labels])
    return _trace(function, Trace(request, Scope(Values(request.read))), call, None, False)


def _trace(
    function: Callable[..., object],
    trace: Trace,
    call: PythonCall | None,
    stand_in: StandIn | None,
    dense: bool,
) -> Traced:
    check_hooks()
    inputs = Inputs(trace, call)
    try:
        with tracing_lock:
            return outside_debugger(lambda: _record(function, trace, inputs, stand_in, dense))
    finally:
        # The state is in cycles, and the caller's tensors must not wait for a collection.
        vars(trace.outside).clear()
        vars(inputs).clear()


def _record(
    function: Callable[..., object],
    trace: Trace,
    inputs: Inputs,
    stand_in: StandIn | None,
    dense: bool,
) -> Traced:
    request, scope, state = trace.request, trace.scope, trace.outside
    with whole_contexts(), _callers_state(request, scope), scope.entered(), hooked(trace, stand_in):
        trace.observe("device")  # What the wrapper learns about its GPU holds for no other.
        binding = inputs.bind()
        of_layout = {*scope.guards}
        try:
            scope.is_tracing = True
            checklist, computed, is_reusable = ending.finish(state, _run(function, binding, trace))
            if scope.refusal_if_returning is not None:
                raise scope.refusal_if_returning
            results = _results(computed, trace, dense)
        except UnsupportedResult as error:
            raise TraceError(f"{_location(function)}: {'; '.join(error.args)}") from None
        finally:
            scope.is_tracing = False
        # Steps are not fused in pairs for a library, which has a budget of CUBINs, nor where a
        # caller may skip the steps that copy a result to make it dense.
        pairs = request.declared is None and not trace.copies
        sites = fusion.fused(trace.sites, results.buffers, pairs=pairs)
        steps = [site.storages() for site in sites]
        placed = memory.place(steps, results.buffers, trace.eager_peak)

    plan = binding.plan(len(sites))
    plan.memory, plan.version_bumps = placed, tuple(trace.version_bumps)
    plan.result_tensors, plan.result = tuple(results.tensors), tuple(results.nodes)
    asked = request.device if trace.asked_stand_in else None
    observed = frozenset(trace.observed)
    recording = Recording(plan, scope, sites, asked, observed, checklist, not is_reusable)
    if state.is_frozen:
        checklist.take_findings()
    gate = (scope.pins | state.guards_before_cache) - of_layout if state.has_number_keys else ()
    return Traced(recording, request, is_reusable and not state.needs_owners, frozenset(gate))


def scope_without(request: Request, *facts: str) -> Scope:
    """Returns a scope in which the wrapper sees these facts as 0, and no guard checks them."""
    scope = Scope(Values(request.read))
    scope.pinned |= {expr.fact(name): 0 for name in facts}
    return scope


def in_new_thread(function: Callable[..., _T], *args: object) -> _T:
    """Calls `function` in a new thread, away from a compiler's fake tensors and modes."""
    with ThreadPoolExecutor(1, initializer=policy.expect_later_tuning) as thread:
        return thread.submit(contextvars.copy_context().run, function, *args).result()


def _run(function: Callable[..., object], binding: Binding, trace: Trace) -> object:
    state, scope = trace.outside, trace.scope
    # A frozen trace has only copies of the containers that it was given.
    arguments = (binding.args, binding.kwargs) if state.is_frozen else ()
    before = list(outline(arguments))
    if isinstance(function, Forwarding) or not trust.is_ours(function):
        name = getattr(function, "__name__", "self") if inspect.isroutine(function) else "self"
        function = state.read(Read.WRAPPER, [], name, function)
    try:
        returned = state.call(function, *binding.args, **binding.kwargs)
    except Exception as error:
        if scope.refusal is None:
            ending.fail(state, error)
            raise
    if scope.refusal is not None:  # A refusal stands even if the wrapper caught it.
        raise scope.refusal
    if [mark for mark, _ in before] != [mark for mark, _ in outline(arguments)]:
        raise UnsupportedResult(
            "the wrapper changes a list, dict or dataclass that it was given", "return a new one"
        )
    return returned


def _results(computed: object, trace: Trace, dense: bool) -> Results:
    results = Results(made_dense(computed) if dense else computed, trace)
    gradient = results.gradient
    if gradient is Gradient.RECORDED or (gradient and trace.observe("grad_enabled")):
        raise UnsupportedResult(
            f"{trace.request.function}() would return a tensor that requires grad, and a native "
            "call records no gradient",
            "call it under torch.no_grad(), or give it a backward with cl.to_torch",
        )
    return results


def _location(function: Callable[..., object]) -> str:
    function = inspect.unwrap(function)
    forward = getattr(getattr(function, "__self__", None), "forward", function)
    code = getattr(inspect.unwrap(getattr(forward, "func", forward)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


@contextlib.contextmanager
def _callers_state(request: Request, scope: Scope) -> Iterator[None]:
    """Gives this thread the caller's GPU and torch modes, which are off unless it is torch."""

    def fact(name: str) -> float:
        return scope.pinned.get(expr.fact(name), request.fact(name))

    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled() and not fact("inference_mode"):
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(bool(fact("grad_enabled"))))
        if torch_api.autocast_state() != fact("autocast"):
            stack.enter_context(torch.autocast("cuda", enabled=False))
        if not request.device.is_stand_in:
            stack.enter_context(torch_api.on_device(request.device.ordinal))
        yield
