"""What this layer needs from tracing/, which comes after it and so cannot be imported."""

import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Tracer(Protocol):
    """What this layer needs from the one that traces tensors."""

    def make_input(self, value: object, label: str, in_argument: bool) -> object:
        """Returns a traced tensor or a symbolic number, or an Exception that says why not."""

    def make_dormant(self) -> object:
        """Returns a traced tensor that becomes an input only when a launch or a rule needs it."""

    def is_traced(self, value: object) -> bool: ...

    def suspended(self) -> AbstractContextManager[None]: ...


class RealCalls(Protocol):
    """What a trace that is not strict can do in place of refusing; see tracing/real_calls.py."""

    @property
    def is_finishing(self) -> bool: ...

    @property
    def enters_really(self) -> bool: ...

    def call(
        self,
        function: Any,
        args: Sequence[object],
        kwargs: Any,
        *,
        is_operator: bool = False,
        name: str = "",
    ) -> Any: ...

    def attempt(
        self, rule: Callable[[], Any], function: object, args: Sequence[object], kwargs: Any
    ) -> Any: ...

    def use_lock(self, method: Any, args: Sequence[object], kwargs: Any) -> Any: ...

    def check_no_lock_is_skipped(self) -> None: ...

    def has_rule(self, name: str, args: Sequence[object]) -> bool: ...

    def takes_whole(self, function: types.FunctionType) -> bool: ...

    def leave_to_helper(self, what: str) -> None: ...
