"""Finding the plans that may serve a call, without looking at each of a function's plans.

A plan is a list of questions about the call, each with the answer that it needs. A wrapper asks the
same questions until an answer differs, so the plans of a function form a tree.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..plan.plan import Input, Plan
from ..symbolic.expr import Expr, Fault, Values
from ..symbolic.scope import Guard

# None asks for the GPU's capability, an int for that argument, an Expr for its value, and a Guard
# asks whether it holds.
_Question = None | int | Expr | Guard


@dataclass(slots=True)
class _Node:
    first_plan: int  # The position of the earliest plan that passes through this node.
    depth: int
    branches: dict[_Question, dict[Hashable, _Node]] = field(default_factory=dict)
    plans: tuple[int, ...] = ()  # The positions of the plans that have no further question.


class PlanIndex:
    def __init__(self) -> None:
        self._root = _Node(0, 0)

    def add(self, position: int, plan: Plan) -> None:
        node = self._root
        for question, answer in _requirements(plan):
            answers = node.branches.setdefault(question, {})
            node = answers.setdefault(answer, _Node(position, node.depth + 1))
        node.plans += (position,)

    def look_up(self, capability: int, inputs: Sequence[Input], values: Values) -> list[int]:
        """Returns, in order, the positions of the plans that get all the answers they need. If no
        plan does, returns the position of the closest, which best explains the miss."""

        def answer(question: _Question) -> Hashable:
            if question is None:
                return capability
            if isinstance(question, int):
                return inputs[question] if question < len(inputs) else None
            if isinstance(question, Guard):
                return question.holds(values)
            try:
                return values[question]
            except Fault:
                return None

        found: set[int] = set()
        pending, furthest = [self._root], self._root
        while pending:
            node = pending.pop()
            found.update(node.plans)
            furthest = max(furthest, node, key=lambda each: (each.depth, -each.first_plan))
            for question, answers in node.branches.items():
                if (child := answers.get(answer(question))) is not None:
                    pending.append(child)
        return sorted(found) or [furthest.first_plan] * bool(self._root.branches)


def _requirements(plan: Plan) -> Iterator[tuple[_Question, Hashable]]:
    yield None, plan.capability
    yield from enumerate((*plan.inputs, None))  # The None says that there are no more arguments.
    for guard in plan.guards:
        if guard.op == "eq" and guard.outcome and guard.right.is_constant:
            yield guard.left, guard.right.constant  # All values of a pin share one question.
        else:
            yield guard, True
