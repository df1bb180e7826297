"""Running a wrapper once, symbolically, and making a plan of what it did."""

import contextlib
import contextvars
import inspect
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from ..compat import torch_api
from ..errors import TraceError
from ..lowering.binding import Binding
from ..outside import ending, trust, unseen
from ..outside.checklist import Checklist, Read
from ..outside.identity import Forwarding
from ..outside.observer import Called
from ..shim.request import Request
from ..symbolic import expr
from ..symbolic.expr import Values
from ..symbolic.scope import Scope
from ..tuning import policy
from ..tuning.variants import Recording
from .hooks.device_hooks import StandIn
from .hooks.install import hooked
from .hooks.interrupts import whole_contexts
from .hooks.shortcuts import outside_debugger
from .inputs import Inputs, PythonCall
from .modes import Modes
from .planning import Traced, gate_of, make_recording
from .real_calls import RealCalls
from .results import Results, UnsupportedResult, made_dense, outline
from .self_test import check_hooks
from .stages import Cutter, Runner
from .tensor import Gradient
from .trace import Trace, suspended, tracing_lock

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


class Finished(NamedTuple):
    """A trace has had real calls, and so has run the whole call as it went."""

    result: object


class Abandoned(Exception):
    """A trace cannot go on, and has undone what its last stage did. Another may get further."""

    def __init__(self, error: TraceError, helper: Called | None, stage: int) -> None:
        self.error, self.helper, self.stage = error, helper, stage


def record_call(
    function: Callable[..., object], request: Request, call: PythonCall | None
) -> Traced:
    """Does as `record` for a jit function's own plans. With no `call`, the trace is sealed."""
    return _trace(function, _growing_trace(request), call, None, False)


def record_stages(
    function: Callable[..., object], request: Request, call: PythonCall, runner: Runner
) -> Traced | Finished:
    """Does as `record_call`, but makes real calls in place of refusing. Raises Abandoned."""
    if taken := runner.passage.taken:  # A real call may have changed them since.
        request = replace(request, facts=taken[0][0].traced.request.facts)
    return _trace(function, _growing_trace(request), call, None, False, runner)


def _growing_trace(request: Request) -> Trace:
    request = replace(request, arguments=[*request.arguments], labels=[*request.labels])
    return Trace(request, Scope(Values(request.read)))


def _trace(
    function: Callable[..., object],
    trace: Trace,
    call: PythonCall | None,
    stand_in: StandIn | None,
    dense: bool,
    runner: Runner | None = None,
) -> Any:
    check_hooks()
    inputs = Inputs(trace, call)
    if runner is not None:
        trace.real = trace.outside.real = RealCalls(trace, Cutter(trace, inputs, runner))
    try:
        with (
            tracing_lock,
            trace.real.cutter.callers_modes.applied() if runner else contextlib.nullcontext(),
        ):
            return outside_debugger(lambda: _record(function, trace, inputs, stand_in, dense))
    finally:
        # The state is in cycles, and the caller's tensors must not wait for a collection.
        if trace.scope.stages is not None:
            trace.scope.stages.lift = None
            trace.real.cutter.actual_modes.set_changes_from(Modes.now(None))
            vars(trace.real.cutter).clear()
        trace.outside.clear_accesses()
        vars(trace.outside).clear()
        vars(inputs).clear()


def _record(
    function: Callable[..., object],
    trace: Trace,
    inputs: Inputs,
    stand_in: StandIn | None,
    dense: bool,
) -> Traced | Finished:
    request, scope = trace.request, trace.scope
    with whole_contexts(), _callers_state(request, scope), scope.entered(), hooked(trace, stand_in):
        trace.observe("device")  # What the wrapper learns about its GPU holds for no other.
        binding = inputs.bind()
        trace.layout_guards = {*scope.guards}
        try:
            scope.is_tracing = True
            returned = _run(function, binding, trace)
            if trace.real:
                trace.real.leave_modes()
            if _has_stages(trace):
                return Finished(trace.real.cutter.finish(returned))
            if trace.real:
                trace.real.cutter.runner.undo = trace.outside.undo
            return _close(trace, binding, returned, dense)
        except UnsupportedResult as unsupported:
            error = TraceError(f"{_location(function)}: {'; '.join(unsupported.args)}")
            raise _abandoned(trace, error) from None
        except Exception as error:
            if trace.real and isinstance(error, TraceError) and error is trace.scope.refusal:
                raise _abandoned(trace, error) from None
            if _may_retry(trace, error):
                raise _abandoned(trace, trace.real.cutter.fail(error)) from None
            raise
        finally:
            trace.scope.is_tracing = False


