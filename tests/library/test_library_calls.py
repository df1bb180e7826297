"""The three forms of an export, through cl.load and through the library's own runtime."""

import collections
import concurrent.futures
import json
import pickle

import pytest
import torch
from fake_driver.tensors import Foreign, empty, gpu, plain_tensors_on_gpu
from libraries import build_in_this_process, vector
from sample_kernels import add_one_with_device_descriptors, increment, scaled

import cubin_launcher as cl
from cubin_launcher.compat.tvm_ffi_api import address_of, tvm_ffi

Pair = collections.namedtuple("Pair", "first second")


def chain(x, factor):
    """A temporary, a strided view, an input, and numbers."""
    y = scaled(scaled(x, factor))
    return y, y.t(), x, {"rows": x.shape[0], "half": factor / 2, "mode": "fast", "none": None}


def bump(x):
    increment[((x.numel() + 127) // 128,)](x, x.numel(), 128)


def nested(tensors, *, count, options):
    return Pair(scaled(tensors[0], options["factor"]), scaled(tensors[1], count))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rows, n = cl.Dim("rows", min=2, max=100), cl.Dim("n", min=0, max=4096, multiple_of=16)
    library = cl.Library("ops")
    library.add("chain", chain, cl.TensorSpec((rows, 32), "float32"), float)
    library.add("scaled", scaled, vector(n))
    library.add("scaled", scaled, vector(n, "float16"))
    library.add("scaled", scaled, vector(n), float)
    library.add("mixed", lambda x, a, b, last: a - b, vector(16), int, int, float)
    library.add("mixed", lambda x, b, a, last: a - b, vector(16, "float16"), int, int, float)
    library.add("numbers", lambda x, i, f: (scaled(x), i, f), vector(16), int, float)
    library.add("bump", bump, vector(n))
    library.add("nested", nested, [vector(n), vector(n)], count=n, options={"factor": float})
    library.add("tiles", add_one_with_device_descriptors, cl.TensorSpec((rows, 32), "float32"))
    return build_in_this_process(library, tmp_path_factory.mktemp("library"))


@pytest.fixture(params=[cl.load, lambda path: tvm_ffi.load_module(str(path))], ids=["cl", "bare"])
def ops(request, path, driver):
    return request.param(path)


def outputs_for(answer):
    pairs = zip(answer["shapes"], answer["dtypes"], strict=True)
    results = [empty(*shape, dtype=getattr(torch, str(dtype))) for shape, dtype in pairs]
    return [*results, empty(answer["workspace_bytes"], dtype=torch.uint8)]


def test_python_caller_gets_what_eager_gives(path, driver):
    x = empty(5, 32)
    y, turned, same, numbers = cl.load(path).chain(x, factor=3)
    assert (turned.shape, turned.stride(), turned.data_ptr()) == ((32, 5), (1, 32), y.data_ptr())
    assert same is x
    assert numbers == {"rows": 5, "half": 1.5, "mode": "fast", "none": None}
    first, second = driver.launches
    assert first.unpack("QQfiQQ")[::2] == [x.data_ptr(), 3.0, 0]
    assert second.integers[:2] == [first.integers[1], y.data_ptr()]


def test_with_no_allocator_results_are_driver_memory_on_the_callers_stream(path, driver):
    ops, before = tvm_ffi.load_module(str(path)), driver.allocated_bytes
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 77):
        y, turned, _, numbers = ops.chain(Foreign(torch.empty(5, 32), device=1), 3.0)
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(1, 77)] * 2
    assert (turned.strides, address_of(turned), numbers["rows"]) == ((1, 32), address_of(y), 5)
    assert driver.allocated_bytes == before + 5 * 32 * 4
    del y, turned, _
    assert driver.allocated_bytes == before


def test_resolve_needs_neither_a_gpu_nor_data(ops, driver):
    for x in [(5, 32), torch.empty(5, 32), empty(5, 32)]:
        answer = ops.chain_resolve(x, 3.0)
        assert list(map(tuple, answer["shapes"])) == [(5, 32), (32, 5), (5, 32)]
        assert list(map(str, answer["dtypes"])) == ["float32"] * 3
        assert answer["workspace_bytes"] == 1024 + 256
        assert (tuple(answer["result"][1]), answer["result"][3]["half"]) == ((32, 5), 1.5)
    assert driver.count() == 0


