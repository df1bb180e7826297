"""The objects that a trace has reached outside itself, and the accesses by which it did.

An object is *known* from the moment that the wrapper reads it from outside. Any other object was
made during the call, and the wrapper may do with it what it likes.
"""

from __future__ import annotations

import abc
import enum
import functools
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy
import torch

from ..shim import objects
from ..shim.objects import ABSENT
from ..specs import TensorSpec
from ..symbolic.numbers import Symbolic, settle
from ..symbolic.scope import Guard, active_scope
from ..user_code import user_line
from . import identity, kinds, trust
from .checklist import Access, Phase, Read, Test, as_written, weakly
from .interfaces import RealCalls, Tracer
from .kinds import are_same, cell_value, is_a, is_plain, like, type_of
from .logged import Text
from .record import Record
from .trust import Trust

_S = TypeVar("_S")

# A longer tuple of plain values is compared as a whole, until it is first found changed.
_MAX_ITEMS_TO_OPEN = 16

_SCALAR_BASES: dict[type, Any] = {int: int.__int__, float: float.__float__, str: str.__str__}
_SCALAR_BASES[bytes] = bytes.hex
_DEFAULTS = [vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")]
_OWNER, _NAME = (vars(types.BuiltinFunctionType)[name] for name in ("__self__", "__name__"))


@dataclass(eq=False)
class Known:
    """An outside object. The fields after `seen` are for containers, cells and a __dict__."""

    value: Any
    access: Access
    seen: Any  # What the wrapper gets: a traced tensor for an input, or else the object itself.
    unusable: Exception | None = None  # Why a tensor could not become an input.
    prefix: str | None = None  # For a dict of attributes or globals, what comes before a name.
    library: str | None = None  # For a library's globals, the name of the module.
    entries: dict[Any, Any] = field(default_factory=dict)  # What is under each key by now.
    copy: Any = None  # Once the wrapper needs all of it, a container of what it is to see.
    length: Any = None
    truth: bool | None = None
    before: tuple[Any, ...] | None = None  # What it held before the first change.
    changes: list[Callable[[Any], object]] = field(default_factory=list)  # To bring a copy up.
    loose_keys: list[object] = field(default_factory=list)  # Symbolic keys that are not pinned.
    changed_keys: set[object] = field(default_factory=set)  # It has `...` if any may have changed.
    late_keys: set[object] = field(default_factory=set)  # The same, for stores not yet made.
    is_compared: bool = False  # Whether it matters which other objects it is not.
    was_kept: bool = False  # It was found in a tuple or a cell that is not in an argument.
    snapshot: Any = None  # Its state when it was given to code that is not observed.

    def clear(self) -> None:
        self.entries, self.changes, self.loose_keys = {}, [], []
        self.changed_keys, self.late_keys, self.is_compared = set(), set(), False
        self.copy = self.length = self.truth = self.before = self.snapshot = None

    @property
    def label(self) -> str:
        return self.access.label

    def label_of(self, key: object) -> str:
        if self.prefix is not None and type_of(key) is str:
            return f"{self.prefix}{key}"
        return f"{self.label}[{repr(key) if is_plain(key) else '...'}]"


class LateStore(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]
    label: str
    line: str


class State(abc.ABC):
    """`history` has, by place, the plain values that the function's earlier traces found. It is
    None for a *sealed* trace, whose plan can have no inputs but its arguments, and no stores."""

    def __init__(self, tracer: Tracer, history: dict[Hashable, object] | None) -> None:
        self.tracer, self.is_sealed = tracer, history is None
        self._history = {} if history is None else history
        self.known: dict[int, Known] = {}  # By the id of the object, and of what stands for it.
        self.aliases: list[object] = []  # The copies and the like that stand for a known object.
        self.made_cells: set[int] = set()
        self.seeded: list[object] = []  # The random generators that the wrapper has made.
        self.generators = weakref.WeakSet[Any]()  # Those of Python's that it has made.
        self.released: dict[int, object] = {}  # By id; see release.py.
        self._originals = weakref.WeakKeyDictionary[Any, object]()
        self.is_ignoring_call = False  # Whether what the running call sets off is left unobserved.
        self.has_entered_autocast = False
        self.needs_owners = False  # A sealed trace has had to guess about a tensor's object.
        self.real: RealCalls | None = None
        self.stage = 0
        self.record: Record | None = None  # If this stage has run already, what it found.
        self.calling: object = None  # The Python function that is about to be called.
        self.accesses: list[Access] = []
        self.clear_accesses()
        self.clear_reads()

    def clear_accesses(self) -> None:
        # A tuple's access and its items' refer to each other, and what they have found must not
        # wait for a collection.
        for item in (item for access in self.accesses for item in access.items or ()):
            item.operands = () if item.read is Read.ITEM else item.operands
        self.accesses = []
        self.inputs: list[Access] = []
        self.clocks: list[Access] = []
        self.outcome: list[Access] = []  # The result and the exception of the last real call.
        self.varied: set[Hashable] = set()
        self._label_counts: Counter[str] = Counter()
        self.undo: list[Callable[[], object]] = []  # These take back the early stores.
        self.serves_one_call = False  # Something happened that the checklist does not repeat.
        self.has_number_keys = False
        self.guards_before_cache: set[Guard] = set()

    def clear_reads(self) -> None:
        self.origins: dict[int, list[Access]] = {}  # By id, where a string or a tuple was found.
        self.numbers: dict[int, Access] = {}  # By id, where a symbolic number was found.
        self.answers: dict[object, Any] = {}  # Reads that are no container's, each made once.
        self.class_attributes: dict[str, dict[type, Any]] = {}
        self.early_values: list[object] = []  # What the plan must compute for the early stores.
        self.late_stores: list[LateStore] = []
        self.handed_out: list[tuple[object, Any]] = []  # Objects of the call's, with a snapshot.
        self.watched: list[Known] = []
        self.earlier_arrays: list[tuple[object, Any]] = []  # A replay's copies, with snapshots.
        self.kept: list[object] = []  # No id in the tables above may be given out again.
        self.changed_natively: set[str] = set()  # The packages whose native code has been repeated.
        self._number_inputs: list[tuple[object, Access]] = []

    # Rules and calls need each other, so calls.py, which comes after the rules, defines these five.

    @abc.abstractmethod
    def resolve(self, function: Any, is_discarded: bool = False) -> Any:
        """Returns what to call in the place of `function`, so that what it does is guarded."""

    @abc.abstractmethod
    def run(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Calls `function` as it is. Library code that it runs counts as the wrapper's."""

    @abc.abstractmethod
    def call(self, function: Any, /, *args: object, **kwargs: object) -> Any:
        """Calls `function` as a call in the wrapper's own code would."""

    @abc.abstractmethod
    def hand_over(self, value: object, receiver: str) -> Any:
        """See handover.py."""

    @abc.abstractmethod
    def keep_for_this_call(self, value: object) -> object:
        """See release.py."""

    @property
    def is_finishing(self) -> bool:
        """Whether the rest of the call is really made, so that no plan will repeat it."""
        return self.real is not None and self.real.is_finishing

    def substitute(self, made: _S, original: object) -> _S:
        """Notes that native code gets a partial or a generator in place of `original`."""
        self._originals[made] = original
        return made

    def original_of(self, value: object) -> object:
        can_be_substitute = type_of(value) in (functools.partial, types.GeneratorType)
        return self._originals.get(value, value) if can_be_substitute else value

    def access(
        self, read: Read, operands: Sequence[object], label: str, value: object = None
    ) -> Access:
        made = Access(read, tuple(operands), Phase.CHECKS, label, user_line(), value)
        made.stage = self.stage
        if self.record is not None:
            self.record.hand_back(made)
        if sources := made.needs():
            self.take_in(*sources)
            made.phase = max(source.phase for source in sources)
            made.in_argument = any(source.in_argument for source in sources)
        self.accesses.append(made)
        return made

    def take_in(self, *accesses: object) -> None:
        """Adds to this stage each access that an earlier one has left."""
        for access in accesses:
            if isinstance(access, Access) and access.stage != self.stage:
                access.stage = self.stage
                self.accesses.append(access)

    def expect(self, access: Access, test: Test, expected: object) -> None:
        self.take_in(access, expected if type_of(expected) is Access else None)
        if access.test == test and access.expected is expected:
            return
        is_earlier = type_of(expected) is Access and access is not self.accesses[-1]
        if access.test or is_earlier:
            access = self.access(Read.VALUE, [access], access.label, access.value)
        access.test, access.expected = test, expected
        access.phase = max(each.phase for each in (access, *access.needs()))

    def expect_identity(self, access: Access) -> None:
        reference = weakly(access.value)
        if reference is None:
            self.expect(access, Test.IS, access.value)
        else:
            self.expect(access, Test.IS_WEAKLY, reference)

    def expect_type(self, access: Access) -> None:
        kind = type_of(access.value)
        self.expect(access, Test.TYPE, weakref.ref(kind))
        self.adopt(kind)

    def narrow_to_this_call(self) -> None:
        """Comes before a check that may fill a cache. Only calls for which the wrapper itself would
        get here, and with the same key, are to make that check."""
        self.guards_before_cache.update(getattr(active_scope(), "guards", ()))
        self.has_number_keys = True
        for number, access in self._number_inputs:
            if not is_a(settle(number), Symbolic):
                self.expect(access, Test.EQUAL, access.value)

    def read(self, read: Read, operands: Sequence[object], label: str, value: object) -> Any:
        """Notes a read that has found `value`, and returns what the wrapper is to see."""
        return self.see(self.access(read, operands, label, value))

    def see(self, access: Access, *, varies: bool = False) -> Any:
        """Guards an access's value or makes it an input. Returns what the wrapper is to see."""
        value, kind = access.value, type_of(access.value)
        if value is None or value is ABSENT or kind is bool:
            self.expect(access, Test.IS, value)
        elif (known := self.known.get(id(value))) is not None:
            self._see_again(access, known)
            known.was_kept |= _is_kept(access)
            return known.seen
        elif kind is tuple or (is_a(value, tuple) and not (kind.__dictoffset__ or is_plain(value))):
            return self.note_origin(access, self._see_tuple(access, varies))
        elif kind is list and access.is_fresh:
            return [*self._see_tuple(access, varies)]
        elif is_plain(value):
            return self._see_plain(access, varies)
        elif kind in weakref.ProxyTypes and (referent := kinds.referent_of(value)) is not ABSENT:
            self.expect_type(access)
            return self.read(Read.CALL, [kinds.referent_of, access], access.label, referent)
        elif objects.is_array(value):
            seen = self._see_array(access)
            if known := self.known.get(id(value)):
                known.was_kept = _is_kept(access)
            return seen
        else:
            self._see_object(access)
        return value

    def find(self, value: Any) -> Known | None:
        """Returns the record of an outside object, or None for one that the call has made."""
        known = self.known.get(id(value))
        if (
            known is None
            and is_a(value, (types.ModuleType, type, enum.Enum))
            and identity.is_named(value)
        ):
            return self.adopt(value)
        return known

    def adopt(self, value: Any) -> Known | None:
        """Makes an object known that did not come from an observed read, and so is always there."""
        if id(value) not in self.known and not is_plain(value):
            reference = weakly(value)
            read, operand = (Read.VALUE, value) if reference is None else (Read.WEAK, reference)
            is_named = is_a(value, (types.ModuleType, type, types.FunctionType))
            label = getattr(value, "__name__", "") if is_named else f"<{type_of(value).__name__}>"
            access = self.access(read, [operand], label, value)
            if is_a(value, (types.ModuleType, type, enum.Enum, dict, types.CellType)):
                self.register(access)
            else:
                self.see(access)
        return self.known.get(id(value))

    def register(self, access: Access, seen: object = ABSENT) -> Known:
        """Makes the access's value known. It is for the caller to check what kind it is."""
        value = access.value
        if (known := self.known.get(id(value))) is not None:
            self._see_again(access, known)
            return known
        known = self.known[id(value)] = Known(value, access, value if seen is ABSENT else seen)
        self.known[id(known.seen)] = known
        for base in value.__bases__ if is_a(value, type) else ():
            self.adopt(base)
        return known

    def add_alias(self, copy: object, known: Known) -> None:
        """Makes `copy` count as the known container, wherever the wrapper comes across it."""
        self.known[id(copy)] = known
        self.aliases.append(copy)

    def note_origin(self, access: Access, seen: Any) -> Any:
        self.origins.setdefault(id(seen), []).append(access)
        self.kept.append(seen)
        return seen

    def globals_of(self, namespace: dict[str, Any]) -> Known:
        if (known := self.known.get(id(namespace))) is None:
            module = sys.modules.get(namespace.get("__name__"))  # type: ignore[arg-type]
            if is_a(module, types.ModuleType) and vars(module) is namespace:
                return self.attributes_of(self.adopt(module), namespace)  # type: ignore[arg-type]
            known = self.register(self.access(Read.VALUE, [namespace], "globals()", namespace))
        known.prefix = known.prefix or ""
        return known

    def attributes_of(self, owner: Known, attributes: dict[str, Any]) -> Known:
        """Returns the record of `attributes`, which is the __dict__ of `owner`."""
        if (known := self.answers.get((owner, "__dict__"))) is None:
            label = f"{owner.label}.__dict__"
            access = self.access(Read.ATTRIBUTES, [owner.access], label, attributes)
            known = self.answers[owner, "__dict__"] = self.register(access)
            known.prefix = f"{owner.label}." if known.prefix is None else known.prefix
            if is_a(owner.value, types.ModuleType):
                name = attributes.get("__name__")
                known.library = None if trust.of_module(name) is Trust.USERS else name
        return known

    def _see_again(self, access: Access, known: Known) -> None:
        access.same_as = known.access
        if known.access.read is Read.WEAK:
            self.expect_identity(access)
        else:
            self.expect(access, Test.IS, known.access)

    def varies(self, label: str, value: object) -> bool:
        """Whether an earlier trace has found another value here. Two closures of one decorator
        have variables of the same name, so each use of a label is a place of its own."""
        self._label_counts[label] += 1
        place = self.stage, label, self._label_counts[label]
        if self.record is not None:
            is_varied = place in self.record.varied
        else:
            earlier = self._history.setdefault(place, value)
            if is_varied := earlier is ABSENT or repr(earlier) != repr(value):
                self._history[place] = ABSENT
        self.varied.update([place] * is_varied)
        return is_varied

    def _see_plain(self, access: Access, varies: bool) -> object:
        value, kind = access.value, type_of(access.value)
        can_vary = not self.is_sealed and access.phase is Phase.CHECKS
        is_number = kind in (int, float) or (access.in_argument and is_a(value, numpy.number))
        if (
            can_vary
            and is_number
            and (varies or access.in_argument or self.varies(access.label, access.value))
        ):
            number = self.as_input(access)
            if not isinstance(number, Exception):
                self.numbers[id(number)] = access
                self._number_inputs.append((number, access))
                return number
        if can_vary and kind is str and self.varies(access.label, access.value):
            self.expect_type(access)
            text = Text.of(str, [value], lambda: self.expect(access, Test.EQUAL, value))
            return self.note_origin(access, text)
        self.expect(access, Test.EQUAL, value)
        return self.note_origin(access, value) if kind is str else value

    def _see_tuple(self, access: Access, varies: bool) -> Any:
        value = access.value
        if len(value) > _MAX_ITEMS_TO_OPEN and is_plain(value) and not access.in_argument:
            varies = varies or self.varies(access.label, access.value)
            if self.is_sealed or not varies:
                self.expect(access, Test.EQUAL, value)
                return value
        self.expect_type(access)
        length = self.access(Read.LENGTH, [access], f"len({access.label})", len(value))
        self.expect(length, Test.EQUAL, len(value))
        names = getattr(type_of(value), "_fields", None)
        items, access.items, given = [], [], kinds.items_of(value)
        for index, item in enumerate(given):
            label = f"{access.label}.{names[index]}" if names else f"{access.label}[{index}]"
            access.items.append(found := self.access(Read.ITEM, [access, index], label, item))
            found.is_fresh = access.is_fresh
            items.append(self.see(found, varies=varies))
        return value if are_same(given, items) else like(value, items)

    def as_input(self, access: Access) -> object:
        made = self.tracer.make_input(access.value, as_written(access.label), access.in_argument)
        if not isinstance(made, Exception):
            self.take_in(access)
            self.inputs.append(access)
        return made

    def _see_array(self, access: Access) -> object:
        can_be_input = not self.is_sealed and access.phase is Phase.CHECKS
        if can_be_input and self.stage and is_a(access.value, torch.Tensor):
            self.expect_type(access)  # Most such tensors only go on to another real call.
            return self.register(access, self.tracer.make_dormant()).seen
        made = self.as_input(access) if can_be_input else None
        if made is None or isinstance(made, Exception):
            self.expect_type(access)
            self.register(access).unusable = made
            self.needs_owners |= self.is_sealed
            return access.value
        if not isinstance(access.value, TensorSpec):  # Each use of a spec is a tensor.
            self.register(access, made)
        return made

    def _see_object(self, access: Access) -> None:
        value, kind = access.value, type_of(access.value)
        is_anchor = access.read in (Read.WEAK, Read.VALUE)
        self.register(access)
        if kind is types.FunctionType:
            self._see_function(access)
        elif kind is types.BuiltinFunctionType and identity.is_bound(value):
            self.expect_type(access)
            for part in (_OWNER, _NAME):
                label = f"{access.label}.{part.__name__}"
                self.read(Read.DESCRIPTOR, [access, part], label, part.__get__(value))
        elif identity.is_known_by_identity(value):
            if not is_anchor:
                self.expect_identity(access)
            self.adopt(kind)
        else:
            self.expect_type(access)
            is_closed = trust.of(kind) not in (*trust.OBSERVED, Trust.LOGGING, Trust.THREADS)
            if (
                is_closed
                and access.phase is Phase.CHECKS
                and not (is_anchor or kinds.is_fixed(kind) or identity.is_libraries_data(value))
            ):
                self.expect_identity(access)  # Its methods read it unobserved.
            for base, convert in _SCALAR_BASES.items():
                if issubclass(kind, base):
                    found = self.access(Read.CALL, [convert, access], access.label, convert(value))
                    self.expect(found, Test.EQUAL, found.value)

    def _see_function(self, access: Access) -> None:
        """Checks a function by its code, so that closures and reloaded copies can share a plan."""
        function, level = access.value, trust.of(access.value)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if level not in trust.OBSERVED:
            self.expect_identity(access)
            # It may be a decorator, whose own reads nobody will see.
            cells = ((n, c if identity.holds_users_callable(c) else None) for n, c in cells)  # type: ignore[assignment]
        else:
            self.expect(access, Test.CODE, weakref.ref(function.__code__))
        for index, (name, cell) in enumerate(cells):
            if cell is not None and name != "__class__":
                known = self.register(self.access(Read.CELL, [access, index], name, cell))
                if level not in trust.OBSERVED:
                    self.contents_of(known)
        if level is Trust.USERS:
            label = f"{access.label}.__globals__"
            known = self.register(self.access(Read.GLOBALS, [access], label, function.__globals__))
            known.prefix = known.prefix or ""
            for descriptor in _DEFAULTS:
                if defaults := descriptor.__get__(function):
                    label = f"{access.label}.{descriptor.__name__}"
                    found = self.access(Read.DESCRIPTOR, [access, descriptor], label, defaults)
                    self._see_defaults(found)

    def _see_defaults(self, access: Access) -> None:
        """Python itself puts the defaults into the frame, so none of them can be symbolic."""
        defaults = access.value
        if is_plain(defaults):
            self.expect(access, Test.EQUAL, defaults)
            return
        length = self.access(Read.LENGTH, [access], f"len({access.label})", len(defaults))
        self.expect_type(access)
        self.expect(length, Test.EQUAL, len(defaults))
        for key, value in defaults.items() if is_a(defaults, dict) else enumerate(defaults):
            item = self.access(Read.ITEM, [access, key], f"{access.label}[{key!r}]", value)
            if is_plain(value):
                self.expect(item, Test.EQUAL, value)
            else:
                self.see(item)

    def contents_of(self, cell: Known) -> Any:
        if None not in cell.entries:
            found = cell_value(cell.value)
            cell.entries[None] = self.read(Read.CONTENTS, [cell.access], cell.label, found)
        return cell.entries[None]


def _is_kept(access: Access) -> bool:
    """Whether the access reads from where a cache would keep the arguments of a call."""
    holder = access.operands[0] if access.read is Read.ITEM else None
    in_tuple = isinstance(holder, Access) and is_a(holder.value, tuple)
    return (in_tuple or access.read is Read.CONTENTS) and not access.in_argument
