"""Turning what a wrapper has computed from data_ptr() back into the memory that it points to."""

from collections.abc import Iterable

from ..dtypes import BYTE
from ..plan.views import Address, Storage
from ..symbolic.expr import leaves_of
from ..symbolic.numbers import Symbolic, expr_of, settle
from ..symbolic.scope import refuse


def is_address(value: object) -> bool:
    return isinstance(value, Symbolic) and expr_of(settle(value)).is_address


def address_of(value: int, storages: Iterable[Storage]) -> Address:
    """Takes an address into one of these storages."""
    bases = {*leaves_of(expr_of(value))}
    for storage in storages:
        if expr_of(storage.address()) in bases:
            offset = value - storage.address()
            if not expr_of(offset).sources & {"address", "buffer_address"}:
                return Address(storage, BYTE, (), (), offset, covers_storage=False)
    raise refuse(
        "a number is made from a tensor's address, and is not that address plus an offset",
        "pass the tensor itself, or a view of it",
    )
