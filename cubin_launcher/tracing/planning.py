"""Making a plan of the launches that a trace has recorded, and of what they are to return."""

from typing import NamedTuple

from ..builtin_kernels import fusion
from ..lowering.binding import Binding
from ..plan import memory
from ..shim.request import Request
from ..symbolic.numbers import settle
from ..symbolic.scope import Guard
from ..tuning.variants import Recording
from .results import Results
from .trace import Trace


class Traced(NamedTuple):
    recording: Recording
    request: Request  # With the inputs that the wrapper found outside its arguments.
    is_reusable: bool  # Whether a later call from Python may use it, if its checklist passes.
    gate: frozenset[Guard]  # The guards that decide which keys the checklist looks up.


def make_recording(trace: Trace, binding: Binding, results: Results) -> Recording:
    """Returns a recording with no checklist yet. The trace's scope is entered."""
    request, scope = trace.request, trace.scope
    # Launches are compiled later, when a stage can gain no more inputs and a site lose no configs.
    for site in trace.sites:
        for number in site.numbers():
            settle(number)
    scope.is_tracing = False
    # Steps are not fused in pairs for a library, which has a budget of CUBINs, nor where a
    # caller may skip the steps that copy a result to make it dense.
    pairs = request.declared is None and not trace.copies
    optional = {step for copy in trace.copies.values() for step in copy.steps}
    sites = fusion.fused(trace.sites, results.buffers, optional, pairs=pairs)
    placed = memory.place([site.storages() for site in sites], results.buffers, trace.eager_peak)
    plan = binding.plan(len(sites))
    plan.memory, plan.version_bumps = placed, tuple(trace.version_bumps)
    plan.result_tensors, plan.result = tuple(results.tensors), tuple(results.nodes)
    asked = request.device if trace.asked_stand_in else None
    return Recording(plan, scope, sites, asked, frozenset(trace.observed))


def gate_of(trace: Trace) -> frozenset[Guard]:
    state = trace.outside
    guards = trace.scope.pins | state.guards_before_cache if state.has_number_keys else set()
    return frozenset(guards - trace.layout_guards)
