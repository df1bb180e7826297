"""A specialised Triton kernel to a Cubin."""

from __future__ import annotations

import functools
import inspect
import re
from pathlib import Path

from .. import store
from ..errors import CompileError
from . import elf, triton_api
from .cubin import Compiled, Cubin, obtain
from .triton_writes import Writes, find_writes

# Global scratch and profiling scratch, which Triton appends to every kernel.
HIDDEN_PARAMETERS = 2

_LAUNCH_METADATA = (
    "num_warps",
    "num_ctas",
    "shared",
    "tmem_size",
    "global_scratch_size",
    "global_scratch_align",
    "profile_scratch_size",
    "launch_cooperative_grid",
    "launch_pdl",
    "tensordesc_meta",
)


def compile_kernel(name: str, specialization: triton_api.Specialization) -> Cubin:
    """Raises CompileError, whose cause is Triton's own error."""
    if not re.fullmatch(r"[\w$.-]+", name):  # Triton makes paths of it.
        raise ValueError(
            f"a Triton kernel's __name__ must have only letters, digits and _$.-, got {name!r}; "
            "rename it"
        )

    def build() -> Compiled:
        try:
            kernel = specialization.compile()
        except Exception as error:  # Triton's passes raise plain RuntimeErrors too.
            raise CompileError(f"Triton cannot compile {name}:\n{_log_of(error)}") from error
        details = {key: getattr(kernel.metadata, key, None) for key in _LAUNCH_METADATA}
        try:
            layout = elf.read(kernel.kernel).kernels[kernel.name]
        except ValueError as error:  # Triton's own cache has no checksums.
            raise CompileError(
                f"Triton gave no whole CUBIN for {name}: {error}; delete Triton's cache, which is "
                "$TRITON_CACHE_DIR or ~/.triton/cache"
            ) from error
        count = len(layout.parameter_sizes) - HIDDEN_PARAMETERS
        writes = Writes([True] * count, writes_by_address=True)
        if text := kernel.asm.get("ttir") or kernel.asm.get("ttgir"):
            with triton_api.parsed_ir(text, specialization.capability) as module:
                writes = find_writes(module, kernel.name, count)
        details |= writes._asdict()
        return Compiled(kernel.kernel, kernel.asm.get("ptx", "").encode(), kernel.name, details)

    return obtain(name, specialization.capability, [specialization.cache_key(), _own_key()], build)


@functools.cache
def _own_key() -> str:
    """An entry holds what triton_writes.py found, so a change to that must reach warm caches."""
    return store.digest(Path(inspect.getfile(find_writes)).read_bytes())


def _log_of(error: BaseException) -> str:
    """An error inside a called function is the cause of the one at the call."""
    return f"{error}\n{_log_of(error.__cause__)}" if error.__cause__ else str(error)
