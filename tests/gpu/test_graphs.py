"""graphs=True computes what plain launches do, in the same order and at the same priority."""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import corpus
import pytest
import sample_kernels
import torch
from cuda.bindings import driver
from libraries import build_in_this_process, library_of, vector
from sample_kernels import scaled

import cubin_launcher as cl

HOT = 40
SLOW = 200_000_000  # GPU cycles: about a tenth of a second.

SOURCE = """
#include <cooperative_groups.h>
__global__ void await(const volatile int* flag, int* seen, int rounds) {
  while (*flag == 0 && rounds-- > 0) __nanosleep(1000000);
  *seen = *flag;
}
__global__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}
__global__ void ranks(int* out, int base) { out[blockIdx.x] = base + __clusterRelativeBlockRank(); }
__global__ void count(int* total, int* out) {
  atomicAdd(total, 1);
  cooperative_groups::this_grid().sync();
  out[blockIdx.x] = *total;
}
"""


def chain(x, factor):
    y = scaled(scaled(x, factor) + torch.zeros_like(x))
    sample_kernels.bumped(y)
    return y, y.sum() / len(x)


def uses_a_graph(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    assert any(event.device_type.name == "CUDA" for event in profile.events())
    return not any(event.name.startswith("cuLaunchKernel") for event in profile.events())


def warmed(function, *args):
    for _ in range(HOT):
        function(*args)
    return function


@pytest.mark.parametrize("source", ["jit", "library"])
def test_new_pointers_and_scalars_while_earlier_calls_are_in_flight(source, tmp_path):
    function = cl.jit(chain, graphs=True)
    if source == "library":
        path = build_in_this_process(library_of(chain, vector(200), float), tmp_path, None)
        function = cl.load(path, graphs=True).f
    inputs = torch.randn(100, 200, device="cuda")
    assert uses_a_graph(functools.partial(warmed(function, inputs[0], 1.0), inputs[1], 2.0))
    warmed(lambda: [function(x, 1.0) for x in inputs])  # So that torch need not call cudaMalloc.
    torch.cuda._sleep(5 * SLOW)
    results = [function(x, i + 0.5) for i, x in enumerate(inputs)]
    assert not torch.cuda.current_stream().query()
    plain = cl.jit(chain)
    corpus.assert_matches(results, [plain(x, i + 0.5) for i, x in enumerate(inputs)], exact=True)


@pytest.mark.parametrize("name", ["rope", "layer_norm_backward", "gemm_swiglu", "chunk_delta_rule"])
def test_wrapper_gives_the_same_bits_with_graphs(name):
    case = corpus.FULL[name]
    plain, graphed = cl.jit(case.wrapper), cl.jit(case.wrapper, graphs=True)
    corpus.shorten_autotuning()
    for args, kwargs in [case.arguments(16) for _ in range(HOT + 10)]:
        corpus.assert_matches(graphed(*args, **kwargs), plain(*args, **kwargs), exact=True)
    assert uses_a_graph(lambda: graphed(*args, **kwargs))
    assert not uses_a_graph(lambda: plain(*args, **kwargs))


def test_scratch_memory_is_each_calls_own():
    function = cl.jit(sample_kernels.add_one_with_device_descriptors, graphs=True)
    inputs = torch.randn(2 * HOT, 64, 32, device="cuda")
    assert torch.equal(torch.stack([function(x) for x in inputs]), inputs + 1)


@pytest.mark.parametrize("streams", ["created", "per thread"])
def test_call_does_not_wait_for_the_same_call_on_another_stream(streams):
    kernel = cl.cuda_kernel(SOURCE, "await")
    function = cl.jit(lambda *args: kernel[1, 1](*args), graphs=True)
    flags, seen = torch.zeros(2, 2, 4, dtype=torch.int32, device="cuda")
    flags[1] = 1
    torch.cuda.synchronize()
    handles = [torch.cuda.Stream() if streams == "created" else 2 for _ in range(2)]

    def call(index, action):
        with cl.stream(handles[index]):
            action()

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for index, thread in enumerate([first, second]):
            thread.submit(call, index, lambda: warmed(function, flags[1], seen[1], 0)).result()
        # The first gives up after seconds, unless the second overtakes it and raises its flag.
        first.submit(call, 0, lambda: function(flags[0], seen[0], 4000)).result()
        second.submit(call, 1, lambda: function(flags[1], flags[0], 0)).result()
        torch.cuda.synchronize()
    assert seen[0, 0] == 1


def test_threads_share_a_function_and_a_stream():
    function, inputs = cl.jit(chain, graphs=True), torch.randn(8, 200, device="cuda")
    with ThreadPoolExecutor(8) as pool:
        made = pool.map(lambda x: [function(x, float(i))[0] for i in range(200)], inputs)
    for x, results in zip(inputs, made, strict=True):
        corpus.assert_matches(results, [chain(x, float(i))[0] for i in range(200)], exact=True)


@pytest.mark.parametrize("graphs", [False, True])
def test_graph_runs_at_its_streams_priority_as_plain_launches_do(graphs):
    spin, x = cl.cuda_kernel(SOURCE, "spin"), torch.ones(1, device="cuda")
    filling = 2 * torch.cuda.get_device_properties().multi_processor_count
    function = cl.jit(lambda x: spin[filling, 1024](0), graphs=graphs)
    low, busy, high = (torch.cuda.Stream(priority=priority) for priority in (0, -1, -2))
    spin[filling, 1024](1)

    def overtakes(stream):
        start, middle, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
        with stream:
            warmed(function, x)
        torch.cuda.synchronize()
        with busy:
            start.record()
            spin[300 * filling, 1024](SLOW // 500)
            end.record()
        start.synchronize()
        time.sleep(0.005)
        with stream:
            function(x)
            middle.record()
        torch.cuda.synchronize()
        return start.elapsed_time(middle) < 0.9 * start.elapsed_time(end)

    # Several tries, because the order is not kept when another process gets a turn on the GPU.
    assert any(overtakes(high) for _ in range(20))
    assert not all(overtakes(low) for _ in range(20))


@pytest.mark.skipif(torch.cuda.get_device_capability() < (9, 0), reason="needs clusters")
def test_clusters_and_cooperative_launches_survive_rewriting():
    ranks = [cl.cuda_kernel(SOURCE, "ranks", cluster=size) for size in (4, 16)]
    count = cl.cuda_kernel(SOURCE, "count", cooperative=True)

    @cl.jit(graphs=True)
    def function(total, base):
        out = total.new_empty(3, 32)
        for row, kernel in enumerate(ranks):
            kernel[32, 1](out[row], base)
        count[32, 1](total, out[2])
        return out

    totals = torch.arange(2 * HOT, dtype=torch.int32, device="cuda").view(-1, 1)
    for base, out in enumerate([function(total, i) for i, total in enumerate(totals)]):
        rows = [[base + i % size for i in range(32)] for size in (4, 16)]
        assert out.tolist() == [*rows, [base + 32] * 32]
    assert uses_a_graph(lambda: function(totals[0], 0))


def test_call_inside_a_capture_is_captured():
    x, stream, graph = torch.ones(200, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with stream:
        function = warmed(cl.jit(chain, graphs=True), x, 1.0)
    with torch.cuda.graph(graph, stream=stream):
        y, _ = function(x, 3.0)
    with stream:
        function(x, 5.0)
    torch.cuda.synchronize()
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [13.0] * 200


def test_graphs_are_made_and_evicted_during_another_streams_capture():
    function = cl.jit(sample_kernels.bumped, graphs=True)
    x, y = torch.zeros(2, 128 * 400, device="cuda")
    function(x[:128])
    other = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)[1]
    graph, expected = torch.cuda.CUDAGraph(), torch.zeros(len(x))
    expected[:128] = 1
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.cuda.graph(graph))
        y += 1
        stack.enter_context(cl.stream(int(other)))
        for size in range(128, len(x), 128):
            warmed(function, x[:size])
            expected[:size] += HOT
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(x.cpu(), expected)
    assert (y == 1).all()


def test_calls_keep_to_the_multiprocessors_of_a_green_context():
    from cuda.bindings import driver

    def checked(status, *values):
        assert status == driver.CUresult.CUDA_SUCCESS
        return values

    source = """__global__ void mark(int* used) {
        unsigned id;
        asm("mov.u32 %0, %%smid;" : "=r"(id));
        used[id] = 1;
    }"""
    kernel = cl.cuda_kernel(source, "mark")
    mark = cl.jit(lambda used: kernel[4096, 128](used), graphs=True)
    used = torch.zeros(1024, dtype=torch.int32, device="cuda")
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    (whole,) = checked(*driver.cuDeviceGetDevResource(0, kind))
    (part,), *_ = checked(*driver.cuDevSmResourceSplitByCount(1, whole, 0, 16))
    (description,) = checked(*driver.cuDevResourceGenerateDesc([part], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    (context,) = checked(*driver.cuGreenCtxCreate(description, 0, flags))
    flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    (stream,) = checked(*driver.cuGreenCtxStreamCreate(context, flags, 0))
    torch.cuda.synchronize()
    with cl.stream(int(stream)):
        for _ in range(100):
            mark(used)
    checked(*driver.cuStreamSynchronize(stream))
    assert 0 < used.sum() <= part.sm.smCount < whole.sm.smCount
