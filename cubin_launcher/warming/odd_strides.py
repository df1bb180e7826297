"""The calls in which a stride means nothing, and so may be anything.

Torch calls a tensor contiguous whatever the stride of an axis of size 1, and `.contiguous()` leaves
it so. The last token of a batch of one is such a tensor. A wrapper still sees that stride.
"""

import itertools
from collections.abc import Iterator, Sequence

from ..library.declare.calls import DeclaredCalls
from ..specs import TensorSpec
from ..symbolic import expr
from ..symbolic.expr import Expr, Values, leaves_of
from ..symbolic.spans import Span

_MAX_COMBINATIONS = 64
# It is a multiple of 16, as most strides are, and is no product of usual sizes.
_TYPICAL_STRIDE = 16 * 65_521


class OddStrides(DeclaredCalls):
    """The declared calls in which some Dims are 1, with any stride for each axis of size 1."""

    def __init__(self, usual: DeclaredCalls, ones: Sequence[Expr]) -> None:
        count = usual.device.multiprocessors
        super().__init__(usual.overload, usual.device, (count, count))
        self._fixed = dict.fromkeys(ones, 1)
        self._ranges |= dict.fromkeys(ones, Span.between(1, 1))
        self._typical |= self._fixed
        self.strides: list[Expr] = []
        for index, (_, spec) in enumerate(self.overload.parameters):
            if isinstance(spec, TensorSpec) and index not in self.overload.case:
                self._free_strides(index)
        self.addresses += self.strides  # Like an address, each is aligned in the specialised code.

    def _free_strides(self, index: int) -> None:
        sizes, values = self.sizes_of(index), Values(self._fixed.__getitem__)
        known = [values[size] if {*leaves_of(size)} <= {*self._fixed} else None for size in sizes]
        strides = [self.declared(index, "stride", axis) for axis in range(len(sizes))]
        for axis in (axis for axis, size in enumerate(known) if size == 1):
            strides[axis] = leaf = expr.stride(index, axis)
            self._ranges[leaf], self._typical[leaf] = Span.between(0, 2**31 - 1), _TYPICAL_STRIDE
            self.strides.append(leaf)
        self._declared[index] = (*sizes, *strides)


def odd_strides(usual: DeclaredCalls) -> Iterator[OddStrides]:
    """Yields each way in which sizes can be 1, with those that fix the fewest Dims first."""
    in_sizes = {
        leaf
        for index, (_, spec) in enumerate(usual.overload.parameters)
        if isinstance(spec, TensorSpec)
        for leaf in leaves_of(*usual.sizes_of(index))
    }
    choices = [leaf for leaf in usual.dims if leaf in in_sizes and usual.space.ranges[leaf].has(1)]
    counts = range(len(choices) + 1)
    picks = (pick for count in counts for pick in itertools.combinations(choices, count))
    for pick in itertools.islice(picks, _MAX_COMBINATIONS):
        if (calls := OddStrides(usual, pick)).strides:
            yield calls
