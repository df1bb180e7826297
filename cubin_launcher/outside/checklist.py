"""A checklist: the accesses of one trace, in the form that csrc/python/checklist.h repeats."""

from __future__ import annotations

import copy
import enum
import functools
import re
import reprlib
import struct
import textwrap
import types
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import TraceError
from ..shim.loader import native
from ..shim.objects import ABSENT
from .kinds import is_a, is_plain, type_of

_MEMBER = re.compile(r"\._(?:parameters|buffers|modules)\['(\w+)'\]")


class Read(enum.IntEnum):
    """How an access gets its value from its operands. A value that is not there is ABSENT."""

    WRAPPER = 0
    ARGUMENT = 1  # The object that is this flat argument.
    COMPUTED = 2  # The tuple that the plan has computed for the stores of this phase.
    VALUE = 3
    WEAK = 4
    ITEM = 5
    MEMBER = 6
    LENGTH = 7
    TRUTH = 8
    CLASS_ATTRIBUTE = 9  # Of a weakly held class, with no descriptor applied.
    ATTRIBUTES = 10  # An object's __dict__.
    DESCRIPTOR = 11
    GLOBALS = 12
    CELL = 13
    CONTENTS = 14  # Of a cell.
    TUPLE = 15
    CALL = 16
    DISTINCT = 17
    CARRIED = 18  # The value in this register.
    EARLIER_NUMBER = 19  # Of an earlier stage's inputs; see Passage::Number in the shim.


class Test(enum.IntEnum):
    """What the value must be. The last three compare with a weak reference."""

    NONE = 0
    IS = 1
    EQUAL = 2
    IS_WEAKLY = 3
    TYPE = 4
    CODE = 5


class Phase(enum.IntEnum):
    CHECKS = 0  # Before a plan is chosen. Nothing is changed.
    EARLY = 1  # Before the launches.
    LATE = 2  # After them, when the call's new tensors exist.


@dataclass(eq=False, slots=True)
class Access:
    read: Read
    operands: tuple[object, ...]  # Each is an Access or a constant.
    phase: Phase
    label: str  # How the user would write the value.
    line: str
    value: Any = None  # What it was in the trace.
    keywords: tuple[str, ...] = ()  # The names of a call's last operands.
    in_argument: bool = False
    test: Test = Test.NONE
    expected: object = None
    is_store: bool = False
    is_recorded: bool = False  # Whether its value is the one that a replay was handed back.
    stage: int = 0  # The latest stage that makes it.
    items: list[Access] | None = None  # If the wrapper gets a tuple of what these have found.
    same_as: Access | None = None  # The access that first found the same object.
    is_fresh: bool = False  # Whether a list counts as such a tuple, since nothing else holds it.

    def needs(self) -> list[Access]:
        return [each for each in (*self.operands, self.expected) if type_of(each) is Access]  # type: ignore[misc]


class Findings(NamedTuple):
    """How many accesses have been made, and the values of those that something else needs."""

    made: int
    values: tuple[object, ...]


class _Note(NamedTuple):
    label: str
    line: str
    expected: str  # It is empty where nothing is tested.


