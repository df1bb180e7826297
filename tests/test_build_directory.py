"""Whatever happens to the folders that a build writes, it gives a whole result or says why not."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import fake_driver
import pytest
from fake_driver.tensors import empty
from libraries import build_in_this_process, library_of, vector
from sample_kernels import SAXPY, scaled

import cubin_launcher as cl
from cubin_launcher import disk_cache
from cubin_launcher.compat.tvm_ffi_api import tvm_ffi
from cubin_launcher.library.format import tuning_record
from cubin_launcher.shim import build

AWKWARD = "a $b é"


def with_native_code(folder):
    """A build directory with no kernel, but with the C++ that would take a minute to compile."""
    runtime = build._item("runtime", build._RUNTIME_FOLDERS).path(".json")
    for entry in (build.shim_path(), runtime, fake_driver.load().path):
        (folder / entry.parent.name).mkdir(parents=True, exist_ok=True)
        for path in entry.parent.glob(f"{entry.stem}.*"):
            shutil.copy(path, folder / entry.parent.name)
    return folder


@pytest.fixture
def cold(tmp_path, monkeypatch):
    folder = with_native_code(tmp_path / AWKWARD / "build")
    monkeypatch.setenv("CUBIN_LAUNCHER_BUILD_DIR", str(folder))
    return folder


def compile_cuda():
    return cl.cuda_kernel(SAXPY, "saxpy").compile("sm_90")


def compile_triton():
    return cl.jit(scaled).compile("sm_90", vector(16))[0]


def build_library(folder):
    return build_in_this_process(library_of(scaled, vector(16)), folder)


def drafts_in(folder):
    return list(filter(disk_cache.is_draft, folder.rglob("*")))


def test_four_builders_at_once_agree(cold, run_python, tmp_path, driver):
    script = """
        import multiprocessing
        from test_build_directory import build_library, compile_cuda, compile_triton

        forking = multiprocessing.get_context("fork")
        together = forking.Barrier(4)

        def work(_):
            together.wait()
            digests = compile_cuda().digest, compile_triton().digest
            together.wait()
            build_library("out")
            return digests

        with forking.Pool(4) as pool:
            print(*{digest for digests in pool.map(work, range(4), 1) for digest in digests})
    """
    assert sorted(run_python(script).split()) == sorted(
        [compile_cuda().digest, compile_triton().digest]
    )
    cl.load(tmp_path / "out/ops").f(empty(16))
    assert len(driver.launches) == 1
    assert not drafts_in(tmp_path)


def test_builder_killed_in_each_write_leaves_nothing_that_is_used(run_python, tmp_path):
    script = f"""
        import os, pathlib, signal, cubin_launcher as cl

        def compiled():
            return cl.cuda_kernel({SAXPY!r}, "saxpy").compile("sm_90")

        def dying_write(path, data, write=pathlib.Path.write_bytes):
            global writes_left
            write(path, data if writes_left else data[: len(data) // 2])
            if (writes_left := writes_left - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)

        whole = compiled().data
        for writes_left in range(3):  # The CUBIN, its PTX and its metadata.
            cl.set_build_dir(f"build{{writes_left}}")
            if os.fork() == 0:
                pathlib.Path.write_bytes = dying_write
                compiled()
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]), compiled().path.read_bytes() == whole)
    """
    assert run_python(script).splitlines() == ["-9 True"] * 3
    for folder in tmp_path.glob("build?"):
        (draft,) = drafts_in(folder)
        assert draft in disk_cache.own_files(folder)  # So `clean` removes it.


@pytest.mark.parametrize("compile_kernel", [compile_cuda, compile_triton])
@pytest.mark.parametrize("suffix", [".cubin", ".ptx", ".json"])
@pytest.mark.parametrize("size", [0, 100])
def test_truncated_kernel_is_built_again(cold, compile_kernel, suffix, size):
    cubin = compile_kernel()
    whole = (path := cubin.path.with_suffix(suffix)).read_bytes()
    os.truncate(path, size)
    assert (compile_kernel().data, path.read_bytes()) == (cubin.data, whole)


def test_truncated_shim_is_built_again_instead_of_loaded(cold, monkeypatch):
    whole = (path := build.shim_path()).read_bytes()
    os.truncate(path, len(whole) // 2)
    monkeypatch.setattr(build, "_compile_folders", lambda *_: {})  # It would take a minute.
    monkeypatch.setattr(build, "link", lambda *_: whole)
    assert build.shim_path().read_bytes() == whole


def test_truncated_file_in_tritons_own_cache_is_named(cold, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    compile_triton().path.unlink()
    os.truncate(next(tmp_path.glob("triton/*/scale.cubin")), 100)
    with pytest.raises(cl.CompileError, match="no whole CUBIN for scale.*delete Triton's cache"):
        compile_triton()


@pytest.mark.parametrize(
    ("full", "action", "remedy"),
    [
        (AWKWARD, lambda out: compile_cuda(), "cl.set_build_dir"),
        (AWKWARD, lambda out: compile_triton(), "cl.set_build_dir"),
        ("/cubin_launcher_", build_library, "another folder with TMPDIR"),
        ("/out/", build_library, "another folder"),
        ("/out/", lambda out: tuning_record.write_record(out / "ops.tuning.json", []), "tuning="),
    ],
    ids=["cuda", "triton", "linking", "library", "tuning record"],
)
def test_full_disk_is_reported_and_the_next_build_works(
    cold, tmp_path, monkeypatch, full, action, remedy
):
    def write_half(path, data, write=Path.write_bytes):
        if full not in str(path):
            return write(path, data)
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_half)
        with pytest.raises(cl.Error, match=f"No space left on device; make room there.*{remedy}"):
            action(tmp_path / "out")
    assert not drafts_in(tmp_path)
    action(tmp_path / "out")


def test_warm_directory_is_only_read_and_needs_no_compiler(cold, run_python, tmp_path):
    def last_changes():
        return {path: path.stat().st_mtime_ns for path in (cold, *cold.rglob("*"))}

    expected = [compile_cuda().digest, compile_triton().digest]
    before = last_changes()  # Permissions alone would not stop root.
    for path in before:
        path.chmod(0o555)
    script = """
        from test_build_directory import compile_cuda, compile_triton
        print(compile_cuda().digest, compile_triton().digest)
    """
    assert run_python(script, PATH=str(tmp_path)).split() == expected
    assert last_changes() == before


def test_every_folder_may_have_a_space_a_dollar_and_an_accent(cold, monkeypatch, driver):
    from tvm_ffi.cpp import extension

    home = cold.parent
    monkeypatch.setenv("TMPDIR", str(home))
    monkeypatch.setattr(tempfile, "tempdir", None)
    # As if the Python environment and this package were there too.
    for owner in (tvm_ffi.libinfo, extension):
        for finder in ("find_include_path", "find_dlpack_include_path", "find_libtvm_ffi"):
            found = Path(getattr(owner, finder)())
            (link := home / f"{owner.__name__}.{finder}").symlink_to(found.parent)
            monkeypatch.setattr(owner, finder, lambda path=link / found.name: str(path))
    (home / "csrc").symlink_to(build.source_dir())
    monkeypatch.setattr(build, "source_dir", lambda: home / "csrc")

    assert build._compile_unit(["error.cc"], {"headers": home}).startswith(b"\x7fELF")
    assert compile_cuda().path.is_relative_to(cold)
    path = build_library(home / "out")
    for ops in (cl.load(path), tvm_ffi.load_module(str(path))):
        ops.f(empty(16))
    assert len(driver.launches) == 2


def test_with_no_plain_temporary_folder_the_error_says_to_choose_one(cold, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(cold))
    monkeypatch.setattr(build, "_SPARE_TEMPORARY_FOLDERS", ())
    with pytest.raises(cl.Error, match=r"got '.*a \$b é/build'; choose another with TMPDIR"):
        build_library(cold / "out")
