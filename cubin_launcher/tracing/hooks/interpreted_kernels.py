"""Kernels that were defined under TRITON_INTERPRET. They run as Python, and cannot be in a plan."""

import sys
from typing import Any, NoReturn

from ...overrides import Hook
from ...symbolic.scope import refuse


def _kernel_type() -> type | None:
    """Returns the class of such kernels, or None if Triton has not imported its interpreter."""
    return getattr(sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", None)


def is_interpreted(kernel: object) -> bool:
    kind = _kernel_type()
    return kind is not None and isinstance(kernel, kind)


def _refuse_launch(kernel: Any, /, *args: object, **kwargs: object) -> NoReturn:
    raise refuse(
        f"the kernel {kernel.fn.__name__} was defined under TRITON_INTERPRET, so it cannot be "
        "compiled, and only a plain call of a cl.jit function or a cl.triton_kernel can run it",
        "unset TRITON_INTERPRET before the imports",
    )


def hooks() -> list[Hook]:
    kind = _kernel_type()
    return [] if kind is None else [(kind, "run", _refuse_launch)]