def test_resolve_wants_tensors_where_shapes_fit_two_overloads(ops):
    with pytest.raises(TypeError, match="shapes that fit several; pass tensors"):
        ops.scaled_resolve((32,))
    assert str(ops.scaled_resolve(torch.empty(32).half())["dtypes"][0]) == "float16"


def test_into_uses_only_the_callers_memory_and_makes_results_dense(ops, driver):
    x = empty(5, 32)
    y, turned, copy, workspace = outputs_for(ops.chain_resolve(x, 3.0))
    assert ops.chain_into(x, 3.0, y, turned, copy, workspace) is None
    first, second, transposing, copying = (launch.integers for launch in driver.launches)
    assert first[1] % 256 == 0
    assert 0 <= first[1] - workspace.data_ptr() <= len(workspace) - 5 * 32 * 4
    assert second[1] == y.data_ptr()
    assert transposing[:2] == [turned.data_ptr(), y.data_ptr()]
    assert copying[:2] == [copy.data_ptr(), x.data_ptr()]
    assert driver.count("cuMemAllocAsync") == 0


def test_result_that_is_only_a_copy_can_be_declined(ops, driver):
    x = empty(5, 32)
    y, _, _, workspace = outputs_for(ops.chain_resolve(x, 3.0))
    ops.chain_into(x, 3.0, y, None, None, workspace)
    assert [launch.symbol for launch in driver.launches] == ["scale", "scale"]


def test_workspace_holds_a_kernels_scratch_memory(ops, driver):
    x = empty(40, 32)
    y, workspace = outputs_for(ops.tiles_resolve(x))
    ops.tiles_into(x, y, workspace)
    scratch = driver.launches[0].integers[-2]
    assert scratch % 128 == 0
    assert 0 <= scratch - workspace.data_ptr() <= len(workspace) - 3 * 2 * 128


@pytest.mark.parametrize(
    ("position", "make", "message"),
    [
        (0, lambda x: None, "result 0 must be a tensor, got None"),
        (0, lambda x: empty(6, 32), r"result 0 must be float32\[5, 32\], got float32\[6, 32\]"),
        (0, lambda x: empty(5, 32, dtype=torch.int32), "must be float32.*got int32"),
        (0, lambda x: 7, r"result 0 must be float32\[5, 32\], got 7"),
        (0, lambda x: empty(32, 5).t(), r"must be contiguous, got .* with strides \[1, 5\]"),
        (0, lambda x: empty(161)[1:].view(5, 32), "aligned to 16 bytes, got an address 4 bytes"),
        (0, lambda x: x, "result 0 must have memory of its own"),
        (0, lambda x: empty(5, 32, device=1), "result 0 must be on cuda:0, as 'x' is, got cuda:1"),
        (1, lambda x: torch.empty(32, 5), "result 1 must be on a CUDA device, got cpu"),
        (3, lambda x: None, "the workspace must be a tensor of at least 1280 bytes, got None"),
        (3, lambda x: empty(319), r"at least 1280 bytes, got float32\[319\]"),
    ],
)
def test_bad_output_is_refused(ops, driver, position, make, message):
    x = empty(5, 32)
    outputs = outputs_for(ops.chain_resolve(x, 3.0))
    outputs[position] = make(x)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.chain_into(x, 3.0, *outputs)
    assert not driver.launches


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: (empty(101, 32), 1),
            ValueError,
            r"rows from 2 to 100 in axis 0, got float32\[101",
        ),
        (lambda: (empty(1, 32), 1), ValueError, "rows from 2 to 100"),
        (lambda: (empty(5, 33), 1), ValueError, "'x' must have size 32 in axis 1"),
        (lambda: (empty(160), 1), ValueError, "'x' must have rank 2"),
        (lambda: (empty(32, 5).t(), 1), ValueError, "'x' must be contiguous"),
        (lambda: (empty(5, 32).half(), 1), TypeError, "'x' must be float32, got float16"),
        (lambda: (empty(5, 32).cfloat(), 1), TypeError, "must be float32, got complex64"),
        (lambda: (1.0, empty(5, 32)), TypeError, "'x' must be a tensor, got the float 1"),
        (lambda: (empty(5, 32), None), TypeError, "'factor' must be a float, got None"),
        (lambda: (empty(5, 32), (1, 2)), TypeError, "'factor' must be a float, got a container"),
        (lambda: (empty(5, 32),), TypeError, "takes 2 arguments, got 1"),
    ],
)
def test_call_outside_the_ranges_says_what_is_accepted(ops, driver, make, error, message):
    accepted = r"accepts:\n  chain\(x: float32\[rows, 32\], factor: float\), rows from 2 to 100"
    with pytest.raises(error, match=rf"chain\(\): .*{message}.*{accepted}"):
        ops.chain(*make())
    assert not driver.launches


