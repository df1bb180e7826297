import math
import struct

import pytest
import sample_kernels
import torch
import triton
import triton.language as tl
from fake_driver.tensors import Foreign, empty
from sample_kernels import scale
from triton.tools.tensor_descriptor import TensorDescriptor

import cubin_launcher as cl


@pytest.fixture(params=["direct", "jit"])
def launcher(request):
    def make(kernel):
        if request.param == "direct":
            direct = cl.triton_kernel(kernel)
            return lambda grid, *args, **kwargs: direct[grid](*args, **kwargs)
        return cl.jit(lambda grid, *args, **kwargs: kernel[grid](*args, **kwargs) and None)

    return make


def test_every_live_argument_arrives_after_folded_ones(driver, launcher):
    launch, out = launcher(sample_kernels.interleaved), empty(4, dtype=torch.int64)
    launch((1,), out, None, 1, 10, 7, True, 2**40)
    launch((1,), out, None, 5, 10, 1, False, 2**63 + 1)
    launch((1,), out, None, 2**31, 10, -2, True, 1)
    first, second, third = driver.launches
    assert first.unpack("Qi?qQQ") == [out.data_ptr(), 7, True, 2**40, 0, 0]
    assert second.unpack("Qi?QQQ") == [out.data_ptr(), 5, False, 2**63 + 1, 0, 0]
    assert third.unpack("Qqi?QQ") == [out.data_ptr(), 2**31, -2, True, 0, 0]


def test_alignment_and_divisibility_pick_their_own_code(driver, launcher):
    launch, x = launcher(scale), empty(64)
    for part, n in [(x, 32), (x[1:], 32), (x, 17), (x[4:], 48)]:
        launch((1,), part, x, 2.0, n, BLOCK=1024)
    aligned, unaligned, odd, aligned_again = (sent.code for sent in driver.launches)
    assert len({aligned, unaligned, odd}) == 3
    assert aligned_again == aligned


@pytest.mark.parametrize("value", [0.125, 1 + 2**-11, 1 + 3 * 2**-8, math.inf, math.nan])
def test_floats_get_tritons_bits(driver, launcher, value):
    launcher(sample_kernels.store_floats)((1,), empty(4, dtype=torch.double), *[value] * 4)
    single = struct.pack("<f", value)
    expected = [struct.pack("<e", value), single[2:], single, struct.pack("<d", value)]
    assert driver.launches[0].params[1:5] == expected


def test_values_beyond_an_annotated_type_are_refused(driver, launcher):
    @triton.jit(do_not_specialize=["n"])
    def typed(out, n: tl.int32, half: tl.float16):
        tl.store(out, n + half)

    launch = launcher(typed)
    for n in (1, 16):
        launch((1,), empty(1), n, 1.0)
    assert [sent.integers[1] for sent in driver.launches] == [1, 16]
    with pytest.raises(ValueError, match="'n' must be from -2147483648 to 2147483647"):
        launch((1,), empty(1), 2**40, 1.0)
    with pytest.raises(ValueError, match="'half' must be within fp16's range"):
        launch((1,), empty(1), 1, 7e4)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((2.0,), {"BLOCK": 8}, "missing a required argument: 'n'"),
        ((2.0, "8"), {"BLOCK": 8}, "'n' must be a tensor, a number.* got str"),
        ((2.0, 8), {"BLOCK": 8, "warps": 4}, r"got \['warps'\]"),
    ],
)
def test_bad_arguments(driver, launcher, args, kwargs, message):
    with pytest.raises(TypeError, match=rf"scale\(\): .*{message}"):
        launcher(scale)((1,), empty(8), empty(8), *args, **kwargs)
    assert not driver.launches


def test_compile_error_has_tritons_log(driver, launcher):
    with pytest.raises(cl.CompileError, match="(?s)cannot compile scale.*power of 2"):
        launcher(scale)((1,), empty(8), empty(8), 2.0, 8, BLOCK=7)


def test_tuples_are_flattened(driver, launcher):
    x, y = empty(64), empty(64)
    launcher(sample_kernels.featureful)(
        (1,), (x, y), (1, (50,)), "double", tl.float16, sample_kernels.negated
    )
    assert driver.launches[0].integers == [x.data_ptr(), y.data_ptr(), 50, 0, 0]


