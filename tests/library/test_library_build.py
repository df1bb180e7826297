"""Library.build and the command line, with real worker processes, and the files they write."""

import ast
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import fake_driver
import pytest
import torch
from fake_driver.tensors import Foreign, empty
from libraries import (
    build_cpp_example,
    build_in_this_process,
    command_line,
    library_of,
    manifest_in,
    vector,
)
from sample_kernels import scale, scaled

import cubin_launcher as cl
from cubin_launcher.compat.tvm_ffi_api import tvm_ffi
from cubin_launcher.library.format import archive

ARCHS = ["sm_80", "sm_90", "sm_100", "sm_120"]

LOOKS_AT_THE_GPU = """
    import torch
    from sample_kernels import scaled
    import cubin_launcher as cl

    MAJOR = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0

    def wrapper(x):
        return scaled(x), MAJOR

    lib = cl.Library("ops")
    lib.add("f", wrapper, cl.TensorSpec((256,), "float32"))
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "a $b é"
    folder.mkdir()
    source = textwrap.dedent(LOOKS_AT_THE_GPU) + "lib.build('never')\nraise SystemExit('ran on')"
    (folder / "my ops.py").write_bytes(("\ufeff" + source).replace("\n", "\r\n").encode())
    archs = ["--arch", *ARCHS[:2], "--arch", ",".join(ARCHS[2:])]
    done = command_line("build", folder / "my ops.py", *archs, "--out", folder)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"{folder}/ops/libops.so\n"
    assert "8/8" in done.stderr
    return folder


def test_each_arch_imports_the_file_afresh_with_its_own_gpu(built, driver):
    ops = cl.load(built / "ops")
    assert ops.f_resolve((256,))["result"][1] is None  # It differs between the architectures.
    assert driver.count() == 0
    assert ops.f(empty(256))[1] == ops.f_resolve(empty(256))["result"][1] == 9
    assert {cubin["arch"] for cubin in manifest_in(built)["cubins"].values()} == set(ARCHS)


def test_library_needs_only_tvm_ffi_and_shows_only_its_exports(built):
    path = built / "ops" / "libops.so"
    dynamic = subprocess.check_output(["readelf", "-d", path], text=True)
    needed = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z_+]+)", dynamic))
    assert "tvm_ffi" in needed
    assert needed <= {"tvm_ffi", "stdc++", "m", "gcc_s", "c", "dl", "pthread", "ld"}
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True).split()[2::3]
    assert all(symbol.startswith(("__tvm_ffi_", "cubin_launcher_3ops_")) for symbol in symbols)


def test_inspect_reads_the_library_alone(built, tmp_path):
    (tmp_path / "copy.so").write_bytes((built / "ops" / "libops.so").read_bytes())
    manifest = json.loads(command_line("inspect", tmp_path / "copy.so", "--json").stdout)
    assert manifest == manifest_in(built)
    assert manifest["archs"]["sm_80"]["oldest_driver"] == 525
    assert manifest["archs"]["sm_120"]["oldest_driver"] in (570, 580)
    printed = command_line("inspect", built / "ops").stdout
    assert "f(x: float32[256])\n  returns tuple[Tensor, int]\n  sm_80: plans 1, CUBINs 2" in printed
    for cubin in manifest["cubins"].values():
        assert (built / "ops" / cubin["file"]).stat().st_size == cubin["bytes"]
        assert re.search(rf"scale +{cubin['arch']} +{cubin['registers']} +0 +0 ", printed)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_manifest_has_each_kernels_resources(tmp_path, arch):
    source = """__global__ void k(float* x) {
        __shared__ float tile[100];
        tile[threadIdx.x] = *x; __syncthreads(); *x = tile[7];
    }"""
    kernel = cl.cuda_kernel(source, "k")
    build_in_this_process(library_of(lambda x: kernel[1, 32, 64](x), vector(4)), tmp_path, arch)
    (cubin,) = manifest_in(tmp_path)["cubins"].values()
    assert (cubin["static_shared_bytes"], cubin["dynamic_shared_bytes"]) == (400, 64)
    assert 4 <= cubin["registers"] <= 32


def test_stub_gives_each_form_its_types(built):
    stub = ast.parse((built / "ops" / "ops.pyi").read_text())
    methods = [ast.unparse(method).partition("\n")[0] for method in stub.body[-1].body[1:]]
    assert methods == [
        "def f(self, x: Tensor) -> tuple[Tensor, int]:",
        "def f_into(self, x: Tensor, result0: Tensor, workspace: Tensor | None) -> None:",
        "def f_resolve(self, x: Tensor, /) -> Resolved:",
    ]


def test_wrappers_of_the_building_script_travel_and_the_script_runs_once(run_python, driver):
    printed = run_python("""
        import dataclasses, functools, torch, triton, triton.language as tl, warnings
        import cubin_launcher as cl
        from sample_kernels import SAXPY, block_configs, blocks_for, scale

        OFFSET = tl.constexpr(5)
        saxpy, direct = cl.cuda_kernel(SAXPY, "saxpy"), cl.triton_kernel(scale)

        @triton.jit
        def shifted(value):
            step: tl.constexpr = 1
            return value + OFFSET + step

        @triton.autotune(block_configs(32, 64), key=["n"])
        @triton.heuristics({"EVEN": lambda named: named["n"] % 32 == 0})
        @triton.jit
        def fill(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
            tl.store(x + tl.arange(0, BLOCK), shifted(n), tl.arange(0, BLOCK) < n)

        @functools.cache
        def threads():
            return 96

        @dataclasses.dataclass
        class Settings:
            factor: float

        class Fill(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                fill[blocks_for(len(x))](x, len(x))

        @cl.jit
        def wrapper(x, settings):
            Fill.apply(x)
            y = torch.empty(len(x), device=x.device)
            saxpy[1, threads()](settings.factor * FACTOR, x.view(y.dtype), y, len(x))
            direct[(7,)](x, x, 1.0, 3, 16)

        FACTOR = 3.0
        lib = cl.Library("ops")
        lib.add("f", wrapper, cl.TensorSpec((cl.Dim("n", min=64, max=65),), "int32"), Settings(0.5))
        print(lib.build("out", arch="sm_90"))
    """)
    (path,) = printed.splitlines()
    cl.load(path).f(empty(65, dtype=torch.int32))
    fill, saxpy, direct = driver.launches
    assert (fill.grid[0], saxpy.block[0], saxpy.unpack("fQQi")[0]) == (3, 96, 1.5)
    assert direct.grid[0] == 7


def test_imported_module_sees_the_stand_in_and_its_early_answer_is_guarded(
    tmp_path, monkeypatch, driver
):
    (tmp_path / "early.py").write_text(
        textwrap.dedent("""
            import torch
            from sample_kernels import scale
            GPU = torch.cuda.is_available() and torch.cuda.get_device_properties(0)
            PROGRAMS = GPU and GPU.multi_processor_count
            def wrapper(x):
                scale[(PROGRAMS,)](x, x, 1.0, 3, 16)
        """)
    )
    monkeypatch.syspath_prepend(tmp_path)
    library = library_of(__import__("early").wrapper, vector(4))
    with pytest.warns(UserWarning, match="only on GPUs with 132 .*early.py:5 fixes"):
        path = library.build(tmp_path, "sm_90")
    with pytest.raises(ValueError, match="must have 132 multiprocessors"):
        cl.load(path).f(empty(4))


def test_module_that_builds_on_import_is_told_to_guard_it(tmp_path, run_python):
    source = textwrap.dedent(LOOKS_AT_THE_GPU) + "lib.build('out', 'sm_90')"
    (tmp_path / "eager_builder.py").write_text(source)
    run_python("""
        import cubin_launcher as cl, pytest
        with pytest.raises(cl.Error, match="builds 'ops' when it is imported.*__main__"):
            import eager_builder
    """)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_failed_or_interrupted_build_leaves_the_previous_library(tmp_path, monkeypatch):
    build_in_this_process(library_of(scaled, vector(16)), tmp_path)
    (tmp_path / "ops" / "notes.txt").write_text("mine")
    before, other = files_in(tmp_path), library_of(scaled, vector(16, "float16"))

    with pytest.raises(cl.Error, match="ended with status 9"):
        library_of(lambda x: os._exit(9), vector(16)).build(tmp_path, "sm_90")
    write = Path.write_bytes
    for error, raised in (
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(28, "full"), cl.Error),
    ):

        def fail_on_the_manifest(path, data, error=error):
            if path.parent.name == "ops" and data.startswith(b"{"):
                raise error
            return write(path, data)

        with monkeypatch.context() as patch, pytest.raises(raised):
            patch.setattr(Path, "write_bytes", fail_on_the_manifest)
            build_in_this_process(other, tmp_path)
        assert files_in(tmp_path) == before

    build_in_this_process(other, tmp_path)
    listed = {
        tmp_path / "ops" / cubin["file"] for cubin in manifest_in(tmp_path)["cubins"].values()
    }
    assert set(tmp_path.glob("ops/cubins/*")) == listed
    assert (tmp_path / "ops" / "notes.txt").read_text() == "mine"


def test_two_libraries_of_one_name_load_side_by_side(tmp_path, driver):
    paths = [
        build_in_this_process(library_of(scaled, vector(16), factor), tmp_path / str(factor))
        for factor in (3.0, 4.0)
    ]
    for load in (cl.load, lambda path: tvm_ffi.load_module(str(path))):
        driver.reset()
        for ops in [load(path) for path in paths]:
            ops.f(Foreign(torch.empty(16)))
        assert [launch.unpack("QQfiQQ")[2] for launch in driver.launches] == [3.0, 4.0]


def test_file_that_is_no_whole_library_is_refused(built, tmp_path):
    whole = (built / "ops" / "libops.so").read_bytes()
    middle = whole.index(b"\x7fELF", 100)
    for data, message in [
        (whole[: len(whole) // 2], "must be a whole library"),
        (whole[:middle] + b"X" + whole[middle + 1 :], "its checksum is wrong"),
        (Path(sys.executable).read_bytes(), f"no {archive.SECTION} section"),
    ]:
        (tmp_path / "bad.so").write_bytes(data)
        with pytest.raises(ValueError, match=message):
            cl.load(tmp_path / "bad.so")


@pytest.mark.parametrize(
    "name", ["a b", 'x"); evil("', "a\n", "../up", "class", "int", "tuple", "", "é"]
)
def test_name_that_is_no_identifier_is_refused(name):
    with pytest.raises(ValueError, match="'name' must"):
        cl.Library(name)
    with pytest.raises(ValueError, match="'name' must"):
        cl.Library("ops").add(name, scaled, vector(16))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda ops: ops.add("f_into", scaled, vector(16)), "must not clash with a form"),
        (lambda ops: ops.add("f", scaled, vector(16), 3.0), "overloads must differ"),
        (
            lambda ops: ops.add("g", scaled, torch.empty(16)),
            "'x' must be a TensorSpec.*real tensor",
        ),
        (lambda ops: ops.add("g", scaled, vector(16), str), "got the type str"),
        (lambda ops: ops.add("g", scale, vector(16)), "got a Triton kernel"),
        (lambda ops: ops.add("g", scaled, cl.Dim("n", max=2), cl.Dim("n", max=3)), "must be equal"),
        (lambda ops: ops.build("out", "compute_90"), "virtual architecture"),
        (lambda ops: ops.build("out", []), "got none"),
        (lambda ops: ops.build("out", "sm_90", multiprocessors={"sm_80": 1}), "must map"),
        (lambda ops: cl.Library("ops").build("out", "sm_90"), "has no export"),
        (
            lambda ops: [ops.add("g", scaled, vector(4), kind) for kind in (float, int)],
            "all of its",
        ),
        (lambda ops: cl.Library("select"), "must not be a function of C"),
        (lambda ops: cl.Dim("n", min=5, max=4), "the range must"),
        (lambda ops: cl.Dim("n", max=4.5), "must be integers"),
        (lambda ops: cl.Dim("n", max=4, tune_at=[8]), r"'tune_at' must hold .*got \[8\]"),
        (lambda ops: vector(cl.Dim("n", min=-1, max=4)), "sizes must be from 0"),
        (lambda ops: cl.triton_kernel(scale).compile("sm_90", vector(cl.Dim("n", max=4))), "plain"),
    ],
)
def test_bad_declaration_is_refused(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action(library_of(scaled, vector(16)))


def test_clean_removes_only_what_the_package_wrote(tmp_path, build_dir):
    cl.jit(scaled).compile("sm_90", vector(16))
    cl.set_build_dir(None)
    build_in_this_process(library_of(scaled, vector(16)), build_dir)
    names = ["notes.txt", "ops.tuning.json", "kernels/mine.cubin", "ops/cubins/mine.cubin"]
    mine = {build_dir / name: b"mine" for name in names}
    for path, data in mine.items():
        path.write_bytes(data)
    before = files_in(build_dir)
    assert "libops.so" in command_line("clean", build_dir, "--dry-run").stdout
    assert files_in(build_dir) == before
    done = command_line("clean", CUBIN_LAUNCHER_BUILD_DIR=str(build_dir))
    assert done.stdout.startswith(f"removed {len(before) - len(mine)} files")
    assert files_in(build_dir) == mine


def test_doctor_names_what_is_broken_and_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    done = command_line("doctor", "--build-dir", tmp_path / "file" / "build", CXX="no-such-c++")
    assert done.returncode == 1
    assert re.search(r"FAILED +compiler: .*'no-such-c\+\+' was not found; install", done.stdout)
    assert re.search("FAILED +build directory: cannot write .*; choose another", done.stdout)
    assert re.search(r"ok +NVRTC: version 1\d", done.stdout)
    assert re.search("missing GPU: .*building needs none", done.stdout)


def test_command_that_fails_says_why_in_one_line(tmp_path):
    (tmp_path / "empty.py").touch()
    done = command_line("build", tmp_path / "empty.py", "--arch", "sm_90")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "must define one cl.Library" in done.stderr


def test_wrappers_own_error_is_shown_without_a_traceback(tmp_path):
    source = """
        import cubin_launcher as cl
        def wrapper(x):
            assert len(x) > 4, "too short"
        lib = cl.Library("ops")
        lib.add("f", wrapper, cl.TensorSpec((4,), "float32"))
    """
    (tmp_path / "ops.py").write_text(textwrap.dedent(source))
    done = command_line("build", tmp_path / "ops.py", "--arch", "sm_90", "--out", tmp_path)
    assert done.returncode == 1
    assert "AssertionError: too short" in done.stderr
    assert "Traceback" not in done.stderr


def test_cpp_hosts_build_and_launch(tmp_path, driver):
    (tmp_path / "libcuda.so.1").symlink_to(driver.path)
    programs, library = build_cpp_example(tmp_path, f"-DCUDA_DRIVER={tmp_path / 'libcuda.so.1'}")

    def run(*command):
        environment = {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_CUDA_LOG": str(tmp_path / "log")}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert not done.stderr
        return done.stdout, fake_driver.read_launches((tmp_path / "log").read_text())

    printed, launches = run(programs / "linked")
    assert "differs" in printed  # The fake computes nothing, and the host's own check notices.
    streams = {launch.stream for launch in launches}
    grids = sorted([launch.grid[0] for launch in launches if launch.stream == s] for s in streams)
    assert grids == [[rows, 4 * rows] * 2 for rows in (1, 16, 100, 1000)]
    printed, (without_bias, with_bias) = run(programs / "strided")
    assert "differs" in printed and 192 in without_bias.integers
    assert without_bias.integers[1] == with_bias.integers[1] and without_bias.code != with_bias.code
    _, (launch,) = run(programs / "by_path", library)
    assert launch.integers[2] == 3 * 1024
