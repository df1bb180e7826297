"""What a CUBIN says about its kernels. NVIDIA does not document these records; they are as
observed in the output of CUDA 12.8 to 13.5."""

import io
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import Symbol

MAGIC = b"\x7fELF"

_SIZED_RECORD = 4
_LARGEST_BLOCK = 0x05
_REQUIRED_BLOCK = 0x10
_STACK = 0x12
_PARAMETER = 0x17
_REGISTERS = 0x2F
_TOOLKIT = 0x37
_CLUSTER = 0x3D
_LARGE_PARAMETER = 0x45
_BARRIERS = 0x4C
_ENTRY_POINT = 0x10  # This bit of a symbol's st_other marks a kernel.
_SECTIONS_IN_FILE = ("SHT_PROGBITS", "SHT_SYMTAB", "SHT_STRTAB")
_RESERVED_SHARED_BYTES = 1024  # From sm_90 on, a kernel's section also counts the system's share.


@dataclass(frozen=True)
class KernelLayout:
    parameter_sizes: tuple[int, ...]
    required_block: tuple[int, ...] | None
    cluster: tuple[int, ...] | None


@dataclass(frozen=True)
class Contents:
    capability: int
    kernels: dict[str, KernelLayout]
    is_arch_specific: bool  # Code for sm_100a, for example, runs on no later member of its family.


@dataclass(frozen=True)
class Resources:
    registers: int
    static_shared_bytes: int
    toolkit: int  # 128 for CUDA 12.8.
    local_bytes: int
    barriers: int
    most_threads: int | None  # What __launch_bounds__ or a required block allows.
    parameter_offsets: tuple[int, ...]


@dataclass(frozen=True)
class Variable:
    symbol: str
    size: int
    is_constant: bool
    is_zero: bool  # All of its bytes start as zeros.


def read(data: bytes) -> Contents:
    """Raises ValueError if `data` is not a whole CUBIN."""
    try:
        return _read(ELFFile(io.BytesIO(data)), data)
    except ValueError:
        raise
    except Exception as error:  # pyelftools raises all kinds.
        raise ValueError(f"the CUBIN is damaged ({error})") from error


def _read(elf: ELFFile, data: bytes) -> Contents:
    if elf["e_machine"] != "EM_CUDA":
        raise ValueError(f"the file is ELF code for {elf['e_machine']}, not for a GPU")
    # The driver takes no length, so it would read past the end of a file that was cut short.
    ends = [elf["e_phoff"] + elf["e_phnum"] * elf["e_phentsize"]]
    sections = (s for s in elf.iter_sections() if s["sh_type"] in _SECTIONS_IN_FILE)
    ends += [section["sh_offset"] + section["sh_size"] for section in sections]
    if max(ends) > len(data):
        raise ValueError(f"the CUBIN is cut short: it needs {max(ends)} bytes and has {len(data)}")

    kernels = {
        symbol.name: _layout(elf.get_section_by_name(f".nv.info.{symbol.name}").data())
        for symbol, other in _symbols(elf)
        if symbol["st_info"]["type"] == "STT_FUNC" and other & _ENTRY_POINT
    }
    return Contents(_capability(elf), kernels, _is_arch_specific(elf))


def resources(data: bytes, symbol: str) -> Resources:
    """What the kernel `symbol` uses, in a CUBIN that `read` has accepted."""
    elf = ELFFile(io.BytesIO(data))
    index = next(i for i, (found, _) in enumerate(_symbols(elf)) if found.name == symbol)
    counts = {
        attribute: int.from_bytes(payload[4:], "little")
        for attribute, payload in _records(elf.get_section_by_name(".nv.info").data())
        if payload[:4] == index.to_bytes(4, "little")
    }
    section = elf.get_section_by_name(f".nv.info.{symbol}").data()
    own = dict(_records(section))
    bound = own.get(_REQUIRED_BLOCK) or own.get(_LARGEST_BLOCK)
    shared = elf.get_section_by_name(f".nv.shared.{symbol}")
    reserved = _RESERVED_SHARED_BYTES if _capability(elf) >= 90 else 0
    return Resources(
        registers=counts[_REGISTERS],
        static_shared_bytes=max(shared["sh_size"] - reserved, 0) if shared else 0,
        toolkit=int.from_bytes(own[_TOOLKIT], "little"),
        local_bytes=counts.get(_STACK, 0) % 0xFFFFFFFF,  # All ones says that it is unbounded.
        barriers=own.get(_BARRIERS, b"\0")[0],
        most_threads=math.prod(struct.unpack("<III", bound)) if bound else None,
        parameter_offsets=tuple(offset for offset, _ in _parameters(section)),
    )


def variables(data: bytes) -> list[Variable]:
    """Returns those in global or constant memory, of a CUBIN that `read` has accepted."""
    elf, found = ELFFile(io.BytesIO(data)), []
    for symbol, _ in _symbols(elf):
        place, start, size = symbol["st_shndx"], symbol["st_value"], symbol["st_size"]
        if not (isinstance(place, int) and size and symbol["st_info"]["type"] != "STT_FUNC"):
            continue
        section = elf.get_section(place)
        if re.fullmatch(r"\.nv\.(global(\.init)?|constant3)", section.name):
            is_zero = section.name == ".nv.global" or not any(section.data()[start : start + size])
            found.append(Variable(symbol.name, size, "constant" in section.name, is_zero))
    return found


def is_relocatable(data: bytes) -> bool:
    return bool(ELFFile(io.BytesIO(data))["e_type"] == "ET_REL")


def _capability(elf: ELFFile) -> int:
    is_old = elf["e_ident"]["EI_ABIVERSION"] < 8
    return int(elf["e_flags"] if is_old else elf["e_flags"] >> 8) & 0xFF


def _is_arch_specific(elf: ELFFile) -> bool:
    """CUDA 12 marks such code with a flag, and CUDA 13 with the first record of .nv.compat."""
    flag = 0x800 if elf["e_ident"]["EI_ABIVERSION"] < 8 else 0x8
    section = elf.get_section_by_name(".nv.compat")
    has_record = section is not None and section.data().startswith(b"\x02\x09\x01")
    return has_record or bool(elf["e_flags"] & flag)


def _symbols(elf: ELFFile) -> Iterator[tuple[Symbol, int]]:
    """Each symbol with its raw st_other, of which pyelftools drops the bit that marks a kernel."""
    table = elf.get_section_by_name(".symtab")
    return zip(table.iter_symbols(), table.data()[5 :: table["sh_entsize"]], strict=True)


def _records(section: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each record's attribute, with its payload or else its own two bytes of value."""
    position = 0
    while position < len(section):
        form, attribute, length = struct.unpack_from("<BBH", section, position)
        start = position + (4 if form == _SIZED_RECORD else 2)
        position += 4 + length * (form == _SIZED_RECORD)
        yield attribute, section[start:position]


def _parameters(section: bytes) -> list[tuple[int, int]]:
    """Returns the offset and the size of each."""
    found = {}
    for attribute, payload in _records(section):
        if attribute in (_PARAMETER, _LARGE_PARAMETER):
            _, ordinal, offset, word = struct.unpack("<IHHI", payload)
            found[ordinal] = offset, word >> 18 if attribute == _PARAMETER else word & 0xFFFF
    return [found[ordinal] for ordinal in sorted(found)]


def _layout(section: bytes) -> KernelLayout:
    own = dict(_records(section))
    block, cluster = (
        struct.unpack("<III", own[key]) if key in own else None
        for key in (_REQUIRED_BLOCK, _CLUSTER)
    )
    return KernelLayout(tuple(size for _, size in _parameters(section)), block, cluster)
