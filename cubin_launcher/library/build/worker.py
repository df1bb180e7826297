"""The process that builds one architecture.

Packages look at the GPU when they are imported and keep the answer, so the stand-in must be in
place before any of the user's modules is.
"""

import contextlib
import functools
import pickle
import signal
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from ... import disk_cache, overrides
from ...compat import torch_api
from ...errors import Error
from ...shim import devices
from ...tracing.hooks import python_hooks
from ...tracing.hooks.device_hooks import StandIn
from ...user_code import is_library
from .target import Built, Options, Report, Target, WithRealGpu


@dataclass(frozen=True)
class Job:
    options: Options
    build_dir: Path
    torch_settings: tuple[torch.dtype, str, bool]
    load_overloads: bytes  # A pickled function. Unpickling it already imports the user's modules.


def main(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends this process.
    with Connection(descriptor) as parent:
        try:
            parent.send(("built", _build(parent.recv(), lambda *message: parent.send(message))))
        except Exception as error:
            parent.send(("failed", (_sendable(error), traceback.format_exc())))


def _build(job: Job, report: Report) -> Built:
    disk_cache.set_build_dir(job.build_dir)
    torch_api.adopt_settings(*job.torch_settings)
    device = devices.stand_in(job.options.capability)
    if count := job.options.multiprocessors:
        unknown = device.unknown - {devices.MULTIPROCESSORS}
        device = replace(device, multiprocessors=count, unknown=unknown)
    with standing_in(stand_in := StandIn(device, is_portable=True)) as with_real_gpu:
        overloads = pickle.loads(job.load_overloads)()
        return Target(job.options, stand_in, with_real_gpu, report).build(overloads)


@contextlib.contextmanager
def standing_in(stand_in: StandIn) -> Iterator[WithRealGpu]:
    """Applies the stand-in, but not while torch or Triton is imported. Yields what suspends it."""
    hooks = stand_in.hooks()
    lifted = functools.partial(overrides.applied, hooks, lifted=True)

    def import_module(name: str, *args: object) -> object:
        with lifted() if is_library(name) else overrides.applied(hooks):
            return python_hooks.find_and_load(name, *args)

    with overrides.applied([*hooks, (*python_hooks.IMPORT, import_module)]):
        yield lifted


def _sendable(error: Exception) -> Exception:
    """Returns the error as an instance of a class that the parent is sure to have."""
    if type(error).__module__ in ("builtins", Error.__module__):
        return error
    return Error(f"{type(error).__name__}: {error}")
