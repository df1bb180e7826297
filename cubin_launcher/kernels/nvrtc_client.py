"""Starting nvrtc_process.py, and reading its reply."""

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

# Every program looks for this file. If that is not reported, its headers would not be either.
_NO_FILE = "/dev/null/cubin_launcher"


class Output(NamedTuple):
    cubin: bytes | None
    ptx: bytes | None
    lowered: list[str]
    log: str
    files: dict[str, bytes | None]  # All that NVRTC looked for. None for one that was absent.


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
    """NVRTC searches beside `path`. It only cites that file and those of `given_as_text`.

    Raises ValueError for an included file that is too large or is no regular file.
    """
    cited = [*headers, *given_as_text]
    reply = _ask(
        {
            "library": bytes(library()),
            **_offsets(),
            "text": f'{text}\n#if __has_include("{_NO_FILE}")\n#endif\n'.encode(),
            "name": bytes(path),
            "headers": {name.encode(): header.encode() for name, header in headers.items()},
            "options": list(map(os.fsencode, options)),
            "expressions": [expression.encode() for expression in expressions],
            "only_cited": {*map(os.fsencode, [str(path), str(path.parent), *cited])},
            "max_bytes": limits.MAX_FILE_BYTES,
        }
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


def _ask(request: dict[str, Any]) -> dict[str, Any]:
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
def _offsets() -> dict[str, Any]:
    """Within the loaded library: of nvrtcVersion, and of its pointers to the C library."""
    with library().open("rb") as file:
        image: Any = ELFFile(file)
        symbols = list(image.get_section_by_name(".dynsym").iter_symbols())
        imports = image.get_section_by_name(".rela.plt").iter_relocations()
        slots = [(symbols[item["r_info_sym"]].name, item["r_offset"]) for item in imports]
    version = next(symbol for symbol in symbols if symbol.name == "nvrtcVersion")
    return {"version_offset": version["st_value"], "import_offsets": slots}
