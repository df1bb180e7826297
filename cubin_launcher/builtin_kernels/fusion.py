"""Fewer and cheaper launches for the built-in steps, whose launch outweighs their work when small.

A step that is merged into the next one stays, empty, so that the steps keep their numbers.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ..compat import torch_api
from ..lowering.sites import Candidate, Site
from ..lowering.triton_call import TritonCall
from ..plan.views import Storage
from ..symbolic.numbers import always_equal, cdiv, peek
from .elementwise import OPTIONS, TRITON_TYPES, elementwise_step, first, two_copies
from .reduction import sum_step

Arguments = dict[str, Any]

_WALK = ("out", "a", "rows", "columns", "row_sizes", "out_strides", "a_strides")
_NUMBERS = ("real", "integer", "real_alpha", "integer_alpha")
_ARITHMETIC = (*_NUMBERS, "FUNCTION", "IS_REAL", "COMMON", "COMPUTE")


def fused(sites: Sequence[Site], results: Collection[Storage], *, pairs: bool) -> list[Site]:
    """Fuses built-in steps. With `pairs` two copies can share a launch, which needs more CUBINs."""
    uses = Counter([*results, *(storage for site in sites for storage in site.storages())])
    made = list(sites)
    for index, site in enumerate(sites):
        if (call := _only_call(site)) is None or call.kernel is not elementwise_step:
            continue
        step, before = call.bound(), _only_call(made[index - 1]) if index else None
        if _clears_one_run(step):
            cleared = step["out"], step["columns"] * step["out"].dtype.itemsize
            made[index] = _site(replace(call, clears=cleared))
        elif before and before.kernel is sum_step and _finishes(step, before.bound(), uses):
            made[index - 1 : index + 1] = _site(), _site(_finished(before, step))
        elif pairs and before and before.kernel is call.kernel and _can_pair(before.bound(), step):
            made[index - 1 : index + 1] = _site(), _site(_paired(before.bound(), step))
    return made


def _site(*calls: TritonCall) -> Site:
    return Site([Candidate(calls)])


def _only_call(site: Site) -> TritonCall | None:
    calls = [call for candidate in site.candidates for call in candidate.calls]
    return calls[0] if len(calls) == 1 and isinstance(calls[0], TritonCall) else None


def _is_one_run(step: Arguments, strides: str) -> bool:
    is_dense = always_equal(step[strides][0], 1) or always_equal(step["columns"], 1)
    return is_dense and always_equal(step["rows"], 1)


def _clears_one_run(step: Arguments) -> bool:
    is_fill = step["FUNCTION"] is first and step["a"] is None
    is_zero = always_equal(step["integer"], 0) and always_equal(step["real"], 0.0)
    return is_fill and is_zero and _is_one_run(step, "out_strides")


def _finishes(step: Arguments, total: Arguments, uses: Counter[Storage]) -> bool:
    """Whether the step casts a sum or combines it with a number, and nothing needs the bare sum."""
    source, target, sums = step["a"], step["out"], total["out"]
    if source is None or step["b"] is not None or total["FUNCTION"] is not None:
        return False
    if target.storage is sums.storage:
        is_free = target.dtype == sums.dtype and always_equal(target.byte_offset, 0)
    else:  # The target must not be what other blocks are still adding up.
        is_apart = target.storage.argument is None and target.storage is not total["x"].storage
        is_free = is_apart and uses[sums.storage] == 2
    return (
        is_free
        and (source.storage, source.dtype) == (sums.storage, sums.dtype)
        and always_equal(source.byte_offset, 0)
        and always_equal(step["columns"], total["kept"])
        and _is_one_run(step, "a_strides")
        and _is_one_run(step, "out_strides")
    )


def _finished(call: TritonCall, step: Arguments) -> TritonCall:
    total, taken = call.bound(), {name: step[name] for name in ("out", *_ARITHMETIC)}
    stored = TRITON_TYPES[torch_api.DTYPES[total["out"].dtype]]
    return replace(call, args=(), kwargs=call.kwargs | total | taken | {"STORED": stored})


def _copies_an_argument(step: Arguments) -> bool:
    """Whether it copies an argument to a buffer. No such copy writes or frees another's source."""
    reads_argument = step["a"] is not None and step["a"].storage.argument is not None
    return step["FUNCTION"] is first and reads_argument and step["out"].storage.argument is None


def _can_pair(one: Arguments, other: Arguments) -> bool:
    if not (_copies_an_argument(one) and _copies_an_argument(other)):
        return False
    is_apart = one["out"].storage is not other["out"].storage
    return is_apart and all(peek(one[name]) == peek(other[name]) for name in ("COMMON", "ROWS"))


def _paired(one: Arguments, other: Arguments) -> TritonCall:
    tile = {name: one[name] for name in ("COMMON", "ROWS", "COLUMNS")}
    tiles, more = (
        cdiv(step["rows"], tile["ROWS"]) * cdiv(step["columns"], tile["COLUMNS"])
        for step in (one, other)
    )
    walks = (step[name] for step in (one, other) for name in _WALK)
    return TritonCall(two_copies, (tiles + more,), (tiles, *walks), tile | OPTIONS)
