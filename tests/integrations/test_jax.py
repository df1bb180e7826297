"""cl.to_jax under JAX's transformations. The real target gets XLA's CPU buffers as a GPU's."""

import copy
import enum
import gc
import weakref

import fake_driver
import numpy
import pytest
from libraries import build_in_this_process, vector
from sample_kernels import bumped, in_place_if_short, scale, scaled, with_views
from signatures import BIAS, Mode, library_of_choices, sent

import cubin_launcher as cl
from cubin_launcher import dtypes
from cubin_launcher.compat.tvm_ffi_api import address_of, tvm_ffi
from cubin_launcher.shim.loader import native

jax = pytest.importorskip("jax")
jax_tvm_ffi = pytest.importorskip("jax_tvm_ffi")
jnp, P = jax.numpy, jax.sharding.PartitionSpec


def run_on_cpu(key, *buffers):
    def relabelled(buffer):
        dtype = dtypes.BY_NAME[str(buffer.dtype)].packed
        return native().ffi.tensor_at(buffer.shape, buffer.strides, dtype, address_of(buffer), 0)

    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 99):  # As jax-tvm-ffi does on a GPU.
        native().ffi.xla_target()(key, 99, *map(relabelled, buffers))
        assert native().environment_stream(0) == 0


@pytest.fixture(scope="module", autouse=True)
def cpu_target():
    order = ["attrs.key", "args", "rets"]
    jax_tvm_ffi.register_ffi_target("cubin_launcher", run_on_cpu, order, pass_owned_tensor=True)


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    library = cl.Library("ops")
    library.add(
        "with_views", with_views, cl.TensorSpec((cl.Dim("r", min=2, max=9), 6), "float32"), float
    )
    library.add("in_place_if_short", in_place_if_short, vector(cl.Dim("n", max=100)))
    library.add("scaled", scaled, vector(cl.Dim("n", max=100)), float)
    return cl.load(build_in_this_process(library, tmp_path_factory.mktemp("library")))


@pytest.mark.parametrize("adapt", [cl.to_jax, lambda function: function], ids=["to_jax", "bare"])
def test_export_takes_numbers_of_any_class_and_no_unclear_keyword(build_here, driver, adapt):
    library = cl.Library("ops")
    library.add("f", lambda x, a, b: scaled(x, a - b), vector(4), float, float)
    library.add("f", lambda x, b, a: scaled(x, a - b), vector(4, "float16"), float, float)
    f, x, five = adapt(build_here(library).f), jnp.ones(4), enum.IntEnum("E", {"FIVE": 5}).FIVE
    for numbers in [(five, True), (numpy.int8(5), type("Real", (float,), {})(1))]:
        _, (launch,) = launches_of(lambda x, numbers=numbers: f(x, *numbers), x)
        assert launch.unpack("QQfiQQ")[2] == 4.0
    with pytest.raises(TypeError, match="'a' by keyword, because the overloads"):
        launches_of(lambda x: f(x, a=3.0, b=1.0), x.astype("float16"))


@pytest.fixture(params=["jit", "library"])
def source(request, driver):
    if request.param == "jit":
        return cl.jit
    return lambda wrapper: getattr(request.getfixturevalue("ops"), wrapper.__name__)


def launches_of(function, *args):
    fake_driver.load().reset()
    result = jax.block_until_ready(jax.jit(function)(*args))
    return result, fake_driver.load().launches


@pytest.mark.parametrize("adapt", [cl.to_jax, lambda function: function], ids=["to_jax", "bare"])
def test_results_are_dense_and_numbers_stay_static(source, adapt):
    function, x = adapt(source(with_views)), jnp.arange(24.0).reshape(4, 6)

    def caller(x):
        *tensors, numbers, nothing = function(x, factor=3)
        assert (numbers, nothing) == ({"block": 8, "half": 1.5, "mode": "fast"}, None)
        return tensors

    tensors, launches = launches_of(caller, x)
    assert [t.shape for t in tensors] == [(4, 6), (6, 4), (3, 6), (24,), (3, 5)]
    assert (tensors[3] == x.reshape(-1)).all()
    # Three copies, not four: the reshaped input is JAX's own.
    assert [launch.symbol for launch in launches] == ["scale"] * 2 + ["elementwise_step"] * 3
    assert {launch.stream for launch in launches} == {99}
    assert launches[0].integers[:2] == [
        x.unsafe_buffer_pointer(),
        tensors[0].unsafe_buffer_pointer(),
    ]


