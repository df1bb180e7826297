"""Where a jit function keeps its plans: a tree, which branches after each real call."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ..outside.checklist import Checklist
from ..plan.plan import Plan
from ..tracing.passage import Stage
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
