"""A node's arguments other than tensors, as the one attribute that an engine stores for it.

It is bytes, the one simple type that tensorrt.plugin handles soundly: with NumPy 2.4 it cannot read
an int or a float back, and it frees a string before it serialises it.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch

from ... import dtypes
from ...errors import Error
from ...specs import TensorSpec
from ..torch.schema import map_tensors

FORMAT = 1

A_TENSOR = TensorSpec((), "uint8")  # Marks the place of the node's next input.


def encode(values: Sequence[object], unused_outputs: int) -> bytes:
    def spell(value: object) -> dict[str, str]:
        return {} if value is A_TENSOR else {"dtype": dtypes.name_of(value)}

    stored = {"format": FORMAT, "values": values, "unused_outputs": unused_outputs}
    return json.dumps(stored, default=spell).encode()


def decode(text: bytes | None, inputs: Sequence[object]) -> tuple[list[object], int]:
    """Returns the operator's arguments around `inputs`, and a bit for each unused output."""
    if text is None:
        return list(inputs), 0
    stored, remaining = _parse(text), iter(inputs)
    return map_tensors(lambda _: next(remaining), stored["values"]), stored["unused_outputs"]


@functools.lru_cache(1024)
def _parse(text: bytes) -> Any:
    def read(found: dict[str, str]) -> object:
        return getattr(torch, found["dtype"]) if "dtype" in found else found or A_TENSOR

    stored = json.loads(text, object_hook=read)
    if stored["format"] != FORMAT:
        raise Error(
            f"the engine's node must have format {FORMAT}, got {stored['format']}; upgrade "
            "cubin-launcher, or build the engine again"
        )
    return stored
