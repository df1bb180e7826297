"""The Python side of one entry. It keeps the entry's recordings and serves its misses."""

import contextlib
import logging
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .. import limits, locks
from ..compat import torch_api, torch_compiler
from ..errors import TraceError
from ..plan import encoding
from ..plan.plan import Input, Variant, expressions_in
from ..plan.text import Printer, describe_plan
from ..shim import devices, frozen
from ..shim.arguments import (
    Described,
    FlatArgument,
    describe_input,
    label_arguments,
    read_arguments,
)
from ..shim.loader import native
from ..shim.request import Request, check_usable
from ..symbolic.expr import Fault, Values
from ..symbolic.scope import Guard
from ..tracing.trace import tracing_lock
from ..tuning.variants import Recording, choose_variants
from ..user_code import user_depth
from .plan_index import PlanIndex

if TYPE_CHECKING:
    from ..shim.extension import Entry

_log = logging.getLogger("cubin_launcher")

# A function is warned about when one value has caused this many of its traces.
_RETRACES_BEFORE_WARNING = 8


class Mismatch(NamedTuple):
    progress: int  # How many checks passed. The plan that passed the most is the one reported.
    value: str  # The argument or expression that differs.
    text: str


class Found(NamedTuple):
    position: int
    recording: Recording
    variants: list[Variant]


_OVERFLOW = Mismatch(0, "an overflow", "a value no longer fits in 64 bits")
_ONLY_LACKS_CODE = sys.maxsize  # The progress of a plan that would serve a call that is not frozen.


