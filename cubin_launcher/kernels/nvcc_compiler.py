"""Compiling the device code of an ordinary .cu file with nvcc."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from cuda import pathfinder

from .. import disk_cache
from ..errors import CompileError
from . import cubin, cuda_source, elf, linking
from .arch import compiler_target
from .c_types import demangle
from .cubin import Cubin
from .cuda_source import PROBE_HEADER, Output, Source

# nvcc adds these to its command line.
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")


def obtain(source: Source, capability: int, salt: object = None) -> Cubin:
    """Returns the CUBIN of the source's first kernel. Raises CompileError with nvcc's log.

    The key has the preprocessed text, so a change to any header is noticed.
    """

    def key() -> list[object]:
        with _folder_with(source, "") as folder:
            text = _nvcc(source, capability, folder, "-E").stdout
        flags = [os.getenv(name) for name in _FLAG_VARIABLES]
        tools = _version(), flags, linking.key_for(source.options)
        return [disk_cache.digest(text), source.kernels, source.options, tools, salt]

    def build() -> cubin.Compiled:
        compile_for = functools.partial(run, source, capability)
        compiled = cuda_source.build(source, capability, compile_for, lambda log: "")
        if key() != before:
            raise CompileError(f"a header changed while {source.label} was compiled; call it again")
        return compiled

    return cubin.obtain(source.label, capability, before := key(), build)


def run(source: Source, capability: int, kernels: Sequence[str], ending: str) -> Output:
    for position, kernel in enumerate(kernels):
        variables = (
            cuda_source.signature_of(position, kernel),
            f"__cl_kernel<{position}, decltype(&{kernel}), &{kernel}>",
        )
        ending += "".join(f"template __cl_device __cl_char {name};\n" for name in variables)
        ending += f"auto* __cl_use_{position} = &{kernel};\n"  # This instantiates a template.
    with _folder_with(source, ending) as folder:
        done = _nvcc(source, capability, folder, "-cubin", "-o", "made.cubin")
        made = folder / "made.cubin"
        data = made.read_bytes() if done.returncode == 0 and made.exists() else None
    log = source.readable_log(done.stderr.decode(errors="replace").strip())
    symbols = [_symbols_of(data, position) for position in range(len(kernels))] if data else []
    return Output(data, None, symbols, log)


def _symbols_of(data: bytes, position: int) -> tuple[str, str]:
    """Finds the kernel by the name that its probe spells out, with or without the parameters."""
    spelled = {demangle(variable.symbol): variable.symbol for variable in elf.variables(data)}
    signature = next(s for text, s in spelled.items() if f"__cl_signature<{position}u, " in text)
    probe = next(text for text in spelled if f"__cl_kernel<{position}u, " in text)

    def is_meant(symbol: str) -> bool:
        whole = re.escape(demangle(symbol))
        bare = re.escape(re.sub(r"(?<=\w)\(.*", "", demangle(symbol)))
        return bool(re.search(rf", &(\({whole}(\(.*\))?\)|{bare})>$", probe))

    return next(filter(is_meant, elf.read(data).kernels), ""), signature


@contextlib.contextmanager
def _folder_with(source: Source, ending: str) -> Iterator[Path]:
    """Gives a folder with source.cu, and with the headers that were given as text."""
    text, *headers = source.cited_texts()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for (header, _), content in zip(source.headers, headers, strict=True):
            if not (path := (folder / header).resolve()).is_relative_to(folder):
                raise ValueError(
                    f"{source.label}(): with nvcc, a name in 'headers' must be a relative path "
                    f"without '..', got {header!r}; save it, and give include_dirs"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content, "utf-8")
        (folder / PROBE_HEADER.name).write_bytes(PROBE_HEADER.read_bytes())
        (folder / "source.cu").write_text(f"{text}\n\n{ending}", "utf-8")
        yield folder


def _nvcc(
    source: Source, capability: int, folder: Path, *mode: str
) -> subprocess.CompletedProcess[bytes]:
    """nvcc hands its arguments to a shell, and splits them at commas. So the user's folders get
    plain names, by links."""
    options = []
    beside = [f"-I{source.path.parent}"] if source.path else []
    for number, option in enumerate([*beside, *source.options]):
        if option.startswith("-I"):
            (folder / f".folder{number}").symlink_to(option.removeprefix("-I"))
            option = f"-I.folder{number}"
        elif option.startswith("-D"):
            name, equals, value = option.removeprefix("-D").partition("=")
            with (folder / PROBE_HEADER.name).open("a", encoding="utf-8") as header:
                header.write(f"#define {name} {value if equals else 1}\n")
            continue
        options.append(option)
    command = [_program(), f"-arch={compiler_target(capability)}", "-I.", *options, *mode]
    command += ["--pre-include", PROBE_HEADER.name, "source.cu"]
    return subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)


@functools.cache
def _program() -> str:
    if (found := pathfinder.find_nvidia_binary_utility("nvcc") or shutil.which("nvcc")) is None:
        raise CompileError(
            "compiler='nvcc' needs nvcc; pip install this package's nvcc extra, or put a CUDA "
            "toolkit on PATH or in CUDA_HOME"
        )
    return str(found)


@functools.cache
def _version() -> str:
    return subprocess.run([_program(), "--version"], capture_output=True, text=True).stdout
