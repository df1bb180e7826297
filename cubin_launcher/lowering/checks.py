"""Checks of a launch that CUDA and Triton kernels share. Their comparisons become guards."""

from collections.abc import Sequence

from ..plan.plan import Clearing, Launch, Pointer, value_expr
from ..plan.views import NULL, View
from ..shim.arguments import quoted
from ..shim.devices import SHARED_MEMORY, Device
from ..symbolic.expr import Expr, const
from ..symbolic.numbers import Int, number, peek

_MAX_GRID = (2**31 - 1, 65535, 65535)


def type_name(value: object) -> str:
    """Names the type that the user passed, even if `value` is its symbolic form."""
    names = {"View": "a tensor", "BytesArgument": "bytes", "NoneType": "None"}
    names |= {
        "Address": "an address",
        "Typed": "a number",
        "Packed": "a struct",
        "Named": "a struct",
    }
    return names.get(value.__class__.__name__, value.__class__.__name__)


def read_dimensions(function: str, what: str, value: object) -> tuple[Int, Int, Int]:
    """Checks a grid, block or cluster, and returns it padded to three axes."""
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    for size in sizes:
        if not isinstance(size, int):
            raise TypeError(
                f"{function}(): the {what} must be an integer or a tuple of them, got "
                f"{type_name(size)}; round up with (n + block - 1) // block"
            )
        if not -(2**63) <= size < 2**63:
            raise ValueError(f"{function}(): the {what} must fit in 63 bits, got {peek(size)}")
    if not 1 <= len(sizes) <= 3:
        raise ValueError(
            f"{function}(): the {what} must have 1 to 3 axes, got {len(sizes)}; merge the others"
        )
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def check_range(subject: str, value: Int, type_text: str, bits: int, signed: bool) -> None:
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    if not low <= value <= high:
        raise ValueError(
            f"{subject} must be from {low} to {high} to fit {type_text}, got {peek(value)}; pass a "
            "value in range or give the parameter another type"
        )


def pointer_to(view: View, subject: str, *, written: bool) -> Pointer | Expr:
    if view.storage is NULL:
        return const(0)
    if written and view.storage.read_only:
        raise ValueError(
            f"{subject} may be written by the kernel, got {quoted(view.storage.label)}, a "
            "read-only array or an immutable JAX array; pass a writable one, use cl.to_jax, which "
            "returns what is written, or make the pointer const"
        )
    return Pointer(view.storage, value_expr(view.byte_offset), written)


def clearing_of(view: View, count: Int) -> Clearing:
    return Clearing(Pointer(view.storage, value_expr(view.byte_offset), True), value_expr(count))


def check_grids(launches: Sequence[Launch]) -> None:
    """Repeats the runtime's check of each grid, so that a build can apply it to whole ranges."""
    for launch in launches:
        for axis, size, limit in zip("xyz", map(number, launch.grid), _MAX_GRID, strict=True):
            if not 0 <= size <= limit:
                remedy = "check how it is computed" if size < 0 else "give each block more work"
                raise ValueError(
                    f"{launch.cubin.name}(): grid axis {axis} must be from 0 to {limit}, got "
                    f"{peek(size)}; {remedy}"
                )


def check_shared_memory(launches: Sequence[Launch], device: Device) -> None:
    for launch in launches:
        check_fit(launch, number(launch.shared_bytes), device)


def check_fit(launch: Launch, shared_bytes: Int, device: Device) -> None:
    if shared_bytes > device.max_shared_bytes:
        device.require(SHARED_MEMORY)
        raise ValueError(
            f"{launch.cubin.name}(): shared memory may be at most {device.max_shared_bytes} bytes, "
            f"got {peek(shared_bytes)}, and no other config fits; add one with smaller tiles"
        )
