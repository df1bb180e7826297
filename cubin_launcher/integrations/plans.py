"""A plan as an adapter gets it for an example call, and finding that of a built library."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..library.loaded import Export
from ..shim.devices import Device
from ..shim.loader import native
from ..shim.request import Token


class EncodedPlan(NamedTuple):
    json: str
    images: dict[str, bytes]
    signature: dict[str, Any] | None = None  # The overload's part of a library's manifest.


def ffi_example(tokens: Sequence[Token]) -> list[Any]:
    """Flat tensors and numbers, as the runtime takes them."""
    return [
        native().ffi.tensor_at(*token.payload[1:3], token.payload.dtype, token.payload.address, 0)
        if token.kind == "tensor"
        else token.number()
        if token.kind in ("int", "float")
        else None
        for token in tokens
    ]


def plan_of_export(
    export: Export, tokens: Sequence[Token], device: Device, *, dense: bool
) -> EncodedPlan:
    """Raises as the call itself would."""
    capability = device.capability
    if device.is_stand_in:  # With no GPU, any of the library's own will do.
        capability = next(iter(export._overloads[0]["targets"].values()))["capability"]
    targets = (overload["targets"].get(f"sm_{capability}") for overload in export._overloads)
    counts = [target["multiprocessors"]["max"] for target in targets if target]
    multiprocessors = counts[0] if device.is_stand_in else device.multiprocessors
    position, part = native().ffi.library_plan(
        *export._source, dense, capability, multiprocessors, ffi_example(tokens)
    )
    parts = export._archive.parts
    digests = [kernel["sha256"] for kernel in json.loads(parts[part])["kernels"]]
    images = {digest: parts[digest] for digest in digests}
    return EncodedPlan(parts[part].decode(), images, export._overloads[position])
