"""A CUBIN or PTX made elsewhere, with a signature that its parameter table must bear out."""

import functools
from dataclasses import asdict, replace

from .. import disk_cache, locks
from . import c_types, elf, linking, source_scan
from .arch import compiler_target
from .cubin import Compiled, Cubin, obtain


class Prebuilt:
    def __init__(self, image: bytes, name: str, signature: str) -> None:
        """Checks as much as can be checked before the architecture is known."""
        self._image, self._name, self.signature = image, name, signature
        self._cubins: dict[int, Cubin] = {}
        self._declarations = [_parse(name, item) for item in source_scan.parameters_in(signature)]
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

    @property
    def image(self) -> bytes:
        return self._image

    def parameter_names(self, kernel: str) -> list[str | None]:
        return [name for _, name in self._declarations]

    def parameter_types(self, kernel: str, capability: int) -> None:
        """A signature does not say what is in a struct."""

    def compile(self, kernel: str, capability: int) -> Cubin:
        if capability not in self._cubins:
            with locks.delaying_forks():
                self._cubins.setdefault(capability, self._obtain(capability))
        return self._cubins[capability]

    def is_compiled(self, capability: int) -> bool:
        return capability in self._cubins

    def _obtain(self, capability: int) -> Cubin:
        key_fields: list[object] = [disk_cache.digest(self._image)]
        if self._contents is None:
            key_fields += [compiler_target(capability), linking.key()]
            build = functools.partial(self._assemble, capability)
        else:
            self._check_runs_on(self._contents, capability)
            key_fields += linking.key_for(["-rdc"] * elf.is_relocatable(self._image))
            build = functools.partial(self._link, capability)
        types = [asdict(ctype) for ctype, _ in self._declarations]
        cubin = obtain(self._name, capability, [key_fields, types], build)
        return replace(cubin, details={**cubin.details, "names": self.parameter_names(self._name)})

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
        ptx = self._image.decode("utf-8-sig", errors="replace").rstrip("\0").encode()
        return self._package(linking.assembled(ptx, self._name, capability), ptx)

    def _link(self, capability: int) -> Compiled:
        return self._package(linking.linked(self._image, self._name, capability), None)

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
