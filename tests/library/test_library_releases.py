"""A library under another release of tvm-ffi than the one that built it.

$OTHER_PYTHON names the Python of an environment that has another release, and torch.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from cxx_host import package_dir
from libraries import build_in_this_process, library_of, vector
from processes import ROOT
from sample_kernels import scaled

# Each is in every release from 0.1.11 to 0.1.16. Check the same before adding one.
IN_EVERY_RELEASE = {
    *("TVMFFIBacktrace", "TVMFFIDataTypeToString", "TVMFFIGetTypeAttrColumn", "TVMFFIGetTypeInfo"),
    *("TVMFFIEnvGetDLPackManagedTensorAllocator", "TVMFFIEnvGetStream"),
    *("TVMFFIEnvTensorAlloc", "TVMFFIErrorMoveFromRaised", "TVMFFIErrorSetRaised"),
    *("TVMFFIGetVersion", "TVMFFIObjectDecRef", "TVMFFIObjectIncRef"),
    *("TVMFFITensorCreateUnsafeView", "_ZN3tvm3ffi4json5ParseERKNS0_6StringEPS2_"),
}

# Every kind of object that crosses the border. A map of more than four items is hashed.
PYTHON_HOST = """
import sys, fake_driver
driver = fake_driver.load()
import torch, tvm_ffi
from fake_driver.tensors import Foreign

ops = tvm_ffi.load_module(sys.argv[1])
y, rest, _ = ops.f(Foreign(torch.empty(16)), 3)
assert driver.launches[0].unpack("QQfiQQ")[2:4] == [3.0, 16]
assert (tuple(y.shape), tuple(rest["view"].shape), str(rest["dtype"])) == ((16,), (15,), "float32")
assert (rest["a"], rest["a longer key"], rest[7]) == ("b", "a longer text", 1.5)
assert rest["bytes"] == b"x"
assert [tuple(shape) for shape in ops.f_resolve((16,), 3.0)["shapes"]] == [(16,), (15,)]
assert "float32[16]" in ops.get_function_doc("f")
try:
    ops.f(Foreign(torch.empty(17)), 3.0)
except ValueError as error:
    print(error)
"""

CXX_HOST = r"""
#include <cstdio>
#include "ops/ops.h"

#ifdef CLAIMED_VERSION
extern "C" void TVMFFIGetVersion(TVMFFIVersion* out) { *out = {CLAIMED_VERSION}; }
#endif

int main() {
  int64_t size = 16;
  DLTensor x{nullptr, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, nullptr, 0};
  try {
    const ops::Resolved needs = ops::f_resolve(&x, 3.0);
    const auto rest = needs.result.cast<tvm::ffi::Array<tvm::ffi::Any>>()[1]
                          .cast<tvm::ffi::Map<tvm::ffi::Any, tvm::ffi::Any>>();
    std::printf("%ld %s\n", needs.shapes[1][0], rest["a longer key"].cast<std::string>().c_str());
    size = 17;
    ops::f_resolve(&x, 3.0);
  } catch (const tvm::ffi::Error& error) {
    std::puts(error.message().c_str());
  }
}
"""
REFUSAL = "f(): 'x' must have size 16 in axis 0, got float32[17]"


def every_kind(x, factor):
    y = scaled(x, factor)
    texts = {"a": "b", "a longer key": "a longer text", "bytes": b"x"}
    return (
        y,
        {"view": y[1:], "dtype": y.dtype, 7: factor / 2, **texts},
        (y.dtype, "", b"", None, True, ()),
    )


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    library = library_of(every_kind, vector(16), float)
    return build_in_this_process(library, tmp_path_factory.mktemp("releases"))


def run_cxx_host(path, tvm_ffi, *flags):
    source, program = path.parents[1] / "host.cc", path.parents[1] / "host"
    source.write_text(CXX_HOST)
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", *flags, source, path]
    command += ["-isystem", tvm_ffi / "include", tvm_ffi / "lib/libtvm_ffi.so", "-o", program]
    subprocess.run([*command, f"-Wl,-rpath,{path.parent}:{tvm_ffi / 'lib'}"], check=True)
    return subprocess.check_output(program, text=True)


def test_library_imports_only_what_every_release_has(path):
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", path], text=True).split()
    of_tvm_ffi = {symbol for symbol in imported if "tvm" in symbol.lower()}
    assert "TVMFFIGetVersion" in of_tvm_ffi
    assert of_tvm_ffi <= IN_EVERY_RELEASE


@pytest.mark.parametrize("version", ["0.1.10", "0.2.11"])
def test_release_with_another_abi_is_named(path, version):
    claim = f"-DCLAIMED_VERSION={version.replace('.', ',')}"
    printed = run_cxx_host(path, package_dir("tvm_ffi"), claim)
    assert "needs 0.1.11 or a later release of that series" in printed
    assert f"got the libtvm_ffi.so of {version};" in printed


@pytest.mark.skipif("OTHER_PYTHON" not in os.environ, reason="needs a second environment")
def test_library_serves_the_hosts_of_another_release(path):
    def run(script, *arguments):
        environment = os.environ | {
            "PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'tests/helpers'}:{ROOT / 'benchmarks'}"
        }
        command = [os.environ["OTHER_PYTHON"], "-c", script, *arguments]
        return subprocess.check_output(command, env=environment, text=True)

    printed = run(PYTHON_HOST + "print(tvm_ffi.__version__, tvm_ffi.__path__[0])", path)
    version, folder = printed.splitlines()[-1].split(" ", 1)
    assert version != sys.modules["tvm_ffi"].__version__
    assert printed.startswith(REFUSAL)
    assert run_cxx_host(path, Path(folder)).startswith(f"15 a longer text\n{REFUSAL}")
