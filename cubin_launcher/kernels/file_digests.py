"""Telling the compilers' own files apart by their contents."""

import functools
import os
import time
from pathlib import Path

from .. import disk_cache, limits

# A file system may give two writes the same time stamp if they are closer than this.
_TIME_STAMP_SECONDS = 2
_LIBRARY_HEAD_BYTES = 2**20


def digest_of_file(path: str) -> str:
    """A file that has not changed for a while is read only once in a process."""
    try:
        status = os.stat(path)
    except OSError:
        return "absent"  # The compiler reports that, if it needs the file.
    if time.time() - status.st_ctime < _TIME_STAMP_SECONDS:
        return _digest.__wrapped__(path, ())
    return _digest(path, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=256)
def _digest(path: str, stamp: tuple[int, ...]) -> str:
    return disk_cache.digest(limits.read_file(Path(path)))


def mark_of_library(path: Path) -> str:
    """NVIDIA's libraries are too large to read in each process. Their size and their first
    part, which has the addresses of their symbols, differ between any two builds."""
    with path.open("rb") as file:
        return f"{path.stat().st_size}-{disk_cache.digest(file.read(_LIBRARY_HEAD_BYTES))}"