def _has_stages(trace: Trace) -> bool:
    return bool(trace.real and (trace.outside.stage or trace.real.cutter.replayed))


def _may_retry(trace: Trace, error: BaseException) -> bool:
    """Whether plain Python is to show if the error is real. That of a real call is."""
    if not (trace.real and isinstance(error, Exception)) or trace.real.cutter.replayed:
        return False
    return bool(trace.real.cutter.runner.may_retry()) and trace.outside.find(error) is None


def _abandoned(trace: Trace, error: TraceError) -> Exception:
    if not trace.real or trace.real.cutter.replayed:
        return TraceError(*error.args) if trace.real else error
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    helper = trace.real.helper_among(reversed(frames))
    # Left to the collector, a generator would run its `finally` for real, as will the next trace.
    trace.scope.refusal = trace.scope.refusal or error
    for generator in [*trace.outside.generators]:
        with contextlib.suppress(Exception):
            trace.outside.run(generator.close)
    with suspended():
        unseen.check_watched(trace.outside)
        for undo in reversed(trace.outside.undo):
            undo()
    return Abandoned(error, helper, trace.outside.stage)


def _close(trace: Trace, binding: Binding, returned: object, dense: bool) -> Traced:
    state, scope = trace.outside, trace.scope
    result, computed = ending.close(state, returned)
    if scope.refusal_if_returning is not None:
        scope.refusal = scope.refusal_if_returning
        raise scope.refusal
    recording = make_recording(trace, binding, _results(computed, trace, dense))
    ending.expect_distinct(state)
    recording.checklist = checklist = Checklist(state.accesses, state.inputs, result)
    recording.leaves_out_stores = state.serves_one_call
    if state.is_sealed:
        checklist.take_findings()
    is_reusable = not (state.serves_one_call or state.needs_owners)
    return Traced(recording, trace.request, is_reusable, gate_of(trace))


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
    state = trace.outside
    # A sealed trace has only copies of the containers that it was given.
    arguments = (binding.args, binding.kwargs) if state.is_sealed else ()
    before = list(outline(arguments))
    if isinstance(function, Forwarding) or not trust.is_ours(function):
        name = getattr(function, "__name__", "self") if inspect.isroutine(function) else "self"
        function = state.read(Read.WRAPPER, [], name, function)
    try:
        returned = state.call(function, *binding.args, **binding.kwargs)
    except BaseException as error:
        if trace.scope.refusal is None or not isinstance(error, Exception):
            if _may_retry(trace, error):
                raise
            if _has_stages(trace):
                trace.real.cutter.finish_by_raising(error)
            elif isinstance(error, Exception):
                ending.fail(state, error)
            raise
    if trace.scope.refusal is not None:  # A refusal stands even if the wrapper caught it.
        raise trace.scope.refusal
    if [mark for mark, _ in before] != [mark for mark, _ in outline(arguments)]:
        raise UnsupportedResult(
            "the wrapper changes a list, dict or dataclass that it was given", "return a new one"
        )
    return returned


def _results(computed: object, trace: Trace, dense: bool) -> Results:
    results = Results(made_dense(computed) if dense else computed, trace)
    gradient = results.gradient
    if trace.real:
        trace.real.cutter.check_gradients(results)
    elif gradient is Gradient.RECORDED or (gradient and trace.observe("grad_enabled")):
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
