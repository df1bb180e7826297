"""Structs: what is sent, by each route."""

import copy
import ctypes
import dataclasses
import struct
import sys

import cuda_samples as samples
import numpy as np
import pytest
import torch
from cuda_samples import FORMS, Params, WithAddresses, affine
from fake_driver.tensors import empty
from libraries import library_of, target_in, vector

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("error:.*plain Python")
SIZE = cl.Dim("n", min=2, max=64)


def fields_sent(driver):
    return struct.unpack("<QQif2q?7x", driver.launches[-1].params[0])


@pytest.mark.parametrize("route", ["direct", "jit", "library"])
@pytest.mark.parametrize("form", FORMS)
def test_struct_arrives_with_each_calls_values(driver, build_here, tmp_path, form, route):
    function = samples.affine_with(form)
    if route == "library":
        function = build_here(library_of(function, vector(SIZE), float)).f
        assert target_in(tmp_path)["writes"] == []
    function = cl.jit(function, strict=True) if route == "jit" else function
    for n, scale in [(5, 2.0), (9, 0.5), (33, -4.0)]:
        y = function(x := empty(n), scale)
        assert fields_sent(driver) == (x.data_ptr(), y.data_ptr(), n, scale, 1, n, False)
    assert route != "jit" or function.trace_count == 1


@pytest.mark.parametrize("form", ["dataclass", "dict", "ctypes", "tensors_in_ctypes", "numpy"])
def test_struct_from_outside_is_read_by_each_call(driver, form):
    jitted = cl.jit(lambda x, params: affine[1, 64](params), strict=True)
    for n in (5, 9, 33):
        x, y = empty(n), empty(n)
        jitted(x, FORMS[form](x, y, n, n / 2))
        assert fields_sent(driver) == (x.data_ptr(), y.data_ptr(), n, n / 2, 1, n, False)
    assert jitted.trace_count == 1


@pytest.mark.parametrize("convert", [lambda params: params, bytes])
def test_struct_from_outside_that_the_wrapper_changes_is_never_stale(on_gpu, convert):
    def wrapper(x):
        params.n = len(x)
        affine[1, 64](convert(params))

    params, jitted = WithAddresses(), cl.jit(wrapper)
    with pytest.warns(UserWarning, match="plain Python") if convert is not bytes else np.errstate():
        for n in (5, 5, 9, 5):
            jitted(torch.ones(n))
            assert fields_sent(on_gpu)[2] == n


def test_other_use_of_a_struct_fixes_its_numbers(on_gpu):
    def wrapper(x):
        params = WithAddresses(n=len(x), steps=(1, 2 * len(x)))
        assert isinstance(params, WithAddresses) and ctypes.sizeof(params) == 48
        params.scale = params.steps[1] + 0.5
        affine[1, 64](bytes(params))
        return np.array((1, len(x)), [("a", "i2"), ("b", "i2")]).tobytes()

    jitted = cl.jit(wrapper, strict=True)
    for n in (5, 9, 5):
        assert jitted(torch.ones(n)) == struct.pack("hh", 1, n)
        assert fields_sent(on_gpu) == (0, 0, n, 2 * n + 0.5, 1, 2 * n, False)


class Pair(ctypes.Structure):
    _fields_ = [("a", WithAddresses), ("b", WithAddresses)]


NUMBERS = cl.cuda_module(
    "__global__ void wide(long long n, double x) {} __global__ void narrow(float* p, float x) {}",
    ["wide", "narrow"],
)
ROWS, FACTORS = np.zeros(3, samples.WITH_ADDRESSES), np.ones(2, "i8")


def written_back(x, scale):
    pair = Pair(WithAddresses(x.data_ptr(), n=len(x)))
    part = pair.a
    part.scale = scale
    pair.a = part
    affine[1, 1](pair.a)


def row_written_back(x, scale):
    rows = np.zeros(1, samples.WITH_ADDRESSES)
    row = rows[0]
    row["n"] = len(x)
    rows[0] = row
    affine[1, 1](rows)


