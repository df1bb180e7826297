"""`doctor` on a machine where the quick start works."""

from libraries import command_line


def test_doctor_launches_kernels_and_passes():
    done = command_line("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      launch: a Triton and a CUDA kernel give the right results" in done.stdout
    assert done.stdout.endswith("The quick start works.\n")


def test_gpu_that_is_hidden_on_purpose_counts_as_none():
    done = command_line("doctor", CUDA_VISIBLE_DEVICES="-1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped launch" in done.stdout
