"""CUDA C++ to a Cubin. The same compile reveals the kernel's parameter types."""

import functools
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import nvrtc

from .. import disk_cache
from ..errors import CompileError
from . import elf, nvrtc_client, source_scan
from .arch import compiler_target
from .c_types import CType, demangle
from .cubin import Compiled, Cubin, Details, find, keep, log_compile
from .nvrtc_includes import IncludeLists

_OWN_HEADERS = Path(__file__).parent / "include"

# The lowered name of signature<...> spells out each parameter, even for an extern "C" kernel.
_PROBE = """
namespace cubin_launcher_probe {
template <class Element, unsigned IsPointer, unsigned IsConst, unsigned Alignment> struct param {};
template <class T, bool = __is_enum(T)> struct plain { typedef T type; };
template <class T> struct plain<T, true> { typedef __underlying_type(T) type; };
template <class T, class = void> struct align { enum { value = 1 }; };
template <class T> struct align<T, decltype(void(sizeof(T)))> { enum { value = alignof(T) }; };
template <> struct align<void> { enum { value = 1 }; };
template <class T, unsigned IsConst> struct to {
  typedef param<typename plain<T>::type, 1, IsConst, align<T>::value> type;
};
template <class T> struct of { typedef param<typename plain<T>::type, 0, 0, 1> type; };
template <class T> struct of<T*> : to<T, 0> {};
template <class T> struct of<const T*> : to<T, 1> {};
template <class T> struct of<volatile T*> : to<T, 0> {};
template <class T> struct of<const volatile T*> : to<T, 1> {};
template <class... Params> struct list {};
template <class... Args> __device__ list<typename of<Args>::type...> describe(void (*)(Args...));
template <class List> __device__ char signature;
}
"""
_PROBED_PARAMETER = re.compile(
    r"cubin_launcher_probe::param<(.+?), ([01])u, ([01])u, (\d+)u>"
    r"(?=, cubin_launcher_probe::param<|[ >]*$)"
)

_INCLUDE_PATH_FLAGS = ("-I", "--include-path")
_PRE_INCLUDE_FLAGS = ("-include", "--pre-include")


@dataclass(frozen=True)
class Source:
    text: str
    path: Path | None
    kernel: str
    options: tuple[str, ...]
    headers: tuple[tuple[str, str], ...]

    @property
    def texts(self) -> list[str]:
        return [self.text, *(text for _, text in self.headers)]

    @property
    def parameter_names(self) -> list[str | None]:
        return source_scan.parameter_names(self.texts, self.kernel)

    def compile(self, capability: int) -> Cubin:
        """Raises CompileError with NVRTC's log. Warnings are shown even if NVRTC need not run."""
        key_fields = {
            "text": self.text + _PROBE,
            "path": self.path and str(self.path),
            "kernel": self.kernel,
            "options": _options(self, capability),
            "headers": self.headers,
            "toolkit": [_toolkit_key(), len(_system_folders())],
        }
        cubin, here = _obtain(self, capability, key_fields), str(disk_cache.build_dir())
        if cubin.details["cited"] and os.access(here, os.W_OK):
            if cubin.details["build_dir"] != here:  # The directory has moved since the compile.
                cubin = _obtain(self, capability, [key_fields, here])
            copies, cited = self.copies(), cubin.details["cited"]
            disk_cache.write_source_copies({copies[n]: self.texts[n] for n in cited})
        if log := cubin.details["log"]:
            warnings.warn(f"NVRTC, compiling {self.kernel}:\n{log}", stacklevel=1)
        return cubin

    def copies(self) -> list[Path]:
        """For each of `texts`, the file that assertions and line information cite."""
        own = self.path or disk_cache.source_copy("source.cu", self.text)
        return [own, *(disk_cache.source_copy(name, text) for name, text in self.headers)]


def normalize_options(options: Sequence[str]) -> tuple[str, ...]:
    """Joins "-I", "dir" into one option, and fixes folders against a later change of directory."""
    joined: list[str] = []
    for option in options:
        if joined and joined[-1] in ("-D", "-U", *_INCLUDE_PATH_FLAGS, *_PRE_INCLUDE_FLAGS):
            joined[-1] += option if len(joined[-1]) == 2 else f"={option}"
        else:
            joined.append(option)
    return tuple(
        f"-I{Path(folder).absolute()}"
        if (folder := _value_of(option, _INCLUDE_PATH_FLAGS))
        else option
        for option in joined
    )


def _value_of(option: str, flags: tuple[str, ...]) -> str | None:
    return next((option.removeprefix(f).lstrip("= ") for f in flags if option.startswith(f)), None)


def _obtain(source: Source, capability: int, key_fields: object) -> Cubin:
    lists = IncludeLists(source.kernel, key_fields, _system_folders())
    for states in lists.current_states():
        if cubin := find(source.kernel, capability, [key_fields, states]):
            return cubin
    log_compile(source.kernel, capability)
    compiled, files = _build(source, capability)
    return keep(source.kernel, capability, [key_fields, lists.add(files)], compiled)


