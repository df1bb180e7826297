"""Names that mean something else in C++, CMake or the generated files."""

import ast
import enum
import os
import shlex
import subprocess
from typing import Literal

import pytest
from cxx_host import package_dir
from libraries import build_in_this_process, cmake, vector

import cubin_launcher as cl

# Macros of both kinds, the host's own, and names that the header uses.
NAMES = """
    offsetof alloca isnan EINVAL BUFSIZ M_PI st_mtime TVM_FFI_CHECK_SAFE_CALL hosts_own defined
    DLDataType TVMFFIAny size_t Call cast device cubin_launcher_3ops_offsetof
""".split()  # noqa: SIM905


def gives_dtype(**tensors):
    return next(iter(tensors.values())).dtype


def check_syntax(path):
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-fsyntax-only"]
    command += ["-Wall", "-Wextra", "-Werror", "-isystem", package_dir("tvm_ffi") / "include"]
    subprocess.run([*command, path], check=True)


def library_named(name):
    library = cl.Library(name)
    library.add("f", gives_dtype, x=vector(4))
    return library


def test_exports_and_parameters_compile_whatever_the_macros(tmp_path):
    library = cl.Library("ops")
    for name in NAMES:
        library.add(name, gives_dtype, x=vector(4), **dict.fromkeys(NAMES, int))
    folder = build_in_this_process(library, tmp_path).parent
    (tmp_path / "host.cc").write_text(f"""
        #include <alloca.h>
        #include <math.h>
        #include <sys/stat.h>
        #define hosts_own 7
        #define ops 8
        #include "ops/ops.h"
        static_assert(hosts_own == 7 && ops == 8 && offsetof(DLDevice, device_id) == 4);
        #undef ops
        DLDataType f(DLTensor* x) {{ return (ops::offsetof)(x{", 0" * len(NAMES)}); }}
    """)
    check_syntax(tmp_path / "host.cc")
    methods = ast.parse((folder / "ops.pyi").read_text()).body[-1].body
    assert {*NAMES} <= {method.name for method in methods}


def test_choices_compile_whatever_their_names_and_text(tmp_path):
    library, texts = cl.Library("ops"), Literal['a"""b', "c\\", "\n*/ é"]
    odd = enum.Enum("f", ["EINVAL", "new", "é?", "f", "g"])
    twin = enum.Enum("f", ["other"])
    absent = cl.TensorSpec((4,), "int8", optional=True)
    library.add("f", lambda *_: None, odd, texts)
    library.add("g", lambda *_: None, twin, enum.Enum("int", ["one"]), Literal[None, 1], absent)
    folder = build_in_this_process(library, tmp_path).parent
    (tmp_path / "host.cc").write_text("""
        #include "ops/ops.h"
        void f() {
          ops::f(ops::detail::enums::f::new_, "c");
          ops::g(ops::detail::enums::f::other, ops::int_::one, nullptr);
        }
    """)
    check_syntax(tmp_path / "host.cc")
    method = ast.parse((folder / "ops.pyi").read_text()).body[-1].body[1]
    assert repr("c\\") in ast.get_docstring(method)


def test_library_named_like_a_type_or_a_system_header_serves_a_cmake_host(tmp_path):
    with pytest.warns(UserWarning, match="global 'tm', so the namespace in tm.h is tm_"):
        build_in_this_process(library_named("tm"), tmp_path)
    build_in_this_process(library_named("string"), tmp_path)
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.18)
        project(host CXX)
        find_package(tm CONFIG REQUIRED)
        find_package(string CONFIG REQUIRED)
        add_executable(host host.cc)
        target_link_libraries(host PRIVATE tm::tm string::string)
    """)
    (tmp_path / "host.cc").write_text("""
        #include <tm.h>
        #include "string.h"
        int main() { return &tm_::f == &string::f; }
    """)
    cmake("-S", tmp_path, "-B", tmp_path / "host", f"-DCMAKE_PREFIX_PATH={tmp_path}")
    cmake("--build", tmp_path / "host")
    subprocess.run(tmp_path / "host" / "host", check=True)


def test_library_named_like_its_own_dependency_is_told_so(tmp_path):
    with pytest.warns(UserWarning, match="hides the libtvm_ffi.so that it needs"):
        build_in_this_process(library_named("tvm_ffi"), tmp_path)


def test_name_from_an_enum_is_its_text(build_here):
    names = enum.Enum("Names", {"LIBRARY": "ops", "EXPORT": "g"}, type=str)
    library = cl.Library(names.LIBRARY)
    library.add(names.EXPORT, gives_dtype, x=vector(4))
    assert build_here(library).g.__doc__.endswith("\ng(x: float32[4])")
