"""The text that a build generates: the library's few lines, its header, CMake package and stub."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from string import Template
from typing import NamedTuple

from ..format.archive import SECTION
from ..format.interfaces import ParameterType, Typed, cxx_type, distinct, keywords, python_type
from ..format.manifest import ExportFields, Manifest
from ..format.names import FORMS, parameter_name, unique_symbol

_TEMPLATES = Path(__file__).with_name("templates")


class HostNames(NamedTuple):
    namespace: str
    # False if the header would hide one of the system's, so that only #include "..." may find it.
    is_in_include_path: bool


def _fill(template: str, **fields: str) -> str:
    class AtTemplate(Template):
        delimiter = "@"  # CMake has its own use for $.

    return AtTemplate((_TEMPLATES / template).read_text()).substitute(fields)


def _functions(exports: Mapping[str, ExportFields]) -> list[tuple[str, int, int, list[Typed]]]:
    """Returns each symbol's name, the indices of its export and its form, and its overloads."""
    return [
        (name + suffix, index, form, distinct(export["overloads"], suffix))
        for index, (name, export) in enumerate(exports.items())
        for form, suffix in enumerate(FORMS)
    ]


def archive_source() -> str:
    return _fill("archive.cc.in", section=SECTION)


def library_source(manifest: Manifest) -> str:
    library = manifest["name"]
    exports = "\n".join(
        f"CUBIN_LAUNCHER_EXPORT({name}, {unique_symbol(library, name)}, {index}, {form})"
        for name, index, form, _ in _functions(manifest["exports"])
    )
    preload = unique_symbol(library, "preload")
    return _fill("library.cc.in", archive=archive_source(), exports=exports, preload=preload)


def header(library: str, exports: Mapping[str, ExportFields], host: HostNames) -> str:
    functions = _functions(exports)
    names = ["preload", *(name for name, *_ in functions)]
    symbols = [
        f"int {unique_symbol(library, name)}(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);"
        for name in names
    ]
    definitions = [
        _cxx_function(unique_symbol(library, name), name, form)
        for name, _, _, overloads in functions
        for form in overloads
    ]
    parameters = [name for *_, overloads in functions for form in overloads for name in form.names]
    enums = _enums(p for *_, overloads in functions for form in overloads for p in form.parameters)
    if enums:
        definitions[:0] = [_cxx_enums(enums, taken=names)]
        parameters += [
            name for kind, members in enums.items() for name in (kind, *members.values())
        ]
    return _fill(
        "library.h.in",
        name=library,
        open_namespace=_without_macros([host.namespace], f"namespace {host.namespace} {{"),
        symbols="\n".join(symbols),
        preload=unique_symbol(library, "preload"),
        functions=_without_macros(names + parameters, "\n" + "\n\n".join(definitions) + "\n"),
    )


def _enums(parameters: Iterable[ParameterType]) -> dict[str, dict[str, str]]:
    """Returns, for each enum class, the C++ name of each member by its name in Python."""
    found: dict[str, dict[str, str]] = {}
    for parameter in parameters:
        for choice in parameter.choices if parameter.enum else ():
            members = found.setdefault(str(parameter.enum), {})
            member = next(each for each in choice["spellings"] if isinstance(each, str))
            members.setdefault(member, parameter_name(member, members.values()))
    return found


def _cxx_enums(enums: Mapping[str, Mapping[str, str]], taken: Collection[str]) -> str:
    """Each class is in a namespace of its own too, since a function may have taken its name."""
    lines = ["namespace detail::enums {"]
    for kind, members in enums.items():
        lines.append(f"enum class {kind} {{ {', '.join(members.values())} }};")
        lines.append(f"inline const char* name_(enum {kind} member) {{")
        for name, member in members.items():
            literal = "".join(c if c.isascii() and c.isalnum() else _octal(c) for c in name)
            lines.append(f'  if (member == decltype(member)::{member}) return "{literal}";')
        lines += ['  return "";', "}"]
    aliases = [f"using {kind} = enum detail::enums::{kind};" for kind in enums if kind not in taken]
    return "\n".join([*lines, "}  // namespace detail::enums", *aliases])


