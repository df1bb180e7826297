"""Checking the arguments that cl.cuda_kernel, cl.cuda_module and cl.load_kernel share."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..kernels.cuda_source import Source, normalize_options
from ..limits import read_file
from ..lowering.checks import read_dimensions
from ..lowering.cuda_call import LaunchOptions

_T = TypeVar("_T")
# This matches names such as "ns::scale<unsigned int, -4>", but no statement, string or comment.
_KERNEL_NAME = re.compile(r"(::)?[^\W\d][\w$]*(::[\w$]+)*(<[\w\s:<>,*&+\-()]*>)?")
_MAX_CLUSTER_SIZE = 16
_COMPILERS = ("nvrtc", "nvcc")
_ARCHITECTURE_FLAGS = ("-arch", "--gpu-architecture", "-gencode", "--generate-code")


def read_source(
    function: str,
    source: object,
    kernels: tuple[str, ...],
    options: Sequence[str],
    headers: Mapping[str, str] | None,
    include_dirs: Sequence[str | os.PathLike[str]],
    compiler: str,
) -> Source:
    for name in kernels:
        check_name(function, name)
    text, path = _read_text(function, source)
    if compiler not in _COMPILERS:
        raise ValueError(f"{function}(): 'compiler' must be 'nvrtc' or 'nvcc', got {compiler!r}")
    flags = as_list(function, "options", options, str)
    if arch := [flag for flag in flags if flag.startswith(_ARCHITECTURE_FLAGS)]:
        raise ValueError(
            f"{function}(): 'options' must not name an architecture, got {arch[0]!r}; it is the "
            "GPU's, or the one given to .compile()"
        )
    folders = as_list(function, "include_dirs", include_dirs, str, os.PathLike)
    flags += [f"-I{os.fspath(folder)}" for folder in folders]
    texts = as_list(function, "headers", (headers or {}).values(), str)
    named_texts = tuple(sorted(zip(headers or {}, map(_normalize_text, texts), strict=True)))
    return Source(text, path, kernels, normalize_options(flags), named_texts, compiler)


def read_launch(
    function: str,
    strided: Sequence[str | int],
    cluster: int | Sequence[int] | None,
    cooperative: bool,
    dependent: bool,
) -> LaunchOptions:
    sizes = None if cluster is None else read_dimensions(function, "cluster", cluster)
    if sizes and not (min(sizes) > 0 and math.prod(sizes) <= _MAX_CLUSTER_SIZE):
        raise ValueError(
            f"{function}(): a cluster must have 1 to {_MAX_CLUSTER_SIZE} blocks, got {cluster}"
        )
    keys = tuple(as_list(function, "strided", strided, str, int))
    return LaunchOptions(keys, sizes, bool(cooperative), bool(dependent))


def spelled(source: Source, launch: LaunchOptions) -> dict[str, Any]:
    """Returns the keywords that give these again, for a pickle."""
    own = {"options": source.options, "headers": dict(source.headers), "compiler": source.compiler}
    return own | vars(launch)


def check_name(function: str, name: object) -> None:
    if not isinstance(name, str) or "\n" in name or not _KERNEL_NAME.fullmatch(name):
        raise (ValueError if isinstance(name, str) else TypeError)(
            f"{function}(): 'name' must be a kernel's C++ name, such as 'saxpy' or "
            f"'scale<float, 4>', got {name!r}"
        )


def as_list(function: str, name: str, items: Iterable[_T], *kinds: type) -> list[_T]:
    is_list = isinstance(items, Iterable) and not isinstance(items, (str, bytes))
    listed = list(items) if is_list else []
    if not is_list or not all(isinstance(item, kinds) for item in listed):
        raise TypeError(f"{function}(): '{name}' must be a list of strings, got {items!r}")
    return listed


def _normalize_text(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _read_text(function: str, source: object) -> tuple[str, Path | None]:
    if isinstance(source, os.PathLike):
        path = Path(source).absolute()
        try:
            return _normalize_text(read_file(path).decode()), path
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{function}(): {path} must be UTF-8, got another encoding ({error}); save it as "
                "UTF-8"
            ) from None
    if not isinstance(source, str):
        raise TypeError(
            f"{function}(): 'source' must be text or a Path, got {type(source).__name__}"
        )
    if re.fullmatch(r"[^\n;{#]*\.cuh?", source):
        raise ValueError(
            f"{function}(): a str is source text, got {source!r}; pass Path({source!r})"
        )
    return _normalize_text(source), None
