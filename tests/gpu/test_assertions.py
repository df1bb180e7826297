"""What the driver prints for a device assertion."""

import re
from pathlib import Path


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
