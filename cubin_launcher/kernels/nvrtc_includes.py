"""Keys that cover the files which a compile looked for, though only the compile can tell which.

Each compile stores the list of paths that it looked for. A later look-up reads the present state
of those paths, and asks for a CUBIN with that state in its key. If there is one, compiling again
would look for the same files and find the same contents.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .. import disk_cache
from .nvrtc_subprocess import is_absent

_MAX_LISTS = 16

# For each path: the digest of the file, and the first path that leads to the same file, which
# matters to `#pragma once`. None if there is no file.
States = dict[str, tuple[str, str] | None]


class IncludeLists:
    """The lists of one source. A path in one of `system_folders` is stored with the folder's
    number, so that a build directory also serves an environment that is installed elsewhere."""

    def __init__(self, label: str, key_fields: object, system_folders: Sequence[Path]) -> None:
        self._item = disk_cache.Item("sources", label, key_fields)
        self._folders = {f"\0{n}/": f"{folder}/" for n, folder in enumerate(system_folders)}

    def current_states(self) -> Iterator[States]:
        yield {}  # A source that looks for no file needs no list.
        for names in self._stored():
            try:
                yield self._states({name: self._present_digest(name) for name in names})
            except (OSError, ValueError):  # Compiling will report it, if it still needs the file.
                continue

    def add(self, files: Mapping[str, bytes | None]) -> States:
        """Stores the list of `files`, and returns their states. A list lost in a race is remade."""
        digests = {
            self._name(path): None if data is None else disk_cache.digest(data)
            for path, data in files.items()
        }
        if names := sorted(digests):
            lists = [names, *(other for other in self._stored() if other != names)]
            self._item.write(disk_cache.Stored(lists[:_MAX_LISTS], {}))
        return self._states(digests)

    def _stored(self) -> list[list[str]]:
        stored = self._item.read()
        return stored.metadata if stored else []

    def _states(self, digests: Mapping[str, str | None]) -> States:
        states: States = dict.fromkeys(digests)
        first: dict[object, str] = {}
        for name, digest in sorted(digests.items()):
            if digest is not None:
                states[name] = digest, first.setdefault(_identity(self._path(name)), name)
        return states

    def _present_digest(self, name: str) -> str | None:
        path = self._path(name)
        return None if is_absent(os.fsencode(path)) else disk_cache.digest_of_file(path)

    def _name(self, path: str) -> str:
        for mark, folder in self._folders.items():
            if path.startswith(folder):
                return mark + path.removeprefix(folder)
        return path

    def _path(self, name: str) -> str:
        mark, slash, rest = name.partition("/")
        return self._folders.get(mark + slash, mark + slash) + rest


def _identity(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:  # It was removed just after NVRTC read it.
        return path
    return status.st_dev, status.st_ino
