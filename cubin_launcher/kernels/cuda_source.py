"""CUDA C++ as the user gave it, and what both compilers do with it."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from .. import disk_cache
from ..errors import CompileError, UnfitKernel
from . import elf, linking, source_scan
from .c_types import CType, demangle
from .cubin import Compiled, Details, KernelDetails

OWN_HEADERS = Path(__file__).parent / "include"
PROBE_HEADER = OWN_HEADERS / "cubin_launcher_probe.h"
PROBE_PREFIX = "__cl_"

_PROBED_PARAMETER = re.compile(
    r"__cl_parameter<(.+?), ([01])u, ([01])u, (\d+)u>(?=, __cl_parameter<|[ >]*$)"
)
_UNFIT = re.compile(r"static assertion failed|uses too much|Register allocation failed")
_INCLUDE_PATH_FLAGS = ("-I", "--include-path")
_PRE_INCLUDE_FLAGS = ("-include", "--pre-include")
_FLAGS_WITH_VALUES = {"-D", "-U", *_INCLUDE_PATH_FLAGS, *_PRE_INCLUDE_FLAGS, "-dopt", "--dopt"}
_FLAGS_WITH_VALUES |= {"-Xptxas", "--ptxas-options", "-Ofc", "--Ofast-compile"}


@dataclass(frozen=True)
class Source:
    text: str
    path: Path | None
    kernels: tuple[str, ...]
    options: tuple[str, ...]
    headers: tuple[tuple[str, str], ...]
    compiler: str = "nvrtc"

    @property
    def label(self) -> str:
        return self.kernels[0]

    @property
    def texts(self) -> list[str]:
        return [self.text, *(text for _, text in self.headers)]

    def parameter_names(self, kernel: str) -> list[str | None]:
        return source_scan.parameter_names(self.texts, kernel)

    def copies(self) -> list[Path]:
        """For each of `texts`, the file that assertions and line information cite."""
        own = self.path or disk_cache.source_copy("source.cu", self.text)
        return [own, *(disk_cache.source_copy(name, text) for name, text in self.headers)]

    def cited_names(self) -> list[str]:
        return [*map(_spelling, self.copies())]

    def cited_texts(self) -> list[str]:
        """Returns `texts`, each under the name of its copy."""
        return [*map('#line 1 "{}"\n{}'.format, self.cited_names(), self.texts)]

    def readable_log(self, log: str) -> str:
        """A copy is written only if a CUBIN cites it, so a log has the user's own names."""
        known = zip(self.copies(), ["source.cu", *(name for name, _ in self.headers)], strict=True)
        for copy, name in list(known)[1 if self.path else 0 :]:
            log = log.replace(_spelling(copy), name)
        return log.replace(f"{OWN_HEADERS}/", "")


class Output(NamedTuple):
    """What one run of a compiler gave. The CUBIN is None if it failed."""

    cubin: bytes | None
    ptx: bytes | None
    symbols: list[tuple[str, str]]  # For each kernel, its own and that of its signature's probe.
    log: str


# It takes the kernels to probe, and text to append to the source.
Run = Callable[[Sequence[str], str], Output]


def signature_of(position: int, kernel: str) -> str:
    """Returns the C++ name of a variable whose symbol spells out the kernel's parameters."""
    return f"__cl_signature<{position}, decltype(__cl_describe(&{kernel}))>"


def build(source: Source, capability: int, run: Run, hint_for: Callable[[str], str]) -> Compiled:
    """Compiles all of the source's kernels into one CUBIN. `hint_for` takes a failure's log."""
    output = run(source.kernels, "")
    if output.cubin == b"":
        raise CompileError(
            f"{compiler_name(source)} made no machine code for {source.label} with the options "
            f"{list(source.options)}; leave out any that asks for IR, such as -dlto"
        )
    present = elf.read(output.cubin).kernels if output.cubin else {}
    if output.cubin is None or any(symbol not in present for symbol, _ in output.symbols):
        raise _explain_failure(source, run, hint_for, output.log)
    data = linking.linked(output.cubin, source.label, capability)
    first, *others = (
        _kernel_details(source, name, symbol, probe, present[symbol])
        for name, (symbol, probe) in zip(source.kernels, output.symbols, strict=True)
    )
    made = data + (output.ptx or b"")
    details: Details = {
        "types": first["types"],
        "names": first["names"],
        "others": others,
        "log": output.log,
        "build_dir": str(disk_cache.build_dir()),
        "cited": [
            position
            for position, path in enumerate(source.copies())
            if path != source.path and path.parent.name.encode() in made
        ],
    }
    return Compiled(data, output.ptx if data is output.cubin else None, first["symbol"], details)


