"""Tables of addresses that a wrapper makes, as in torch.tensor([x.data_ptr(), ...], device=...)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor

from ...lowering.address_tables import WORDS_PER_LAUNCH, FillCall
from ...outside.kinds import type_of
from ...outside.logged import Deferred, leaves
from ...plan.views import View
from ...symbolic.numbers import Int
from ...symbolic.scope import refuse
from ..addresses import address_of, is_address
from ..tensor import view_of
from ..trace import current_trace


class _HostTable(Deferred):
    """Stands for a table on the CPU, which can only be moved to the GPU."""

    def __init__(self, words: list[Int], shape: list[int], dtype: torch.dtype) -> None:
        self._words, self.shape, self.dtype = words, torch.Size(shape), dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Tensor

    def fixed(self) -> NoReturn:
        raise refuse("a table of addresses is used on the CPU", "only move it to the GPU")

    def __getattr__(self, name: str) -> NoReturn:
        self.fixed()

    @classmethod
    def __torch_function__(cls, _: object, __: object, args: Any = (), kwargs: Any = None) -> None:
        next(leaf for leaf in leaves((args, kwargs)) if type_of(leaf) is cls).fixed()

    def pin_memory(self) -> "_HostTable":
        return self

    def cuda(self, device: object = None, non_blocking: bool = False) -> Tensor:
        return self.to("cuda" if device is None else device)

    def to(self, device: Any = None, dtype: object = None, non_blocking: bool = False) -> Tensor:
        if not _is_gpu(device) or dtype not in (None, self.dtype):
            self.fixed()
        return self.filled(device=device)

    def filled(self, **options: Any) -> Tensor:
        trace, table = current_trace(), torch.empty(self.shape, dtype=self.dtype, **options)
        view, storages = view_of(table), trace.storages()
        words = [address_of(word, storages) if is_address(word) else word for word in self._words]
        for start in range(0, len(words), WORDS_PER_LAUNCH):
            part = replace(view, byte_offset=8 * start)
            trace.add_call(FillCall(part, words[start : start + WORDS_PER_LAUNCH]))
        trace.tables[view.storage] = [word for word in words if isinstance(word, View)]
        return table


def _is_gpu(device: object) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _table(data: object, dtype: torch.dtype | None = None, **options: Any) -> Any:
    items: list[Any] = [data]
    shape: list[int] = []
    while items and all(isinstance(item, (list, tuple)) for item in items):
        shape += {len(item) for item in items}
        items = [each for item in items for each in item]
    items = [int(item) if isinstance(item, numpy.integer) else item for item in items]
    is_whole = math.prod(shape) == len(items) and all(isinstance(item, int) for item in items)
    if not (is_whole and dtype in (None, torch.int64, torch.uint64)):
        raise refuse(
            "a tensor's address is put into a tensor that is not one of 64-bit integers",
            "give dtype=torch.int64, and rows of one length",
        )
    table, device = _HostTable(items, shape, dtype or torch.int64), options.get("device")
    is_on_host = str(torch.get_default_device() if device is None else device) == "cpu"
    return table if is_on_host else table.filled(**options)


def _new_table(x: Tensor, data: object, **options: Any) -> Any:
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
