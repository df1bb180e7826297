"""The files that NVRTC reads, and the files that its CUBINs cite."""

import logging
import os
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest

import cubin_launcher as cl
from cubin_launcher import disk_cache, limits, locks
from cubin_launcher.kernels import nvrtc_client

KERNEL = "\n__global__ void k(int* x) { *x = N; }"
ASSERTING = '#include "check.h"\n__global__ void k(int* x) {\n  assert(x[0]);\n  check(x);\n}'
CHECK = {"check.h": "\n__device__ void check(int* x) { assert(x[1]); }"}


def compiled(text, **options):
    return cl.cuda_kernel(text, "k", **options).compile("sm_90")


def cited_by(cubin):
    return sorted({*map(os.fsdecode, re.findall(rb"/[^\0]*/sources/\w+/[\w.]+", cubin.data))})


@pytest.mark.parametrize("kind", ["large", "endless", "pipe"])
def test_file_that_is_too_large_or_has_no_end_is_refused(tmp_path, kind):
    (path := tmp_path / "n.h").write_text("#define N 1")
    text = f'#define FILE "{path}"\n#include FILE{KERNEL}'
    compiled(text)  # So that the look-up meets the file too.
    if kind == "large":
        os.truncate(path, limits.MAX_FILE_BYTES + 1)
    else:
        path.unlink()
        os.mkfifo(path) if kind == "pipe" else path.symlink_to("/dev/zero")
    for source in (text, path):
        with pytest.raises(ValueError, match=r"n\.h must (have at most 1,073|be a regular file)"):
            compiled(source)


def test_header_that_changes_during_a_compile_is_keyed_as_it_was_read(tmp_path, monkeypatch):
    def result():
        return compiled(f"#include <n.h>{KERNEL}", include_dirs=[tmp_path]).data

    def run_between_edits(*args, run=nvrtc_client.run):
        header.write_text("#define N 2")
        output = run(*args)
        header.write_text("#define N 1")
        return output

    (header := tmp_path / "n.h").write_text("#define N 1")
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc_client, "run", run_between_edits)
        raced = result()
    assert result() == compiled(f"#define N 1{KERNEL}").data != raced


def test_warm_directory_serves_each_earlier_state_with_no_write(build_dir, monkeypatch, caplog):
    folder = build_dir.parent / "include"
    folder.mkdir()
    (folder / "other.h").write_text("#define N 2")

    def results():
        for text in ("#define N 1", '#include "other.h"'):
            (folder / "n.h").write_text(text)
            yield compiled(f"#include <cstdint>\n#include <n.h>{KERNEL}", include_dirs=[folder])

    first = [cubin.data for cubin in results()]
    cl.set_build_dir(shutil.move(build_dir, build_dir.with_name("moved")))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(disk_cache, "publish", None)
    caplog.set_level(logging.DEBUG, "cubin_launcher")
    assert [cubin.data for cubin in results()] == first
    assert first[0] != first[1]
    assert "compiling" not in caplog.text


def test_nvrtc_whose_files_cannot_be_watched_is_refused(monkeypatch, build_dir):
    offsets = nvrtc_client._offsets() | {"import_offsets": []}
    monkeypatch.setattr(nvrtc_client, "_offsets", lambda: offsets)
    with pytest.raises(cl.CompileError, match="cannot tell which files .*libnvrtc.* reads"):
        compiled(f"#define N 1{KERNEL}")


def test_assertion_in_text_cites_a_file_that_holds_the_text(build_dir):
    cl.set_build_dir(root := build_dir / "é $x y")
    cited = cited_by(compiled(ASSERTING, headers=CHECK))
    texts = {Path(path).name: Path(path).read_text() for path in cited}
    assert texts == {"source.cu": ASSERTING, **CHECK}
    assert {*map(Path, cited)} < {*disk_cache.own_files(root)}  # So `clean` removes them.


def test_cited_file_follows_the_build_directory_and_has_the_right_lines(build_dir):
    cubin = compiled(ASSERTING, headers=CHECK, options=["-lineinfo"])
    ptx = cubin.path.with_suffix(".ptx").read_text()
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]+)"', ptx))
    lines = {
        Path(files[file]).read_text().splitlines()[int(line) - 1]
        for file, line in re.findall(r"\.loc\s+(\d+) ([1-9]\d*)", ptx)
    }
    assert {"  assert(x[0]);", CHECK["check.h"].strip()} <= lines

    cl.set_build_dir(moved := shutil.move(build_dir, build_dir.with_name("moved")))
    shutil.rmtree(moved / "sources")
    cited = cited_by(compiled(ASSERTING, headers=CHECK, options=["-lineinfo"]))
    assert [Path(path).is_relative_to(moved) and Path(path).is_file() for path in cited] == [
        True
    ] * 2


def test_build_directory_whose_name_ptxas_cannot_parse_is_cited_by_relative_paths(build_dir):
    cl.set_build_dir(root := build_dir / 'a"b')
    cubin = compiled(ASSERTING, headers=CHECK, options=["-lineinfo"])
    cited = re.search(rb"sources/\w+/source.cu", cubin.data)[0].decode()
    assert (root / cited).read_text() == ASSERTING


def test_text_does_not_include_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "n.h").write_text("#define N 1")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cl.CompileError, match='open source file "n.h"'):
        compiled(f'#include "n.h"{KERNEL}')


@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_forked_while_another_thread_compiles_can_compile_that_kernel(monkeypatch, build_dir):
    kernel, parent = cl.cuda_kernel(f"#define N 1{KERNEL}", "k"), os.getpid()
    compiling, forked = threading.Event(), threading.Event()

    def run_after_fork(*args, run=nvrtc_client.run):
        if os.getpid() == parent:
            compiling.set()
            forked.wait(60)
        return run(*args)

    monkeypatch.setattr(nvrtc_client, "run", run_after_fork)
    monkeypatch.setattr(locks, "_LONGEST_DELAY_SECONDS", 0)  # As if the compile outlasted it.
    (thread := threading.Thread(target=kernel.compile, args=["sm_90"])).start()
    assert compiling.wait(60)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(kernel.compile("sm_90").symbol != "_Z1kPi")
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
