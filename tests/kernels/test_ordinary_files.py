"""CUDA C++ that was not written for this package: headers, macros, host code and linking."""

import pickle
import warnings

import cuda_samples as samples
import pytest
import sample_kernels
import torch
from cuda import pathfinder
from fake_driver.tensors import empty
from libraries import vector

import cubin_launcher as cl
from cubin_launcher.kernels import elf, nvcc_compiler

needs_nvcc = pytest.mark.skipif(not pathfinder.find_nvidia_binary_utility("nvcc"), reason="no nvcc")

USES = {
    ("math.h", "cmath"): "M_PI * sqrtf(-INFINITY) + NAN + HUGE_VALF",
    ("float.h", "cfloat"): "FLT_MAX + DBL_EPSILON + FLT_MANT_DIG",
    ("limits.h", "climits"): "(float)INT_MAX + LLONG_MIN + CHAR_BIT",
    ("stdio.h", "cstdio"): 'printf("%d", x != NULL)',
    ("assert.h", "cassert"): "(assert(x), 1)",
    ("stddef.h", "cstddef"): "(size_t)offsetof(float2, y)",
    ("stdint.h", "cstdint", "inttypes.h", "cinttypes"): "UINT64_C(5) + SIZE_MAX / (int_fast8_t)2",
    ("stdlib.h", "cstdlib"): "abs(-1) + (malloc(1) != NULL)",
    ("string.h", "cstring"): "memset(x, 0, 4) != NULL",
    ("time.h", "ctime"): "clock()",
    ("cuda.h", "cuda_runtime.h"): "1",
    ("stdbool.h",): "true",
}
CCCL = [f"cuda/std/{name}" for name in ("cmath", "cfloat", "climits", "cstdint", "cstddef")]


