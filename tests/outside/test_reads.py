"""What a wrapper reads from outside is an input or is guarded, at no more traces than it needs."""

import collections
import dataclasses
import functools
import gc
import importlib
import logging
import sys
import types
import weakref

import numpy
import pytest
import torch
import triton.language as tl
from fake_driver.tensors import empty
from routes import foreign
from sample_kernels import copy_tiles, note, scaled
from triton.tools.tensor_descriptor import TensorDescriptor

import cubin_launcher as cl

UNRELATED, BLOCK = 0, 8


@dataclasses.dataclass
class Metadata:
    lengths: object
    longest: int
    unread: object = None


def test_new_object_of_the_same_class_needs_no_trace(driver):
    jitted = cl.jit(lambda meta: note[1, 1](meta.lengths, meta.longest, 0.5) and None)
    for n in range(2, 9):
        meta = Metadata(empty(n), n, [torch.ones(n), numpy.ones(n), object()][n % 3])
        jitted(meta)
        assert driver.launches[-1].integers[:2] == [meta.lengths.data_ptr(), n]
    assert jitted.trace_count == 1


def test_tensor_in_an_object_decides_the_device_and_the_framework(driver):
    jitted = cl.jit(lambda meta: (meta.lengths.device, scaled(meta.lengths)))
    for _ in range(2):
        assert jitted(Metadata(empty(4, device=1), 1))[0] == torch.device("cuda:1")
        assert not isinstance(jitted(Metadata(foreign(4), 1))[1], torch.Tensor)
    assert jitted.trace_count == 2


def test_unusable_tensor_in_an_argument_is_named_when_it_is_used(driver):
    jitted = cl.jit(lambda x, meta: scaled(meta.lengths) if meta.longest else len(meta.lengths))
    assert [jitted(empty(1), Metadata(torch.ones(n), 0)) for n in (3, 4, 5, 6)] == [3, 4, 5, 6]
    assert jitted.trace_count == 1
    with pytest.raises(ValueError, match="'meta.lengths' must be on a CUDA device, got cpu"):
        jitted(empty(1), Metadata(torch.ones(3), 1))


def test_number_is_guarded_by_value_and_then_becomes_an_input(driver, monkeypatch, caplog):
    jitted = cl.jit(lambda x: len(x) * BLOCK)
    with caplog.at_level(logging.INFO, "cubin_launcher"):
        for value in range(8, 20):
            monkeypatch.setitem(globals(), "BLOCK", value)
            monkeypatch.setitem(globals(), "UNRELATED", value)
            assert jitted(empty(2)) == 2 * value
    assert caplog.messages[1:] == ["tracing <lambda>: BLOCK was 8 and is now 9"]
    first, second = jitted.explain().split("plan 2")
    assert f"BLOCK is 8  # {__file__}:" in first and "BLOCK: any int" in second
    assert "UNRELATED" not in first + second


@pytest.mark.parametrize(
    "values", [(1, True, 1.0), (0.0, -0.0), ((1,), (True,), (1, 1)), ("a", b"a")]
)
def test_equal_values_of_other_types_or_bits_are_told_apart(driver, values):
    holder = types.SimpleNamespace()
    jitted = cl.jit(lambda: repr(holder.value))
    for holder.value in values * 2:
        assert jitted() == repr(holder.value)


def test_reloaded_helper_and_code_that_is_edited_in_place(driver, tmp_path, monkeypatch):
    def write(factor, parameters="x"):
        source = (
            f"def helper(n): return n * {factor}\ndef wrapper({parameters}): return helper(len(x))"
        )
        (tmp_path / "edited.py").write_text(source)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write(2)
    edited = importlib.import_module("edited")
    old, jitted = edited.wrapper, cl.jit(edited.wrapper)
    assert jitted(x=empty(4)) == 8
    write(30, "first=0, x=None")
    importlib.reload(edited)
    assert jitted(empty(4)) == 120
    old.__code__, old.__defaults__ = edited.wrapper.__code__, (0, None)  # As IPython does.
    assert jitted(x=empty(5)) == 150
    del sys.modules["edited"]


