"""The call of a patched function, which must not fail where the plain function works."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import TraceError
from ..outside.checklist import Findings
from ..shim.request import Request
from ..tracing.inputs import PythonCall
from ..tracing.passage import Stage
from ..tracing.planning import Traced
from ..tracing.stages import Failed
from ..tracing.tracer import Abandoned, Finished
from ..user_code import describe_error
from .lessons import reason_of
from .staged_call import StagedCall


class LenientCall(StagedCall):
    """After an error of its own, it does the rest of the call in Python. The function stays plain
    only if that works, since otherwise the error was the caller's."""

    # Nobody has chosen this function, and some of its calls may run in Python. So all of them must
    # give the same bits.
    may_reorder_sums = False
    _warns = False
    _failure: str | None = None
    _has_run = False  # Whether a trace has run a stage.
    _has_raised = False  # Whether an error has come from something that must not be done twice.

    def may_retry(self) -> bool:
        return not (self._is_finishing or self._has_raised)

    def trace(self, request: Request, call: PythonCall) -> Traced | Finished | None:
        try:
            outcome = super().trace(request, call)
        except BaseException:
            self._has_raised = self._has_run or bool(self.passage.taken)
            raise
        if isinstance(outcome, Finished):
            self._learn_from_success()
        return outcome

    def prepare(self, stage: Stage, traced: Traced, found: Findings) -> Callable[[], Any]:
        run = super().prepare(stage, traced, found)

        def run_once() -> object:
            self._has_run = self._has_raised = True
            ran = run()
            self._has_raised = False
            return ran

        return run_once

    def give_up(self, error: Exception) -> None:
        """Takes an error that came before or after the trace, such as a compiler's."""
        self._failure = reason_of(TraceError(describe_error(error)))
        for undo in reversed(self.undo):
            undo()

    def call_plain(self) -> object:
        result = super().call_plain()
        self._learn_from_success()
        return result

    def _must_be_plain(self) -> bool:
        return self._failure is not None or super()._must_be_plain()

    def _learn_from(self, abandoned: Abandoned) -> None:
        if isinstance(abandoned.error, Failed):
            self._failure = reason_of(abandoned.error)
        else:
            super()._learn_from(abandoned)

    def _learn_from_success(self) -> None:
        if self._failure is not None:
            self.stay_plain(self._failure)


def why_patch_is_plain(can_stage: bool, anchor: object, owners: Sequence[object]) -> str | None:
    """Returns why a patched function is not even to trace this call."""
    if torch.compiler.is_compiling():
        return "torch is compiling"
    if anchor is None and any(isinstance(owner, torch.Tensor) for owner in owners):
        return "none of its tensors is a dense one on a GPU"
    return None if can_stage else "its arrays or its stream are not torch's"
