"""CUDA C++ to a Cubin. The same compile reveals the kernel's parameter types."""

from __future__ import annotations

import codecs
import functools
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from .. import store
from ..errors import CompileError
from . import elf, source_scan
from .arch import compiler_target
from .c_types import CType, demangle
from .cubin import Compiled, Cubin, obtain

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

    def option_values(self, flags: tuple[str, ...]) -> list[str]:
        return [value for option in self.options if (value := _value_of(option, flags))]

    def included_files(self) -> dict[Path, source_scan.Include]:
        folders = [self.path.parent] if self.path else []
        folders += map(Path, self.option_values(_INCLUDE_PATH_FLAGS))
        forced = [f'#include "{name}"' for name in self.option_values(_PRE_INCLUDE_FLAGS)]
        return source_scan.included_files(self.texts + forced, folders)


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


def compile_kernel(source: Source, capability: int) -> Cubin:
    """Raises CompileError with NVRTC's log. Warnings are shown whether or not NVRTC had to run."""
    files = source.included_files()
    key_fields = {
        "text": source.text + _PROBE,
        "path": source.path and str(source.path),
        "options": source.options,
        "headers": source.headers,
        "files": {str(path): store.digest(file.data) for path, file in files.items()},
        "toolkit": _toolkit_key(),
    }
    readable = _without_byte_order_marks(source, files)
    cubin = obtain(source.kernel, capability, key_fields, lambda: _build(readable, capability))
    if log := cubin.details["log"]:
        warnings.warn(f"NVRTC, compiling {source.kernel}:\n{log}", stacklevel=2)
    return cubin


def _without_byte_order_marks(source: Source, files: dict[Path, source_scan.Include]) -> Source:
    """NVRTC rejects a header that starts with one, so it gets such headers from memory."""
    uses = Counter(name for file in files.values() for name in file.spellings)
    uses.update(name for name, _ in source.headers)
    headers, options = list(source.headers), list(source.options)
    for path, (data, spellings) in files.items():
        if data.startswith(codecs.BOM_UTF8):
            text = data.decode("utf-8-sig", errors="replace")
            headers += [(name, text) for name in sorted(spellings) if uses[name] == 1]
            options.append(f"-I{path.parent}")
    return replace(source, headers=tuple(headers), options=tuple(options))


def _build(source: Source, capability: int) -> Compiled:
    describe = f"decltype(cubin_launcher_probe::describe(&{source.kernel}))"
    expressions = [f"&{source.kernel}", f"&cubin_launcher_probe::signature<{describe}>"]
    output = _run(source, source.text + "\n" + _PROBE, capability, expressions)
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
    names = source_scan.parameter_names(source.texts, source.kernel)
    if len(names) != len(types):  # A macro or a parameter pack.
        names = [None] * len(types)
    details = {"types": list(map(asdict, types)), "names": names, "log": output.log}
    return Compiled(output.cubin, output.ptx, symbol, details)


def _explain_failure(source: Source, capability: int, log: str) -> CompileError:
    """Compiles the text alone, to tell a fault in it from a fault in the kernel's name."""
    alone = _run(source, source.text, capability, [])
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


class _Output(NamedTuple):
    cubin: bytes | None
    ptx: bytes | None
    lowered: list[str]
    log: str


def _run(source: Source, text: str, capability: int, expressions: list[str]) -> _Output:
    options = [f"--gpu-architecture={compiler_target(capability)}"]
    # NVRTC's own cache initialises the driver, after which a forked child could not use the GPU.
    options += ["--no-cache"] if version() >= (12, 9) else []
    options += [f"-I{source.path.parent}"] if source.path else []
    options += [*source.options, *(f"-I{folder}" for folder in _system_folders())]
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            text.encode(),
            # NVRTC searches beside this name. A bare one would let files in the working directory
            # be included, unseen by the key.
            bytes(source.path or _OWN_HEADERS / "source.cu"),
            len(source.headers),
            [text.encode() for _, text in source.headers],
            [name.encode() for name, _ in source.headers],
        )
    )
    try:
        for expression in expressions:
            _checked(nvrtc.nvrtcAddNameExpression(program, expression.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        log = log.replace(f"{_OWN_HEADERS}/", "")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            return _Output(None, None, [], log)
        lowered = [_checked(nvrtc.nvrtcGetLoweredName(program, e.encode())) for e in expressions]
        ptx = _fetch(program, "PTX").rstrip(b"\0")
        return _Output(_fetch(program, "CUBIN"), ptx, [name.decode() for name in lowered], log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {returned[0].name}")
    return returned[-1]


def _fetch(program: Any, product: str) -> bytes:
    buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{product}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{product}")(program, buffer))
    return bytes(buffer)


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
    if not (found[0] and Path(found[0], "crt").is_dir()):  # Only then: it may be another version.
        found.append(pathfinder.find_nvidia_header_directory("nvcc"))
    return (*dict.fromkeys(Path(folder) for folder in found if folder), _OWN_HEADERS)


@functools.cache
def _toolkit_key() -> list[Any]:
    """NVRTC's size tells its patch releases apart, and these headers carry their versions."""
    library = Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    markers = ("cuda_runtime_api.h", "cuda/std/__cccl/version.h", "stdint.h", "cstdint")
    paths = (folder / marker for folder in _system_folders() for marker in markers)
    headers = [store.digest(path.read_bytes()) for path in paths if path.is_file()]
    return [version(), library.stat().st_size, headers]
