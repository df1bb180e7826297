"""The custom-op library in the real ONNX Runtime, and the models that cl.export_onnx writes.

To run on the fake driver, a copy of the library names the CPU's provider in place of CUDA's.
"""

import shutil
import struct

import numpy as np
import pytest
import sample_kernels
import torch
from fake_driver.tensors import plain_tensors_on_gpu
from libraries import (
    build_in_this_process,
    command_line,
    library_of,
    manifest_in,
    vector,
    workers_in_this_process,
)
from onnx_models import Model, export, graph_of, make_library, needs_onnxruntime
from sample_kernels import sigmoid
from signatures import library_of_choices, sent

import cubin_launcher as cl

pytestmark = [needs_onnxruntime, pytest.mark.filterwarnings("ignore::FutureWarning")]


def on_cpu(folder):
    """SessionOptions with the folder's library, made to run on the CPU's provider."""
    import onnxruntime

    data = (folder / "libops_onnxruntime.so").read_bytes()
    assert data.count(b"CUDAExecutionProvider") == 1
    (folder / "cpu.so").write_bytes(
        data.replace(b"CUDAExecutionProvider", b"CPUExecutionProvider\0")
    )
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / "cpu.so"))
    return options


def session_of(model, options):
    import onnxruntime

    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    built = build_in_this_process(make_library(), tmp_path_factory.mktemp("ort"), onnxruntime=True)
    return built.parent


@pytest.fixture(scope="module")
def run(folder):
    options = on_cpu(folder)
    return lambda x, *node, **attributes: session_of(graph_of(*node, **attributes), options).run(
        None, {"x": x}
    )


@pytest.fixture(autouse=True)
def quick_builds():
    with workers_in_this_process():
        yield


def symbols(driver):
    return [launch.symbol for launch in driver.launches]


def custom_nodes(folder):
    import onnx

    return [node for node in onnx.load(folder / "model.onnx").graph.node if node.domain]


def test_library_registers_for_the_cuda_provider_with_no_python_of_ours(folder, run_python):
    (folder / "one.onnx").write_bytes(graph_of("scaled", "FLOAT", {"y": "FLOAT"}, factor=2.0))
    script = f"""
        import onnxruntime, pytest

        options = onnxruntime.SessionOptions()
        with pytest.raises(Exception, match="not a registered function/op"):
            onnxruntime.InferenceSession("{folder}/one.onnx", options, ["CPUExecutionProvider"])
        options.register_custom_ops_library("{folder}/libops_onnxruntime.so")
        with pytest.raises(Exception, match="NOT_IMPLEMENTED.*scaled"):
            onnxruntime.InferenceSession("{folder}/one.onnx", options, ["CPUExecutionProvider"])
        assert "{folder}/libtvm_ffi.so" in open("/proc/self/maps").read()
    """
    run_python(script)


@pytest.mark.parametrize("rows", [1, 5, 64])
def test_attributes_shapes_and_several_results(driver, run, rows):
    x, outputs = np.ones((rows, 32), "f4"), {"y": "FLOAT", "t": "FLOAT", "n": "INT64"}
    results = run(x, "several", "FLOAT", outputs, factor=0.25, count=2**40)
    assert [(y.shape, y.dtype) for y in results] == [
        ((rows, 32), "f4"),
        ((32, rows), "f4"),
        ((2,), "i8"),
    ]
    first, second, fill, _ = driver.launches
    assert (first.integers[0], first.params[2]) == (x.ctypes.data, struct.pack("f", 0.25))
    assert first.integers[1] == second.integers[0] != second.integers[1]
    assert 2**40 in fill.integers


def test_copy_that_nothing_uses_is_skipped_and_other_results_get_scratch(driver, run):
    run(np.ones((5, 32), "f4"), "several", "FLOAT", {"y": "FLOAT"}, factor=1, count=1)
    assert symbols(driver) == ["scale", "scale", "elementwise_step"]
    assert driver.launches[-1].integers[0] != 0


def test_choices_are_attributes_and_an_optional_input_may_be_missing(driver, tmp_path):
    options = on_cpu(build_in_this_process(library_of_choices(), tmp_path, onnxruntime=True).parent)

    def run(inputs, **attributes):
        given = {"x": np.ones((5, 32), "f4"), "bias": np.ones(32, "f4")}
        session = session_of(graph_of("f", "FLOAT", {"y": "FLOAT"}, inputs, **attributes), options)
        (y,) = session.run(None, {name: given[name] for name in inputs if name})
        return len(y), sent(driver)[1]

    assert run(["x"], causal=1, kind="mean", mode="SAFE") == (6, 1110)
    assert run(["x", ""], causal=0, kind="mean", mode=7) == (5, 110)
    assert run(["x", "bias"], causal=0, kind="sum", mode="FAST") == (5, 1)
    with pytest.raises(Exception, match="'kind' must be one of 'sum', 'mean', got None"):
        run(["x"], causal=0, mode="FAST")


