"""Every call inside the declared ranges works, or the build says why it cannot."""

import json
import math

import corpus
import pytest
import torch
import triton
import triton.language as tl
from fake_driver.tensors import empty
from libraries import library_of, manifest_in, target_in, vector
from sample_kernels import (
    SAXPY,
    add_one_with_host_descriptors,
    block_configs,
    blocks_for,
    scale,
    scaled,
)

import cubin_launcher as cl
from cubin_launcher.integrations import plans
from cubin_launcher.kernels import triton_compiler
from cubin_launcher.shim import devices

N = cl.Dim("n", max=300)


def one_block(x):
    y, n = torch.empty_like(x), x.numel()
    if n == 77:
        return scaled(x, 77.0)
    scale[(1,)](x, y, 2.0, n, triton.next_power_of_2(n), num_warps=8 if n > 200 else 4)
    return y


def sent(launch, x):
    values = [value - x.data_ptr() if i == 0 else value for i, value in enumerate(launch.integers)]
    return launch.code, launch.grid, launch.block, values[0], values[2:]


def test_each_size_runs_what_jit_runs_and_unaligned_pointers_run_generic_code(build_here, driver):
    f, jitted = build_here(library_of(one_block, vector(N))).f, cl.jit(one_block)
    for n in range(1, 301):
        driver.reset()
        x, unaligned = empty(n), empty(n + 1)[1:]
        f(x), jitted(x), f(unaligned)
        ours, theirs, generic = driver.launches
        assert sent(ours, x) == sent(theirs, x)
        assert (generic.integers[0], generic.integers[3]) == (unaligned.data_ptr(), n)
        if n == 192:  # Here the aligned code loads several elements at once.
            assert generic.code != ours.code


@triton.jit
def store_numbers(out, a, b):
    tl.store(out, a)
    tl.store(out + 1, b)


def test_int_and_float_take_any_value_that_the_wrapper_takes(build_here, driver, tmp_path):
    def wrapper(out, count, factor):
        if not factor > 0:
            raise ValueError(f"the factor must be positive, not {factor}")
        store_numbers[(1,)](out, count if factor != 1.0 else -count, math.sqrt(factor))

    f = build_here(library_of(wrapper, vector(2), int, float)).f
    for count in (0, 1, 16, -5, 2**31 - 1, 2**31, -(2**31) - 1, 2**62):
        for factor, sign in ((4.0, 1), (1.0, -1)):
            f(empty(2), count, factor)
            launch = driver.launches[-1]
            assert launch.integers[1] == sign * count
            assert len(launch.params[1]) == (4 if -(2**31) <= sign * count < 2**31 else 8)
    with pytest.raises(ValueError, match=r"factor = the float -2(.|\n)*must be positive"):
        f(empty(2), 1, -2.0)
    assert target_in(tmp_path)["writes"] == ["out"]


@pytest.mark.parametrize(("kind", "remedy"), [(int, "give a cl.Dim"), (float, "add an export")])
def test_number_that_reaches_a_constexpr_needs_a_range(build_here, kind, remedy):
    def wrapper(x, block):
        scale[(1,)](x, x, 2.0, 64, BLOCK=block)

    with pytest.raises(TypeError, match=f"'block' must have a range.*BLOCK of scale.*{remedy}"):
        build_here(library_of(wrapper, vector(64), kind))


def test_number_that_indexes_a_table_needs_a_range(build_here):
    with pytest.raises(TypeError, match="'k' must have a range"):
        build_here(library_of(lambda x, k: scaled(x, [1.0, 2.0][k]), vector(64), int))


def test_one_tensor_given_twice_is_refused_only_where_the_wrapper_asks(build_here, driver):
    def wrapper(x, other, out):
        scale[(1,)](x + other, out, 3.0 if out is x else 2.0, 16, 16)

    f, x = build_here(library_of(wrapper, *[vector(16)] * 3)).f, empty(16)
    with pytest.raises(ValueError, match="'x' and 'out' must be two tensors"):
        f(x, empty(16), x)
    assert not driver.launches
    f(x, x, empty(16))
    assert len(driver.launches) == 2


@pytest.mark.parametrize(
    "answer",
    [
        lambda q, k, v, n: k is v and len(k) > 2048,
        lambda q, k, v, n: k is v and n < 0,
        lambda q, k, v, n: k is v and q is not k,
        lambda q, k, v, n: k is v and q is k,
        lambda q, k, v, n: min(len(k), 2048) if k is v else len(k),
        lambda q, k, v, n: (
            k[:, None].expand(-1, 1) if k is v else k.as_strided((len(k), 1), (1, 7))
        ),
    ],
)
def test_one_tensor_given_twice_is_refused_however_the_wrapper_asks(build_here, driver, answer):
    f = build_here(library_of(answer, *[vector(cl.Dim("n", max=8192))] * 3, int)).f
    with pytest.raises(ValueError, match="must be two tensors"):
        f(empty(16), x := empty(16), x, 1)