def compiled(source, name="k", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return cl.cuda_kernel(source, name, **options).compile("sm_90")


def including(headers, body):
    lines = "".join(f"#include <{header}>\n" for header in headers)
    return f"{lines}__global__ void k(float* x) {{ {body} }}"


@pytest.mark.parametrize(("header", "use"), [(h, use) for own, use in USES.items() for h in own])
def test_c_header(header, use):
    assert compiled(including([header], f"*x = {use};")).data


@pytest.mark.parametrize("order", [1, -1])
def test_c_headers_beside_cccl_with_the_values_of_c(order):
    headers = [*(header for own in USES for header in own), *CCCL][::order]
    body = """
    static_assert(FLT_MAX == 0x1.fffffep127f && FLT_MIN == 0x1p-126f && DBL_EPSILON == 0x1p-52);
    static_assert(INT_MIN == -2147483647 - 1 && SIZE_MAX == ~size_t() && UINT64_C(1) << 40);
    static_assert(sizeof(CUtensorMap) == 128 && offsetof(float4, z) == 8);
    *x = std::sqrt(*x) + std::abs(*x) + std::isnan(*x) + std::size_t(1) + std::uint8_t(1);
    """
    assert compiled(including(headers, body)).data


@pytest.mark.parametrize(
    ("prelude", "options"),
    [
        ("#define T float\n#define type 1\n#define value 2\n#define list(x)\n#define of", []),
        ("#define int long long\n#define char short\n#define unsigned\n#define const", []),
        ("#pragma pack(1)\nnamespace cubin_launcher_probe { struct list; }", []),
        ("", ["-DElement=1", "-DList", "-Dsignature=2", "-DArgs"]),
        ("", ["-std=c++11"]),
        ("", ["-std=c++20", "--device-as-default-execution-space"]),
    ],
)
@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
def test_macros_and_options_do_not_reach_the_probe(prelude, options, compiler):
    options = [option for option in options if compiler == "nvrtc" or "default" not in option]
    source = f"{prelude}\n__global__ void k(float4* x, double y) {{}}  // \\"
    cubin = cl.cuda_kernel(source, "k", options=options, compiler=compiler).compile("sm_90")
    assert [(each["element"], each["alignment"]) for each in cubin.details["types"]] == [
        ("float4", 16),
        ("double", 1),
    ]


@pytest.mark.parametrize(
    ("declaration", "dtype"),
    [
        ("float (*x)[4]", torch.float32),
        ("const int x[][2][3]", torch.int32),
        ("cuda::std::complex<float>* x", torch.complex64),
        ("cuda::std::array<__half, 8>* x", torch.float16),
        ("cuda::atomic<int, cuda::thread_scope_device>* x", torch.int32),
        ("__nv_fp8x2_e4m3* x", torch.float8_e4m3fn),
        ("__half2_raw* x", torch.float16),
    ],
)
def test_pointer_takes_the_dtype_that_its_type_holds(driver, declaration, dtype):
    headers = "cuda/atomic", "cuda/std/array", "cuda/std/complex", "cuda_fp8.h"
    source = (
        "".join(f"#include <{h}>\n" for h in headers) + f"__global__ void k({declaration}) {{}}"
    )
    kernel = cl.cuda_kernel(source, "k")
    kernel[1, 1](empty(24, dtype=dtype))
    with pytest.raises(TypeError, match=f"must be {str(dtype)[6:]}.*, got float64"):
        kernel[1, 1](empty(24, dtype=torch.float64))


@pytest.mark.parametrize(
    "signature",
    [
        "const float* x, unsigned long long n, unsigned short s, float** table",
        "(float const *__restrict__ x, long long unsigned int n, unsigned short int s, float* t[])",
        "const float x[],  // The input.\n  std::size_t n = 0, ushort /* s */, float *const *\n",
        "const volatile float (*x)[4], ::cuda::std::uint64_t, const uint16_t s, float**",
    ],
)
def test_signature_takes_ordinary_spellings(driver, signature):
    image = compiled("__global__ void k(const float*, size_t, unsigned short, float**) {}").data
    kernel, x = cl.load_kernel(image, "k", signature=signature), empty(4)
    kernel[1, 1](x, 2**63, 65535, [x])
    assert driver.launches[-1].unpack("QQHQ")[:3] == [x.data_ptr(), 2**63, 65535]
    with pytest.raises(TypeError, match="must be float32, got int32"):
        kernel[1, 1](x.int(), 0, 0, None)


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
def test_relocatable_code_is_linked(compiler):
    cubin = compiled(samples.NESTED, "root", options=["-rdc=true"], compiler=compiler)
    assert not elf.is_relocatable(cubin.data) and cubin.parameters[0].size == 8
    with pytest.raises(cl.CompileError, match=r"(?s)cannot link k:.*absent"):
        source = "__device__ void absent(); __global__ void k() { absent(); }"
        compiled(source, options=["-rdc=true"], compiler=compiler)


@pytest.mark.parametrize(
    "source", [samples.HOST_CODE, "__global__ void fill() {} int main() { fill<<<1, 1>>>(); }"]
)
def test_nvrtc_points_to_nvcc(source):
    with pytest.raises(cl.CompileError, match="give compiler='nvcc'"):
        compiled(source, "fill")


@needs_nvcc
def test_nvcc_compiles_a_file_with_host_code(driver, tmp_path):
    folder = tmp_path / "a, $(b) `c` 'é'"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE 1")
    (path := folder / "main.cu").write_text(f'#include "value.h"\n{samples.HOST_CODE}')

    def module():
        return cl.cuda_module(path, ["square<float>", "fill"], compiler="nvcc")

    first = pickle.loads(pickle.dumps(module()))
    first["square<float>"][1, 4](empty(4, dtype=torch.complex64)), first["fill"][1, 4](empty(4))
    assert ["square" in each.symbol for each in driver.launches] == [True, False]
    assert module().compile().path == first.compile().path
    (folder / "value.h").write_text("#define VALUE 2")
    assert module().compile().data != first.compile().data


@needs_nvcc
def test_nvcc_takes_headers_macros_structs_and_variables(driver):
    options = {"headers": {"in/all.h": samples.STRUCTS + samples.VARIABLES}, "compiler": "nvcc"}
    source = '#include "in/all.h"\nstatic __device__ PAIR own; __global__ void k() { own.x = 1; }'
    module = cl.cuda_module(
        source, ["affine", *samples.KERNELS], options=["-DPAIR=int2"], **options
    )
    module["affine"][1, 1](samples.FORMS["dataclass"](x := empty(4), x, 4, 2.0))
    assert (module.variable("taps").shape, module.variable("own").shape) == ((2, 4), (2,))
    with pytest.raises(cl.CompileError, match="'get' does not name exactly one kernel"):
        cl.cuda_kernel(source, "get", options=["-DPAIR=int2"], **options).compile()
    with pytest.raises(cl.CompileError, match=r"(?s)nvcc cannot compile k.*source.cu\(2\).*PAIR"):
        cl.cuda_kernel(source, "k", **options).compile()


def test_missing_nvcc_names_the_extra(monkeypatch):
    monkeypatch.setattr(pathfinder, "find_nvidia_binary_utility", lambda name: None)
    monkeypatch.setattr(nvcc_compiler, "_program", nvcc_compiler._program.__wrapped__)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(cl.CompileError, match="needs nvcc; pip install this package's nvcc extra"):
        compiled("__global__ void k() {}", compiler="nvcc")


def test_cubin_says_what_launching_it_takes(driver):
    kernel = cl.triton_kernel(sample_kernels.scale)
    cubin = pickle.loads(pickle.dumps(kernel.compile("sm_90", vector(8), vector(8), 2.0, 8, 256)))
    kernel[(1,)](x := empty(8), x, 2.0, 8, 256)
    (sent,) = driver.launches
    assert (cubin.symbol, cubin.block, cubin.shared_bytes) == (sent.symbol, sent.block, sent.shared)
    assert [(p.offset, p.size, p.is_hidden) for p in cubin.parameters] == [
        *((0, 8, False), (8, 8, False), (16, 4, False), (20, 4, False)),
        *((24, 8, True), (32, 8, True)),
    ]
    names = [p.name for p in cubin.parameters]
    assert names == [*sample_kernels.scale.arg_names[:4], "global_scratch", "profile_scratch"]
    own = samples.add_up.compile("sm_90")
    assert own.parameters[1] == ("count", 8, 4, False) and own.block is own.cluster is None