def _build(source: Source, capability: int) -> tuple[Compiled, dict[str, bytes | None]]:
    """Compiles the kernel, and returns it together with the files that NVRTC looked for."""
    describe = f"decltype(cubin_launcher_probe::describe(&{source.kernel}))"
    expressions = [f"&{source.kernel}", f"&cubin_launcher_probe::signature<{describe}>"]
    output = _run(source, "\n" + _PROBE, capability, expressions)
    if output.cubin == b"":
        raise CompileError(
            f"NVRTC made no machine code for {source.kernel} with the options "
            f"{list(source.options)}; leave out any that asks for IR, such as -dlto"
        )
    if output.cubin is None or output.lowered[0] not in elf.read(output.cubin).kernels:
        raise _explain_failure(source, capability, output.log)
    symbol, probe = output.lowered
    types = [
        CType(element.strip(), pointer == "1", const == "1", int(alignment))
        for element, pointer, const, alignment in _PROBED_PARAMETER.findall(demangle(probe))
    ]
    if len(types) != len(elf.read(output.cubin).kernels[symbol].parameter_sizes):
        raise CompileError(
            f"cannot read the parameter types of {source.kernel} from {demangle(probe)}; "
            "compile it elsewhere and give cl.load_kernel its signature"
        )
    names = source.parameter_names
    if len(names) != len(types):  # The parameters come from a macro or a parameter pack.
        names = [None] * len(types)
    made = output.cubin + (output.ptx or b"")
    details: Details = {
        "types": list(map(asdict, types)),
        "names": names,
        "log": output.log,
        "build_dir": str(disk_cache.build_dir()),
        "cited": [
            position
            for position, path in enumerate(source.copies())
            if path != source.path and path.parent.name.encode() in made
        ],
    }
    return Compiled(output.cubin, output.ptx, symbol, details), output.files


def _explain_failure(source: Source, capability: int, log: str) -> CompileError:
    """Compiles the text alone, to tell a fault in it from a fault in the kernel's name."""
    alone = _run(source, "", capability, [])
    if alone.cubin is None:
        hint = ""
        if missing := re.search(r'open source file "([^"]+)"', alone.log):
            major = version()[0]
            hint = (
                f"; if {missing[1]} is CUDA's, pip install 'cuda-toolkit[cudart,cccl,"
                f"{'crt' if major >= 13 else 'nvcc'}]=={major}.*' (this package's cu{major} "
                "extra); if it is C++'s, use <cuda/std/...>; if it is yours, add options=['-I...']"
            )
        return CompileError(f"NVRTC cannot compile {source.kernel}{hint}:\n{alone.log}")
    built = [demangle(symbol) for symbol in elf.read(alone.cubin).kernels]
    declared = {name for text in source.texts for name, _ in source_scan.kernel_declarations(text)}
    unbuilt = [f"{name}<...>" for name in sorted(declared) if not any(name in b for b in built)]
    return CompileError(
        f"{source.kernel!r} does not name exactly one kernel; the source has "
        f"{', '.join(built + unbuilt) or 'no __global__ function'}. Name a template with its "
        f"arguments, as in 'scale<float, 4>', and give overloads different names:\n{log}"
    )


def _options(source: Source, capability: int) -> list[str]:
    options = [f"--gpu-architecture={compiler_target(capability)}"]
    # NVRTC's own cache would load the driver, and keep a second copy of each result.
    options += ["--no-cache"] if version() >= (12, 9) else []
    options += [f"-I{source.path.parent}"] if source.path else []
    return [*options, *source.options]


def _run(
    source: Source, ending: str, capability: int, expressions: list[str]
) -> nvrtc_client.Output:
    copies = list(map(_spelling, source.copies()))
    text, *headers = map('#line 1 "{}"\n{}'.format, copies, source.texts)
    names = [name for name, _ in source.headers]
    output = nvrtc_client.run(
        (source.text if source.path else text) + ending,
        # NVRTC searches beside this name. With a bare one it would search the working directory.
        source.path or _OWN_HEADERS / "source.cu",
        dict(zip(names, headers, strict=True)),
        [*_options(source, capability), *(f"-I{folder}" for folder in _system_folders())],
        expressions,
        copies,
    )
    log = output.log.replace(f"{_OWN_HEADERS}/", "")
    # A copy is written only if a CUBIN cites it, so the log has the names that the user knows.
    known = zip(copies, ["source.cu", *names], strict=True)
    for copy, name in list(known)[1 if source.path else 0 :]:
        log = log.replace(copy, name)
    return output._replace(log=log)


def _spelling(copy: Path) -> str:
    """The path that NVRTC should cite for a copy. It is written into line information unescaped,
    so the build directory is left out if ptxas could not parse its name."""
    is_plain = str(copy).isprintable() and not re.search(r'["\\]', str(copy))
    return str(copy if is_plain else Path(*copy.parts[-3:]))


@functools.cache
def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, pathfinder.DynamicLibNotFoundError) as error:
        raise CompileError(
            "NVRTC is not installed; pip install 'cuda-toolkit[nvrtc]', or this package's cu12 or "
            f"cu13 extra:\n{error}"
        ) from error
    return major, minor


@functools.cache
def _system_folders() -> tuple[Path, ...]:
    found = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    # nvcc's headers may be of another version, so they are used only if cudart's lack crt/.
    if not (found[0] and Path(found[0], "crt").is_dir()):
        found.append(pathfinder.find_nvidia_header_directory("nvcc"))
    return (*dict.fromkeys(Path(folder) for folder in found if folder), _OWN_HEADERS)


@functools.cache
def _toolkit_key() -> list[object]:
    builtins = nvrtc_client.library().parent.glob("libnvrtc-builtins.so.{}.{}".format(*version()))
    return [version(), *map(disk_cache.library_fingerprint, [nvrtc_client.library(), *builtins])]
