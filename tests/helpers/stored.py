"""The files of tests/formats, and libraries made of altered parts."""

import struct
from pathlib import Path

from cubin_launcher.library.format import archive

FORMATS = Path(__file__).parents[1] / "formats"
LIBRARY_1 = FORMATS / "library-1.elf"
LIBRARY_2 = FORMATS / "library-2.elf"


def write_library(path, section):
    """An ELF file that has only this section, and the table of names."""
    names = f"\0{archive.SECTION}\0".encode()
    start = 64 + 3 * 64
    header = b"\x7fELF\2\1\1".ljust(16, b"\0")
    header += struct.pack("<HHIQQQIHHHHHH", 3, 62, 1, 0, 0, 64, 0, 64, 0, 0, 64, 3, 1)
    rows = [(0, 0, 0, 0), (0, 3, start, len(names)), (1, 1, start + len(names), len(section))]
    table = b"".join(struct.pack("<II16xQQ24x", *row) for row in rows)
    path.write_bytes(header + table + names + section)
    return path
