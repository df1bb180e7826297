import math

import pytest
import sample_kernels
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import cubin_launcher as cl

needs_hopper = pytest.mark.skipif(torch.cuda.get_device_capability() < (9, 0), reason="sm_90")


@pytest.fixture(params=["direct", "jit"])
def launch(request):
    """Launches a kernel directly, or from inside a jitted function."""
    if request.param == "direct":
        return lambda kernel, grid, *args, **kwargs: cl.triton_kernel(kernel)[grid](*args, **kwargs)
    return cl.jit(lambda kernel, grid, *args, **kwargs: kernel[grid](*args, **kwargs) and None)


def randn(*shape):
    return torch.randn(shape, device="cuda")


@pytest.mark.parametrize(("start", "n"), [(0, 32), (0, 17), (1, 32), (0, 1)])
def test_machine_code_is_the_jits(start, n):
    x, y = randn(64)[start:], randn(64)
    theirs = sample_kernels.scale[(1,)](x, y, 2.0, n, BLOCK=256)
    assert (
        cl.triton_kernel(sample_kernels.scale).compile(None, x, y, 2.0, n, BLOCK=256).data
        == theirs.kernel
    )


@pytest.mark.memcheck
def test_unaligned_and_odd_sizes_after_aligned_ones():
    x, direct, jitted = (
        randn(4096),
        cl.triton_kernel(sample_kernels.scale),
        cl.jit(sample_kernels.scaled),
    )
    for part in (x[:2048], x[1:2049], x[:17], x[:1], x[:5]):
        y = torch.zeros(4096, device="cuda")
        direct[(2,)](part, y, 3.0, len(part), BLOCK=1024)
        assert torch.equal(y[: len(part)], part * 3)
        assert not y[len(part) :].any()
        assert torch.equal(jitted(part, 3.0), part * 3)
    assert jitted.trace_count == 1


def test_folded_and_live_arguments(launch):
    out = torch.zeros(4, dtype=torch.int64, device="cuda")
    for n, m, last in [(1, 7, 2**40), (5, 1, -3), (2**31, 16, 1)]:
        launch(sample_kernels.interleaved, (1,), out, None, n, 10, m, True, last)
        assert out.tolist() == [n, m + 10, 1, last]


@pytest.mark.parametrize("value", [0.125, 1 + 2**-11, 1 + 3 * 2**-8, -1e-7, math.inf, math.nan])
def test_floats_arrive_as_triton_passes_them(launch, value):
    ours, theirs = torch.zeros(2, 4, dtype=torch.float64, device="cuda")
    launch(sample_kernels.store_floats, (1,), ours, *[value] * 4)
    sample_kernels.store_floats[(1,)](theirs, *[value] * 4)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.memcheck
def test_tuples_and_constexprs_of_every_kind(launch):
    x, y = randn(64), torch.zeros(64, device="cuda")
    launch(
        sample_kernels.featureful,
        (1,),
        (x, y),
        (1, (50,)),
        "double",
        tl.float16,
        sample_kernels.negated,
    )
    assert torch.equal(y[:50], (-x[:50].half() * 2).float())
    assert not y[50:].any()


def test_reinterpreted_tensor(launch):
    x = torch.ones(8, device="cuda")
    launch(sample_kernels.increment, (1,), triton.reinterpret(x, tl.int32), 8, 8)
    assert torch.equal(x, torch.ones_like(x).nextafter(x * 2))


def test_gluon_kernel(launch):
    x, y = randn(300), randn(300)
    launch(sample_kernels.gluon_double, (3,), x, y, 300, sample_kernels.GLUON_LAYOUT)
    assert torch.equal(y, x * 2)


@pytest.mark.memcheck
def test_host_descriptors_as_arguments(launch):
    for rows in (16, 5000):
        x, y = randn(rows, 32), randn(rows, 32)
        descriptors = [TensorDescriptor.from_tensor(t, [16, 32]) for t in (x, y)]
        launch(sample_kernels.copy_tiles, (triton.cdiv(rows, 16),), *descriptors)
        assert torch.equal(y, x + 1)


@pytest.mark.parametrize(
    "wrapper",
    [sample_kernels.add_one_with_host_descriptors, sample_kernels.add_one_with_device_descriptors],
)
@pytest.mark.memcheck
def test_descriptors_on_two_streams_with_grids_of_1_and_1000(wrapper):
    jitted, inputs, results = cl.jit(wrapper), [randn(16, 32), randn(16000, 32)] * 10, []
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for index, x in enumerate(inputs):
        with torch.cuda.stream(streams[index // 2 % 2]):
            results.append(jitted(x))
    torch.cuda.synchronize()
    assert all(torch.equal(y, x + 1) for x, y in zip(inputs, results, strict=True))
    assert jitted.trace_count == 1


@needs_hopper
@pytest.mark.parametrize(
    "option", [{"num_ctas": 2}, {"launch_cooperative_grid": True}, {"launch_pdl": True}], ids=str
)
def test_launch_options(launch, option):
    x, y = randn(5000), randn(5000)
    torch.cuda.synchronize()
    launch(sample_kernels.scale, (5,), x, y, 2.0, 5000, BLOCK=1024, **option)
    assert torch.equal(y, x * 2)


def test_triton_op_and_wrap_triton():
    @cl.jit
    def twice(x):
        sample_kernels.increment_op(x)
        torch.library.wrap_triton(sample_kernels.increment)[(1,)](x, x.numel(), 128)

    x = torch.zeros(100, device="cuda")
    version = x._version
    twice(x)
    assert x.tolist() == [2.0] * 100
    assert x._version == version + 1
