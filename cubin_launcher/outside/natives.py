"""Calls of native code. What is not known to be pure is made again on each call, or refused."""

import _thread
import contextlib
import contextvars
import functools
import io
import logging
import operator
import queue
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..compat import torch_api, torch_autograd, triton_api
from ..shim import objects
from ..shim.objects import ABSENT
from ..symbolic.scope import refuse
from . import (
    attributes,
    builtin_rules,
    contents,
    getters,
    handover,
    kinds,
    logged,
    methods,
    stores,
    structs,
    text,
    trust,
    unseen,
)
from .checklist import Phase, Test
from .handover import hand_over, opened
from .kinds import container_base, is_a, type_of
from .logged import Deferred, Reading
from .state import State
from .trust import Trust

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_LOCKS = (_thread.LockType, type(threading.RLock()))
_SIGNALS = (threading.Event, threading.Barrier, threading.Semaphore, queue.Queue, queue.SimpleQueue)
_GETTER_OBJECTS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)

# These keep their arguments or look at their types, and never into them.
_ONLY_KEEPING = {issubclass, callable, type, slice, staticmethod, classmethod, property, hash, id}
_ONLY_KEEPING |= {types.MethodType, types.SimpleNamespace, functools.partial, weakref.ref}
_KEEPING_METHODS = {"append", "appendleft", "insert", "add", "get", "setdefault", "pop", "__new__"}
_KEEPING_METHODS |= {"__setitem__", "__getitem__", "__setattr__", "__get__", "__set__"}
_KEEPING_METHODS |= {"send", "throw", "close", "__next__"}
# These hand on the items of what they are given, and do not look into those.
_ONLY_ITERATING = {iter, next, enumerate, zip, reversed, list, tuple}
# These call the argument at this position, as others call their `key`.
_CALLBACKS = dict.fromkeys(("map", "filter", "reduce", "starmap", "takewhile", "dropwhile"), 0)
_CALLBACKS |= {"filterfalse": 0, "accumulate": 1, "groupby": 1}

# These functions of the standard library only read, so a check can call them at any time.
_STATE_GETTERS = {"is_set", "qsize", "empty", "full", "is_alive", "done", "result", "locked"}
_STATE_GETTERS |= {"get_ident", "get_native_id", "current_thread", "main_thread", "getpid"}
_STATE_GETTERS |= {"stat", "lstat", "access", "listdir", "readlink", "getcwd", "cpu_count", "uname"}
_STATE_GETTERS |= {"isEnabledFor", "getEffectiveLevel"}
_HARMLESS = {("sys", name) for name in ("intern", "exc_info", "exception", "getrecursionlimit")}
_HARMLESS |= {("sys", f"{verb}{tool}") for verb in ("get", "set") for tool in ("trace", "profile")}
_HARMLESS |= {("posix", "fspath"), ("gc", "collect")}
_NUMPYS_FILE_ACCESS = {"load", "loadtxt", "fromfile", "genfromtxt", "save", "savez", "savetxt"}
_SCALARS = (int, float, str, bytes, bytearray, memoryview)


def unbound(function: Any, args: _Args) -> tuple[Any, _Args]:
    """Turns a bound native method into its descriptor, with the object as first argument."""
    if is_a(function, (types.BuiltinFunctionType, types.MethodWrapperType)):
        owner = function.__self__
        for base in () if is_a(owner, types.ModuleType) else type_of(owner).__mro__:
            descriptor = vars(base).get(function.__name__)
            if is_a(descriptor, _DESCRIPTORS) and descriptor.__get__(owner, base) == function:
                return descriptor, (owner, *args)
    return function, args


