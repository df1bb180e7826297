"""Deciding what a trace really calls, where a strict one would refuse."""

import contextlib
import io
import operator
import traceback
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ..compat import torch_api, torch_autograd
from ..errors import TraceError
from ..outside import attributes, bytecode, getters, handover, logged, observer, stores, trust
from ..outside.checklist import Read
from ..outside.kinds import is_a, type_of
from ..outside.trust import Trust
from ..shim import objects
from ..shim.loader import native
from ..symbolic.scope import refuse
from ..user_code import refusal
from . import modes
from .modes import Modes
from .ops import tables
from .stages import Cutter, NeedsEntering, Restart
from .tensor import HARMLESS, LAUNCH_DIRECTLY, OPERATIONS
from .trace import Trace, suspended

_T = TypeVar("_T")
_Kwargs = Mapping[str, object]


class RealCalls:
    def __init__(self, trace: Trace, cutter: Cutter) -> None:
        self._trace, self._state, self.cutter = trace, trace.outside, cutter
        self._skipped_locks: list[int] = []  # For each, how many sites there were before it.
        self._open_modes = 0  # How many of torch's modes the wrapper has really entered.
        self.open_warning_filters = 0  # How many `warnings.catch_warnings` blocks it is in.
        self._has_cached_casts = False  # Whether a real call came under the wrapper's own autocast.
        self._has_replaced_operator = not torch_api.replaced_operators().isdisjoint(OPERATIONS)
        self._guarded_modes: Modes | None = None
        self._is_in_rule = False  # A rule holds views, which would not last into the next stage.

    @property
    def is_finishing(self) -> bool:
        return self.cutter.choices.is_finishing

    @property
    def enters_really(self) -> bool:
        return self.cutter.choices.enters_really or self.is_finishing

    def call(
        self,
        function: Any,
        args: Sequence[object],
        kwargs: _Kwargs,
        *,
        is_operator: bool = False,
        name: str = "",
    ) -> Any:
        """Really calls `function`, now and in each later call that comes this way."""
        trace, cutter, name = self._trace, self.cutter, name or self._name_of(function, args)
        if trace.scope.refusal is not None:  # The wrapper is being left, and will be run again.
            self._clean_up(name, function, args, kwargs)
            raise trace.scope.refusal
        if self._is_in_rule or trace.is_tuning or self._state.is_ignoring_call:
            raise refuse(f"{name}() cannot be really called here", LAUNCH_DIRECTLY)
        self.check_no_lock_is_skipped()
        if self.open_warning_filters and not self.is_finishing:
            what = f"{name}() is called under warnings.catch_warnings, which no later call enters"
            raise refuse(what, "set the filters around the call")
        if trace.imitates_autograd:
            raise cutter.refuse_gradients()
        with suspended():
            own = Modes.now(trace.device.index if trace.device_entries else None)
            handlers = torch_api.handlers(trace.function_mode)
        if handlers != cutter.callers_handlers:
            if not self.enters_really:
                raise self._needs_entering()
            what = f"{name}() is called under a mode of torch's that the wrapper has entered"
            raise refuse(what, LAUNCH_DIRECTLY)
        self._guard_callers_modes()
        if name in ("__enter__", "__exit__") and args and torch_api.is_mode(type_of(args[0])):
            self._open_modes += 1 if name == "__enter__" else -1

        callers = cutter.callers_modes._replace(device=None)
        own = own if torch_api.has_cuda() else own._replace(device=None)
        self._has_cached_casts |= own.has_autocast and not callers.has_autocast
        if own != callers:
            is_simple = own._replace(grad=callers.grad, device=None) == callers
            leading = (own.grad, own.device) if is_simple else (tuple(own),)
            args = (*leading, stores.as_callee(self._state, function), *args)
            function = native().call_in_modes if is_simple else modes.call_in
        return cutter.cut(
            name, stores.as_callee(self._state, function), args, kwargs, is_operator=is_operator
        )

    def leave_autocast(self) -> None:
        """Follows the end of an autocast block, where eager drops the weights that it has cast."""
        with suspended():
            is_outermost = not Modes.now(None).has_autocast
        if self._has_cached_casts and is_outermost and self._trace.scope.refusal is None:
            self._has_cached_casts = False
            self.call(torch.clear_autocast_cache, (), {}, is_operator=True)

    def use_lock(self, method: Any, args: Sequence[object], kwargs: _Kwargs) -> object:
        """Skips a lock under which the wrapper only reads, as a call's checks hold the GIL."""
        skipped = self._skipped_locks
        if method.__name__ == "__enter__" and not self.enters_really:
            skipped.append(len(self._trace.sites))
            return True
        if method.__name__ != "__exit__" or not skipped:
            return self.call(method, args, kwargs)
        if len(self._trace.sites) != skipped[-1]:
            self.check_no_lock_is_skipped()
        skipped.pop()
        return None

    def check_no_lock_is_skipped(self) -> None:
        if self._skipped_locks:
            raise self._needs_entering()

    def _needs_entering(self) -> Exception:
        scope = self._trace.scope
        scope.refusal = scope.refusal or NeedsEntering("a with block must be really entered")
        return scope.refusal

    def _guard_callers_modes(self) -> None:
        """Whether the wrapper has changed a mode depends on what it was."""
        if (modes_now := self.cutter.callers_modes) == self._guarded_modes:
            return
        self._guarded_modes = modes_now
        for fact in ("grad_enabled", "inference_mode", "autocast"):
            self._trace.observe(fact)
        is_on, dtype = modes_now.autocast[1]  # That of the CPU, which is no fact of a plan.
        self._state.read(Read.CALL, [native().is_cpu_autocast_on], "CPU autocast", is_on)
        if is_on:
            self._state.read(Read.CALL, [torch.get_autocast_dtype, "cpu"], "its dtype", dtype)
        asking = [torch.is_autocast_cache_enabled]
        self._state.read(Read.CALL, asking, "autocast's cache", modes_now.caches_casts)

    def leave_modes(self) -> None:
        """Comes last. Has each call leave torch's modes as the wrapper has left them."""
        self.check_no_lock_is_skipped()
        with suspended():
            own = Modes.now(self.cutter.callers_modes.device)
        if own != self.cutter.callers_modes:
            self._guard_callers_modes()
            callee = stores.Constant(modes.leave_set)
            self.cutter.cut("setting torch's modes", callee, (tuple(own),), {}, is_operator=True)

    def _clean_up(self, name: str, function: Any, args: Sequence[object], kwargs: _Kwargs) -> None:
        """If no other trace will follow, still releases a lock or a stream on the way out."""
        state, cutter = self._state, self.cutter
        is_last = (
            self.is_finishing or cutter.replayed or not is_a(self._trace.scope.refusal, TraceError)
        )
        is_exit = name in ("__exit__", "release", "set_stream")
        if is_last and is_exit and args and not kwargs and state.find(args[0]):
            with suspended(), contextlib.suppress(Exception):
                function = function.value if type_of(function) is stores.Constant else function
                function(stores.real(state, args[0]), *[None] * (len(args) - 1))

    def _name_of(self, function: Any, args: Sequence[object]) -> str:
        if function is getattr or function is setattr:
            return f"{function.__name__} of {args[1]}"
        if type_of(function) is operator.attrgetter:
            return str(function.__reduce__()[1][0])
        if is_a(
            function,
            (
                types.FunctionType,
                types.BuiltinFunctionType,
                types.MethodDescriptorType,
                types.WrapperDescriptorType,
                type,
            ),
        ):
            return str(function.__name__)
        return torch_api.operator_name(function) or type_of(function).__name__

    def attempt(
        self,
        rule: Callable[[], _T],
        function: object,
        args: Sequence[object],
        kwargs: _Kwargs,
        *,
        is_operator: bool = False,
    ) -> _T:
        """Traces a call by its rule. If that refuses, and has had no effect, the call is real."""
        given = (*args, *kwargs.values())
        if any(map(self._is_own_iterator, given)):  # The rule may use it up.
            return rule()
        is_traced, answer = self._try(rule)
        return answer if is_traced else self.call(function, args, kwargs, is_operator=is_operator)

    def _is_own_iterator(self, value: object) -> bool:
        is_iterator = handover.is_native_iterator(value) and not is_a(value, io.IOBase)
        return is_iterator and self._state.find(value) is None

    def _try(self, rule: Callable[[], Any]) -> tuple[bool, Any]:
        trace, state = self._trace, self._state
        scope, stores = trace.scope, (len(state.undo), len(state.late_stores))
        site_count, bump_count, is_clean = (
            len(trace.sites),
            len(trace.version_bumps),
            not scope.refusal,
        )
        try:
            return True, rule()
        except Exception as error:
            has_effect = scope is not trace.scope or stores != (
                len(state.undo),
                len(state.late_stores),
            )
            if has_effect or not is_clean or error is not scope.refusal or self._is_in_rule:
                raise
            if isinstance(error, Restart):
                raise
        scope.refusal = None
        del trace.sites[site_count:], trace.version_bumps[bump_count:]
        return False, None

    def operate(
        self,
        rule: Callable[..., object],
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: _Kwargs,
        *,
        is_query: bool,
    ) -> object:
        """Does one of torch's operations for which there is a rule."""
        if self._is_in_rule:
            return rule(*args, **kwargs)

        def by_rule() -> object:
            self._is_in_rule = True
            try:
                if not is_query and self._needs_eager((*args, *kwargs.values()), function, kwargs):
                    raise refuse("the operation is torch's to make", LAUNCH_DIRECTLY)
                return rule(*args, **kwargs)
            finally:
                self._is_in_rule = False

        is_traced, answer = self._try(by_rule)
        if is_traced:
            return answer
        if is_query and args and self._state.find(args[0]):  # No plan can take this tensor.
            return getters.ask(self._state, function, args, kwargs)
        if function is torch.Tensor.__iter__:  # Native code could advance a real iterator unseen.
            return iter(self.call(tuple, args, kwargs, is_operator=True))
        return self.call(function, args, kwargs, is_operator=True)

    def _needs_eager(self, given: Sequence[object], function: object, kwargs: _Kwargs) -> bool:
        known = filter(None, map(self._state.find, logged.leaves(tuple(given))))
        if self.is_finishing or self._open_modes or self._has_left_inference_mode():
            return True
        if any(objects.has_own_rules(type_of(each.value)) for each in known):
            return True
        only_allocates = "empty" in getattr(function, "__name__", "")
        if not only_allocates and (self._has_replaced_operator or self._is_in_forward_mode()):
            return True
        asks_for_grad = function is torch.Tensor.requires_grad_ or bool(kwargs.get("requires_grad"))
        return self.cutter.choices.records_gradients and (asks_for_grad or self.would_record(given))

    def _has_left_inference_mode(self) -> bool:
        """A plan allocates in the caller's mode, and autograd could not use such a tensor."""
        if not self.cutter.callers_modes.inference:
            return False
        with suspended():
            return not torch.is_inference_mode_enabled()

    def is_for_autograd(self, given: Iterable[object]) -> bool:
        """Whether to really call a function that has a backward of its own."""
        if self.is_finishing or self._is_in_forward_mode():
            return True
        return self.cutter.choices.records_gradients and self.would_record(given)

    def _is_in_forward_mode(self) -> bool:
        """A plan knows nothing of tangents, so torch must then make each step."""
        return bool(attributes.load(self._state, *torch_autograd.DUAL_LEVEL) >= 0)

    def would_record(self, given: Iterable[object]) -> bool:
        """Whether autograd records an operation on these values."""
        tensors = [leaf for leaf in logged.leaves(tuple(given)) if is_a(leaf, torch.Tensor)]
        return any(tensor.requires_grad for tensor in tensors) and torch.is_grad_enabled()

    def has_rule(self, name: str, args: Sequence[object]) -> bool:
        is_listed = name in OPERATIONS or name in HARMLESS or name == "is_inference"
        return is_listed or tables.rule_for(name, args) is not None

    def takes_whole(self, function: types.FunctionType) -> bool:
        """Whether to really call a Python function, in place of tracing through it."""
        cutter, runner = self.cutter, self.cutter.runner
        is_always_real = torch_api.is_left_whole(function)
        if not (is_always_real or trust.of(function) is Trust.USERS):
            return False
        if self._state.find(function) is None or runner.is_wrapper(function):
            return False
        place, cutter.helpers_met = cutter.helpers_met, cutter.helpers_met + 1
        if not cutter.replayed and (
            is_always_real or self.is_finishing or runner.is_marked(function)
        ):
            cutter.choices.helpers.add(place)
        return place in cutter.choices.helpers

    def leave_to_helper(self, what: str) -> None:
        """Has the running helper really called from now on, if there is one. It does something that
        is best left to eager, such as looking a tensor up in a cache."""
        if not (self.is_finishing or self.cutter.replayed) and self.helper_among(
            frame for frame, _ in traceback.walk_stack(None)
        ):
            self._trace.scope.refusal = self._trace.scope.refusal or Restart(
                *refusal(what, "").args
            )
            raise self._trace.scope.refusal

    def helper_among(self, frames: Iterable[types.FrameType]) -> observer.Called | None:
        """Returns the first frame's call whose function can be really called."""
        calls = filter(None, map(observer.called_in, frames))
        return next((called for called in calls if self._can_be_called(called.function)), None)

    def _can_be_called(self, function: types.FunctionType) -> bool:
        code = function.__code__
        is_plain = not (code.co_name.startswith("<") or code.co_flags & bytecode.RESUMABLE)
        is_users = trust.of(function) is Trust.USERS and self._state.find(function) is not None
        return is_plain and is_users and not self.cutter.runner.is_wrapper(function)
