"""What one run of a wrapper has done so far."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch
from triton import Config

from .. import limits, locks, overrides
from ..compat.triton_api import Autotuner
from ..dtypes import DType
from ..lowering.address_tables import ReachingCall
from ..lowering.sites import Candidate, KernelCall, Site
from ..outside import observer
from ..outside.state import State
from ..overrides import Hook
from ..plan.plan import Copy
from ..plan.views import Storage, View
from ..shim import objects
from ..shim.loader import native
from ..shim.request import Request
from ..symbolic import expr
from ..symbolic.numbers import Int, Symbolic, number, peek, pin
from ..symbolic.scope import Guard, Scope, outside_any_scope, refuse

_T = TypeVar("_T")


class Lifetime:
    """All traced tensors of one buffer share this, so it dies when eager would free the memory."""

    def __init__(self, allocated: View, ended: list[Storage]) -> None:
        self.allocated, self._ended = allocated, ended

    def __del__(self) -> None:
        # The garbage collector may run this at any moment, so `Trace.allocate` does the counting.
        self._ended.append(self.allocated.storage)


class Trace:
    outside: State  # The tracer sets this, since it needs to make tensors.

    def __init__(self, request: Request, scope: Scope) -> None:
        self.device = torch.device("cuda", request.device.ordinal)
        self.asked_stand_in = False
        self.tensor_serials = itertools.count()
        self.hooks: list[Hook] = []
        self.device_hooks: list[Hook] = []
        self.function_mode: Any = None
        self.real: Any = None  # The RealCalls of a trace that is not strict.
        self.wake: Callable[[torch.Tensor], None] | None = None  # Makes a dormant tensor an input.
        self.device_entries = 0  # How many of the wrapper's `with torch.cuda.device(...)` are open.
        self.imitates_autograd = 0  # How many open calls autograd would record in eager.
        self.tuned_in: dict[Autotuner, int] = {}  # The stage of each one's last recorded launch.
        self.made_tuners: set[Autotuner] = set()  # Those that the wrapper itself has made.
        self.compiled_kernels: list[object] = []  # See hooks/launch_results.py.
        self._candidate_calls: list[KernelCall] | None = None
        self.begin_stage(request, scope)

    def begin_stage(self, request: Request, scope: Scope) -> None:
        self.request, self.scope = request, scope
        self.layout_guards: set[Guard] = set()  # Those that the call's own arguments begin with.
        self.inputs: dict[Storage, torch.Tensor] = {}  # The traced tensor of each argument.
        self.made: list[weakref.ref[Any]] = []  # All other traced tensors of this stage.
        self.sites: list[Site] = []
        # The site of each autotuner's last launch, or its config if there was no choice.
        self.tuned: dict[Autotuner, Site | Config] = {}
        # Each placeholder that a launch has left: its site's number with its kind, and the site.
        self.launch_results: list[tuple[weakref.ref[object], tuple[int, type], Site]] = []
        self.version_bumps: list[int] = []
        self.copies: dict[Storage, Copy] = {}
        self.tables: dict[Storage, list[View]] = {}  # The tensors whose addresses each may hold.
        self.observed: set[str] = set()
        self._buffer_bytes: dict[Storage, int] = {}  # In the order of allocation.
        self._ended: list[Storage] = []  # The buffers that eager would have freed, in order.
        self._live_bytes = self._peak_bytes = self._ends_counted = 0
        self._at_peak = (0, 0)  # How many buffers had been allocated, and how many had ended.

    @property
    def is_tuning(self) -> bool:
        return self._candidate_calls is not None

    def allocate(
        self, size: Int, dtype: DType, shape: tuple[Int, ...], strides: tuple[Int, ...]
    ) -> Lifetime:
        serial = len(self._buffer_bytes) + 1
        storage = Storage(f"buffer{serial}", serial=serial, bytes=size)
        self._buffer_bytes[storage] = peek(size)
        ended = self._ended[self._ends_counted :]
        self._ends_counted += len(ended)
        self._live_bytes += self._buffer_bytes[storage] - sum(self._buffer_bytes[s] for s in ended)
        if self._live_bytes >= self._peak_bytes:
            self._peak_bytes, self._at_peak = self._live_bytes, (serial, self._ends_counted)
        return Lifetime(View(storage, dtype, shape, strides), self._ended)

    @property
    def eager_peak(self) -> Collection[Storage]:
        """The buffers that eager holds at its peak, in a fixed order for reproducible plans."""
        allocated, ended = [*self._buffer_bytes][: self._at_peak[0]], self._at_peak[1]
        gone = set(self._ended[:ended])
        return dict.fromkeys(storage for storage in allocated if storage not in gone)

    def add_site(self, site: Site) -> None:
        if len(self.sites) == limits.MAX_STEPS:
            raise refuse(
                f"a plan may have at most {limits.MAX_STEPS:,} steps",
                "jit the body of the loop, and keep the loop in Python",
            )
        self.sites.append(site)

    def storages(self) -> list[Storage]:
        return [*self.inputs, *self._buffer_bytes]

    def _with_tables(self, call: KernelCall) -> KernelCall:
        """A launch that is given a table may follow its addresses, also to further tables, or
        copy them to another."""
        given = [leaf for leaf in call.leaves() if isinstance(leaf, View)]
        reached: dict[Storage, View] = {}
        for view in (pending := [*given]):
            held = {x.storage: x for x in self.tables.get(view.storage, ())}
            pending += (x for x in held.values() if x.storage not in reached)
            reached |= held
        for view in given if reached else ():
            if call.is_built_in or view.dtype.name in ("int64", "uint64", "uint8"):
                self.tables[view.storage] = [*reached.values()]
        return ReachingCall(call, [*reached.values()]) if reached and not call.is_built_in else call

    def add_call(self, call: KernelCall) -> Site | None:
        """Returns the call's site, unless it is part of an autotuner's candidate."""
        call = self._with_tables(call) if self.tables else call
        if self._candidate_calls is None:
            self.add_site(site := Site([Candidate([call])]))
            return site
        self._candidate_calls.append(call)
        return None

    @contextlib.contextmanager
    def collecting_candidate(self) -> Iterator[list[KernelCall]]:
        if self._candidate_calls is not None:
            raise refuse("an autotuned kernel is launched inside another's tuning", "merge the two")
        self._candidate_calls = []
        try:
            yield self._candidate_calls
        finally:
            self._candidate_calls = None

    def observe(self, fact: str) -> int:
        """Returns the value that a fact had when the call began, and pins the fact to it."""
        self.observed.add(fact)
        return int(pin(number(expr.fact(fact))))


_thread = threading.local()


def active_trace() -> Trace | None:
    return getattr(_thread, "trace", None)


def current_trace() -> Trace:
    trace = active_trace()
    assert trace is not None
    return trace


@contextlib.contextmanager
def activated(trace: Trace | None) -> Iterator[None]:
    outer, was_tracing = active_trace(), native().swap_tracing(trace is not None)
    _thread.trace = trace
    try:
        with observer.directed_to(trace.outside if trace else None):
            yield
    finally:
        _thread.trace = outer
        native().swap_tracing(was_tracing)


@contextlib.contextmanager
def suspended(*, keep_device: bool = False) -> Iterator[None]:
    """Runs the block eagerly in the middle of a trace. `keep_device` keeps the GPU's hooks on."""
    trace = active_trace()
    hooks = [] if trace is None else trace.hooks + ([] if keep_device else trace.device_hooks)
    with activated(None), outside_any_scope(), overrides.applied(hooks, lifted=True):
        yield


def call_wrapper(wrapper: Callable[..., _T], /, *args: object, **kwargs: object) -> _T:
    """Calls a user's function for this package's own code, which a trace does not observe."""
    if (trace := active_trace()) is None:
        return wrapper(*args, **kwargs)
    state = trace.outside
    state.adopt(wrapper)
    if state.is_sealed:  # The caller has built these in, so they outlive the call.
        for leaf in objects.groups.leaves((args, kwargs)):
            if not (isinstance(leaf, (Symbolic, torch.Tensor))):
                state.adopt(leaf)
    return state.call(wrapper, *args, **kwargs)


# One thread traces at a time, because redirects are process-wide. This lock is always taken before
# a PlanCache's own, and is never held while tuning. Only hooks/one_config.py compiles under it.
tracing_lock = locks.new_lock()
