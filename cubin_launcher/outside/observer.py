"""Hearing of each instruction that the tracing thread runs in code that is observed.

From Python 3.12 on the events come from sys.monitoring, and before that from the shim. A debugger
or a coverage tool gets its own events either way.
"""

import contextlib
import enum
import gc
import inspect
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton

from .. import locks
from ..compat import torch_api, torch_autograd, torch_compiler
from ..errors import Error
from ..shim.loader import native
from ..user_code import refusal
from . import attributes, bytecode, contents, handover, kinds, trust
from .calls import CallingState
from .instructions import Afterwards, Handlers
from .state import State
from .trust import Trust

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# A method of such an outside object is observed, whichever code calls or defines it.
_STATEFUL = (torch.nn.Module, enum.Enum, triton.Config, torch_autograd.Context)
_INSPECTING = {"getmembers", "getattr_static", "unwrap"}
_WEAK_REMOVERS = {("weakref", "remove"), ("_weakrefset", "_remove")}
_ON_BEHALF = CallingState.run.__code__


class _Thread(threading.local):
    state: State | None = None
    handlers: Handlers | None = None
    is_collecting = False  # Whether the garbage collector is running.
    intruder: tuple[int, types.CodeType] | None = None  # A frame whose callees are not observed.


class Called(NamedTuple):
    function: Any
    stage: int  # The one in which it was called.


class _Observed:
    """What is kept for a running frame. It must not keep the frame, whose tensors would live on."""

    __slots__ = ("afterwards", "called", "code", "instructions", "span")

    def __init__(self, code: types.CodeType) -> None:
        self.code, self.instructions = code, bytecode.instructions_of(code)
        self.afterwards: Afterwards = None
        self.called: Called | None = None
        self.span = range(0)  # The offsets of the instruction that `afterwards` belongs to.


_thread = _Thread()
_signal_handlers: set[int] = set()  # The ids of their code objects.
_frames: dict[int, _Observed] = {}  # By the frame's id. A frame that starts replaces its entry.


@contextlib.contextmanager
def directed_to(state: State | None) -> Iterator[None]:
    """Sends this thread's events to `state`, or with None ignores them."""
    outer = _thread.state, _thread.handlers
    try:
        _thread.state, _thread.handlers = state, Handlers(state) if state else None
        yield
    finally:
        _thread.state, _thread.handlers = outer


def _is_observed(frame: types.FrameType | None) -> bool:
    if frame is None:
        return False
    entry = _frames.get(id(frame))
    return frame.f_code is _ON_BEHALF or (entry is not None and entry.code is frame.f_code)


def called_in(frame: types.FrameType) -> Called | None:
    """Returns the function that runs in an observed frame, if an observed call has started it."""
    return _frames[id(frame)].called if _is_observed(frame) and id(frame) in _frames else None


def _module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_intruding(frame: types.FrameType) -> bool:
    """Whether the frame belongs to a finalizer, a signal handler or an import. Those run in the
    tracing thread, but what they do is no part of the wrapper, and must not be repeated."""
    if _thread.is_collecting:
        return True
    if _thread.intruder is not None:
        if any((id(f), f.f_code) == _thread.intruder for f, _ in traceback.walk_stack(frame)):
            return True
        _thread.intruder = None
    if id(frame.f_code) in _signal_handlers or "importlib" in _module_of(frame).split(".")[0]:
        _thread.intruder = id(frame), frame.f_code
    return _thread.intruder is not None


def _tidies_another_container(state: State, frame: types.FrameType) -> bool:
    """Whether a weak container that the wrapper has not read is dropping a dead entry. This
    package's table of expressions does so wherever the wrapper lets go of a size."""
    if (_module_of(frame), frame.f_code.co_name) not in _WEAK_REMOVERS:
        return False
    container = native().frame_item(frame, 1)()  # The second parameter refers to it weakly.
    return id(container) not in state.known


def _before_collection(phase: str, _: object) -> None:
    """Is the first of the collector's callbacks, as the next function is the last."""
    _thread.is_collecting |= phase == "start"


