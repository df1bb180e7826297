"""Libraries on a GPU. $CUBIN_LAUNCHER_TEST_LIBRARY names a corpus_library.py built elsewhere."""

import json
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import corpus
import pytest
import sample_kernels
import torch
import triton
from cxx_host import compile_host
from libraries import build_cpp_example, command_line, library_of, manifest_in, target_in, vector

import cubin_launcher as cl

from . import corpus_library

DEFINITION = f"{corpus_library.__file__}:make_library"
CASES = {**corpus.PLAIN, **corpus.FULL}
CASES["saxpy"] = corpus.Case(
    f"{corpus_library.__name__}:saxpy",
    lambda n, t: (0.5, t(n, dtype="float32"), t(n, dtype="float32")),
)
RANGES = corpus.LIBRARY_RANGES | {"saxpy": 2**20}

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="for sm_90"
)


def build(folder, *options, **environment):
    done = command_line(
        "build", DEFINITION, "--arch=sm_90", "--out", folder, *options, **environment
    )
    assert done.returncode == 0, done.stderr
    return folder / "ops" / "libops.so"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    built = os.environ.get("CUBIN_LAUNCHER_TEST_LIBRARY")
    built = built or build(tmp_path_factory.mktemp("built"), CUDA_VISIBLE_DEVICES="")
    return shutil.copy(built, tmp_path_factory.mktemp("alone"))


def sizes(name):
    generator = random.Random(0)
    return [1, RANGES[name], *(generator.randint(1, RANGES[name]) for _ in range(200))]


def checksum(tensor):
    return tensor.view(torch.int16).sum(dtype=torch.int64).item()


def parameters(name, args, kwargs):
    values = [*args, *kwargs.values()]
    return values if name == "saxpy" else [v for v in values if isinstance(v, torch.Tensor)]


def first(result):
    return result if isinstance(result, torch.Tensor) else result[0]


@pytest.mark.parametrize("name", RANGES)
def test_matches_eager_through_cl_load_and_through_bare_tvm_ffi(path, name, run_python, tmp_path):
    case, export = CASES[name], getattr(cl.load(path), name)
    eager = (lambda a, x, y: y + a * x) if name == "saxpy" else case.wrapper
    corpus.shorten_autotuning()
    for size in sizes(name):
        torch.manual_seed(size)
        args, kwargs = case.arguments(size)
        actual = export(*parameters(name, args, kwargs))
        corpus.assert_matches(actual, eager(*args, **kwargs), exact=False)

    # The other process has no eager, so it takes the first elements of inputs that are saved here.
    largest = parameters(name, *case.arguments(RANGES[name]))
    calls = []
    for size in sizes(name):
        shapes = [getattr(s, "shape", None) for s in specs_at(name, size)]
        values = [prefix(value, shape) for value, shape in zip(largest, shapes, strict=True)]
        calls.append((shapes, checksum(first(export(*values)))))
    torch.save((largest, calls), tmp_path / "calls.pt")
    run_python(f"""
        import math, sys
        sys.modules["triton"] = sys.modules["cubin_launcher"] = None
        import torch, tvm_ffi

        export = tvm_ffi.load_module({str(path)!r}).{name}
        largest, calls = torch.load("calls.pt")
        for shapes, expected in calls:
            pairs = zip(largest, shapes)
            result = export(*(x.view(-1)[: math.prod(s)].view(s) if s else x for x, s in pairs))
            result = result if isinstance(result, torch.Tensor) else result[0]
            assert result.view(torch.int16).sum(dtype=torch.int64).item() == expected, shapes
    """)


def specs_at(name, size):
    args, kwargs = CASES[name].arguments(size, corpus.spec)
    values = [*args, *kwargs.values()]
    return values if name == "saxpy" else [v for v in values if isinstance(v, cl.TensorSpec)]


def prefix(value, shape):
    return value.view(-1)[: torch.Size(shape).numel()].view(shape) if shape else value


