"""What the tests of libraries share."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

from cxx_host import CUDA_INCLUDE_DIR
from processes import ROOT, environment_with

import cubin_launcher as cl
from cubin_launcher.library.build import worker, worker_pool


def vector(size, dtype="float32"):
    return cl.TensorSpec((size,), dtype)


def library_of(wrapper, *args, **kwargs):
    library = cl.Library("ops")
    library.add("f", wrapper, *args, **kwargs)
    return library


@contextlib.contextmanager
def workers_in_this_process():
    def run_workers(name, jobs, on_tuned):
        return [worker._build(job, lambda *_: None) for job in jobs]

    with contextlib.ExitStack() as stack:
        stack.callback(cl.set_build_dir, None)
        stack.enter_context(mock.patch.object(worker_pool, "run_workers", run_workers))
        yield


def build_in_this_process(library, folder, arch="sm_90", **options):
    with workers_in_this_process():
        return library.build(folder, arch, **options)


def manifest_in(folder):
    return json.loads((folder / "ops" / "manifest.json").read_text())


def target_in(folder, arch="sm_90"):
    return manifest_in(folder)["exports"]["f"]["overloads"][0]["targets"][arch]


def command_line(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "cubin_launcher", *map(str, arguments)],
        env=environment_with(**environment),
        capture_output=True,
        text=True,
    )


def cmake(*arguments):
    program = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    subprocess.run([program, *arguments], check=True)


def build_cpp_example(folder, *definitions):
    """As its CMakeLists.txt says. Returns the folder of the programs, and the library."""
    example = ROOT / "examples" / "cpp_host"
    done = command_line("build", example / "ops.py", "--arch", "sm_90", "--out", folder)
    assert done.returncode == 0, done.stderr
    options = [f"-DCMAKE_PREFIX_PATH={folder / 'ops'}", f"-DCUDA_INCLUDE_DIR={CUDA_INCLUDE_DIR}"]
    options += ["-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror", *definitions]
    cmake("-S", example, "-B", folder / "host", *options)
    cmake("--build", folder / "host", "-j2")
    return folder / "host", Path(done.stdout.strip())
