"""Where a jit function keeps its plans: a tree, which branches after each real call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ..outside.checklist import Checklist
from ..plan.plan import Input, Plan
from ..shim.arguments import FlatArgument
from ..symbolic.expr import leaves_of
from ..tracing.passage import Stage
from ..tracing.planning import Traced
from .plan_index import PlanIndex

if TYPE_CHECKING:
    from ..shim import extension


@dataclass
class Group:
    """The plans of one checklist."""

    checklist: Checklist
    # A checklist that looks something up by a number is tried only for calls that have that number.
    # The gate is a plan with no steps, whose guards are about the call's own arguments.
    gate: Plan | None
    index: PlanIndex = field(default_factory=PlanIndex)
    places: dict[int, int] = field(default_factory=dict)  # By position, a plan's index in C++.


@dataclass
class Branch:
    """The plans that may come first in a call, or after one stage."""

    groups: dict[Hashable, Group] = field(default_factory=dict)
    native: list[extension.Checklist] = field(default_factory=list)
    stages: dict[Hashable, Stage] = field(default_factory=dict)  # By signature.


class Place(NamedTuple):
    group: Group
    position: int | None  # Among the function's recordings. None if it serves only one call.
    following: Branch


class Sequel(NamedTuple):
    """What the shim needs to know of a stage; see csrc/python/passage.h."""

    released: tuple[int, ...]
    keywords: tuple[str, ...]
    checklists: list[extension.Checklist] | None
    stage: Stage
    is_idle: bool
    spent: tuple[tuple[int, int], ...]


def outline_of(arguments: Sequence[FlatArgument]) -> tuple[Input, ...]:
    """Returns what a gate needs to know before it reads sizes and numbers."""
    return tuple(
        Input(each.kind, rank=len(each.tensor.shape) if each.kind == "tensor" else 0)
        for each in arguments
    )


def gate_for(traced: Traced, own_count: int) -> Plan | None:
    plan = traced.recording.plan
    guards = {
        guard: line
        for guard, line in plan.guards.items()
        if guard in traced.gate
        and all(
            leaf.op in ("size", "stride", "scalar") and leaf.literals[0] < own_count
            for leaf in (*leaves_of(guard.left), *leaves_of(guard.right))
        )
    }
    inputs = outline_of(traced.request.arguments[:own_count])
    return Plan(plan.name, plan.capability, inputs, plan.labels, {}, guards, []) if guards else None
