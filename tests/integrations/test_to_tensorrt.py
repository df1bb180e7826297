"""cl.to_tensorrt, against TensorRT's real bindings and the fake driver."""

import importlib.util
import itertools
import math
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lean_tensorrt import needs_bindings
from libraries import library_of, vector
from sample_kernels import SIGMOID, bumped, in_place_if_short, scaled, sigmoid
from tensorrt_builder import ITensor, Layer, network, stand_in_for_builder

import cubin_launcher as cl

pytestmark = needs_bindings
needs_torch_tensorrt = pytest.mark.skipif(
    not importlib.util.find_spec("torch_tensorrt"), reason="needs Torch-TensorRT"
)

ROWS = (1, 8, 4096)
MATRIX, VECTOR = cl.TensorSpec((8, 32), "float32"), vector(32)
SOURCE = """
__global__ void add(const float* x, const float* y, int n, float* z) {}
__global__ void scale(const float* x, float factor, unsigned seed, int n, float* y) {}
__global__ void size_last(const float* x, float* y, int n) {}
__global__ void tiled(const float* x, float* y) {
  __shared__ volatile float a[8192]; *y = a[*(int*)x];
}
__global__ void wide(const float* x, long long n, float* y) {}
"""
numbers = itertools.count()


@pytest.fixture(autouse=True)
def trt(driver, monkeypatch):
    return stand_in_for_builder(monkeypatch)


def plugin_of(function, *example, aot=None, **options):
    op = cl.to_torch(function, f"plugins::op{next(numbers)}", example=example or None, **options)
    return cl.to_tensorrt(op, aot=aot)


def launching(name, arguments, config=lambda x: (len(x), 32), source=SOURCE, **options):
    kernel = cl.cuda_kernel(source, name, **options)

    def wrapper(x):
        y = torch.empty_like(x)
        kernel[config(x)](*arguments(x, y))
        return y

    return wrapper


def like_sigmoid(config, **options):
    return launching("sigmoid", lambda x, y: (x, x.numel(), y), config, SIGMOID, **options)


def add(x, y):
    assert x.shape == y.shape
    z = torch.empty_like(x)
    cl.cuda_kernel(SOURCE, "add")[len(x), 32](x, y, x.numel(), z)
    return z


def test_sigmoid_goes_through_aot_impl_with_its_launch_as_formulas(trt):
    plugin = cl.to_tensorrt(cl.to_torch(sigmoid, "plugins::sigmoid", example=(MATRIX,)))
    assert plugin.aot and str(plugin).startswith("plugins::sigmoid goes through aot_impl: it is")
    assert trt.plugin.op.plugins.sigmoid.impl_func is None
    assert cl.to_tensorrt(torch.ops.plugins.sigmoid) is plugin
    layer = Layer(trt.plugin.op.plugins.sigmoid(ITensor((ROWS, 48))))
    assert f".entry {layer.symbol}(".encode() in layer.ptx
    for rows in (1, 7, 4096):
        assert layer.output_shapes([(rows, 48)]) == [(rows, 48)]
        grid = (math.ceil(rows * 48 / 256), 1, 1)
        assert layer.launch([(rows, 48)]) == (grid, (256, 1, 1), 0, [rows * 48])


def test_constants_travel_as_the_int32s_that_have_their_bits():
    def scale(x, factor, seed):
        return launching("scale", lambda x, y: (x, factor, seed, x.numel(), y))(x)

    plugin = plugin_of(scale, MATRIX, 2.0, 1)
    extra = Layer(plugin(ITensor((ROWS, 32)), -0.1, seed=2**32 - 2)).launch([(3, 32)])[3]
    assert struct.pack("3i", *extra) == struct.pack("fIi", -0.1, 2**32 - 2, 96)