def row_from_outside(x, scale):
    ROWS[1]["n"] = len(x)
    affine[1, 1](ROWS[1])


def converted_numbers(x, scale):
    NUMBERS["wide"][1, 1](ctypes.c_uint32(-len(x)), ctypes.c_float(scale))
    NUMBERS["wide"][1, 1](ctypes.c_int8(20 * len(x)), ctypes.c_double(scale))
    affine[1, 1](WithAddresses(n=len(x) * 2654435761))


def read_back(x, scale):
    params = WithAddresses(x.data_ptr(), n=len(x), scale=scale)
    affine[params.n, ctypes.sizeof(params)](params)
    NUMBERS["narrow"][1, 1](ctypes.c_void_p(params.x), ctypes.c_float(scale))


def used_as_plain_data(x, scale):
    row = np.array((0, 0, len(x), scale, (1, len(x)), False), samples.WITH_ADDRESSES)
    row["steps"] += 1
    sizes = copy.copy((ctypes.c_int * 2)(1, len(x)))
    product = np.zeros((), samples.WITH_ADDRESSES)["steps"] == FACTORS
    return str(row), product.tolist(), type(WithAddresses()) is WithAddresses, sizes[1]


@pytest.mark.parametrize(
    ("wrapper", "traces"),
    [
        (written_back, 1),
        (row_written_back, 1),
        (read_back, 1),
        (row_from_outside, None),
        (converted_numbers, None),
        (used_as_plain_data, None),
    ],
)
def test_struct_behaves_as_in_plain_python(on_gpu, wrapper, traces):
    def outcome(function, x, scale):
        on_gpu.reset()
        return function(x, scale), [(launch.grid, launch.params) for launch in on_gpu.launches]

    jitted = cl.jit(wrapper)
    for turn, (n, scale) in enumerate([(5, 0.1), (5, 0.1), (9, 0.3), (33, -4.1)]):
        FACTORS[0], x = turn % 2, torch.ones(n)
        assert outcome(jitted, x, scale) == outcome(wrapper, x, scale)
    assert traces in (None, jitted.trace_count)


def test_address_that_is_kept_across_a_real_call_reaches_the_kernel(on_gpu):
    def wrapper(x):
        y = torch.empty(9, device=x.device)[2:]
        params = WithAddresses(x.data_ptr() + 4, y.data_ptr(), len(x))
        x.exp()
        affine[1, 1](params)
        return y

    jitted = cl.jit(wrapper)
    with pytest.warns(UserWarning, match="address is kept across a real call"):
        for n in (5, 6, 5):
            y = jitted(x := torch.ones(n))
            assert fields_sent(on_gpu)[:3] == (x.data_ptr() + 4, y.data_ptr(), n)
    assert len(on_gpu.launches) == 3


def test_tensors_are_read_from_records_wherever_they_lie(driver):
    source = "struct S { float* x; int n; }; struct Two { S s[2]; }; __global__ void k(Two t) {}"
    kernel, tensors = cl.cuda_kernel(source, "k"), [empty(4) for _ in range(4)]
    rows = np.zeros(4, np.dtype([("x", "O"), ("n", "i4")], align=True))
    for n, tensor in enumerate(tensors):
        rows[n] = tensor, n
    for picked in (slice(0, 2), slice(1, 4, 2), slice(3, 1, -1)):
        kernel[1, 1](rows[picked])
        expected = [(tensors[n].data_ptr(), n) for n in range(4)[picked]]
        assert [*struct.iter_unpack("<Qi4x", driver.launches[-1].params[0])] == expected


def test_date_in_a_record_is_sent_as_its_count(driver):
    kernel = cl.cuda_kernel("struct S { long long at; }; __global__ void k(S s) {}", "k")
    jitted = cl.jit(lambda record: kernel[1, 1](record), strict=True)
    for launch, count in [(kernel[1, 1], 3), (jitted, 4), (jitted, 5)]:
        launch(np.array((count,), [("at", "M8[s]")]))
        assert driver.launches[-1].params[0] == struct.pack("q", count)


