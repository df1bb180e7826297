"""The plugin library: in TensorRT's own registry, and driven by a host on the fake driver."""

import ctypes
import inspect
import struct

import pytest
import torch
from lean_tensorrt import import_tensorrt, needs_bindings
from libraries import build_in_this_process, library_of, vector, workers_in_this_process
from onnx_models import export, make_library, needs_onnxruntime, several
from sample_kernels import add_one_with_device_descriptors, scaled
from signatures import library_of_choices, sent
from tensorrt_plugins import needs_tensorrt_headers, run_plugin

import cubin_launcher as cl

pytestmark = [needs_tensorrt_headers, pytest.mark.filterwarnings("ignore::FutureWarning")]


def most_in_the_middle(x):
    """A workspace that is largest at neither end of the range, and a result of derived size."""
    n = len(x)
    padded = scaled(x.new_zeros(n * (65 - n) * 64))
    return padded[: (3 * n + 1) // 2 + n % 5].clone()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    made, rows = make_library(), cl.Dim("rows", max=64)
    made.add("most_in_the_middle", most_in_the_middle, vector(rows))
    made.add("with_scratch", add_one_with_device_descriptors, cl.TensorSpec((rows, 32), "float32"))
    path = build_in_this_process(made, tmp_path_factory.mktemp("trt"), tensorrt=True)
    return path.with_name("libops_tensorrt.so")


def test_fields_shapes_and_stream_arrive_after_serialising(driver, library):
    x = torch.ones(5, 32)
    outputs, workspace = run_plugin(library, "several", [x], stream=0x70, factor=0.25, count=77)
    assert [(*y.shape, y.dtype) for y in outputs] == [
        (5, 32, x.dtype),
        (32, 5, x.dtype),
        (2, torch.int64),
    ]
    first, second, fill, copy = driver.launches
    assert (first.integers[0], first.params[2]) == (x.data_ptr(), struct.pack("f", 0.25))
    assert 0 <= first.integers[1] - workspace.data_ptr() <= len(workspace) - x.nbytes
    assert [second.integers[1], copy.integers[0], fill.integers[0]] == [
        y.data_ptr() for y in outputs
    ]
    assert 77 in fill.integers
    assert {launch.stream for launch in driver.launches} == {0x70}


def test_choices_are_fields_and_decide_the_shapes(driver, tmp_path):
    with pytest.raises(ValueError, match="must have no optional tensor"):
        build_in_this_process(library_of_choices(), tmp_path, tensorrt=True)
    path = build_in_this_process(library_of_choices(None), tmp_path, tensorrt=True)
    library, x = path.with_name("libops_tensorrt.so"), torch.ones(5, 32)
    for causal, kind, mode, digits in [(1, b"mean", b"FAST", 1100), (0, b"sum", 7, 10)]:
        (y,), _ = run_plugin(library, "f", [x], causal=causal, kind=kind, mode=mode)
        assert (len(y), sent(driver)) == (5 + causal, (32, digits))
    with pytest.raises(RuntimeError, match="attributes, fit no overload"):
        run_plugin(library, "f", [x], causal=1, kind=b"max", mode=7)


def test_copy_that_the_graph_does_not_use_is_skipped(driver, library):
    run_plugin(library, "several", [torch.ones(5, 32)], factor=1, count=1, unused_outputs=0b110)
    assert [launch.symbol for launch in driver.launches] == ["scale", "scale", "elementwise_step"]


def test_input_that_is_written_is_copied_to_an_output(driver, library):
    x = torch.arange(4.0)
    (y,), _ = run_plugin(library, "bumped", [x], unused_outputs=1)
    assert [launch.integers[0] for launch in driver.launches] == [y.data_ptr()] * 2
    assert torch.equal(x, y)


def test_overload_follows_the_dtype(driver, library):
    for dtype in (torch.float32, torch.float16):
        assert (
            run_plugin(library, "scaled", [torch.ones(4, dtype=dtype)], factor=2.0)[0][0].dtype
            == dtype
        )
    assert len({launch.code for launch in driver.launches}) == 2


@pytest.mark.parametrize(("name", "inner"), [("most_in_the_middle", ()), ("with_scratch", (32,))])
@pytest.mark.parametrize("rows", [(1, 64), (20, 40), (7, 7)])
def test_workspace_suffices_at_every_size_of_the_profile(driver, library, name, inner, rows):
    resolve = getattr(cl.load(library), f"{name}_resolve")
    answers = {n: resolve((n, *inner)) for n in range(rows[0], rows[1] + 1)}
    needed = max(answer["workspace_bytes"] for answer in answers.values())
    for n, answer in answers.items():
        (y,), workspace = run_plugin(library, name, [torch.ones(n, *inner)], rows)
        assert y.shape == tuple(answer["shapes"][0])
        assert 0 < needed <= len(workspace) <= 4 * needed


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(4), {}, "must have a float attribute 'factor'"),
        (torch.ones(4), {"factor": 1.0, "library_digest": b"12ab"}, "exported with, 12ab"),
        (torch.ones(4), {"factor": 1.0, "rows": (1, 65)}, "'x' must have rows from 1 to 64"),
        (torch.ones(4).int(), {"factor": 1.0}, "dtypes fit no overload"),
        (torch.ones(4, 4), {"factor": 1.0}, "shapes fit no overload"),
    ],
)
def test_errors_reach_the_logger_with_nothing_launched(driver, library, x, options, message):
    with pytest.raises(RuntimeError, match=message):
        run_plugin(library, "scaled", [x], **options)
    assert driver.launches == []


def test_result_with_no_one_formula_is_refused(tmp_path):
    library = library_of(lambda x: x.new_empty(len(x), 1).squeeze(), vector(cl.Dim("n", max=9)))
    with pytest.raises(ValueError, match=r"for TensorRT, f\(\) must have results whose shapes"):
        build_in_this_process(library, tmp_path, tensorrt=True)


@needs_onnxruntime
def test_each_node_of_an_exported_model_names_its_plugin(driver, tmp_path):
    import onnx

    with workers_in_this_process():
        _, folder = export(lambda x, _: cl.jit(several)(x, 0.5, 3)[0], tmp_path, tensorrt=True)
    (node,) = onnx.load(folder / "model.onnx").graph.node
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    assert (attributes.pop("plugin_namespace"), attributes["unused_outputs"]) == (b"ops", 0b110)
    run_plugin(folder / "libops_tensorrt.so", node.op_type, [torch.ones(3, 32)], **attributes)
    assert driver.launches[0].params[2] == struct.pack("f", 0.5)


@needs_bindings
def test_real_registry_loads_the_library_and_its_plugin_keeps_the_fields(driver, library):
    trt = import_tensorrt()
    assert trt.get_plugin_registry().load_library(str(library))
    creator = trt.get_plugin_registry().get_creator("several", "1", "ops")
    assert {"factor", "count"} <= {field.name for field in creator.field_names}

    # The bindings cannot ask a C++ plugin for its fields, so the host does.
    get_registry = ctypes.CDLL(inspect.getfile(trt.Logger)).getPluginRegistry
    get_registry.restype = ctypes.c_void_p
    registry = ctypes.c_void_p(get_registry())
    assert registry
    run_plugin(library, "several", [torch.ones(5, 32)], registry=registry, factor=0.25, count=77)
    assert driver.launches[0].params[2] == struct.pack("f", 0.25)
    assert 77 in driver.launches[2].integers