def test_overload_follows_the_dtype(driver, run):
    for dtype, kind in [("f4", "FLOAT"), ("f2", "FLOAT16")]:
        assert run(np.ones(4, dtype), "scaled", kind, {"y": kind}, factor=2.0)[0].dtype == dtype
    assert len({launch.code for launch in driver.launches}) == 2


@pytest.mark.parametrize("op", ["bumped", "in_place_if_short"])
def test_input_that_is_written_is_copied_first(driver, run, op):
    x = np.arange(4, dtype="f4")
    run(x, op, "FLOAT", {"y": "FLOAT"})
    copy, kernel, *_ = driver.launches
    assert (copy.symbol, copy.integers[1:]) == ("memcpy", [x.ctypes.data, 16])
    assert kernel.integers[0] == copy.integers[0] != x.ctypes.data


def test_input_that_this_plan_leaves_alone_is_copied_only_if_asked_for(driver, run):
    x = np.arange(16, dtype="f4")
    run(x, "in_place_if_short", "FLOAT", {"y": "FLOAT"})
    assert "memcpy" not in symbols(driver)
    _, after = run(x, "in_place_if_short", "FLOAT", {"y": "FLOAT", "after": "FLOAT"})
    assert (after == x).all()


def test_errors_arrive_as_statuses_with_nothing_launched(driver, run):
    node = "scaled", "FLOAT", {"y": "FLOAT"}
    with pytest.raises(Exception, match="INVALID_ARGUMENT.*'x' must have rows from 1 to 64"):
        run(np.ones(65, "f4"), *node, factor=2.0)
    with pytest.raises(Exception, match="must have a float attribute 'factor'"):
        run(np.ones(4, "f4"), *node)
    with pytest.raises(Exception, match="the one that the model was exported with, 12ab"):
        run(np.ones(4, "f4"), *node, factor=2.0, library_digest="12ab")
    driver.fail_once("cuLaunchKernelEx", 2)
    with pytest.raises(Exception, match="cuLaunchKernelEx failed for scale"):
        run(np.ones(4, "f4"), *node, factor=2.0)
    assert driver.launches == []


def test_missing_header_says_where_to_get_it(tmp_path):
    with pytest.raises(cl.CompileError, match="needs onnxruntime_c_api.h.*conda-forge's"):
        make_library().build(tmp_path, "sm_90", onnxruntime=tmp_path)


@pytest.mark.parametrize(
    ("wrapper", "spec", "message"),
    [
        (lambda x: x.view(torch.complex64), vector(8), "dtypes that the engine has, got complex64"),
        (lambda x: len(x), vector(8), "take a tensor, and return or write one"),
        (
            lambda x: x.half() if len(x) > 4 else x.clone(),
            vector(cl.Dim("n", max=9)),
            "dtypes that follow",
        ),
    ],
)
def test_export_that_cannot_be_a_node_is_refused(wrapper, spec, message, tmp_path):
    with pytest.raises(ValueError, match=rf"for ONNX Runtime, f\(\) must .*{message}"):
        build_in_this_process(library_of(wrapper, spec), tmp_path, onnxruntime=True)


def test_folder_is_still_a_library_and_can_be_cleaned(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "ops", ignore=shutil.ignore_patterns("cpu.so", "*.onnx"))
    assert cl.load(tmp_path / "ops").scaled.__name__ == "scaled"
    assert command_line("clean", tmp_path).returncode == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("wrapper", "shape"),
    [
        (lambda x: x.new_empty(1 if len(x) == 1 else len(x), 3), [["size", 0, 0], 3]),
        (lambda x: x.new_empty(2 if len(x) == 1 else len(x)), None),
        (lambda x: x.new_empty(len(x), 1).squeeze(), None),
    ],
)
def test_manifest_has_a_shape_only_if_it_holds_in_every_plan(wrapper, shape, tmp_path):
    build_in_this_process(library_of(wrapper, vector(cl.Dim("n", max=9))), tmp_path)
    assert (
        manifest_in(tmp_path)["exports"]["f"]["overloads"][0]["result_tensors"][0]["shape"] == shape
    )


def test_model_with_layers_functions_and_operators(driver, tmp_path):
    views, gate = cl.jit(sample_kernels.with_views), cl.jit(sigmoid)
    with plain_tensors_on_gpu():
        operator = cl.to_torch(sample_kernels.scaled, "onnx_test::scaled", (torch.ones(4), 2.0))

    def forward(x, gain):
        y, _, tail, *_ = views(gate(gate(torch.relu(x) * gain)), 0.1)
        return operator(y, 3.0) + torch.ops.onnx_test.scaled(y, 3.0), tail

    _, folder = export(forward, tmp_path / "a b")
    assert {path.name for path in folder.iterdir()} == {
        "model.onnx",
        "libops_onnxruntime.so",
        "libtvm_ffi.so",
    }
    names = [node.op_type for node in custom_nodes(folder)]
    assert names[:3] == ["sigmoid_0", "sigmoid_0", "with_views_1"]
    assert set(names[3:]) == {"scaled_2"}
    assert [bool(name) for name in custom_nodes(folder)[2].output] == [True, False, True]
    session = session_of(folder / "model.onnx", on_cpu(folder))
    for rows in (0, 1, 7, 64):
        results = session.run(None, {"x": np.ones((rows, 32), "f4")})
        assert [y.shape for y in results] == [(rows, 32), (max(rows - 1, 0), 32)]
    assert type(gate._entry).__name__ == "Entry"  # The functions are their own again.


