import copy

import corpus
import pytest
import torch

import cubin_launcher as cl

CASES = corpus.PLAIN | corpus.FULL | corpus.FURTHER


def compare_with_eager(case, jitted, size):
    ours = case.arguments(size)
    theirs = copy.deepcopy(ours)
    actual = jitted(*ours[0], **ours[1])  # First, so that it cannot lean on eager's tuning.
    expected = case.wrapper(*theirs[0], **theirs[1])
    corpus.assert_matches(actual, expected, exact=case.exact)
    corpus.assert_matches(ours, theirs, exact=case.exact)


@pytest.mark.parametrize("name", CASES)
def test_wrapper_matches_eager_at_every_size(name):
    torch.manual_seed(0)
    jitted = cl.jit(CASES[name].wrapper)
    corpus.shorten_autotuning()
    for size in corpus.SIZES:
        compare_with_eager(CASES[name], jitted, size)


def test_wrapper_tuned_over_all_of_its_configs(run_python):
    script = """
        import corpus
        from gpu.test_corpus import cl, compare_with_eager

        case = corpus.FULL["gemm_swiglu"]
        compare_with_eager(case, cl.jit(case.wrapper), 100)
    """
    run_python(script)


@pytest.mark.parametrize("name", corpus.REFUSED)
def test_wrapper_that_needs_a_real_call_is_refused_at_its_own_line_if_strict(name):
    case = corpus.REFUSED[name]
    with pytest.raises(cl.TraceError, match=rf"liger_kernel/ops/{name}\.py:\d+: .*triton_kernel"):
        cl.jit(case.wrapper, strict=True)(*case.arguments(16)[0])
