"""Inside a jit function, an operator of torch.library sees and gives what it does in eager."""

import itertools

import numpy
import pytest
import torch
from fake_driver import tensors
from sample_kernels import bumped, scaled

import cubin_launcher as cl

_serials = itertools.count()


@pytest.fixture(autouse=True)
def on_gpu(driver):
    with tensors.plain_tensors_on_gpu():
        yield


@pytest.fixture
def autocast():
    """torch.autocast turns itself off where there is no GPU."""
    yield lambda enabled: torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_enabled("cuda", False)


def define(schema, body, *, overload="", name=None, **options):
    name = f"custom_ops::{name or f'op{next(_serials)}'}{overload}"
    return torch.library.custom_op(name, body, schema=schema, **{"mutates_args": ()} | options)


def packet_of(op):
    return getattr(torch.ops.custom_ops, op._name.partition(".")[0])


def spelled(value):
    if isinstance(value, (tuple, list)):
        return type(value).__name__, [*map(spelled, value)]
    return "tensor" if isinstance(value, torch.Tensor) else f"{type(value).__name__} {value!r}"


def outcome(function, *args):
    try:
        return function(*args)
    except cl.Error:
        raise
    except Exception as error:
        return type(error), str(error)[:10]


TYPES = ["int", "SymInt", "float", "bool", "Scalar", "float?", "int[2]", "SymInt[]", "float[]"]
TYPES += ["bool[]", "Scalar[]", "int[]?", "Device", "ScalarType", "str", "Tensor?", "Tensor?[]"]
ARGUMENTS = [0, 3, 2.5, True, None, (1, 2), [1.5, 0], "cuda", torch.float16]
CONSTANTS = [numpy.int32(3), numpy.float32(0.5), numpy.bool_(True), range(2), 2**70, 1j]


@pytest.mark.filterwarnings("ignore:.*keeps being traced")
@pytest.mark.parametrize("kind", TYPES)
def test_arguments_and_results_are_converted_as_in_eager(kind):
    seen = []
    taking = define(f"(Tensor x, {kind} value) -> ()", lambda x, v: seen.append(spelled(v)))
    giving = define(f"(Tensor x) -> (Tensor, {kind})", lambda x: [torch.empty_like(x), seen.pop()])

    def wrapper(x, value):
        outcomes = []
        for item in [value] if value != "all" else [*CONSTANTS, x.shape, [None, len(x)]]:
            outcomes.append(outcome(taking, x, item) or seen.pop())
            seen.append(item)
            outcomes.append(spelled(outcome(giving, x)))
        return [*map(repr, outcomes)]

    jitted, x = cl.jit(wrapper), torch.zeros(2, 3)
    for value in [*ARGUMENTS, "all"]:
        assert jitted(x, value) == wrapper(x, value)


def test_numbers_stay_symbolic_through_the_schema(driver):
    def body(x, factor, sizes, flag):
        assert (type(factor), type(sizes), type(flag)) == (float, list, bool)
        return scaled(x[: sizes[1]], factor), sizes[0]

    op = define("(Tensor x, float factor, SymInt[2] sizes, bool flag) -> (Tensor, float)", body)
    jitted = cl.jit(lambda x, n: op(x, n, flag=n, sizes=x[1:].shape * 2))
    for size, n in ((5, 2), (9, 7), (30, 3)):
        y, number = jitted(torch.zeros(size), n)
        assert (len(y), number, type(number)) == (size - 1, size - 1, float)
    assert jitted.trace_count == 1


def test_argument_that_equals_its_default_is_left_to_the_body():
    def body(x, value=2, *, sizes=(7,)):
        return repr((value, sizes))

    op = define("(Tensor x, float value=2., *, int[] sizes=[1, 1]) -> str", body)

    def wrapper(x, value, size):
        return op(x, value, sizes=(1, size)), op(x)

    for calls in itertools.permutations([(2.0, 1), (3, 2)]):
        jitted = cl.jit(wrapper)
        for args in calls:
            assert jitted(torch.zeros(1), *args) == wrapper(torch.zeros(1), *args)


def test_tensor_for_a_number_is_refused():
    op = define("(Tensor x, float value) -> ()", lambda x, value: None)
    with pytest.raises(cl.TraceError, match="reads a tensor's data on the host"):
        cl.jit(lambda x: op(x, x), strict=True)(torch.zeros(1))


