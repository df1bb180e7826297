"""Where Python and torch keep what the shim is built against, whoever installed them."""

import io
import os
import re
import sysconfig
from pathlib import Path

import torch

from ..errors import CompileError

_TORCH_LIBRARIES = ("c10", "torch_cpu", "torch_python")
_TORCH_HEADER = "ATen/core/Tensor.h"


def python_headers() -> Path:
    # The default scheme of some Debian Pythons names a folder under /usr/local that does not exist.
    folders = sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")
    for folder in map(Path, folders):
        if (folder / "Python.h").is_file():
            return folder
    raise CompileError(
        f"building the shim needs Python.h, as Triton does, and {folders[0]} has none; "
        "install your Python's development package, such as python3-dev"
    )


def loaded_library(name: str) -> Path | None:
    """The file that this process has loaded as lib`name`.so, with every link resolved."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    found = re.search(rf"(?m) (/.*/lib{re.escape(name)}\.so[.\d]*)( \(deleted\))?$", maps)
    return Path(found[1]) if found else None


def torch_libraries() -> dict[str, Path]:
    """The loaded file of each library, by name. Conda keeps some of them outside torch/lib."""
    found = {}
    for name in _TORCH_LIBRARIES:
        if (path := loaded_library(name)) is None or not path.is_file():
            raise CompileError(
                f"the shim is linked to lib{name}.so, and torch {torch.__version__} in "
                f"{torch.__path__[0]} has no such file loaded; if torch was changed while this "
                "process ran, start it again, or else install a torch with shared libraries"
            )
        found[name] = path
    return found


def torch_headers() -> Path:
    """The include folder in torch's package, or else beside its libraries' lib or lib/<machine>."""
    prefixes = Path(torch.__path__[0]), *torch_libraries()["c10"].parents[1:3]
    folders = list(dict.fromkeys(prefix / "include" for prefix in prefixes))
    for folder in folders:
        if (folder / _TORCH_HEADER).is_file():
            return folder
    raise CompileError(
        f"building the shim needs torch's C++ headers, and {_TORCH_HEADER} is in none of "
        f"{', '.join(map(str, folders))}; install torch again, or its development package"
    )


def torch_build() -> list[object]:
    """Identifies torch's build. Conda's share a version and name no commit, so sizes count too."""
    sizes = [path.stat().st_size for path in torch_libraries().values()]
    return [torch.__version__, torch.version.git_version, sizes]


def abi_flag() -> str:
    """The compiler flag that gives std::string the layout that torch's libraries use."""
    return f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"


def cxx_library_name() -> str | None:
    """The loaded libstdc++'s file name. Code built for a newer release does not load beside it."""
    path = loaded_library("stdc++")
    return path.name if path else None


def check_cxx_library(shim: bytes, compiler: str) -> None:
    """Raises CompileError if the shim needs a newer libstdc++ than the loaded one, as in conda."""
    from elftools.elf.elffile import ELFFile

    if (path := loaded_library("stdc++")) is None:
        return
    needed = {
        version.name
        for section in ELFFile(io.BytesIO(shim)).iter_sections("SHT_GNU_verneed")
        for library, versions in section.iter_versions()
        if library.name.startswith("libstdc++")
        for version in versions
    }
    offered = {
        next(names).name
        for section in ELFFile(io.BytesIO(path.read_bytes())).iter_sections("SHT_GNU_verdef")
        for _, names in section.iter_versions()
    }
    if lacking := sorted(needed - offered):
        raise CompileError(
            f"the shim that {compiler} built needs {', '.join(lacking)}, which {path} of this "
            "process lacks; update that (conda install -c conda-forge libstdcxx), or set CXX to "
            "an older compiler"
        )
