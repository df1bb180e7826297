"""Answering a wrapper's questions about its GPU, if that is a stand-in or torch has no CUDA."""

from collections import UserDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...compat import torch_api, triton_api
from ...overrides import Hook
from ...shim import gpu_table
from ...shim.devices import MULTIPROCESSORS, SHARED_MEMORY, Device
from ...symbolic import expr
from ...symbolic.numbers import Int, number
from ...symbolic.scope import active_scope, refuse
from ...user_code import user_line
from ..tensor import LAUNCH_DIRECTLY
from ..trace import Trace


class StandIn:
    """Answers torch's and Triton's questions about `device`.

    With `is_portable`, as in a library, the number of multiprocessors stays a value of each call.
    """

    def __init__(self, device: Device, *, is_portable: bool = False) -> None:
        self.device, self._is_portable = device, is_portable
        self.fixed_at: str | None = None  # Where the multiprocessor count was read as a plain int.

    def multiprocessors(self) -> Int:
        if self._is_portable and active_scope() is not None:
            return number(expr.fact("multiprocessors"))
        self.device.require(MULTIPROCESSORS)
        self.fixed_at = self.fixed_at or f"the code at {user_line()}"
        return self.device.multiprocessors

    def max_shared_bytes(self) -> int:
        self.device.require(SHARED_MEMORY)
        return self.device.max_shared_bytes

    def hooks(self, on_question: Callable[[], None] = lambda: None) -> list[Hook]:
        def answering(answer: object) -> Callable[..., object]:
            def question(*args: object, **kwargs: object) -> object:
                on_question()
                return answer

            return question

        return [
            (torch.cuda, "is_available", lambda: True),
            (torch.cuda, "current_device", lambda: self.device.ordinal),
            (torch.cuda, "device_count", answering(self.device.ordinal + 1)),
            # Torch's get_device_capability and get_device_name call this function.
            (torch.cuda, "get_device_properties", answering(_Properties(self))),
            (*triton_api.ACTIVE_DRIVER, answering(_TritonDriver(self))),
        ]


class _Properties:
    shared_memory_per_block = gpu_table.DEFAULT_SHARED_BYTES
    regs_per_multiprocessor = gpu_table.REGISTERS_PER_MULTIPROCESSOR
    warp_size = 32

    def __init__(self, stand_in: StandIn) -> None:
        self._stand_in, device = stand_in, stand_in.device
        self.name = device.name
        self.major, self.minor = divmod(device.capability, 10)

    @property
    def shared_memory_per_block_optin(self) -> int:
        return self._stand_in.max_shared_bytes()

    @property
    def shared_memory_per_multiprocessor(self) -> int:
        capability, per_block = self._stand_in.device.capability, self._stand_in.max_shared_bytes()
        return gpu_table.shared_bytes_per_multiprocessor(capability, per_block)

    @property
    def multi_processor_count(self) -> Int:
        return self._stand_in.multiprocessors()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise refuse(f"the device property {name} is not known without torch.cuda", LAUNCH_DIRECTLY)


class _Answers(UserDict[str, Callable[[], Int]]):
    """A dict whose values are worked out when they are read."""

    def __getitem__(self, key: str) -> Any:
        return self.data[key]()


class _TritonDriver(triton_api.TargetOnlyDriver):
    def __init__(self, stand_in: StandIn) -> None:
        super().__init__(stand_in.device.capability)
        self._stand_in, self.utils = stand_in, self

    def get_current_device(self) -> int:
        return self._stand_in.device.ordinal

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", self._stand_in.device.ordinal)

    def get_device_properties(self, _: object) -> _Answers:
        return _Answers(
            multiprocessor_count=self._stand_in.multiprocessors,
            max_shared_mem=self._stand_in.max_shared_bytes,
            max_num_regs=lambda: gpu_table.registers_per_block(self._stand_in.device.capability),
            warpSize=lambda: 32,
        )


def hooks_for(trace: Trace, stand_in: StandIn | None) -> list[Hook]:
    device = trace.request.device

    def enter_device(context: torch.cuda.device) -> None:
        if context.idx not in (-1, device.ordinal):
            what = f"the wrapper switches to cuda:{context.idx}, away from its tensors"
            raise refuse(what, "make one call for each device")
        trace.device_entries += context.idx != -1

    def leave_device(context: torch.cuda.device, *_: object) -> None:
        trace.device_entries -= context.idx != -1

    def note_question() -> None:
        trace.asked_stand_in = device.is_stand_in

    hooks: list[Hook] = [
        (torch.cuda.device, "__enter__", enter_device),
        (torch.cuda.device, "__exit__", leave_device),
    ]
    if stand_in is None and not device.is_stand_in and torch_api.has_cuda():
        return hooks
    return hooks + (stand_in or StandIn(device)).hooks(note_question)
