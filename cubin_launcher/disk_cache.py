"""The build directory: items under content keys, which appear whole or not at all."""

import contextlib
import functools
import hashlib
import json
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from . import limits
from .errors import Error
from .pickling import public

FORMAT = 1

Folder = Literal["kernels", "layouts", "shim", "sources", "tuning"]
_ITEM_FILE = re.compile(r"\w*-[0-9a-f]{20}\.(json|cubin|ptx|so|(\w+\.)?o)")

# A file system may give two writes the same time stamp if they are closer than this.
_TIME_STAMP_SECONDS = 2
_LIBRARY_HEAD_BYTES = 2**20

_chosen_dir: Path | None = None


@public
def set_build_dir(path: str | os.PathLike[str] | None) -> None:
    """Write CUBINs and the shim under `path` from now on. None restores the default.

    The default is $CUBIN_LAUNCHER_BUILD_DIR, else `cubin_launcher` in the user's cache.
    """
    global _chosen_dir
    _chosen_dir = None if path is None else Path(path).expanduser().absolute()


def build_dir() -> Path:
    if _chosen_dir is not None:
        return _chosen_dir
    if named := os.environ.get("CUBIN_LAUNCHER_BUILD_DIR"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cubin_launcher"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of_file(path: str) -> str:
    """The digest of a file's contents. A file that has not changed lately is read only once."""
    try:
        status = os.stat(path)
    except OSError:
        return "absent"  # The compiler reports that, if it needs the file.
    if time.time() - status.st_ctime < _TIME_STAMP_SECONDS:
        return digest(limits.read_file(Path(path)))
    return _cached_digest(path, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=256)
def _cached_digest(path: str, stamp: tuple[int, ...]) -> str:
    return digest(limits.read_file(Path(path)))


def library_fingerprint(path: Path) -> str:
    """Identifies one of NVIDIA's libraries, which are too large to read in each process. Any two
    builds differ in their size or in their first part, which has the addresses of the symbols."""
    with path.open("rb") as file:
        return f"{path.stat().st_size}-{digest(file.read(_LIBRARY_HEAD_BYTES))}"


def readable(label: str) -> str:
    """The end of `label`, with only the characters that are safe in a file's name."""
    return re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_")[-96:]


@dataclass(frozen=True)
class Stored:
    metadata: Any  # Whatever JSON the item's writer chose.
    files: Mapping[str, bytes]


class Item:
    """Files that share a stem, and a JSON file, written last, that holds their checksums."""

    def __init__(self, folder: Folder, label: str, key_fields: object) -> None:
        key = digest(json.dumps([FORMAT, key_fields], sort_keys=True).encode())
        self._stem = build_dir() / folder / f"{readable(label)}-{key[:20]}"

    def path(self, suffix: str) -> Path:
        return self._stem.with_suffix(suffix)

    def read(self) -> Stored | None:
        """The item's contents, or None if it is missing or damaged and so must be built."""
        try:
            record = json.loads(self.path(".json").read_bytes())
            checksum = record.pop("sha256")
            files = {suffix: self.path(suffix).read_bytes() for suffix in record["files"]}
            stored = Stored(record["metadata"], files)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return stored if _checksum(stored) == checksum else None

    def write(self, stored: Stored) -> Stored:
        record = {
            "format": FORMAT,
            "files": sorted(stored.files),
            "sha256": _checksum(stored),
            "metadata": stored.metadata,
        }
        text = json.dumps(record, indent=1).encode()
        with _writing(self._stem):
            for suffix, data in {**stored.files, ".json": text}.items():
                publish({self.path(suffix): data})
        return Stored(json.loads(text)["metadata"], stored.files)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise Error(
            f"cannot write {path.name} to the build directory {path.parent}: "
            f"{error.strerror}; make room there, or choose another with cl.set_build_dir or "
            "CUBIN_LAUNCHER_BUILD_DIR"
        ) from error


def source_copy(name: str, text: str) -> Path:
    """Where a source that was given as text is kept for debuggers and profilers."""
    file = re.sub(r"[^\w.]+", "_", name, flags=re.ASCII).strip("_.")[-96:] or "header"
    return build_dir() / "sources" / digest(text.encode())[:20] / file


def write_source_copies(texts: Mapping[Path, str]) -> None:
    for path, text in texts.items():
        if not (path.is_file() and path.read_bytes() == text.encode()):
            with _writing(path):
                publish({path: text.encode()})


def _checksum(stored: Stored) -> str:
    files = {suffix: digest(data) for suffix, data in stored.files.items()}
    return digest(json.dumps([stored.metadata, files], sort_keys=True).encode())


def publish(files: Mapping[Path, bytes]) -> None:
    """Writes all the files as drafts and then renames them, so that a failed write changes none."""
    drafts = {path: path.with_name(f".{uuid.uuid4().hex}.draft") for path in files}
    try:
        for path, draft in drafts.items():
            draft.write_bytes(files[path])
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def own_files(root: Path) -> list[Path]:
    """The files of items under a build directory, whole or not, and drafts that were left."""
    items = [
        path
        for folder in get_args(Folder)
        for path in sorted((root / folder).glob("*"))
        if _ITEM_FILE.fullmatch(path.name) or is_draft(path)
    ]
    copies = sorted(root.glob(f"sources/{'[0-9a-f]' * 20}/*"))
    return [path for path in items + copies if path.is_file()]


def is_draft(path: Path) -> bool:
    return re.fullmatch(r"\.[0-9a-f]{32}\.draft", path.name) is not None
