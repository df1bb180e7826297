"""Whatever changes the machine code changes its key."""

import ast
import logging
import shutil
import types

import cubin_inputs
import pytest
import triton
import triton.language as tl
from fake_driver.tensors import empty
from libraries import build_in_this_process, library_of, vector
from sample_kernels import SAXPY, scale

import cubin_launcher as cl
from cubin_launcher.compat import triton_api
from cubin_launcher.kernels import linking, nvrtc_compiler
from cubin_launcher.shim import build

settings = types.ModuleType("settings")
settings.FACTOR = tl.constexpr(2)


@triton.jit
def doubled(v):
    return v * 2


@triton.jit
def tripled(v):
    return v * 3


@triton.constexpr_function
def current_factor():
    return settings.FACTOR.value


step = doubled


@triton.jit
def by_attribute(x, y):
    tl.store(y, step(tl.load(x)) * settings.FACTOR)


@triton.jit
def by_python(x, y):
    tl.store(y, tl.load(x) * current_factor())


def compiled(kernel, *args):
    return cl.triton_kernel(kernel).compile("sm_90", vector(4), vector(4), *args)


def test_each_change_in_a_second_process_gives_what_a_cold_build_gives(run_python, request):
    script = f"""
        import cubin_inputs
        print(dict(cubin_inputs.outcomes({request.config.getoption("--mutation-seed")})))
    """
    outcomes = ast.literal_eval(run_python(script).splitlines()[-1])
    assert outcomes.keys() == cubin_inputs.CASES.keys()
    assert [name for name, (old, warm, cold) in outcomes.items() if not old != warm == cold] == []


def test_change_within_a_process_reaches_the_next_compile_and_the_key_of_tuning(monkeypatch):
    def results():
        codes = compiled(by_attribute).data, compiled(by_python).data
        return *codes, triton_api.source_key(by_attribute)

    first = results()
    with monkeypatch.context() as patch:
        patch.setattr(settings, "FACTOR", tl.constexpr(5))
        second = results()
        patch.setitem(globals(), "step", tripled)
        third = results()
    assert len({*first, *second, *third}) == 8  # by_python does not call `step`.
    assert results() == first


@triton.jit
def helper(value):
    return value + 1


@triton.jit
def other_helper(value):
    return value + 2


@triton.jit
def shadowing(x):
    helper = helper(tl.load(x))  # noqa: F823 (Triton reads the global)
    tl.store(x, tl.sigmoid(helper))


def test_shadowed_global_and_tritons_own_function_are_noticed_within_a_process(monkeypatch):
    def code():
        return cl.triton_kernel(shadowing).compile("sm_90", cl.TensorSpec((1,), "float32")).data

    seen = [code()]
    monkeypatch.setitem(globals(), "helper", other_helper)
    seen.append(code())
    monkeypatch.setattr(tl.sigmoid, "_src", tl.sigmoid.src.replace("1 / ", "3 / "))
    assert len({*seen, code()}) == 3


def test_front_end_runs_once_for_many_launches_of_a_kernel(monkeypatch):
    runs, generate = [], triton_api.Specialization.generate_ir
    monkeypatch.setattr(settings, "FACTOR", tl.constexpr(11))
    monkeypatch.setattr(
        triton_api.Specialization, "generate_ir", lambda self: runs.append(1) or generate(self)
    )

    def wrapper(x, y):
        for _ in range(20):
            by_attribute[(1,)](x, y)

    cl.jit(wrapper).compile("sm_90", vector(4), vector(4))
    assert len(runs) == 1


def test_tritons_switches_compile_again_and_spoil_nothing(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(settings, "FACTOR", tl.constexpr(13))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUBIN_LAUNCHER_BUILD_DIR", str(tmp_path / "ours"))
    caplog.set_level(logging.DEBUG, "cubin_launcher")
    hits = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)
    )
    for variable, compiles in [
        ("TRITON_STORE_BINARY_ONLY", 1),
        ("NOTHING", 1),
        ("TRITON_ALWAYS_COMPILE", 2),
        ("TRITON_ALWAYS_COMPILE", 2),  # Once in a process, as in Triton.
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, "1")
            cubin = compiled(by_attribute)
        assert cubin.details["written"] == [False, True]
        assert cubin.path.with_suffix(".ptx").is_file()
        assert hits == [False] * compiles == [False] * caplog.text.count("compiling")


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
        built = cl.cuda_kernel(SAXPY, "saxpy").compile("sm_90").path
        signature = "float, float*, float*, int"
        loaded = cl.load_kernel(built.with_suffix(".ptx"), "saxpy", signature=signature)
        return {built, loaded.compile("sm_90").path}

    before, (major, minor) = paths(), nvrtc_compiler.version()
    monkeypatch.setattr(nvrtc_compiler, "_toolkit_key", nvrtc_compiler._toolkit_key.__wrapped__)
    assert paths() == before
    monkeypatch.setattr(nvrtc_compiler, "version", lambda: (major, minor + 0.5))
    monkeypatch.setattr(linking, "key", lambda: ["another version"])
    assert not paths() & before


def test_header_flag_compiler_and_tvm_ffi_each_change_the_runtimes_key(tmp_path, monkeypatch):
    def path():
        return build._item("runtime", build._RUNTIME_FOLDERS).path(".o")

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
