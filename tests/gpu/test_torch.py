"""Operators, and bare functions, inside torch's autograd, compiler, streams and graphs."""

import gc
import itertools
import subprocess
import sys

import corpus
import pytest
import torch
from libraries import build_in_this_process, vector
from processes import environment_with
from sample_kernels import bumped, in_place_if_short, scaled, with_views

import cubin_launcher as cl

_serials = itertools.count()


def register(function, *example, **options):
    name = f"op{next(_serials)}"
    call = cl.to_torch(function, f"gpu_tests::{name}", example or None, **options)
    return call, getattr(torch.ops.gpu_tests, name).default


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    library = cl.Library("ops")
    for dtype in ("float32", "float64"):
        library.add("scaled", scaled, vector(cl.Dim("n", max=2**20), dtype), float)
    return cl.load(build_in_this_process(library, tmp_path_factory.mktemp("library"), None))


@pytest.fixture(params=["jit", "library"])
def function(request):
    torch._dynamo.reset()
    return cl.jit(scaled) if request.param == "jit" else request.getfixturevalue("ops").scaled


def differentiable(function):
    example = (torch.empty(8, device="cuda"), 2.0)
    call, op = register(
        function, *example, backward=lambda i, _, g: (call(g[0].contiguous(), i[1]), None)
    )
    return call, op


def test_backward_passes_gradcheck_and_opcheck(function):
    call, op = differentiable(function)
    x = torch.randn(20, device="cuda", dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: call(x, 3.0), x)
    assert torch.autograd.gradgradcheck(lambda x: call(x, 3.0) ** 2, x)
    torch.library.opcheck(op, (x, 3.0))


@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_compiled_forward_and_backward(function, options):
    call, _ = differentiable(function)
    compiled = torch.compile(lambda x: call(x.sin(), 3.0).square().sum(), fullgraph=True, **options)
    for size in (100, 100, 100, 100, 37, 5000):
        x = torch.randn(size, device="cuda", requires_grad=True)
        expected = (3 * x.sin()).square().sum()
        actual = compiled(x)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, x)[0] for y in (actual, expected)))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("name", [*corpus.PLAIN, "rope", "conv1d_update", "chunk_delta_rule"])
def test_corpus_wrapper_as_a_compiled_operator(name):
    torch._dynamo.reset()
    case = (corpus.PLAIN | corpus.FULL)[name]
    args, kwargs = case.arguments(16, corpus.spec)
    wrapper = case.wrapper
    corpus.shorten_autotuning()
    writes = {"writes": ["q", "k"]} if name == "rope" else {}
    call, op = register(wrapper, *args, kwargs, **writes)
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for size in (16, 100, 1):
        outcomes = []
        for run in (wrapper, call, compiled):
            torch.manual_seed(size)
            args, kwargs = case.arguments(size)
            outcomes.append((run(*args, **kwargs), args))
        for outcome in outcomes[1:]:
            corpus.assert_matches(outcome, outcomes[0], exact=case.exact)
    args, kwargs = case.arguments(16)
    torch.library.opcheck(op, (*args, *kwargs.values()))


def test_views_and_numbers_under_the_compiler():
    x = torch.randn(9, 6, device="cuda")[2:]
    call, op = register(with_views, x, 3.0)
    torch.library.opcheck(op, (x, 3.0))
    compiled = torch.compile(lambda x: call(x, 3.0), fullgraph=True, dynamic=True)
    actual, expected = compiled(x), with_views(x, 3.0)
    assert actual[5:] == expected[5:]
    assert all(map(torch.equal, actual[:5], expected))


def test_writes_are_seen_by_the_compiler_or_go_to_a_copy():
    x = torch.zeros(4, device="cuda")
    bump, op = register(bumped, x)
    torch.library.opcheck(op, (x,))
    copying, op = register(in_place_if_short, torch.empty(16), writes=())
    torch.library.opcheck(op, (x,))

    @torch.compile(fullgraph=True)
    def caller(x):
        before = x * 10
        bump(x)
        return before + x * 100 + copying(x)

    assert (caller(x).tolist(), x.tolist()) == ([102] * 4, [1] * 4)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_runs_at_other_sizes(strict):
    case = corpus.PLAIN["rms_norm"]
    x, weight, *constants = case.arguments(16)[0]
    call, _ = register(case.wrapper, x, weight, *constants)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(weight)

        def forward(self, x):
            return call(x * 2, self.weight, *constants)[0] + 1

    shapes = ({1: torch.export.Dim("T", max=4096)},)
    program = torch.export.export(Model(), (x,), dynamic_shapes=shapes, strict=strict)
    x = case.arguments(333)[0][0]
    assert torch.equal(program.module()(x), case.wrapper(x * 2, weight, *constants)[0] + 1)


@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_bare_function_in_a_compiled_caller(function, options):
    compiled = torch.compile(lambda x: function(x + 1, 3.0) - 1, fullgraph=True, **options)
    for size in (64, 64, 64, 64, 100):
        x = torch.randn(size, device="cuda")
        torch.testing.assert_close(compiled(x), 3 * (x + 1) - 1)


@pytest.mark.parametrize("as_operator", [False, True])
def test_waits_for_a_slow_producer_and_not_for_the_host(function, as_operator):
    x = torch.zeros(1000, device="cuda")
    run = register(function, x, 2.0)[1] if as_operator else function
    run(x, 3.0)
    x.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        run(x, 3.0)  # So that the allocator has a block for this stream.
        torch.cuda._sleep(2 * 10**9)
        y = run(x.fill_(1), 3.0)
        assert not stream.query()
        assert y.sum().item() == 3000


@pytest.mark.parametrize("as_operator", [False, True])
def test_first_launch_inside_a_capture_replays_after_collection(as_operator):
    source = (
        "__global__ void add(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x] + %d; }"
    )
    kernel = cl.cuda_kernel(source % (7 + as_operator), "add")

    def wrapper(x):
        kernel[1, 32](x, y := torch.empty_like(x))
        return y

    x, graph = torch.zeros(32, device="cuda"), torch.cuda.CUDAGraph()
    run = register(wrapper, x)[1] if as_operator else cl.jit(wrapper)
    with torch.cuda.graph(graph):
        y = run(x)
    del run
    gc.collect()
    x.fill_(1)
    graph.replay()
    assert y.tolist() == [8 + as_operator] * 32


def test_ranks_share_one_cold_build_directory(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, torch, sample_kernels, cubin_launcher as cl\n"
        "rank = int(os.environ['LOCAL_RANK'])\n"
        "x = torch.ones(1000, device=rank % torch.cuda.device_count())\n"
        "y = cl.jit(sample_kernels.scaled)(x, float(rank))\n"
        "assert y.device == x.device and y.sum().item() == 1000 * rank\n"
        "open(f'done{rank}', 'w').close()\n"
    )
    environment = environment_with(CUBIN_LAUNCHER_BUILD_DIR="cold")
    command = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
        "rank.py",
    ]
    subprocess.run([sys.executable, *command], cwd=tmp_path, env=environment, check=True)
    assert len(list(tmp_path.glob("done*"))) == 3
    assert len(list(tmp_path.glob("cold/kernels/*.cubin"))) == 1
