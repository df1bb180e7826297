"""Running the examples as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from lean_tensorrt import needs_builder
from onnx_models import needs_onnxruntime
from processes import ROOT, environment_with

_NEEDS = {"onnx_model": needs_onnxruntime, "tensorrt_plugin": needs_builder}
EXAMPLES = [
    pytest.param(path, marks=_NEEDS.get(path.stem, ()), id=path.stem)
    for path in sorted((ROOT / "examples").glob("*.py"))
]


def run_example(path, folder):
    """In `folder`, with only the shim already built. Returns what it printed."""
    (folder / "build").mkdir()
    (folder / "build" / "shim").symlink_to(Path(os.environ["CUBIN_LAUNCHER_BUILD_DIR"]) / "shim")
    done = subprocess.run(
        [sys.executable, path],
        cwd=folder,
        env=environment_with(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert list((folder / "build" / "kernels").glob("*.cubin"))
    return done.stdout
