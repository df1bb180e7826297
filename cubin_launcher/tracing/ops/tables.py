"""Tables of addresses that a wrapper makes, as in torch.tensor([x.data_ptr(), ...], device=...)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...lowering.address_tables import WORDS_PER_LAUNCH, FillCall
from ...outside.logged import leaves
from ...plan.views import View
from ...symbolic.scope import refuse
from ..addresses import address_of, is_address
from ..tensor import view_of
from ..trace import current_trace


def _table(data: object, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    items: list[Any] = [data]
    shape: list[int] = []
    while items and all(isinstance(item, (list, tuple)) for item in items):
        shape += {len(item) for item in items}
        items = [each for item in items for each in item]
    is_whole = math.prod(shape) == len(items) and all(isinstance(item, int) for item in items)
    if not (is_whole and dtype in (None, torch.int64, torch.uint64)):
        raise refuse(
            "a tensor's address is put into a tensor that is not one of 64-bit integers",
            "give dtype=torch.int64, and rows of one length",
        )
    trace, table = current_trace(), torch.empty(shape, dtype=dtype or torch.int64, **options)
    view, storages = view_of(table), trace.storages()
    words = [address_of(item, storages) if is_address(item) else item for item in items]
    for start in range(0, len(words), WORDS_PER_LAUNCH):
        part = replace(view, byte_offset=8 * start)
        trace.add_call(FillCall(part, words[start : start + WORDS_PER_LAUNCH]))
    trace.tables[view.storage] = [word for word in words if isinstance(word, View)]
    return table


def _new_table(x: Tensor, data: object, **options: Any) -> Tensor:
    like: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
    return _table(data, **like | options)


_RULES: dict[str, Any] = {
    "tensor": _table,
    "as_tensor": _table,
    "new_tensor": _new_table,
}


def rule_for(name: str, args: Sequence[object]) -> Callable[..., Tensor] | None:
    """Data that has no address is torch's to copy from the host."""
    return _RULES[name] if name in _RULES and any(map(is_address, leaves(tuple(args)))) else None
