"""Modules, their variables, what a kernel says of its resources, and configs."""

import pickle

import cuda_samples as samples
import pytest
import torch
from cuda_samples import KERNELS, VARIABLES, config
from fake_driver.tensors import empty, plain_tensors_on_gpu
from libraries import library_of, target_in, vector
from sample_kernels import SAXPY

import cubin_launcher as cl


def test_kernels_share_one_compile_and_one_loaded_image(driver, build_dir, caplog):
    caplog.set_level("DEBUG", "cubin_launcher")
    module = cl.cuda_module(VARIABLES + "__device__ int only_here;", KERNELS)
    module["put"][1, 1](5.0), module["get<2>"][1, 1](empty(1)), module["weigh"][1, 8](empty(8))
    assert [launch.symbol for launch in driver.launches] == ["_Z3putf", "_Z3getILi2EEvPf", "weigh"]
    assert caplog.text.count("compiling") == driver.count("cuLibraryLoadData") == 1
    assert module.compile("sm_90").data == module["weigh"].compile("sm_90").data


def test_variable_has_its_dtype_and_shape(driver):
    module = cl.cuda_module(VARIABLES, KERNELS)
    names = "stored", "taps", "counts::launches", "pairs", "mixed"
    assert [(x.dtype, x.shape) for x in map(module.variable, names)] == [
        *((torch.float32, ()), (torch.float32, (2, 4)), (torch.uint32, ())),
        *((torch.float16, (3, 2)), (torch.uint8, (8,))),
    ]
    copy = pickle.loads(pickle.dumps(module["put"]))._module
    assert copy.variable("taps").data_ptr() == module.variable("taps").data_ptr()


def test_variable_that_points_to_a_function_is_an_address(driver):
    source = "__device__ void f(char) {} __device__ void (*v)(char) = f; __global__ void k() {}"
    assert cl.cuda_module(source, ["k"]).variable("v").dtype == torch.int64


@pytest.mark.parametrize("use", [lambda m: m.variable("taps"), lambda m: m["put"].occupancy(32)])
def test_real_call_of_a_frozen_function_compiles_no_module(driver, use):
    known, new = (cl.cuda_module(VARIABLES, KERNELS) for _ in range(2))
    modules = [known]
    helper = cl.untraced(lambda: use(modules[-1]) is None)
    jitted = cl.jit(lambda x: helper())
    with plain_tensors_on_gpu():
        jitted(x := torch.ones(1))
        jitted.freeze()
        jitted(x)
        modules.append(new)
        with pytest.raises(cl.TraceError, match="is frozen, .* to be compiled"):
            jitted(x)


def test_wrapper_that_fills_a_variable_is_jitted_and_refused_for_a_library(driver, build_here):
    def weighed(x, taps):
        torch.from_dlpack(module.variable("taps")).copy_(taps)
        module["weigh"][1, 8](x)

    module, jitted = cl.cuda_module(VARIABLES, KERNELS), cl.jit(weighed, strict=True)
    for _ in range(2):
        driver.reset()
        jitted(empty(8), taps := empty(2, 4))
        copy, weigh = driver.launches
        assert copy.integers[:2] == [module.variable("taps").data_ptr(), taps.data_ptr()]
    assert weigh.symbol == "weigh" and jitted.trace_count == 1
    with pytest.raises(cl.TraceError, match="variable taps is used, whose memory only this"):
        build_here(library_of(weighed, vector(8), cl.TensorSpec((2, 4), "float32")))
    fresh = cl.cuda_module(VARIABLES, KERNELS)
    with pytest.raises(cl.TraceError, match="has taps, which a library's caller cannot fill"):
        build_here(library_of(lambda x: fresh["weigh"][1, 8](x), vector(8)))


def test_kernels_of_a_library_share_their_variables(driver, build_here):
    def wrapper(x, value):
        module["put"][1, 1](value), module["get<2>"][1, 1](x)

    source = VARIABLES.replace("taps[2][4]", "taps[2][4] = {1}")
    module = cl.cuda_module(source, KERNELS)
    build_here(library_of(wrapper, vector(1), float)).f(empty(1), 2.0)
    assert len(driver.launches) == 2 and driver.count("cuLibraryLoadData") == 1


