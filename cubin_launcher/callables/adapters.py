"""Where frameworks register for the calls of a jit function or an export that are theirs."""

from collections.abc import Callable
from typing import Any

# Gets the callable, its arguments and its keywords while torch.compile traces the call.
call_under_torch_compile: Callable[[Any, tuple[object, ...], dict[str, object]], object]
# Gets the callable once, and gives what serves its calls on JAX arrays.
adapt_to_jax: Callable[[Any], Callable[..., object]]
