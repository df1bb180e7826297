"""Leaving an autotuned launch with one config, when the wrapper's later work depends on which.

This is for launches that Triton itself cannot be asked to tune in the middle of the trace.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from ...errors import TraceError
from ...lowering.checks import check_shared_memory
from ...lowering.sites import Candidate, Site
from ...lowering.triton_containers import kernel_arguments
from ...symbolic.expr import Expr
from ...symbolic.numbers import Int, SymInt, expr_of, pin, settle
from ...symbolic.scope import Scope
from ...tuning import policy
from ...user_code import user_depth
from ..trace import Trace, suspended


class OneConfig:
    def __init__(self, trace: Trace, site: Site) -> None:
        self._trace, self._site, self.scope = trace, site, trace.scope
        self._position: int | None = None

    def choose(self) -> int:
        """Drops the site's other candidates. Returns the position that the chosen one had.

        It is the first that fits, whatever has won before: all plans of a function must agree,
        since a compiled graph may take its shapes from one and run another.
        """
        if self._position is not None:
            return self._position
        site, name = self._site, self._site.candidates[0].calls[-1].name
        if not self.scope.is_tracing:
            raise TraceError(
                f"a number that depends on the config of {name} is used after its trace; "
                "return it from the wrapper"
            )
        with self.scope.entered():
            for number in site.numbers():
                settle(number)  # One from an earlier stage becomes an input of this one.
            positions = range(len(site.candidates))
            self._position, _ = policy.first_that_fits(
                positions, lambda position: self._check_fit(site.candidates[position])
            )
        site.candidates[:] = [site.candidates[self._position]]
        warnings.warn(
            f"the wrapper may depend on what the grid, heuristics or a hook of {name} have left, "
            f"so that launch is not tuned, and keeps one config ({site.candidates[0].config}); "
            "compute that from the arguments alone, or launch with the config that you want",
            stacklevel=user_depth(),
        )
        return self._position

    def _check_fit(self, candidate: Candidate) -> None:
        for call in candidate.calls:  # With other constexprs, another config may be the first.
            kernel_arguments.map(pin, [*call.constexprs().values()])
        device = self._trace.request.device
        with suspended(), Scope(self.scope.values, self.scope).entered():
            check_shared_memory(candidate.lower(device), device)


class IntOfConfig(SymInt):
    """An integer on which the configs differ. Mostly nothing uses it, as with a descriptor's block
    size, and the launch is still tuned. Any use reads its expression, which makes the choice."""

    __slots__ = ("_choice", "_values")

    def __init__(self, choice: OneConfig, values: Sequence[Int]) -> None:
        self._choice, self._values, self._scope = choice, values, choice.scope

    @property
    def _expr(self) -> Expr:  # type: ignore[override]
        value: Any = self._values[self._choice.choose()]
        with self._scope.entered():
            expr = expr_of(value)
        if expr.is_constant:
            self._scope.pinned[expr] = expr.constant  # So it settles to a plain number.
        return expr
