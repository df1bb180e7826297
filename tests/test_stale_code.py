"""Whatever changes the machine code changes its key. test_compile.py has NVRTC's inputs."""

import shutil

import pytest
import triton
from fake_driver.tensors import empty
from kernels import SAXPY, scale
from libraries import build_in_this_process, library_of, vector

import cubin_launcher as cl
from cubin_launcher.kernels import nvrtc, prebuilt
from cubin_launcher.runtime import build


def test_tritons_options_architecture_and_version_each_change_the_key(monkeypatch):
    def path(arch="sm_90", **options):
        x = vector(16)
        return cl.triton_kernel(scale).compile(arch, x, x, 2.0, 16, 16, **options).path

    paths = [path(), path("sm_80"), path(num_warps=2), path(enable_fp_fusion=False)]
    assert path() == paths[0]
    with monkeypatch.context() as patch:
        patch.setenv("DISABLE_LLVM_OPT", "1")
        paths.append(path())
    monkeypatch.setattr(triton.runtime.cache, "triton_key", lambda: "another version")
    paths.append(path())
    assert len(set(paths)) == len(paths)


def test_versions_of_nvrtc_and_of_the_ptx_linker_change_the_key(monkeypatch):
    def paths():
        compiled = cl.cuda_kernel(SAXPY, "saxpy").compile("sm_90").path
        signature = "float, float*, float*, int"
        loaded = cl.load_kernel(compiled.with_suffix(".ptx"), "saxpy", signature=signature)
        return {compiled, loaded.compile("sm_90").path}

    before, (major, minor) = paths(), nvrtc.version()
    monkeypatch.setattr(nvrtc, "_toolkit_key", nvrtc._toolkit_key.__wrapped__)
    assert paths() == before
    monkeypatch.setattr(nvrtc, "version", lambda: (major, minor + 0.5))
    monkeypatch.setattr(prebuilt, "_linker_version", lambda: ["another version"])
    assert not paths() & before


def test_header_flag_compiler_and_tvm_ffi_each_change_the_runtimes_key(tmp_path, monkeypatch):
    def path():
        return build._entry("runtime", build._RUNTIME_FOLDERS).path(".o")

    paths, sources = [path()], shutil.copytree(build.source_dir(), tmp_path / "csrc")
    monkeypatch.setattr(build, "source_dir", lambda: sources)
    assert path() == paths[0]
    for change in (
        lambda: (sources / "library/archive.h").write_text("// changed"),
        lambda: monkeypatch.setattr(build, "_FLAGS", ["-O0"]),
        lambda: monkeypatch.setenv("CXX", "another-c++"),
        lambda: monkeypatch.setattr(build.tvm_ffi, "__version__", "0"),
    ):
        change()
        paths.append(path())
    assert len(set(paths)) == len(paths)


@pytest.mark.parametrize("route", ["jit", "library"])
def test_changed_nested_header_reaches_the_launch(tmp_path, driver, route):
    (tmp_path / "k.cu").write_text('#include "outer.h"\n__global__ void k(float* x) { *x = V; }')
    (tmp_path / "outer.h").write_text('#include "inner.h"')

    def wrapping(kernel):
        return lambda x: kernel[1, 1](x)

    for value in (1, 2, 1):
        (tmp_path / "inner.h").write_text(f"#define V {value}")
        wrapper = wrapping(cl.cuda_kernel(tmp_path / "k.cu", "k"))
        if route == "jit":
            cl.jit(wrapper)(empty(1))
        else:  # Each build replaces the file that was just loaded.
            cl.load(build_in_this_process(library_of(wrapper, vector(1)), tmp_path)).f(empty(1))
    first, second, third = (sent.code for sent in driver.launches)
    assert first == third != second
