"""cl.to_torch inside torch's own machinery, on CPU tensors that the package takes for a GPU's."""

import functools
import itertools

import corpus
import pytest
import torch
from fake_driver import tensors
from libraries import build_in_this_process, vector
from sample_kernels import bumped, in_place_if_short, scale, scaled, with_views
from torch.utils._python_dispatch import TorchDispatchMode

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
_serials = itertools.count()


@pytest.fixture(autouse=True)
def on_gpu(driver, monkeypatch):
    torch._dynamo.reset()
    with tensors.plain_tensors_on_gpu():
        yield


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    rows, n = cl.Dim("rows", min=2, max=100), cl.Dim("n", max=100)
    library = cl.Library("ops")
    library.add("with_views", with_views, cl.TensorSpec((rows, 6), "float32"), float)
    library.add("in_place_if_short", in_place_if_short, vector(n))
    library.add("scaled", scaled, vector(n), float)
    return cl.load(build_in_this_process(library, tmp_path_factory.mktemp("library")))


@pytest.fixture(params=["jit", "library"])
def register(request):
    """Gives the callable and the operator."""

    def register(wrapper, *example, **options):
        name = f"op{next(_serials)}"
        if request.param == "library":
            function = getattr(request.getfixturevalue("ops"), wrapper.__name__)
        else:
            function, options["example"] = cl.jit(wrapper), example
        return cl.to_torch(function, f"tests::{name}", **options), getattr(torch.ops.tests, name)

    return register


def traced(wrapper, *example, **options):
    name = f"op{next(_serials)}"
    return cl.to_torch(wrapper, f"tests::{name}", example, **options), getattr(
        torch.ops.tests, name
    )


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


def assert_is_like_the_bare_call(result, x, factor):
    expected = cl.jit(with_views)(x, factor)
    assert torch.equal(result[4], expected[4])  # A compiled graph copies a view of another dtype.
    corpus.assert_matches(result[:4] + result[5:], expected[:4] + expected[5:], exact=True)


def test_operator_yields_fresh_tensors_and_the_callable_rebuilds_the_rest(register):
    call, op = register(with_views, torch.empty(4, 6), 2.0)
    assert str(op.default._schema).endswith(
        "(Tensor x, float factor) -> (" + "Tensor, " * 4 + "Tensor)"
    )
    x = torch.randn(9, 6)[2:]
    assert [tuple(output.shape) for output in op(x, 3.0)] == [(7, 6), (0,), (7, 6), (0,), (0,)]
    torch.library.opcheck(op.default, (x, 3.0))
    with Watching() as watching:
        result = call(x, factor=3.0)
    assert op.default in watching.seen
    for seen in (result, call(x, 3.0)):
        assert_is_like_the_bare_call(seen, x, 3.0)
        assert (seen[1].data_ptr(), seen[3].data_ptr()) == (seen[0].data_ptr(), x.data_ptr())


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_graph_serves_every_size(register, backend, driver):
    call, _ = register(with_views, cl.TensorSpec((4, 6), "float32"), 2.0)
    statistics = torch._dynamo.utils.counters["stats"]
    statistics.clear()
    compiled = torch.compile(lambda x: call(x, 3.0), fullgraph=True, dynamic=True, backend=backend)
    for rows in (7, 20, 33):
        x = torch.randn(rows + 2, 6)[2:].detach()
        driver.reset()
        result = compiled(x)
        assert [launch.integers[3] for launch in driver.launches] == [6 * rows] * 2
        assert_is_like_the_bare_call(result, x, 3.0)
    assert statistics["unique_graphs"] == 1


VIEWS = [
    lambda x: x.t(),
    lambda x: x[1:, 2:5],
    lambda x: x[:, ::2],
    lambda x: x[3, 1],
    lambda x: x[1, None, :].expand(3, -1),
    lambda x: x.view(-1, 2, 3).permute(2, 0, 1)[1:],
    lambda x: x[1:].view(torch.int16)[:, 1:],
    lambda x: x[:0],
]


def test_inductor_reads_the_right_elements_of_every_view():
    def wrapper(x, strided):
        return [*(view(x) for view in VIEWS), strided.unflatten(0, (2, -1)).transpose(0, 2)]

    def caller(function, x):
        return [view + 1 for view in function((2 * x)[2:], (4 * x).t()[:, ::2])]

    call, _ = traced(wrapper, torch.empty(8, 6), torch.empty(6, 5))
    x = torch.randn(10, 6)
    actual = torch.compile(functools.partial(caller, call), fullgraph=True, dynamic=True)(x)
    torch.testing.assert_close(actual, caller(wrapper, x))