def test_tensor_field_that_was_never_set_is_null_and_no_tensor_is_kept(driver):
    params = samples.WithTensors(y=(y := empty(4)), n=4)
    affine[1, 1](params)
    references = sys.getrefcount(y)
    affine[1, 1](params)
    assert fields_sent(driver)[:3] == (0, y.data_ptr(), 4)
    assert sys.getrefcount(y) == references


def test_python_object_that_a_layout_hides_is_refused(driver):
    class Flags(ctypes.Structure):
        _fields_ = [("x", ctypes.py_object), ("low", ctypes.c_int, 3)]

    kernel = cl.cuda_kernel("struct S { float* x; int low : 3; }; __global__ void k(S s) {}", "k")
    with pytest.raises(TypeError, match="'s' must not have a py_object in a union or beside a bit"):
        kernel[1, 1](Flags(empty(4), 1))
    assert not driver.launches


TWO_BASES = "template <int> struct B { int v; }; struct S : B<0>, B<1> {};"
NESTED = "struct S { union { struct { int a, b; }; struct { char c; int d; }; }; };"
DEBUG_ORDER = "struct S {\n#ifdef __CUDACC_DEBUG__\nint b, a;\n#else\nint a, b;\n#endif\n};"


@pytest.mark.parametrize(
    ("declaration", "value", "expected"),
    [
        ("struct S { int t; union { int i; float f; }; };", (1, 2), (1, 2)),
        ("struct S { union { int i; float f; }; };", {"i": 1, "f": 2}, "one member of a union"),
        (NESTED, {"c": 1, "d": 2}, (1, 2)),
        (NESTED, (1, 2), (1, 2)),
        (NESTED, {"c": 1}, r"none for \['d'\]"),
        (NESTED, {}, r"none for \['a', 'b'\]"),
        (NESTED, {"c": 1, "d": 2, "b": 3}, "one member of a union"),
        ("union S { unsigned a : 4, b : 8; };", {"a": 1, "b": 2}, "one member of a union"),
        ("union S { unsigned a : 4, b : 8; };", (1,), (1,)),
        (
            "struct __attribute__((packed)) S { unsigned char a : 5, b : 5; short c; };",
            (1, 31, 0),
            (993,),
        ),
        ("enum E : unsigned char { A = 200 }; struct alignas(4) S { E e; };", (200,), (200,)),
        ("enum E : unsigned { A, D = 3 }; struct S { E e : 2; };", (3,), (3,)),
        ("enum E { A, B }; struct S { E e; };", (-1,), (-1,)),
        ("struct B { int a; }; struct S : virtual B { int n; };", {"n": 1}, "pass bytes"),
        ("struct S { float* p; };", (True,), "must be a tensor or None"),
        (DEBUG_ORDER, {"a": 1, "b": 2}, (1, 2)),
        (TWO_BASES, (1, 2), (1, 2)),
        (TWO_BASES, {"v": 5}, "two fields of one name"),
        ("#include <cuda/std/tuple>\nusing S = cuda::std::tuple<int, int>;", (1, 2), (1, 2)),
        ("struct S { int2 items[2]; };", [(1, 2), (3, 4)], (1, 2, 3, 4)),
        ("struct Tag {}; struct S { Tag tag; int n; };", {"tag": (), "n": 7}, (0, 7)),
    ],
)
def test_shapes_of_structs(driver, declaration, value, expected):
    launch = cl.cuda_kernel(declaration + "__global__ void k(S s) {}", "k")[1, 1]
    if isinstance(expected, str):
        with pytest.raises(TypeError, match=expected):
            launch(value)
    else:
        launch(value)
        assert driver.launches[-1].params == [struct.pack(f"{len(expected)}i", *expected)]


@pytest.mark.parametrize("options", [["-dopt=on"], ["-Xptxas", "-O3"], ["-Xptxas=-O3"], ["-G"]])
def test_layout_is_read_under_any_optimisation(driver, options):
    kernel = cl.cuda_kernel("struct S { int a; }; __global__ void k(S s) {}", "k", options=options)
    kernel[1, 1]({"a": 7})
    assert driver.launches[-1].params == [struct.pack("i", 7)]