def test_autocast_rule_casts_and_the_plan_is_guarded_on_autocast(autocast):
    def body(x, others, factor):
        dtypes = [tensor.dtype for tensor in (x, *others)]
        return scaled(x, factor), repr((dtypes, torch.is_autocast_enabled("cuda")))

    op = define("(Tensor x, Tensor[] others, float factor) -> (Tensor, str)", body)
    op.register_autocast("cuda", torch.float32)
    jitted = cl.jit(lambda x, xs, factor: (*op(x, xs, factor), torch.is_autocast_enabled("cuda")))
    x, wide, whole = (torch.zeros(4, dtype=d) for d in (torch.half, torch.double, torch.int32))
    for enabled, factor in itertools.product((False, True, False), (2, 3)):
        autocast(enabled)
        dtype = torch.float32 if enabled else torch.half
        y, inside, after = jitted(x, (x, wide, whole), factor)
        assert inside == repr(([dtype, dtype, torch.double, torch.int32], False))
        assert (y.dtype, after) == (dtype, enabled)
    assert jitted.trace_count == 2


def test_body_sees_the_modes_that_it_does_in_eager(autocast):
    def body(x):
        return repr((torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")))

    op = define("(Tensor x) -> str", body)
    jitted = cl.jit(lambda x: op(x))
    for grad, requires_grad, cast in itertools.product((True, False), repeat=3):
        autocast(cast)
        x = torch.zeros(1, requires_grad=requires_grad)
        with torch.set_grad_enabled(grad):
            assert jitted(x) == op(x)


def test_kernel_and_overload_are_chosen_as_for_cuda_tensors():
    def traced(function, *args):
        return cl.jit(lambda x: function(x, *args))(torch.zeros(1))

    op = define("(Tensor x) -> str", lambda x: "any")
    op.register_kernel("cpu", lambda x: "cpu")
    assert traced(op) == "any"
    torch.library.register_kernel(packet_of(op).default, "cuda", lambda x: "cuda")
    assert traced(op) == "cuda"
    with op.set_kernel_enabled("cuda", False):
        assert traced(op) == "any"
    with pytest.raises(NotImplementedError, match=r"kernel for cuda, got kernels for \['cpu'\]"):
        traced(define("(Tensor x) -> str", lambda x: "cpu", device_types="cpu"))

    factory = define("(Device device) -> str", lambda device: "cuda", device_types="cuda")
    assert traced(lambda x: factory(x.device)) == "cuda"
    with pytest.raises(NotImplementedError, match="must have a kernel for cpu"):
        traced(lambda x: factory("cpu"))

    first = define("(Tensor x, int n) -> str", lambda x, n: "int", name="both")
    second = define("(Tensor x, str n) -> str", lambda x, n: "str", name="both", overload=".text")
    assert [traced(packet_of(first), 1), traced(packet_of(second), "")] == ["int", "str"]


@pytest.mark.parametrize("key", ["CUDA", "AutogradCUDA", "AutocastCUDA"])
def test_kernel_from_torch_library_impl_is_refused(key, autocast):
    op = define("(Tensor x) -> str", lambda x: "body")
    library = torch.library.Library("custom_ops", "FRAGMENT")
    library.impl(op._name, lambda x: "other", key)
    autocast(True)
    with pytest.raises(cl.TraceError, match=f"has a kernel for {key} from torch.library.impl"):
        cl.jit(lambda x: op(x), strict=True)(torch.zeros(1))


@pytest.mark.parametrize(
    "body", [lambda x: [x], lambda x: [x[1:]], lambda x: [y := torch.empty_like(x), y[1:]]]
)
def test_output_that_aliases_raises_as_in_eager(body):
    op = define("(Tensor x) -> Tensor[]", body)
    for function in (op, cl.jit(lambda x: op(x))):
        with pytest.raises(RuntimeError, match="may not alias any inputs"):
            function(torch.zeros(4))


def test_views_writes_and_gradients_follow_the_schema():
    x = torch.zeros(4)
    view = define("(Tensor(a) x) -> Tensor(a)", lambda x: x[1:])
    assert cl.jit(lambda x: view(x))(x).data_ptr() == x[1:].data_ptr()
    write = define("(Tensor(a!)[] xs) -> ()", lambda xs: bumped(xs[0]), mutates_args=["xs"])
    cl.jit(lambda x: write(xs=(x,)))(x)
    assert x._version > 0
    nested = define("(Tensor x) -> (Tensor[], int)", lambda x: ([scaled(x)], 1))
    with pytest.raises(cl.TraceError, match="would return a tensor that requires grad"):
        cl.jit(lambda x: nested(x), strict=True)(torch.zeros(4, requires_grad=True))
