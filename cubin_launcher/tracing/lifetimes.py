"""When a call with several stages lets go of its tensors: as soon as eager would have."""

from collections.abc import Collection, Iterable

import torch

from ..outside.checklist import Access, Phase
from ..outside.kinds import is_a
from ..outside.record import Source, Sources
from ..outside.state import State
from ..tuning.variants import Recording


class Lifetimes:
    def __init__(self) -> None:
        self._with_tensors: set[int] = set()  # The registers that still hold one.

    def end_stage(
        self, state: State, sources: Sources, in_use: Collection[Access], made: Iterable[Source]
    ) -> tuple[int, ...]:
        """Returns the registers to release. `in_use` has the access of each tensor from outside or
        from an earlier stage that the wrapper still holds, and `made` has this stage's own."""
        filled, released = [*enumerate(sources.handed_on, sources.first_register)], set()
        if state.outcome:
            result, register = state.outcome[0], sources.first_register - 2
            if result.items is not None or result.same_as is not None:
                released.add(register)  # It only repeats other values.
            else:
                filled.append((register, result))
        self._with_tensors |= {i for i, access in filled if is_a(access.value, torch.Tensor)}
        kept = {sources.of(access).operand for access in in_use}
        released |= self._with_tensors - kept
        self._with_tensors = self._with_tensors & kept | {source.operand for source in made}
        return tuple(sorted(released))


def spent_inputs(
    recording: Recording, state: State, accesses: Iterable[Access], in_use: Collection[Access]
) -> tuple[tuple[int, int], ...]:
    """Returns the last step and the finding of each input of a later stage that the wrapper has
    dropped, and that would otherwise still be held when a further step allocates."""
    plan, checklist = recording.plan, recording.checklist
    assert checklist is not None
    last_steps = {
        storage.argument: step
        for step, site in enumerate(recording.sites)
        for storage in site.storages()
        if storage.argument is not None
    }
    needed = {*plan.version_bumps, *(result.storage.argument for result in plan.result_tensors)}
    stored = {each for a in accesses if a.phase is not Phase.CHECKS for each in a.needs()}
    last_allocation = max((buffer.first_step or 0 for buffer in plan.memory.buffers), default=0)
    return tuple(
        (step, checklist.inputs[index])
        for index, step in last_steps.items()
        if step < last_allocation and index not in needed
        if state.inputs[index] not in in_use and state.inputs[index] not in stored
    )
