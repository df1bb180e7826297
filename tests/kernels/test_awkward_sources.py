"""Sources and names that are odd, empty or hostile to generated code."""

import ast
import runpy

import pytest
import torch
import triton
import triton.language as tl
from fake_driver.tensors import empty
from libraries import build_in_this_process, library_of, manifest_in, vector
from sample_kernels import SAXPY, scale, scaled

import cubin_launcher as cl
from cubin_launcher.kernels import nvrtc_compiler

TEMPLATE = "template <class T> __global__ void fill(T* x) { *x = 1; }"
TRITON_FILE = """import triton
import triton.language as tl

@triton.jit
def fill(x):
    # {comment}
    tl.store(x, 7)
"""
HOSTILE = '../../a"b\'c"""\n*/ #error $(x) \\'


def as_on_windows(text):
    return "\ufeff// größe 核\r\n" + text.replace("\n", "\r\n")


@pytest.mark.parametrize(
    ("source", "name", "present"),
    [
        (TEMPLATE, "fill", r"fill<\.\.\.>"),
        (SAXPY, "saxpi", "saxpy"),
        ("", "saxpy", "no __global__ function"),
    ],
)
def test_nothing_to_build_is_refused_on_every_route(driver, tmp_path, source, name, present):
    kernel = cl.cuda_kernel(source, name)
    for action in (
        lambda: kernel[1, 1](empty(1)),
        lambda: cl.jit(lambda x: kernel[1, 1](x))(empty(1)),
        lambda: build_in_this_process(library_of(lambda x: kernel[1, 1](x), vector(1)), tmp_path),
    ):
        with pytest.raises(cl.CompileError, match=f"the source has {present}"):
            action()
    assert not driver.launches
    assert not (tmp_path / "ops").exists()


def test_request_for_no_machine_code_is_refused():
    x = vector(8)
    for action in (
        lambda: cl.jit(scaled).compile("compute_90", x),
        lambda: cl.triton_kernel(scale).compile("compute_90", x, x, 2.0, 8, 8),
    ):
        with pytest.raises(ValueError, match="got 'compute_90'; a virtual architecture has no"):
            action()
    with pytest.raises(ValueError, match="must not name an architecture, got '-arch=compute_90'"):
        cl.cuda_kernel(SAXPY, "saxpy", options=["-arch=compute_90"])
    with pytest.raises(cl.CompileError, match=r"no machine code for saxpy .*\['-dlto'\]; leave"):
        cl.cuda_kernel(SAXPY, "saxpy", options=["-dlto"]).compile("sm_90")


@pytest.mark.parametrize(
    ("header", "statement"),
    [
        ("cuda_fp16.h", "*x = __half2float(__float2half(*x))"),
        ("cuda_bf16.h", "*x = __bfloat162float(__float2bfloat16(*x))"),
        ("cooperative_groups.h", "*x = cooperative_groups::this_thread_block().thread_rank()"),
        ("cub/block/block_reduce.cuh", "*x = cub::BlockReduce<float, 64>().Sum(*x)"),
        ("mma.h", "*x = sizeof(nvcuda::wmma::fragment<nvcuda::wmma::accumulator,16,16,16,float>)"),
    ],
)
def test_cuda_header_is_usable_or_its_wheel_is_named(monkeypatch, header, statement):
    source = f"#include <{header}>\n__global__ void k(float* x) {{ {statement}; }}"
    assert cl.cuda_kernel(source, "k").compile("sm_90").layout.parameter_sizes == (8,)
    monkeypatch.setattr(nvrtc_compiler, "_system_folders", lambda: ())
    with pytest.raises(cl.CompileError, match=r"is CUDA's, pip install 'cuda-toolkit\[cudart,cccl"):
        cl.cuda_kernel(source + "// with no wheels", "k").compile("sm_90")


def test_cstdint_needs_no_wheel_and_no_host_compiler(monkeypatch, build_dir):
    monkeypatch.setattr(nvrtc_compiler, "_system_folders", lambda: (nvrtc_compiler.OWN_HEADERS,))
    source = "#include <cstdint>\n__global__ void k(std::int8_t a, uint64_t b) {}"
    assert cl.cuda_kernel(source, "k").compile("sm_90").layout.parameter_sizes == (1, 8)


def test_text_and_headers_as_saved_on_windows_give_the_same_code(tmp_path):
    (tmp_path / "inner.cuh").write_bytes(as_on_windows(SAXPY).encode())
    (tmp_path / "outer.cuh").write_bytes(as_on_windows('#include "inner.cuh"\n').encode())
    including = as_on_windows("#include <outer.cuh>\n")
    for kernel in (
        cl.cuda_kernel(as_on_windows(SAXPY), "saxpy"),
        cl.cuda_kernel(including, "saxpy", headers={"outer.cuh": as_on_windows(SAXPY)}),
        cl.cuda_kernel(including, "saxpy", include_dirs=[tmp_path]),
    ):
        assert kernel.compile("sm_90").data == cl.cuda_kernel(SAXPY, "saxpy").compile("sm_90").data


def test_triton_file_as_saved_on_windows_gives_the_same_code(tmp_path, driver):
    clean, odd = tmp_path / "clean.py", tmp_path / "é $x y" / "odd.py"
    odd.parent.mkdir()  # Triton 3.6 itself fails on an accent in the file's own name.
    clean.write_text(TRITON_FILE.format(comment="size"))
    odd.write_text(TRITON_FILE.format(comment="größe 核"), encoding="utf-8-sig", newline="\r\n")
    for path in (clean, odd):
        cl.triton_kernel(runpy.run_path(str(path))["fill"])[(1,)](empty(1))
    assert driver.launches[0].code == driver.launches[1].code


def test_names_of_wrappers_keys_and_templates_stay_text(tmp_path, driver):
    name = "fill<unsigned int>"
    kernel = cl.cuda_kernel(TEMPLATE, name)

    def wrapper(named):
        kernel[1, 1](named[HOSTILE].view(torch.uint32))
        return {HOSTILE: HOSTILE}

    wrapper.__name__ = wrapper.__qualname__ = HOSTILE
    assert cl.jit(wrapper)({HOSTILE: empty(1)}) == {HOSTILE: HOSTILE}
    assert kernel.compile("sm_90").path.name.startswith("fill_unsigned_int_")

    path = build_in_this_process(library_of(wrapper, {HOSTILE: vector(1)}), tmp_path / "deep/out")
    assert cl.load(path).f(empty(1)) == {HOSTILE: HOSTILE}
    (facts,) = manifest_in(tmp_path / "deep/out")["cubins"].values()
    assert facts["kernel"] == name
    assert all(file.is_relative_to(path.parent) for file in tmp_path.rglob("*.*"))
    assert "#error" not in (path.parent / "ops.h").read_text()
    assert len(ast.parse((path.parent / "ops.pyi").read_text()).body[-1].body) == 4


@pytest.mark.parametrize("name", ['a"b', "a\nb", "../a", "k<1>\n", "k<1>; int b<1>"])
def test_kernel_or_dim_name_that_could_become_code_is_refused(name):
    @triton.jit
    def fill(x):
        tl.store(x, 3)

    fill.__name__ = name
    with pytest.raises(ValueError, match="__name__ must have only letters, digits"):
        cl.triton_kernel(fill).compile("sm_90", vector(1))
    for action in (
        lambda: cl.cuda_kernel(SAXPY, name),
        lambda: cl.load_kernel(b"", name, signature=""),
        lambda: cl.Dim(name, max=4),
    ):
        with pytest.raises(ValueError, match="'name' must be"):
            action()