def test_view_that_a_graph_cannot_express_is_refused():
    call, _ = traced(lambda x: x.as_strided((3, 3), (1, 1)), torch.empty(8))
    x = torch.randn(8)
    assert torch.equal(call(x.requires_grad_()), x.unfold(0, 3, 1)[:3])
    with pytest.raises(Exception, match="return a .clone"):
        torch.compile(call, fullgraph=True, backend="eager")(x)


@pytest.mark.parametrize("name", corpus.PLAIN)
def test_corpus_wrapper_compiles_at_any_size(name):
    def zeros(*shape, dtype="bfloat16"):
        return torch.zeros(shape, dtype=getattr(torch, dtype))

    case = corpus.PLAIN[name]
    call, _ = traced(case.wrapper, *case.arguments(16, corpus.spec)[0])
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (16, 100, 1):
        args, _ = case.arguments(size, zeros)
        corpus.assert_matches(compiled(*args), call(*args), exact=True)


def test_compiled_graph_is_guarded_as_its_plan_is():
    def wrapper(x):
        y = scaled(x)
        return (y[:4], "long") if len(x) > 16 else (y, "short")

    call, _ = traced(wrapper, torch.empty(8))
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    results = [compiled(torch.empty(n)) for n in (8, 40, 16, 17)]
    assert [(len(y), text) for y, text in results] == [
        (8, "short"),
        (4, "long"),
        (16, "short"),
        (4, "long"),
    ]


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_operator_and_its_dynamic_size(register, strict):
    call, op = register(with_views, torch.empty(4, 6), 2.0)

    class Model(torch.nn.Module):
        def forward(self, x):
            y, turned, part, *_, numbers, _ = call(x + 1, 3.0)
            return y @ turned, part * numbers["block"]

    shapes = ({0: torch.export.Dim("rows", min=3, max=100)},)
    program = torch.export.export(
        Model(), (torch.randn(5, 6),), dynamic_shapes=shapes, strict=strict
    )
    assert op.default in [node.target for node in program.graph.nodes]
    assert [x.shape for x in program.module()(torch.randn(9, 6))] == [(9, 9), (8, 6)]


def test_written_input_is_in_the_schema_and_survives_functionalisation(driver):
    call, op = traced(bumped, torch.empty(4))
    assert str(op.default._schema).endswith("(Tensor(a0!) x) -> ()")
    x = torch.zeros(40)
    torch.library.opcheck(
        op.default, (x,), test_utils=["test_faketensor", "test_aot_dispatch_dynamic"]
    )
    for run in (call, op, torch.compile(lambda x: call(x), fullgraph=True)):
        driver.reset()
        version = x._version
        assert run(x) is None
        assert [launch.integers[0] for launch in driver.launches] == [x.data_ptr()]
        assert x._version > version


def test_one_tensor_may_be_given_for_an_input_and_for_a_written_one(driver):
    def wrapper(x, out):
        scale[(1,)](x, out, 2.0, len(x), 16)
        return out if out is x else scaled(out)

    call, _ = traced(wrapper, torch.empty(4), torch.empty(4))
    x = torch.zeros(4)
    with Watching():
        assert call(x, x) is x
    assert driver.launches[-1].integers[:2] == [x.data_ptr()] * 2


def test_later_plan_that_writes_another_input_is_refused(driver):
    call, _ = traced(in_place_if_short, torch.empty(16))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"writes 'x', which its first plan did not.*writes="):
            call(torch.empty(4))
    assert not driver.launches
    assert call(torch.empty(16)).shape == (16,)