def warn_of_log(source: Source, log: str) -> None:
    if log:
        warnings.warn(f"{compiler_name(source)}, compiling {source.label}:\n{log}", stacklevel=1)


def compiler_name(source: Source) -> str:
    return "NVRTC" if source.compiler == "nvrtc" else source.compiler


def _kernel_details(
    source: Source, name: str, symbol: str, probe: str, layout: elf.KernelLayout
) -> KernelDetails:
    types = [
        CType(element.strip(), pointer == "1", const == "1", int(alignment))
        for element, pointer, const, alignment in _PROBED_PARAMETER.findall(demangle(probe))
    ]
    if len(types) != len(layout.parameter_sizes):
        raise CompileError(
            f"cannot read the parameter types of {name} from {demangle(probe)}; compile it "
            "elsewhere and give cl.load_kernel its signature"
        )
    names = source.parameter_names(name)
    if len(names) != len(types):  # The parameters come from a macro or a parameter pack.
        names = [None] * len(types)
    return {"name": name, "symbol": symbol, "types": [*map(asdict, types)], "names": names}


def _explain_failure(
    source: Source, run: Run, hint_for: Callable[[str], str], log: str
) -> CompileError:
    """Compiles the text alone, to tell a fault in it from a fault in a kernel's name."""
    alone, subject = run((), ""), f"{compiler_name(source)} cannot compile {source.label}"
    if alone.cubin is None or _UNFIT.search(log):
        log = log if alone.cubin else alone.log
        kind = UnfitKernel if _UNFIT.search(log) else CompileError
        return kind(f"{subject}{hint_for(log)}:\n{log}")
    wrong = next((name for name in source.kernels if not _names_kernel(run, name)), source.label)
    if "instantiation of" in log and PROBE_PREFIX not in log:  # The name is right.
        return CompileError(f"{subject}:\n{log}")
    built = [demangle(symbol) for symbol in elf.read(alone.cubin).kernels]
    declared = {name for text in source.texts for name, _ in source_scan.kernel_declarations(text)}
    unbuilt = [f"{name}<...>" for name in sorted(declared) if not any(name in b for b in built)]
    return CompileError(
        f"{wrong!r} does not name exactly one kernel; the source has "
        f"{', '.join(built + unbuilt) or 'no __global__ function'}. Name a template with its "
        f"arguments, as in 'scale<float, 4>', and give overloads different names:\n{log}"
    )


def _names_kernel(run: Run, name: str) -> bool:
    output = run([name], "")
    return bool(output.cubin and output.symbols[0][0] in elf.read(output.cubin).kernels)


def normalize_options(options: Sequence[str]) -> tuple[str, ...]:
    """Joins "-I", "dir" into one option, and fixes folders against a later change of directory.
    The probe needs C++14, which takes the place of an older dialect."""
    joined: list[str] = []
    for option in options:
        if joined and joined[-1] in _FLAGS_WITH_VALUES:
            joined[-1] += option if len(joined[-1]) == 2 else f"={option}"
        else:
            joined.append(re.sub(r"^(--?std=c\+\+)(03|11)$", r"\g<1>14", option))
    return tuple(
        f"-I{Path(folder).absolute()}"
        if (folder := _value_of(option, _INCLUDE_PATH_FLAGS))
        else option
        for option in joined
    )


def _value_of(option: str, flags: tuple[str, ...]) -> str | None:
    return next((option.removeprefix(f).lstrip("= ") for f in flags if option.startswith(f)), None)


def _spelling(copy: Path) -> str:
    """The path that a compiler should cite for a copy. It is written into line information
    unescaped, so the build directory is left out if ptxas could not parse its name."""
    is_plain = str(copy).isprintable() and not re.search(r'["\\]', str(copy))
    return str(copy if is_plain else Path(*copy.parts[-3:]))