def call_native(
    state: State, function: Any, is_discarded: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """`is_discarded` says that the wrapper drops the answer."""
    function, args = unbound(function, args)
    if state.real is None:
        return _call(state, function, is_discarded, args, kwargs)
    if function is weakref.ref and not all(map(stores.is_harmless_callback, args[1:])):
        is_outside = state.find(args[0]) is not None
        if state.real.is_finishing or (is_outside and is_a(args[0], torch.Tensor)):
            return state.real.call(function, args, kwargs)
        if not is_outside:  # A plan's objects do not die where the wrapper's own would.
            raise stores.refuse_store("a callback waits for a new object to die")
    rule = functools.partial(_call, state, function, is_discarded, args, kwargs)
    return state.real.attempt(rule, function, args, kwargs)


def _call(state: State, function: Any, is_discarded: bool, args: _Args, kwargs: _Kwargs) -> Any:
    answer = _call_by_own_rule(state, function, args, kwargs)
    if answer is NotImplemented and is_a(function, _DESCRIPTORS) and args:
        answer = _call_method(state, function, args, kwargs)
    if answer is NotImplemented:
        return _call_by_module(state, function, args, kwargs, is_discarded)
    return answer


def _home_of(function: Any) -> str:
    return trust.home_of(kinds.native_base(function) if _is_native_class(function) else function)


def _call_by_own_rule(state: State, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if is_a(function, (type, types.FunctionType, types.BuiltinFunctionType, *_DESCRIPTORS)):
        rule = builtin_rules.RULES.get(function) or text.RULES.get(function)
        if rule and (answer := rule(state, *args, **kwargs)) is not NotImplemented:
            return answer
        if function in _ONLY_KEEPING:
            return state.run(function, *args, **kwargs)
    if (made := structs.make(state, function, args, kwargs)) is not NotImplemented:
        return made
    if torch_autograd.is_native_apply(function):
        return function(*args, **kwargs)  # It is redirected.
    if state.find(function) and trust.of(function) is Trust.PURE:
        handover.guard_all(state, function)  # It may be an object with state, as a polynomial is.
    if trust.is_clock(function) and not _is_given_a_time(function, args):
        if state.real and state.real.is_finishing:
            return state.real.call(function, args, kwargs)
        return _read_clock(state, function, args, kwargs)
    is_drawing = trust.is_generator(function) or trust.draws_at_random(function)
    is_given_one = any(map(trust.is_generator, args[:1]))
    if is_drawing or (is_given_one and _home_of(function) not in trust.GENERIC_MODULES):
        return _use_generator(state, function, args, kwargs)
    if is_a(function, _GETTER_OBJECTS):
        return builtin_rules.call_getter_object(state, handover.guard_all(state, function), *args)
    if _is_native_class(function) and issubclass(function, weakref.ref) and args:
        # A subclass may look at the object later, or go by its id.
        known = state.find(args[0])
        is_by_id = is_a(args[0], torch.Tensor) and not kinds.is_native(function, "__hash__")
        if state.real and (is_by_id or (state.is_finishing and function is not weakref.KeyedRef)):
            state.real.leave_to_helper("a helper keeps a weak cache of tensors")
            return state.real.call(function, args, kwargs)
        return state.run(function, known.value, *args[1:], **kwargs) if known else NotImplemented
    if function is print and is_a(file := kwargs.get("file"), io.IOBase) and not state.find(file):
        return print(*hand_over(state, args, "a file"), **kwargs)
    if function is io.StringIO or function is io.BytesIO:
        return function(*hand_over(state, args, "a file"), **kwargs)
    if is_a(function, weakref.ref):
        return getters.ask(state, _follow, (function,)) if state.find(function) else function()
    return NotImplemented


def _call_by_module(
    state: State, function: Any, args: _Args, kwargs: _Kwargs, is_discarded: bool
) -> Any:
    home, name = _home_of(function), getattr(function, "__name__", "")
    level = trust.of_module(home)
    if home.partition(".")[0] in ("torch", "triton", triton_api.DRIVER_MODULE):
        args, kwargs = logged.fixed((args, kwargs))
        return _call_dependency(state, function, args, kwargs, is_discarded)
    if trust.is_ours(function) or type_of(function) is objects.LRU_CACHE:
        return function(*args, **kwargs)
    if args and is_a(args[0], logging.Logger):
        state.adopt(args[0])  # It may be one of the library's own.
    is_outside = all(kinds.is_plain(first) or state.find(first) for first in args[:1])
    if name in _STATE_GETTERS and is_outside and level not in (Trust.USERS, Trust.PURE):
        return _ask(state, function, args, kwargs)
    is_system = level is Trust.SYSTEM or (level is Trust.PURE and name in _NUMPYS_FILE_ACCESS)
    if state.real and (is_system or level is Trust.THREADS):
        return state.real.call(function, args, kwargs)
    if is_system:
        state.serves_one_call = True
        return _watching(state, function, *hand_over(state, (args, kwargs), home))
    if level is Trust.THREADS:
        return _call_threading(state, function, args, kwargs, is_discarded)
    is_generic = home in trust.GENERIC_MODULES and _is_pythons_own(function)
    owner = args[0] if args and is_a(function, _DESCRIPTORS) and state.find(args[0]) else None
    is_stateful = handover.has_hidden_state(owner) and not kinds.has_buffer(owner)
    if is_generic or (level is Trust.PURE and not (owner is not None and is_stateful)):
        if any(type_of(leaf) is Reading for leaf in logged.leaves((args, kwargs))):
            return logged.computed_from_clock(function, *args, **kwargs)
        if is_generic and getattr(function, "__objclass__", None) not in _SCALARS:
            return _call_generic(state, function, args, kwargs)
        args, kwargs = hand_over(state, (_listed(state, args), kwargs), home.lstrip("_"))
        return _watching(state, function, args, kwargs)
    if level is Trust.LOGGING or (home, name) in _HARMLESS:
        answer = function(*logged.for_logging(args), **kwargs)
        if is_a(answer, logging.Logger):
            state.adopt(answer)
        return answer
    return _repeat(state, function, args, kwargs, is_discarded)


def _read_clock(state: State, clock: Any, args: _Args, kwargs: _Kwargs) -> Reading:
    """Later calls read the clock only if the time ends up in a store."""
    label, value = f"{clock.__name__}()", clock(*logged.for_logging(args), **kwargs)
    builder = stores.Builder(state, Phase.EARLY, state.early_values)
    access = builder.call(clock, args, kwargs, label)
    access.value = value if access.value is None else access.value  # A record may have it.
    state.clocks.append(access)
    return Reading(access.value, label, access)


def _subclasses_of(kind: type) -> tuple[type, ...]:
    return tuple(type.__subclasses__(kind))


def _follow(reference: weakref.ref[Any]) -> object:
    return reference()


def _is_given_a_time(function: Any, args: _Args) -> bool:
    """Whether a function of `time` is given the time that it would otherwise ask the clock for."""
    if trust.home_of(function) != "time" or "clock" in function.__name__:
        return False
    is_reading = any(is_a(value, Reading) for value in args)
    return len(args) > (function.__name__ == "strftime") and not is_reading


def _is_native_class(function: Any) -> bool:
    return is_a(function, type) and kinds.native_base(function) is not object


def _is_pythons_own(function: Any) -> bool:
    """An extension's class says that it is from `builtins` if it names no module, and so do its
    static methods and the functions behind its properties."""
    is_homeless = is_a(function, types.BuiltinFunctionType) and not function.__module__
    if is_homeless and not is_a(function.__self__, type):
        return function.__name__ == "maketrans"  # The only such function of Python's.
    kind = function if is_a(function, type) else type_of(function)
    kind = getattr(function, "__objclass__", kind)
    return function not in (input, breakpoint, print) and kinds.is_fixed(kinds.native_base(kind))


def _listed(state: State, args: _Args) -> _Args:
    """Runs each generator among the arguments here, so that its items can be handed over."""
    return tuple(state.call(list, a) if is_a(a, (types.GeneratorType, map)) else a for a in args)


def _watching(state: State, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    try:
        answer = function(*args, **kwargs)
    finally:
        if state.real and unseen.take_back_changes(state):
            raise stores.refuse_store("native code changes an array or a container")
        unseen.check_watched(state)
    return known.seen if (known := state.known.get(id(answer))) else answer


def _call_method(state: State, method: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Handles the native methods that read or change their object."""
    name, (owner, *rest) = method.__name__, args
    if name == "__getattribute__":
        return attributes.load_natively(state, method, owner, *rest)
    known = state.find(owner)
    if known is not None:
        if name in ("__setattr__", "__delattr__"):
            value = rest[1] if name == "__setattr__" else ABSENT
            return attributes.assign_natively(state, method, known, rest[0], value)
        if container_base(known.value) and method.__objclass__ is not object:
            return methods.call_method(state, known, method, tuple(rest), kwargs)
    if type_of(owner) is objects.LRU_CACHE and name in ("cache_clear", "cache_info"):
        return _repeat(state, method, args, kwargs, is_discarded=name == "cache_clear")
    if is_a(owner, _LOCKS) and known is not None and state.real:
        return state.real.use_lock(method, args, kwargs)
    if is_a(owner, _LOCKS) and known is not None and (name == "locked" or rest or kwargs):
        state.serves_one_call |= "acquire" in name or name == "locked"  # It may be someone else's.
    if name == "__call__" and is_a(owner, weakref.ref) and known is not None:
        return getters.ask(state, method, args)
    if name == "__subclasses__":
        return [*getters.ask(state, _subclasses_of, args)]
    if is_a(owner, (io.StringIO, io.BytesIO)) and known is None:
        return method(*hand_over(state, args, "a file"), **kwargs)
    if is_a(owner, _LOCKS) or (is_a(owner, contextvars.ContextVar) and known is None):
        return method(*args, **kwargs)
    if is_a(owner, contextvars.ContextVar) and state.real and state.is_finishing:
        return state.real.call(method, args, kwargs)
    if is_a(owner, contextvars.ContextVar):
        return _use_context_variable(state, known, method, rest)
    if known is None and method.__objclass__.__module__ in trust.GENERIC_MODULES:
        is_own_init = name == "__init__" and not container_base(owner)
        if name in _KEEPING_METHODS or is_own_init or is_a(owner, type):
            return state.run(method, *args, **kwargs)
        if container_base(owner) and (name not in methods.COMPARING or is_a(owner, (dict, set))):
            return _call_generic(state, functools.partial(method, owner), tuple(rest), kwargs)
    return NotImplemented


def _call_generic(state: State, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if _is_native_class(function) and issubclass(function, BaseException):
        return state.run(function, *args, **kwargs)
    is_shallow = is_a(function, (type, types.BuiltinFunctionType)) and function in _ONLY_ITERATING
    callback = _CALLBACKS.get(getattr(function, "__name__", ""))

    def prepare(place: int | str, value: Any) -> object:
        value = value.fixed() if is_a(value, Deferred) else value
        known = state.find(value)
        if place in (callback, "key") and callable(value):
            resolved = state.resolve(value)
            return (
                value if resolved is value else state.substitute(functools.partial(resolved), value)
            )
        if is_shallow and known is not None and container_base(value):
            is_usual = kinds.is_native(type_of(value), "__iter__")
            return contents.iterable(state, known) if is_usual else value
        if known is None and is_shallow and not callable(value):
            return value
        if known is None and handover.is_native_iterator(value) and isinstance(place, int):
            return state.substitute(_opening(state, value), value)
        return opened(state, value)

    if function is not dict:  # Its keywords are only values to keep.
        kwargs = {name: prepare(name, value) for name, value in kwargs.items()}
    args = tuple(prepare(place, value) for place, value in enumerate(args))
    return methods.call_on_copies(state, function, args, kwargs)


def _opening(state: State, iterator: Iterator[object]) -> Iterator[object]:
    end = object()
    while (item := state.run(next, iterator, end)) is not end:
        yield opened(state, item)


def _package_of(function: object) -> str:
    return trust.home_of(function).partition(".")[0].lstrip("_")


def _ask(state: State, getter: Any, args: _Args, kwargs: _Kwargs) -> Any:
    is_changed = _package_of(getter) in state.changed_natively
    return getters.ask(state, getter, args, kwargs, after_stores=is_changed)


def _use_context_variable(state: State, known: Any, method: Any, args: list[Any]) -> Any:
    """What the wrapper has set is kept as the entry None, and under each token's id before that."""
    own = known.entries.get(None, ABSENT)
    if method.__name__ not in ("set", "reset"):
        return getters.ask(state, method, (known.seen, *args)) if own is ABSENT else own
    # An object that the call has made is never really set, and must be gone again by the end.
    if method.__name__ == "set" and (known.late_keys or not stores.is_early(state, args[0])):
        known.late_keys.add(token := object())
        known.entries[None], known.entries[id(token)] = args[0], own
        return token
    if args[0] in [*known.late_keys]:
        known.late_keys.remove(args[0])
        known.entries[None] = known.entries[id(args[0])]
        return None
    access = stores.repeat(
        state, f"{known.label}.{method.__name__}(...)", method, (known.seen, *args)
    )
    if method.__name__ == "set" and state.record is None:
        state.undo.append(functools.partial(_reset_if_unused, known.value, access.value))
    if method.__name__ == "reset":
        known.entries[None] = known.entries.get(id(args[0]), ABSENT)
        return None
    known.entries[None], known.entries[id(access.value)] = args[0], own
    return state.see(access)


def _reset_if_unused(variable: contextvars.ContextVar[Any], token: Any) -> None:
    with contextlib.suppress(RuntimeError):
        variable.reset(token)


def _use_generator(state: State, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """Allows only a random generator that the wrapper has made, from a seed of its own."""
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__self__", None)
    owner = owner if trust.is_generator(owner) else next(iter(args), None)
    is_made = is_a(function, type) or name in ("default_rng", "__new__")
    given = [value for value in (*args, *kwargs.values()) if value is not None]
    is_seeded = bool(given) or function is torch.Generator
    is_own = any(owner is each for each in state.seeded) and (name != "seed" or len(given) > 1)
    if not (is_seeded if is_made else is_own):
        raise refuse(
            f"{name}() uses a random generator, whose numbers a plan would keep",
            "draw them outside the jitted function, and pass them or a seed",
        )
    args, kwargs = hand_over(state, (args, kwargs), "a random generator")
    answer = function(*args, **kwargs)
    state.seeded += [answer] * is_made
    return answer


def _call_dependency(
    state: State, function: Any, args: _Args, kwargs: _Kwargs, is_discarded: bool
) -> Any:
    """Calls a native function of torch or Triton."""
    name = getattr(function, "__name__", "")
    if state.real and torch_api.is_operator(function) and not state.real.has_rule(name, args):
        return state.real.call(function, args, kwargs, is_operator=True)
    if torch_api.is_answered_by_tracer(function, args) or triton_api.is_device_query(function):
        return function(*args, **kwargs)
    if torch_api.is_autocast_getter(name) and state.has_entered_autocast:
        return function(*args, **kwargs)  # The answer is the wrapper's own setting.
    leaves = logged.leaves((args, kwargs))
    if torch_api.is_getter(name) and not any(is_a(leaf, torch.Tensor) for leaf in leaves):
        is_setting = state.is_sealed and function in torch_api.SETTING_GETTERS
        if is_setting or torch_api.is_autocast_getter(name):
            function(*args, **kwargs)  # The tracer makes it a fact, which needs no checklist.
        return _ask(state, function, args, kwargs)
    return _repeat(state, function, args, kwargs, is_discarded)


def _call_threading(
    state: State, function: Any, args: _Args, kwargs: _Kwargs, is_discarded: bool
) -> Any:
    if args and is_a(args[0], _SIGNALS) and state.find(args[0]):
        return _repeat(state, function, args, kwargs, is_discarded)
    if is_a(function, type) and trust.of(function) is Trust.USERS:
        return state.run(function, *args, **kwargs)  # It is handed over when it is started.
    args, kwargs = hand_over(state, (_listed(state, args), kwargs), "another thread", runs_it=True)
    return _watching(state, function, args, kwargs)


def _repeat(state: State, function: Any, args: _Args, kwargs: _Kwargs, is_discarded: bool) -> Any:
    """Has each call make this one again, and raise if the answer is no longer the same."""
    if state.real:
        return state.real.call(function, args, kwargs)
    known = state.find(function)
    is_new_each_time = is_a(function, types.BuiltinFunctionType)  # As a bound method may be.
    if known is not None and known.access.test is Test.TYPE and not is_new_each_time:
        state.expect_identity(known.access)
    receiver = f"the native function {known.label if known else getattr(function, '__name__', '')}"
    label = getters.label_of(state, function, args)

    given = [state.find(value) for value in (*args, *kwargs.values())]
    is_about_own_object = any(each and each.access.phase is not Phase.CHECKS for each in given)

    def prepare(value: object) -> object:
        is_simple = stores.is_early(state, value) and not state.find(value)
        has_tensor = any(is_a(leaf, torch.Tensor) for leaf in logged.leaves(value))
        if is_discarded and is_simple and not (has_tensor or is_about_own_object):
            return value  # Each call can pass its own numbers.
        if handover.is_native_iterator(value) and state.find(value):
            return value  # A file.
        real = hand_over(state, value, receiver)
        if container_base(real) in (list, dict, set) and not state.find(real):
            state.handed_out.append((real, unseen.snapshot_of(real)))
        return real

    args = tuple(map(prepare, _listed(state, args)))
    kwargs = {name: prepare(value) for name, value in kwargs.items()}
    access = stores.repeat(state, label, function, args, kwargs)
    state.changed_natively.add(package := _package_of(function))
    if package == "posix":  # Triton reads its settings from the environment.
        state.changed_natively.add("triton")
    unseen.check_watched(state)
    return access.value if is_discarded else state.see(access)
