"""Bounds far above real use, so that a runaway loop or a wrong file does not look like a hang."""

import stat
from pathlib import Path

MAX_STEPS = 10_000  # This counts the steps of one plan.
MAX_GUARDS = 50_000  # This counts the guards of one plan.
MAX_EXPRESSION_DEPTH = 50_000
MAX_PLANS = 4096  # This counts the plans of one function, and also the variants of one step.
MAX_PATHS = 64  # This counts the traces of one function that have real calls.
MAX_RETRACES = 32  # This counts the traces of a patched function that one value has caused.
MAX_PATCHED_PLANS = 128  # Past this, a patched function's traces cost more than they save.
MAX_CASES = 256  # This counts the combinations of one overload's choices and optional tensors.
MAX_WARMED = 1024  # This counts the plans, and also the CUBINs, of one case of a warm-up.
MAX_FILE_BYTES = 2**30


def check_size(what: object, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"{what} must have at most {MAX_FILE_BYTES:,} bytes, got {size:,}; check that it is "
            "the right file, or split it"
        )


def read_file(path: Path) -> bytes:
    """Raises ValueError for a file that is too large or, like a pipe, may never end."""
    status = path.stat()
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise ValueError(
            f"{path} must be a regular file, got a device, a pipe or a socket; copy its contents "
            "to a file"
        )
    check_size(path, status.st_size)
    return path.read_bytes()