def test_lone_kernels_warn_of_variables_that_stay_zero():
    with pytest.warns(UserWarning, match="weigh has its own copy of taps.* cl.cuda_module"):
        cl.cuda_kernel(VARIABLES, "weigh").compile("sm_90")
    with pytest.warns(UserWarning, match="put has its own copy of .*stored"):
        cl.cuda_kernel(VARIABLES, "put").compile("sm_90")


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: cl.cuda_module(VARIABLES, "put"), TypeError, "'names' must be a list"),
        (lambda: cl.cuda_module(VARIABLES, []), ValueError, "at least one kernel"),
        (lambda: cl.cuda_module(VARIABLES, KERNELS)["get"], KeyError, r"'weigh'\], got 'get'"),
        (lambda: cl.cuda_module(VARIABLES, KERNELS).variable("tap"), KeyError, "'taps'.*'tap'"),
        (lambda: cl.cuda_module(VARIABLES, KERNELS, strided=["z"]), ValueError, r"got \['z'\]"),
        (lambda: cl.cuda_module(VARIABLES, ["put", "get"]).compile(), cl.CompileError, "^'get' "),
        (lambda: cl.cuda_kernel(SAXPY, "saxpy", compiler="gcc"), ValueError, "'nvrtc' or 'nvcc'"),
        (lambda: cl.cuda_kernel(SAXPY, "saxpy", key=["n"]), ValueError, "needs 'configs'"),
        (lambda: cl.cuda_kernel(SAXPY, "saxpy", configs=[64]), TypeError, "list of dicts"),
        (lambda: cl.cuda_kernel(SAXPY, "saxpy", configs=[{}], key=["m"]), ValueError, r"\['m'\]"),
        (lambda: cl.cuda_kernel(SAXPY, "saxpy").occupancy(0), ValueError, "at least one thread"),
    ],
)
def test_bad_use_is_refused(driver, use, error, message):
    with pytest.raises(error, match=message):
        use()


def test_resources_and_occupancy_inside_a_wrapper(driver, build_here):
    source = """
    __global__ void __launch_bounds__(512) k(float* x, int n) {
      __shared__ float tile[10000];
      volatile float own[64];
      own[n] = tile[n] = x[0];
      __syncthreads();
      x[0] = tile[n + 1] + own[n + 1];
    }"""
    kernel = cl.cuda_kernel(source, "k")
    told = kernel.shared_size_bytes, kernel.local_size_bytes, kernel.max_threads_per_block
    assert told == (40000, 256, 512) and 0 < kernel.num_regs <= 32
    fitting = [kernel.occupancy(*each) for each in [(32,), (512,), (1024,), ((8, 8), 80_000)]]
    assert fitting == [5, 4, 0, 1]

    def wrapper(x):
        kernel[kernel.occupancy(64), kernel.max_threads_per_block](x, len(x))

    cl.jit(wrapper, strict=True)(empty(4)), build_here(library_of(wrapper, vector(4))).f(empty(4))
    assert [(each.grid[0], each.block[0]) for each in driver.launches] == [(5, 512)] * 2


def test_dependent_launch(driver):
    kernel = cl.cuda_kernel(SAXPY, "saxpy", dependent=True)
    pickle.loads(pickle.dumps(kernel))[1, 1](2.0, x := empty(1), x, 1)
    assert driver.launches[0].attributes == {"dependent": 1}
    with pytest.raises(ValueError, match="dependent launches need sm_90, got sm_80"):
        cl.jit(lambda x: kernel[1, 1](2.0, x, x, 1)).compile("sm_80", vector(1))


@pytest.mark.parametrize("route", ["direct", "jit", "library"])
def test_first_config_that_fits_is_taken_where_nothing_can_be_timed(
    driver, build_here, tmp_path, route
):
    double = samples.tuned_scale(*samples.UNFIT, config(items=4, block=32), config())
    with pytest.warns(UserWarning, match="tun"):
        if route == "library":
            double = build_here(library_of(double, vector(cl.Dim("n", max=1000)))).f
            assert "scale<ITEMS>" in target_in(tmp_path)["autotuned"]
        (cl.jit(double) if route == "jit" else double)(empty(1000))
    (sent,) = driver.launches
    assert (sent.symbol, sent.grid[0], sent.block[0]) == ("_Z5scaleILi4EEvPfi", 8, 32)


def test_tuned_kernel_is_pickled_and_takes_structs(driver):
    kernel = cl.cuda_kernel(samples.STRUCTS, "affine", configs=[{"BLOCK": 32}])
    kernel, x = pickle.loads(pickle.dumps(kernel)), empty(4)
    for form in ("dataclass", "ctypes", "numpy"):
        kernel[lambda meta: (1, meta["BLOCK"])](samples.FORMS[form](x, x, 4, 2.0))
    assert len({(each.block, *each.params) for each in driver.launches}) == 1
    assert len(driver.launches) == 3 and driver.launches[0].block == (32, 1, 1)
