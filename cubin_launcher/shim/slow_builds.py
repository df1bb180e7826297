"""Items that take many seconds to build: one process builds and says so, and the others wait."""

import contextlib
import fcntl
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from .. import disk_cache

# A builder that takes longer may have been suspended, so waiting for it could never end.
_PATIENCE_SECONDS = 300.0


def build_once(
    item: disk_cache.Item, build: Callable[[], Mapping[str, bytes]], announce: str | None
) -> Mapping[str, bytes]:
    """Returns the item's files. A process that has to build them names `announce` on stderr."""
    if (stored := item.read()) is None:
        with _turn_to_build(item):
            if (stored := item.read()) is None:
                if announce:
                    line = f"cubin_launcher: building {announce} into {item.path('').parent}"
                    print(f"{line}; this is done once", file=sys.stderr, flush=True)
                stored = item.write(disk_cache.Stored({}, build()))
    return stored.files


@contextlib.contextmanager
def _turn_to_build(item: disk_cache.Item) -> Iterator[None]:
    """Locks the item if it can. That only saves work, since an item appears whole however many
    processes write it. A folder that cannot be written is reported later, by the write."""
    stem = item.path("")
    # The lock file is named as a draft, so that `clean` removes it if the builder is killed.
    path = stem.with_name(f".{disk_cache.digest(stem.name.encode())[:32]}.draft")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("ab"))
            stack.callback(_remove, path)
            _wait_for_lock(file)
        yield


def _wait_for_lock(file: IO[bytes]) -> None:
    # Unlike flock, lockf's lock ends with its process even if that process has forked.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except (BlockingIOError, PermissionError):
            time.sleep(0.1)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
