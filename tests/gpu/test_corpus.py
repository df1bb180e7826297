import copy

import corpus
import pytest
import torch

import cubin_launcher as cl

CASES = corpus.PLAIN | corpus.FULL | corpus.FURTHER | corpus.STAGED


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
