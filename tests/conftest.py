"""One process has one libcuda.so.1: the fake by default, and the real one with --gpu."""

import importlib
import os
import subprocess
import sys
import textwrap

import fake_driver
import pytest
from cxx_host import package_dir
from processes import ROOT, environment_with

import cubin_launcher as cl

GPU_TESTS = ROOT / "tests" / "gpu"

# `make sanitize` preloads a sanitizer, which scripts need too, and compilers do not.
PRELOADED = (
    {"LD_PRELOAD": os.environ.pop("LD_PRELOAD")} if "-fsanitize" in os.getenv("CXX", "") else {}
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu, on the real driver")
    parser.addoption("--mutations", type=int, default=300, help="for each reader of files")
    parser.addoption("--state-calls", type=int, default=4000, help="of wrappers with state")
    parser.addoption("--mutation-seed", type=int, default=0)


def pytest_configure(config):
    os.environ.setdefault("CUBIN_LAUNCHER_BUILD_DIR", str(ROOT / "build"))
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The tests are parallel already.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if config.getoption("--gpu"):
        # Inductor would otherwise switch the assembler in whichever worker first runs it.
        ptxas = package_dir("triton") / "backends/nvidia/bin/ptxas"
        os.environ.setdefault("TRITON_PTXAS_PATH", str(ptxas))
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["JAX_PLATFORMS"], os.environ["JAX_NUM_CPU_DEVICES"] = "cpu", "2"
        fake_driver.load()  # Before torch, whose import would load the real one.
        importlib.import_module("fake_driver.tensors")  # Before the shim first sees a tensor.
    from cubin_launcher.shim import loader

    loader.native()  # Before any worker starts, and before any test moves the build directory.


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        return (GPU_TESTS in collection_path.parents) != config.getoption("--gpu") or None
    return None


@pytest.fixture
def driver(monkeypatch):
    from fake_driver import tensors

    tensors.stand_in_for_torch_cuda(monkeypatch)
    fake_driver.load().reset()
    return fake_driver.load()


@pytest.fixture
def on_gpu(driver):
    """The driver, with torch's own tensors counting as on its GPU."""
    from fake_driver.tensors import plain_tensors_on_gpu

    with plain_tensors_on_gpu():
        yield driver


@pytest.fixture
def build_dir(tmp_path):
    cl.set_build_dir(tmp_path / "build")
    yield tmp_path / "build"
    cl.set_build_dir(None)


@pytest.fixture
def build_here(tmp_path):
    """Builds a library without the seconds that a fresh process takes, and loads it."""
    from libraries import build_in_this_process

    return lambda library, **options: cl.load(build_in_this_process(library, tmp_path, **options))


@pytest.fixture
def run_python(tmp_path):
    """Runs a script in a new process, and returns what it printed."""

    def run(script, **environment):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(script))
        done = subprocess.run(
            [sys.executable, path],
            env=environment_with(**PRELOADED | environment),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
