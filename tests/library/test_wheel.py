"""A library's wheel: what is in it, what it needs, and what its functions send."""

import importlib
import pickle
import platform
import re
import runpy
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fake_driver
import numpy
import pytest
import serving_calls
import torch
import tvm_ffi
from fake_driver import cupy
from fake_driver.tensors import Foreign, empty, gpu, plain_tensors_on_gpu
from libraries import build_in_this_process, cmake, command_line, library_of, vector
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename
from sample_kernels import scaled, with_views
from signatures import BIAS, STRIDED, Mode, chosen, sent
from stored import FORMATS

import cubin_launcher as cl
from cubin_launcher.library.build import platform_tag

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def shipped_library():
    library, n = cl.Library("shipped"), cl.Dim("n", max=64)
    library.add("f", chosen, STRIDED, bool, "mean", Mode, BIAS)
    library.add("scaled", scaled, vector(n), float)
    library.add("twice", lambda x: scaled(scaled(x)), vector(n))
    library.add("with_views", with_views, cl.TensorSpec((4, 6), "float32"), float)
    library.add("changed", lambda x: [x.add_(1).detach(), {"dtype": x.dtype}], vector(4))
    return library


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    built = build_in_this_process(shipped_library(), tmp_path_factory.mktemp("built"), wheel=True)
    (found,) = built.parent.glob("*.whl")
    return found


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    """A folder of packages that has the wheel's, and tvm-ffi."""
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([*PIP, "install", "-q", "--no-deps", "--target", folder, wheel], check=True)
    (folder / "tvm_ffi").symlink_to(Path(tvm_ffi.__file__).parent)
    return folder


@pytest.fixture(scope="module")
def ops(site):
    with mock.patch.object(sys, "path", [str(site), *sys.path]):
        yield importlib.import_module("shipped")


@pytest.fixture
def cupy_array(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    cupy.state.allocations.clear()
    return lambda *shape: cupy.like(numpy.empty(shape, numpy.float32))


def test_module_has_the_members_that_load_gives(ops, site):
    loaded = cl.load(site / "shipped")
    public = [name for name in vars(loaded) if not name.startswith("_")]
    assert sorted(public) == [name for name in dir(ops) if not name.startswith("_")]
    assert (ops.f.__name__, ops.f_into.__doc__) == ("f", loaded.f_into.__doc__)
    assert pickle.loads(pickle.dumps(ops.scaled)) is ops.scaled
    with pytest.raises(AttributeError, match="no function 'g'; it has preload, f, f_into"):
        ops.g  # noqa: B018


def described(result, x):
    def one(value):
        if not isinstance(value, torch.Tensor):
            return value
        shares = value.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
        return value.dtype, value.shape, value.stride(), value.storage_offset(), shares

    return torch.utils._pytree.tree_map(one, result)


def test_torch_call_is_that_of_load(driver, ops, site):
    driver.set_torch_stream(44)
    x = empty(5, 6)[1:]
    results = [each.with_views(x, 3) for each in (ops, cl.load(site / "shipped"))]
    assert described(results[0], x) == described(results[1], x)
    ours, theirs = driver.launches[:2], driver.launches[2:]
    assert [(s.code, s.grid, s.stream) for s in ours] == [(s.code, s.grid, 44) for s in theirs]
    y = results[0][0]
    assert ours[0].integers[:2] == [x.data_ptr(), y.data_ptr()]
    assert y.untyped_storage().resizable()


def test_quick_allocation_serves_only_the_current_device(driver, ops):
    made = []

    def quick_empty(*layout):
        made.append(torch._C._dynamo.guards._empty_strided_cpu(*layout))
        return made[-1]

    ops.scaled(empty(4), 2.0)
    framework = ops._runtime.frameworks.framework_for(1, "scaled")
    with mock.patch.multiple(framework, quick_empty=quick_empty, current_device=lambda: 0):
        assert [id(ops.scaled(empty(4), 2.0))] == [*map(id, made)]
        assert ops.scaled(empty(4, device=1), 2.0).shape == (4,) and len(made) == 1


def test_keywords_choices_and_numbers_of_any_class(driver, ops):
    x = empty(5, 48)[:, :32]
    assert ops.f(x, mode=Mode.SAFE, causal=numpy.bool_(True)).shape == (6,)
    assert ops.f(x, mode=numpy.str_("SAFE"), causal=True).shape == (6,)
    assert sent(driver) == (48, 1110)
    ops.f_into(x, False, "FAST", empty(32), empty(5), workspace=empty(1024))
    assert sent(driver) == (48, 101)
    ops.scaled(empty(4), numpy.float32(1.5))
    assert driver.launches[-1].unpack("QQfiQQ")[2] == 1.5
    assert [*ops.scaled_resolve((7,), 1.0)["shapes"][0]] == [7]


def test_change_in_place_is_seen_by_autograd(driver, ops):
    x = empty(4).requires_grad_()
    with torch.no_grad():
        view, rest = ops.changed(x)
    assert (x._version, view._version, view.requires_grad) == (1, 1, False)
    assert (view.data_ptr(), rest) == (x.data_ptr(), {"dtype": torch.float32})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (empty(65), 1.0), ValueError, "n from 1 to 64"),
        (lambda: (torch.empty(4), 1.0), ValueError, "must be on a CUDA device, got cpu"),
        (lambda: (empty(4).requires_grad_(), 1.0), ValueError, "requires grad"),
        (lambda: (gpu(torch._neg_view(torch.empty(4))), 1.0), ValueError, "lazy negation"),
        (lambda: (torch.eye(2).to_sparse(), 1.0), TypeError, "must be a tensor, got another"),
        (lambda: (empty(4), [1.0]), TypeError, "'factor' must be a float"),
        (lambda: (empty(4), 2**70), TypeError, "'factor' must be a float"),
        (lambda: (empty(4), Foreign(torch.empty(4))), TypeError, "got a mix"),
        (lambda: (), TypeError, "takes 2 arguments, got 0"),
    ],
)
def test_bad_call_is_refused_before_any_launch(driver, ops, arguments, error, message):
    with pytest.raises(error, match=message):
        ops.scaled(*arguments())
    with pytest.raises(TypeError, match="unknown keyword, 'y'"):
        ops.scaled(y=1)
    assert not driver.launches


