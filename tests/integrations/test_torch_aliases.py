"""An operator's tensors overlap in a graph, or after a copy, just where they do in eager."""

import itertools

import pytest
import torch
from fake_driver import tensors
from libraries import build_in_this_process, vector

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
_serials = itertools.count()

_SOURCE = """
__global__ void write_both(float* a, float* b) {}
__global__ void write_second(const float* a, float* b) {}
"""
_both = cl.cuda_kernel(_SOURCE, "write_both", strided=["a", "b"])
_second = cl.cuda_kernel(_SOURCE, "write_second")


def write_both(a, b):
    _both[1, 1](a, b)


def write_second(a, b):
    _second[1, 1](a, b.view(torch.float32))


@pytest.fixture(autouse=True)
def on_gpu(driver):
    torch._dynamo.reset()
    with tensors.plain_tensors_on_gpu():
        yield


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    library = cl.Library("ops")
    library.add("write_both", write_both, *[vector(cl.Dim("n", max=100))] * 2)
    return cl.load(build_in_this_process(library, tmp_path_factory.mktemp("library"))).write_both


def operator(function, **options):
    example = (torch.zeros(8), torch.zeros(8)) if function in (write_both, write_second) else None
    return cl.to_torch(function, f"aliases::op{next(_serials)}", example, **options)


def distances(driver, function, *args):
    """For each launch, the bytes from its first tensor to its second; None if they are apart."""
    driver.reset()
    function(*args)
    ours = [launch for launch in driver.launches if launch.symbol.find("write_") >= 0]
    found = [launch.integers[1] - launch.integers[0] for launch in ours]
    return [distance if abs(distance) < 32 else None for distance in found]


SHARED = [
    (lambda y: (y, y), 0),
    (lambda y: (y, y.detach()), 0),
    (lambda y: (y[:], y), 0),
    (lambda y: (y[:-1], y[1:]), 4),
    (lambda y: (y[2:], y.detach()[:-2]), -8),
]
APART = [
    lambda y: (y.clone(), y),
    lambda y: (y, y.clone()),
    lambda y: (y.clone()[:-1], y[1:]),
    lambda y: (y.repeat(1), y),
]


def calling(functions, pairs):
    def model(x):
        used = []
        for function in functions:
            for pair in pairs:
                function(*(args := pair(x.clone())))
                used += [tensor.clone() for tensor in args]
        return used

    return model


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


ROUTES = {
    "eager": lambda model, x: model,
    "aot_eager": lambda model, x: torch.compile(
        model, fullgraph=True, dynamic=True, backend="aot_eager"
    ),
    "export": lambda model, x: (
        torch.export.export(Model(model), (x,)).run_decompositions().module()
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_tensors_overlap_in_a_graph_where_they_do_in_eager(route, driver):
    functions = [operator(write_both), operator(write_second)]
    x = torch.zeros(16)
    model = ROUTES[route](calling(functions, [*(pair for pair, _ in SHARED), *APART]), x)
    expected = [distance for _, distance in SHARED] + [None] * len(APART)
    assert distances(driver, model, x) == expected * 2


def test_inductor_keeps_a_clone_of_a_written_input(driver, exported):
    second, bare, library = operator(write_second), cl.jit(write_second), operator(exported)

    def model(x):
        second(x.clone(), x)
        bare(x.clone(), x)
        bare(x, x)
        library(x, x)
        second(x, x.view(torch.int32)[1:])
        library(y := x + 1, y)
        return y

    compiled, x = torch.compile(model, fullgraph=True), torch.zeros(16)
    assert distances(driver, compiled, x) == [None, None, 0, 0, 4, 0]
    assert x._version > 0

    # The operator of `copying` writes nothing, so it stays only if its result is used.
    def write_and_return(a, b):
        write_both(a, b)
        return torch.empty_like(a)

    copying = cl.to_torch(write_and_return, "aliases::copying", (x, x + 1), writes=())
    compiled = torch.compile(lambda x: (copying(x.clone(), x), copying(x, x)), fullgraph=True)
    assert distances(driver, compiled, x) == [None, 0]


def test_inputs_of_a_graph_that_overlap_only_in_a_later_call_are_not_separated(driver):
    second = operator(write_second)
    compiled, x = torch.compile(lambda a, b: second(a, b), fullgraph=True), torch.zeros(17)
    assert distances(driver, compiled, torch.zeros(16), torch.zeros(16)) == [None]
    assert distances(driver, compiled, x[:-1], x[1:]) == [4]


def test_lists_and_inference_mode_keep_their_aliases(driver):
    x = torch.zeros(16)
    op = cl.to_torch(lambda n, xs: write_second(*xs), "aliases::listed", (1, [x, x + 1]))
    model = calling([lambda a, b: op(1, [a, b])], [SHARED[0][0], SHARED[3][0], APART[0]])
    with torch.inference_mode():
        assert distances(driver, ROUTES["aot_eager"](model, x), x) == [0, 4, None]


def test_overlapping_tensors_with_no_common_base_are_refused_in_a_graph(driver):
    model = calling([operator(write_both)], [lambda y: (y[1:].detach(), y[:-1].detach())])
    with pytest.raises(Exception, match="must be views of one tensor.*pass a .clone"):
        ROUTES["aot_eager"](model, None)(torch.zeros(16))
    assert not driver.launches


@pytest.mark.parametrize("kind", ["jit", "library"])
def test_tensor_that_is_given_twice_has_one_copy(kind, exported, driver):
    function, x = exported if kind == "library" else write_both, torch.zeros(16)
    copying, half = operator(function, writes=()), operator(function, writes=["a"])
    for _ in range(2):  # The second time the plans are there.
        with pytest.raises(ValueError, match="'a' is copied before it is written.*got 'b'"):
            copying(x[1:], x[:-1])
        with pytest.raises(ValueError, match="'b' is copied before it is written.*got 'a'"):
            half(x[1:], x[:-1])
        assert distances(driver, copying, x[:8], x[8:]) == [None]
        assert distances(driver, copying, x, x) == [0]
        assert driver.launches[-1].integers[0] != x.data_ptr()
        assert distances(driver, half, x, x) == [0]
        assert driver.launches[-1].integers[0] == x.data_ptr()
    compiled = torch.compile(lambda x: half(x, x), fullgraph=True, backend="aot_eager")
    assert distances(driver, compiled, x) == [0]
    with pytest.raises(ValueError, match="'b' is copied before it is written"):
        torch.compile(lambda x: half(x[1:], x[:-1]), backend="aot_eager")(x)


def test_interleaved_slices_may_be_copied(driver):
    x = torch.zeros(4, 2, 8)
    op = cl.to_torch(write_both, "aliases::interleaved", (x[:, 0], x[:, 1]), writes=())
    assert distances(driver, op, x[:, 0], x[:, 1]) == [None]
