"""The platform tag that some shared libraries honestly have, from what they need of the system."""

import io
import platform
from collections.abc import Iterable, Iterator

from elftools.elf.elffile import ELFFile

# What manylinux lets a wheel assume, and the library of the wheel's one dependency.
_ALLOWED = ("libc.", "libm.", "libdl.", "libpthread.", "librt.", "libgcc_s.", "libstdc++.", "ld-")
_OF_DEPENDENCY = "libtvm_ffi.so"

_OLDEST = 17
# For each N, the newest version of each family of symbols that manylinux_2_N has on every machine.
_NEWEST_IN = {
    17: {"GLIBCXX": (3, 4, 19), "CXXABI": (1, 3, 7), "GCC": (4, 7, 0)},
    24: {"GLIBCXX": (3, 4, 22), "CXXABI": (1, 3, 10), "GCC": (4, 8, 0)},
    27: {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    31: {"GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12)},
    34: {"GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13)},
    35: {"GLIBCXX": (3, 4, 30), "GCC": (12, 0, 0)},
    39: {"GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}


def platform_tag(libraries: Iterable[bytes]) -> str:
    """Returns `linux_<machine>`, which promises nothing, if no manylinux tag is known to hold."""
    needs = [need for data in libraries for need in _needs(ELFFile(io.BytesIO(data)))]
    if None in needs or platform.libc_ver()[0] != "glibc":
        return f"linux_{platform.machine()}"
    return f"manylinux_2_{max(_OLDEST, *filter(None, needs))}_{platform.machine()}"


def _needs(file: ELFFile) -> Iterator[int | None]:
    for section in file.iter_sections("SHT_DYNAMIC"):
        for tag in section.iter_tags("DT_NEEDED"):
            yield _OLDEST if tag.needed.startswith((*_ALLOWED, _OF_DEPENDENCY)) else None
    for section in file.iter_sections("SHT_GNU_verneed"):
        for _, versions in section.iter_versions():
            yield from (first_with(version.name) for version in versions)


def first_with(version: str) -> int | None:
    """Returns the first N whose manylinux_2_N has a version such as "GLIBCXX_3.4.21"."""
    family, _, number = version.partition("_")
    if not number.replace(".", "").isdecimal():
        return 36 if version == "GLIBC_ABI_DT_RELR" else None
    parts = tuple(map(int, number.split(".")))
    if family == "GLIBC":
        return parts[1]
    return next((n for n, newest in _NEWEST_IN.items() if parts <= newest.get(family, ())), None)
