"""A place where kernels are launched, as recorded: one step of a plan, before it is compiled."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from triton import Config

from ..kernels.cubin import Cubin
from ..plan.plan import Launch
from ..plan.views import NULL, Storage, View
from ..shim.devices import Device
from ..symbolic.numbers import Int

# Says of a number whether compiled code must do without knowing if it is 1 or a multiple of 16.
Loose = Callable[[Int], bool]


def like_triton(value: Int) -> bool:
    """The Loose that gives the code which Triton's JIT would run."""
    return False


class KernelCall(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def is_built_in(self) -> bool:
        """Whether the kernel is this package's own, standing in for one of torch's."""

    def leaves(self) -> list[Any]:
        """Every value of the launch: its dimensions, and its arguments with containers opened."""

    def constexprs(self) -> dict[str, Any]:
        """The arguments that are built into the code, by how a message would name them."""

    def survey(self, device: Device, loose: Loose) -> tuple[Hashable, Callable[[], Cubin]]:
        """A key for the CUBIN that `lower` needs, and what compiles it. Records its conditions."""

    def lower(self, device: Device, loose: Loose) -> Launch:
        """Compiles for the active scope's call, whose guards then say which calls that suits."""


@dataclass(frozen=True)
class Candidate:
    """What one autotune config launches: whatever its pre_hook does, then the kernel."""

    calls: Sequence[KernelCall]
    config: Any = None

    def lower(self, device: Device, loose: Loose = like_triton) -> tuple[Launch, ...]:
        return tuple(call.lower(device, loose) for call in self.calls)


@dataclass(frozen=True)
class Site:
    candidates: Sequence[Candidate]
    tuner: Any = None
    key: tuple[Any, ...] = ()  # Triton's autotune key, still symbolic.
    named_arguments: dict[str, Any] = field(default_factory=dict)  # For the tuner's hooks.

    def candidate_of(self, config: Config) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.config == config)

    def storages(self) -> list[Storage]:
        calls = (call for candidate in self.candidates for call in candidate.calls)
        storages = (x.storage for call in calls for x in call.leaves() if isinstance(x, View))
        return [storage for storage in dict.fromkeys(storages) if storage is not NULL]
