import gc
import itertools
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fake_driver
import pytest
import torch
import triton
from fake_driver.tensors import Foreign, empty
from sample_kernels import SAXPY, increment, scaled, uncompiled_wrapper
from triton.backends.compiler import GPUTarget

import cubin_launcher as cl
from cubin_launcher.compat import torch_api
from cubin_launcher.shim import callbacks

saxpy = cl.cuda_kernel(SAXPY, "saxpy")
_serials = itertools.count()


def unloaded_kernel():
    """Loaded modules are shared by content, so this one differs from every other."""
    return cl.cuda_kernel(SAXPY.replace("a *", f"{next(_serials) + 2} * a *"), "saxpy")


def arguments(device=0):
    return 1.0, empty(8, device=device), empty(8, device=device), 8


def test_import_is_light(run_python, tmp_path):
    script = """
        import sys, cubin_launcher
        print({"torch", "triton", "tvm_ffi", "numpy"} & set(sys.modules))
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert run_python(script, CUBIN_LAUNCHER_BUILD_DIR=str(tmp_path / "b")) == "set()\nFalse\n"
    assert not (tmp_path / "b").exists()


def test_compiling_for_a_named_architecture_makes_no_driver_call(run_python):
    script = """
        import os, fake_driver
        driver = fake_driver.load()
        import cubin_launcher as cl
        from sample_kernels import SAXPY, increment, scaled

        ptx = cl.cuda_kernel(SAXPY + f"// {os.getpid()}", "saxpy").compile("sm_90").path
        text = ptx.with_suffix(".ptx").read_bytes() + f"// {os.getpid()}".encode()
        cl.load_kernel(text, "saxpy", signature="float, float*, float*, int").compile("sm_90")
        cl.jit(scaled).compile("sm_90", cl.TensorSpec((8,), "float32"))
        print(driver.count())
    """
    assert run_python(script).strip() == "0"


def test_launch_with_no_usable_driver_says_so(run_python):
    script = """
        import cubin_launcher as cl
        try:
            cl.cuda_kernel("__global__ void idle() {}", "idle")[1, 1]()
        except cl.DriverError as error:
            print(error)
    """
    assert "launching needs an NVIDIA GPU" in run_python(script)


def test_warm_call_allocates_nothing(run_python):
    counter = fake_driver.build_library("mallocs", [Path(__file__).with_name("malloc_counter.cc")])
    script = """
        import fake_driver; fake_driver.load()
        import ctypes, cubin_launcher as cl, sample_kernels
        from fake_driver.tensors import empty

        fake_driver.load().lib.fake_set_recording(False)
        x, count = empty(8), ctypes.CDLL(None).malloc_count
        saxpy = cl.cuda_kernel(sample_kernels.SAXPY, "saxpy")
        scale = cl.triton_kernel(sample_kernels.scale)
        jitted = cl.jit(lambda x, n: sample_kernels.scale[(1,)](x, x, 2.0, n, 8) and None)
        for _ in range(3):
            before = count()
            for n in range(2, 200):
                saxpy[n, 8](1.0, x, x, n)
                scale[(n,)](x, x, 2.0, n, BLOCK=8)
                jitted(x, n)
            print(count() - before)
    """
    cold, _, warm = map(int, run_python(script, LD_PRELOAD=str(counter)).split())
    assert cold > 0
    assert warm == 0


def test_thread_with_no_context_cold_and_warm(driver):
    kernel, contexts = unloaded_kernel(), []

    def first_action():
        kernel[1, 8](*arguments())
        contexts.append(driver.current_context())

    for _ in range(2):
        thread = threading.Thread(target=first_action)
        thread.start()
        thread.join()
    assert len(driver.launches) == 2
    assert contexts == [None, None]
    assert driver.count("cuLibraryLoadData") == 1


def test_device_comes_from_the_tensors_and_the_context_is_kept(driver):
    jitted = cl.jit(scaled)
    with driver.new_context(0) as context:
        for device in (0, 1, 0):
            saxpy[1, 8](*arguments(device))
            with cl.stream(0):  # Otherwise the result is beside its input, which is on the CPU.
                result = jitted(empty(8, device=device))
            assert type(result) is type(empty(device=device))
            assert driver.current_context() == context
    assert [sent.device for sent in driver.launches] == [0, 0, 1, 1, 0, 0]
    assert driver.launches[0].context == context


def test_stream_is_the_frameworks_unless_one_is_chosen(driver):
    class Stream:
        def __cuda_stream__(self):
            return 0, 0x30

    foreign = Foreign(torch.empty(8))
    driver.set_torch_stream(0x10)
    saxpy[1, 8](1.0, foreign, empty(8), 8)
    saxpy[1, 8].ffi(*arguments())
    saxpy[1, 8](1.0, foreign, foreign, 8)
    with cl.stream(0x20):
        with cl.stream(Stream()):
            saxpy[1, 8].ffi(*arguments())
        saxpy[1, 8](*arguments())
    saxpy[1, 8](*arguments())
    assert [sent.stream for sent in driver.launches] == [0x10, 0x10, 0, 0x30, 0x20, 0x10]
    assert foreign.streams_asked[:2] == [0x10, 1]
    with pytest.raises(TypeError, match="integer handle"), cl.stream("main"):
        pass


@pytest.mark.parametrize(
    "call",
    [
        *("cuCtxGetCurrent", "cuCtxPushCurrent", "cuLibraryLoadData", "cuLibraryGetKernel"),
        *("cuKernelGetFunction", "cuKernelGetAttribute", "cuKernelSetCacheConfig"),
        *("cuCtxGetId", "cuKernelSetAttribute", "cuLaunchKernelEx"),
    ],
)
def test_driver_failure_is_reported_and_the_next_call_works(driver, call):
    launch = unloaded_kernel()[1, 8, 100_000]
    driver.fail_once(call)
    with pytest.raises(
        cl.DriverError, match=f"{call} failed for saxpy with CUDA_ERROR_INVALID_VALUE"
    ):
        launch(*arguments())
    assert not driver.launches
    assert driver.current_context() is None
    launch(*arguments())
    assert len(driver.launches) == 1


def test_nothing_is_launched_or_leaked_when_a_later_kernel_cannot_load(driver):
    kernel, x = unloaded_kernel(), Foreign(torch.empty(8))
    cl.jit(scaled)(x)
    jitted, before = cl.jit(lambda x: kernel[1, 8](1.0, scaled(x), x, 8)), driver.allocated_bytes
    driver.reset()
    driver.fail_once("cuLibraryLoadData", 200)
    with pytest.raises(cl.DriverError, match="too new for this driver"):
        jitted(x)
    assert not driver.launches
    assert driver.allocated_bytes == before


def test_sixteen_threads_share_a_cold_function_while_another_compiles_triton(
    driver, build_dir, caplog
):
    jitted, start = cl.jit(uncompiled_wrapper()), threading.Barrier(17)

    def work(stream):
        x = empty(100 + 16 * stream)
        start.wait()
        with cl.stream(stream):
            return [(stream, x.data_ptr(), jitted(x, 2.0).data_ptr(), len(x)) for _ in range(30)]

    def compile_plainly():
        types = {"x": "*fp32", "n": "i32", "BLOCK": "constexpr"}
        start.wait()
        sources = (triton.compiler.ASTSource(increment, types, {"BLOCK": n}) for n in (32, 64, 128))
        return [triton.compile(source, GPUTarget("cuda", 90, 32)).name for source in sources]

    with caplog.at_level(logging.DEBUG, "cubin_launcher"), ThreadPoolExecutor(17) as pool:
        bystander = pool.submit(compile_plainly)
        expected = sorted(itertools.chain(*pool.map(work, range(10, 26))))
    by_stream = sorted(driver.launches, key=lambda launch: launch.stream)
    sent = [
        (first.stream, first.integers[0], second.integers[2], second.integers[1])
        for first, second in zip(by_stream[::2], by_stream[1::2], strict=True)
    ]
    assert sorted(sent) == expected
    assert bystander.result() == ["increment"] * 3
    assert jitted.trace_count == 1
    compiled = [message for message in caplog.messages if message.startswith("compiling")]
    assert compiled == ["compiling scale for sm_90", "compiling sigmoid for sm_90"]


@pytest.mark.filterwarnings("ignore:.*keeps being traced")
def test_threads_without_the_gil_call_a_function_while_it_gains_plans(driver):
    squares = cl.jit(lambda n: len(range(n)) * n).ffi

    def work(first):
        return all(squares(n) == n * n for n in range(first, first + 10) for _ in range(200))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(0, 80, 10)))


def test_ffi_function_outlives_its_owner_and_holds_no_tensor(driver):
    function, x = cl.jit(scaled).ffi, empty(8)
    gc.collect()
    assert function(x).shape == (8,)
    jitted, alive = cl.jit(scaled), weakref.ref(x)
    jitted(x)
    del x
    assert alive() is None


def test_exit_is_clean_while_a_daemon_thread_launches(run_python):
    script = """
        import threading, time, fake_driver, cubin_launcher as cl

        driver = fake_driver.load()
        driver.lib.fake_set_recording(False)
        launch = cl.cuda_kernel("__global__ void idle() {}", "idle")[1, 1]
        launch()

        def forever():
            while True:
                launch()

        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.2)
        print(driver.count("cuLaunchKernelEx") > 1)
    """
    assert run_python(script).strip() == "True"


@pytest.mark.filterwarnings("ignore:.*keeps being traced")
def test_call_seen_before_tries_one_plan_of_many(driver, monkeypatch):
    def wrapper(x):
        torch.get_default_dtype()  # Every plan asks Python for this first, so tries can be counted.
        return len(range(len(x)))

    function, tensors = cl.jit(wrapper), [empty(size) for size in range(2, 42)]
    assert [function(x) for x in tensors * 2] == [len(x) for x in tensors * 2]
    tries = mock.Mock(wraps=torch_api.settings)
    monkeypatch.setattr(callbacks, "TORCH_FACTS", (None, None, None, tries))
    assert [function(x) for x in tensors] == [len(x) for x in tensors]
    assert tries.call_count == function.trace_count == 40


def test_remembered_variant_is_still_checked(driver):
    kernel, memory = cl.triton_kernel(increment), empty(64)
    calls = [(x, n) for x in (memory, memory[1:]) for n in (1, 16, 17)]
    for x, n in calls * 3:
        kernel[(1,)](x, n, 32)
    sent = [(launch.code, launch.params) for launch in driver.launches]
    assert sent == sent[:6] * 3
