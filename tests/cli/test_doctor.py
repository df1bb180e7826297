"""`doctor` exits 0 only if the quick start would work. tests/gpu has the run that launches."""

import re
import shutil

import pytest
import torch
from fake_driver.tensors import plain_tensors_on_gpu
from libraries import command_line

from cubin_launcher.cli import doctor, doctor_checks, doctor_gpu
from cubin_launcher.compat import installation
from cubin_launcher.tracing import self_test

NO_DEVICE, SYSTEM_DRIVER_MISMATCH, INVALID_IMAGE = 100, 803, 200


def verdicts_in(text):
    found = re.findall(r"(?m)^(ok|missing|skipped|FAILED) +([\w -]+): ", text)
    return {name: verdict for verdict, name in found}


@pytest.fixture
def examine(monkeypatch):
    """Runs one check in this process, as if those that it needs had passed."""
    checks = {check.name: check._replace(needs=()) for check in doctor_checks.CHECKS}

    def run(name):
        monkeypatch.setattr(doctor_checks, "CHECKS", [checks[name]])
        _, (verdict, _, text), _ = doctor_checks.reports()
        return f"{verdict}: {text}"

    return run


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder that stands for both /dev and the list of PCI devices."""
    monkeypatch.setattr(doctor_gpu, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(doctor_gpu, "_PCI_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return tmp_path


def add_pci_device(folder, vendor, kind):
    folder.mkdir()
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "class").write_text(f"{kind}\n")


def test_with_no_gpu_it_passes_and_says_what_was_not_tried():
    done = command_line("doctor")
    verdicts = verdicts_in(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {verdicts[name] for name in ("shim", "self-test", "Triton", "NVRTC")} == {"ok"}
    assert (verdicts["GPU"], verdicts["launch"]) == ("missing", "skipped")
    assert done.stdout.endswith("With no GPU, loading and launching a kernel were not tried.\n")


def test_gpu_that_torch_cannot_use_and_tritons_interpreter_each_fail(driver, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(driver.path)
    done = command_line("doctor", LD_LIBRARY_PATH=str(tmp_path), TRITON_INTERPRET="1")
    assert done.returncode == 1
    assert "ok      GPU: Fake GPU (sm_90, 114 multiprocessors), Fake GPU" in done.stdout
    assert re.search("FAILED  Triton: .*unset TRITON_INTERPRET", done.stdout)
    assert re.search("FAILED  torch: .*cannot use the GPU; .*install a", done.stdout)
    assert done.stdout.endswith("Mend the first failure, and run doctor again.\n")


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("os.kill(os.getpid(), 9)", "FAILED  packages: the process ended on signal 9"),
        ("os._exit(0)", "FAILED  packages: the process ended with status 0"),
        ("raise ImportError('no libc10')", "FAILED  packages: no libc10; install cubin-launcher"),
        ("atexit.register(os._exit, 3); 1 / 0", "FAILED  exit: the process ended with status 3"),
    ],
)
def test_broken_package_or_dying_process_fails(tmp_path, monkeypatch, capsys, code, line):
    (tmp_path / "torch.py").write_text(f"import atexit, os\n{code}")
    monkeypatch.syspath_prepend(tmp_path)
    assert doctor.examine() == 1
    assert line in capsys.readouterr().out


def test_gpu_with_no_working_driver_fails_unless_it_is_hidden(
    examine, driver, machine, monkeypatch
):
    def with_driver_error(code):
        driver.fail_once("cuInit", code)
        return examine("GPU")

    add_pci_device(machine / "audio", "0x10de", "0x040300")
    add_pci_device(machine / "other", "0x8086", "0x030000")
    assert with_driver_error(NO_DEVICE).startswith("missing: cuInit fails with CUDA_ERROR_NO_DEV")
    assert re.match(r"FAILED: .*\(803\); .*reboot", with_driver_error(SYSTEM_DRIVER_MISMATCH))
    (machine / "nvidia0").touch()
    assert re.match("FAILED: .*nvidia0 is an NVIDIA GPU", with_driver_error(NO_DEVICE))
    add_pci_device(machine / "card", "0x10de", "0x030200")
    assert re.match("FAILED: .*card is an NVIDIA GPU", with_driver_error(NO_DEVICE))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert with_driver_error(NO_DEVICE).startswith("missing: ")


def test_launch_fails_if_the_driver_refuses_the_cubin_or_the_result_is_wrong(
    examine, driver, monkeypatch
):
    from fake_driver.tensors import gpu

    def on_fake_gpu(values, dtype, device, make=torch.tensor):
        return gpu(make(values, dtype=dtype))

    monkeypatch.setattr(torch, "tensor", on_fake_gpu)
    with plain_tensors_on_gpu():
        driver.fail_once("cuLibraryLoadData", INVALID_IMAGE)
        assert re.match("FAILED: .*too new for this driver; update", examine("launch"))
        # This driver runs nothing, so the results stay zero.
        ways = "a traced wrapper, a Triton kernel, a tvm-ffi function, a CUDA kernel"
        assert examine("launch").startswith(f"FAILED: wrong results from {ways};")
    assert [launch.integers[2] for launch in driver.launches] == [1000] * 4


def test_triton_that_cannot_write_its_cache_fails(examine, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert re.match("(?s)FAILED: .*file/cache", examine("Triton"))


def test_missing_headers_fail_even_when_the_shim_is_built(examine, monkeypatch):
    monkeypatch.setattr(installation, "_TORCH_HEADER", "absent.h")
    assert re.match("FAILED: .*torch's C\\+\\+ headers.*install torch again", examine("compiler"))


def test_shim_that_does_not_build_fails(tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *main.cpp*) echo out of luck; exit 1;; esac\n'
        f'exec {shutil.which("c++")} "$@"\n'
    )
    compiler.chmod(0o755)
    done = command_line("doctor", "--build-dir", tmp_path, CXX=str(compiler))
    verdicts = verdicts_in(done.stdout)
    assert (done.returncode, verdicts["compiler"], verdicts["shim"]) == (1, "ok", "FAILED")
    assert "out of luck" in done.stdout


def test_hook_that_does_not_fire_fails(examine, monkeypatch):
    monkeypatch.setattr(self_test, "_run_probes", lambda: {"len()": None})
    self_test.check_hooks.cache_clear()
    assert re.match(r"FAILED: .*hooks miss len\(\); upgrade", examine("self-test"))
