import corpus
import pytest

import cubin_launcher as cl

CASES = corpus.PLAIN | corpus.FULL | corpus.FURTHER

pytestmark = pytest.mark.filterwarnings("ignore:.*first config that fits", "ignore:Triton is not")


def compiled(case, size=100):
    jitted, (args, kwargs) = cl.jit(case.wrapper), case.arguments(size, corpus.spec)
    return jitted, jitted.compile("sm_90", *args, **kwargs)


@pytest.mark.parametrize("name", CASES)
def test_wrapper_traces_and_compiles_with_no_gpu(name):
    _, cubins = compiled(CASES[name])
    assert cubins
    assert all(cubin.arch == "sm_90" and cubin.path.read_bytes() == cubin.data for cubin in cubins)


@pytest.mark.parametrize(
    ("name", "size", "written"),
    [
        ("rms_norm", 100, "no input"),
        ("conv1d_update", 100, "cache"),
        ("gemm_swiglu", 100, "no input"),
        ("chunk_delta_rule", 100, "no input"),
        ("rope", 100, "no input"),
        ("rope", 1, "q, k"),
    ],
)
def test_plan_records_the_inputs_that_it_writes(name, size, written):
    assert compiled(CASES[name], size)[0].explain().endswith(f"writes: {written}")


def test_wrapper_that_asks_for_the_multiprocessors_uses_them():
    assert "grid (132, 1, 1)" in compiled(CASES["layer_norm_backward"])[0].explain()


@pytest.mark.parametrize("name", corpus.STAGED)
def test_compile_refuses_a_real_call_at_its_own_line(name):
    with pytest.raises(cl.TraceError, match=r"(liger_kernel|fla)/.*\.py:\d+: .*triton_kernel"):
        compiled(corpus.STAGED[name])