class PlanCache:
    def __init__(
        self,
        name: str,
        parameter_names: Sequence[str | None],
        record: Callable[[Request], Recording],
        *,
        traces: bool,
        review: Callable[[Recording, Request], Recording | None] = lambda *_: None,
        frozen_with: "PlanCache | None" = None,
    ) -> None:
        """`review` sees a recording before it serves a call, and may raise or return a new one.
        `frozen_with` has the plans of the jit function for which an adapter keeps these."""
        self._review, self._frozen_with = review, frozen_with
        self.is_frozen = False
        self.recordings: list[Recording] = []
        self._index = PlanIndex()
        self._memos: dict[int, encoding.Memo] = defaultdict(encoding.Memo)  # By position.
        self._name, self._parameter_names = name, parameter_names
        self._record, self._traces = record, traces
        self._lock = locks.new_lock()
        self._causes: Counter[str] = Counter()
        self.latest_cause = "first call"  # Why the latest trace was made.

    def make_entry(
        self,
        on_trace: Callable[..., object],
        keywords: tuple[str | None, ...] = (),
        defaults: tuple[object, ...] = (),
        *,
        sees_requires_grad: bool = False,
        on_jax: Callable[..., object] | None = None,
        graphs: bool = False,
    ) -> "Entry":
        """Returns an entry whose misses come here. It hands a call to `on_trace` while its thread
        traces a wrapper, and to `on_jax` if the call has JAX arrays."""
        # The first call may come from code that torch.compile has compiled.
        torch_compiler.hidden_from_dynamo(torch_compiler.check_hiding)()
        serve = torch_compiler.hidden_from_dynamo(self._serve)
        return native().Entry(
            self._name, keywords, defaults, sees_requires_grad, serve, on_trace, on_jax, graphs
        )

    def prepare_example(
        self, arguments: list[FlatArgument], device: devices.Device, has_data: bool = False
    ) -> tuple[Recording, list[Variant]]:
        """Returns the recording and the variants that would serve a call, and launches nothing."""
        facts = [int(read()) for read in torch_api.FACTS.values()]
        labels = self._check(arguments)
        request = Request(self._name, arguments, labels, device, 0, facts, None, has_data)
        _, recording, variants = self._prepare(request)
        return recording, variants

    def add_variants(
        self, recording: Recording, step: int, variants: list[Variant], spares: list[Variant]
    ) -> None:
        """Takes what a warm-up has compiled. Earlier variants, tuned on real data, come first."""
        with self._lock, locks.between_forks:
            known = {variant.conditions for variant in recording.plan.steps[step]}
            for variant in (variant for variant in variants if variant.conditions not in known):
                recording.add_variant(step, variant)
            recording.spares.setdefault(step, []).extend(spares)

    def explain(self) -> str:
        with self._lock:
            lines = []
            for position, recording in enumerate(self.recordings):
                lines.append(self._heading(position))
                outside = recording.checklist.describe() if recording.checklist else None
                lines += [f"  {x}" for x in describe_plan(recording.plan, describe_input, outside)]
        return "\n".join(lines) or f"{self._name}: no plan yet; call it, or its .compile()"

    def _heading(self, position: int) -> str:
        capability = self.recordings[position].plan.capability
        return f"{self._name}: plan {position + 1}, for sm_{capability}"

    @property
    def trace_count(self) -> int:
        return len(self.recordings)

    def _check(self, arguments: list[FlatArgument]) -> tuple[str, ...]:
        labels = label_arguments(arguments, self._parameter_names, has_config=not self._traces)
        check_usable(self._name, arguments, labels, is_direct=not self._traces)
        return labels

    def _serve(
        self, described: Described, ordinal: int, stream: int, facts: Sequence[int]
    ) -> tuple[int, int, str, dict[str, bytes]]:
        arguments = read_arguments(described)
        labels = self._check(arguments)
        device = devices.real_device(ordinal)
        request = Request(self._name, arguments, labels, device, stream, facts)
        while True:  # This repeats only if another thread's review has just replaced the plan.
            position, recording, _ = self._prepare(request)
            with self._lock:
                if self.recordings[position] is recording:
                    return position, *self._encoded(position)

    def _encoded(self, position: int) -> tuple[int, str, dict[str, bytes]]:
        """Returns the plan's revision, its JSON and its CUBINs. The caller holds the lock."""
        recording = self.recordings[position]
        return recording.revision, *encoding.encode(recording.plan, memo=self._memos[position])

    def _prepare(self, request: Request) -> Found:
        is_frozen = (self._frozen_with or self).is_frozen
        with frozen.call_of(self._name) if is_frozen else contextlib.nullcontext():
            return self._find_reviewed(request)

    def _find_reviewed(self, request: Request) -> Found:
        while True:
            position, recording, _ = found = self._find_or_trace(request)
            with tracing_lock:
                if (better := self._review(recording, request)) is None:
                    return found
                with self._lock, locks.between_forks:
                    if self.recordings[position] is recording:
                        better.revision = recording.revision + 1
                        self._index.add(position, better.plan)
                        self._memos.pop(position, None)
                        self.recordings[position] = better

    def _find_or_trace(self, request: Request) -> Found:
        while True:
            count, mismatches = len(self.recordings), list[Mismatch]()
            if found := self._find(self._index, request, mismatches):
                return found
            with tracing_lock:
                if len(self.recordings) == count:  # Otherwise another thread has just traced.
                    with self._tracing(mismatches):
                        position = self._add(self._record(request), self._index)
                    break
        return self._with_variants(position, request)

    def _find(self, index: PlanIndex, request: Request, mismatches: list[Mismatch]) -> Found | None:
        """Adds to `mismatches` why the closest plans do not serve the request."""
        values = Values(request.read)
        inputs = [argument.as_input(keep_bytes=self._traces) for argument in request.arguments]
        with self._lock:
            for position in index.look_up(request.device.capability, inputs, values):
                recording = self.recordings[position]
                mismatch = _mismatch(recording, request, inputs, values)
                if mismatch is None:
                    try:
                        return Found(position, recording, variants_for(recording, request, values))
                    except Fault:
                        mismatch = _OVERFLOW
                    except frozen.Frozen as refusal:  # A later plan may have the code.
                        mismatch = Mismatch(_ONLY_LACKS_CODE, "the code", refusal.need)
                mismatches.append(mismatch)
        return None

    def _with_variants(self, position: int, request: Request) -> Found:
        with self._lock:
            recording = self.recordings[position]
            variants = variants_for(recording, request, Values(request.read))
            return Found(position, recording, variants)

    def _refuse_if_frozen(self, mismatches: list[Mismatch]) -> None:
        closest = _closest(mismatches)
        if closest and closest.progress == _ONLY_LACKS_CODE:
            frozen.refuse(closest.text)
        why = f"because {closest.text}" if closest else "which has none yet"
        frozen.refuse(f"a {'trace' if self._traces else 'launch plan'} of {self._name}, {why}")

    @contextlib.contextmanager
    def _tracing(self, mismatches: list[Mismatch], *, counts: bool = True) -> Iterator[None]:
        """Logs why the block traces, and counts that cause. Raises if there are too many plans."""
        self._refuse_if_frozen(mismatches)
        closest = _closest(mismatches)
        if closest and self.trace_count >= limits.MAX_PLANS:
            raise TraceError(
                f"{self._name}(): a function may have at most {limits.MAX_PLANS:,} plans, and this "
                f"call needs another, because {closest.text}; pad or round what varies, or keep "
                "the wrapper from needing its value"
            )
        self.latest_cause = closest.text if closest else self.latest_cause
        if self._traces:
            _log.info("tracing %s: %s", self._name, closest.text if closest else "first call")
        yield
        if closest and self._traces and counts:
            self._count_cause(closest)

    def _add(self, recording: Recording, *indices: PlanIndex) -> int:
        with self._lock, locks.between_forks:
            position = len(self.recordings)
            self.recordings.append(recording)
            for index in indices:
                index.add(position, recording.plan)
        return position

    def _count_cause(self, cause: Mismatch) -> None:
        self._causes[cause.value] += 1
        if self._causes[cause.value] == _RETRACES_BEFORE_WARNING:
            warnings.warn(
                f"{self._name} keeps being traced because of {cause.value}: {cause.text}. A branch "
                "needs a trace for each side, and hashing or formatting a number, range() and "
                "indexing a list all fix its value in the plan; see .explain()",
                stacklevel=user_depth(),
            )


