"""Starting nvrtc_subprocess.py, and reading its reply."""

import functools
import marshal
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda import pathfinder
from elftools.elf.elffile import ELFFile

from .. import limits
from ..errors import CompileError
from . import nvrtc_subprocess

# Every program is made to look for this file, to prove that NVRTC's look-ups are being reported.
_NO_FILE = "/dev/null/cubin_launcher"


class Output(NamedTuple):
    cubin: bytes | None
    ptx: bytes | None
    lowered: list[str]  # The mangled name of each expression.
    log: str
    files: dict[str, bytes | None]  # Each file that NVRTC looked for, with None if it was absent.


@functools.cache
def library() -> Path:
    return Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)


def run(
    text: str,
    path: Path,
    headers: Mapping[str, str],
    options: Sequence[str],
    expressions: Sequence[str],
    given_as_text: Sequence[str],
) -> Output:
    """Compiles `text` as if it were the file `path`, beside which NVRTC then searches. That path
    and those in `given_as_text` only name texts in memory, so they are not reported as inputs.

    Raises ValueError for an included file that is too large or is no regular file.
    """
    cited = [str(path), str(path.parent), *headers, *given_as_text]
    reply = _ask(
        library=bytes(library()),
        **_offsets(),
        text=f'{text}\n#if __has_include("{_NO_FILE}")\n#endif\n'.encode(),
        name=bytes(path),
        headers={name.encode(): header.encode() for name, header in headers.items()},
        options=list(map(os.fsencode, options)),
        expressions=[expression.encode() for expression in expressions],
        only_cited=set(map(os.fsencode, cited)),
        max_bytes=limits.MAX_FILE_BYTES,
    )
    if refused := reply.get("refused"):
        limits.read_file(Path(os.fsdecode(refused)))  # Raises, with the reason.
        raise CompileError(f"{os.fsdecode(refused)} changed while NVRTC read it; call it again")
    files = {os.fsdecode(name): data for name, data in reply.pop("files").items()}
    if files.pop(_NO_FILE, b"") is not None and reply["cubin"]:
        raise CompileError(
            f"cannot tell which files {library()} reads, so a changed header would go unnoticed; "
            "install another release of NVRTC, or use cl.load_kernel"
        )
    return Output(**reply, files=files)


def _ask(**request: Any) -> dict[str, Any]:
    # In a program that embeds Python, sys.executable is that program.
    python = Path(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    executable = python if python.is_file() else sys.executable
    # No other variable reaches NVRTC, so none can change a CUBIN.
    inherited = {name: os.environ[name] for name in ("PYTHONHOME", "TMPDIR") if name in os.environ}
    folders = filter(None, [os.getenv("LD_LIBRARY_PATH"), str(library().parent)])
    # A precompiled header is valid only in the process that made it.
    own = {"LD_LIBRARY_PATH": ":".join(folders), "NVRTC_DISABLE_PCH": "1"}
    try:
        done = subprocess.run(
            [executable, "-S", nvrtc_subprocess.__file__],
            input=marshal.dumps(request),
            capture_output=True,
            env=inherited | own,
        )
    except OSError as error:
        raise CompileError(f"cannot start {executable} to run NVRTC in: {error}") from error
    if done.returncode != 0:
        raise CompileError(
            f"NVRTC's process ended with status {done.returncode}:\n"
            + done.stderr.decode(errors="replace")
        )
    return dict(marshal.loads(done.stdout))


@functools.cache
def _offsets() -> dict[str, object]:
    """The offsets, within the loaded NVRTC, of nvrtcVersion and of each import's pointer."""
    with library().open("rb") as file:
        image = ELFFile(file)
        symbols = list(image.get_section_by_name(".dynsym").iter_symbols())
        imports = image.get_section_by_name(".rela.plt").iter_relocations()
        slots = [(symbols[item["r_info_sym"]].name, item["r_offset"]) for item in imports]
    version = next(symbol for symbol in symbols if symbol.name == "nvrtcVersion")
    return {"version_offset": version["st_value"], "import_offsets": slots}
