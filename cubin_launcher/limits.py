"""Bounds far above real use, so that a runaway loop or a wrong file does not look like a hang."""

from __future__ import annotations

from pathlib import Path

MAX_STEPS = 10_000  # In a plan.
MAX_GUARDS = 50_000  # In a plan.
MAX_EXPRESSION_DEPTH = 50_000
MAX_PLANS = 4096  # In a function, and also variants in a step.
MAX_FILE_BYTES = 2**30


def check_size(what: object, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"{what} must have at most {MAX_FILE_BYTES:,} bytes, got {size:,}; check that it is "
            "the right file, or split it"
        )


def read_file(path: Path) -> bytes:
    check_size(path, path.stat().st_size)
    return path.read_bytes()