@pytest.mark.parametrize(
    ("declared", "given", "is_taken"),
    [
        ("bool a;", "f4", False),
        ("unsigned char a;", "i4", False),
        ("int a;", "i1", False),
        ("float a;", "u1", False),
        ("int a;", "2u1", False),
        ("int a;", "4u1", True),
        ("char a[4];", "f4", True),
    ],
)
def test_only_an_array_of_bytes_stands_for_another_type(driver, declared, given, is_taken):
    kernel = cl.cuda_kernel(f"struct S {{ {declared} int n; }}; __global__ void k(S s) {{}}", "k")
    value = np.zeros((), np.dtype([("a", given), ("n", "i4")], align=True))
    with np.errstate() if is_taken else pytest.raises(TypeError, match="a at byte 0, as S does"):
        kernel[1, 1](value)
    assert len(driver.launches) == is_taken


@pytest.mark.parametrize(
    "params",
    [
        Params(1, 2**40, None, 1.0, [1]),
        np.array((2**40, 0, 1, 1.0, (1, 1), False), samples.WITH_ADDRESSES),
    ],
    ids=["dataclass", "numpy"],
)
def test_library_refuses_an_address_of_the_process_that_builds_it(build_here, params):
    with pytest.raises(Exception, match=r"'p.x' must point into an argument .* 0x10000000000"):
        build_here(library_of(lambda x: affine[1, 1](params), vector(SIZE)))


def test_macro_of_a_tuned_kernel_may_have_any_name(driver):
    kernel = cl.cuda_kernel("__global__ void k() {}", "k", configs=[{"grid": 3, "self": 32}])
    kernel[lambda meta: (meta["grid"], meta["self"])]()
    assert driver.launches[-1].grid[0] == 3


def test_library_takes_a_struct_whose_class_cannot_be_imported(driver, build_here):
    local = samples.ctypes_params(ctypes.c_void_p)
    library = library_of(lambda x: affine[1, 1](local(x.data_ptr(), n=len(x))), vector(SIZE))
    build_here(library).f(x := empty(7))
    assert fields_sent(driver)[:3] == (x.data_ptr(), 0, 7)


def test_grid_of_a_tuned_kernel_gets_a_struct_as_it_was_given(driver):
    kernel = cl.cuda_kernel(samples.STRUCTS, "affine", configs=[{"BLOCK": 32}])
    for n in (3, 4):
        kernel[lambda meta: (meta["p"].n, meta["BLOCK"])](Params(n, empty(n), None, 1.0, [1]))
        assert driver.launches[-1].grid[0] == n


def test_nested_structs_unions_bit_fields_and_vectors(driver):
    source = """
    #include <cuda/std/array>
    #include <cuda_fp16.h>
    enum class Mode : short { kOff, kOn };
    struct Inner { __half h; Mode mode; };
    struct All {
      char c; int low : 3; unsigned high : 10; union { int i; float f; };
      Inner inner[2]; float2 pair; cuda::std::array<int, 2> sizes;
    };
    __global__ void k(All all, dim3 shape, int n, float f) {}
    """
    inner = [(1.0, 1), {"h": 2.0, "mode": 0}]
    fields = {"c": 5, "low": -2, "high": 1000, "f": 1.5, "inner": inner, "pair": (3, 4)}
    kernel = cl.cuda_kernel(source, "k")
    kernel[1, 1](fields | {"sizes": [6, 7]}, (8, 9, 10), ctypes.c_int(11), ctypes.c_float(0.5))
    sent = driver.launches[0].params
    bits = 6 | 1000 << 3
    assert struct.unpack("<bHxfehehffii", sent[0]) == (5, bits, 1.5, 1, 1, 2, 0, 3, 4, 6, 7)
    assert sent[1:] == [struct.pack("3I", 8, 9, 10), struct.pack("i", 11), struct.pack("f", 0.5)]
    with pytest.raises(ValueError, match="'all.low' must be from -4 to 3 to fit 3 bits, got 4"):
        kernel[1, 1](fields | {"sizes": [], "low": 4}, (1, 1, 1), 0, 0)


