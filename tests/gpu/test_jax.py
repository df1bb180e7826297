import corpus
import numpy
import pytest
import torch
import triton
from libraries import build_in_this_process, vector
from sample_kernels import (
    add_one_with_device_descriptors,
    add_one_with_host_descriptors,
    blocks_for,
    bumped,
    in_place_if_short,
    scale,
    scaled,
    with_views,
)

import cubin_launcher as cl
from cubin_launcher.compat.tvm_ffi_api import tvm_ffi

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    library = cl.Library("ops")
    library.add("scaled", scaled, vector(cl.Dim("n", max=2**20)), float)
    return cl.load(build_in_this_process(library, tmp_path_factory.mktemp("library"), None))


@pytest.fixture(params=["jit", "library"])
def function(request):
    return cl.jit(scaled) if request.param == "jit" else request.getfixturevalue("ops").scaled


def random(*shape):
    return jax.random.normal(jax.random.key(0), shape)


def assert_equal(actual, expected):
    assert isinstance(actual, jax.Array)
    numpy.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_outside_jit_gives_jax_arrays(function):
    x = random(100)
    assert_equal(function(x, 3.0), 3 * x)
    assert_equal(cl.to_jax(function)(x, factor=3.0), 3 * x)


def test_jit_vmap_grad_scan_and_shard_map(function):
    triple = cl.to_jax(function, backward=lambda i, _, g: (function(g[0], i[1]), None))

    def f(row):
        return triple(row, 3.0)

    x = random(5, 33)  # Its rows are not aligned.
    assert_equal(jax.jit(jax.vmap(f))(x), 3 * x)
    assert_equal(jax.jit(jax.grad(lambda x: (jax.vmap(f)(x) ** 2).sum()))(x), 18 * x)
    carry, rows = jax.jit(lambda x: jax.lax.scan(lambda c, row: (f(c), f(row)), x[0], x))(x)
    assert_equal(carry, 3**5 * x[0])
    assert_equal(rows, 3 * x)
    mesh = jax.sharding.Mesh(numpy.array(jax.devices()), ("i",))
    sharded = jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    y = random(64 * len(jax.devices()))
    assert_equal(jax.jit(sharded)(y), 3 * y)
    assert_equal(jax.jit(jax.grad(lambda y: sharded(y).sum()))(y), 3 + 0 * y)


def test_views_come_back_dense_with_eagers_values():
    x = random(4, 6)
    actual = cl.jit(with_views)(x, 3.0)
    expected = with_views(torch.from_dlpack(x), 3.0)
    assert actual[5:] == expected[5:]
    for ours, theirs in zip(actual[:5], expected, strict=False):
        assert_equal(ours, theirs.cpu())


def test_written_input_is_never_changed_under_the_caller():
    x, bump = jnp.zeros(4), cl.to_jax(bumped)
    assert_equal(bump(x), x + 1)
    assert_equal(jax.jit(lambda x: 10 * bump(bump(x)) + x)(x), x + 20)
    assert_equal(cl.to_jax(in_place_if_short, writes=())(x), x + 1)
    assert x.tolist() == [0] * 4


@pytest.mark.parametrize(
    "wrapper", [add_one_with_device_descriptors, add_one_with_host_descriptors]
)
def test_descriptors_and_scratch_memory(wrapper):
    x = random(100, 32)
    assert_equal(jax.jit(cl.to_jax(wrapper))(x), x + 1)


@pytest.mark.filterwarnings("ignore:.*first config that fits")
def test_five_kernels_with_a_workspace():
    case = corpus.FULL["chunk_delta_rule"]
    args, kwargs = case.arguments(100)
    function = cl.to_jax(case.wrapper)
    corpus.shorten_autotuning()
    expected = case.wrapper(*args, **kwargs)
    args, kwargs = jax.tree.map(jnp.from_dlpack, (args, kwargs))
    y, state = jax.jit(function)(*args, **kwargs)
    corpus.assert_matches((torch.from_dlpack(y), state), expected, exact=False)


def test_tunes_where_there_is_data_and_warns_where_there_is_none(caplog):
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 1024)], key=["n"])(scale)

    @cl.jit
    def function(x):
        kernel[blocks_for(len(x))](x, y := torch.empty_like(x), 2.0, len(x))
        return y

    with pytest.warns(UserWarning, match="cannot be tuned .*inside a compiler"):
        assert_equal(jax.jit(function)(random(1000)), 2 * random(1000))
    with caplog.at_level("INFO", "cubin_launcher"):
        assert_equal(function(random(2000)), 2 * random(2000))
    assert "tuned scale for key (2000" in caplog.text


def test_ordered_after_a_slow_producer_and_not_waiting_for_it(function):
    slow = jax.jit(lambda m: jax.lax.fori_loop(0, 50, lambda _, m: m @ m, m)[0])
    identity = jnp.eye(8192)
    function(slow(identity), 3.0).block_until_ready()
    result = function(slow(identity), 3.0)
    assert not result.is_ready()
    assert_equal(result, 3 * identity[0])


def test_no_stream_is_left_for_the_next_call(function):
    function(random(100), 3.0).block_until_ready()
    x = torch.zeros(100, device="cuda")
    function(foreign := tvm_ffi.from_dlpack(x), 3.0)
    torch.cuda._sleep(10**9)
    x.fill_(1)
    assert torch.from_dlpack(function(foreign, 3.0)).sum().item() == 300


def test_first_launch_inside_xlas_graph_replays_after_collection(run_python, tmp_path):
    script = """
        import gc, jax, sample_kernels, cubin_launcher as cl

        function = cl.to_jax(lambda x: sample_kernels.scaled(sample_kernels.scaled(x, 3.0)))
        x = jax.numpy.ones(100)
        compiled = jax.jit(lambda x: function(function(x + 1) + 1) + 1).lower(x).compile()
        del function
        gc.collect()
        for value in range(5):
            assert (compiled(value * x) == 6 * (6 * (value + 1) + 1) + 1).all()
    """
    flags = "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"
    run_python(script, XLA_FLAGS=f"{flags} --xla_dump_to=dump")
    thunks = "".join(path.read_text() for path in tmp_path.glob("dump/*lambda*thunk_sequence*.txt"))
    assert "CommandBuffer" in thunks, [path.name for path in tmp_path.glob("dump/*lambda*")]