def _after_collection(phase: str, _: object) -> None:
    _thread.is_collecting &= phase != "stop"


def _on_start(frame: types.FrameType) -> None:
    _frames.pop(id(frame), None)
    state, code = _thread.state, frame.f_code
    if state is None or state.is_ignoring_call or _is_intruding(frame):
        return
    if _tidies_another_container(state, frame):
        return
    level = trust.of_module(_module_of(frame))
    # Library code that this package calls for its own ends is no part of the wrapper.
    is_wrappers = level is Trust.USERS or _is_observed(frame.f_back)
    first = native().frame_item(frame, 0) if code.co_argcount else None
    is_about_state = id(first) in state.known and kinds.is_a(first, _STATEFUL)
    if level is Trust.UNOBSERVED and not code.co_argcount and _starts_with_context(state, frame):
        is_about_state = True
    is_library = level is Trust.LIBRARY or (is_about_state and level is Trust.UNOBSERVED)
    if level is Trust.USERS or (is_library and (is_wrappers or is_about_state)):
        _frames[id(frame)] = _Observed(code)
        if getattr(state.calling, "__code__", None) is code:
            _frames[id(frame)].called = Called(state.calling, state.stage)
        state.calling = None
        _events.follow(frame)
        is_special = code.co_name.startswith("__") and code.co_name.endswith("__")
        if is_special and code.co_argcount:  # Python found this method without an instruction.
            is_cell = kinds.is_a(first, types.CellType)
            owner = kinds.cell_value(first) if is_cell else first  # type: ignore[arg-type]
            if not state.tracer.is_traced(owner):
                attributes.class_attribute(state, kinds.type_of(owner), code.co_name)
    elif is_wrappers and level is Trust.UNOBSERVED:
        state.has_entered_autocast |= code is torch_api.ENTER_AUTOCAST
        if code.co_name in _INSPECTING:
            handover.guard_all(state, first)
        elif not code.co_flags & inspect.CO_GENERATOR:
            _copy_containers(state, frame)


def _starts_with_context(state: State, frame: types.FrameType) -> bool:
    """Whether an outside autograd context leads `*args`, as in torch's custom_fwd."""
    code = frame.f_code
    has_args = code.co_flags & inspect.CO_VARARGS
    args = native().frame_item(frame, code.co_kwonlyargcount) if has_args else ()
    first = args[0] if kinds.is_a(args, tuple) and args else None
    return id(first) in state.known and kinds.is_a(first, torch_autograd.Context)


def _copy_containers(state: State, frame: types.FrameType) -> None:
    for index in range(frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount):
        value = native().frame_item(frame, index)
        if (known := state.known.get(id(value))) and kinds.container_base(value):
            native().set_frame_item(frame, index, contents.whole(state, known))


def _on_instruction(frame: types.FrameType, offset: int | None = None) -> None:
    state, entry = _thread.state, _frames.get(id(frame))
    if state is None or entry is None or entry.code is not frame.f_code:
        return
    offset = frame.f_lasti if offset is None else offset
    if offset not in entry.span[1:]:  # Otherwise it is the rest of the same instruction.
        state.is_ignoring_call = False
    if (afterwards := entry.afterwards) is not None and offset not in entry.span[1:]:
        entry.afterwards = None
        if offset == entry.span.stop:  # Otherwise the instruction has raised.
            afterwards(frame)
    if (instruction := entry.instructions.get(offset)) is not None:
        entry.afterwards = getattr(_thread.handlers, instruction.action)(frame, instruction)
        entry.span = range(offset, instruction.following)


class _ShimEvents:
    def start(self) -> None:
        native().start_frame_events(_on_start, _on_instruction, _PACKAGE_FOLDER)

    def follow(self, frame: types.FrameType) -> None:
        frame.f_trace_opcodes = True

    def stop(self, is_last: bool) -> bool:
        return native().stop_frame_events()