class Checklist:
    """Holds plain constants, and only weak references to the objects that it checks."""

    def __init__(
        self,
        accesses: Sequence[Access],
        inputs: Sequence[Access],
        result: Access | None,
        handed_on: Sequence[Access] | None = None,
    ) -> None:
        """`result`, the last access, gives the wrapper's result where the plan does not. A stage
        has `handed_on`, the values for its registers, and its result may be a real call."""
        roots = [*inputs, *(handed_on or ()), *filter(None, [result])]
        in_order = needed(accesses, roots)
        used = {*roots, *(source for access in in_order for source in access.needs())}
        kept = sorted(in_order, key=lambda access: access.phase)
        places = {a: place for place, a in enumerate(a for a in kept if a in used)}

        def operand(value: Any) -> tuple[int, object]:
            return (places[value], None) if type_of(value) is Access else (-1, value)

        described = tuple(
            (
                a.read,
                (*map(operand, a.operands),),
                a.keywords,
                a.test,
                operand(a.expected),
                a in used,
            )
            for a in kept
        )
        ends = [sum(a.phase <= phase for a in kept) for phase in (Phase.CHECKS, Phase.EARLY)]
        self.inputs = tuple(places[access] for access in inputs)
        self.input_labels = [as_written(access.label) for access in inputs]
        self.only_checks = ends[0] == len(kept) and not inputs
        self._notes = [_Note(as_written(a.label), a.line, _expectation(a)) for a in kept]
        self._stores = [
            f"{as_written(a.label)}  # {a.line}" for a in kept if a.is_store and a.read is Read.CALL
        ]
        self.late_stores = [
            f"{as_written(a.label)} at {a.line}"
            for a in kept[ends[1] :]
            if a.is_store and a.read is Read.CALL
        ]
        self._arguments = {place for place, a in enumerate(kept) if a.read is Read.ARGUMENT}
        self._real_call = [
            f"{a.label}  # {a.line}" for a in kept if a.is_store and a.read is Read.TUPLE
        ]
        self._checks_end = ends[0]
        refuse = functools.partial(_refuse_other_answer, self._notes)
        handed = tuple(places[access] for access in handed_on or ())
        # For a stage, this has the Sequel of each plan.
        self.sequels: list[object] | None = None if handed_on is None else []
        self.native = native().Checklist(
            described, self.inputs, *ends, ABSENT, refuse, handed, self.sequels
        )
        # Checklists with equal keys do the same. The native one keeps the ids in it valid.
        self.key = tuple(map(_key_of, described)), self.inputs, *ends, handed, handed_on is None
        values = tuple(access.value for access in kept[: ends[1]] if access in used)
        self._first_findings = Findings(ends[1], values)

    def take_findings(self) -> Findings:
        """Returns, once, what the trace itself found up to its late stores."""
        found, self._first_findings = self._first_findings, Findings(0, ())
        return found

    def without_objects(self) -> Checklist:
        """Returns a copy that can only describe itself, and so keeps no stored object alive."""
        made = copy.copy(self)
        del made.native, made.sequels
        return made

    def change_at(self, place: int, value: object) -> tuple[str, str]:
        """Takes a check that failed, and what it found. Returns what has changed, and how."""
        note, now = self._notes[place], _shown(value)
        if value is None and place in self._arguments:  # The shim keeps no object for these.
            now = "None, a bool, a number or bytes"
        change = f"was {note.expected} and is now {now}" if now != note.expected else "changed"
        return note.label, f"{note.label} {change}"

    def describe(self) -> dict[str, list[str]]:
        """Returns sections for explain()."""
        checks = [note for note in self._notes[: self._checks_end] if note.expected]
        lines = {
            f"{n.label} is {n.expected}  # {n.line}": None for n in checks if n.expected != "absent"
        }
        absent = {note.label: None for note in checks if note.expected == "absent"}
        rest = textwrap.wrap(
            f"absent: {', '.join(absent)}", 96, subsequent_indent="  ", break_long_words=False
        )
        return {
            "outside guards": [*lines, *(rest if absent else ())],
            "repeated on each call": self._stores,
            "then a real call": self._real_call,
        }


def needed(accesses: Sequence[Access], roots: Iterable[Access]) -> list[Access]:
    wanted = {*roots}
    for access in reversed(accesses):
        if access.test or access.is_store or access in wanted:
            wanted.update([access, *access.needs()])
    return [access for access in accesses if access in wanted]


def _key_of(described: tuple[Any, ...]) -> Hashable:
    read, operands, *rest = described
    return read, _as_key(operands, is_operand=True), _as_key(tuple(rest))


def _as_key(value: Any, *, is_operand: bool = False) -> Hashable:
    kind = type_of(value)
    if kind is tuple:
        return tuple(_as_key(item, is_operand=is_operand) for item in value)
    # A cache's key that the wrapper has made, such as a frozen dataclass, is new in each trace.
    is_data = is_operand and is_a(kind.__hash__, types.FunctionType) and not callable(value)
    if is_data and not is_plain(value) and (attributes := native().attributes_of(value)):
        return id(kind), _as_key(tuple(attributes.items()))
    if issubclass(kind, float):
        return kind, struct.pack("d", value)
    if is_plain(value) or kind in (Read, Test):
        return kind, value if kind.__hash__ and kind is not slice else repr(value)
    return id(value)


def as_written(label: str) -> str:
    """Hides the dicts through which a module's __getattr__ finds its members."""
    return _MEMBER.sub(lambda found: f".{found[1]}", label)


def _expectation(access: Access) -> str:
    expected: Any = access.expected
    if type_of(expected) is Access:
        return f"the same object as {as_written(expected.label)}"
    return _shown(access.value) if access.test else ""


def _shown(value: Any) -> str:
    if value is ABSENT:
        return "absent"
    if is_plain(value):
        return reprlib.repr(value)
    if is_a(value, enum.Enum):
        return f"{type_of(value).__name__}.{value._name_}"
    if is_a(value, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)):
        kind = "class" if is_a(value, type) else type_of(value).__name__.rpartition("or_")[2]
        return f"the {kind} {getattr(value, '__name__', '')}"
    return f"a {type_of(value).__name__}"


def _refuse_other_answer(notes: Sequence[_Note], place: int, answer: object) -> TraceError:
    note = notes[place]
    before, now = note.expected or "fine", "raising" if answer is ABSENT else _shown(answer)
    return TraceError(
        f"{note.line}: {note.label} was {before} when the wrapper was traced and is now {now}, so "
        "it is a generator, a clock or other state in native code; call it outside the jitted "
        "function, and pass its result"
    )


def weakly(value: object) -> weakref.ref[object] | None:
    """Returns the one plain weak reference to `value`, or None if its type allows none."""
    return weakref.ref(value) if type_of(value).__weakrefoffset__ else None
