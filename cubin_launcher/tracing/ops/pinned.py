"""Arguments in pinned host memory. Kernels take them, but torch would compute on the CPU."""

from typing import Any

import torch

from ...shim.arguments import IN_HOST_MEMORY
from ...symbolic.scope import refuse
from ..tensor import view_of
from ..trace import current_trace


def is_on_host(tensor: Any) -> bool:
    argument = view_of(tensor).storage.argument
    arguments = current_trace().request.arguments
    return argument is not None and bool(arguments[argument].tag & IN_HOST_MEMORY)


def check_on_gpu(*operands: Any) -> None:
    if any(isinstance(x, torch.Tensor) and is_on_host(x) for x in operands):
        raise refuse(
            "torch computes with, or copies, a tensor in pinned host memory",
            "do that outside the jitted function; views of it and launches on it are traced",
        )
