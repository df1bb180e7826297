"""Adapters that put a function inside a framework or an inference engine.

Each is imported on first use, so that `import cubin_launcher` brings in no framework.
"""

from collections.abc import Callable
from typing import Any

from ..callables import adapters


def register_adapters() -> None:
    adapters.call_under_torch_compile = _call_under_torch_compile
    adapters.adapt_to_jax = _adapt_to_jax


def _call_under_torch_compile(
    function: Any, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    from .torch import auto_operator

    return auto_operator.call(function, args, kwargs)


def _adapt_to_jax(function: Any) -> Callable[..., object]:
    from .jax.function import JaxFunction

    return JaxFunction(function, None, None, may_write=False)
