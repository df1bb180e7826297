"""A call that meets something untraceable after a real call still ends as the plain one does."""

import asyncio
import collections
import contextlib
import contextvars
import functools
import heapq
import inspect
import io
import itertools
import operator
import sys
import threading
import types
import weakref

import numpy
import pytest
import torch
from fake_driver.tensors import plain_tensors_on_gpu
from torch.utils.weak import WeakIdRef

import cubin_launcher as cl
from cubin_launcher import limits

pytestmark = pytest.mark.filterwarnings("ignore:.*plain Python")

VARIABLE = contextvars.ContextVar("variable")
LOCK = threading.Lock()
UNSHOWN = {"__dict__", "__weakref__"}
consumed = cl.untraced(lambda items: [*items])


class Holder:
    count = 0

    def counting(self, *tensors):
        for tensor in tensors:
            self.count += len(tensor)
            yield tensor * self.count


async def doubled(x):
    return x * 2


def delegating(*tensors):
    yield from tensors


def holding(lock, x):
    with lock:
        yield from (x, x)


def handling(x):
    try:
        raise ValueError(x)
    except ValueError:
        yield
        yield sys.exc_info()[1].args


@contextlib.contextmanager
def providing(x):
    yield x


def started(iterator):
    next(iterator)
    return iterator


def in_array(x):
    array = numpy.empty(1, object)
    array[0] = x
    return array


def spelled_out(value):
    """Uses the value up, outside any trace."""
    if isinstance(value, torch.Tensor):
        return type(value), value.tolist()
    if isinstance(value, (str, int, types.NoneType)):
        return type(value), value
    if inspect.iscoroutine(value):
        return spelled_out(asyncio.run(value))
    if isinstance(value, contextlib.AbstractContextManager):
        return spelled_out(value.__enter__())
    if isinstance(value, operator.methodcaller):
        return spelled_out(value(torch.ones(1)))
    if isinstance(value, (type, Holder)):
        return spelled_out({k: v for k, v in vars(value).items() if k not in UNSHOWN})
    if isinstance(value, collections.abc.Mapping):
        return spelled_out([*value.items()])
    return spelled_out(value()) if callable(value) else (type(value), [*map(spelled_out, value)])


def assert_ends_as_plain(body, then=len):
    """`body` gets an argument, a real call's result and an outside object. `then` follows it."""

    def wrapper(x, outside):
        result = body(x, x.exp_().sin(), outside)
        then(x)
        return result

    def outcome(function):
        outside = Holder()
        outside.names, outside.table = ["a", "b"], {"a": 1, "b": 2}
        outside.view, outside.queue = outside.table.values(), collections.deque("ab")
        result = function(x := torch.ones(3, 2), outside)
        outside.names.append("c")
        return spelled_out((result, x, outside))

    # A helper that cannot be traced is really called, and this makes `body` count as none.
    wrapper.__signature__, wrapper.__wrapped__ = inspect.signature(wrapper), body
    jitted = cl.jit(wrapper)
    with plain_tensors_on_gpu():
        for _ in range(3):
            assert outcome(jitted) == outcome(wrapper)


MAKERS = {
    "zip": lambda x, y, o: zip((y, x), (1, len(x)), strict=True),
    "zip over an outside list": lambda x, y, o: zip(o.names, (x, y, x), strict=True),
    "zip over an outside dict": lambda x, y, o: zip(o.table.items(), (x, y), strict=True),
    "zip over an outside deque": lambda x, y, o: started(zip(o.queue, (x, y), strict=True)),
    "map": lambda x, y, o: map(torch.cos, iter([y, x])),
    "sizes": lambda x, y, o: enumerate(x.shape),
    "reversed": lambda x, y, o: reversed([x, y]),
    "items": lambda x, y, o: started(iter({"a": x, "b": y}.items())),
    "deque": lambda x, y, o: started(iter(collections.deque([x, y]))),
    "shapes": lambda x, y, o: iter([y.shape]),
    "groups": lambda x, y, o: started(itertools.groupby([x, y, y[0]], len)),
    "merge": lambda x, y, o: started(heapq.merge([x, y], [y], key=len)),
    "view": lambda x, y, o: {"a": y}.values(),
    "proxy": lambda x, y, o: types.MappingProxyType({"a": y}),
    "chain": lambda x, y, o: itertools.chain([y], (x,)),
    "repeat": lambda x, y, o: itertools.repeat(y, 2),
    "product": lambda x, y, o: itertools.product([y, x], [1]),
    "rows": lambda x, y, o: enumerate(x),
    "expression": lambda x, y, o: (each * y for each in (y, x)),
    "generator and its object": lambda x, y, o: (started((it := Holder()).counting(x, y)), it),
    "delegating generator": lambda x, y, o: started(delegating(x, y, x)),
    "generator that holds a lock": lambda x, y, o: started(holding(LOCK, y)),
    "generator that handles an error": lambda x, y, o: started(handling(y)),
    "coroutine": lambda x, y, o: doubled(y),
    "context manager": lambda x, y, o: providing(y),
    "method of a list": lambda x, y, o: [y].pop,
    "method of a list of numbers": lambda x, y, o: [1, 2].pop,
    "method of a tensor": lambda x, y, o: (y.cos, y.t, map(y.atan2, [x]), y.dim),
    "method of a file": lambda x, y, o: io.StringIO("text").read,
    "method of an outside list": lambda x, y, o: o.names.pop,
    "methodcaller": lambda x, y, o: operator.methodcaller("mul", y),
    "cache": lambda x, y, o: functools.lru_cache(lambda z=x: y + z),
    "class": lambda x, y, o: type("Made", (), {"held": y}),
    "array": lambda x, y, o: in_array(y),
    "weak method": lambda x, y, o: (it := Holder(), weakref.WeakMethod(it.counting)),
    "weak reference by id": lambda x, y, o: (it := Holder(), WeakIdRef(it)),
}