class _MonitoringEvents:
    """The events are on for all threads, and the callbacks ignore all but the tracing one."""

    def __init__(self) -> None:
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._tool, self._followed = -1, dict[int, types.CodeType]()

    def start(self) -> None:
        monitoring, events = self._monitoring, self._monitoring.events
        if self._tool >= 0:
            return
        # Numbers 0, 1, 2 and 5 are meant for debuggers, coverage tools, profilers and optimisers.
        free = [tool for tool in (3, 4, 5, 2, 1, 0) if monitoring.get_tool(tool) is None]
        if not free:
            raise Error("cubin_launcher needs a free tool id of sys.monitoring; stop another tool")
        monitoring.use_tool_id(free[0], "cubin_launcher")
        self._tool = free[0]
        monitoring.register_callback(self._tool, events.PY_START, self._on_start)
        monitoring.register_callback(self._tool, events.INSTRUCTION, self._on_instruction)
        monitoring.set_events(self._tool, events.PY_START)

    def _on_start(self, code: types.CodeType, _: int) -> object:
        if code.co_filename.startswith(_PACKAGE_FOLDER):
            return self._monitoring.DISABLE
        _on_start(sys._getframe(1))
        return None

    def _on_instruction(self, _: types.CodeType, offset: int) -> None:
        _on_instruction(sys._getframe(1), offset)

    def follow(self, frame: types.FrameType) -> None:
        if id(code := frame.f_code) not in self._followed:
            self._followed[id(code)] = code
            self._monitoring.set_local_events(self._tool, code, self._monitoring.events.INSTRUCTION)

    def stop(self, is_last: bool) -> bool:
        if not is_last:
            return True
        monitoring, events = self._monitoring, self._monitoring.events
        monitoring.set_events(self._tool, 0)
        while self._followed:
            monitoring.set_local_events(self._tool, self._followed.popitem()[1], 0)
        for event in (events.PY_START, events.INSTRUCTION):
            monitoring.register_callback(self._tool, event, None)
        monitoring.free_tool_id(self._tool)
        self._tool = -1
        return True


_events = _MonitoringEvents() if sys.version_info >= (3, 12) else _ShimEvents()
_observing: list[int] = []  # The thread's id for each open trace.


@contextlib.contextmanager
def observing() -> Iterator[None]:
    """Turns the events on. Other threads' traces may be waiting for a real call meanwhile."""
    thread = threading.get_ident()
    with locks.between_forks:
        if thread not in _observing:
            _events.start()
        if not _observing:
            _start()
        _observing.append(thread)
    try:
        yield
    finally:
        with locks.between_forks:
            _observing.remove(thread)
            is_whole = thread in _observing or _stop()
    if not is_whole:
        raise refusal(
            "the thread's trace function was replaced during the trace, which needs to see every "
            "instruction",
            "start and stop such tools around the call, not in the wrapper",
        )


def _start() -> None:
    gc.callbacks[:] = [_before_collection, *gc.callbacks, _after_collection]
    for handler in map(signal.getsignal, signal.valid_signals()):
        handler = getattr(handler, "func", handler)
        if code := getattr(handler, "__code__", None):
            _signal_handlers.add(id(code))


def _stop() -> bool:
    _thread.intruder = None
    if not _observing:
        ours = _before_collection, _after_collection
        gc.callbacks[:] = [callback for callback in gc.callbacks if callback not in ours]
        _signal_handlers.clear()
        _frames.clear()
    return _events.stop(is_last=not _observing)


def keep_events(*args: object) -> None:
    """Replaces sys.settrace during a trace, so that breakpoint() leaves the events on."""
    with directed_to(None):
        was_tracing = native().swap_tracing(False)
        sys.settrace(*args)  # type: ignore[arg-type]
        native().swap_tracing(was_tracing)
        _events.start()


def _in_child() -> None:
    if _observing:
        locks.keep_own_thread(_observing)
        if not _observing:
            _stop()


# The events stay on during a real call, which may be of a function of torch.compile.
_CALLBACKS: list[Any] = [_on_start, _on_instruction, _before_collection, _after_collection]
for _callback in (*_CALLBACKS, _MonitoringEvents._on_start, _MonitoringEvents._on_instruction):
    torch_compiler.keep_from_dynamo(_callback)

os.register_at_fork(after_in_child=_in_child)
