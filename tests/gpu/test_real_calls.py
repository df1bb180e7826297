"""Stages and real calls compute what eager does, on streams, in graphs and in no more memory."""

import corpus
import kernel_users
import pytest
import torch
import torch.nn.functional as F
import triton
from sample_kernels import block_configs, blocks_for, bumped, scale, scaled

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("error:.*plain Python")


def mixed(x, w):
    y = scaled(x, 3.0) @ w
    rows = (y[:, 0] > 0).nonzero()[:, 0]
    z = F.dropout(scaled(y + 1, 0.5), 0.25)
    bumped(x)
    count = len(rows) + int(rows.sum()) % 3
    return z[rows], scaled(z, count * 1.0).cumsum(0), torch.arange(count, device=x.device)


@pytest.mark.parametrize("graphs", [False, True])
def test_launches_operators_reads_and_draws_in_turn(graphs):
    jitted = cl.jit(mixed, graphs=graphs)
    for seed in range(60):
        outcomes = []
        for function in (jitted, mixed):
            torch.manual_seed(seed)
            x, w = torch.randn(20 + seed % 5, 16, device="cuda"), torch.randn(16, 8, device="cuda")
            outcomes.append((function(x, w), x, torch.rand(2, device="cuda")))
        corpus.assert_matches(*outcomes, exact=True)
    assert jitted.trace_count <= 2


def test_later_stage_is_tuned_and_a_miss_repeats_no_update():
    tuned = triton.autotune(block_configs(64, 128), key=["n"])(scale)

    def wrapper(x, factors):
        bumped(x)
        y = x.exp()
        tuned[blocks_for(len(y))](y, y, [2.0, 4.0, 8.0][factors.pop().item()], len(y))
        return y

    jitted, x = cl.jit(wrapper), torch.zeros(300, device="cuda")
    for count, choice in enumerate([0, 0, 1, 2, 1, 0], 1):
        y = jitted(x, [torch.tensor(choice, device="cuda")])
        assert (x == count).all() and torch.equal(y, x.exp() * 2 ** (choice + 1))


