"""All that decides what Triton makes of a kernel's IR: options, knobs, tools, files and hooks."""

import os
import re
from dataclasses import dataclass

from triton import knobs

from .. import disk_cache
from ..compat import triton_api
from ..compat.triton_description import is_tritons

# A knob of these groups is in the key unless it is listed below, so that a new one is covered.
_KNOB_GROUPS = ("compilation", "language", "nvidia")
_KNOBS_OUTSIDE_THE_KEY = {
    # These change no code.
    "always_compile",
    "front_end_debugging",
    "libcuda_path",
    "listener",
    "store_binary_only",
    # The contents of the file count in place of its path.
    "libdevice_path",
}
_PLUGIN_VARIABLES = ("TRITON_PLUGIN_PATHS", "LLVM_PASS_PLUGIN_PATH")


@dataclass(frozen=True)
class Settings:
    key: str
    # The Python functions that take part in compiling. No key can tell what they do.
    hooks: tuple[object, ...]
    # Whether a CUBIN from an earlier process may be used instead of compiling.
    allows_reuse: bool
    # Whether a file takes the place of a later stage, so that the IR says nothing of the CUBIN.
    replaces_code: bool
    files: tuple[str, ...]

    def file_stamps(self) -> list[int]:
        return [os.stat(path).st_mtime_ns for path in self.files if os.path.exists(path)]


def current_settings(specialization: triton_api.Specialization) -> Settings:
    capability, options = specialization.capability, dict(vars(specialization.options))
    environment = triton_api.compiler_environment()
    libraries = sorted(options.pop("extern_libs"))
    overrides = list(map(str, specialization.override_files()))
    plugins = [path for name in _PLUGIN_VARIABLES for path in os.getenv(name, "").split(":")]
    # An option of ptxas may name a file, as --options-file does.
    named_in_options = re.split(r"[ =,]", options.get("ptx_options") or "")
    files = [
        triton_api.assembler(capability),
        *(path for _, path in libraries),
        *overrides,
        *(path for path in plugins + named_in_options if path and os.path.isfile(path)),
    ]
    hooks = triton_api.pipeline_hooks(capability)
    fields = [
        triton_api.compiler_version(capability),
        sorted(options.items()),
        sorted(environment.items()),
        _knob_values(),
        [name for name, _ in libraries],
        [os.path.basename(path) for path in overrides],
        [disk_cache.digest_of_file(str(path)) for path in files],
        triton_api.key_declared_by_hook(),
    ]
    hooks += [patch for patch in triton_api.backend_methods(capability) if not is_tritons(patch)]
    must_run = knobs.compilation.always_compile or knobs.compilation.dump_ir
    return Settings(
        key=disk_cache.digest(repr(fields).encode()),
        hooks=tuple(hooks),
        allows_reuse=not (hooks or overrides or must_run),
        replaces_code=any(not path.endswith(".ttir") for path in overrides),
        files=tuple(map(str, files)),
    )


def _knob_values() -> list[tuple[str, object]]:
    values = []
    for group in (getattr(knobs, name) for name in _KNOB_GROUPS):
        for name, knob in vars(type(group)).items():
            # Reading the knob of a tool runs the tool.
            is_skipped = callable(knob) or isinstance(knob, knobs.env_nvidia_tool)
            if not (is_skipped or name.startswith("_") or name in _KNOBS_OUTSIDE_THE_KEY):
                values.append((name, getattr(group, name)))
    return values
