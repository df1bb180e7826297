"""What a jit function's calls have found out about what cannot be traced."""

import types
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Counts(NamedTuple):
    calls: int = 0
    plain_calls: int = 0  # Those that ran the wrapper itself.
    traces: int = 0
    real_calls: int = 0


@dataclass
class Lessons:
    helpers: weakref.WeakSet[types.FunctionType] = field(default_factory=weakref.WeakSet)
    tuners: frozenset[types.CodeType] = frozenset()  # Kernels whose config the wrapper needs.
    records_gradients: bool = False
    path_count: int = 0
    unkept_traces: int = 0  # Those of several stages, of which none could be kept.
    is_plain: bool = False
    notes: dict[str, None] = field(default_factory=dict)  # For explain() and a patch's report.
    # The jit functions of each autograd node that it calls.
    node_functions: weakref.WeakKeyDictionary[Any, None] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    # The shim counts those that it makes itself.
    plain_calls: int = 0
    real_calls: int = 0


def reason_of(error: Exception) -> str:
    """Returns a refusal's line and cause, without the remedy that a strict caller needs."""
    return str(error).partition("; ")[0].partition("\n")[0]
