"""A driver that is missing or fails: what is said, and that nothing is left behind."""

import shutil

import pytest
import routes
import sample_kernels
from fake_driver.tensors import empty
from routes import foreign

import cubin_launcher as cl
from cubin_launcher.compat.tvm_ffi_api import tvm_ffi

# In the order in which a process's first call makes them, from another device's context.
FIRST_CALLS = (
    *("cuInit", "cuDriverGetVersion", "cuDeviceGet", "cuDeviceGetAttribute", "cuDeviceGetName"),
    *("cuCtxGetCurrent", "cuCtxGetId", "cuCtxGetDevice", "cuDevicePrimaryCtxRetain"),
    *("cuCtxPushCurrent", "cuLibraryLoadData", "cuLibraryGetKernel", "cuKernelGetFunction"),
    *("cuKernelGetAttribute", "cuKernelSetCacheConfig", "cuKernelSetAttribute"),
    *("cuMemAllocAsync", "cuLaunchKernelEx"),
)


@pytest.fixture
def cold_library(tmp_path, driver):
    """A copy of a library has a runtime of its own, which has not yet opened the driver."""
    ops = tvm_ffi.load_module(str(shutil.copy(routes.library_path(), tmp_path)))
    driver.reset()
    return ops


def check_failure(driver, call, function, x, subject):
    driver.reset()
    before = driver.current_context(), driver.allocated_bytes
    driver.fail_once(call, 2)
    message = rf"{call} failed for ({subject}) with CUDA_ERROR_OUT_OF_MEMORY \(2\); free GPU memory"
    with pytest.raises(cl.DriverError, match=message):
        function(x)
    assert not driver.launches
    assert (driver.current_context(), driver.allocated_bytes) == before


def check_each_first_call(driver, roomy):
    with driver.new_context(1):
        for call in FIRST_CALLS:
            check_failure(driver, call, roomy, foreign(8), "roomy|take_tensors")
        roomy(foreign(8))
    assert len(driver.launches) == 1


def test_each_call_of_a_librarys_first_launch_may_fail(cold_library, driver):
    check_each_first_call(driver, cold_library.roomy)


def test_each_call_of_a_processs_first_launch_may_fail(run_python):
    script = """
        import fake_driver
        driver = fake_driver.load()
        import routes, test_driver_faults

        test_driver_faults.check_each_first_call(driver, routes.wrappers("jit").roomy)
        print(driver.launches[0].symbol)
    """
    assert "take_tensors" in run_python(script)


@pytest.mark.parametrize("route", routes.ROUTES[1:])
@pytest.mark.parametrize(
    ("call", "name", "shape", "subject"),
    [
        ("cuMemAllocAsync", "roomy", (8,), "roomy"),
        ("cuLaunchKernelEx", "roomy", (8,), "take_tensors"),
        ("cuMemsetD8Async", "cleared", (8,), "cleared"),
        ("cuTensorMapEncodeTiled", "described", (16, 32), "copy_tiles"),
    ],
)
def test_failure_in_a_warm_call_frees_its_memory(driver, route, call, name, shape, subject):
    function = getattr(routes.wrappers(route), name)
    function(x := foreign(*shape))
    check_failure(driver, call, function, x, subject)
    function(x)
    assert len(driver.launches) == 1


def test_failure_to_restore_the_context_is_reported(driver):
    roomy, before = routes.wrappers("jit").roomy, driver.allocated_bytes
    driver.fail_once("cuCtxPopCurrent")
    with pytest.raises(cl.DriverError, match="cuCtxPopCurrent failed for roomy"):
        roomy(foreign(8))
    assert driver.allocated_bytes == before


def test_failure_to_free_a_result_does_not_end_the_process(driver):
    roomy = routes.wrappers("jit").roomy
    result = roomy(foreign(8))
    driver.fail_once("cuMemFreeAsync", 700)
    del result
    assert driver.count("cuMemFreeAsync") == 1
    assert roomy(foreign(8)).shape == (8,)


@pytest.mark.parametrize("call", ["cuStreamIsCapturing", "cuGraphKernelNodeSetAttribute"])
def test_failure_on_the_way_to_a_graph_with_attributes_leaks_no_graph(driver, call):
    kernel = cl.cuda_kernel(sample_kernels.SAXPY, "saxpy", cooperative=True)
    function, x = cl.jit(lambda x: kernel[1, 8](1.0, x, x, 8), graphs=True), empty(8)
    before = driver.lib.fake_live_graphs()
    driver.fail_once(call)
    with driver.new_context(0), pytest.raises(cl.DriverError, match=f"{call} failed for "):
        for _ in range(100):
            function(x)
    assert driver.lib.fake_live_graphs() == before


@pytest.mark.parametrize(
    ("call", "error", "remedy"),
    [
        ("cuInit", 100, "launching needs an NVIDIA GPU"),
        ("cuInit", 34, "this libcuda.so.1 is the toolkit's stub"),
        ("cuInit", 803, "libcuda.so.1 does not match the kernel module; reboot"),
        ("cuInit", 3, "a process cannot use CUDA after a fork"),
        ("cuLibraryLoadData", 200, "the CUBIN is damaged or too new for this driver; update"),
        ("cuKernelGetFunction", 200, "the CUBIN is damaged or too new for this driver; update"),
        ("cuKernelGetFunction", 209, "the CUBIN is for another GPU; compile"),
        ("cuLaunchKernelEx", 700, "an earlier kernel faulted"),
        ("cuLaunchKernelEx", 998, "see this error in the CUDA driver API reference"),
    ],
)
def test_each_cause_has_its_remedy(cold_library, driver, call, error, remedy):
    driver.fail_once(call, error)
    message = rf"{call} failed for (roomy|take_tensors) with .* \({error}\); {remedy}"
    with pytest.raises(cl.DriverError, match=message):
        cold_library.roomy(foreign(8))


def test_with_no_driver_each_route_names_its_function(run_python):
    script = f"""
        import cubin_launcher as cl, pytest
        from cubin_launcher.compat.tvm_ffi_api import tvm_ffi
        from cubin_launcher.shim.loader import native
        from cubin_launcher import dtypes

        x = native().ffi.tensor_at((8,), (1,), dtypes.BY_NAME["float32"].packed, 4096, 0)
        path = {str(routes.library_path())!r}
        for function in (
            cl.cuda_kernel("__global__ void roomy(float* x) {{}}", "roomy")[1, 1],
            cl.load(path).roomy,
            tvm_ffi.load_module(path).roomy,
        ):
            with pytest.raises(cl.DriverError) as raised:
                function(x)
            print(raised.value)
    """
    errors = run_python(script).splitlines()
    assert len(errors) == 3
    assert all("for roomy" in error and "needs an NVIDIA GPU" in error for error in errors)
