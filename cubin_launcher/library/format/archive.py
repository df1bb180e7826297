"""The archive: the section of a library's file that holds its manifest, plans and CUBINs.

It is one line of JSON, {"format": 1, "adler32": ..., "parts": {name: size}}, and then the parts in
that order. One part is named "manifest"; each plan and CUBIN is named by its SHA-256.
"""

import contextlib
import io
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile

from ... import limits
from ...errors import Error
from .manifest import Manifest

FORMAT = 2
SECTION = ".cubin_launcher"

_ROOM_FOR_CODE = 2**25  # The limit on reading applies to the whole file, which also holds code.


@dataclass(frozen=True)
class Archive:
    path: Path
    data: bytes
    parts: Mapping[str, bytes]
    manifest: Manifest


def pack(parts: Mapping[str, bytes], format_number: int = 1) -> bytes:
    body = b"".join(parts.values())
    limits.check_size("a library", len(body) + _ROOM_FOR_CODE)
    sizes = {name: len(part) for name, part in parts.items()}
    table = {"format": format_number, "adler32": zlib.adler32(body), "parts": sizes}
    return json.dumps(table).encode() + b"\n" + body


def read_archive(path: Path) -> Archive:
    """Reads the archive of a library, given its file or its folder. Runs none of its code."""
    if (own := path / f"lib{path.absolute().name}.so").is_file():
        path = own
    elif path.is_dir() and len(found := list(path.glob("lib*.so"))) == 1:
        path = found[0]
    contents = limits.read_file(path)
    with reading(path):
        section = ELFFile(io.BytesIO(contents)).get_section_by_name(SECTION)
        if section is None:
            raise ValueError(f"it has no {SECTION} section")
        data = contents[section["sh_offset"] :][: section["sh_size"]]
    return unpack(data, path)


def unpack(data: bytes, path: Path = Path("<bytes>")) -> Archive:
    """Reverses `pack`. `path` is the file that error messages name."""
    with reading(path):
        line, _, body = data.partition(b"\n")
        table = json.loads(line)
        if table["format"] not in range(1, FORMAT + 1):
            raise Error(
                f"{path} has library format {table['format']!r}, and this release reads up to "
                f"{FORMAT}; upgrade cubin_launcher"
            )
        if zlib.adler32(body) != table["adler32"] or sum(table["parts"].values()) != len(body):
            raise ValueError("its checksum is wrong")
        stream = io.BytesIO(body)
        parts = {name: stream.read(size) for name, size in table["parts"].items()}
        return Archive(path, data, parts, json.loads(parts["manifest"]))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports any error but ours as damage to the file, since pyelftools raises all kinds."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} must be a whole library that Library.build wrote, but reading it gave "
            f"{error!r}; build or copy it again"
        ) from error
