"""Fewer and cheaper launches for the built-in steps, whose launch outweighs their work when small.

A step that is merged into a later one stays, empty, so that the steps keep their numbers.
"""

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from ..compat import torch_api
from ..lowering.sites import Candidate, Site
from ..lowering.triton_call import TritonCall
from ..plan.views import Storage, View
from ..symbolic.numbers import always_equal, peek
from . import chains
from .arithmetic import OPTIONS
from .elementwise import StepCall, Walk, call_for, two_copies
from .programs import Program
from .reduction import reduction_step
from .terms import TRITON_TYPES, Gathered, Operand, Position, Step, Term


def fused(
    sites: Sequence[Site], results: Collection[Storage], optional: Collection[int], *, pairs: bool
) -> list[Site]:
    """Fuses built-in steps. `optional` are the steps that a caller may skip. With `pairs` two
    copies can share a launch, which needs more CUBINs."""
    made = _chained(sites, results, optional)
    uses = Counter([*results, *(storage for site in made for storage in site.storages())])
    previous: int | None = None
    for index, site in enumerate(made):
        before = None if previous is None else _only_call(made[previous])
        if isinstance(call := _only_call(site), StepCall):
            if _clears_one_run(call):
                (target,) = call.step.stores
                made[index] = _site(replace(call, clears=(target, _bytes_in_run(call))))
            elif both := before and (
                _finished(before, call, uses) or (pairs and _paired(before, call))
            ):
                made[previous], made[index] = _site(), _site(both)  # type: ignore[index]
        previous = index if site.candidates[0].calls else previous
    return made


def _chained(
    sites: Sequence[Site], results: Collection[Storage], optional: Collection[int]
) -> list[Site]:
    last_use = {storage: index for index, site in enumerate(sites) for storage in site.storages()}

    def is_needed(after: int, storage: Storage) -> bool:
        return storage.argument is not None or storage in results or last_use[storage] > after

    made, open_steps = list(sites), list[tuple[int, Step]]()  # Those since any other launch.
    for index, site in enumerate(sites):
        if index in optional or not isinstance(call := _only_call(site), StepCall):
            open_steps.clear()
            continue
        step, is_needed_later = call.step, functools.partial(is_needed, index)
        while open_steps and (both := chains.merged(open_steps[-1][1], step, is_needed_later)):
            made[open_steps.pop()[0]], step = _site(), both
        if step is not call.step:
            made[index] = _site(call_for(step))
        open_steps.append((index, step))
    return made


def _site(*calls: TritonCall) -> Site:
    return Site([Candidate(calls)])


def _only_call(site: Site) -> TritonCall | None:
    calls = [call for candidate in site.candidates for call in candidate.calls]
    return calls[0] if len(calls) == 1 and isinstance(calls[0], TritonCall) else None


def _is_one_run(walk: Walk) -> bool:
    """Whether each tensor's elements lie side by side, in the order of the walk."""
    is_dense = all(stride is not None and always_equal(stride, 1) for stride in walk.strides[::2])
    return always_equal(walk.rows, 1) and (is_dense or always_equal(walk.columns, 1))


def _moved_value(step: Step) -> Operand | None:
    """Returns what a step stores, if it does no more than convert that once."""
    value, *others = step.stores.values()
    is_conversion = isinstance(value, Term) and value.operation == "convert"
    return None if others else value.operands[0] if is_conversion else value  # type: ignore[union-attr]


def _clears_one_run(call: StepCall) -> bool:
    value = _moved_value(call.step)
    is_zero = isinstance(value, (int, float)) and (
        always_equal(value, 0) or always_equal(value, 0.0)
    )
    return is_zero and _is_one_run(call.walk)


def _bytes_in_run(call: StepCall) -> int:
    return call.walk.columns * next(iter(call.step.stores)).dtype.itemsize


def _finished(before: TritonCall, call: StepCall, uses: Counter[Storage]) -> TritonCall | None:
    """Merges a step into a reduction whose results are all that it reads, if nothing else does."""
    if before.kernel is not reduction_step or len(call.step.stores) > 1:
        return None
    (target,), given, parts = call.step.stores, before.bound(), call.step.parts()
    reduced, sources = given["out"], [part for part in parts if isinstance(part, View)]
    if target.storage is reduced.storage:
        is_free = target.dtype == reduced.dtype and always_equal(target.byte_offset, 0)
    else:  # The target must not be what other blocks are still reading.
        is_apart = target.storage.argument is None and target.storage is not given["x"].storage
        is_free = is_apart and uses[reduced.storage] == 2
    if not (
        is_free
        and sources
        and given["PROGRAM"] is None
        and not any(isinstance(part, (Gathered, Position)) for part in parts)
        and all((x.storage, x.dtype) == (reduced.storage, reduced.dtype) for x in sources)
        and all(always_equal(x.byte_offset, 0) for x in sources)
        and always_equal(call.walk.columns, given["kept"])
        and _is_one_run(call.walk)
    ):
        return None
    program = Program(call.step, sources)
    given |= {"out": target, "words": program.words, "PROGRAM": program.text}
    given |= {"READ_AS": TRITON_TYPES[torch_api.DTYPES[reduced.dtype]]}
    return replace(before, args=(), kwargs=before.kwargs | given)


def _paired(before: TritonCall, call: StepCall) -> TritonCall | None:
    """Gives one launch to two copies, of which neither writes or frees the other's source."""
    if not isinstance(before, StepCall):
        return None
    one, other = before.walk, call.walk
    sources = [x for x in map(_moved_value, (before.step, call.step)) if isinstance(x, View)]
    target, other_target = next(iter(before.step.stores)), next(iter(call.step.stores))
    if target.storage is other_target.storage:
        are_apart = before.step.is_part and call.step.is_part
    else:
        are_apart = all(source.storage.argument is not None for source in sources)
        are_apart &= target.storage.argument is None and other_target.storage.argument is None
    is_alike = target.dtype == other_target.dtype and peek(one.tile_columns) == peek(
        other.tile_columns
    )
    if not (len(sources) == 2 and are_apart and is_alike):
        return None
    tiles, more = one.count_tiles(one.tile), other.count_tiles(one.tile)
    args = (tiles, *one[:5], *other[:5])
    return TritonCall(two_copies, (tiles + more,), args, {**one.tile, **OPTIONS})
