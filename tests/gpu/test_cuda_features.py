"""Modules, structs, tables, tensor maps, linking, nvcc, occupancy and configs compute rightly."""

import functools
import itertools
import json

import cuda_samples as samples
import pytest
import torch
import triton
from cuda import pathfinder
from cuda.bindings import driver as cuda
from cuda_samples import KERNELS, VARIABLES, config
from libraries import library_of, vector
from sample_kernels import block_configs, blocks_for, scale

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("error:.*plain Python", "error:.*cannot be tuned")
SIZE = cl.Dim("n", min=2, max=64)
ROUTES = ["direct", "jit", "graphs", "library"]
SIZES = [5, *[33] * 40, 64]  # A graph is made after 32 calls.


@pytest.fixture
def routed(route, build_here):
    def convert(wrapper, *specs):
        if route == "library":
            return build_here(library_of(wrapper, *specs)).f
        jit = functools.partial(cl.jit, strict=True, graphs=route == "graphs")
        return wrapper if route == "direct" else jit(wrapper)

    return convert


def integers(*shape):
    return torch.randint(100, shape, device="cuda").float()


@pytest.mark.parametrize("route", ROUTES)
def test_structs(routed, route):
    for form in ["ctypes_by_field"] if route == "library" else samples.FORMS:
        function = routed(samples.affine_with(form), vector(SIZE), float)
        for turn, n in enumerate(SIZES):
            assert torch.equal(function(x := integers(n), turn / 2), turn / 2 * x + n), form


def test_struct_of_addresses_alone_is_launched_on_torchs_current_stream():
    x, y = integers(2, 33)
    params = samples.FORMS["ctypes"](x, y, 33, 2.0)
    samples.affine[1, 64](params)
    y.zero_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        samples.affine[1, 64](params)
    assert not y.any()
    graph.replay()
    assert torch.equal(y, 2 * x + 33)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("wrapper", [samples.sum_of_list, samples.sum_of_table])
def test_tables_that_are_read(routed, wrapper):
    function = routed(wrapper, vector(SIZE), vector(SIZE))
    for x, y in (integers(2, n) for n in SIZES):
        assert torch.equal(function(x, y), 2 * x + 2 * y)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("wrapper", [samples.bump_through_table, samples.bump_in_array])
def test_tables_and_arrays_that_are_written(routed, wrapper):
    function = routed(wrapper, vector(SIZE), vector(SIZE))
    for n in SIZES:
        function(x := torch.zeros(n, device="cuda"), y := torch.zeros(n, device="cuda"))
        assert (x.tolist(), y.tolist()) == ([1] * n, [0] + [1] * (n - 1))


@pytest.mark.parametrize("route", ROUTES)
def test_tensor_maps(routed):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("tensor maps need sm_90")
    function = routed(samples.padded_twice, cl.TensorSpec((SIZE, 24), "float32"))
    for x in (integers(n, 24) for n in SIZES):
        for result, fill in zip(function(x), (0.0, torch.nan), strict=True):
            expected = torch.nn.functional.pad(x, (0, 8, 0, -len(x) % 8), value=fill)
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("route", ROUTES)
def test_kernels_share_a_variable(routed):
    def wrapper(x, value):
        module["put"][1, 1](value), module["get<2>"][1, 1](x)

    module = cl.cuda_module(VARIABLES.replace("taps[2][4]", "taps[2][4] = {1}"), KERNELS)
    function, x = routed(wrapper, vector(1), float), integers(1)
    for value in map(float, range(40)):
        function(x, value)
        assert x.item() == 2 * value


@pytest.mark.parametrize("route", ROUTES[:3])
def test_wrapper_fills_a_constant(routed):
    def weighed(x, taps):
        torch.from_dlpack(module.variable("taps")).copy_(taps)
        module["weigh"][1, 8](x)

    module, function = cl.cuda_module(VARIABLES, KERNELS), routed(weighed)
    given = [(integers(8), integers(2, 4)) for _ in range(50)]
    expected = [x * taps.flatten() for x, taps in given]
    for x, taps in given:
        function(x, taps)
    assert all(torch.equal(x, own) for (x, _), own in zip(given, expected, strict=True))


def test_initialised_static_and_managed_variables():
    source = """
    __device__ int given[3] = {1, 2, 3};
    static __device__ double own;
    __managed__ short managed;
    __global__ void k() { own += given[2], managed += 2; }
    """
    module = cl.cuda_module(source, ["k"])
    module["k"][1, 1]()
    names = "given", "own", "managed"
    assert [module.variable(name).tolist() for name in names] == [[1, 2, 3], 3.0, 2]