def test_sizes_start_at_one_if_a_wrapper_cannot_take_zero(driver, tmp_path, caplog):
    last_row = cl.jit(lambda x: sigmoid(x[-1]))
    _, folder = export(lambda x, _: last_row(x), tmp_path)
    assert "take no empty input, because for a size of 0" in caplog.text
    session = session_of(folder / "model.onnx", on_cpu(folder))
    assert session.run(None, {"x": np.ones((1, 32), "f4")})[0].shape == (32,)
    with pytest.raises(Exception, match="from 1 to 64"):
        session.run(None, {"x": np.ones((0, 32), "f4")})


def test_size_given_as_a_number_stays_dynamic(driver, tmp_path):
    @cl.jit
    def halved(x, count):
        sample_kernels.scale[(1,)](x, y := x.new_empty(count // 2), 1.0, count, BLOCK=64)
        return y

    _, folder = export(lambda x, _: halved(x, x.shape[0] * 6) + 1, tmp_path)
    session = session_of(folder / "model.onnx", on_cpu(folder))
    assert session.run(None, {"x": np.ones((5, 32), "f4")})[0].shape == (15,)
    assert session.run(None, {"x": np.ones((0, 32), "f4")})[0].shape == (0,)
    assert [launch.integers[3] for launch in driver.launches] == [30, 0]


def test_later_layers_see_what_a_kernel_wrote(tmp_path):
    bumped = cl.jit(sample_kernels.bumped)

    def forward(x, gain):
        bumped(y := x * gain)
        return torch.relu(y)

    import onnx

    nodes = onnx.load(export(forward, tmp_path)[1] / "model.onnx").graph.node
    assert [node.op_type for node in nodes] == ["Mul", "bumped_0", "Relu"]
    assert list(nodes[2].input) == list(nodes[1].output)


def _changes_a_view(x, _):
    y, transposed, *_ = cl.jit(sample_kernels.with_views)(x, 1.0)
    transposed.add_(1)
    return y


def _changes_a_view_under_an_earlier_one(x, _):
    y, transposed, *_ = cl.jit(sample_kernels.with_views)(x, 1.0)
    flat = y.view(-1)
    transposed.add_(1)
    return flat * 2


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (
            lambda x, _: x * cl.jit(sample_kernels.with_views)(x, 1.0)[5]["half"],
            "a node has only tensors",
        ),
        (
            lambda x, gain: cl.jit(sample_kernels.scaled)(gain, x.shape[0]),
            "from the sizes of its own",
        ),
        (_changes_a_view, "changes it or its base in place"),
        (_changes_a_view_under_an_earlier_one, "changes it or its base in place"),
        (lambda x, _: cl.jit(sigmoid)(x[:, :8]), r"strides \(32, 1\).*pass its .contiguous"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(forward, message, tmp_path):
    with pytest.raises(cl.TraceError, match=message):
        export(forward, tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, gain: (y := x * gain, y.view(-1)), "whose memory another argument shares"),
        (lambda x, gain: (y := x * gain, y), "whose memory another argument shares"),
        (lambda x, gain: (gain[:8], x), "keeps no state"),
    ],
)
def test_write_that_a_graph_cannot_hold_is_refused(arguments, message, tmp_path):
    @cl.jit
    def write_then_read(written, read):
        sample_kernels.bumped(written)
        return sample_kernels.scaled(read)

    with pytest.raises(cl.TraceError, match=message):
        export(lambda x, gain: write_then_read(*arguments(x, gain)), tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_dimension_without_a_largest_size_is_refused(tmp_path):
    model, shapes = Model(lambda x, _: cl.jit(sigmoid)(x)), [{0: torch.export.Dim("rows")}]
    with pytest.raises(
        cl.TraceError, match=r"test_onnx.py:\d+: axis 0 .* give each torch.export.Dim a max"
    ):
        cl.export_onnx(model, (torch.ones(8, 32),), tmp_path, shapes, "sm_90")


def test_loader_imports_no_torch_and_does_not_fall_back_to_the_cpu(folder, tmp_path, run_python):
    shutil.copy(folder / "libops_onnxruntime.so", tmp_path)
    script = """
        import sys, pathlib, pytest, cubin_launcher as cl

        with pytest.raises(ValueError, match="must hold model.onnx"):
            cl.load_onnx(".")
        pathlib.Path("model.onnx").touch()
        with pytest.raises(cl.Error, match="install onnxruntime-gpu"):
            cl.load_onnx(".")
        assert "torch" not in sys.modules
    """
    run_python(script)
