"""Threads, contexts, collection, fork and exit, on every route."""

import gc
import subprocess
import threading
from pathlib import Path

import fake_driver
import pytest
import routes
import sample_kernels
from cxx_host import compile_host
from routes import foreign

import cubin_launcher as cl
from cubin_launcher.compat.tvm_ffi_api import tvm_ffi


@pytest.mark.parametrize("route", routes.ROUTES)
def test_new_thread_launches_and_is_left_with_no_context(driver, route):
    launch, contexts = routes.wrappers(route).triton_grid, []

    def first_action():
        launch(foreign(8), 1, 1, 1)
        contexts.append(driver.current_context())

    for _ in ("cold", "warm"):
        thread = threading.Thread(target=first_action)
        thread.start()
        thread.join()
    assert (len(driver.launches), contexts) == (2, [None, None])


@pytest.mark.parametrize("route", routes.ROUTES)
def test_contexts_a_b_a_and_tensors_on_another_device(driver, route):
    launch = routes.wrappers(route).shared

    def launch_on_both(context):
        for device in (0, 1):
            launch(foreign(8, device=device), 100_000)  # Each device must allow this much.
            assert driver.current_context() == context

    with driver.new_context(0) as a:
        launch_on_both(a)
        with driver.new_context(0) as b:
            launch_on_both(b)
        launch_on_both(a)
    assert [sent.device for sent in driver.launches] == [0, 1] * 3
    assert [sent.context for sent in driver.launches[::2]] == [a, b, a]


@pytest.mark.parametrize(
    "make",
    [
        lambda: cl.cuda_kernel("__global__ void k(float* x) {}", "k")[1, 1],
        lambda: cl.cuda_kernel("__global__ void k(float* x) {}", "k")[1, 1].ffi,
        lambda: cl.jit(lambda x: routes.roomy(x)),
        lambda: cl.jit(lambda x: routes.roomy(x)).ffi,
        lambda: cl.load(routes.library_path()).roomy,
        lambda: cl.load(routes.library_path()).roomy.ffi,
        lambda: tvm_ffi.load_module(str(routes.library_path())).roomy,
    ],
    ids=["direct", "direct.ffi", "jit", "jit.ffi", "library", "library.ffi", "bare"],
)
def test_callable_alone_keeps_what_it_needs(driver, make):
    function = make()
    for _ in ("cold", "warm"):
        gc.collect()
        function(foreign(8))
    assert len(driver.launches) == 2


def test_triton_launch_outlives_its_kernel(driver):
    launch = cl.triton_kernel(sample_kernels.increment)[(1,)]
    gc.collect()
    launch(foreign(8), 8, 8)
    assert len(driver.launches) == 1


def test_exit_after_a_fault_makes_no_driver_call(run_python):
    script = f"""
        import fake_driver
        driver = fake_driver.load()
        import cubin_launcher as cl, routes

        x, ops = routes.foreign(8), cl.load({str(routes.library_path())!r})
        jitted = cl.jit(routes.roomy, graphs=True)
        kept = [f(x) for f in (jitted, jitted.ffi, ops.roomy) for _ in range(40)]
        assert driver.launches[79].graph
        driver.fail_once("cuLaunchKernelEx", 700)
        try:
            ops.roomy(x)
        except cl.DriverError as error:
            print(error)
        driver.lib.fake_close()
    """
    assert "an earlier kernel faulted" in run_python(script)


def test_cpp_host_exits_after_a_fault_with_no_driver_call(tmp_path, driver):
    (tmp_path / "libcuda.so.1").symlink_to(driver.path)
    source = Path(__file__).with_name("exiting_host.cc")
    host = compile_host(source, tmp_path / "host", "-O0", "-pthread", f"-L{tmp_path}")
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_CUDA_LOG": str(tmp_path / "log")}
    command = [host, routes.library_path()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "cuLaunchKernelEx failed for take_tensors with CUDA_ERROR_ILLEGAL_ADDRESS" in done.stdout
    (sent,) = fake_driver.read_launches((tmp_path / "log").read_text())
    assert sent.device == 1


def test_child_launches_what_its_parent_compiled_and_loaded(run_python):
    script = f"""
        import os, fake_driver
        driver = fake_driver.load()
        import cubin_launcher as cl, routes
        from cubin_launcher.compat.tvm_ffi_api import tvm_ffi

        kernel = cl.cuda_kernel("__global__ void k(float* x) {{}}", "k")
        loaded = cl.load_kernel(kernel.compile("sm_90").path, "k", signature="float*")
        jitted = cl.jit(routes.roomy)
        jitted.compile("sm_90", cl.TensorSpec((8,), "float32"))
        path = {str(routes.library_path())!r}
        exports = cl.load(path).roomy, tvm_ffi.load_module(path).roomy
        print(driver.count(), flush=True)
        if os.fork() == 0:
            for function in (kernel[1, 1], loaded[1, 1], jitted, *exports):
                function(routes.foreign(8))
            print(len(driver.launches), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script).split() == ["0", "5"]
