"""A CUBIN or PTX made elsewhere, with a signature that its parameter table must bear out."""

import functools
import importlib.metadata
from dataclasses import asdict, replace
from pathlib import Path

from .. import disk_cache
from ..errors import CompileError
from . import c_types, elf, source_scan
from .arch import compiler_target
from .cubin import Compiled, Cubin, obtain


class Prebuilt:
    def __init__(self, image: bytes, name: str, signature: str) -> None:
        """Checks as much as can be checked before the architecture is known."""
        self._image, self._name = image, name
        self._declarations = [_parse(name, item) for item in source_scan.split_list(signature)[0]]
        self.parameter_names = [name for _, name in self._declarations]
        self._contents = None
        if image.startswith(elf.MAGIC):
            try:
                self._contents = elf.read(image)
            except ValueError as error:
                raise ValueError(f"load_kernel(): {error}; build or copy it again") from error
            self._check(self._contents)
        elif b".version" not in image or b".target" not in image:
            raise ValueError(
                f"load_kernel(): 'image' must be a CUBIN or PTX, got data that starts with "
                f"{image[:16]!r}; make one with nvcc -cubin or nvcc -ptx"
            )

    def compile(self, capability: int) -> Cubin:
        key_fields: list[object] = [disk_cache.digest(self._image)]
        if self._contents is None:
            key_fields += [compiler_target(capability), _linker_version()]
            build = functools.partial(self._assemble, capability)
        else:
            self._check_runs_on(self._contents, capability)
            build = functools.partial(self._package, self._image, None)
        types = [asdict(ctype) for ctype, _ in self._declarations]
        cubin = obtain(self._name, capability, [key_fields, types], build)
        return replace(cubin, details={**cubin.details, "names": self.parameter_names})

    def _check_runs_on(self, contents: elf.Contents, capability: int) -> None:
        built_for, suffix = contents.capability, "a" * contents.is_arch_specific
        newest = built_for if suffix else built_for // 10 * 10 + 9
        if not built_for <= capability <= newest:
            raise ValueError(
                f"{self._name}(): the CUBIN must be for sm_{capability}, got one for "
                f"sm_{built_for}{suffix}; compile it for this GPU, or load its PTX"
            )

    def _package(self, data: bytes, ptx: bytes | None) -> Compiled:
        types = [asdict(ctype) for ctype, _ in self._declarations]
        return Compiled(data, ptx, self._check(elf.read(data)), {"types": types})

    def _assemble(self, capability: int) -> Compiled:
        """Assembles the PTX here, because the driver refuses PTX from a newer toolkit."""
        from cuda.core import Linker, LinkerOptions, ObjectCode

        ptx = self._image.decode("utf-8-sig", errors="replace").rstrip("\0").encode()
        # The linker's own cache would initialise the driver.
        options = LinkerOptions(arch=compiler_target(capability), no_cache=True)
        try:
            code = ObjectCode.from_ptx(ptx, name=self._name)
            linked = Linker(code, options=options).link("cubin")
        except Exception as error:  # cuda.core's errors have no common base.
            raise CompileError(f"cannot assemble the PTX of {self._name}:\n{error}") from error
        return self._package(bytes(linked.code), ptx)

    def _check(self, contents: elf.Contents) -> str:
        """Returns the kernel's symbol. Raises ValueError if the name or signature does not fit."""
        readable = {symbol: c_types.demangle(symbol) for symbol in contents.kernels}
        symbols = [
            symbol
            for symbol, text in readable.items()
            if self._name in (symbol, text.removeprefix("void ").partition("(")[0])
        ]
        if len(symbols) != 1:
            present = [s if s == text else f"{s} ({text})" for s, text in readable.items()]
            raise ValueError(
                f"load_kernel(): 'name' must name exactly one kernel, got {self._name!r}; the "
                f"image has {', '.join(present) or 'no kernels'}"
            )
        sizes = contents.kernels[symbols[0]].parameter_sizes
        if len(sizes) != len(self._declarations):
            raise ValueError(
                f"load_kernel(): the signature of {self._name} must have {len(sizes)} parameters, "
                f"of {list(sizes)} bytes, got {len(self._declarations)}; copy it from the source "
                "(Triton adds two void* at the end)"
            )
        for position, ((ctype, _), size) in enumerate(zip(self._declarations, sizes, strict=True)):
            declared = 8 if ctype.is_pointer else c_types.size_of(ctype.element)
            if declared not in (None, size):
                raise ValueError(
                    f"load_kernel(): parameter {position} of {self._name} must have {size} bytes, "
                    f"got {ctype}, which has {declared}; copy the signature from the source"
                )
        return symbols[0]


def _parse(kernel: str, declaration: str) -> tuple[c_types.CType, str | None]:
    parsed = c_types.parse_declaration(declaration)
    if parsed is None:
        raise ValueError(
            f"load_kernel(): the signature of {kernel} must list built-in, CUDA or <cstdint> "
            f"types, got {declaration!r}; write a type of your own as 'struct Name'"
        )
    return parsed


@functools.cache
def _linker_version() -> list[object]:
    from cuda import pathfinder
    from cuda.bindings import nvjitlink

    try:
        version = nvjitlink.version()
    except RuntimeError as error:
        raise CompileError(
            "assembling PTX needs nvJitLink; pip install 'cuda-toolkit[nvjitlink]', or this "
            f"package's cu12 or cu13 extra:\n{error}"
        ) from error
    library = Path(pathfinder.load_nvidia_dynamic_lib("nvJitLink").abs_path)
    return [
        version,
        disk_cache.library_fingerprint(library),
        importlib.metadata.version("cuda-core"),
    ]