def _octal(character: str) -> str:
    return "_" if character == "_" else "".join(f"\\{byte:03o}" for byte in character.encode())


def _without_macros(names: Iterable[str], code: str) -> str:
    """Wraps `code` in pragmas, so that no macro of the host's can replace one of `names` in it."""
    hidden = sorted(set(names) - {"defined"})  # "defined" is never a macro, and #undef refuses it.
    before = [f'#pragma push_macro("{name}")\n#undef {name}' for name in hidden]
    return "\n".join([*before, code, *(f'#pragma pop_macro("{name}")' for name in hidden)])


def _cxx_function(symbol: str, name: str, form: Typed) -> str:
    pairs = list(zip(form.parameters, form.names, strict=True))
    declared = [
        f"{each.cxx} {given}" + " = std::nullopt" * each.has_default for each, given in pairs
    ]
    passed = [_passed(each, given) for each, given in pairs]
    call = f"detail::Call({', '.join([f'::{symbol}', *passed])})"
    result = "void" if form.result == "none" else cxx_type(form.result)
    bodies = {
        "void": call,
        "Resolved": f"return Resolved({call})",
        "tvm::ffi::Any": f"return {call}",
    }
    body = bodies.get(result, f"return detail::As<{result}>({call})")
    comment = "".join(f"// {line}\n" for line in form.doc.splitlines())
    return f"{comment}inline {result} {name}({', '.join(declared)}) {{\n  {body};\n}}"


def _passed(parameter: ParameterType, name: str) -> str:
    if parameter.enum:
        return f"detail::enums::name_({name})"
    return f"detail::Pass({name})" if parameter.kind == "optional" else name


def cmake_package(manifest: Manifest, tvm_ffi_root: Path | None, host: HostNames) -> str:
    """With no `tvm_ffi_root`, the package is installed, and tvm-ffi lies beside it."""
    fence = "=" * (str(tvm_ffi_root).count("=") + 1)  # The path cannot close so long a bracket.
    hint, folder = f"[{fence}[{tvm_ffi_root}]{fence}]", "${CMAKE_CURRENT_LIST_DIR}"
    hint = hint if tvm_ffi_root else f'"{folder}/../tvm_ffi"'
    if host.is_in_include_path:
        search = f'INTERFACE_INCLUDE_DIRECTORIES "{folder}"'
    else:
        search = f'INTERFACE_COMPILE_OPTIONS "-iquote{folder}"'
    return _fill("config.cmake.in", name=manifest["name"], hint=hint, header_search=search)


def stub(manifest: Manifest) -> str:
    methods = []
    exports = list(manifest["exports"].values())
    for name, index, form, overloads in _functions(manifest["exports"]):
        by_name = keywords(exports[index]["overloads"], FORMS[form])
        is_positional = FORMS[form] == "_resolve"  # A function of tvm-ffi takes no keyword.
        for typed in overloads:
            pairs = zip(typed.names, typed.parameters, strict=True)
            declared = [f"{given}: {p.python}" + " = ..." * p.has_default for given, p in pairs]
            if unnamed := [i for i in range(len(declared)) if is_positional or not by_name[i]]:
                declared.insert(unnamed[-1] + 1, "/")
            parameters = ", ".join(["self", *declared])
            doc = re.sub(r'["\\]', r"\\\g<0>", typed.doc).replace("\n", "\n        ")
            methods.append(
                "    @overload\n" * (len(overloads) > 1)
                + f"    def {name}({parameters}) -> {python_type(typed.result)}:\n"
                + f'        """{doc}"""'
            )
    return _fill("library.pyi.in", name=manifest["name"], methods="\n\n".join(methods))
