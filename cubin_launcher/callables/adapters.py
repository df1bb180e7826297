"""Where later layers register for those calls of a jit function or an export that are theirs."""

from collections.abc import Callable
from typing import Any

# This makes a call that torch.compile is tracing, given the NativeCallable and its arguments.
call_under_torch_compile: Callable[[Any, tuple[object, ...], dict[str, object]], object]
# This is called once for a NativeCallable, and returns what serves its calls on JAX arrays.
adapt_to_jax: Callable[[Any], Callable[..., object]]
# This is a jit function's `compile` for arguments with ranges, given the function and the arch.
warm_up: Callable[[Any, object, tuple[object, ...], dict[str, object]], list[Any]]
