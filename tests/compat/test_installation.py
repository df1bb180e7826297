"""The shim builds against any installation of its dependencies, once, and says that it does."""

import multiprocessing
import os
import time

import pytest
import torch
from fake_driver.tensors import Foreign, empty

import cubin_launcher as cl
from cubin_launcher import disk_cache
from cubin_launcher.compat import installation, tvm_ffi_api
from cubin_launcher.shim import build, slow_builds


def test_address_is_read_as_the_oldest_tvm_ffi_needs():
    x = empty(8)[3:]
    for byte_offset in (0, 12):
        imported = tvm_ffi_api.tvm_ffi.from_dlpack(Foreign(x, byte_offset=byte_offset).__dlpack__())
        assert (
            tvm_ffi_api._read_address(imported) == tvm_ffi_api.address_of(imported) == x.data_ptr()
        )


@pytest.fixture
def other_torch(tmp_path, monkeypatch):
    """Makes torch seem to be in site-packages/torch, with its libraries in the given folder."""

    def install(libraries, contents=b""):
        (folder := tmp_path / libraries).mkdir(parents=True, exist_ok=True)
        (folder / "library").write_bytes(contents)
        monkeypatch.setattr(torch, "__path__", [str(tmp_path / "site-packages/torch")])
        monkeypatch.setattr(installation, "loaded_library", lambda name: folder / "library")

    return install


@pytest.mark.parametrize(
    ("libraries", "headers"),
    [
        ("site-packages/torch/lib", "site-packages/torch/include"),
        ("lib", "include"),
        ("usr/lib/x86_64-linux-gnu", "usr/include"),
    ],
    ids=["wheel", "conda", "Debian"],
)
def test_torchs_headers_are_found_beside_its_libraries(other_torch, tmp_path, libraries, headers):
    other_torch(libraries)
    (tmp_path / "site-packages/torch/include").mkdir(parents=True)  # Conda's has others in it.
    with pytest.raises(cl.CompileError, match=f"is in none of .*{headers}.*install torch again"):
        installation.torch_headers()
    (tmp_path / headers / "ATen/core").mkdir(parents=True)
    (tmp_path / headers / "ATen/core/Tensor.h").touch()
    assert installation.torch_headers() == tmp_path / headers


def test_shims_key_tells_builds_of_torch_and_cxx_libraries_apart(other_torch, monkeypatch):
    monkeypatch.setattr(build, "build_once", lambda *_, **__: None)
    paths = [build.shim_path()]
    for contents in (b"for the CPU", b"for CUDA"):
        other_torch("lib", contents)
        paths.append(build.shim_path())
    monkeypatch.setattr(installation, "cxx_library_name", lambda: "libstdc++.so.6.0.99")
    assert len({*paths, build.shim_path()}) == 4


def test_each_slow_build_says_one_line_and_a_warm_start_none(
    build_dir, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(build, "_compile_unit", lambda *_: b"object")
    monkeypatch.setattr(build, "link", lambda *_: b"library")
    monkeypatch.setattr(installation, "check_cxx_library", lambda *_: None)
    (tmp_path / "engine.h").touch()

    def said_by(action):
        action()
        action()
        return capsys.readouterr().err

    line = f"cubin_launcher: building {{}} into {build_dir}/shim; this is done once\n"
    assert said_by(build.shim_path) == line.format("the shim")
    assert said_by(build.runtime_objects) == ""
    next(build_dir.glob("shim/runtime-*.json")).unlink()
    assert said_by(build.runtime_objects) == line.format("the runtime")
    adapter = said_by(lambda: build.engine_object("tensorrt", tmp_path, "engine.h"))
    assert adapter == line.format("the adapter for tensorrt")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_of_processes_that_start_together_one_builds(build_dir, capfd):
    forking = multiprocessing.get_context("fork")
    together, builds = forking.Barrier(4), forking.Value("i")

    def slowly():
        builds.value += 1
        time.sleep(0.3)
        return {".o": b"whole"}

    def work():
        together.wait()
        files = slow_builds.build_once(disk_cache.Item("shim", "part", []), slowly, "a part")
        os._exit(files != {".o": b"whole"})

    processes = [forking.Process(target=work) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert (builds.value, capfd.readouterr().err.count("building a part")) == (1, 1)
    assert not any(map(disk_cache.is_draft, build_dir.rglob("*")))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_killed", [True, False])
def test_builder_that_is_killed_or_stuck_holds_up_no_other(build_dir, monkeypatch, is_killed):
    forking, entry = multiprocessing.get_context("fork"), disk_cache.Item("shim", "part", [])
    started = forking.Event()
    stuck = forking.Process(
        target=slow_builds.build_once, args=(entry, lambda: started.set() or time.sleep(999), None)
    )
    stuck.start()
    try:
        started.wait()
        if is_killed:
            stuck.kill()
        else:
            monkeypatch.setattr(slow_builds, "_PATIENCE_SECONDS", 0.2)
        assert slow_builds.build_once(entry, lambda: {".o": b"mine"}, None) == {".o": b"mine"}
    finally:
        stuck.kill()
        stuck.join()


def test_shim_that_needs_a_newer_cxx_library_than_the_loaded_one_is_refused():
    shim = build.shim_path().read_bytes()
    installation.check_cxx_library(shim, "c++")
    with pytest.raises(cl.CompileError, match=r"needs GLIBCXX_9\.4.*libstdcxx.*or set CXX"):
        installation.check_cxx_library(shim.replace(b"GLIBCXX_3.4", b"GLIBCXX_9.4"), "c++")