def test_wrapper_may_use_streams_and_events():
    side = torch.cuda.Stream()

    def wrapper(x):
        y = scaled(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            z, used = scaled(y), torch.cuda.current_stream()
            done = side.record_event()
        torch.cuda.current_stream().wait_event(done)
        return scaled(z), used

    jitted = cl.jit(wrapper)
    for n in range(4):
        result, used = jitted(torch.full((64,), float(n), device="cuda"))
        assert (result == 8 * n).all() and used == side != torch.cuda.current_stream()


@pytest.mark.parametrize("is_warm", [False, True])
def test_users_graph_captures_the_stages_and_the_real_calls(is_warm):
    def wrapper(x):
        return scaled(scaled(x).sin()).cos()

    jitted, x = cl.jit(wrapper), torch.zeros(64, device="cuda")
    (jitted if is_warm else wrapper)(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = jitted(x)
    for _ in range(2):
        x.normal_(), graph.replay()
        assert torch.equal(y, wrapper(x))


def test_real_call_runs_under_the_wrappers_autocast_and_device():
    def wrapper(x):
        with torch.cuda.device(x.device), torch.autocast("cuda", torch.bfloat16):
            inner = scaled(x) @ x
        with torch.autocast("cuda", enabled=False), torch.cuda.device(x.device):
            return inner, scaled(x) @ x, torch.eye(2, device="cuda")

    jitted, x = cl.jit(wrapper), torch.randn(8, 8, device="cuda")
    for is_on in (False, True, False, True):
        with torch.autocast("cuda", torch.float16, enabled=is_on):
            corpus.assert_matches(jitted(x), wrapper(x), exact=True)


def test_cpu_tensors_and_copies_between_devices():
    def wrapper(x, lengths):
        total = lengths.sum().item()
        return scaled(x[:total]).cpu() * 2, scaled(lengths.to(x)), x * lengths[0]

    jitted, x = cl.jit(wrapper), torch.randn(64, device="cuda")
    for n in range(3, 8):
        given = x, torch.arange(1, n)
        corpus.assert_matches(jitted(*given), wrapper(*given), exact=True)
    assert jitted.trace_count == 1


def test_function_of_tvm_ffi_and_a_compiled_helper_are_really_called():
    native, compiled = cl.jit(bumped).ffi, torch.compile(lambda x: x.sin() + 1, backend="aot_eager")

    def wrapper(x):
        native(y := scaled(x))
        return scaled(compiled(y))

    jitted = cl.jit(wrapper)
    for _ in range(3):
        x = torch.randn(64, device="cuda")
        assert torch.equal(jitted(x), 2 * ((2 * x + 1).sin() + 1))


def test_collective(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)

    def wrapper(x):
        torch.distributed.all_reduce(y := scaled(x))
        torch.distributed.all_reduce(y, async_op=True).wait()
        return scaled(y)

    try:
        jitted, x = cl.jit(wrapper), torch.randn(64, device="cuda")
        assert all(torch.equal(jitted(x), 4 * x) for _ in range(3)) and jitted.trace_count == 1
    finally:
        torch.distributed.destroy_process_group()


def test_peak_memory_is_no_more_than_eagers():
    def wrapper(x):
        for _ in range(4):
            x = scaled(scaled(scaled(x.exp()))).cos()
        return x

    jitted, x, peaks = cl.jit(wrapper), torch.zeros(2**20, device="cuda"), []
    jitted(x)
    for function in (wrapper, jitted):
        torch.cuda.reset_peak_memory_stats()
        function(x)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= peaks[0]


def test_warm_call_on_packed_sequences_does_not_wait_for_the_gpu():
    case = corpus.STAGED["chunk_gla_packed"]
    jitted, (args, kwargs) = cl.jit(case.wrapper), case.arguments(16)
    corpus.shorten_autotuning(1)
    expected = jitted(*args, **kwargs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = jitted(*args, **kwargs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    corpus.assert_matches(result, expected, exact=True)


def test_gradients_of_ligers_layer_between_operators():
    from liger_kernel.transformers.rms_norm import LigerRMSNorm

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), LigerRMSNorm(64), torch.nn.GELU()).cuda()
    jitted = cl.jit(model)
    for _ in range(3):
        x = torch.randn(8, 64, device="cuda")
        ours, eager = (
            torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (jitted, model)
        )
        corpus.assert_matches(ours[:2], eager[:2], exact=True)
        torch.testing.assert_close(ours[2], eager[2])  # A built-in sum adds in its own order.


@pytest.mark.filterwarnings("default:.*plain Python")
def test_generator_that_is_returned_after_a_real_call_launches_when_it_is_used():
    def wrapper(x):
        bumped(x)
        y = scaled(x, 3.0).exp()
        return (scaled(each, 2.0) for each in (x, y))

    jitted, x = cl.jit(wrapper), torch.zeros(300, device="cuda")
    with pytest.warns(UserWarning, match="plain Python"):
        for count in (1, 2):
            first, second = jitted(x)
            assert (first == 2 * count).all() and torch.equal(second, (x * 3).exp() * 2)


@pytest.mark.parametrize("wrapper", [*kernel_users.UNTUNED, kernel_users.tunes_it])
def test_compiled_kernel_that_is_used_after_a_real_call_is_tritons_own(wrapper):
    ours, eager, spare = torch.zeros(3, 160, device="cuda")
    kernel_users.tunes_it(spare)  # Both sides then follow Triton's choice of a config.
    jitted = cl.jit(wrapper)
    with pytest.warns(UserWarning, match="plain Python"):
        for _ in range(2):
            assert jitted(ours) == wrapper(eager)
            assert torch.equal(ours, eager) and ours.all()