def test_launch_attributes(driver, launcher):
    options = {"num_ctas": 2, "launch_cooperative_grid": True, "launch_pdl": True, "num_warps": 8}
    launcher(scale)((3, 2), empty(8), empty(8), 2.0, 8, BLOCK=1024, **options)
    (sent,) = driver.launches
    assert (sent.grid, sent.block) == ((6, 2, 1), (256, 1, 1))
    assert sent.attributes == {"cluster": [2, 1, 1], "spread": 1, "cooperative": 1, "dependent": 1}


def test_host_descriptor_is_encoded_for_each_call(driver, launcher):
    launch = launcher(sample_kernels.copy_tiles)
    for rows in (16, 100):
        x = empty(rows, 64)[:, :32]
        launch((1,), *[TensorDescriptor.from_tensor(x, [16, 32]) for _ in "ab"])
        sent = driver.launches[-1]
        words = struct.unpack("<16Q", sent.params[0])
        assert words[:3] == (x.data_ptr(), 2, 7)
        assert (words[5:7], words[8], words[11:13]) == ((32, rows), 256, (32, 16))
        assert sent.integers[1:5] == [rows, 32, 64, 1]


def test_host_descriptor_before_sm_90_is_passed_as_fields(run_python):
    script = """
        import fake_driver; fake_driver.load()
        import sample_kernels, pytest, cubin_launcher as cl
        from fake_driver import tensors

        tensors.stand_in_for_torch_cuda(pytest.MonkeyPatch())
        x = tensors.empty(48, 32)
        cl.jit(sample_kernels.add_one_with_host_descriptors)(x)
        print(fake_driver.load().launches[0].integers[:5] == [x.data_ptr(), 48, 32, 32, 1])
    """
    assert run_python(script, FAKE_CUDA_CAPABILITY="80").strip() == "True"


def test_scratch_is_sized_by_the_grid_and_freed(driver, monkeypatch):
    from cubin_launcher.shim import callbacks

    sizes, allocate = [], callbacks.allocate
    monkeypatch.setattr(callbacks, "allocate", lambda *a: sizes.append(a[1]) or allocate(*a))
    kernel, x = (
        cl.triton_kernel(sample_kernels.copy_tiles_described_on_device),
        Foreign(torch.empty(32)),
    )
    before = driver.allocated_bytes
    for blocks in (1, 1000):
        kernel[(blocks,)](x, x, 16)
        assert driver.launches[-1].integers[-2] != 0
    assert sizes == [(256 + 256,), (256_000 + 256,)]  # With room to align it.
    assert driver.allocated_bytes == before


def test_callable_grid_and_heuristics_run_on_each_direct_call(driver):
    kernel = cl.triton_kernel(
        triton.heuristics({"BLOCK": lambda a: 2 * a["n"]})(sample_kernels.increment)
    )
    for n in (8, 32):
        kernel[lambda meta: (meta["BLOCK"],)](empty(n), n)
    kernel[sample_kernels.blocks_for(100)].ffi(empty(8), 8)
    assert [sent.grid[0] for sent in driver.launches] == [16, 64, 7]


def test_kernel_sees_the_named_architecture(driver):
    @triton.jit
    def asks(out):
        tl.store(out, 1234 if tl.target_info.cuda_capability_geq(9, 0) else 4321)

    for arch, stored in [("sm_80", "4321"), ("sm_90", "1234")]:
        cubin = cl.triton_kernel(asks).compile(arch, cl.TensorSpec((1,), "int32"))
        assert stored in cubin.path.with_suffix(".ptx").read_text()
    assert driver.count() == 0


@triton.jit(noinline=True)
def store_through(pointer):
    tl.store(pointer, 1)


@triton.jit
def many_routes(read, swapped_in, swapped_out, atomic, called, chosen, unused, n):
    a, b = swapped_in, swapped_out
    for i in range(n):
        tl.store(a + i, tl.load(read + i))
        a, b = b, a
    while tl.load(read) > 0:
        read += 1
    tl.atomic_add(atomic, tl.load(read))
    store_through(called)
    target = atomic
    if n > 3:
        target = chosen + tl.load(read)
    tl.store(target, 0)


def test_writes_are_followed_through_loops_branches_and_calls():
    def wrapper(read, swapped_in, swapped_out, atomic, called, chosen, unused):
        many_routes[(1,)](read, swapped_in, swapped_out, atomic, called, chosen, unused, 5)

    jitted = cl.jit(wrapper)
    jitted.compile("sm_90", *[cl.TensorSpec((8,), "int32")] * 7)
    assert jitted.explain().endswith("writes: swapped_in, swapped_out, atomic, called, chosen")