def test_changed_default_is_used(driver):
    def wrapper(x, factor=2, *, offset=1):
        return len(x) * factor + offset

    jitted = cl.jit(wrapper)
    assert jitted(empty(3)) == 7
    wrapper.__defaults__, wrapper.__kwdefaults__["offset"] = (5,), 2
    assert jitted(empty(3)) == 17


def test_new_closure_in_each_call_needs_no_trace(driver):
    jitted = cl.jit(lambda x, block: block(len(x)))
    assert [jitted(empty(2), lambda n, k=0: n * step) for step in range(5)] == [0, 2, 4, 6, 8]  # noqa: B023
    assert jitted.trace_count == 1


def test_import_that_fills_a_registry_is_seen_in_the_same_call(driver, tmp_path, monkeypatch):
    registry = types.ModuleType("registry")
    registry.found = {}
    monkeypatch.setitem(sys.modules, "registry", registry)
    (tmp_path / "backend.py").write_text("import registry\nregistry.found['block'] = 64")
    monkeypatch.syspath_prepend(tmp_path)

    @cl.jit
    def wrapper():
        if "block" not in registry.found:
            importlib.import_module("backend")
        return registry.found["block"]

    assert ([wrapper() for _ in range(4)], wrapper.trace_count) == ([64] * 4, 2)
    del sys.modules["backend"]


def test_cache_is_asked_only_for_the_calls_own_key(driver):
    asked = []

    @functools.lru_cache(maxsize=2)
    def block_for(n):
        asked.append(n)
        return 2 * n

    jitted, sizes = cl.jit(lambda x: block_for(len(x))), [2, 3, 4, 5, 6] * 3
    assert [jitted(empty(n)) for n in sizes] == [2 * n for n in sizes]
    assert (asked, jitted.trace_count) == (sizes, 5)


def test_key_of_a_cache_is_guarded_whatever_object_holds_it(driver):
    class Key:
        def __init__(self, size):
            self.size = size

        def __hash__(self):
            return 0

        def __eq__(self, other):
            return self.size == other.size

    block_for = functools.cache(lambda key: 2 * key.size)
    jitted = cl.jit(lambda x: block_for(Key(len(x))))
    assert [jitted(empty(n)) for n in (3, 4, 3)] == [6, 8, 6]
    assert type(block_for(Key(3))) is int and jitted.trace_count == 2


def test_arguments_keep_their_identity(driver):
    @dataclasses.dataclass(eq=False)
    class Request:
        size: int

    first, second, name, shape = Request(1), Request(1), "".join("name"), (*"ab",)
    table = weakref.WeakKeyDictionary({first: "first"})
    jitted = cl.jit(lambda key, text, sizes: (table.get(key), key, text is name, sizes is shape))
    for key, text, sizes in [
        (first, name, shape),
        (second, name, shape),
        (first, "".join("name"), (*"ab",)),
    ] * 2:
        found, returned, *same = jitted(key, text, sizes)
        assert (found, same) == (table.get(key), [text is name, sizes is shape]) and returned is key


def test_ids_in_a_local_set_pin_nothing(driver):
    jitted = cl.jit(lambda *tensors: len({id(x) for x in tensors}))
    kept = [empty(2) for _ in range(8)]
    assert [jitted(a, b) for a, b in zip(kept, kept[::-1], strict=True)] == [2] * 8
    assert (jitted(kept[0], kept[0]), jitted.trace_count) == (1, 2)


@dataclasses.dataclass
class Output(collections.OrderedDict):
    hidden: object = None
    count: object = None

    def __post_init__(self):
        self["hidden"] = self.hidden

    def __getitem__(self, key):
        return tuple(self.values())[key] if isinstance(key, int) else super().__getitem__(key)


@pytest.mark.parametrize("route", [cl.jit, lambda f: cl.to_torch(f, "reads::output", (empty(4),))])
def test_dataclass_that_is_also_a_dict_comes_out_as_it_went_in(driver, route):
    x = empty(4)
    made = route(lambda x: Output(x[1:], len(x)))(x)
    assert (type(made), [*made], made.count) == (Output, ["hidden"], 4)
    assert {y.data_ptr() for y in (made.hidden, made["hidden"], made[0])} == {x[1:].data_ptr()}
    assert cl.jit(lambda output: (output.count, len(output[0])))(Output(x, 3)) == (3, 4)


