"""Operators on sizes that a graph does not know, and that turn out to be 0 or 1."""

import itertools

import pytest
import torch
from fake_driver import tensors
from libraries import build_in_this_process, library_of
from sample_kernels import bumped, scaled

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
_serials = itertools.count()


@pytest.fixture(autouse=True)
def on_gpu(driver):
    torch._dynamo.reset()
    with tensors.plain_tensors_on_gpu():
        yield


def operator(wrapper, *example, **options):
    return cl.to_torch(wrapper, f"empty::op{next(_serials)}", example or None, **options)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, mask):
        return self.function(x, mask)


def compiled(function, *_):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def exported(function, *example):
    return torch.export.export(Model(function), example).module()


def mask_of(count):
    return torch.arange(6) < count


def returning_early(x):
    return x if x.numel() == 0 else scaled(x)


def with_a_plan_for_one_row(x):
    return torch.zeros_like(x) if len(x) == 1 else scaled(x)


def with_views(x):
    y = scaled(x)
    return y.view(-1), y.t(), y[:, 1:], x.unsqueeze(0), len(x)


def in_place(x):
    bumped(x)
    return x


@pytest.mark.parametrize("route", [compiled, exported])
@pytest.mark.parametrize(
    "wrapper", [scaled, returning_early, with_a_plan_for_one_row, with_views, in_place]
)
def test_selection_of_any_size_is_served(route, wrapper, driver):
    x = torch.zeros(6, 4)
    op = operator(wrapper, x)

    def model(x, mask):
        return op(x[mask]), None if wrapper is with_views else op(x[:, mask[:4]])

    graph = route(model, x, mask_of(3))
    for count in (3, 0, 1, 6):
        driver.reset()
        expected, launches = model(x, mask_of(count)), len(driver.launches)
        torch.testing.assert_close(graph(x, mask_of(count)), expected)
        assert len(driver.launches) == 2 * launches


def test_views_of_a_selection_have_the_right_elements():
    def wrapper(x):
        return x.t(), x.view(-1), x.unsqueeze(1)

    x = torch.randn(6, 6)
    op = operator(wrapper, x)
    graph = torch.compile(lambda x, m: op(x[m]) + op(x[:, m]), fullgraph=True, backend="eager")
    for mask in map(mask_of, (3, 0, 1, 6)):
        torch.testing.assert_close(graph(x, mask), wrapper(x[mask]) + wrapper(x[:, mask]))


def test_backward_bare_functions_and_two_selections_take_empty_ones():
    x = torch.zeros(6, 4, requires_grad=True)
    plain = operator(scaled, x)
    op = operator(returning_early, x, backward=lambda i, r, grads: (plain(grads[0]) + 5,))
    pair = cl.jit(lambda a, b: (scaled(a), scaled(b)))

    def model(x, mask):
        return op(x[mask]).sum(), pair(x.detach()[mask], x.detach()[~mask])

    graph = compiled(model)
    for count in (3, 0, 1, 6):
        loss, parts = graph(x, mask_of(count))
        assert torch.autograd.grad(loss, x)[0][:, 0].tolist() == (5 * mask_of(count)).tolist()
        assert [*map(len, parts)] == [count, 6 - count]


@pytest.mark.parametrize("least", [0, 1])
def test_library_takes_an_empty_selection_if_its_range_does(least, tmp_path):
    spec = cl.TensorSpec((cl.Dim("n", min=least, max=8), 4), "float32")
    op = operator(cl.load(build_in_this_process(library_of(scaled, spec), tmp_path)).f)
    x = torch.zeros(6, 4)
    graph = exported(lambda x, mask: op(x[mask]), x, mask_of(3))
    assert [len(graph(x, mask_of(count))) for count in range(least, 4)] == [*range(least, 4)]
    if least:
        with pytest.raises(RuntimeError, match="Runtime assertion failed"):
            graph(x, mask_of(0))


def test_size_at_which_the_results_are_others_is_an_error_when_the_graph_runs():
    x = torch.zeros(6, 4)
    op = operator(lambda x: scaled(x)[0] if len(x) == 1 else scaled(x), x)
    graph = exported(lambda x, mask: op(x[mask]), x, mask_of(3))
    assert graph(x, mask_of(0)).shape == (0, 4)
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        graph(x, mask_of(1))


@pytest.mark.parametrize("oblivious", [False, True])
def test_exported_dim_may_start_at_zero(oblivious):
    x = torch.zeros(6, 4)
    op, shapes = operator(returning_early, x), ({0: torch.export.Dim("n", min=0, max=8)}, None)
    with torch.fx.experimental._config.patch(backed_size_oblivious=oblivious):
        program = torch.export.export(Model(lambda x, _: op(x) + 1), (x, 0), dynamic_shapes=shapes)
    assert [program.module()(x[:n], 0).shape for n in (0, 1, 5)] == [(0, 4), (1, 4), (5, 4)]


def test_graph_is_not_made_for_the_empty_selection_alone():
    op = operator(lambda x: x.sum(0), torch.ones(6, 4))
    with pytest.raises(Exception, match="data-dependent"):
        compiled(lambda x, mask: op(x[mask]))(torch.ones(6, 4), mask_of(0))