def test_grid_may_use_the_number_of_multiprocessors():
    def persistent(x):
        count = torch.cuda.get_device_properties(x.device).multi_processor_count
        return min(len(x), count) + len(x) % 3, 32

    layer = Layer(plugin_of(like_sigmoid(persistent), MATRIX)(ITensor((ROWS, 32))), aot=True)
    assert [layer.launch([(rows, 32)])[0][0] for rows in (5, 4000)] == [
        5 + 2,
        114 + 1,
    ]  # The fake's.


@pytest.mark.parametrize(
    ("wrapper", "reason"),
    [
        (scaled, "scale is a Triton kernel"),
        (lambda x: sigmoid(sigmoid(x)), "it makes 2 launches, and"),
        (lambda x: (sigmoid(x), x), "2 launches, counting copies"),
        (launching("size_last", lambda x, y: (x, y, len(x))), "each input, then numbers, then"),
        (launching("wide", lambda x, y: (x, len(x), y)), "parameter 1 of wide is not a number of"),
        (launching("add", lambda x, y: (x, x, len(x), y)), "each input, then numbers, then"),
        (launching("add", lambda x, y: (x, torch.empty_like(x), 1, y)), "needs a temporary"),
        (lambda x: sigmoid(x[1:]), "each input, then numbers, then"),
        (like_sigmoid(lambda x: (2, 32), cluster=2), "needs a cluster"),
        (
            launching("tiled", lambda x, y: (x, y), lambda x: (1, 32, 20_000)),
            "over 49152 bytes of shared memory",
        ),
        (like_sigmoid(lambda x: (math.ceil(len(x) / 3), 32)), "TensorRT has only sums"),
        (like_sigmoid(lambda x: (1, 64 if len(x) == 777 else 32)), "input0_size0 = 777, "),
        (lambda x: scaled(x) if len(x) > 1000 else sigmoid(x), "= 1001, .* a Triton kernel"),
    ],
)
def test_what_does_not_fit_aot_impl_goes_through_impl_and_says_why(wrapper, reason):
    plugin = plugin_of(wrapper, MATRIX)
    assert not plugin.aot
    with pytest.raises(ValueError, match="AOT implementation requested, but not defined"):
        Layer(plugin(ITensor((8, 32))), aot=True)
    assert re.search(f"goes through impl: .*{reason}", str(plugin))


def test_loaded_ptx_fits_and_a_loaded_cubin_does_not():
    built = cl.cuda_kernel(SIGMOID, "sigmoid").compile("sm_90").path

    def loaded(path):
        kernel = cl.load_kernel(path, "sigmoid", signature="const float*, int, float*")

        def wrapper(x):
            kernel[1, 32](x, x.numel(), y := torch.empty_like(x))
            return y

        return plugin_of(wrapper, MATRIX)

    assert loaded(built.with_suffix(".ptx")).aot
    assert "loaded as a CUBIN" in loaded(built).reason


def test_check_between_two_inputs_is_left_to_impl_or_proven_for_the_profile():
    assert "the wrapper raises AssertionError" in plugin_of(add, MATRIX, MATRIX).reason
    forced = plugin_of(add, MATRIX, MATRIX, aot=True)
    assert Layer(forced(ITensor((5, 3)), ITensor((5, 3)))).launch([(5, 3)] * 2)[3] == [15]
    with pytest.raises(ValueError, match="every shape of the engine's profile, .*aot=False"):
        Layer(forced(ITensor((ROWS, 32)), ITensor((ROWS, 32))))


def test_profile_may_start_at_zero():
    layer = Layer(plugin_of(sigmoid, MATRIX)(ITensor(((0, 8, 64), 32))), aot=True)
    assert layer.launch([(9, 32)])[0] == (2, 1, 1)


def test_impl_takes_empty_inputs(driver):
    layer = Layer(plugin_of(scaled, MATRIX)(ITensor(((0, 8, 64), 32))))
    assert layer.enqueue([torch.ones(0, 32)])[0].shape == (0, 32)
    assert not driver.launches


