"""The layouts of a source's structs and variables, read from the debug information of a compile."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from elftools.dwarf.die import DIE
from elftools.dwarf.dwarf_expr import DWARFExprParser
from elftools.elf.elffile import ELFFile

from .c_types import CType, alignment_of, demangle, plain_name

_TRANSPARENT = {f"DW_TAG_{name}" for name in ("typedef", "const_type", "volatile_type")}
_TRANSPARENT |= {"DW_TAG_restrict_type"}
_ENUM_TYPES = {1: "signed char", 2: "short", 4: "int", 8: "long long"}


class Field(NamedTuple):
    name: str
    offset: int
    type: Type
    bits: tuple[int, int] | None = None  # A bit field's lowest bit and width.
    is_shared: bool = False  # It is in a union.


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
            Field(name, offset, Type.from_json(kind), bits and tuple(bits), is_shared)
            for name, offset, kind, bits, is_shared in fields
        )
        return Type(CType(**ctype), size, fields, item and Type.from_json(item))


def by_value(name: str) -> CType:
    return CType(name, False, False, 1)


def read(cubin: bytes, names: Collection[str]) -> dict[str, list[Type]]:
    """Returns the type of each of these variables. For one that points to a function it returns
    the types of that function's parameters."""
    # Only addresses need relocating, which pyelftools cannot do for a GPU.
    information = ELFFile(io.BytesIO(cubin)).get_dwarf_info(relocate_dwarf_sections=False)
    found = {}
    for entry in (entry for unit in information.iter_CUs() for entry in unit.iter_DIEs()):
        symbol = entry.tag == "DW_TAG_variable" and _text(entry, "DW_AT_MIPS_linkage_name")
        if symbol and (name := plain_name(demangle(symbol))) in names:
            own = _bare(_inner(entry))[0]
            target = own and own.tag == "DW_TAG_pointer_type" and _bare(_inner(own))[0]
            is_function = target and target.tag == "DW_TAG_subroutine_type"
            parts = target.iter_children() if target and is_function else [entry]
            found[name] = [_type_of(_inner(part)) for part in parts]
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
        return _ENUM_TYPES[_number(entry, "DW_AT_byte_size", 4)]
    if entry.tag == "DW_TAG_array_type":
        return f"{_name_of(_bare(_inner(entry))[0])} []"
    return demangle(_text(entry)) or "struct"


def _type_of(qualified: DIE | None) -> Type:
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
    ctype = by_value(_name_of(entry))
    fields = () if ctype.scalar else tuple(_fields_of(entry))
    return Type(ctype, _number(entry, "DW_AT_byte_size"), fields)


def _fields_of(entry: DIE) -> Iterator[Field]:
    is_union = entry.tag == "DW_TAG_union_type"
    for member in entry.iter_children():
        is_part = member.tag in ("DW_TAG_member", "DW_TAG_inheritance")
        if not is_part or "DW_AT_declaration" in member.attributes:
            continue
        offset, kind, bits = _offset_of(member), _type_of(_inner(member)), None
        if width := _number(member, "DW_AT_bit_size"):
            bits = 8 * kind.size - _number(member, "DW_AT_bit_offset") - width, width
        # Some compilers give a base class as a member with such a name.
        if (name := _text(member)) and not name.startswith("__b_"):
            yield Field(name, offset, kind, bits, is_union)
        else:
            for own in kind.fields:
                yield own._replace(offset=offset + own.offset, is_shared=is_union or own.is_shared)


def _offset_of(member: DIE) -> int:
    attribute = member.attributes.get("DW_AT_data_member_location")
    if attribute is None or isinstance(attribute.value, int):
        return attribute.value if attribute else 0
    return int(DWARFExprParser(member.cu.structs).parse_expr(attribute.value)[0].args[0])