def test_cupy_call_has_its_stream_pool_and_arrays(driver, ops, cupy_array):
    x = cupy_array(4, 6)
    with cupy.using_stream(55):
        y, turned, _, _, bits, *_ = ops.with_views(x, 3.0)
    assert [launch.stream for launch in driver.launches] == [55, 55]
    assert cupy.state.allocations == [(96, 0, 55)] * 2
    assert (turned.strides, turned.data.ptr) == ((4, 24), y.data.ptr)
    assert (bits.dtype, bits.data.ptr) == (numpy.int32, x.data.ptr + 28)


def test_temporary_of_a_captured_cupy_call_belongs_to_the_graph(driver, ops, cupy_array):
    driver.set_capturing(55)
    with cupy.using_stream(55):
        ops.twice(cupy_array(4))
    assert cupy.state.allocations == [(16, 0, 55)]
    assert driver.count("cuMemAllocAsync") == driver.count("cuMemFreeAsync") == 1


def test_other_tensors_follow_tvm_ffis_conventions(driver, ops):
    assert isinstance(ops.scaled(factor=2.0, x=Foreign(torch.empty(4))), tvm_ffi.Tensor)
    assert isinstance(ops.scaled.ffi, tvm_ffi.Function)


def test_threads_share_a_function_and_nothing_is_kept(driver, ops):
    x = empty(8)
    before = sys.getrefcount(x)
    with ThreadPoolExecutor(4) as pool:
        assert {*pool.map(lambda _: ops.twice(x).shape, range(400))} == {(8,)}
    assert (len(driver.launches), sys.getrefcount(x)) == (800, before)


def test_package_needs_no_torch_triton_or_cubin_launcher(site, run_python):
    script = f"""
        import ctypes, sys

        sys.modules.update(dict.fromkeys(["torch", "triton", "numpy", "cubin_launcher"]))
        sys.path.insert(0, {str(site)!r})
        driver = ctypes.CDLL({str(fake_driver.load().lib._name)!r})
        import shipped

        shipped.preload(0)
        print(*shipped.scaled_resolve((7,), 1.0)["shapes"][0])
    """
    assert run_python(script, CXX="none", PATH="") == "7\n"


