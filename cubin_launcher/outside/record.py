"""What a stage that has run found outside, so that a trace can go through that stage again.

A warm call keeps only its *registers*: the values that its checks leave open. A stage's *notes* say
how to tell from those what each of its reads has found.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..shim.arguments import FlatArgument
from ..shim.objects import RELEASED
from . import kinds
from .checklist import Access, Phase, Read, Test
from .kinds import is_a, is_plain, type_of

# What these find does not depend on anything that a store could have changed since.
_NOT_NOTED = {Read.WRAPPER, Read.ARGUMENT, Read.COMPUTED, Read.VALUE, Read.WEAK, Read.TUPLE}
_NOT_NOTED |= {Read.DISTINCT, Read.CARRIED, Read.EARLIER_NUMBER}


class Source(NamedTuple):
    """Where a value is once its stage has run: `read` of `operand`, as in an access. TUPLE stands
    for a tuple or a list that is made of `parts`."""

    read: Read
    operand: Any
    kind: weakref.ref[type] | None = None  # The value's class, for when it has been freed.
    parts: tuple[Source, ...] = ()


class Notes(NamedTuple):
    reads: list[tuple[Read, tuple[Source, ...], Source]]  # Each with its operands and its value.
    stores: list[Source]  # What each early store returned.
    inputs: list[Source]
    outcome: tuple[Source, ...]  # The result and the exception of the real call before the stage.
    varied: frozenset[Hashable]  # The places of the plain values that were not built in.


class Sources:
    """Finds the Source of accesses, and gives a register to each that needs one."""

    def __init__(self, first_register: int) -> None:
        self.handed_on: list[Access] = []
        self.found: dict[Access, Source] = {}
        self.first_register = first_register

    def of(self, value: Any) -> Source:
        if type_of(value) is not Access:
            return Source(Read.VALUE, value)
        if value not in self.found:
            self.found[value] = self._find(value)
        return self.found[value]

    def _find(self, access: Access) -> Source:
        kind = weakref.ref(type_of(access.value))
        if access.items is not None:
            return Source(Read.TUPLE, None, kind, tuple(map(self.of, access.items)))
        if access.same_as is not None:
            return self.of(access.same_as)
        if access.test in (Test.IS, Test.EQUAL):
            return self.of(access.expected)
        if access.test is Test.IS_WEAKLY:
            return Source(Read.WEAK, access.expected)
        if access.read in (Read.WEAK, Read.CARRIED):
            return Source(access.read, access.operands[0], kind)
        if access.read is Read.VALUE and access.phase is not Phase.LATE:
            return self.of(access.operands[0])
        self.handed_on.append(access)
        return Source(Read.CARRIED, self.first_register + len(self.handed_on) - 1, kind)

    def notes(
        self,
        accesses: Iterable[Access],
        inputs: Iterable[Access],
        outcome: Iterable[Access],
        varied: Iterable[Hashable],
    ) -> Notes:
        """Takes the accesses that the stage's checklist keeps."""
        reads, stores = [], []
        for access in accesses:
            if access.phase is Phase.LATE or _is_computed(access):
                continue
            if access.is_store:
                stores.append(self.of(access if access.test else None))
            elif (source := self.of(access)) and access.read not in _NOT_NOTED:
                reads.append((access.read, tuple(map(self.of, access.operands)), source))
        given = [*map(self.of, inputs)], tuple(map(self.of, outcome))
        return Notes(reads, stores, *given, frozenset(varied))


def _is_computed(access: Access) -> bool:
    """Whether the access only builds a value for an early store, and so has none in a trace."""
    return (
        access.phase is Phase.EARLY
        and access.value is None
        and not (access.test or access.is_store)
    )


class Registers:
    """A call's registers, in which an empty tensor stands for each that has been freed."""

    def __init__(self, values: Sequence[object]) -> None:
        self.values = [*values]
        self._tuples: dict[int, object] = {}

    def at(self, source: Source) -> Any:
        if source.read is not Read.CARRIED and source.read is not Read.TUPLE:
            return source.operand() if source.read is Read.WEAK else source.operand
        kind: Any = source.kind and source.kind()
        if source.read is Read.TUPLE:
            if id(source) not in self._tuples:
                self._tuples[id(source)] = kinds.sequence_of(kind, map(self.at, source.parts))
            return self._tuples[id(source)]
        if self.values[source.operand] is RELEASED:
            kind = kind if kind and issubclass(kind, torch.Tensor) else torch.Tensor
            self.values[source.operand] = torch.empty(0, device="cpu").as_subclass(kind)
        return self.values[source.operand]


def key_of(value: Any) -> Hashable:
    if is_a(value, tuple):
        return tuple(map(key_of, tuple.__iter__(value)))
    return (type_of(value), repr(value)) if is_plain(value) else id(value)


class Record:
    """What one stage found in one call. `arguments` ends with the inputs that it found."""

    def __init__(
        self, notes: Notes, registers: Registers, arguments: Sequence[FlatArgument]
    ) -> None:
        self.varied, self._registers = notes.varied, registers
        self.outcome = [*map(registers.at, notes.outcome)]
        self._stores = deque(map(registers.at, notes.stores))
        self._found: defaultdict[Hashable, deque[object]] = defaultdict(deque)
        for read, operands, source in notes.reads:
            key = read, *(key_of(registers.at(operand)) for operand in operands)
            self._found[key].append(registers.at(source))
        inputs = zip(notes.inputs, arguments[len(arguments) - len(notes.inputs) :], strict=True)
        self._inputs = {id(registers.at(source)): argument for source, argument in inputs}

    def hand_back(self, access: Access) -> None:
        """Gives the access the value that it had then, if the stage made it."""
        operands = (each.value if isinstance(each, Access) else each for each in access.operands)
        if found := self._found.get((access.read, *map(key_of, operands))):
            access.value = found.popleft() if len(found) > 1 else found[0]
            access.is_recorded = True

    def next_store(self) -> object:
        return self._stores.popleft() if self._stores else None

    def described(self, tensor: object) -> FlatArgument | None:
        """Returns what the tensor was as an input, or None if it was none."""
        return self._inputs.get(id(tensor))
