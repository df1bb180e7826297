"""The layouts of a source's structs and variables, read from the debug information of a compile."""

from __future__ import annotations

import ctypes
import io
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from elftools.dwarf.die import DIE
from elftools.dwarf.dwarf_expr import DWARFExprParser
from elftools.elf.elffile import ELFFile

from .c_types import CType, alignment_of, demangle, plain_name

_TRANSPARENT = {f"DW_TAG_{name}" for name in ("typedef", "const_type", "volatile_type")}
_TRANSPARENT |= {"DW_TAG_restrict_type"}
_SIGNED_TYPES = {1: "signed char", 2: "short", 4: "int", 8: "long long"}


class Field(NamedTuple):
    name: str
    offset: int
    type: Type
    bits: tuple[int, int] | None = None  # A bit field's lowest bit and width.
    # For each union that it is in, outermost first, the numbers of that union and of its member.
    unions: tuple[tuple[int, int], ...] = ()


class Type(NamedTuple):
    ctype: CType
    size: int
    fields: tuple[Field, ...] = ()  # With those of base classes and anonymous members.
    item: Type | None = None  # Only an array has one.

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.size // self.item.size if self.item and self.item.size else 0

    def __str__(self) -> str:
        return f"{self.item}[{self.count}]" if self.item else str(self.ctype)

    def to_json(self) -> list[Any]:
        fields = [[*field._replace(type=field.type.to_json())] for field in self.fields]  # type: ignore[arg-type]
        return [vars(self.ctype), self.size, fields, self.item and self.item.to_json()]

    @staticmethod
    def from_json(stored: list[Any]) -> Type:
        ctype, size, fields, item = stored
        fields = tuple(
            Field(name, offset, Type.from_json(kind), bits and tuple(bits), (*map(tuple, unions),))
            for name, offset, kind, bits, unions in fields
        )
        return Type(CType(**ctype), size, fields, item and Type.from_json(item))


def by_value(name: str) -> CType:
    return CType(name, False, False, 1)


def read(
    cubin: bytes, variables: Collection[str], function_pointers: Collection[str]
) -> dict[str, list[Type]]:
    """Returns the type of each variable, and the types of each function's parameters."""
    # Only addresses need relocating, which pyelftools cannot do for a GPU.
    information = ELFFile(io.BytesIO(cubin)).get_dwarf_info(relocate_dwarf_sections=False)
    found = {}
    for entry in (entry for unit in information.iter_CUs() for entry in unit.iter_DIEs()):
        symbol = entry.tag == "DW_TAG_variable" and _text(entry, "DW_AT_MIPS_linkage_name")
        name = plain_name(demangle(symbol or ""))
        if name in variables:
            found[name] = [_type_of(_inner(entry))]
        elif name in function_pointers:
            function: Any = entry
            while function.tag != "DW_TAG_subroutine_type":
                function = _inner(function)
            found[name] = [_type_of(_inner(part)) for part in function.iter_children()]
    return found


def _number(entry: DIE, name: str, default: int = 0) -> int:
    return int(entry.attributes[name].value) if name in entry.attributes else default


def _text(entry: DIE, name: str = "DW_AT_name") -> str:
    return entry.attributes[name].value.decode() if name in entry.attributes else ""


def _inner(entry: DIE) -> DIE | None:
    return entry.get_DIE_from_attribute("DW_AT_type") if "DW_AT_type" in entry.attributes else None


def _bare(entry: DIE | None) -> tuple[DIE | None, bool]:
    """Returns a type without its qualifiers and typedefs, and whether it is const."""
    is_const = False
    while entry is not None and entry.tag in _TRANSPARENT:
        is_const |= entry.tag == "DW_TAG_const_type"
        entry = _inner(entry)
    return entry, is_const


def _name_of(entry: DIE | None) -> str:
    """Spells a type as the demangler does."""
    if entry is None:
        return "void"
    if entry.tag == "DW_TAG_pointer_type":
        target, is_const = _bare(_inner(entry))
        return f"{_name_of(target)}{' const' * is_const}*"
    if entry.tag == "DW_TAG_enumeration_type":
        return _integer_for(entry)
    if entry.tag == "DW_TAG_array_type":
        return f"{_name_of(_bare(_inner(entry))[0])} []"
    return demangle(_text(entry)) or "struct"


def _integer_for(enum: DIE, width: int = 0) -> str:
    """The compilers leave out an enum's underlying type. It is taken as signed unless a member
    needs the top bit, of the type or of a bit field's `width`."""
    size = _number(enum, "DW_AT_byte_size", 4)
    members = [_number(member, "DW_AT_const_value") for member in enum.iter_children()] or [0]
    if min(members) < 0 or max(members).bit_length() < (width or 8 * size):
        return _SIGNED_TYPES[size]
    return f"unsigned {_SIGNED_TYPES[size].removeprefix('signed ')}"


def _type_of(qualified: DIE | None, width: int = 0) -> Type:
    entry = _bare(qualified)[0]
    assert entry is not None  # Only what a pointer points to can be void.
    if entry.tag in ("DW_TAG_pointer_type", "DW_TAG_reference_type"):
        target, is_const = _bare(_inner(entry))
        element = _name_of(target)
        return Type(CType(element, True, is_const, alignment_of(element)), 8)
    if entry.tag == "DW_TAG_array_type":
        made = _type_of(_inner(entry))
        for extent in reversed([*entry.iter_children()]):
            count = _number(extent, "DW_AT_count", _number(extent, "DW_AT_upper_bound", -1) + 1)
            made = Type(by_value("array"), made.size * count, item=made)
        return made
    is_enum = entry.tag == "DW_TAG_enumeration_type"
    ctype = by_value(_integer_for(entry, width) if is_enum else _name_of(entry))
    # Only device code can set the pointer to a virtual table, so such a class is taken as bytes.
    is_virtual = any(_text(member).startswith("__vptr") for member in entry.iter_children())
    fields = () if ctype.scalar or is_virtual else tuple(_fields_of(entry))
    return Type(ctype, _number(entry, "DW_AT_byte_size"), fields)


def _fields_of(entry: DIE) -> Iterator[Field]:
    for member in entry.iter_children():
        is_part = member.tag in ("DW_TAG_member", "DW_TAG_inheritance")
        if not is_part or {"DW_AT_declaration", "DW_AT_virtuality"} & {*member.attributes}:
            continue
        width = _number(member, "DW_AT_bit_size")
        offset, kind, bits = _offset_of(member), _type_of(_inner(member), width), None
        if width:
            # It counts the bits above the field, and is negative if a packed one passes its unit.
            above = ctypes.c_int64(_number(member, "DW_AT_bit_offset")).value
            skipped, lowest = divmod(8 * kind.size - above - width, 8)
            offset, bits = offset + skipped, (lowest, width)
        unions = ((entry.offset, member.offset),) if entry.tag == "DW_TAG_union_type" else ()
        # Some compilers give a base class as a member with such a name.
        if (name := _text(member)) and not name.startswith("__b_"):
            yield Field(name, offset, kind, bits, unions)
        else:
            for own in kind.fields:
                yield own._replace(offset=offset + own.offset, unions=unions + own.unions)


def _offset_of(member: DIE) -> int:
    attribute = member.attributes.get("DW_AT_data_member_location")
    if attribute is None or isinstance(attribute.value, int):
        return attribute.value if attribute else 0
    return int(DWARFExprParser(member.cu.structs).parse_expr(attribute.value)[0].args[0])