def test_program_for_a_gpu_is_one_custom_call_with_no_callback(source):
    function = cl.to_jax(source(scaled))
    traced = jax.jit(lambda x: function(x, 3.0)).trace(jnp.ones(8))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call") == text.count("custom_call @cubin_launcher(") == 1


def test_written_input_is_aliased_to_a_result_and_the_callers_is_untouched(driver):
    x = jnp.zeros(40)
    updated, (launch,) = launches_of(cl.to_jax(bumped), x)
    assert launch.integers[0] == updated.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
    with pytest.raises(ValueError, match="'x' may be written.*use cl.to_jax"):
        launches_of(cl.jit(bumped), x)


def test_writes_fixes_what_is_returned(source):
    for size in (16, 4):
        x = jnp.zeros(size)
        y, launches = launches_of(cl.to_jax(source(in_place_if_short), writes=()), x)
        assert launches[-1].integers[0] == y.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
        both, _ = launches_of(cl.to_jax(source(in_place_if_short), writes=["x"]), x)
        assert [array.shape for array in both] == [(size,)] * 2


def test_later_plan_that_writes_another_input_is_refused(driver):
    function = cl.to_jax(in_place_if_short)
    launches_of(function, jnp.zeros(16))
    with pytest.raises(ValueError, match="writes 'x', which its first plan did not"):
        launches_of(function, jnp.zeros(4))
    with pytest.raises(ValueError, match="with a backward must write no input"):
        launches_of(cl.to_jax(bumped, backward=print), jnp.zeros(4))


def test_vmap_and_scan_launch_once_for_each_slice(source):
    function, x = cl.to_jax(source(scaled)), jnp.ones((3, 16))
    for caller in (
        jax.vmap(lambda row: function(row, 3.0)),
        lambda x: jax.lax.scan(lambda _, row: (None, function(row, 3.0)), None, x)[1],
    ):
        y, launches = launches_of(caller, x)
        assert (y.shape, [launch.integers[3] for launch in launches]) == ((3, 16), [16] * 3)


def test_backward_gets_inputs_results_and_grads(source):
    def backward(inputs, results, grads):
        x, factor = inputs
        assert (results[2].shape, results[5]["mode"], grads[3:5]) == ((4, 6), "fast", (None, None))
        return factor * (grads[0] + grads[1].T) + jnp.concat([0 * x[:1], 2 * grads[2]]), None

    def loss(function, x):
        y, turned, part, flat, *_ = function(x, 3.0)
        return y.sum() + 10 * turned[0].sum() + 100 * part.sum() + 1000 * flat[:2].sum()

    def reference(x, factor):
        return factor * x, factor * x.T, 2 * x[1:], x.reshape(-1)

    x, function = jnp.ones((5, 6)), cl.to_jax(source(with_views), backward)
    actual, _ = launches_of(jax.grad(lambda x: loss(function, x)), x)
    assert (actual == jax.grad(lambda x: loss(reference, x))(x)).all()


def test_shard_map_runs_on_each_shard_and_sums_a_shared_weights_gradient(driver):
    def backward(inputs, _, grads):
        ((x, named),), (grad,) = inputs, grads
        return ((grad * named["weight"], {"weight": (grad * x).sum(0)}),)

    function = cl.to_jax(lambda pair: pair[0] * pair[1]["weight"], backward)
    mesh = jax.sharding.Mesh(numpy.array(jax.devices()), ("rows",))
    sharded = jax.shard_map(
        lambda x, weight: function((x, {"weight": weight})),
        mesh=mesh,
        in_specs=(P("rows"), P()),
        out_specs=P("rows"),
    )
    x, weight = jnp.arange(24.0).reshape(4, 6), jnp.ones(6)
    y, launches = launches_of(sharded, x, weight)
    assert (y.shape, len(launches)) == ((4, 6), 2)
    gradient, _ = launches_of(jax.grad(lambda weight: sharded(x, weight).sum()), weight)
    assert (gradient == x.sum(0)).all()


def test_each_static_value_is_a_call_of_its_own(source):
    function = cl.to_jax(source(scaled))
    _, launches = launches_of(lambda x: function(function(x, 0.0), -0.0), jnp.ones(8))
    assert [launch.params[2] for launch in launches] == [b"\0\0\0\0", b"\0\0\0\x80"]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda f, x: jax.jit(f)(x, 2.0), "'factor' must be a Python number.*static_argnums"),
        (lambda f, x: f(x, 2.0), "'x' must be on a CUDA device, got cpu"),
        (lambda f, x: jax.jit(lambda x: f(x + 1j, 2.0))(x), "real dtype of torch, got complex64"),
        (lambda f, x: jax.jit(lambda x: f(x, {2.0}))(x), "hashable values"),
    ],
)
def test_bad_call_is_refused(source, action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action(cl.to_jax(source(scaled)), jnp.ones(8))


def test_library_refuses_a_size_when_it_is_traced(ops, driver):
    with pytest.raises(ValueError, match="must have n from 1 to 100"):
        launches_of(lambda x: ops.scaled(x, 2.0), jnp.ones(101))


def test_result_that_jax_would_narrow_is_refused(driver):
    with pytest.raises(TypeError, match="got float64; for 64 bits, set jax_enable_x64"):
        launches_of(cl.to_jax(lambda x: x.double()), jnp.ones(8))


def test_backward_gets_keywords_in_the_wrappers_order(driver):
    def backward(inputs, _, grads):
        return [(position + 1) * grads[0] for position in range(len(inputs))]

    function = cl.to_jax(lambda x, *, second, first: x + second + first, backward)
    gradient = jax.grad(lambda x, a, b: function(x, first=a, second=b), argnums=(0, 1, 2))
    assert launches_of(gradient, *[jnp.ones(())] * 3)[0] == (1, 3, 2)


@pytest.mark.parametrize("wrapper", [in_place_if_short, lambda x: x.detach()])
def test_written_or_detached_input_in_the_result_is_left_to_the_backward(wrapper, driver):
    function = cl.to_jax(wrapper, lambda i, r, grads: (5 * grads[0],), writes=())
    assert launches_of(jax.grad(lambda x: function(x).sum()), jnp.ones(4))[0].tolist() == [5] * 4


def test_static_dtype_is_translated_and_a_mutable_object_refused(driver):
    function = cl.to_jax(lambda x, dtype: x.to(dtype))
    for dtype in (jnp.bfloat16, numpy.dtype("float16"), numpy.int8):
        assert launches_of(lambda x, d=dtype: function(x, d), jnp.ones(4))[0].dtype == dtype
    with pytest.raises(TypeError, match="got Settings, which could change unnoticed"):
        launches_of(lambda x: function(x, type("Settings", (), {})()), jnp.ones(4))


def test_copy_that_one_function_declines_is_still_made_for_another(driver):
    def bump_and_return(x):
        bumped(x)
        return x

    functions = (
        cl.to_jax(bump_and_return, writes=()),
        cl.to_jax(bump_and_return, lambda inputs, results, grads: grads, writes=()),
    )
    assert [len(launches_of(f, jnp.ones(8))[1]) for f in functions] == [1, 2]


def test_empty_arrays_are_served(driver):
    function = cl.to_jax(scaled, backward=lambda inputs, results, grads: (2 * grads[0],))
    x = jnp.zeros((0, 3))
    assert jax.jit(function)(x).shape == (0, 3)
    assert jax.jit(jax.grad(lambda x: function(x).sum()))(x).shape == (0, 3)
    result, launches = launches_of(cl.to_jax(bumped), x)
    assert (result.shape, launches) == ((0, 3), [])


def test_one_array_for_two_written_parameters_is_refused(driver):
    function, x = cl.to_jax(lambda a, b: bumped(a) or bumped(b)), jnp.zeros(4)
    with pytest.raises(ValueError, match=r"'a' and 'b' are both written.*\.copy\(\)"):
        launches_of(lambda x: function(x, x), x)
    _, (first, second) = launches_of(lambda x: function(x, x.copy()), x)
    assert first.integers[0] != second.integers[0]


def test_array_that_is_read_stays_apart_from_the_written_one(driver):
    function = cl.to_jax(lambda source, target: scale[(1,)](source, target, 2.0, 4, 16) and None)
    for model in (lambda x: function((y := x + 1).copy(), y), lambda x: function(y := x + 1, y)):
        _, (launch,) = launches_of(model, jnp.zeros(4))
        assert launch.integers[0] != launch.integers[1]


def test_dropped_function_is_freed(driver):
    def wrapper(x):
        return scaled(x)

    for adapt in (cl.to_jax, cl.jit):
        launches_of(adapt(wrapper), jnp.zeros(4))
    reference = weakref.ref(wrapper)
    del wrapper
    gc.collect()
    assert reference() is None


def test_copy_keeps_the_writes_that_the_first_call_showed(driver):
    function = cl.to_jax(lambda x, y: [bumped(y), None][1] if len(x) < 5 else None)
    jax.eval_shape(function, jnp.ones(3), jnp.ones(3))
    assert jax.eval_shape(copy.copy(function), jnp.ones(8), jnp.ones(8)).shape == (8,)


@pytest.mark.parametrize("adapt", [cl.to_jax, lambda function: function], ids=["to_jax", "bare"])
def test_export_takes_choices_and_none(build_here, driver, adapt):
    f, x = adapt(build_here(library_of_choices()).f), jnp.ones((5, 32))
    y, _ = launches_of(lambda x: f(x, True, "mean", Mode.SAFE), x)
    assert (y.shape, sent(driver)) == ((6,), (32, 1110))
    y, _ = launches_of(lambda x: f(x, False, "sum", bias=x[0], mode="FAST"), x)
    assert (y.shape, sent(driver)) == ((5,), (32, 1))


def test_export_writes_the_array_that_follows_an_absent_one(build_here, driver):
    library = cl.Library("ops")
    library.add("f", lambda bias, x: bumped(x), BIAS, vector(4))
    y, (launch,) = launches_of(lambda x: cl.to_jax(build_here(library).f)(None, x), jnp.ones(4))
    assert launch.integers[0] == jax.tree_util.tree_leaves(y)[-1].unsafe_buffer_pointer()
