"""The wheel of examples/serving, built with the GPU hidden, computes what its wrappers do."""

import importlib
import runpy
import sys
import zipfile
from unittest import mock

import pytest
import serving_calls
import torch
from libraries import command_line


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    options = ["--arch", "sm_{}{}".format(*torch.cuda.get_device_capability()), "--wheel"]
    done = command_line(
        "build", serving_calls.DEFINITION, "--out", folder, *options, CUDA_VISIBLE_DEVICES=""
    )
    assert done.returncode == 0, done.stderr
    zipfile.ZipFile(next(folder.glob("serving/*.whl"))).extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def serving(site):
    with mock.patch.object(sys, "path", [str(site), *sys.path]):
        return importlib.import_module("serving")


@pytest.fixture(scope="module")
def wrappers():
    return runpy.run_path(serving_calls.DEFINITION)


def test_wheel_alone_matches_eager_over_its_ranges(site, wrappers, run_python, tmp_path):
    expected = [wrappers[name](*args) for name, args in serving_calls.calls(100, "cuda")]
    torch.save(expected, tmp_path / "expected.pt")
    script = f"""
        import sys

        sys.modules["triton"] = sys.modules["cubin_launcher"] = None
        sys.path.insert(0, {str(site)!r})
        import serving, serving_calls, torch

        pairs = zip(serving_calls.calls(100, "cuda"), torch.load("expected.pt"), strict=True)
        for (name, args), expected in pairs:
            torch.testing.assert_close(getattr(serving, name)(*args), expected)
    """
    run_python(script, CXX="none")


def test_results_are_torchs_own_on_its_stream_and_in_a_graph(serving, wrappers):
    x, stream = torch.zeros(64, 128, device="cuda").half(), torch.cuda.Stream()
    serving.preload(0), torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A launch on any other stream would see the zeros.
        before = torch.cuda.memory_allocated()
        values, scales = serving.quantize(x.fill_(2))
        assert torch.cuda.memory_allocated() - before == values.nbytes + scales.nbytes
        assert (values == 127).all() and values.untyped_storage().resizable()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = serving.quantize(x)
    x.normal_(), graph.replay()
    torch.testing.assert_close(captured, wrappers["quantize"](x))


def test_results_are_cupys_own_on_its_stream(serving, wrappers):
    cupy = pytest.importorskip("cupy")
    for name, args in serving_calls.calls(6, "cuda"):
        expected = wrappers[name](*args)
        torch.cuda.synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            arrays = [cupy.from_dlpack(x) if torch.is_tensor(x) else x for x in args]
            results = getattr(serving, name)(*arrays)
            stream.synchronize()
        if name == "paged_attention":
            results, expected = (results,), (expected,)
        assert {type(each) for each in results} == {cupy.ndarray}
        torch.testing.assert_close((*map(torch.from_dlpack, results),), expected)
