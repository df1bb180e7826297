import uuid
from pathlib import Path

import pytest
from fake_driver.tensors import empty
from sample_kernels import SAXPY

import cubin_launcher as cl
from cubin_launcher.kernels import nvrtc_compiler

SIGNATURE = "float a, const float* x, float* y, int n"


def compiled(source, name="saxpy", arch="sm_90", **options):
    return cl.cuda_kernel(source, name, **options).compile(arch)


def test_cubin_is_stored_under_a_readable_name_beside_its_ptx_and_metadata(build_dir):
    cubin = compiled(SAXPY)
    assert cubin.path.parent == build_dir / "kernels"
    assert cubin.path.name.startswith("saxpy_sm_90-")
    assert cubin.path.read_bytes() == cubin.data
    assert sorted(path.suffix for path in cubin.path.parent.iterdir()) == [
        ".cubin",
        ".json",
        ".ptx",
    ]


def test_second_process_compiles_nothing(run_python, tmp_path):
    script = f"""
        import logging, sys, cubin_launcher as cl, triton, triton.language as tl
        from sample_kernels import SAXPY
        logging.basicConfig(stream=sys.stdout)
        logging.getLogger("cubin_launcher").setLevel(logging.DEBUG)

        @triton.jit
        def fresh(x):
            tl.store(x, {uuid.uuid4().int % 2**30})

        cl.cuda_kernel(SAXPY + "// {uuid.uuid4()}", "saxpy").compile("sm_90")
        cl.triton_kernel(fresh).compile("sm_90", cl.TensorSpec((1,), "int32"))
    """
    assert run_python(script).count("compiling") == 2
    assert "compiling" not in run_python(script, PATH=str(tmp_path))


def test_template_types_come_from_the_compiler(driver):
    source = """
    namespace ops {
    template <class T> struct Wide { using type = double; };
    enum class Mode : short { kOn };
    template <class T, int N>
    __global__ void scale(const T* x, typename Wide<T>::type by, Mode mode) {}
    }"""
    kernel = cl.cuda_kernel(source, "ops::scale<float, 4>")
    kernel[1, 1](None, 0.5, 7)
    assert driver.launches[0].unpack("Qdh") == [0, 0.5, 7]
    with pytest.raises(TypeError, match="'x' must be float32, got int32"):
        kernel[1, 1](empty(1).int(), 0.5, 7)


def test_each_input_of_the_compiler_changes_the_key(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/outer.h").write_text('#include "inner.h"')
    (tmp_path / "lib/inner.h").write_text("#define FACTOR 1")
    (tmp_path / "lib/named.h").write_text("")
    source = '#include <outer.h>\n#include "memory.h"\n' + SAXPY.replace("a *", "FACTOR *")

    def path(source=source, arch="sm_90", flag="-DX=1", header=""):
        options = {"options": ["-I", str(tmp_path / "lib"), flag], "headers": {"memory.h": header}}
        return compiled(source, arch=arch, **options).path

    by_macro = '#define NAME "named.h"\n#include NAME'
    paths = [
        path(),
        path(source + " "),
        path(arch="sm_80"),
        path(flag="-DX=2"),
        path(header=by_macro),
    ]
    assert path() == paths[0]
    (tmp_path / "lib/named.h").write_text("// changed")
    paths.append(path(header=by_macro))
    (tmp_path / "lib/inner.h").write_text("#define FACTOR 2")
    paths.append(path())
    monkeypatch.setattr(nvrtc_compiler, "_toolkit_key", lambda: ["another version"])
    paths.append(path())
    assert len(set(paths)) == len(paths)


def test_changing_a_called_triton_function_changes_the_key(run_python):
    script = """
        import cubin_launcher as cl, triton, triton.language as tl

        @triton.jit
        def helper():
            return {}

        @triton.jit
        def caller(x):
            tl.store(x, helper())

        print(cl.triton_kernel(caller).compile("sm_90", cl.TensorSpec((1,), "int32")).path)
    """
    assert run_python(script.format(1)) != run_python(script.format(2))


@pytest.mark.parametrize("suffix", [".cubin", ".json"])
def test_truncated_entry_is_rebuilt(build_dir, suffix):
    cubin = compiled(SAXPY)
    damaged = cubin.path.with_suffix(suffix)
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:100])
    assert compiled(SAXPY).data == cubin.data
    assert damaged.read_bytes() == whole


