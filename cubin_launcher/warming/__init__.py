"""A jit function's `compile` for ranges of calls. It is imported on first use."""

from typing import Any

from ..callables import adapters


def register() -> None:
    adapters.warm_up = _warm_up


def _warm_up(
    function: Any, arch: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> list[Any]:
    from .warm_up import warm_up

    return warm_up(function, arch, args, kwargs)