def test_tritons_own_objects_are_read_from_outside(driver):
    holder = types.SimpleNamespace(block=tl.constexpr(16))

    @cl.jit
    def wrapper(source):
        copy_tiles[(holder.block.value,)](source, holder.target)

    for rows in (32, 64, 96, 128):
        source, holder.target = (
            TensorDescriptor.from_tensor(empty(rows, 32), [16, 32]) for _ in "ab"
        )
        holder.block = tl.constexpr(rows // 16)
        wrapper(source)
        assert driver.launches[-1].grid[0] == rows // 16
    assert wrapper.trace_count == 2


def test_match_statement_reads_attributes(driver):
    @cl.jit
    def wrapper(value):
        match value:
            case Metadata(longest=n):
                return n
            case [first, *_] | {"first": first}:
                return first
        return None

    values = [Metadata(None, 1), Metadata(None, 2), [3], [4, 5], {"first": 6}, {"first": 7}, {}]
    assert [*map(wrapper, values)] == [1, 2, 3, 4, 6, 7, None]


def test_wrapper_with_hundreds_of_names(driver):
    names = {f"g{i}": i for i in range(400)}
    jitted = cl.jit(eval(f"lambda: [{', '.join(names)}][-1] + g399.real", names))
    for names["g399"] in (1, 2, 3):
        assert jitted() == 2 * names["g399"]


def test_guard_keeps_no_object_alive(driver):
    holder = types.SimpleNamespace()

    def fill():
        class Base:
            __slots__ = ("__weakref__", "weight")

            def size(self):
                return len(self.weight)

        class Local(Base):
            def size(self):
                return super().size()

        made = Local()
        made.weight = weight = empty(4)
        holder.made, holder.helper = made, functools.cache(lambda: 1)
        holder.closure = lambda: len(weight)
        return [weakref.ref(x) for x in (Local, made, weight, holder.closure, holder.helper)]

    jitted = cl.jit(
        lambda given: given.size() + holder.made.size() + holder.closure() + holder.helper()
    )
    references = fill()
    assert jitted(holder.made) == 13
    vars(holder).clear()
    gc.collect()
    assert [reference() for reference in references] == [None] * 5
    fill()
    assert jitted(holder.made) == 13


class Slotted:
    __slots__ = ("rate",)


PLACES = {
    "a cell": ("rate", "closure.cell_contents = {}"),
    "a slot": ("slotted.rate", "slotted.rate = {}"),
    "a list": ("items[-1]", "items[-1] = {}"),
    "a dict": ("table['rate']", "table['rate'] = {}"),
    "a default": ("default()", "default.__defaults__ = {0} and ({0},)"),
    "a class": ("Kind.rate", "Kind.rate = {}"),
    "a new object": (
        "holder.rate",
        "holder = {0} and Kind(); holder and setattr(holder, 'rate', {0})",
    ),
    "a new function": ("helper()", "helper = {0} and (lambda r: lambda: r)({0})"),
}


@pytest.mark.parametrize("place", PLACES)
def test_new_value_at_the_address_of_the_old_one_is_noticed(driver, place):
    """Python gives a new object the memory of the one that it has just freed."""
    read, store = PLACES[place]
    names = {"slotted": Slotted(), "items": [0], "table": {}, "Kind": type("Kind", (), {})}
    names["default"] = lambda rate=0: rate
    exec(f"wrapper = (lambda rate: lambda x: (rate, {read})[1])(0)", names)
    names["closure"], jitted = names["wrapper"].__closure__[0], cl.jit(names["wrapper"])
    for step in range(1, 6):
        exec(store.format(None), names)
        exec(store.format(f"float('{step}.5')"), names)
        assert [jitted(empty(1)) for _ in range(3)] == [step + 0.5] * 3