def test_header_and_cmake_package_serve_from_where_they_are_installed(site, tmp_path):
    assert sys.prefix not in (site / "shipped/shippedConfig.cmake").read_text()
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(p CXX)\nadd_executable(host host.cc)\n"
        "find_package(shipped CONFIG REQUIRED)\ntarget_link_libraries(host shipped::shipped)\n"
    )
    (tmp_path / "host.cc").write_text(
        "#include <shipped.h>\nint main() {\n  int64_t size = 7;\n"
        "  DLTensor x{nullptr, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, nullptr, 0};\n"
        "  return shipped::scaled_resolve(&x, 1.0).shapes[0][0];\n}\n"
    )
    cmake("-S", tmp_path, "-B", tmp_path / "host", f"-DCMAKE_PREFIX_PATH={site}")
    cmake("--build", tmp_path / "host")
    assert subprocess.run([tmp_path / "host/host"]).returncode == 7


def test_type_checker_knows_the_functions(site, tmp_path):
    (tmp_path / "shipped").symlink_to(site / "shipped")
    (tmp_path / "user.py").write_text("import shipped\nshipped.scaled(0, 1.0)\nshipped.scaled(0)\n")
    command = [sys.executable, "-m", "mypy", "--config-file=", "user.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"^(\S+): error", printed, re.MULTILINE) == ["user.py:3"], printed


def test_tag_is_this_machines_and_the_only_requirement_is_tvm_ffi(wheel):
    (tag,) = parse_wheel_filename(wheel.name)[3]
    assert tag in sys_tags() and str(tag).startswith("cp310-abi3-manylinux_2_")
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (name for name in archive.namelist() if name.endswith("METADATA"))
        required = re.findall("Requires-Dist: ([a-z-]+)", archive.read(metadata).decode())
    assert required == ["apache-tvm-ffi"]


def test_tag_follows_what_the_code_needs():
    versions = ["GLIBC_2.34", "GLIBCXX_3.4", "GLIBCXX_3.4.29", "CXXABI_1.3.9", "GLIBCXX_3.4.99"]
    assert [*map(platform_tag.first_with, versions)] == [34, 17, 34, 24, None]
    needs_torch = Path(torch._C.__file__).read_bytes()
    assert platform_tag.platform_tag([needs_torch]) == f"linux_{platform.machine()}"


def test_version_follows_the_contents_and_an_outdated_wheel_is_removed(wheel, tmp_path):
    def build(library, **options):
        return [*build_in_this_process(library, tmp_path, **options).parent.glob("*.whl")]

    (again,) = build(library := shipped_library(), wheel=True)
    assert (again.name, again.read_bytes()) == (wheel.name, wheel.read_bytes())
    library.add("more", scaled, vector(4))
    (changed,) = build(library, wheel=True)
    assert changed.name != wheel.name
    assert [path.name.split("-")[1] for path in build(library, wheel="1.2-RC1")] == ["1.2rc1"]
    assert build(library) == []


def test_command_line_writes_a_wheel_and_clean_removes_it(tmp_path):
    done = command_line("build", FORMATS / "ops_2.py", "--arch=sm_90", "--out", tmp_path, "--wheel")
    assert done.returncode == 0 and len([*tmp_path.glob("ops/ops-0+*.whl")]) == 1, done.stderr
    command_line("clean", tmp_path)
    assert not [*tmp_path.rglob("*.whl")]


def test_serving_example_accepts_its_ranges(driver, tmp_path):
    ops = cl.load(build_in_this_process(runpy.run_path(serving_calls.DEFINITION)["lib"], tmp_path))
    with plain_tensors_on_gpu():
        for name, args in serving_calls.calls(20, "cpu"):
            result = getattr(ops, name)(*args)
            assert len(result if name == "paged_attention" else result[0]) == len(args[0])


def test_bad_option_is_refused_before_the_build(tmp_path):
    with pytest.raises(ValueError, match="a version such as '1.2.0', got 'latest'"):
        library_of(scaled, vector(4)).build(tmp_path, "sm_90", wheel="latest")
    (library := cl.Library("json")).add("f", scaled, vector(4))
    with pytest.raises(ValueError, match="that Python has, got 'json'"):
        library.build(tmp_path, "sm_90", wheel=True)