@pytest.mark.parametrize("compiled", [False, True])
def test_with_explicit_writes_any_other_written_input_is_copied(register, driver, compiled):
    call, _ = register(in_place_if_short, torch.empty(16), writes=())
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    x = torch.zeros(4)
    assert call(x).shape == (4,)
    assert driver.launches[-1].symbol == "increment"
    assert driver.launches[-1].integers[0] != x.data_ptr()
    assert x._version == 0
    call, _ = register(in_place_if_short, torch.empty(16), writes=["x"])
    assert call(x) is x


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_gets_inputs_results_and_grads(register, compiled):
    def backward(inputs, results, grads):
        x, factor = inputs
        assert (results[2].shape[1], results[5]["mode"], grads[3:5]) == (6, "fast", (None, None))
        assert grads[5:] == ({"block": None, "half": None, "mode": None}, None)
        return factor * (grads[0] + grads[1].t()) + torch.cat([0 * x[:1], 2 * grads[2]]), None

    def loss(function, x):
        y, turned, part, flat, *_ = function(x, 3.0)
        return y.sum() + 10 * turned[0].sum() + 100 * part.sum() + 1000 * flat[:2].sum()

    call, _ = register(with_views, torch.empty(4, 6), 2.0, backward=backward)
    ours = functools.partial(loss, call)
    ours = (
        torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else ours
    )
    theirs = functools.partial(loss, lambda x, f: (f * x, (f * x).t(), 2 * x[1:], x.view(-1)))
    x = torch.randn(5, 6, requires_grad=True)
    assert torch.equal(*(torch.autograd.grad(run(x), x)[0] for run in (ours, theirs)))


def test_operator_with_a_backward_passes_opcheck(register):
    _, op = register(scaled, torch.empty(4), 2.0, backward=lambda i, _, g: (i[1] * g[0], None))
    torch.library.opcheck(op.default, (torch.randn(9, requires_grad=True), 3.0))


def test_missing_or_misshapen_backward_is_an_error(register):
    x = torch.randn(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="has no backward; give one"):
        register(scaled, x, 2.0)[0](x, 2.0).sum().backward()
    with pytest.raises(ValueError, match="for each of its 2 inputs, got 1"):
        register(scaled, x, 2.0, backward=lambda *_: x)[0](x, 2.0).sum().backward()
    with pytest.raises(ValueError, match="with a backward must write no input.*'x'"):
        register(in_place_if_short, x, backward=print)


def test_lists_none_text_dtypes_and_keywords_reach_the_wrapper():
    def wrapper(parts, bias, sizes, mode, *, dtype, flag):
        assert (type(parts), type(sizes), mode, flag) == (list, tuple, "sum", True)
        total = parts[0] + parts[1] if bias is None else parts[0] + bias
        return total.to(dtype).view(sizes)

    def backward(inputs, results, grads):
        return [grads[0].view(-1).float(), None], *[None] * 5

    parts = [torch.randn(6, requires_grad=True), torch.randn(6)]
    keywords = {"dtype": torch.float16, "flag": True}
    call, op = traced(wrapper, parts, None, (2, 3), "sum", keywords, backward=backward)
    assert "(Tensor[] parts, Tensor? bias, SymInt[] sizes, str mode, ScalarType" in str(
        op.default._schema
    )
    for run in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        for bias in (None, parts[1]):
            y = run(parts, bias, (3, 2), "sum", **keywords)
            assert (y.shape, y.dtype) == ((3, 2), torch.float16)
            assert torch.equal(torch.autograd.grad(y.sum(), parts[0])[0], torch.ones(6))


def test_library_refuses_a_size_when_it_is_compiled(ops):
    call = cl.to_torch(ops.scaled, "tests::bounded")
    compiled = torch.compile(lambda x: call(x, 2.0), fullgraph=True, backend="eager")
    with pytest.raises(Exception, match="must have n from 1 to 100"):
        compiled(torch.empty(101))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: cl.to_torch(scaled, "no namespace", (x,)), "must be like 'mylib::rms_norm'"),
        (lambda x: cl.to_torch(scaled, "tests::bad"), "'example' must be a tuple"),
        (lambda x: traced(scaled, x, print), "'factor' must be a tensor, None.*functools.partial"),
        (lambda x: traced(scaled, x, 2.0, writes=["factor"]), r"choose from \['x'\]"),
        (lambda x: traced(scaled, x, writes="x"), "must list parameters"),
        (lambda x: traced(scaled, x)[0](x, 2.0), r"the operator takes \(x\)"),
        (lambda x: traced(scaled, x)[0](y=x), r"the operator takes \(x\)"),
        (lambda x: traced(scaled, x, 2)[0](x, 2.5), "'factor' must be SymInt, as in .*got float"),
        (lambda x: traced(lambda x, n: (x,) * n, x, 1)[0](x, 2), "must return 1 tensors"),
    ],
)
def test_bad_registration_or_call_is_refused(action, message, driver):
    with pytest.raises((TypeError, ValueError), match=message):
        action(torch.empty(4))
    assert not driver.launches


