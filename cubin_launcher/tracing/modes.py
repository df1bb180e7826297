"""The state of torch in one thread, which a wrapper may set and a real call depends on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..compat import torch_api

_AUTOCAST_DEVICES = ("cuda", "cpu")


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]
    caches_casts: bool
    device: int | None  # The current GPU, or None to leave that as it is.

    @classmethod
    def now(cls, device: int | None) -> "Modes":
        autocast = tuple(
            (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in _AUTOCAST_DEVICES
        )
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(grad, inference, autocast, torch.is_autocast_cache_enabled(), device)

    @property
    def has_autocast(self) -> bool:
        return any(is_enabled for is_enabled, _ in self.autocast)

    def set_changes_from(self, before: "Modes") -> None:
        """Gives the thread, for good, each mode that differs from `before`."""
        if self.grad != before.grad:
            torch.set_grad_enabled(self.grad)
        if self.autocast != before.autocast:
            _set_autocast(self.autocast)
        if self.caches_casts != before.caches_casts:
            torch.set_autocast_cache_enabled(self.caches_casts)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Modes.now(None)
        with contextlib.ExitStack() as stack:
            if self.inference != before.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            stack.callback(_set_grad, torch.is_grad_enabled())
            _set_grad(self.grad)
            if self.autocast != before.autocast:
                stack.callback(_set_autocast, before.autocast)
                _set_autocast(self.autocast)
            if self.caches_casts != before.caches_casts:
                stack.callback(torch.set_autocast_cache_enabled, before.caches_casts)
                torch.set_autocast_cache_enabled(self.caches_casts)
            if self.device is not None:
                stack.enter_context(torch_api.on_device(self.device))
            yield


def _set_grad(is_enabled: bool) -> None:
    if torch.is_grad_enabled() != is_enabled:  # The user's TorchFunctionMode would see the call.
        torch.set_grad_enabled(is_enabled)


def _set_autocast(settings: tuple[tuple[bool, torch.dtype], ...]) -> None:
    for kind, (is_enabled, dtype) in zip(_AUTOCAST_DEVICES, settings, strict=True):
        torch.set_autocast_enabled(kind, is_enabled)
        torch.set_autocast_dtype(kind, dtype)


def leave_set(fields: tuple[object, ...]) -> None:
    """Is the real call by which a wrapper's change of a mode outlasts it."""
    Modes._make(fields).set_changes_from(Modes.now(None))


def call_in(
    fields: tuple[object, ...], function: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Calls `function` under the Modes with these fields."""
    with Modes._make(fields).applied():
        return function(*args, **kwargs)
