"""The docs' snippets run, their links lead somewhere, and the reference matches the code."""

import functools
import inspect
import re
from pathlib import Path

import pytest
from fake_driver.tensors import plain_tensors_on_gpu
from libraries import cmake, workers_in_this_process
from processes import ROOT
from snippets import DOCS, GIVEN, blocks_of, run_page

import cubin_launcher as cl
from cubin_launcher import limits
from cubin_launcher.kernels.c_types import demangle
from cubin_launcher.library.format import tuning_record

PAGES = [*ROOT.glob("*.md"), *DOCS.glob("*.md")]


def test_readme_example_launches(run_python):
    assert "works" in run_python(
        "import runpy; runpy.run_module('quick_start', run_name='__main__')"
    )


@pytest.mark.parametrize(
    ("page", "launched"),
    [
        ("kernels", ["saxpy", "saxpy", "add", "get", "affine", "clear", "add_kernel"]),
        ("jit", ["_rms_norm_forward_kernel"]),
        ("builtin-steps", ["elementwise_step"]),
        ("calls", ["scale"]),
        ("graphs", []),
        ("outside-state", []),
        ("real-calls", ["scale", "scale"]),
        (
            "training",
            ["_softmax_single_block_forward_kernel", "_softmax_single_block_backward_kernel"],
        ),
    ],
)
def test_page_runs(driver, monkeypatch, tmp_path, page, launched):
    monkeypatch.chdir(tmp_path)
    with plain_tensors_on_gpu(), workers_in_this_process():
        run_page(page, "cpu")
    names = (re.findall(r"\w+(?=[<(]|$)", demangle(each.symbol))[0] for each in driver.launches)
    assert [*names] == launched


def test_guide_shows_what_explain_prints(driver, caplog):
    caplog.set_level("INFO", "cubin_launcher")  # So that the guide's own level is undone.
    with plain_tensors_on_gpu():
        printed = run_page("guide", "cpu").fast_scale.explain()
    (shown,) = blocks_of("guide", "text")
    assert re.match(re.escape(shown).replace(re.escape("..."), ".*"), printed)
    assert "tracing scale: 4096 >= x.shape[0], from " in caplog.text


HOST = """
#include <tvm/ffi/extra/module.h>
{includes}
void Serve(int device, void* stream, DLTensor* x, DLTensor* weight, DLTensor* y, DLTensor* rstd,
           DLTensor* workspace) {{
{statements}
}}
int main() {{}}
"""


def test_page_on_libraries_builds_what_the_cpp_page_links(driver, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with plain_tensors_on_gpu():
        assert run_page("libraries", "cpu").y.shape == (8, 4096)
    includes, statements = "".join(blocks_of("cpp", "cpp")).split("\n", 1)
    Path("server.cc").write_text(HOST.format(includes=includes, statements=statements))
    start = (
        "cmake_minimum_required(VERSION 3.18)\nproject(p CXX)\nadd_executable(server server.cc)\n"
    )
    Path("CMakeLists.txt").write_text(start + blocks_of("cpp", "cmake")[0])
    cmake("-S", ".", "-B", "host", f"-DCMAKE_PREFIX_PATH={tmp_path}/build/ops")
    cmake("--build", "host")


def test_tuning_record_of_the_docs_is_one(tmp_path):
    (path := tmp_path / "record.json").write_text(*blocks_of("formats", "json"))
    assert tuning_record.read_record(path)[0].config["BLOCK"] == 1024


def test_each_page_with_python_is_run():
    assert {page.stem for page in DOCS.glob("*.md") if blocks_of(page.stem)} == set(GIVEN)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_reference_has_each_public_name_with_its_signature():
    listed = dict(re.findall(r"`cl\.([\w.]+)(\(.*?\))?`", (DOCS / "api.md").read_text()))
    methods = {f"Library.{name}" for name in vars(cl.Library) if name[0] != "_"}
    assert set(listed) == {*cl.__all__, *methods, "__version__"}
    for name, text in listed.items():
        if text:
            signature = inspect.signature(functools.reduce(getattr, name.split("."), cl))
            bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
            assert str(inspect.Signature(bare)).replace("Ellipsis", "...") == text


def test_limits_are_stated():
    stated = re.findall(r"^\| [^|]+ \| ([\d,]*\d)", (DOCS / "limits.md").read_text(), re.MULTILINE)
    counts = limits.MAX_STEPS, limits.MAX_GUARDS, limits.MAX_EXPRESSION_DEPTH, limits.MAX_PLANS
    rest = (
        limits.MAX_PLANS,
        limits.MAX_PATHS,
        limits.MAX_RETRACES,
        limits.MAX_PATCHED_PLANS,
        limits.MAX_FILE_BYTES // 2**30,
    )
    assert stated[:9] == [f"{n:,}" for n in (*counts, *rest)]