def unaligned(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_empty(value.numel() + 1)[1:].view(value.shape).copy_(value)


@pytest.mark.parametrize("name", RANGES)
def test_callers_buffers_and_unaligned_pointers_give_the_same_results(path, name):
    ops = cl.load(path)
    ops.preload()
    export, into, resolve = (getattr(ops, name + form) for form in ("", "_into", "_resolve"))
    for size in (1, 2, 16, 100, 1024, RANGES[name]):
        values = parameters(name, *CASES[name].arguments(size))
        expected = export(*values)
        expected = expected if isinstance(expected, tuple) else (expected,)
        expected = [x for x in expected if isinstance(x, torch.Tensor)]
        for given in (values, list(map(unaligned, values))):
            answer = resolve(*(getattr(value, "shape", value) for value in given))
            assert list(map(tuple, answer["shapes"])) == [x.shape for x in expected]
            results = [torch.full_like(x, torch.nan) for x in expected]
            workspace = torch.empty(answer["workspace_bytes"] + 1, dtype=torch.uint8, device="cuda")
            allocated = torch.cuda.memory_stats()["allocation.all.allocated"]
            into(*given, *results, workspace[1:])
            assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocated
            corpus.assert_matches(results, expected, exact=given is values)


def test_cpp_host_matches_eager(path, tmp_path):
    args, _ = CASES["rms_norm"].arguments(RANGES["rms_norm"])
    tensors = {"x": args[0], "weight": args[1], "y": CASES["rms_norm"].wrapper(*args)[0]}
    for name, tensor in tensors.items():
        tensor.view(torch.int16).cpu().numpy().tofile(tmp_path / name)
    host = compile_host(Path(__file__).with_name("rms_norm_host.cc"), tmp_path / "host")
    printed = subprocess.check_output([host, path, *map(str, sizes("rms_norm"))], cwd=tmp_path)
    assert [float(error) < 1e-2 for error in printed.split()] == [True] * 202


def test_cpp_examples_compute_their_results(tmp_path):
    programs, library = build_cpp_example(tmp_path)
    for name in ("linked", "strided"):
        assert "every result matches" in subprocess.check_output([programs / name], text=True)
    assert subprocess.check_output([programs / "by_path", library]) == b"sigmoid(0) = 0.5\n"


def test_hiding_the_gpu_changes_nothing_and_the_record_carries_the_tuning(tmp_path):
    def built(name, *options, **environment):
        build(tmp_path / name, *options, **environment)
        return manifest_in(tmp_path / name)

    record = tmp_path / "record.json"
    with ThreadPoolExecutor() as pool:
        hidden = pool.submit(built, "hidden", CUDA_VISIBLE_DEVICES="")
        seen = pool.submit(built, "seen", "--no-tune")
        tuned, untuned = built("tuned", "--tuning", record), hidden.result()
    assert seen.result() == untuned
    assert built("replayed", "--tuning", record, CUDA_VISIBLE_DEVICES="") == tuned

    before, after = (
        manifest["exports"]["chunk_delta_rule"]["overloads"][0]["targets"]["sm_90"]["autotuned"]
        for manifest in (untuned, tuned)
    )
    assert {entry["kernel"] for entry in json.loads(record.read_text())["tuned"]} == set(after)
    assert [choice["configs"] for choice in before.values()] == [
        c["configs"] for c in after.values()
    ]
    assert {c["tuned"] for c in before.values()} == {False}
    assert {c["tuned"] for c in after.values()} == {True}


def test_stand_in_gives_the_config_lists_of_the_real_gpu(tmp_path, run_python):
    script = """
        import json, warnings, corpus, cubin_launcher as cl
        from cubin_launcher.library.build import recorded_configs as records
        from libraries import library_of

        case = corpus.FULL["chunk_delta_rule"]
        args, kwargs = case.arguments(100, corpus.spec)
        library_of(case.wrapper, *args, **kwargs).build(".", "sm_90", tune=False)
        jitted = cl.jit(case.wrapper)  # This process imported the package with the real GPU.
        jitted.compile(None, *args, **kwargs)
        sites = [site for site in jitted._plan_cache.recordings[0].sites if site.tuner]
        lists = [[records.config_fields(c.config) for c in site.candidates] for site in sites]
        print(json.dumps(dict(zip(map(records.kernel_name, sites), lists))))
    """
    real = json.loads(run_python(script))
    assert {name: c["configs"] for name, c in target_in(tmp_path)["autotuned"].items()} == real


def test_build_tunes_at_the_named_sizes_and_picks_the_faster_config(tmp_path):
    configs = [triton.Config({"BLOCK": 1}, num_warps=1), triton.Config({"BLOCK": 1024})]
    kernel = triton.autotune(configs, key=["n"])(sample_kernels.scale)

    def wrapper(x):
        y = torch.empty_like(x)
        kernel[sample_kernels.blocks_for(len(x))](x, y, 2.0, len(x))
        return y

    library = library_of(wrapper, vector(cl.Dim("n", max=2**24, tune_at=[2**20, 2**22])))
    f = cl.load(library.build(tmp_path)).f
    entries = json.loads((tmp_path / "ops.tuning.json").read_text())["tuned"]
    assert [(e["key"][0], e["config"]["BLOCK"]) for e in entries] == [(2**20, 1024), (2**22, 1024)]
    x = torch.randn(12345, device="cuda")
    assert torch.equal(f(x), 2 * x)


def test_doctor_sees_the_gpu():
    done = command_line("doctor")
    assert done.returncode == 0
    assert f"ok      GPU: {torch.cuda.get_device_name()} (sm_90" in done.stdout