def with_fields(**changes):
    return lambda x: dataclasses.replace(Params(4, x, x, 1.0, [1, 0]), **changes)


def laid_out(*fields):
    return lambda x: np.zeros((), np.dtype([("x", "u8"), ("y", "u8"), *fields], align=True))


TAIL = ("steps", "i8", (2,)), ("negates", "?")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (with_fields(n=2**31), ValueError, "'p.n' must be from -2147483648 to 2147483647"),
        (with_fields(n=1.5), TypeError, "'p.n' must be an integer for int, got float"),
        (with_fields(steps=[1, 2, 3]), ValueError, r"'p.steps' must have at most 2 items"),
        (with_fields(steps=[1, None]), TypeError, r"'p.steps\[1\]' must be an integer"),
        (with_fields(y="y"), TypeError, r"'p.y' must be a tensor or None for float\*, got str"),
        (lambda x: with_fields(y=x.double())(x), TypeError, "'p.y' must be float32, got float64"),
        (lambda x: with_fields(x=x[::2])(x), ValueError, r"contiguous.* strided=\['p.x'\]"),
        (lambda x: {"x": x, "m": 1}, TypeError, r"none for \['y', .* and unknown \['m'\]"),
        (lambda x: (x, x), TypeError, r"'p' must have 6 items for Params, got 2; pass \(x, y, n"),
        (lambda x: x, TypeError, "'p' must be 48 bytes for Params, got a tensor"),
        (laid_out(("n", "i4")), ValueError, "'p' must be 48 bytes for Params, got 24"),
        (laid_out(("a", "f4"), ("b", "i4"), *TAIL), TypeError, "int n at byte 16.* float32 a"),
        (laid_out(("n", "i8"), *TAIL), TypeError, "int n at byte 16.* got int64 n at byte 16"),
        (laid_out(("n", "i4"), *TAIL), TypeError, "float scale at byte 20.* got padding"),
        (laid_out(("n", ">i4"), ("scale", "f4"), *TAIL), TypeError, "got big-endian n"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, cl.jit], ids=["direct", "jit"])
def test_bad_struct_is_refused(on_gpu, wrap, make, error, message):
    params = make(x := torch.ones(4))
    with pytest.raises(error, match=rf"affine\(\): .*{message}"):
        wrap(lambda x, params: affine[1, 1](params))(x, params)
    assert on_gpu.launches == []


def test_fields_of_one_type_that_are_swapped_are_refused(driver):
    class Swapped(ctypes.Structure):
        _fields_ = (
            WithAddresses._fields_[1],
            WithAddresses._fields_[0],
            *WithAddresses._fields_[2:],
        )

    with pytest.raises(TypeError, match=r"const float\* x at byte 0.* got pointer x at byte 8"):
        affine[1, 1](Swapped())


@pytest.mark.parametrize("key", ["p", "p.x", 0])
def test_strided_names_a_struct_or_a_field(driver, key):
    x = empty(8)
    cl.cuda_kernel(samples.STRUCTS, "affine", strided=[key])[1, 1](with_fields(x=x[::2])(x))
    assert fields_sent(driver)[0] == x.data_ptr()


def test_loaded_kernel_takes_a_struct_with_a_layout_of_its_own(driver):
    loaded = cl.load_kernel(affine.compile("sm_90").data, "affine", signature="struct Params p")
    x = empty(4)
    loaded[1, 1](FORMS["tensors_in_ctypes"](x, x, 4, 2.0))
    assert fields_sent(driver) == (x.data_ptr(), x.data_ptr(), 4, 2.0, 1, 4, False)
    with pytest.raises(TypeError, match="got a struct; pass bytes, a ctypes struct"):
        loaded[1, 1](FORMS["dataclass"](x, x, 4, 2.0))
