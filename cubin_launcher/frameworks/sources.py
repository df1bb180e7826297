"""Where an adapter gets the plan for an example call: from a trace, or from a built library."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..function import Function, jit
from ..library.loading import Export
from ..runtime.devices import Device
from ..runtime.request import Token
from ..runtime.shim import native


class Found(NamedTuple):
    json: str
    images: dict[str, bytes]
    signature: dict[str, Any] | None = None  # The overload's part of a library's manifest.


def as_function(adapter: str, function: Any) -> Function | Export:
    if isinstance(function, Export) and function._form == 0:
        return function
    if isinstance(function, Export):
        raise TypeError(
            f"{adapter}(): expected an export's allocating form, got {function.__name__}; leave "
            "out the suffix"
        )
    return function if isinstance(function, Function) else jit(function)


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
) -> Found:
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
    return Found(parts[part].decode(), images, export._overloads[position])


def read_writes(adapter: str, writes: Any, names: Sequence[str]) -> frozenset[int | str] | None:
    """Positions; and names, of parameters that have none."""
    if writes is None:
        return None
    is_list = isinstance(writes, (list, tuple, set, frozenset))
    if not (is_list and all(type(item) in (int, str) for item in writes)):
        raise TypeError(
            f"{adapter}(): 'writes' must list parameters by name or position, got {writes!r}"
        )
    return frozenset(names.index(item) if item in names else item for item in writes)


def refuse_backward_with_writes(adapter: str, name: str, written: Sequence[str]) -> ValueError:
    return ValueError(
        f"{adapter}(): a function with a backward must write no input, got {name}, which writes "
        f"{', '.join(map(repr, written))}; give writes=() to have them copied first"
    )


def refuse_new_write(adapter: str, name: str, written: Sequence[str]) -> ValueError:
    return ValueError(
        f"{name}(): this call writes {', '.join(map(repr, written))}, which its first plan did "
        f"not; list that in {adapter}(writes=...), or give writes= without it to have it copied"
    )


def as_tuple(result: Any) -> tuple[Any, ...]:
    """How a backward is given the results and their gradients."""
    return (
        result if isinstance(result, tuple) else (*result,) if type(result) is list else (result,)
    )


def read_gradients(name: str, returned: Any, count: int) -> Sequence[Any]:
    gradients = returned if isinstance(returned, (tuple, list)) else (returned,)
    if len(gradients) != count:
        raise ValueError(
            f"the backward of {name} must return a gradient or None for each of its {count} "
            f"inputs, got {len(gradients)}; return None for those that are not tensors"
        )
    return gradients