def test_one_tensor_for_a_written_parameter_and_another_is_refused():
    plugin = plugin_of(lambda a, b: bumped(a) or scaled(b), VECTOR, VECTOR, writes=())
    with pytest.raises(ValueError, match="'a' is copied before it is written.*got it twice"):
        plugin(x := ITensor((32,)), x)
    assert Layer(plugin(x, ITensor((32,)))).output_shapes([(32,)] * 2) == [(32,)]


@pytest.mark.parametrize("shape", [(), (8, 32)])
def test_expression_builder_of_an_earlier_call_is_not_used(shape, trt):
    """TensorRT 10.13 and 10.14 leave it set, though it is gone by then."""
    spec = cl.TensorSpec(shape, "float32")
    plugin = plugin_of(lambda x: x.new_zeros(3), spec)
    trt.plugin.SymInt32.__base__._exprBuilder = "gone"
    assert Layer(plugin(ITensor(shape))).output_shapes([shape]) == [(3,)]


def test_each_layer_is_traced_at_sizes_that_suit_it():
    def split(x, weight, bias, heads):
        assert x.shape[-1] == len(weight) and len(bias) in (1, len(x))
        return scaled(x.view(len(x), heads, -1))

    plugin = plugin_of(split, MATRIX, VECTOR, vector(1), 8)
    layers = {
        (5, 3, 11): plugin(ITensor((ROWS, ROWS)), ITensor((33,)), ITensor((ROWS,)), 3),
        (5, 7, 2): plugin(ITensor((ROWS, 2, 7)), ITensor((7,)), ITensor((1,)), 7),
    }
    for (shape, create), x in zip(layers.items(), [(5, 33), (5, 2, 7)], strict=True):
        assert Layer(create).output_shapes([x, x[-1:], (1,)]) == [shape]


def test_profile_in_which_an_argument_overflows_stops_the_build():
    with pytest.raises(ValueError, match="'n' must be from .* to 2147483647"):
        Layer(plugin_of(sigmoid, MATRIX)(ITensor(((1, 8, 2**26), 32))))


def test_profile_that_reaches_another_launch_stops_the_build():
    plugin = plugin_of(like_sigmoid(lambda x: (1, 64 if len(x) > 99 else 32)), MATRIX, aot=True)
    assert Layer(plugin(ITensor(((100, 200, 300), 32)))).launch([(100, 32)])[1] == (64, 1, 1)
    with pytest.raises(ValueError, match="at input0_size0 = 100, its launch .* has 64 where"):
        Layer(plugin(ITensor(((1, 8, 100), 32))))


