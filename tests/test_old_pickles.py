"""The first release's pickles load whole, and today's name only the public API."""

import io
import pickle
import struct
import zipfile

import cloudpickle
import pytest
import sample_kernels
import triton
import triton.language as tl
from fake_driver.tensors import empty
from stored import FORMATS

import cubin_launcher as cl

STORED = zipfile.ZipFile(FORMATS / "pickles-1.zip")
NAMES = STORED.namelist()


@pytest.fixture(autouse=True)
def wrappers_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(FORMATS)


def old(name):
    if name.startswith("jax"):
        pytest.importorskip("jax_tvm_ffi")
    return pickle.loads(STORED.read(name))


@pytest.fixture(params=["as stored", "pickled again"])
def load(request):
    return old if request.param == "as stored" else lambda n: pickle.loads(pickle.dumps(old(n)))


def test_jit_functions(driver, load):
    for name, n, graphs in [
        ("jit", 0, False),
        ("jit_with_graphs", 3, True),
        ("jit_of_apply", 0, False),
    ]:
        function = load(name)
        assert function(empty(8)).shape == (8,)
        assert driver.launches[-1].params[2] == struct.pack("i", n)
        assert (function.trace_count, function._graphs) == (1, graphs)


@pytest.mark.parametrize(
    ("name", "attributes", "is_strided"),
    [
        ("cuda_from_text", {"cluster"}, True),
        ("cuda_from_file", {"cluster"}, True),
        ("loaded_cubin", set(), True),
        ("loaded_ptx", {"cooperative"}, False),
    ],
)
def test_cuda_kernels_keep_their_options(driver, load, name, attributes, is_strided):
    kernel, x = load(name), empty(8)
    kernel[2, 32](x, x, 1)
    assert set(driver.launches[-1].attributes) == attributes
    with pytest.raises(TypeError, match="'y' must be float32"):
        kernel[2, 32](x, x.int(), 1)
    with pytest.raises(ValueError, match=f"'{'y' if is_strided else 'x'}' must be contiguous"):
        kernel[2, 32](x[::2], x[::2], 1)


def test_kernel_of_a_file_still_includes_from_its_folder(tmp_path):
    (tmp_path / "n.h").write_text("#define N 1")
    (path := tmp_path / "k.cu").write_text('#include "n.h"\n__global__ void k(int* x) { *x = N; }')
    sent = pickle.dumps(cl.cuda_kernel(path, "k"))
    path.unlink()
    assert pickle.loads(sent).compile("sm_90").name == "k"
    assert old("cuda_from_file")._code.source.path.name == "scale.cu"


def test_plain_values(load):
    cubin, rows = load("cubin"), cl.Dim("rows", min=2, max=64, multiple_of=2, tune_at=[8])
    assert (cubin.name, cubin.arch, cubin.path.suffix) == ("scale", "sm_90", ".cubin")
    assert cubin.data.startswith(b"\x7fELF")
    assert load("spec") == cl.TensorSpec((rows,), "float32")
    kinds = [cl.CompileError, cl.DriverError, cl.TraceError]
    assert [(type(error), error.args) for error in load("errors")] == [(k, ("why",)) for k in kinds]
    names = load("public_names")
    assert len(names) == 19 and all(value is getattr(cl, name) for name, value in names.items())


def test_library_builds(driver, load, build_here):
    ops = build_here(load("library"))
    ops.plain(empty(4), 3)
    ops.nested(empty(4), 4)
    assert [launch.params[2] for launch in driver.launches] == [struct.pack("i", n) for n in (3, 5)]


def test_exports_need_no_file(driver, load):
    bumped, mixed_into = load("exports")
    bumped(empty(4096))
    assert (driver.launches[-1].symbol, bumped._graphs) == ("bump", True)
    with pytest.raises(TypeError, match="mixed_into"):
        mixed_into(empty(48), 1.0)


def test_jax_functions_keep_their_backward_and_writes(driver, load):
    jax = pytest.importorskip("jax")
    x = jax.ShapeDtypeStruct((16,), "float32")
    assert jax.eval_shape(jax.grad(lambda x: load("jax_with_backward")(x).sum()), x).shape == (16,)
    assert jax.eval_shape(load("jax_with_writes"), x, x).shape == (16,)
    assert jax.eval_shape(load("jax_of_export"), x).shape == (16,)


def test_model_of_torch_save_loads_in_a_new_process(run_python):
    script = f"""
        import sys, torch
        sys.path.append({str(FORMATS)!r})
        model = torch.load({str(FORMATS / "model-1.pt")!r}, weights_only=False)
        (cubin,) = model.function.compile("sm_90", model.weight.detach())
        print(model.weight.tolist(), cubin.data == model.kernel.compile("sm_90").data)
    """
    assert run_python(script) == "[0.0, 1.0, 2.0, 3.0] True\n"


def own_names_in(data):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            found = super().find_class(module, name)
            return (
                (lambda inner: Noting(io.BytesIO(inner)).load()) if found is pickle.loads else found
            )

    Noting(io.BytesIO(data)).load()
    return {(module, name) for module, name in named if module.startswith("cubin_launcher")}


PUBLIC = {("cubin_launcher", name) for name in cl.__all__}


@pytest.mark.parametrize("name", NAMES)
def test_new_pickle_names_only_public_constructors(name):
    assert own_names_in(pickle.dumps(old(name))) <= PUBLIC


def test_so_do_triton_kernels_and_loaded_libraries():
    @triton.jit
    def local(x):
        tl.store(x, 1)

    kernels = [cl.triton_kernel(local), cl.triton_kernel(sample_kernels.increment)]
    sent = cloudpickle.dumps([*kernels, cl.load(FORMATS / "library-1.elf")])
    assert own_names_in(sent) == {("cubin_launcher", "triton_kernel"), ("cubin_launcher", "load")}
