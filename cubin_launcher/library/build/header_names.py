"""How a C++ host can refer to a library, given that its name may be taken there already.

The library's name also names a namespace and a header. What the system's and tvm-ffi's headers
declare or include differs between machines, so the compiler is asked.
"""

import shlex
import subprocess
import tempfile
import warnings
from pathlib import Path

from ... import disk_cache
from ...compat.tvm_ffi_api import tvm_ffi
from ...errors import CompileError
from ...shim import build
from . import sources
from .sources import HostNames


def names_for_host(library: str) -> HostNames:
    """Returns the plainest names that compile. Warns if the namespace is not the library's name."""
    usual = HostNames(library, is_in_include_path=True)
    key_fields = [sources.header(library, {}, usual), build.compiler(), tvm_ffi.__version__]
    item = disk_cache.Item("shim", "host_names", key_fields)
    stored = item.read() or item.write(disk_cache.Stored(_search(library)._asdict(), {}))
    names = HostNames(**stored.metadata)
    if names.namespace != library:
        warnings.warn(
            f"C++ already has a global {library!r}, so the namespace in {library}.h is "
            f"{names.namespace}; to avoid that, give the library another name",
            stacklevel=4,
        )
    return names


def _search(library: str) -> HostNames:
    for namespace in (library, f"{library}_"):
        for is_in_include_path in (True, False):
            done = _compile(library, names := HostNames(namespace, is_in_include_path))
            if done.returncode == 0:
                return names
    raise CompileError(
        f"Library.build(): a header for a library named {library!r} does not compile; check the "
        f"compiler, or choose another name:\n{done.stderr}"
    )


def _compile(library: str, names: HostNames) -> subprocess.CompletedProcess[str]:
    build.check_compiler()
    with tempfile.TemporaryDirectory(prefix="cubin_launcher_") as folder:
        Path(folder, f"{library}.h").write_text(sources.header(library, {}, names))
        command = [*shlex.split(build.compiler()), "-std=c++17", "-fsyntax-only", "-Wfatal-errors"]
        command += ["-isystem" if names.is_in_include_path else "-iquote", folder]
        for find in (tvm_ffi.libinfo.find_include_path, tvm_ffi.libinfo.find_dlpack_include_path):
            command += ["-isystem", find()]
        Path(folder, "host.cc").write_text(f'#include "{library}.h"\n')
        command.append(str(Path(folder, "host.cc")))
        return subprocess.run(command, capture_output=True, text=True, errors="replace")