def test_one_tensor_given_twice_is_refused_where_two_ranges_only_overlap(build_here, driver):
    def wrapper(x, out):
        scale[(1,)](x, out, 3.0 if out is x else 2.0, 16, 16)

    specs = vector(cl.Dim("n", max=512)), vector(cl.Dim("m", max=4096))
    with pytest.raises(ValueError, match="'x' and 'out' must be two tensors"):
        build_here(library_of(wrapper, *specs)).f(x := empty(16), x)


def test_result_must_be_as_aligned_as_the_wrapper_was_told(build_here, driver):
    def wrapper(x):
        y = torch.empty_like(x)
        scale[(1,)](x, y, 3.0 if y.data_ptr() % 128 else 2.0, 16, 16)
        return y

    into, memory = build_here(library_of(wrapper, vector(16))).f_into, empty(256)
    aligned = memory[-memory.data_ptr() % 256 // 4 :]
    with pytest.raises(ValueError, match="aligned to 256 bytes, got an address 16 bytes past"):
        into(empty(16), aligned[4:20], None)
    into(empty(16), aligned[:16], None)
    assert [launch.unpack("QQfiQQ")[2] for launch in driver.launches] == [2.0]


def test_overloads_that_into_could_confuse_are_refused(build_here):
    library = library_of(lambda x: (scaled(x), scaled(x)), vector(16))
    library.add("f", lambda x, residual: x + residual, vector(16), vector(16))
    with pytest.raises(ValueError, match="f_into must be able to tell its overloads apart"):
        build_here(library)


def test_dim_may_reach_a_constexpr(build_here, driver):
    def wrapper(x, power):
        scale[(1,)](x, x, 2.0, 64, BLOCK=1 << power)

    f = build_here(library_of(wrapper, vector(64), cl.Dim("power", min=6, max=8))).f
    for power in (6, 7, 8):
        f(empty(64), power)
    assert len({launch.code for launch in driver.launches}) == 3


def test_too_wide_a_range_stops_before_any_compile(build_here, monkeypatch):
    monkeypatch.setattr(triton_compiler, "obtain", None)
    case = corpus.FULL["layer_norm_backward"]
    library = library_of(case.wrapper, *case.arguments(cl.Dim("T", max=65536), corpus.spec)[0])
    message = (
        "at most 256 CUBINs.*constexpr rows_per_program of _layer_norm_b.*Dim T from 1 to 65536"
    )
    with pytest.raises(ValueError, match=message):
        build_here(library)
    with pytest.raises(ValueError, match="at most 12 CUBINs.*constexpr BLOCK of scale"):
        build_here(library_of(one_block, vector(N)), max_cubins=12)
    with pytest.raises(ValueError, match=r"at most 256 plans.*test_library_ranges.py:\d+ needs"):
        build_here(library_of(lambda x: x.unbind()[0], vector(N)))


def needs_multiples(x):
    assert len(x) % 8 == 0, f"{len(x)} is no multiple of 8"
    return scaled(x)


def tall_grid(x):
    scale[(1, len(x))](x, x, 2.0, 1, 16)


def small_factor_and_size(x, factor):
    assert factor < 0.1
    assert len(x) <= 2048, "too long"
    return scaled(x, factor)


def saxpy(x, y):
    cl.cuda_kernel(SAXPY, "saxpy")[1, 32](2.0, x, y, len(x))


@pytest.mark.parametrize(
    ("wrapper", "specs", "error", "message"),
    [
        (needs_multiples, [vector(cl.Dim("n", max=64))], AssertionError, "no multiple of 8"),
        (small_factor_and_size, [vector(cl.Dim("n", max=4096)), float], AssertionError, "too long"),
        (lambda x: scaled(x, 1 / (len(x) - 1)), [vector(N)], ZeroDivisionError, "by zero"),
        (tall_grid, [vector(cl.Dim("n", max=10**5))], ValueError, "axis y must be from 0 to 65535"),
        (saxpy, [vector(cl.Dim("n", max=2**31))] * 2, ValueError, "to fit int, got 2147483648"),
    ],
)
def test_size_in_range_that_cannot_work_stops_the_build(build_here, wrapper, specs, error, message):
    context = r"\(while building f for sm_90 with n = \d+.*; every size in range must work"
    with pytest.raises(error, match=rf"(?s){message}.*\n{context}"):
        build_here(library_of(wrapper, *specs))


def test_multiple_of_keeps_a_wrappers_own_rule(build_here, driver):
    f = build_here(library_of(needs_multiples, vector(cl.Dim("n", max=64, multiple_of=8)))).f
    assert f(empty(24)).shape == (24,)


def test_pointer_that_a_descriptor_cannot_take_is_refused_at_the_call(build_here, driver):
    spec = cl.TensorSpec((cl.Dim("rows", max=100), 32), "float32")
    f = build_here(library_of(add_one_with_host_descriptors, spec)).f
    with pytest.raises(ValueError, match=r"x.data_ptr\(\) % 16 != 0: .*aligned"):
        f(empty(33)[1:].view(1, 32))
    f(empty(20, 32))
    assert [launch.grid for launch in driver.launches] == [(2, 1, 1)]


def multiprocessors():
    return torch.cuda.get_device_properties(0).multi_processor_count


def test_number_of_multiprocessors_is_read_from_the_gpu_of_the_call(build_here, driver):
    def wrapper(x):
        partial = x.new_empty(multiprocessors())
        scale[(min(multiprocessors(), len(x)),)](x, partial, 2.0, 1, 16)
        return partial

    ops = build_here(library_of(wrapper, vector(N)))
    assert ops.f(empty(300)).shape == (114,)
    assert driver.launches[0].grid == (114, 1, 1)
    assert tuple(ops.f_resolve(empty(300))["shapes"][0]) == (114,)
    with pytest.raises(ValueError, match="the shapes depend on the GPU"):
        ops.f_resolve((300,))


def test_number_of_multiprocessors_in_a_constexpr_is_guarded(build_here, driver):
    @triton.jit
    def persistent(out, PROGRAMS: tl.constexpr):
        tl.store(out, PROGRAMS)

    library = library_of(lambda x: persistent[(1,)](x, multiprocessors()) and None, vector(4))
    with pytest.warns(UserWarning, match="only on GPUs with 132 .* constexpr PROGRAMS"):
        f = build_here(library).f
    with pytest.raises(ValueError, match=r"must have 132 .* with 114; .*\{'sm_90': 114\}"):
        f(empty(4))
    build_here(library, multiprocessors={"sm_90": 114}).f(empty(4))
    assert len(driver.launches) == 1


def counts_in(folder, arch="sm_90"):
    counts = target_in(folder, arch)["multiprocessors"]
    return counts["min"], counts["max"]


def test_mig_slice_gets_a_plan_of_its_own(build_here, driver, tmp_path):
    def wrapper(x):
        scale[(multiprocessors(),)](x, x, 1.0, 1, 16 if multiprocessors() < 32 else 128)

    export = build_here(library_of(wrapper, vector(16))).f
    assert counts_in(tmp_path) == (8, 144)
    whole, part = (plan_on(export, count) for count in (132, 16))
    assert whole.images.keys() != part.images.keys()


def plan_on(export, count):
    gpu = devices.Device(0, 90, "H100", count, 2**17)
    x = plans.ExampleTensor(torch.float32, (16,), (1,))
    return plans.plan_for(export, plans.ExampleCall([x], gpu))


def test_resolve_with_no_gpu_answers_for_whole_ones(build_here, driver, tmp_path):
    ops = build_here(library_of(lambda x: x.new_empty(min(multiprocessors(), 32)), vector(16)))
    assert counts_in(tmp_path) == (8, 144)
    assert tuple(ops.f_resolve((16,))["shapes"][0]) == (32,)
    assert driver.count() == 0


def too_many_codes_for_slices(x):
    scale[(1,)](x, x, 1.0, 1, 16 << len(range(64 // min(multiprocessors(), 64))))


def fails_on_slices(x):
    return {True: None}[bool(multiprocessors() >= 32)]


def other_shape_on_slices(x):
    return x.new_empty(32 if multiprocessors() >= 32 else 8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "wrapper", [too_many_codes_for_slices, fails_on_slices, other_shape_on_slices]
)
def test_slices_are_left_out_where_whole_gpus_would_pay(build_here, driver, tmp_path, wrapper):
    ops = build_here(library_of(wrapper, vector(16)), max_cubins=4)
    assert counts_in(tmp_path) == (60, 144)
    assert [*map(tuple, ops.f_resolve((16,))["shapes"])] in ([], [(32,)])
    with pytest.raises(ValueError, match=r"(?s)with 60 to 144 .*=\{'sm_90': 16\}"):
        plan_on(ops.f, 16)


def test_count_that_is_not_known_is_read_per_call_or_asked_for(build_here, driver, tmp_path):
    build_here(library_of(lambda x: x.new_empty(multiprocessors()), vector(4)), arch="sm_88")
    assert counts_in(tmp_path, "sm_88") == (1, 256)
    library = library_of(lambda x: x.new_empty(len(range(multiprocessors()))), vector(4))
    with pytest.raises(cl.Error, match="multiprocessors of sm_88 is needed.*multiprocessors="):
        build_here(library, arch="sm_88")
    ops = build_here(library, arch="sm_88", multiprocessors={"sm_88": 12})
    assert tuple(ops.f_resolve((4,))["shapes"][0]) == (12,)


def tuned_wrapper(configs):
    kernel = triton.autotune(configs, key=["n"])(scale)

    def wrapper(x):
        kernel[blocks_for(len(x))](x, x, 2.0, len(x))

    return library_of(wrapper, vector(cl.Dim("n", max=2**16)))


def record_of(*winners, arch="sm_90"):
    options = {"num_warps": 4, "num_ctas": 1, "num_stages": 3}
    entries = [
        {
            "arch": arch,
            "kernel": "sample_kernels.scale",
            "key": [n, "float32", "float32"],
            "gpu": "NVIDIA H100",
        }
        | {"config": {"BLOCK": block, **options}}
        for n, block in winners
    ]
    return json.dumps({"format": 1, "tuned": entries}).replace('"float32"', '"torch.float32"')


@pytest.mark.filterwarnings("error")
def test_record_is_replayed_with_the_nearest_key(build_here, driver, tmp_path):
    record = record_of((100, 32), (10000, 128), (30000, 4096))  # The last is no longer a config.
    (tmp_path / "ops.tuning.json").write_text("\ufeff" + record + "\r\n")
    f = build_here(tuned_wrapper(block_configs(64, 32, 128))).f
    for n, block in [(1, 32), (100, 32), (1000, 32), (1001, 128), (2**16, 128)]:
        f(empty(n))
        assert driver.launches[-1].grid[0] == math.ceil(n / block)
    assert target_in(tmp_path)["autotuned"]["sample_kernels.scale"]["tuned"]


def test_with_no_record_the_first_config_that_fits_is_taken_and_named(build_here, driver, tmp_path):
    @triton.autotune(block_configs(64, 32, 16), key=[])
    @triton.jit
    def picky(x, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK < 64)
        tl.store(x + tl.arange(0, BLOCK), 1)

    (tmp_path / "other.json").write_text(record_of((100, 16), arch="sm_80"))
    library = library_of(lambda x: picky[blocks_for(128)](x) and None, vector(128))
    with pytest.warns(UserWarning, match="f for sm_90 is not tuned.*picky, the first config"):
        build_here(library, tuning=tmp_path / "other.json").f(empty(128))
    assert driver.launches[0].grid[0] == 4
    choice = target_in(tmp_path)["autotuned"][f"{__name__}.picky"]
    assert (choice["tuned"], [config["BLOCK"] for config in choice["chosen"]]) == (False, [32])
    assert not (tmp_path / "ops.tuning.json").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<<<<<<< HEAD", "is damaged"),
        ('{"format": 1, "tuned": [{"arch": "sm_90"}]}', "is damaged"),
        ('{"format": 2}', "has format 2.*upgrade"),
    ],
)
def test_record_that_cannot_be_read_stops_the_build(build_here, tmp_path, text, message):
    (tmp_path / "ops.tuning.json").write_text(text)
    with pytest.raises(cl.Error, match=message):
        build_here(library_of(scaled, vector(16)))
    assert (tmp_path / "ops.tuning.json").read_text() == text


def test_identical_cubins_are_stored_once(build_here, tmp_path):
    library = library_of(scaled, vector(N))
    build_here(library)
    alone = manifest_in(tmp_path)["cubins"]
    library.add("again", scaled, vector(N), 3.0)
    build_here(library)
    assert manifest_in(tmp_path)["cubins"] == alone
    code = (tmp_path / "ops" / "libops.so").read_bytes()
    assert [code.count(p.read_bytes()) for p in tmp_path.glob("ops/cubins/*")] == [1] * len(alone)


@pytest.mark.parametrize(
    ("wrapper", "error", "message"),
    [
        (lambda x: x.sum().item(), cl.TraceError, r"test_library_ranges.py:\d+: .item\(\)"),
        (lambda x: (x, x) if len(x) > 5 else x, ValueError, "as many tensors in every call"),
        (lambda x: (x, math.sqrt), TypeError, "result must hold tensors.*got <built-in function"),
    ],
)
def test_wrapper_that_no_library_can_hold_is_refused(build_here, wrapper, error, message):
    with pytest.raises(error, match=message):
        build_here(library_of(wrapper, vector(N)))
