"""What is done before each instruction that can touch outside state.

Python always runs the instruction itself. A handler steers it, by replacing an operand with one
that does the work, or by returning a function that corrects the result afterwards.
"""

import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from ..compat import torch_api
from ..shim.loader import native
from ..shim.objects import ABSENT
from ..symbolic.numbers import Identity, Symbolic, peek, pin
from ..symbolic.scope import active_scope, refuse
from . import (
    attributes,
    builtin_rules,
    bytecode,
    contents,
    handover,
    kinds,
    logged,
    stores,
    text,
    trust,
)
from .bytecode import Instruction
from .handover import opened
from .interfaces import RealCalls
from .kinds import container_base, defined, is_a, type_of
from .logged import Reading, Text
from .state import Known, State
from .trust import Trust

Afterwards = Callable[[types.FrameType], object] | None

_NEEDING_PLAIN_NUMBERS = {"__hash__", "__index__", "__int__", "__float__"}
_IN_PLACE = {"+=": "iadd", "-=": "isub", "*=": "imul", "&=": "iand", "|=": "ior", "^=": "ixor"}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ARITHMETIC |= {"//": operator.floordiv, "%": operator.mod, "**": operator.pow}


class _Proxy:
    """Takes an operand's place. Whatever the instruction asks of it, it calls `work` instead."""

    __slots__ = ("work",)

    def __init__(self, work: Callable[..., object]) -> None:
        _WORK.__set__(self, work)


_WORK = vars(_Proxy)["work"]
for _name in ("getattribute", "setattr", "delattr", "getitem", "setitem", "delitem", "contains"):
    setattr(_Proxy, f"__{_name}__", lambda self, *args: _WORK.__get__(self)(*args))
for _name in {*_IN_PLACE.values(), *(f.__name__ for f in _ARITHMETIC.values())}:
    setattr(_Proxy, f"__{_name}__", vars(_Proxy)["__getitem__"])


class _Manager:
    """Takes the place of a context manager, whose methods Python would call unseen."""

    def __init__(self, state: State, manager: object) -> None:
        self._state, self._manager = state, manager

    def _call(self, name: str, *args: object) -> Any:
        if active_scope() is None:  # A generator has left the trace inside the block.
            return getattr(self._manager, name)(*args)
        method = attributes.class_attribute(self._state, type_of(self._manager), name)
        return self._state.call(method, self._manager, *args)

    def __enter__(self) -> object:
        return self._call("__enter__")

    def __exit__(self, *details: object) -> object:
        return self._call("__exit__", *details)


def _really_advancing(real: RealCalls, iterator: object) -> Iterator[object]:
    while True:
        try:
            item = real.call(next, (iterator,), {})
        except StopIteration:
            return
        yield item


def _replacing_result(first: int, end: int, value: object) -> Afterwards:
    """The result is the one item in this range that is not the empty mark of a call."""

    def replace(frame: types.FrameType) -> None:
        shim = native()
        index = next(i for i in range(first, end) if shim.frame_item(frame, i) is not ABSENT)
        shim.set_frame_item(frame, index, value)

    return replace


def _put_back(namespace: dict[str, Any], name: str, value: object, _: object) -> None:
    namespace[name] = value


