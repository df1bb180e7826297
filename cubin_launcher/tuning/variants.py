"""Giving each step of a plan the variant that one call needs: compiling it, and tuning for it."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from triton import Config

from .. import limits
from ..compat import torch_api
from ..lowering.checks import check_shared_memory
from ..lowering.sites import Candidate, Site
from ..lowering.triton_containers import kernel_arguments
from ..outside.checklist import Checklist
from ..plan.plan import Launch, Plan, Variant, expressions_in
from ..plan.text import Printer
from ..plan.views import View
from ..shim import frozen
from ..shim.arguments import TensorInfo
from ..shim.devices import Device
from ..shim.request import Request
from ..symbolic import expr
from ..symbolic.expr import Values
from ..symbolic.numbers import peek, pin
from ..symbolic.scope import Guard, Scope, all_hold
from . import policy
from .reach import Reach
from .trial_run import TrialRun

# The condition of a variant that was picked without tuning, so that a later call can still tune.
_WHILE_CAPTURING = Guard("eq", expr.fact("capturing"), expr.const(1), True)


@dataclass
class Recording:
    """A plan, with what it takes to add variants to it without running the wrapper again."""

    plan: Plan
    scope: Scope
    sites: list[Site]
    stand_in: Device | None = None  # The stand-in, if the wrapper asked about its properties.
    observed: frozenset[str] = frozenset()  # The facts, or "requires_grad", that the wrapper read.
    checklist: Checklist | None = None  # What the wrapper did outside its arguments.
    leaves_out_stores: bool = False  # The wrapper changed state in a way that is not repeated.
    revision: int = 0  # It rises whenever the plan gains a variant.
    # By step, variants that assume less than Triton's JIT would. Only a frozen call takes one.
    spares: dict[int, list[Variant]] = field(default_factory=dict)

    def add_variant(self, step: int, variant: Variant) -> None:
        self.revision += 1  # Ctrl-C must not leave a new variant uncounted.
        self.plan.steps[step].append(variant)
        self.plan.steps[step].sort(key=lambda other: _WHILE_CAPTURING in other.conditions)


def choose_variants(recording: Recording, request: Request, values: Values) -> list[Variant]:
    """Returns each step's variant, adding it to the plan if need be. Raises Fault on overflow."""
    return _Chooser(recording, request, values).choose_all()


def made_permanent(variant: Variant) -> Variant:
    """Makes an untuned variant serve every call, for a caller that cannot come back to tune."""
    lasting = tuple(condition for condition in variant.conditions if condition != _WHILE_CAPTURING)
    return replace(variant, conditions=lasting)


