"""An overload's result, in terms that mean the same in every process and every language."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from ...plan.plan import Plan, ResultNode
from ...shim import objects
from ...symbolic.expr import Expr
from ...symbolic.formulas import Formula, formula_of
from ...symbolic.scope import Guard
from ...symbolic.search import Space
from ..format.interfaces import common_type
from ..format.manifest import ResultType

_GROUP_KINDS = {objects.TUPLE: "tuple", objects.LIST: "list", objects.DICT: "dict"}


@dataclass(frozen=True)
class Outline:
    type: ResultType
    # For each result tensor: whether it is a copy in every plan, and its dtypes.
    tensors: list[tuple[bool, set[str]]]


def merge_outlines(subject: str, outlines: Sequence[Outline]) -> Outline:
    merged, *others = outlines
    for other in others:
        if len(merged.tensors) != len(other.tensors):
            raise ValueError(
                f"{subject}: the wrapper must return as many tensors in every call, got "
                f"{len(merged.tensors)} and {len(other.tensors)}; add an overload for each case"
            )
        pairs = zip(merged.tensors, other.tensors, strict=True)
        tensors = [(ours[0] and theirs[0], ours[1] | theirs[1]) for ours, theirs in pairs]
        merged = Outline(common_type(merged.type, other.type), tensors)
    return merged


def portable(plan: Plan) -> Plan:
    """Returns the plan with plain containers in its result, since a library has no user classes."""
    return replace(plan, result=tuple(_portable_node(plan.name, node) for node in plan.result))


def _portable_node(function: str, node: ResultNode) -> ResultNode:
    if node.kind in ("constant", "unsigned"):
        got = repr(objects.constant(node.value)) if isinstance(node.value, int) else "2^63 or more"
        raise TypeError(
            f"{function}: a library's result must hold tensors, 64-bit numbers, text, dtypes and "
            f"None, got {got}; leave it out, in a function around the wrapper"
        )
    if node.kind != "group" or node.tag in _GROUP_KINDS:
        return node
    is_dict = issubclass(objects.constant(node.tag), dict)
    return node._replace(tag=objects.DICT if is_dict else objects.TUPLE)


def outline(subject: str, eager: Sequence[Plan], dense: Sequence[Plan]) -> Outline:
    """Returns the outline of all plans: the type from `eager`, and the tensors from `dense`."""
    result_type = functools.reduce(common_type, (_type_of(iter(plan.result)) for plan in eager))
    by_plan = [
        [(tensor.copy is not None, {tensor.layout.dtype.name}) for tensor in plan.result_tensors]
        for plan in dense
    ]
    return merge_outlines(subject, [Outline(result_type, tensors) for tensors in by_plan])


def _type_of(nodes: Iterator[ResultNode]) -> ResultType:
    node = next(nodes)
    if node.kind != "group":
        return node.kind
    assert isinstance(node.value, int)
    return (_GROUP_KINDS[node.tag], *(_type_of(nodes) for _ in range(node.value)))


def common_shapes(plans: Sequence[Plan], space: Space) -> list[list[Formula] | None]:
    """Returns each result tensor's shape as formulas, or None if no shape holds in every plan."""

    def holds_everywhere(size: Expr, sizes: Sequence[Expr]) -> bool:
        return not any(
            own is not size and space.may_meet([*plan.guards, Guard("eq", own, size, False)])
            for plan, own in zip(plans, sizes, strict=True)
        )

    def common(shapes: Sequence[tuple[Expr, ...]]) -> list[Formula] | None:
        if len({len(shape) for shape in shapes}) > 1:
            return None
        found = [
            next((formula_of(s) for s in dict.fromkeys(sizes) if holds_everywhere(s, sizes)), None)
            for sizes in zip(*shapes, strict=True)
        ]
        return None if None in found else cast("list[Formula]", found)

    by_plan = ([tensor.layout.shape for tensor in plan.result_tensors] for plan in plans)
    return [common(shapes) for shapes in zip(*by_plan, strict=True)]