def test_tuning_does_not_repeat_a_write_to_a_variable():
    def wrapper(x):
        module["put"][1, 1](1.0)
        tuned[blocks_for(len(x))](x, x, 2.0, len(x))

    module = cl.cuda_module(VARIABLES + "__device__ int only_here;", KERNELS)
    tuned, x = triton.autotune(block_configs(64, 128), key=["n"])(scale), torch.ones(9).cuda()
    cl.jit(wrapper)(x)
    assert module.variable("counts::launches").item() == 1 and (x == 2).all()


@pytest.mark.parametrize("route", ROUTES[:3])
def test_fastest_config_wins_and_the_update_is_made_once(routed, caplog):
    caplog.set_level("INFO", "cubin_launcher")
    double = routed(samples.tuned_scale(config(delay=200), *samples.UNFIT, config(items=4)))
    for n in (1000, 1000, 77):
        double(x := torch.ones(n, device="cuda"))
        assert (x == 2).all()
    assert caplog.text.count("tuned scale<ITEMS>") == caplog.text.count("ITEMS: 4,") == 2


def test_library_is_tuned_and_keeps_a_record(tmp_path):
    double = samples.tuned_scale(config(delay=200), config(items=4))
    library = library_of(double, vector(cl.Dim("n", max=1000)))
    cl.load(library.build(tmp_path)).f(x := torch.ones(99, device="cuda"))
    assert (x == 2).all()
    (winner,) = json.loads((tmp_path / "ops.tuning.json").read_text())["tuned"]
    assert (winner["kernel"], winner["config"]) == ("scale<ITEMS>", config(items=4))


def test_dependent_launch_waits_for_what_it_reads():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launches need sm_90")
    source = """
    __global__ void step(int* x) {
      asm volatile("griddepcontrol.launch_dependents;");
      asm volatile("griddepcontrol.wait;" ::: "memory");
      x[threadIdx.x] += 1;
    }"""
    kernel = cl.cuda_kernel(source, "step", dependent=True)
    x = torch.zeros(32, dtype=torch.int32, device="cuda")
    cl.jit(lambda x: [kernel[1, 32](x) for _ in range(100)])(x)
    assert (x == 100).all()


needs_nvcc = pytest.mark.skipif(not pathfinder.find_nvidia_binary_utility("nvcc"), reason="no nvcc")


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
def test_dynamic_parallelism(compiler):
    kernel = cl.cuda_kernel(samples.NESTED, "root", options=["-rdc=true"], compiler=compiler)
    kernel[1, 1](x := torch.zeros(5, dtype=torch.int32, device="cuda"))
    assert x.tolist() == [7, 7, 7, 7, 0]


@needs_nvcc
def test_file_with_host_code_and_thrust():
    names = ["square<float>", "fill"]
    module = cl.cuda_module(samples.HOST_CODE, names, options=["-DVALUE=3"], compiler="nvcc")
    z = torch.tensor([1 + 2j, 3j], device="cuda")
    module["square<float>"][1, 2](z), module["fill"][1, 2](x := integers(2))
    assert z.tolist() == [-3 + 4j, -9] and x.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("bounds", "live", "shared", "barrier"),
    [("", 2, 1, 0), ("__launch_bounds__(320)", 60, 3000, 0), ("", 200, 1, 0), ("", 2, 1, 9)],
)
def test_resources_and_occupancy_are_the_drivers(bounds, live, shared, barrier):
    source = f"""
    __global__ void {bounds} k(volatile float* x, int n) {{
      __shared__ float tile[{shared}];
      volatile float own[{live}];
      float held[{live}];
      #pragma unroll
      for (int i = 0; i < {live}; ++i) held[i] = x[i];
      tile[n] = own[n] = x[n];
      asm volatile("bar.sync {barrier};" ::: "memory");
      #pragma unroll
      for (int i = 0; i < {live}; ++i) x[i] = held[i] + tile[n / 2] + own[n / 2];
    }}"""
    kernel, _ = cl.cuda_kernel(source, "k"), integers(1)
    cubin = kernel.compile()
    function = cuda.cuModuleGetFunction(
        cuda.cuModuleLoadData(cubin.data)[1], cubin.symbol.encode()
    )[1]
    for name in ("num_regs", "shared_size_bytes", "local_size_bytes", "max_threads_per_block"):
        attribute = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name.upper()}")
        assert getattr(kernel, name) == cuda.cuFuncGetAttribute(attribute, function)[1], name
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    cuda.cuFuncSetAttribute(function, limit, 80_000)
    for block, size in itertools.product(
        range(1, kernel.max_threads_per_block, 31), (0, 6300, 30_001, 80_000)
    ):
        expected = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, block, size)[1]
        assert kernel.occupancy(block, size) == expected, (block, size)
