"""One source's kernels and variables, compiled at most once for each architecture."""

import os
import re
import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from .. import disk_cache, locks
from ..errors import CompileError
from . import cuda_source, declarations, elf
from .c_types import demangle, plain_name
from .cubin import Cubin
from .cuda_source import PROBE_PREFIX, Source
from .declarations import Type

# These options change no layout, and would keep a compile from describing one.
_AGAINST_DEBUG = re.compile(
    r"--?(lineinfo|generate-line-info|dopt|Xptxas|ptxas-options|Ofc|Ofast-compile)\b"
)


class Variable(NamedTuple):
    symbol: str
    type: Type


def users_variables(cubin: Cubin) -> dict[str, elf.Variable]:
    """Returns by name the __device__ and __constant__ variables that a CUBIN's source declares."""
    named = {plain_name(demangle(each.symbol)): each for each in elf.variables(cubin.data)}
    # Names with two underscores or a dollar sign are a compiler's, a library's or the probe's.
    own = ("__", "$", ".", "cuda::", "thrust::", "cub::")
    return {name: each for name, each in named.items() if not name.startswith(own)}


class Program:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._cubins: dict[int, dict[str, Cubin]] = {}
        self._types: dict[int, dict[str, list[Type]]] = {}
        self._compiling = locks.new_lock()

    def parameter_names(self, kernel: str) -> list[str | None]:
        return self.source.parameter_names(kernel)

    def compile(self, kernel: str, capability: int) -> Cubin:
        """Raises CompileError with the log. Warnings are shown even if no compiler need run."""
        with locks.delaying_forks(), self._compiling:
            if capability not in self._cubins:
                first = self._obtain(capability)
                cuda_source.warn_of_log(self.source, first.details["log"])
                self._cubins[capability] = {each.name: each for each in first.with_others()}
            return self._cubins[capability][kernel]

    def is_compiled(self, capability: int) -> bool:
        return capability in self._cubins

    def is_described(self, capability: int) -> bool:
        return capability in self._types

    def parameter_types(self, kernel: str, capability: int) -> list[Type]:
        """Returns the whole layout of each parameter. That takes another compile, once."""
        return self._described(capability)[_pointer_to(self.source.kernels.index(kernel))]

    def variables(self, capability: int) -> dict[str, Variable]:
        own = users_variables(self.compile(self.source.label, capability))
        types = self._described(capability) if own else {}
        return {name: Variable(own[name].symbol, types[name][0]) for name in own if types.get(name)}

    def _compiler(self) -> Any:
        from . import nvcc_compiler, nvrtc_compiler  # Importing NVRTC's bindings takes a while.

        return nvrtc_compiler if self.source.compiler == "nvrtc" else nvcc_compiler

    def _obtain(self, capability: int) -> Cubin:
        source, here = self.source, str(disk_cache.build_dir())
        cubin: Cubin = self._compiler().obtain(source, capability)
        if cubin.details["cited"] and os.access(here, os.W_OK):
            if cubin.details["build_dir"] != here:  # The directory has moved since the compile.
                cubin = self._compiler().obtain(source, capability, here)
            copies, cited = source.copies(), cubin.details["cited"]
            disk_cache.write_source_copies({copies[n]: source.texts[n] for n in cited})
        return cubin

    def _described(self, capability: int) -> dict[str, list[Type]]:
        cubin = self.compile(self.source.label, capability)
        with locks.delaying_forks(), self._compiling:
            if capability not in self._types:
                key = [cubin.path.name, cubin.digest, Type._fields, declarations.Field._fields]
                item = disk_cache.Item("layouts", cubin.name, key)
                stored = item.read() or item.write(self._describe(cubin, capability))
                self._types[capability] = {
                    name: [*map(Type.from_json, types)] for name, types in stored.metadata.items()
                }
            return self._types[capability]

    def _describe(self, cubin: Cubin, capability: int) -> disk_cache.Stored:
        source = self.source
        pointers = {_pointer_to(at): kernel for at, kernel in enumerate(source.kernels)}
        # A template's body is not compiled again, since only its type is named.
        ending = "".join(f"__cl_device decltype(&{k}) {name};\n" for name, k in pointers.items())
        options = tuple(option for option in source.options if not _AGAINST_DEBUG.match(option))
        if {"-G", "--device-debug"}.isdisjoint(options):
            options += "-G", "-U__CUDACC_DEBUG__"  # The source must not see a difference.
        output = self._compiler().run(replace(source, options=options), capability, (), ending)
        if not output.cubin:
            raise CompileError(
                f"the layout of a struct or a variable is read from a compile with -G, and that "
                f"fails for {source.label}; pass a struct as bytes:\n{output.log}"
            )
        if self._obtain(capability).digest != cubin.digest:
            raise CompileError(
                f"a header of {source.label} has changed since it was compiled, so the layout of "
                "its structs is unknown; make the kernel again"
            )
        found = declarations.read(output.cubin, users_variables(cubin), pointers)
        return disk_cache.Stored({k: [*map(Type.to_json, v)] for k, v in found.items()}, {})


class LoneProgram(Program):
    """That of cl.cuda_kernel. It warns of variables that only a module could fill or share."""

    _first_users: ClassVar[dict[Hashable, str]] = {}  # By source, the first kernel's bare name.

    def _obtain(self, capability: int) -> Cubin:
        cubin, source = super()._obtain(capability), self.source
        empty = {n: v for n, v in users_variables(cubin).items() if v.is_zero}
        name, key = (
            source.label.partition("<")[0],
            (hash(source.text), source.options, source.headers),
        )
        is_shared = bool(empty) and self._first_users.setdefault(key, name) != name
        if names := [name for name, each in empty.items() if each.is_constant or is_shared]:
            warnings.warn(
                f"{source.label} has its own copy of {', '.join(names)}, which holds zeros; to "
                "fill a variable or to share one between kernels, use cl.cuda_module",
                stacklevel=1,
            )
        return cubin


def _pointer_to(position: int) -> str:
    return f"{PROBE_PREFIX}pointer_{position}"