class Handlers:
    """Each public method handles the instructions that bytecode.py lists under its name."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._get, self._set = native().frame_item, native().set_frame_item

    def refuse_unknown(self, frame: types.FrameType, at: Instruction) -> None:
        raise refuse(f"Python's instruction {at.name} is not known", "upgrade cubin_launcher")

    # Globals

    def load_global(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        state = self._state
        for namespace in (frame.f_globals, frame.f_builtins):
            value = contents.entry(state, state.globals_of(namespace), at.name)
            if value is not ABSENT:
                return self._load_from(namespace, at, value)
        return None

    def _load_from(self, namespace: dict[str, Any], at: Instruction, value: object) -> Afterwards:
        if (real := namespace.get(at.name, ABSENT)) is value:
            return None
        replace = _replacing_result(min(at.top, at.end - 1), at.end, value)
        if real is not ABSENT:
            return replace
        namespace[at.name] = None  # Its store is still to come, and Python must find something.
        return lambda frame: (namespace.pop(at.name, None), replace(frame))  # type: ignore[misc]

    def load_name(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        """This runs in a class's body, and in the code of eval and exec."""
        known = self._own_names(frame)
        if known and (value := contents.entry(self._state, known, at.name)) is not ABSENT:
            return self._load_from(known.value, at, value)
        return None if at.name in frame.f_locals else self.load_global(frame, at)

    def _own_names(self, frame: types.FrameType) -> Known | None:
        names = frame.f_locals
        return (
            self._state.globals_of(names) if names is frame.f_globals else self._state.find(names)
        )

    def store_global(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        return self._store_into(self._state.globals_of(frame.f_globals), frame, at)

    def store_name(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        known = self._state.find(frame.f_locals)
        return self._store_into(known, frame, at) if known else None

    def _store_into(self, known: Known, frame: types.FrameType, at: Instruction) -> Afterwards:
        contents.set_entry(self._state, known, at.name, self._get(frame, at.top - 1))
        # The instruction now stores what is there already.
        self._set(frame, at.top - 1, known.value.get(at.name))
        return None if at.name in known.value else lambda _: known.value.pop(at.name, None)

    def delete_global(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        known = self._state.globals_of(frame.f_globals)
        if contents.entry(self._state, known, at.name) is not ABSENT:
            if at.name in known.late_keys:
                stores.make_pending(self._state, f"the global {at.name} is set and then deleted")
            contents.set_entry(self._state, known, at.name, ABSENT)
            if at.name in known.value:  # The stage has run already, and the name was set again.
                return functools.partial(_put_back, known.value, at.name, known.value[at.name])
            known.value[at.name] = None  # For the instruction itself to delete.
        return None

    def import_from(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        try:
            value = attributes.load(self._state, self._get(frame, at.top - 1), at.name)
        except AttributeError:
            return None
        return _replacing_result(at.top, at.end, value)

    # Cells

    def make_function(self, frame: types.FrameType, at: Instruction) -> None:
        code = frame.f_code
        for index, name in enumerate(bytecode.variables_of(code) if code.co_cellvars else ()):
            if name in code.co_cellvars:
                self._state.made_cells.add(id(self._get(frame, index)))

    def _outside_cell(self, frame: types.FrameType, index: int, name: str) -> Known | None:
        cell = self._get(frame, index)
        if (known := self._state.known.get(id(cell))) is not None:
            return known
        if name not in frame.f_code.co_freevars or id(cell) in self._state.made_cells:
            return None
        if name == "__class__":  # It is for super(), and never changes.
            return None
        known = self._state.adopt(cell)
        known.access.label = name  # type: ignore[union-attr]
        return known

    def load_cell(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        if (known := self._outside_cell(frame, at.argument, at.name)) is None:
            return None
        cell = self._get(frame, at.argument)  # It may only stand for the known one.
        value, real = self._state.contents_of(known), kinds.cell_value(cell)
        if value is real or value is ABSENT:
            return None
        replace = _replacing_result(at.end - 1, at.end, value)
        if real is not ABSENT:
            return replace
        cell.cell_contents = None
        return lambda frame: (delattr(cell, "cell_contents"), replace(frame))  # type: ignore[func-returns-value, misc]

    def store_cell(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        if (known := self._outside_cell(frame, at.argument, at.name)) is None:
            return None
        contents.set_cell(self._state, known, self._get(frame, at.top - 1))
        real = kinds.cell_value(cell := self._get(frame, at.argument))
        self._set(frame, at.top - 1, None if real is ABSENT else real)
        return (lambda _: delattr(cell, "cell_contents")) if real is ABSENT else None

    def delete_cell(self, frame: types.FrameType, at: Instruction) -> None:
        if (known := self._outside_cell(frame, at.argument, at.name)) is not None:
            what = f"the variable {at.name} of an outer function is deleted"
            stores.make_pending(self._state, what)
            self._set(frame, at.argument, known.value)  # Its own may only stand for that.

    # Attributes

    def load_attribute(self, frame: types.FrameType, at: Instruction) -> None:
        owner = self._get(frame, at.top - 1)
        if attributes.matters(self._state, owner, at.name):
            self._set(
                frame, at.top - 1, _Proxy(functools.partial(attributes.load, self._state, owner))
            )

    def load_super_attribute(self, frame: types.FrameType, at: Instruction) -> None:
        function, kind, owner = (self._get(frame, at.top - back) for back in (3, 2, 1))
        if function is super:
            load = functools.partial(attributes.load, self._state, super(kind, owner))
            self._set(frame, at.top - 3, lambda *_: _Proxy(load))

    def store_attribute(self, frame: types.FrameType, at: Instruction) -> None:
        state, owner = self._state, self._get(frame, at.top - 1)

        def assign(name: str, value: object = ABSENT) -> None:
            attributes.assign(state, owner, name, value)

        if state.find(owner) is not None:
            self._set(frame, at.top - 1, _Proxy(assign))
        elif (
            at.name == "__dict__" and at.top - at.end == 2 and state.find(self._get(frame, at.end))
        ):
            stores.make_pending(state, "an outside dict is made an object's __dict__")
            real: Any = state.real
            self._set(
                frame, at.top - 1, _Proxy(lambda *rest: real.call(setattr, (owner, *rest), {}))
            )
        else:
            self._guard_methods(owner, "__setattr__")

    def _guard_methods(self, value: object, *names: str) -> None:
        """Python looks for these by itself, and a class may gain one later."""
        if trust.of(type_of(value)) is Trust.USERS:
            for name in names:
                attributes.class_attribute(self._state, type_of(value), name)

    # Items and operators

    def _as_call(self, frame: types.FrameType, index: int, function: Any, special: str) -> bool:
        """Turns the instruction into a call, if native code would reach into an outside object."""
        owner = self._get(frame, index)
        is_outside = id(owner) in self._state.known and not is_a(owner, (torch.Tensor, type))
        if not (is_outside and kinds.is_native(type_of(owner), special)):
            return False
        if not container_base(owner) and function is not operator.getitem:
            function = defined(type_of(owner), special)
        self._set(frame, index, _Proxy(functools.partial(self._state.call, function, owner)))
        return True

    def get_item(self, frame: types.FrameType, at: Instruction) -> None:
        owner = self._get(frame, at.top - 2)
        is_call = self._as_call(frame, at.top - 2, operator.getitem, "__getitem__")
        if not is_call and is_a(owner, numpy.ndarray):
            self._open(frame, at.top - 1)

    def set_item(self, frame: types.FrameType, at: Instruction) -> None:
        is_call = self._as_call(frame, at.top - 2, operator.setitem, "__setitem__")
        if not is_call and is_a(self._get(frame, at.top - 1), slice):
            self._open(frame, at.top - 3)

    def delete_item(self, frame: types.FrameType, at: Instruction) -> None:
        self._as_call(frame, at.top - 2, operator.delitem, "__delitem__")

    def get_slice(self, frame: types.FrameType, at: Instruction) -> None:
        self._as_call(frame, at.top - 3, operator.getitem, "__getitem__")

    def set_slice(self, frame: types.FrameType, at: Instruction) -> None:
        if not self._as_call(frame, at.top - 3, operator.setitem, "__setitem__"):
            self._open(frame, at.top - 4)

    def contains(self, frame: types.FrameType, at: Instruction) -> None:
        if not self._as_call(frame, at.top - 1, operator.contains, "__contains__"):
            container = self._get(frame, at.top - 1)
            if is_a(container, (list, tuple, str)) or not container_base(container):
                self._open(frame, at.top - 1)
                self._open(frame, at.top - 2)

    def _open(self, frame: types.FrameType, index: int) -> None:
        value = self._get(frame, index)
        if (ready := opened(self._state, value)) is not value:
            self._set(frame, index, ready)

    def compare(self, frame: types.FrameType, at: Instruction) -> None:
        for back in (2, 1):
            self._guard_methods(self._get(frame, at.top - back), "__eq__")
        self._open(frame, at.top - 2)
        self._open(frame, at.top - 1)

    def compare_identities(self, frame: types.FrameType, at: Instruction) -> None:
        operands = [self._get(frame, at.top - back) for back in (2, 1)]
        first, second = builtin_rules.expect_identities(self._state, *operands)
        self._set(frame, at.top - 2, first)
        self._set(frame, at.top - 1, second)

    def operate(self, frame: types.FrameType, at: Instruction) -> None:
        state, left, right = self._state, self._get(frame, at.top - 2), self._get(frame, at.top - 1)
        if at.name in ("%", "%=") and isinstance(left, str):
            work = functools.partial(text.formatted, state, operator.mod, left)
            self._set(frame, at.top - 2, _Proxy(work))
        elif at.name in _IN_PLACE and self._is_changed_in_place(left, f"__{_IN_PLACE[at.name]}__"):
            method = defined(type_of(left), f"__{_IN_PLACE[at.name]}__")
            self._set(frame, at.top - 2, _Proxy(functools.partial(state.call, method, left)))
        elif is_a(right, Reading):
            if is_a(left, Symbolic):  # Its own operators would take the reading for a number.
                work = functools.partial(
                    logged.computed_from_clock, _ARITHMETIC[at.name.rstrip("=")], left
                )
                self._set(frame, at.top - 2, _Proxy(work))
        elif not (is_a(left, Text) or is_a(right, Text)):
            self.compare(frame, at)

    def _is_changed_in_place(self, value: object, special: str) -> bool:
        is_outside = id(value) in self._state.known and not is_a(value, torch.Tensor)
        return is_outside and kinds.is_native(type_of(value), special)

    def operate_on_one(self, frame: types.FrameType, at: Instruction) -> None:
        self._open(frame, at.top - 1)

    def test_truth(self, frame: types.FrameType, at: Instruction) -> None:
        value = self._get(frame, at.top - 1)
        self._guard_methods(value, "__bool__", "__len__")
        if (known := self._state.known.get(id(value))) is None:
            return
        if builtin_rules.has_plain_truth(value):
            if contents.truth(self._state, known) != bool(value):  # A store is still to come.
                self._set(frame, at.top - 1, contents.whole(self._state, known))
        elif any(kinds.is_native(type_of(value), name) for name in ("__bool__", "__len__")):
            self._open(frame, at.top - 1)

    def iterate(self, frame: types.FrameType, at: Instruction) -> None:
        self._iterate(frame, at.top - 1)

    def _iterate(self, frame: types.FrameType, index: int) -> None:
        value = self._get(frame, index)
        known = self._state.known.get(id(value))
        if known is not None and kinds.is_native(type_of(value), "__iter__"):
            if container_base(value):
                self._set(frame, index, contents.iterable(self._state, known))
            elif self._state.real and handover.is_native_iterator(value):
                advancing = _really_advancing(self._state.real, value)
                self._set(frame, index, self._state.substitute(advancing, value))
            else:
                self._open(frame, index)

    def enter(self, frame: types.FrameType, at: Instruction) -> None:
        state, manager = self._state, self._get(frame, at.top - 1)
        if state.real and state.real.enters_really and torch_api.is_mode(type_of(manager)):
            self._set(frame, at.top - 1, _Manager(state, manager))
        elif state.real and id(manager) in state.known:
            method = defined(type_of(manager), "__enter__")
            is_observed = is_a(method, types.FunctionType) and trust.of(method) in trust.OBSERVED
            if not (method is ABSENT or is_observed):
                self._set(frame, at.top - 1, _Manager(state, manager))

    def match_class(self, frame: types.FrameType, at: Instruction) -> None:
        subject, kind = self._get(frame, at.top - 3), self._get(frame, at.top - 2)
        is_plain_test = at.argument == 0 and not self._get(frame, at.top - 1)
        if is_a(subject, torch.Tensor):
            if is_plain_test and self._state.call(isinstance, subject, kind):
                self._set(frame, at.top - 2, object)
        elif not is_plain_test and self._state.find(subject) and isinstance(subject, kind):
            handover.guard_all(self._state, subject)

    # Calls

    def call(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        # The callable is where the result will be, unless an empty mark comes first.
        state, index = self._state, at.end - 1
        if (function := self._get(frame, index)) is ABSENT:
            function = self._get(frame, index := index + 1)
        given = (self._get(frame, place) for place in range(index + 1, at.top))
        if trust.only_emits(
            function, logged.leaves([*given]) if function is print else ()
        ) or self._writes_to_stream(frame, function, index, at):
            for place in range(index + 1, at.top):
                if (value := self._get(frame, place)) is not ABSENT:
                    self._set(frame, place, logged.for_logging(value))
            state.is_ignoring_call = True  # The next instruction that is observed ends this.
        elif any(function is f for f in (vars, dir, locals)) and self._has_no_arguments(
            frame, index, at
        ):
            self._guard_cells(frame)  # It looks at this frame, and so is called from here.
        elif (
            function is range and at.use == "GET_ITER" and self._has_symbolic_ends(frame, index, at)
        ):
            self._set(frame, index, builtin_rules.counted_range)
        elif (resolved := state.resolve(function, at.is_discarded)) is not function:
            self._set(frame, index, resolved)
        elif trust.reads_text_unseen(function):
            for place in range(index + 1, at.top):
                if (value := self._get(frame, place)) is not ABSENT:
                    self._set(frame, place, handover.for_unobserved(state, function, value))
        return None

    def _has_symbolic_ends(self, frame: types.FrameType, index: int, at: Instruction) -> bool:
        given = [self._get(frame, place) for place in range(index + 1, at.top)]
        given = [value for value in given if value is not ABSENT]
        return len(given) in (2, 3) and any(is_a(value, Symbolic) for value in given)

    def _guard_cells(self, frame: types.FrameType) -> None:
        for index, name in enumerate(bytecode.variables_of(frame.f_code)):
            if name in frame.f_code.co_freevars and (
                known := self._outside_cell(frame, index, name)
            ):
                handover.guard_all(self._state, self._state.contents_of(known))

    def return_value(self, frame: types.FrameType, at: Instruction) -> None:
        """Native code that gets text from a method such as __repr__ copies it unseen."""
        value, caller = self._get(frame, at.top - 1), frame.f_back
        if is_a(value, Symbolic) and frame.f_code.co_name in _NEEDING_PLAIN_NUMBERS:
            self._set(frame, at.top - 1, peek(value) if is_a(value, Identity) else pin(value))
        elif is_a(value, Text):
            level = trust.of_module(caller and caller.f_globals.get("__name__"))
            if frame.f_code.co_name.endswith("__") or level not in trust.OBSERVED:
                self._set(frame, at.top - 1, value.fixed())

    def _has_no_arguments(self, frame: types.FrameType, index: int, at: Instruction) -> bool:
        return all(self._get(frame, place) is ABSENT for place in range(index + 1, at.top))

    def _writes_to_stream(
        self, frame: types.FrameType, method: object, index: int, at: Instruction
    ) -> bool:
        is_writing = is_a(method, (types.FunctionType, types.MethodDescriptorType))
        is_writing = is_writing and method.__name__ in ("write", "flush")  # type: ignore[attr-defined]
        return is_writing and index + 1 < at.top and trust.is_stream(self._get(frame, index + 1))

    def call_unpacking(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        for index in range(at.end, at.top):
            self._iterate(frame, index)
        return self.call(frame, at)

    # Text

    def _format(
        self, frame: types.FrameType, at: Instruction, function: Callable[..., str], *more: object
    ) -> Afterwards:
        """Makes the text that the instruction would, if there is anything symbolic in it."""
        state, places = self._state, range(at.end - 1, at.top)
        operands = [text.operand(state, self._get(frame, place)) for place in places]
        if state.real and text.has_tensor(state, operands):
            made = state.real.call(function, (*more, *operands), {})
        elif text.can_wait(state, operands):
            made = Text.of(function, (*more, *operands))
        else:
            for place, value in zip(places, logged.fixed(operands), strict=True):
                self._set(frame, place, value)
            return None
        for place in places:
            self._set(frame, place, "")
        return _replacing_result(at.end - 1, at.end, made)

    def format_value(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        return self._format(frame, at, text.format_converted, at.argument & 3)

    def format_simply(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        return self._format(frame, at, format)

    format_with_spec = format_simply

    def convert_value(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        return self._format(frame, at, text.format_converted, at.argument)

    def build_string(self, frame: types.FrameType, at: Instruction) -> Afterwards:
        return self._format(frame, at, text.concatenated)
