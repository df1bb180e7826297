"""Ctrl-C, wherever it lands, leaves the process and the build directory usable."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from fake_driver.tensors import empty
from libraries import command_line
from processes import environment_with

import cubin_launcher as cl
from cubin_launcher import disk_cache


def test_interrupt_at_any_call_of_a_first_call(run_python):
    script = """
        import fake_driver; driver = fake_driver.load()
        import functools, itertools, math, signal, sys, torch, triton
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import cubin_launcher as cl
        from fake_driver.tensors import empty, plain_tensors_on_gpu
        from sample_kernels import scaled, sigmoid

        def wrapper(x):
            factor = functools.cache(math.sqrt)(4)  # Takes the hooks off, in mid-trace.
            with torch.no_grad():
                return sigmoid(scaled(x, factor * math.sqrt(len(x))))

        def state():
            hooked = dict(vars(triton.JITFunction)), dict(vars(torch.cuda))
            modes = torch._C._len_torch_function_stack(), torch.is_grad_enabled()
            return hooked, modes, sys.getprofile(), signal.getsignal(signal.SIGINT)

        def call(jitted, stop):
            calls = itertools.count()

            def interrupt(*_):
                if next(calls) == stop:
                    signal.raise_signal(signal.SIGINT)

            sys.settrace(interrupt)
            try:
                jitted(x)
            finally:
                sys.settrace(None)
            return next(calls)

        with plain_tensors_on_gpu():
            x = torch.ones(64)
            _, total = (call(cl.jit(wrapper), None) for _ in range(2))
            before, stops, interrupted = state(), range(1, total, total // 150), 0
            for stop in stops:
                jitted = cl.jit(wrapper)
                try:
                    call(jitted, stop)
                except KeyboardInterrupt:
                    interrupted += 1
                assert state() == before, stop
                driver.reset()
                y = jitted(x)
                first, second = driver.launches
                assert first.unpack("QQfiQQ")[2:4] == [16.0, 64]
                assert second.integers[2] == y.data_ptr()
        print(interrupted / len(stops))
    """
    assert float(run_python(script)) > 0.9  # Python drops one that lands in a finalizer.


def test_interrupt_stops_a_wrapper_that_is_called_while_a_context_is_entered(driver):
    reached = []

    @contextlib.contextmanager
    def warmed_up():
        cl.jit(lambda x: (signal.raise_signal(signal.SIGINT), reached.append(x.ndim)))(empty(1))
        yield

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), warmed_up():
        pass
    signal.signal(signal.SIGINT, previous)
    assert not reached


DEFINITIONS = """
import os, pathlib, time
import cubin_launcher as cl
from sample_kernels import scaled

def slow(x):
    if marker := os.environ.get("MARKER"):
        pathlib.Path(marker).write_text(str(os.getpid()))
        time.sleep(600)
    return scaled(x)

library = cl.Library("ops")
library.add("slow", slow, cl.TensorSpec((16,), "float32"))
"""


def test_interrupted_build_ends_its_worker_and_the_next_one_succeeds(driver, tmp_path):
    (file := tmp_path / "ops.py").write_text(DEFINITIONS)
    arguments, marker = ["build", file, "--arch", "sm_90", "--out", tmp_path], tmp_path / "marker"
    build = subprocess.Popen(
        [sys.executable, "-m", "cubin_launcher", *arguments],
        env=environment_with(MARKER=str(marker)),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while build.poll() is None and not (marker.exists() and marker.read_text()):
        time.sleep(0.1)
    os.killpg(build.pid, signal.SIGINT)  # As a terminal does.
    assert build.wait() == 130
    assert not os.path.exists(f"/proc/{marker.read_text()}")
    assert not (tmp_path / "ops").exists()

    assert command_line(*arguments).returncode == 0
    cl.load(tmp_path / "ops").slow(empty(16))
    assert len(driver.launches) == 1


def test_interrupt_between_the_files_of_an_entry_leaves_no_entry(build_dir, monkeypatch):
    def interrupt_the_last(path, target):
        if target.suffix == ".json":
            raise KeyboardInterrupt
        os.replace(path, target)

    kernel = cl.cuda_kernel("__global__ void idle() {}", "idle")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(build_dir), "replace", interrupt_the_last)
        kernel.compile("sm_90")
    assert not [*filter(disk_cache.is_draft, build_dir.rglob("*")), *build_dir.rglob("*.json")]
    cubin = kernel.compile("sm_90")
    assert cubin.path.read_bytes() == cubin.data
