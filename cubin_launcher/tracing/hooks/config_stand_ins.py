"""What a wrapper gets in place of the values on which an autotuned launch's configs differ."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ...compat import triton_api
from ...compat.triton_api import Autotuner, JITFunction
from ...lowering.sites import Site
from ...outside import kinds, stores
from ...outside.kinds import are_same, container_base, is_a, is_plain, items_of, type_of
from ...shim.objects import ABSENT
from ...symbolic.numbers import Symbolic, SymInt, expr_of
from ...symbolic.scope import refuse
from ...user_code import refusal
from ..stages import NeedsConfig
from ..trace import Trace, current_trace
from .launch_results import tie_to_launch
from .one_config import FieldOfConfig, IntOfConfig, OneConfig, fields_of, notices_reads

_REMEDY = "compute that from the arguments alone, or launch with one config"


def can_triton_tune(trace: Trace, tuner: Autotuner) -> bool:
    return bool(trace.real) and isinstance(triton_api.innermost(tuner), JITFunction)


def needs_config(trace: Trace, tuner: Autotuner, stage: int, what: str) -> Exception:
    """Returns the error to raise. After it, Triton itself tunes, if real calls are allowed."""
    if not can_triton_tune(trace, tuner):
        return refuse(what, _REMEDY)
    error = NeedsConfig(*refusal(what, "").args)
    error.tuner, error.stage = tuner, stage
    trace.scope.refusal = trace.scope.refusal or error
    return trace.scope.refusal


class NoStandIn(Exception):
    """The configs have left different values in a place, and nothing can stand for those."""


class Undecided(stores.Placeholder):
    """Stands for a value on which the configs differ, such as a descriptor's block size. Mostly
    nothing uses it, or the next launch's pre_hook replaces it. After a use, Triton itself tunes."""

    what = "a value that depends on an autotuner's config"

    def __init__(self, tuner: Autotuner, stage: int) -> None:
        object.__setattr__(self, "launch", (tuner, stage))

    def refuse(self, *_: object) -> NoReturn:
        tuner, stage = object.__getattribute__(self, "launch")
        what = f"a value is used that differs between the configs of {tuner.base_fn.__name__}"
        raise needs_config(current_trace(), tuner, stage, what)


# Whatever Python may ask of a number or a container is a use. So is any attribute, and with
# `__class__` that covers isinstance(), by which the tracer itself looks at each argument.
for _name in {*vars(int), *vars(list), "__getattribute__", "__setattr__", "__matmul__"}:
    if _name.startswith("__") and _name not in ("__doc__", "__new__", "__init__"):
        setattr(Undecided, _name, Undecided.refuse)


class Merger:
    """Makes one value of those that the candidates have left in a place. Raises NoStandIn."""

    def __init__(
        self, trace: Trace, site: Site, choice: OneConfig, older: Mapping[int, object]
    ) -> None:
        """`older` has, by id, the call's objects that were there before the launch."""
        self._trace, self._site, self._choice, self._older = trace, site, choice, older
        descriptors = (v for v in older.values() if triton_api.is_descriptor(v))
        self._descriptor_fields = {id(fields_of(v)) for v in descriptors if notices_reads(trace, v)}
        # By the id of each list that has been met: the ids in that place, and the merged list.
        self._lists: dict[int, tuple[list[int], object]] = {}

    def contents_of(self, holder: object, rows: Sequence[Any]) -> list[Any]:
        """Takes the holder's contents after each candidate."""
        if rows[0] is None or len({*map(len, rows)}) > 1:
            raise NoStandIn
        is_lazy = id(holder) in self._descriptor_fields and not self._trace.real
        return [self._merged(values, is_field=is_lazy) for values in zip(*rows, strict=True)]

    def _merged(self, values: Sequence[Any], *, is_field: bool) -> Any:
        trace, first = self._trace, values[0]
        if are_same(values, [first] * len(values)) or _are_equal(values):
            return first
        if is_field and not is_a(first, str):  # A text may be the field's name.
            self._note_lists(values, None)
            return FieldOfConfig(self._choice, values)
        if len({*map(type_of, values)}) == 1 and container_base(first) in (list, tuple):
            return self._merged_sequence(values)
        if not trace.real and all(type_of(v) is int or is_a(v, SymInt) for v in values):
            return IntOfConfig(self._choice, values)
        # Python does not ask a placeholder whether it is None, there at all, or callable. And a
        # later stage could not get back the tensors in an object that is not plain.
        is_simple = all(
            is_a(v, Symbolic) or (is_plain(v) and not (v is None or v is ABSENT or callable(v)))
            for v in values
        )
        if not (is_simple and can_triton_tune(trace, self._site.tuner)):
            raise NoStandIn
        tie_to_launch(trace, value := Undecided(self._site.tuner, trace.outside.stage), self._site)
        return value

    def _merged_sequence(self, values: Sequence[Any]) -> object:
        """The result is a copy. So it cannot stand for a list that the wrapper has elsewhere."""
        first = values[0]
        ids, earlier = self._lists.get(id(first), ([], None))
        if earlier is not None and ids == [*map(id, values)]:
            return earlier
        is_older = any(id(v) in self._older or self._trace.outside.find(v) for v in values)
        if is_older and is_a(first, list):
            raise NoStandIn
        merged = kinds.like(first, self.contents_of(first, [*map(items_of, values)]))
        self._note_lists(values, merged)
        return merged

    def _note_lists(self, values: Sequence[object], merged: object) -> None:
        """`merged` is None where the chosen list itself is to be put in the place."""
        for value in (value for value in values if is_a(value, list)):
            if self._lists.setdefault(id(value), ([*map(id, values)], merged))[1] is not merged:
                raise NoStandIn


def _are_equal(values: Sequence[Any]) -> bool:
    if all(is_a(value, (int, float, Symbolic)) for value in values):
        return len({(value.__class__, expr_of(value)) for value in values}) == 1
    return all(map(is_plain, values)) and len({*map(repr, values)}) == 1
