"""What a user drops is freed, whatever it was used for, and what they keep goes on working."""

import collections
import contextlib
import dataclasses
import enum
import gc
import time
import weakref

import pytest
import torch
from fake_driver.tensors import empty
from routes import foreign
from sample_kernels import increment, scaled

import cubin_launcher as cl
from cubin_launcher.compat.tvm_ffi_api import tvm_ffi
from cubin_launcher.integrations.plans import leaf_value
from cubin_launcher.plan import encoding
from cubin_launcher.plan.decoding import decode

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps being traced", "ignore:a tensor is stored")


class Model:
    def __init__(self):
        self.fast = cl.jit(self.run)
        self.kernel = cl.triton_kernel(increment)
        self.result = None

    def run(self, x, setting=None):
        self.kept = x.new_empty(len(x)), len(x)
        if setting == "real call":
            self.kept = x.cos()
        if setting == "untraceable":
            return time.time() > 0
        return scaled(x), self.result


class Keyed:
    def __init__(self, key, payload=None):
        self.key, self.payload = key, payload

    def __hash__(self):
        return 1

    def __eq__(self, other):
        return isinstance(other, Keyed) and self.key == other.key


def holding(model, kind):
    kind.model = model
    return kind


SETTINGS = {
    "closure": lambda m: lambda: m,
    "set of closures": lambda m: frozenset([lambda: m]),
    "hashed by content": lambda m: Keyed(id(m), m),
    "class": lambda m: type("Local", (), {"model": m}),
    "named tuple": lambda m: holding(m, collections.namedtuple("Local", "a"))(1),
    "dataclass": lambda m: holding(m, dataclasses.make_dataclass("Local", ["a"]))(1),
    "enum": lambda m: holding(m, enum.Enum("Local", "a")).a,
    "int enum": lambda m: holding(m, enum.IntEnum("Local", "a")).a,
}


def is_freed_after(use):
    model = Model()
    use(model)
    alive = weakref.ref(model)
    del model
    gc.collect()
    return alive() is None


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("setting", SETTINGS)
def test_model_is_freed_after_it_was_in_an_argument_or_a_result(driver, setting):
    make = SETTINGS[setting]

    def as_result(model):
        model.result = make(model)
        model.fast(empty(8))

    assert is_freed_after(lambda model: model.fast(empty(8), make(model)))
    assert is_freed_after(lambda model: model.fast.compile("sm_90", empty(8), make(model)))
    assert is_freed_after(as_result)


def keep_ffi(model):
    model.held = model.fast.ffi
    model.held(foreign(8))


def keep_launcher_ffi(model):
    model.held = model.kernel[lambda _: (1 if model else 2,)].ffi
    model.held(foreign(8), 8, 8)


def be_refused(model):
    with pytest.raises(cl.TraceError):
        model.fast(foreign(8), "real call")


def make_real_call(model):
    model.fast(empty(8), "real call")


def run_plainly(model):
    with pytest.warns(UserWarning, match="plain Python"):
        model.fast(empty(8), "untraceable")


def pass_subclass_of_tensor(model):
    model.fast.compile("sm_90", torch.ones(8).as_subclass(type("T", (torch.Tensor,), {"m": model})))


@pytest.mark.parametrize(
    "use",
    [
        lambda m: m.fast.ffi,
        keep_ffi,
        keep_launcher_ffi,
        be_refused,
        make_real_call,
        run_plainly,
        pass_subclass_of_tensor,
    ],
)
def test_model_is_freed_after(driver, use):
    assert is_freed_after(use)


@cl.untraced
def fail(x):
    raise KeyError(len(x))


def catching(x):
    try:
        fail(x)
    except KeyError:
        return scaled(x)


@pytest.mark.parametrize("wrapper", [catching, lambda x: fail(x)], ids=["caught", "not caught"])
def test_real_call_that_raises_in_a_trace_leaves_its_callers_frame_to_no_collection(
    driver, wrapper
):
    def call():
        local = empty(8)
        with contextlib.suppress(KeyError):
            cl.jit(wrapper)(empty(8))
        return weakref.ref(local)

    gc.disable()
    try:
        assert call()() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("keeper", [lambda f: [f], lambda f: tvm_ffi.Array([f])])
def test_ffi_that_python_or_cpp_still_holds_keeps_working_and_then_lets_go(driver, keeper):
    model = Model()
    alive, kept = weakref.ref(model), keeper(model.fast.ffi)
    del model
    for shape in [(8,), (2, 4)]:  # Each is a new trace, which needs the model.
        gc.collect()
        assert tuple(kept[0](foreign(*shape))[0].shape) == shape
    del kept
    gc.collect()
    assert alive() is None


def test_new_object_at_a_freed_one_s_address_is_not_taken_for_it(driver):
    kept = cl.jit(lambda value: value())
    for n in range(30):
        kind = collections.namedtuple("Local", "a b") if n % 2 else type("Local", (frozenset,), {})
        value = kind(n, n) if n % 2 else kind([n])
        assert cl.jit(lambda v, f: (type(v), f()))(value, lambda n=n: n) == (kind, n)
        assert kept(lambda n=n: n) == n
        del kind, value
        gc.collect()


def test_plan_keeps_the_constants_and_types_that_only_it_has(driver):
    def wrapper(setting):
        return collections.namedtuple("Made", "key")(Keyed(setting.key + 1))

    jitted = cl.jit(wrapper)
    for key in (1, 2, 1, 2):
        made = jitted(Keyed(key))
        assert (type(made).__name__, made.key.key) == ("Made", key + 1)
        del made
        gc.collect()
    assert jitted.trace_count == 1 and "Keyed" in jitted.explain()


def test_encoded_plan_keeps_its_constants_for_a_framework_that_drops_the_plan(driver):
    jitted = cl.jit(lambda: frozenset(["only here"]))
    jitted.compile("sm_90")
    plan = decode(*encoding.encode(jitted._plan_cache.recordings[0].plan))
    del jitted
    gc.collect()
    assert leaf_value(None, *plan.result) == frozenset(["only here"])
