"""The text that a build generates: the library's few lines, its header, CMake package and stub."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Template
from typing import NamedTuple

from ..format.archive import SECTION
from ..format.interfaces import Typed, cxx_type, distinct, keywords, python_type
from ..format.manifest import ExportFields, Manifest
from ..format.names import FORMS, unique_symbol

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
    return _fill(
        "library.h.in",
        name=library,
        open_namespace=_without_macros([host.namespace], f"namespace {host.namespace} {{"),
        symbols="\n".join(symbols),
        preload=unique_symbol(library, "preload"),
        functions=_without_macros(names + parameters, "\n" + "\n\n".join(definitions) + "\n"),
    )


def _without_macros(names: Iterable[str], code: str) -> str:
    """Wraps `code` in pragmas, so that no macro of the host's can replace one of `names` in it."""
    hidden = sorted(set(names) - {"defined"})  # "defined" is never a macro, and #undef refuses it.
    before = [f'#pragma push_macro("{name}")\n#undef {name}' for name in hidden]
    return "\n".join([*before, code, *(f'#pragma pop_macro("{name}")' for name in hidden)])


def _cxx_function(symbol: str, name: str, form: Typed) -> str:
    pairs = list(zip(form.parameters, form.names, strict=True))
    declared = [
        f"{'tvm::ffi::TensorView' if kind == 'tensor' else cxx_type(kind)} {parameter}"
        for kind, parameter in pairs
    ]
    passed = [f"detail::Pass({given})" if kind == "optional" else given for kind, given in pairs]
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


def cmake_package(manifest: Manifest, tvm_ffi_root: Path, host: HostNames) -> str:
    fence = "=" * (str(tvm_ffi_root).count("=") + 1)  # The path cannot close so long a bracket.
    hint, folder = f"[{fence}[{tvm_ffi_root}]{fence}]", "${CMAKE_CURRENT_LIST_DIR}"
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
            kinds = zip(typed.names, map(python_type, typed.parameters), strict=True)
            declared = [f"{given}: {kind}" for given, kind in kinds]
            if unnamed := [i for i in range(len(declared)) if is_positional or not by_name[i]]:
                declared.insert(unnamed[-1] + 1, "/")
            parameters = ", ".join(["self", *declared])
            doc = typed.doc.replace("\n", "\n        ")
            methods.append(
                "    @overload\n" * (len(overloads) > 1)
                + f"    def {name}({parameters}) -> {python_type(typed.result)}:\n"
                + f'        """{doc}"""'
            )
    return _fill("library.pyi.in", name=manifest["name"], methods="\n\n".join(methods))
