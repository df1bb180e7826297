"""The options of one jit function, and the environment variable that switches all of them."""

import os
from typing import NamedTuple

MODE_VARIABLE = "CUBIN_LAUNCHER_JIT"
_MODES = ("on", "off", "verify")


class Options(NamedTuple):
    graphs: bool = False
    strict: bool = False
    is_lenient: bool = False  # As for a patch: it never warns, and any error leads to plain Python.


DEFAULTS = Options()


def jit_mode() -> str:
    text = os.environ.get(MODE_VARIABLE, "")
    if (mode := text.strip().lower() or "on") not in _MODES:
        raise ValueError(
            f"{MODE_VARIABLE} must be one of {', '.join(_MODES)}, got {text!r}; correct or unset it"
        )
    return mode
