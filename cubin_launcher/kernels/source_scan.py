"""What NVRTC does not report, read from the source text: the names of kernels and parameters."""

import re
from collections.abc import Iterable

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)


def _without_comments(text: str) -> str:
    joined = re.sub(r"\\\r?\n", "", text)
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", joined)


def kernel_declarations(text: str) -> list[tuple[str, list[str]]]:
    """The name and the parameter declarations of each __global__ function that is written out."""
    code = _without_comments(text)
    declarations = []
    for start in re.finditer(r"\b__global__\b", code):
        position = start.end()
        while call := re.compile(r"[^(;{]*?(\w+)\s*\(").match(code, position):
            items, position = split_list(code, call.end())
            if not re.fullmatch(r"__\w+__", call[1]):  # Such as __launch_bounds__(256).
                declarations.append((call[1], items))
                break
    return declarations


def parameters_in(signature: str) -> list[str]:
    """The declarations of a parameter list, which may have comments, defaults and parentheses."""
    code = _without_comments(signature).strip()
    return [item.partition("=")[0].strip() for item in split_list(code, code.startswith("("))[0]]


def split_list(code: str, start: int = 0) -> tuple[list[str], int]:
    """The comma-separated items up to an unmatched ")" or the end, and the position after it."""
    items, depth, item_start, end = [], 0, start, len(code)
    for match in re.compile(r"[][()<>{},]").finditer(code, start):
        if match[0] == ")" and depth <= 0:
            end = match.start()
            break
        if match[0] != ",":
            depth += 1 if match[0] in "[(<{" else -1
        elif depth == 0:
            items.append(code[item_start : match.start()].strip())
            item_start = match.end()
    items.append(code[item_start:end].strip())
    return ([] if items in ([""], ["void"]) else items), end + 1


def parameter_names(texts: Iterable[str], kernel: str) -> list[str | None]:
    """The kernel's parameter names, with None for an unnamed one, or [] if they are in doubt."""
    plain_name = kernel.partition("<")[0].rpartition("::")[2].strip()
    spellings = {
        tuple(map(_declared_name, items))
        for text in texts
        for name, items in kernel_declarations(text)
        if name == plain_name
    }
    named = [spelling for spelling in spellings if any(spelling)]
    return list(named[0]) if len(named) == 1 else []


def _declared_name(declaration: str) -> str | None:
    match = re.search(r"[\s*&>](\w+)\s*(?:\[[^\]]*\]\s*)*$", declaration.partition("=")[0].rstrip())
    keywords = ("const", "int", "long", "char", "short", "float", "double", "__restrict__")
    return match[1] if match and match[1] not in keywords else None
