import gc

import corpus
import numpy
import pytest
import torch
from sample_kernels import SAXPY, scale, scaled, with_views

import cubin_launcher as cl

cupy = pytest.importorskip("cupy")

SLOW_FILL = """
extern "C" __global__ void slow_fill(float* x) {
  for (long long start = clock64(); clock64() - start < 1000000000;) {}
  x[threadIdx.x] = 1;
}
"""


def test_results_are_cupys_own_with_eagers_views():
    x = cupy.arange(24, dtype=cupy.float32).reshape(4, 6)
    pool = cupy.get_default_memory_pool()
    function = cl.jit(with_views)
    function(x, 3.0)
    before = pool.used_bytes()
    actual = function(x, 3.0)
    assert pool.used_bytes() == before + 2 * 512
    expected = with_views(torch.from_dlpack(x), 3.0)
    assert actual[5:] == expected[5:]
    for ours, theirs in zip(actual[:5], expected, strict=False):
        assert type(ours) is cupy.ndarray
        corpus.assert_matches(torch.from_dlpack(ours), theirs, exact=True)
    assert actual[3].data.ptr == x.data.ptr


def test_strided_reversed_and_empty_arrays():
    x = cupy.arange(60, dtype=cupy.float32).reshape(6, 10)
    function = cl.jit(lambda x: scaled(x.contiguous()))
    for view in (x.T, x[1:, ::3], x[::-1, ::-2], x[:0], cupy.broadcast_to(x[0], (3, 10))):
        cupy.testing.assert_array_equal(function(view), 2 * view)
    assert cl.jit(scaled)(x.T).flags.f_contiguous


@pytest.mark.parametrize("kind", ["jit", "direct", "with torch", "cl.stream"])
def test_ordered_after_a_slow_producer_right_after_a_torch_call(kind):
    slow_fill, jitted = cupy.RawKernel(SLOW_FILL, "slow_fill"), cl.jit(scaled)
    direct, stream = cl.triton_kernel(scale)[(1,)], cupy.cuda.Stream(non_blocking=True)
    on_torch = torch.zeros(32, device="cuda")

    def run(x, y):
        if kind == "jit":
            return jitted(x, 3.0)
        if kind == "cl.stream":
            with cupy.cuda.Stream.null, cl.stream(stream):
                return jitted(x, 3.0)
        direct(x, on_torch if kind == "with torch" else y, 3.0, 32, 32)
        return on_torch if kind == "with torch" else y

    with stream:
        run(x := cupy.zeros(32, cupy.float32), y := cupy.zeros(32, cupy.float32))
        with torch.cuda.stream(torch.cuda.Stream()):
            jitted(on_torch, 3.0)
        torch.cuda.synchronize()
        slow_fill((1,), (32,), (x,))
        result = run(x, y)
        assert not stream.done
        assert result.sum().item() == 96


def test_first_launch_inside_a_capture_replays_after_collection():
    kernel = cl.cuda_kernel(SAXPY.replace("+=", "= 5 +"), "saxpy")

    def wrapper(x):
        kernel[1, 32](2.0, x, temporary := torch.empty_like(x), 32)
        return scaled(temporary)

    function, x = cl.jit(wrapper), cupy.zeros(32, cupy.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = function(x)
        graph = stream.end_capture()
        del function
        gc.collect()
        bystanders = [cupy.full(32, -1, cupy.float32) for _ in range(4)]
        for value in (1, 2):
            x.fill(value)
            graph.launch(stream)
            assert y.tolist() == [2 * (5 + 2 * value)] * 32
        assert all((bystander == -1).all() for bystander in bystanders)


def test_rms_norm_gives_the_same_bits_from_torch_cupy_and_jax():
    jax = pytest.importorskip("jax")
    case = corpus.PLAIN["rms_norm"]
    function = cl.jit(case.wrapper)
    for size in corpus.SIZES:
        x, weight, *constants = case.arguments(size)[0]
        expected = case.wrapper(x, weight, *constants)[0].view(torch.int16).cpu().numpy()
        on_host = [t.view(torch.int16).cpu().numpy().view(jax.numpy.bfloat16) for t in (x, weight)]
        results = [
            function(x, weight, *constants)[0].view(torch.int16).cpu().numpy(),
            function(*map(cupy.asarray, on_host), *constants)[0].get(),
            numpy.asarray(
                jax.jit(lambda x, w, c=constants: cl.to_jax(function)(x, w, *c)[0])(*on_host)
            ),
        ]
        assert [result.tobytes() == expected.tobytes() for result in results] == [True] * 3


def test_torch_with_no_cuda_is_enough(run_python):
    run_python("""
        import torch
        torch.cuda.is_available = lambda: False
        torch.cuda._lazy_init = None
        import cupy, sample_kernels, cubin_launcher as cl

        assert cl.jit(sample_kernels.scaled)(cupy.ones(10, cupy.float32), 3.0).sum() == 30
    """)
