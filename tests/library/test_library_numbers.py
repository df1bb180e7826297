"""Every way of calling an export takes the same numbers, and the same keywords."""

import enum

import numpy
import pytest
import torch
from fake_driver import tensors
from libraries import build_in_this_process, vector
from sample_kernels import scale

import cubin_launcher as cl

Size = enum.IntEnum("Size", {"ONE": 1})
Factor = enum.Enum("Factor", {"ONE": 1.0}, type=float)
Count = type("Count", (int,), {})
ONES = [
    (Size.ONE, Size.ONE),
    (Count(1), Factor.ONE),
    (True, True),
    (numpy.int8(1), numpy.float32(1)),
    (numpy.uint64(1), numpy.float64(1)),
]


def launch(x, count, factor):
    y = torch.empty_like(x)
    scale[(count,)](x, y, factor, 16, 16)
    return y


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    library = cl.Library("ops")
    library.add("f", launch, vector(16), cl.Dim("n", max=4), float)
    library.add("g", lambda x, a, b: launch(x, 1, a - b), vector(16), float, float)
    library.add("g", lambda x, b, a: launch(x, 1, a - b), vector(16, "float16"), float, float)
    return cl.load(build_in_this_process(library, tmp_path_factory.mktemp("library")))


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="eager")


def observed(function):
    """Through torch's dispatcher, which a plain call skips."""
    return lambda x, *args, **kwargs: function(x.requires_grad_(), *args, **kwargs)


FORMS = {
    "call": lambda f: f,
    "to_torch": lambda f: cl.to_torch(f, "numbers::plain"),
    "dispatched": lambda f: observed(cl.to_torch(f, "numbers::dispatched")),
    "compiled": lambda f: compiled(cl.to_torch(f, "numbers::compiled")),
    "bare compiled": lambda f: compiled(lambda *args, **kwargs: f(*args, **kwargs)),
}


def sent(driver):
    return [(launch.grid[0], launch.unpack("QQfiQQ")[2]) for launch in driver.launches]


@pytest.mark.parametrize("form", FORMS)
def test_number_of_any_class_is_its_value(ops, driver, form):
    ones = ONES[:3] if "compiled" in form else ONES  # torch.compile makes tensors of NumPy's.
    with tensors.plain_tensors_on_gpu():
        function = FORMS[form](ops.f)
        for count, factor in ones:
            function(torch.empty(16), count, factor)
    assert sent(driver) == [(1, 1.0)] * len(ones)


def test_into_and_resolve_take_them_too(ops, driver):
    for count, factor in ONES:
        assert ops.f_resolve((16,), count, factor)["workspace_bytes"] == 0
        ops.f_into(tensors.empty(16), count, factor, tensors.empty(16), None)
    assert sent(driver) == [(1, 1.0)] * len(ONES)


@pytest.mark.parametrize("form", FORMS)
def test_keyword_of_one_overload_is_not_bound_as_in_another(ops, driver, form):
    with tensors.plain_tensors_on_gpu(), pytest.raises(TypeError, match="'a' by keyword, because"):
        FORMS[form](ops.g)(torch.empty(16).half(), a=3.0, b=1.0)
    assert not driver.launches