@pytest.mark.parametrize("then", [len, torch.cos])
@pytest.mark.parametrize("name", MAKERS)
def test_new_native_object_is_returned(driver, name, then):
    assert_ends_as_plain(MAKERS[name], then)


def shares_an_iterator(x, y, outside):
    outside.rest = rest = iter([x, y, x.tan(), y, x])
    first = [each.cos() for each in itertools.islice(rest, 2)]
    return first, next(outside.rest), next(rest).shape


def shares_a_generator(x, y, outside):
    outside.rest = rest = outside.counting(x, y, x, y)
    return next(rest), x.cos(), next(outside.rest)


def adds_to_what_a_stored_iterator_reads(x, y, outside):
    outside.rest = iter(items := [x])
    items.append(y.cos())


def stores_a_view(x, y, outside):
    outside.made = {"a": y}.values()


def looks_up_a_tensor_in_what_a_real_call_has_seen(x, y, outside):
    table = {y: 1}
    return consumed(table.values()), table[y], x in table


def runs_a_coroutine(x, y, outside):
    return asyncio.run(doubled(y)), consumed([sys.flags])[0].optimize


def gives_a_generator_to_a_real_call(x, y, outside):
    return consumed(each.cos() for each in (y, x))


def gives_a_generator_to_a_thread(x, y, outside):
    found = []
    thread = threading.Thread(target=found.extend, args=[(each for each in [y])])
    thread.start(), thread.join()
    return found


def leaves_a_context_variable_set(x, y, outside):
    VARIABLE.set([y])
    return VARIABLE.get()


def deletes_a_global(x, y, outside):
    global PASSING
    PASSING = [y]
    del PASSING
    return "PASSING" in globals()


def deleting_a_variable():
    def deletes_a_variable(x, y, outside):
        nonlocal passing
        passing = [y]
        del passing

    passing = None
    return deletes_a_variable


class Changed:
    pass


def reads_the_dict_of_a_changed_class(x, y, outside):
    Changed.held = y
    return Changed.__dict__["held"]


def shares_a_dict_of_attributes(x, y, outside):
    other = Holder()
    other.__dict__ = outside.__dict__
    other.held = y
    return outside.held


def reads_a_view_of_a_changed_dict(x, y, outside):
    outside.table["c"] = y
    return [*outside.view]


def computes_a_deep_number(x, y, outside):
    return functools.reduce(lambda n, _: n * 3 % 1000 + len(x), range(limits.MAX_EXPRESSION_DEPTH))


@pytest.mark.parametrize("then", [len, torch.cos])
@pytest.mark.parametrize(
    "body",
    [
        shares_an_iterator,
        shares_a_generator,
        adds_to_what_a_stored_iterator_reads,
        stores_a_view,
        looks_up_a_tensor_in_what_a_real_call_has_seen,
        runs_a_coroutine,
        gives_a_generator_to_a_real_call,
        gives_a_generator_to_a_thread,
        leaves_a_context_variable_set,
        deletes_a_global,
        deleting_a_variable(),
        reads_the_dict_of_a_changed_class,
        shares_a_dict_of_attributes,
        reads_a_view_of_a_changed_dict,
        computes_a_deep_number,
    ],
)
def test_what_no_plan_can_repeat_is_done(driver, body, then):
    assert_ends_as_plain(body, then)


def test_iterator_that_would_lose_its_place_is_refused(driver):
    jitted = cl.jit(lambda x: started(iter({x.exp(), x.cos()})))
    with plain_tensors_on_gpu():
        with pytest.raises(cl.TraceError, match="an iterator runs over keys that are traced"):
            jitted(torch.ones(2))
        assert len([*jitted(torch.ones(2))]) == 1


@pytest.mark.parametrize("name", ["view", "cache", "class"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_strict_caller_lets_no_traced_tensor_out(driver, name, is_stored):
    def wrapper(x):
        made = MAKERS[name](x, torch.empty_like(x), None)
        return kept.append(made) if is_stored else made

    kept = []
    with plain_tensors_on_gpu(), pytest.raises(cl.TraceError, match="a tensor is kept in a new"):
        cl.jit(wrapper, strict=True)(torch.ones(2))
    assert not kept
