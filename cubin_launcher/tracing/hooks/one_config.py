"""Leaving an autotuned launch with one config, when the wrapper's later work depends on which.

This is for launches that Triton itself cannot be asked to tune in the middle of the trace.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from ...compat import triton_api
from ...errors import TraceError
from ...lowering.address_tables import ReachingCall
from ...lowering.checks import check_shared_memory
from ...lowering.cuda_call import CudaCall
from ...lowering.sites import Candidate, Site
from ...lowering.triton_containers import kernel_arguments
from ...outside import stores
from ...overrides import Hook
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
        """Guards what decides the fit, since with other values another config may be the first."""
        device = self._trace.request.device
        with suspended(), self.scope.entered():
            for call in candidate.calls:
                kernel_arguments.map(pin, [*call.constexprs().values()])
                own = call.call if isinstance(call, ReachingCall) else call
                if isinstance(own, CudaCall):
                    own.check_fit(device)
            with Scope(self.scope.values, self.scope).entered():
                check_shared_memory(candidate.lower(device), device)


class IntOfConfig(SymInt):
    """An integer on which the configs differ. If nothing uses it, the launch is still tuned. Any
    use reads its expression, which makes the choice."""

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


class FieldOfConfig(stores.Placeholder):
    """A descriptor's field on which the configs differ. Reading the field makes the choice, and
    gives the real value, so the wrapper never gets this object."""

    what = "a descriptor's field that depends on an autotuner's config"

    def __init__(self, choice: OneConfig, values: Sequence[object]) -> None:
        self._choice, self._values = choice, values

    def resolved(self) -> object:
        return self._values[self._choice.choose()]


def fields_of(descriptor: object) -> dict[str, Any]:
    """Returns its __dict__ with no choice made."""
    return object.__getattribute__(descriptor, "__dict__")


def _read_descriptor(descriptor: object, name: str) -> object:
    fields = fields_of(descriptor)
    for read in [*fields] if name == "__dict__" else [name]:
        while type(field := fields.get(read)) is FieldOfConfig:
            fields[read] = field.resolved()
    return object.__getattribute__(descriptor, name)


def notices_reads(trace: Trace, value: object) -> bool:
    """Whether it is a descriptor that may hold a FieldOfConfig."""
    hooked = [kind for kind, _, hook in trace.hooks if hook is _read_descriptor]
    return any(kind in hooked for kind in type(value).__mro__)


def hooks() -> list[Hook]:
    return [(kind, "__getattribute__", _read_descriptor) for kind in triton_api.descriptor_types()]