def test_overload_is_picked_by_dtype_and_by_count(path, driver):
    ops = cl.load(path)
    assert ops.scaled(empty(32).half()).dtype == torch.float16
    ops.scaled(empty(32))
    ops.scaled(empty(32), 5.0)
    assert [launch.unpack("QQfiQQ")[2] for launch in driver.launches] == [2.0, 2.0, 5.0]
    assert driver.launches[0].code != driver.launches[1].code
    assert ops.scaled(empty(0)).shape == (0,)
    with pytest.raises(ValueError, match="n from 0 to 4096 and a multiple of 16") as refusal:
        ops.scaled(empty(17).half())
    assert str(refusal.value).count("\n  scaled(") == 3


def test_parameters_inside_containers_are_flat_and_one_dim_has_one_value(path, driver):
    nested = cl.load(path).nested
    result = nested(empty(32), tensors_1=empty(32), count=32, options_factor=0.25)
    assert type(result) is tuple
    assert [launch.params[2] for launch in driver.launches] == [b"\0\0\x80\x3e", b"\x20\0\0\0"]
    with pytest.raises(ValueError, match="'tensors_1' must have n = 32 in axis 0, as 'tensors_0'"):
        nested(empty(32), empty(48), 32, 0.25)
    with pytest.raises(ValueError, match="'count' must have n = 32, as 'tensors_0' has, got 16"):
        nested(empty(32), empty(32), 16, 0.25)


def test_keyword_works_where_the_overloads_agree_on_it(path, driver):
    ops, x = cl.load(path), empty(16)
    assert ops.mixed(x, 5, 3, last=1.0) == 2
    ops.scaled(x=x)
    ops.scaled(factor=5.0, x=x)
    assert [launch.unpack("QQfiQQ")[2] for launch in driver.launches] == [2.0, 5.0]
    stub = path.with_name("ops.pyi").read_text()
    assert "def mixed(self, x: Tensor, a: int, b: int, /, last: float)" in stub
    assert "def scaled(self, x: Tensor, factor: float)" in stub


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops, x: ops.mixed(x, a=5, b=3, last=1), "'a' by keyword, because the overloads"),
        (lambda ops, x: ops.mixed(x, 5, last=1, b=3), "'b' by keyword, because the overloads"),
        (lambda ops, x: ops.scaled_into(x, x, workspace=None), "'workspace' by keyword, because"),
        (lambda ops, x: ops.scaled(y=x), "unknown keyword, 'y'"),
        (lambda ops, x: ops.scaled(x, x=x), "'x' by position and by keyword"),
        (lambda ops, x: ops.numbers(x, f=1.0), "'i' is missing"),
        (lambda ops, x: ops.scaled_into(x, other=(1, 2), more=3), "unknown keyword, 'other'"),
        (lambda ops, x: ops.chain_into(empty(5, 32), 1, x, out=x), "unknown keyword, 'out'"),
    ],
)
def test_refused_keyword_is_named_with_the_cause(path, driver, call, message):
    with pytest.raises(TypeError, match=message):
        call(cl.load(path), empty(16))


