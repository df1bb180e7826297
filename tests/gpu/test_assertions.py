"""What the driver prints for a device assertion."""

import re
from pathlib import Path

import pytest


def test_assertion_in_text_is_reported_at_a_line_that_holds_it(run_python):
    script = """
        import contextlib, ctypes, os, torch, cubin_launcher as cl

        os.dup2(1, 2)
        kernel = cl.cuda_kernel("__global__ void k(int* x) {\\n  assert(*x == 1);\\n}", "k")
        kernel[1, 1](torch.zeros(1, dtype=torch.int32, device="cuda"))
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()
        ctypes.CDLL(None).fflush(None)
        os._exit(0)  # The assertion has ended the context.
    """
    file, line = re.search(r"(/.*source\.cu):(\d+): .*Assertion", run_python(script)).groups()
    assert Path(file).read_text().splitlines()[int(line) - 1] == "  assert(*x == 1);"


@pytest.mark.parametrize(
    ("step", "index"),
    [("x[i]", 4), ("x[i]", -5), ("x.gather(0, i)", -1), ("x.index_select(0, i) * 2", 4)],
)
def test_bad_index_is_an_assertion_on_the_device(run_python, step, index):
    script = f"""
        import os, torch, cubin_launcher as cl

        x, function = torch.ones(4, device="cuda"), cl.jit(lambda x, i: {step}, strict=True)
        print(function(x, torch.tensor([0, 3, 1], device="cuda")).shape, flush=True)
        torch.cuda.synchronize()
        function(x, torch.tensor([0, {index}, 1], device="cuda"))
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)  # The assertion has ended the context.
    """
    assert "device-side assert triggered" in run_python(script)