class _Chooser:
    def __init__(self, recording: Recording, request: Request, values: Values) -> None:
        self._recording, self._request, self._values = recording, request, values
        self._chosen: list[Variant] = []

    def choose_all(self) -> list[Variant]:
        for step, site in enumerate(self._recording.sites):
            variants = self._recording.plan.steps[step]
            if (variant := self._first_that_holds(variants)) is None:
                if len(variants) >= limits.MAX_PLANS:
                    raise ValueError(
                        f"{site.candidates[0].calls[-1].name}(): a launch may have at most "
                        f"{limits.MAX_PLANS:,} variants, and this call needs another; round its "
                        "constexprs and autotune keys, or make them ordinary arguments"
                    )
                variant = self._spare_if_frozen(step) or self._make(site)
                self._recording.add_variant(step, variant)
            for item in expressions_in(variant.launches):
                self._values[item]  # This raises Fault if a launch's value overflows.
            self._chosen.append(variant)
        return self._chosen

    def _first_that_holds(self, variants: Iterable[Variant]) -> Variant | None:
        return next((v for v in variants if all_hold(v.conditions, self._values)), None)

    def _spare_if_frozen(self, step: int) -> Variant | None:
        """Raises in a frozen call that no spare serves."""
        if not frozen.is_inside():
            return None
        recording = self._recording
        if (spare := self._first_that_holds(recording.spares.get(step, ()))) is None:
            broken = (
                [condition for condition in variant.conditions if not condition.holds(self._values)]
                for variant in recording.plan.steps[step]
            )
            closest = min(broken, key=len, default=[])
            site, show = recording.sites[step], Printer(recording.plan.labels)
            why = f", because {show.guard(closest[0])} no longer holds" if closest else ""
            work = "compiled or tuned" if len(site.candidates) > 1 else "compiled"
            frozen.refuse(f"{site.candidates[0].calls[-1].name} to be {work}{why}")
        return spare

    def _scope(self) -> Scope:
        return Scope(self._values, self._recording.scope)

    def _lower(self, candidate: Candidate) -> Variant:
        with self._scope().entered() as scope:
            launches = candidate.lower(self._request.device)
        return Variant(tuple(scope.guards), launches, str(candidate.config or ""))

    def _make(self, site: Site) -> Variant:
        if len(site.candidates) == 1:
            return self._lower(site.candidates[0])
        with self._scope().entered() as scope:
            key = kernel_arguments.map(pin, site.key)
        is_capturing = self._request.fact("capturing")
        can_run = torch_api.has_cuda() and not is_capturing
        configs = [candidate.config for candidate in site.candidates]
        config, variant = policy.choose(
            site.tuner,
            self._request.device,
            key,
            configs,
            use=lambda config: self._lower(site.candidate_of(config)),
            use_if_fit=lambda config: self._lower_if_fit(site.candidate_of(config)),
            tune=functools.partial(self._tune, site, configs) if can_run else None,
        )
        for_now = [_WHILE_CAPTURING] if is_capturing and config is None else []
        conditions = dict.fromkeys((*scope.guards, *for_now, *variant.conditions))
        return replace(variant, conditions=tuple(conditions))

    def _lower_if_fit(self, candidate: Candidate) -> Variant:
        variant = self._lower(candidate)
        with self._scope().entered():
            check_shared_memory(variant.launches, self._request.device)
        return variant

    def _tune(self, site: Site, configs: list[Config]) -> Config:
        attempts = [functools.partial(self._lower_if_fit, each) for each in site.candidates]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            outcomes = list(pool.map(policy.attempt, attempts))
        lowered = zip(configs, outcomes, strict=True)
        fitting = [(config, made) for config, made in lowered if isinstance(made, Variant)]
        if not fitting:
            raise next(outcome for outcome in outcomes if isinstance(outcome, Exception))

        request = self._request
        earlier = [launch for variant in self._chosen for launch in variant.launches]
        tried = [launch for _, variant in fitting for launch in variant.launches]
        named = site.named_arguments if policy.has_hooks(site.tuner) else {}
        hooked = kernel_arguments.leaves([*named.values()], View)
        pointers = [pointer for launch in tried for pointer in launch.pointers() if pointer.written]
        with (
            self._scope().entered(),
            torch_api.working_on(request.device.ordinal, request.stream),
            self._reach(site, [*earlier, *tried], hooked).trial_memory() as memory,
        ):
            trial_run = TrialRun(request, self._values, memory)
            regions = trial_run.run_up_to(earlier, {item.storage for item in pointers + hooked})

            def real(leaf: object) -> object:
                return trial_run.tensor(leaf) if isinstance(leaf, View) else peek(leaf)

            named = {name: kernel_arguments.map(real, value) for name, value in named.items()}
            trials = [
                (trial_run.prepare(variant.launches), {**named, **config.all_kwargs()})
                for config, variant in fitting
            ]
            return fitting[policy.fastest(site.tuner, trials, regions)][0]

    def _reach(self, site: Site, launches: list[Launch], hooked: list[View]) -> Reach:
        def arguments_among(leaves: Iterable[object]) -> list[TensorInfo]:
            indices = (leaf.storage.argument for leaf in leaves if isinstance(leaf, View))
            return [self._request.arguments[i].tensor for i in indices if i is not None]

        reach = Reach(self._request.device.ordinal)
        reach.add_launches(launches, self._request, self._values)
        for tensor in arguments_among(policy.declared_writes(site.tuner, site.named_arguments)):
            reach.add_declared_write(tensor)
        for tensor in arguments_among(hooked):
            reach.add_tensor(tensor, written=True)
        return reach