def test_bool_is_a_number(ops):
    _, i, f = ops.numbers(empty(16), True, True)
    assert (type(i), i, type(f), f) == (int, 1, float, 1.0)


def test_library_and_export_are_opened_again_from_a_pickle(path, driver):
    ops = cl.load(path)
    ops.scaled(empty(16))
    assert pickle.loads(pickle.dumps(ops.scaled))(empty(32)).shape == (32,)
    assert pickle.loads(pickle.dumps(ops)).mixed(empty(16), 5, 3, 1) == 2


def test_what_dlpack_does_not_carry_is_checked(path, driver):
    ops = cl.load(path)
    with pytest.raises(ValueError, match="lazy negation"):
        ops.scaled(gpu(torch._neg_view(torch.empty(32))))
    with pytest.raises(ValueError, match="'x' requires grad.*no_grad"):
        ops.scaled(empty(32).requires_grad_())
    immutable = type("Array", (Foreign,), {"__module__": "jax"})(torch.empty(32))
    with pytest.raises(ValueError, match="'x' may be written by a kernel, got an immutable"):
        ops.bump_into(immutable, None)
    with pytest.raises(cl.TraceError, match="of a built library cannot be traced"):
        cl.jit(lambda x: ops.scaled(x), strict=True)(empty(32))
    assert not driver.launches
    with torch.no_grad():
        assert not ops.scaled(empty(32).requires_grad_()).requires_grad


@pytest.mark.filterwarnings("error:.*plain Python")
def test_jit_function_really_calls_an_export(path, driver):
    ops = cl.load(path)
    jitted = cl.jit(lambda x: ops.scaled(x[:32]).shape)
    with plain_tensors_on_gpu():
        assert [jitted(torch.ones(n)) for n in (40, 50)] == [(32,), (32,)]
    assert len(driver.launches) == 2 and jitted.trace_count == 1


def test_threads_share_a_cold_library(ops, driver):
    def work(stream):
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream):
            for _ in range(20):
                ops.bump(Foreign(torch.empty(16 * stream)))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(2, 10)))
    assert len(driver.launches) == 160
    assert all(launch.integers[1] == 16 * launch.stream for launch in driver.launches)


def test_each_form_has_tvm_ffi_metadata(path):
    ops = tvm_ffi.load_module(str(path))

    def schema(name):
        text = ops.get_function_metadata(name)["type_schema"]
        return str(tvm_ffi.core.TypeSchema.from_json_obj(json.loads(text)))

    assert schema("tiles") == "Callable[[Tensor], Tensor]"
    assert schema("tiles_into") == "Callable[[Tensor, Tensor, Tensor | None], None]"
    assert schema("tiles_resolve").startswith("Callable[[Tensor], Map")
    assert "rows from 2 to 100" in ops.get_function_doc("tiles_into")


def test_loading_opens_no_driver_and_preload_leaves_nothing_to_load(path, run_python):
    run_python(f"""
        import fake_driver
        driver = fake_driver.load()
        import cubin_launcher as cl, torch
        from cubin_launcher.compat.tvm_ffi_api import tvm_ffi
        from fake_driver.tensors import Foreign

        for ops in (cl.load({str(path)!r}), tvm_ffi.load_module({str(path)!r})):
            assert driver.count() == 0
            ops.preload(1)
            assert driver.count("cuLibraryLoadData") > 10
            driver.reset()
            ops.chain(Foreign(torch.empty(161)[1:].view(5, 32), device=1), 3.0)
            assert driver.count("cuKernelGetFunction") == 0 and len(driver.launches) == 2
            driver.reset()
    """)


def test_another_gpu_is_refused_and_triton_is_not_needed(path, driver, run_python):
    script = f"""
        import sys
        sys.modules["triton"] = None
        import ctypes
        ctypes.CDLL({str(driver.path)!r})
        import cubin_launcher as cl, pytest

        with pytest.raises(ValueError, match="must be one of sm_90, got Fake GPU, which is sm_80"):
            cl.load({str(path)!r}).preload()
    """
    run_python(script, FAKE_CUDA_CAPABILITY="80")