def test_build_directory_that_cannot_be_written(build_dir):
    build_dir.write_text("a file")
    with pytest.raises(cl.Error, match="cannot write .* choose another with cl.set_build_dir"):
        compiled(SAXPY)


def test_file_as_saved_on_windows_gives_the_same_code(tmp_path):
    folder = tmp_path / "é $x y"
    folder.mkdir()
    for name, text in [
        ("sibling.cuh", "// größe\n" + SAXPY),
        ("k.cu", '// 核\n#include "sibling.cuh"\n'),
    ]:
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert compiled(folder / "k.cu").data == compiled(SAXPY).data
    (folder / "k.cu").write_text(SAXPY, encoding="utf-16")
    with pytest.raises(ValueError, match="must be UTF-8"):
        compiled(folder / "k.cu")


@pytest.mark.parametrize(
    "header", ["cstdint", "cooperative_groups.h", "mma.h", "cub/block/block_reduce.cuh"]
)
def test_common_headers_compile(header):
    assert compiled(f"#include <{header}>\n{SAXPY}").symbol == "saxpy"


def test_errors_and_warnings_carry_the_log():
    with pytest.raises(cl.CompileError, match=r'source.cu\(1\).*"oops" is undefined'):
        compiled("__global__ void saxpy() { oops; }")
    with pytest.raises(cl.CompileError, match="if absent.h is CUDA's, pip install"):
        compiled("#include <absent.h>")
    with pytest.warns(UserWarning, match='"idle" was declared but never referenced'):
        compiled("__global__ void saxpy() { int idle; }")


@pytest.mark.parametrize("name", ["saxpi", "scale", "helper"])
def test_name_that_builds_nothing_lists_the_kernels(name):
    source = (
        SAXPY + "template <class T> __global__ void scale(T* x) {}\n__device__ void helper() {}"
    )
    with pytest.raises(cl.CompileError, match=r"the source has saxpy, scale<\.\.\.>"):
        compiled(source, name)


def test_virtual_architecture_is_refused():
    with pytest.raises(ValueError, match="got 'compute_90'; a virtual architecture has no machine"):
        compiled(SAXPY, arch="compute_90")


@pytest.mark.parametrize("name", ['a"b', "a\nb", "../a", "a; int b", ""])
def test_name_that_is_not_a_name_is_refused(name):
    with pytest.raises(ValueError, match="must be a kernel's C\\+\\+ name"):
        cl.cuda_kernel(SAXPY, name)


@pytest.mark.parametrize(
    "image", [lambda p: p, Path.read_bytes, lambda p: str(p.with_suffix(".ptx"))]
)
def test_loaded_kernel_launches_with_checks(driver, image):
    path = compiled(SAXPY.replace('extern "C"', "")).path
    kernel, x = cl.load_kernel(image(path), "saxpy", signature=SIGNATURE), empty(8)
    kernel[1, 8](2.0, x, x, 8)
    assert driver.launches[0].unpack("fQQi") == [2.0, x.data_ptr(), x.data_ptr(), 8]
    with pytest.raises(TypeError, match="'x' must be float32"):
        kernel[1, 8](2.0, x.half(), x, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"signature": "float, float*, float*"},
            r"must have 4 parameters, of \[4, 8, 8, 4\] bytes",
        ),
        ({"signature": "float, float*, float*, size_t"}, "parameter 3 of saxpy must have 4 bytes"),
        ({"signature": "float, flaot*, float*, int"}, r"got 'flaot\*'"),
        ({"name": "other"}, "the image has saxpy"),
        ({"image": b"hello"}, "must be a CUBIN or PTX"),
        ({"image": slice(0, 2000)}, "damaged|cut short"),
    ],
)
def test_loading_is_checked_against_the_cubin(change, message):
    data = compiled(SAXPY).data
    given = {"image": slice(None), "name": "saxpy", "signature": SIGNATURE} | change
    image = data[given["image"]] if isinstance(given["image"], slice) else given["image"]
    with pytest.raises(ValueError, match=message):
        cl.load_kernel(image, given["name"], signature=given["signature"])


def test_cubin_for_another_gpu_is_refused(driver):
    kernel = cl.load_kernel(compiled(SAXPY, arch="sm_80").data, "saxpy", signature=SIGNATURE)
    with pytest.raises(ValueError, match="must be for sm_90, got one for sm_80"):
        kernel[1, 8](2.0, empty(8), empty(8), 8)