def _closest(mismatches: list[Mismatch]) -> Mismatch | None:
    return max(mismatches, key=lambda mismatch: mismatch.progress, default=None)


def _mismatch(
    recording: Recording, request: Request, inputs: Sequence[Input], values: Values
) -> Mismatch | None:
    plan, device = recording.plan, request.device
    if plan.capability != device.capability or recording.stand_in not in (None, device):
        return Mismatch(-1, "the GPU", f"the GPU is now {device.name}")
    for index, (old, new) in enumerate(zip(plan.inputs, inputs, strict=False)):
        if old != new:
            label = request.labels[index] or "a keyword"
            before, after = describe_input(old), describe_input(new)
            change = f"was {before} and is now {after}" if before != after else "changed"
            return Mismatch(index, label, f"{label} {change}")
    if len(plan.inputs) != len(inputs):
        return Mismatch(0, "the arguments", "the number of arguments changed")
    return broken_guard(plan.guards, plan.labels, values, len(inputs))


def broken_guard(
    guards: Mapping[Guard, str], labels: Sequence[str], values: Values, progress: int
) -> Mismatch | None:
    for index, (guard, line) in enumerate(guards.items(), progress):
        if not guard.holds(values):
            show = Printer(labels)
            value = show.expr(guard.right if guard.left.is_constant else guard.left)
            return Mismatch(index, value, f"{show.guard(guard)}, from {line}, no longer holds")
    return None


def variants_for(recording: Recording, request: Request, values: Values) -> list[Variant]:
    plan = recording.plan
    for item in expressions_in((plan.memory, plan.result_tensors, plan.result)):
        values[item]  # This raises Fault if the runtime could not evaluate it either.
    if request.is_survey:
        return []
    with locks.delaying_forks():  # Triton, LLVM and NVRTC hold locks of their own.
        return choose_variants(recording, request, values)