def test_impl_runs_on_the_engines_buffers_and_stream(driver):
    def twice(x, factor):
        return scaled(scaled(x, factor))[: (len(x) + 1) // 2].clone(), len(x)

    layer = Layer(plugin_of(twice, MATRIX, 1.0)(ITensor((ROWS, 32), torch.bfloat16), 0.25))
    for rows in (1, 7):
        x = torch.ones(rows, 32, dtype=torch.bfloat16)
        driver.reset()
        (y,) = layer.enqueue([x], stream=0x70)
        assert (y.shape, y.dtype) == (((rows + 1) // 2, 32), torch.bfloat16)
        first, _, copy = driver.launches
        assert (first.integers[0], first.params[2]) == (x.data_ptr(), struct.pack("f", 0.25))
        assert copy.integers[0] == y.data_ptr()
        assert {launch.stream for launch in driver.launches} == {0x70}
        assert driver.count("cuMemAllocAsync") == driver.count("cuMemFreeAsync") == 1


def test_every_kind_of_argument_survives_the_engine(driver):
    seen = []

    def wrapper(tensors, absent, sizes, mode, dtype, flag, *, eps):
        assert isinstance(sizes, tuple)
        seen.append((absent, tuple(map(int, map(str, sizes))), mode, dtype, flag, repr(eps)))
        return scaled(tensors[1])

    example = [VECTOR, VECTOR], None, (1, 2), "a", torch.int8, False, {"eps": 1.0}
    plugin, x = plugin_of(wrapper, *example), ITensor((32,))
    layer = Layer(plugin([x, x], None, [2**40, -1, 3], 'é"', torch.bfloat16, True, -math.inf))
    seen.clear()
    layer.enqueue(inputs := [torch.ones(32), torch.ones(32)])
    assert seen == [(None, (2**40, -1, 3), 'é"', torch.bfloat16, True, "-inf")]
    assert driver.launches[0].integers[0] == inputs[1].data_ptr()


def test_input_is_copied_before_a_kernel_writes_it(driver):
    layer = Layer(plugin_of(in_place_if_short, VECTOR, writes=())(ITensor(((1, 32, 64),))))
    layer.enqueue([x := torch.ones(4)])
    (bump,) = [launch for launch in driver.launches if launch.symbol == "increment"]
    assert bump.integers[0] != x.data_ptr()

    layer = Layer(plugin_of(in_place_if_short, VECTOR)(ITensor(((1, 32, 64),))))
    with pytest.raises(ValueError, match="this call writes 'x'"):
        layer.enqueue([x])


def test_shape_that_leaves_its_formula_is_an_error_with_nothing_launched(driver):
    layer = Layer(
        plugin_of(lambda x: scaled(x[:4] if len(x) > 99 else x), MATRIX)(ITensor((ROWS, 32)))
    )
    with pytest.raises(ValueError, match=r"shape that the engine expects, \[100, 32\], got \[4, "):
        layer.enqueue([torch.ones(100, 32)])
    assert driver.launches == []


def test_export_of_a_library_goes_through_impl(driver, build_here):
    library = library_of(scaled, vector(cl.Dim("n", max=64)), float)
    library.add("f", scaled, cl.TensorSpec((cl.Dim("n", max=64), 4), "float16"), float)
    plugin = plugin_of(build_here(library).f)
    assert "holds CUBINs" in plugin.reason
    layer = Layer(plugin(ITensor(((1, 8, 99), 4), torch.float16), 3))
    (y,) = layer.enqueue([torch.ones(5, 4).half()])
    (launch,) = driver.launches
    assert (y.shape, y.dtype, launch.integers[1]) == ((5, 4), torch.float16, y.data_ptr())
    assert launch.params[2] == struct.pack("f", 3)
    with pytest.raises(ValueError, match="must have n from 1 to 64"):
        layer.enqueue([torch.ones(65, 4).half()])
    with pytest.raises(ValueError, match=r"got float16\[65, 4\], 3.0, which fit 0"):
        plugin(ITensor((65, 4), torch.float16), 3)


@pytest.mark.parametrize(
    ("register", "error", "message"),
    [
        (lambda: cl.to_tensorrt(sigmoid), TypeError, "must be an operator of cl.to_torch"),
        (lambda: plugin_of(sigmoid, MATRIX, aot=1), TypeError, "'aot' must be True, False or"),
        (lambda: plugin_of(scaled, MATRIX, aot=True), ValueError, "but scale is a Triton kernel"),
        (lambda: plugin_of(bumped, MATRIX), ValueError, r"must write no input.*\['x'\]"),
        (lambda: plugin_of(len, MATRIX), ValueError, "which takes 1 and returns 0"),
        (lambda: plugin_of(scaled, vector(4, "float64")), ValueError, "got float64 of rank 1"),
        (
            lambda: plugin_of(scaled, MATRIX, 1.0)(*[ITensor((1,))] * 2),
            TypeError,
            "'factor' must be known",
        ),
        (
            lambda: plugin_of(scaled, MATRIX, 1.0)(ITensor((1,)), "a"),
            TypeError,
            "'factor' must be float",
        ),
        (lambda: plugin_of(scaled, MATRIX, 1.0)(ITensor((1,))), TypeError, r"takes \(x, factor\)"),
        (lambda: plugin_of(sigmoid, MATRIX)(ITensor((1,)), 3), TypeError, "got 2 arguments"),
        (lambda: plugin_of(sigmoid, MATRIX)(torch.ones(1)), TypeError, "must be an ITensor"),
        (
            lambda: plugin_of(add, MATRIX, MATRIX)(ITensor((1,)), ITensor((2,))),
            ValueError,
            r"AssertionError.* for shapes \(\(1,\), \(2,",
        ),
    ],
)
def test_bad_input_is_refused(register, error, message):
    with pytest.raises(error, match=message):
        register()


def test_name_cannot_be_given_to_another_operator():
    cl.to_tensorrt(cl.to_torch(sigmoid, "plugins::twice", example=(MATRIX,)))
    with pytest.raises(ValueError, match="must have a new name"):
        cl.to_tensorrt(cl.to_torch(scaled, "plugins::twice", example=(MATRIX,)))


def convert(function, *inputs, is_dynamic=True):
    """Runs Torch-TensorRT's converter on the one operator of an exported model."""
    from torch_tensorrt.dynamo.conversion import DYNAMO_CONVERTERS

    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    shapes = [{0: torch.export.Dim("rows", max=4096)}] if is_dynamic else None
    program = torch.export.export(model, inputs, dynamic_shapes=shapes).run_decompositions({})
    (node,) = [n for n in program.graph.nodes if getattr(n.target, "namespace", "") == "plugins"]
    if node not in DYNAMO_CONVERTERS:
        return None
    context = SimpleNamespace(net=network(), current_node=node)
    args = torch.fx.node.map_arg(node.args, lambda n: ITensor((ROWS, *n.meta["val"].shape[1:])))
    outputs = DYNAMO_CONVERTERS[node][0](context, node.target, args, {}, node.name)
    return outputs, context.net.layers[0]


@needs_torch_tensorrt
def test_torch_tensorrt_puts_the_plugin_in_place_of_the_node_at_any_rank():
    op = cl.to_torch(sigmoid, "plugins::converted", example=(MATRIX,))
    cl.to_tensorrt(op)
    output, layer = convert(lambda x: op(x + 1), torch.ones(8, 3, 5))
    assert output.sizes == (8, 3, 5)
    assert layer.launch([(100, 3, 5)]) == ((6, 1, 1), (256, 1, 1), 0, [1500])


@needs_torch_tensorrt
def test_torch_tensorrt_skips_the_copy_of_a_result_that_its_graph_makes_as_a_view(driver):
    op = cl.to_torch(lambda x, f: (scaled(x, f), x), "plugins::viewed", example=(MATRIX, 1.0))
    cl.to_tensorrt(op)
    outputs, layer = convert(lambda x: sum(op(x, 0.5)), torch.ones(8, 32))
    layer.enqueue([torch.ones(3, 32)])
    assert len(outputs) == 2
    assert [launch.params[2] for launch in driver.launches] == [struct.pack("f", 0.5)]


@needs_torch_tensorrt
@pytest.mark.parametrize(
    ("wrapper", "is_dynamic", "reason"),
    [
        (lambda x, n: (scaled(x)[:, 1:],), False, "result 0 is a slice of a larger tensor"),
        (lambda x, n: ((y := scaled(x)).t(), y.view(-1)[1::5]), False, "has a strided view"),
        (lambda x, n: (scaled(x),), True, "a number that varies"),
    ],
)
def test_torch_tensorrt_keeps_out_a_node_that_it_would_get_wrong(wrapper, is_dynamic, reason):
    op = cl.to_torch(wrapper, f"plugins::op{next(numbers)}", example=(MATRIX, 8))
    cl.to_tensorrt(op)
    with pytest.warns(UserWarning, match=f"stays outside the engine: .*{reason}"):
        assert not convert(lambda x: op(x, x.shape[0]), torch.ones(8, 32), is_dynamic=is_dynamic)


def test_example_registers_its_plugin(run_python):
    example = Path(__file__).parents[2] / "examples" / "tensorrt_plugin.py"
    printed = run_python(f"""
        import runpy, lean_tensorrt
        lean_tensorrt.import_tensorrt()
        runpy.run_path({str(example)!r})
    """)
    assert "demo::sigmoid goes through aot_impl" in printed
