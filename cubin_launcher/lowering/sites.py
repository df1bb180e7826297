"""A place where kernels are launched, as recorded: one step of a plan, before it is compiled."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from triton import Config

from ..compat.triton_api import Autotuner
from ..kernels.cubin import Cubin
from ..plan.plan import Launch
from ..plan.views import NULL, Storage, View
from ..shim.devices import Device
from ..symbolic.numbers import Int
from .triton_containers import kernel_arguments

# Tells whether a number is loose: the compiled code may not assume it is 1 or a multiple of 16.
Loose = Callable[[Int], bool]


def nothing_is_loose(value: Int) -> bool:
    """Calls no number loose, which gives the code that Triton's JIT would run."""
    return False


class KernelCall(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def is_built_in(self) -> bool:
        """Whether the kernel is this package's own, standing in for one of torch's."""

    def leaves(self) -> list[object]:
        """Returns the launch's dimensions and arguments, with containers opened."""

    def constexprs(self) -> dict[str, object]:
        """Returns the arguments that are built into the code, under their names in messages."""

    def survey(self, device: Device, loose: Loose) -> tuple[Hashable, Callable[[], Cubin]]:
        """Records the CUBIN's conditions, and returns its key and a function that compiles it."""

    def lower(self, device: Device, loose: Loose) -> Launch:
        """Returns the launch for the active scope's call, and records its conditions there."""


@dataclass(frozen=True)
class Candidate:
    """What one autotune config launches: whatever its pre_hook does, then the kernel."""

    calls: Sequence[KernelCall]
    config: Config | None = None

    def lower(self, device: Device, loose: Loose = nothing_is_loose) -> tuple[Launch, ...]:
        launches = (call.lower(device, loose) for call in self.calls)
        return tuple(each for own in launches for each in (*own.setup, replace(own, setup=())))


@dataclass(frozen=True)
class Site:
    candidates: list[Candidate]
    tuner: Autotuner | None = None
    key: tuple[object, ...] = ()  # Triton's autotune key, still symbolic.
    named_arguments: dict[str, object] = field(default_factory=dict)  # For the tuner's hooks.

    def candidate_of(self, config: Config) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.config == config)

    def storages(self) -> list[Storage]:
        calls = (call for candidate in self.candidates for call in candidate.calls)
        storages = (x.storage for call in calls for x in call.leaves() if isinstance(x, View))
        return [storage for storage in dict.fromkeys(storages) if storage is not NULL]

    def numbers(self) -> Iterator[object]:
        """Yields all that may be a symbolic number, the sizes and strides of views included."""
        calls = (call for candidate in self.candidates for call in candidate.calls)
        leaves = [leaf for call in calls for leaf in call.leaves()]
        for leaf in leaves + kernel_arguments.leaves([*self.key, *self.named_arguments.values()]):
            if isinstance(leaf, View):
                yield from (*leaf.shape, *leaf.strides, leaf.byte_offset, leaf.storage.bytes)
            else:
                yield leaf
