"""The types of the shim, a module that is built on first use from csrc/python/."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import tvm_ffi

from .arguments import Described

class Entry:
    """A native callable; csrc/python/entry.cc describes its methods."""

    def __init__(
        self,
        name: str,
        keywords: tuple[str | None, ...],
        defaults: tuple[object, ...],
        sees_requires_grad: bool,
        source: Callable[..., object] | tuple[int, int],  # Serves misses, or names an export.
        on_trace: Callable[..., object] | None,
        on_jax: Callable[..., object] | None = None,
        graphs: bool = False,
        /,
    ) -> None: ...
    def __call__(self, /, *args: object, **kwargs: object) -> Any: ...
    into = node = outputs = copied_outputs = __call__
    def describe(self, /, *args: object, **kwargs: object) -> Described: ...
    def place(self, /, *args: object, **kwargs: object) -> tuple[int, int] | None: ...
    def closure(self, /, *bound: object) -> tuple[int, object]: ...

_Ints = Sequence[int]
_Tensor: TypeAlias = tvm_ffi.Tensor

class Exports:
    """The tvm-ffi functions of csrc/python/ffi_functions.cc and xla.cc."""

    allocate: Callable[[_Ints, _Ints, int, int, int, str], _Tensor]
    view: Callable[[_Tensor, _Ints, _Ints, int, int], _Tensor]
    tensor_at: Callable[[_Ints, _Ints, int, int, int], _Tensor]
    on_gpu: Callable[[_Tensor, int], _Tensor]
    describe_allocation: Callable[[int, int], tuple[int, int, int, bool] | None]
    wait_for_stream: Callable[[int, int, int], None]
    open_library: Callable[[bytes], int]
    library_function: Callable[[int, int, int, bool], tvm_ffi.Function]
    library_preload: Callable[[int], tvm_ffi.Function]
    library_plan: Callable[[int, int, bool, int, int, Sequence[object]], tuple[int, str]]
    add_xla_call: Callable[[int, str, Mapping[str, bytes], int, Sequence[object], list[bool]], int]
    xla_target: Callable[[], tvm_ffi.Function]

class Shim(ModuleType):
    """csrc/python/module.cc."""

    ffi: Exports
    Entry: type[Entry]
    Owner: Callable[[int, object], object]
    subscript: Callable[..., Any]
    def set_callbacks(self, callbacks: ModuleType, /) -> None: ...
    def call_through_entry(self, kind: type, /) -> None: ...
    def swap_tracing(self, is_tracing: bool, /) -> bool: ...
    def swap_stream(self, handle: int | None, /) -> int | None: ...
    def describe_device(self, ordinal: int, /) -> tuple[int, str, int, int]: ...
    def current_device(self) -> int: ...
    def environment_stream(self, ordinal: int, /) -> int: ...
    def is_capturing(self, ordinal: int, stream: int, /) -> bool: ...
    def redirect(self, builtin: object, handler: object, types: tuple[type, ...], /) -> None: ...
    def redirect_instances(self, kind: type, handler: object, /) -> None: ...
    def redirect_method(self, method: object, handler: object, /) -> None: ...
    def undo_redirects(self) -> None: ...
    def start_idle_profiler(self, marker: object, /) -> bool: ...
    def has_profiler(self) -> bool: ...
    def is_in_debugger(self) -> bool: ...
    def stop_freeing(self) -> None: ...