def test_name_can_be_registered_again_and_the_callable_can_be_traced():
    for size in (1, 2):
        call = cl.to_torch(lambda x, size=size: scaled(x[:size]), "tests::again", (torch.empty(4),))
        assert len(torch.ops.tests.again(torch.empty(4))) == size
    assert len(cl.jit(lambda x: call(x) + 1)(torch.empty(4))) == 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_bare_function_works_in_a_compiled_caller(fullgraph, ops, driver):
    views, bump = cl.jit(with_views), cl.jit(bumped)

    def caller(x):
        y, *_, numbers, _ = views(x + 1, factor=3.0)
        bump(y)
        return ops.scaled(y.view(-1), 5.0) * numbers["block"]

    compiled = torch.compile(caller, fullgraph=fullgraph, backend="aot_eager")
    for rows in (4, 5, 9):
        driver.reset()
        assert compiled(torch.randn(rows, 6)).shape == (6 * rows,)
        assert [launch.symbol for launch in driver.launches] == ["scale"] * 2 + [
            "increment",
            "scale",
        ]


def test_bare_function_breaks_the_graph_where_an_operator_would_differ():
    def wrapper(x, settings):
        return scaled(x.half() if torch.is_autocast_enabled("cuda") else x, settings["factor"])

    jitted, plain = cl.jit(wrapper), cl.jit(lambda x: wrapper(x, {"factor": 2.0}))
    with_dict = torch.compile(lambda x: jitted(x, {"factor": 2.0}) + 1, backend="aot_eager")
    assert with_dict(torch.empty(4)).shape == (4,)
    compiled = torch.compile(lambda x: plain(x) + 1, backend="aot_eager")
    assert compiled(torch.empty(4)).dtype == torch.float32
    assert not compiled(torch.empty(4, requires_grad=True)).requires_grad
    torch.set_autocast_enabled("cuda", True)
    try:
        assert compiled(torch.empty(4)).dtype == torch.float16
    finally:
        torch.set_autocast_enabled("cuda", False)
    with pytest.raises(cl.TraceError, match=r"\.item\(\)"):
        item = cl.jit(lambda x: x.sum().item(), strict=True)
        torch.compile(lambda x: item(x), backend="eager")(torch.empty(4))


def test_compiled_caller_tells_two_functions_and_their_writes_apart(driver):
    compiled = torch.compile(lambda f, x: f(x), fullgraph=True, backend="aot_eager")
    function, x = cl.jit(in_place_if_short), torch.zeros(4)
    compiled(cl.jit(scaled), x)
    compiled(function, torch.zeros(16))
    assert compiled(function, x) is x
    symbols = [launch.symbol for launch in driver.launches]
    assert symbols == ["scale", "elementwise_step", "increment", "increment"]


def test_call_whose_gradient_would_be_wrong_is_refused(driver):
    x = torch.randn(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="'x' is written, so it must not require grad"):
        traced(bumped, x)[0](2 * x)
    asking, _ = traced(lambda x: scaled(x) if x.requires_grad else x, x, backward=print)
    with pytest.raises(RuntimeError, match="the wrapper reads requires_grad"):
        asking(x)
    call, plain = traced(scaled, x)[0], x.detach()
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(call, (plain,), (plain,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        call(torch.autograd.forward_ad.make_dual(plain, plain))
    assert not driver.launches


def test_detached_input_is_left_to_the_backward():
    x = torch.randn(4, requires_grad=True)
    assert not traced(lambda x: x.detach(), x)[0](x).requires_grad
    call, op = traced(lambda x: x.detach(), x, backward=lambda i, r, grads: (-grads[0],))
    assert torch.autograd.grad(call(x).sum(), x)[0].tolist() == [-1] * 4
    torch.library.opcheck(op.default, (x,))


def test_results_may_depend_on_alignment_only_in_their_values():
    def realigned(x):
        return x if x.data_ptr() % 16 == 0 else x.clone()

    x = torch.empty(9)[1:]
    assert traced(lambda x: scaled(realigned(x)), x)[0](x).shape == (8,)
    with pytest.raises(ValueError, match="must not depend on the addresses"):
        traced(realigned, x)[0](x)


def test_callable_of_a_replaced_operator_says_so():
    x = torch.empty(4, requires_grad=True)
    old, _ = (cl.to_torch(scaled, "tests::replaced", (x,)) for _ in range(2))
    with pytest.raises(RuntimeError, match="registered again"):
        old(x)
