"""Gradients, cl.patch and CUBIN_LAUNCHER_JIT=verify compute what eager does."""

import contextlib
import itertools
import os
import re
import subprocess
import sys

import corpus
import gradient_cases
import pytest
import roomy_matmul
import torch
from processes import ROOT, environment_with
from sample_kernels import scaled

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("error:.*plain Python")


@pytest.mark.parametrize("route", ["jit", "patch", "verify"])
@pytest.mark.parametrize("case", gradient_cases.CASES, ids=lambda case: case.__name__)
def test_program_sees_what_it_does_in_eager(case, route, monkeypatch):
    if route == "verify" and case in gradient_cases.FREEING:
        pytest.skip("verifying may hold a tensor until a collection")
    expected = gradient_cases.outcomes_of(case, lambda plain: plain, "cuda")
    monkeypatch.setenv("CUBIN_LAUNCHER_JIT", "verify" if route == "verify" else "on")
    with cl.patch("gradient_cases") if route == "patch" else contextlib.nullcontext():
        jit = (lambda plain: plain) if route == "patch" else cl.jit
        assert gradient_cases.outcomes_of(case, jit, "cuda") == expected


def test_patch_changes_no_bit_of_a_loss_or_a_gradient():
    from liger_kernel.transformers import functional

    def step():
        normed = functional.liger_rms_norm(x, gain, 1e-6)
        loss = functional.liger_cross_entropy(normed, target)
        return loss, *torch.autograd.grad(loss, (x, gain))

    x, gain = (torch.randn(*s, device="cuda", requires_grad=True) for s in [(999, 512), (512,)])
    target = torch.randint(512, (999,), device="cuda")
    expected = step()
    with cl.patch("liger_kernel") as patch:
        for _ in range(3):
            torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    assert re.search(r"^([1-9]\d*) of \1 calls were native", patch.report(), re.M), patch.report()


def losses_of(name, steps):
    import models

    make, loss_of = {
        "llama": (models.llama, models.llama_loss),
        "gla": (models.gla, models.gla_loss),
        "packed": (models.gla, models.packed_gla_loss),
    }[name]
    torch.manual_seed(0)
    model, losses = make(layers=2), []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    corpus.shorten_autotuning(1)
    torch.cuda.reset_peak_memory_stats()
    for tokens in itertools.islice(models.batches([96, 128, 71]), steps):
        (loss := loss_of(model, tokens)).backward()
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.detach())
    return torch.stack(losses).float(), torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("name", ["llama", "gla", "packed"])
def test_training_follows_eagers_loss_in_no_more_memory(name):
    if name == "llama":
        pytest.importorskip("transformers")
    # Liger logs a failed import in its first call, and pytest's record of that keeps the model.
    losses_of(name, 1)
    expected, eager_peak = losses_of(name, 200)
    with cl.patch("liger_kernel", "fla") as patch:
        losses_of(name, 6)  # A call that traces may hold more.
        losses, peak = losses_of(name, 200)
    torch.testing.assert_close(losses, expected, rtol=0.05, atol=0.02)
    assert losses[-10:].mean() < losses[0] / 2 and peak <= 1.01 * eager_peak
    assert re.search(r"^([\d,]+) of \1 calls were native", patch.report(), re.M), patch.report()


def test_verify_raises_no_false_alarm_on_whole_models(monkeypatch):
    monkeypatch.setenv("CUBIN_LAUNCHER_JIT", "verify")
    with cl.patch("liger_kernel", "fla") as patch:
        assert losses_of("packed", 2)[0].isfinite().all()
    assert "backward" in patch.report()


def test_verify_finds_a_difference(monkeypatch):
    def wrapper(x):
        os.environ["CALLS_SO_FAR"] += "I"  # No saved state can take this back.
        return scaled(x, 3.0 if os.environ["CALLS_SO_FAR"] == "III" else 2.0)

    monkeypatch.setenv("CALLS_SO_FAR", "")
    monkeypatch.setenv("CUBIN_LAUNCHER_JIT", "verify")
    with pytest.raises(cl.Error, match=r"result differs .* in 4 of 4 elements, by up to 1:"):
        cl.jit(wrapper)(torch.ones(4, device="cuda"))


def test_ddp_and_fsdp2_under_torchrun():
    script = ROOT / "tests/helpers/distributed_training.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", script, "cuda"]
    done = subprocess.run(
        command, env=environment_with(), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stdout.count("as in eager") == 4, done.stderr


def test_patched_wrapper_may_catch_a_kernel_that_does_not_fit():
    x = torch.ones(256, 256, device="cuda", dtype=torch.float16)
    with cl.patch("roomy_matmul") as patch:
        for _ in range(2):
            assert (roomy_matmul.square(x) == 256).all()
    assert "shared memory may be at most" in patch.report()
