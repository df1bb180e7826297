"""cl.cuda_kernel and cl.load_kernel."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, overload

from .. import locks
from ..kernels import elf
from ..kernels.cubin import Cubin
from ..kernels.cuda_program import LoneProgram, Program
from ..kernels.cuda_source import Source
from ..kernels.prebuilt import Prebuilt
from ..limits import read_file
from ..lowering.checks import read_dimensions
from ..lowering.cuda_call import CudaCall, CudaDefinition, LaunchOptions, check_positional
from ..lowering.cuda_structs import normalized
from ..pickling import Reduced, public
from ..shim import devices, frozen, occupancy
from ..shim.devices import Device, capability_of
from ..symbolic.numbers import pin
from ..tracing.hooks.kernel_hooks import as_launched, record_cuda_call
from ..tracing.trace import active_trace, suspended
from . import cuda_options, cuda_tuning
from .cuda_tuning import Candidates, Macros
from .direct_launch import Launchable, make_entry

if TYPE_CHECKING:
    from typing_extensions import Unpack


def present_device() -> Device:
    """Returns the GPU that the running trace is for, or else the current one."""
    trace = active_trace()
    return trace.request.device if trace else devices.current()


class CudaKernel(Launchable):
    """`kernel[grid, block](*args)` or `kernel[grid, block, shared_bytes](*args)` launches it.

    It is compiled on its first launch. Every argument is checked against the parameter's type; a
    bad one raises TypeError or ValueError, and nothing is launched.
    """

    def __init__(self, name: str, code: Program | Prebuilt, options: LaunchOptions) -> None:
        self._code, self._definition = code, CudaDefinition(name, code, options)

    def compile(self, arch: str | None = None) -> Cubin:
        """Returns the CUBIN for `arch`, such as "sm_90", with no GPU. None is the current GPU."""
        return self._definition.compile(capability_of(arch, self._definition.name))

    @property
    def num_regs(self) -> int:
        """The registers that each thread uses."""
        return self._resources().registers

    @property
    def shared_size_bytes(self) -> int:
        """The static shared memory of each block."""
        return self._resources().static_shared_bytes

    @property
    def local_size_bytes(self) -> int:
        """The local memory of each thread, which holds its stack and spilled registers."""
        return self._resources().local_bytes

    @property
    def max_threads_per_block(self) -> int:
        return occupancy.most_threads(self._resources())

    def occupancy(self, block: int | Sequence[int], shared_bytes: int = 0) -> int:
        """Returns how many such blocks one multiprocessor runs at once, or 0 if none fits."""
        sizes, shared_bytes = (
            [*map(pin, read_dimensions("occupancy", "block", block))],
            pin(shared_bytes),
        )
        if min(sizes) < 1 or not isinstance(shared_bytes, int) or shared_bytes < 0:
            raise ValueError(
                "occupancy(): takes a block of at least one thread and 0 or more bytes, got "
                f"{tuple(sizes)} and {shared_bytes!r}"
            )
        return occupancy.resident_blocks(
            self._resources(), present_device(), math.prod(sizes), shared_bytes
        )

    def _resources(self) -> elf.Resources:
        capability = present_device().capability
        if not self._code.is_compiled(capability):
            frozen.refuse(f"{self._definition.name} to be compiled, to read its resources")
        with suspended():
            return self._definition.compile(capability).resources

    def __reduce__(self) -> Reduced:
        """The pickle holds a file's text. Its path is kept as the state, only to find includes."""
        code, name, options = self._code, self._definition.name, self._definition.options
        if isinstance(code, Prebuilt):
            return functools.partial(
                load_kernel, code.image, name, signature=code.signature, **vars(options)
            ), ()
        return _reduced(code.source, options)

    def __setstate__(self, path: str) -> None:
        assert isinstance(self._code, Program)
        self._code.source = replace(self._code.source, path=Path(path))

    def __repr__(self) -> str:
        return f"<CUDA kernel {self._definition.name}>"

    def _before_recording(self) -> None:
        """Is called for each launch that a trace records."""

    @locks.cached_property
    def _targets(self) -> tuple[Callable[..., None], Callable[..., None]]:
        definition, name = self._definition, self._definition.name

        def make_call(config: object, args: Sequence[object], named: dict[str, object]) -> CudaCall:
            check_positional(name, named)
            return CudaCall(definition, config, [*map(normalized, args)])

        def on_trace(config: object, /, *args: object, **kwargs: object) -> None:
            check_positional(name, kwargs)
            self._before_recording()
            record_cuda_call(CudaCall(definition, config, [*map(as_launched, args)]))

        names = self._code.parameter_names(name)
        entry = make_entry(name, names, make_call, on_trace, takes_structs=True)
        return entry, entry


class TunedCudaKernel(Launchable):
    """`kernel[lambda meta: (grid, block)](*args)` launches the config that is fastest for the key.

    `meta` has the config's macros, and the arguments by name.
    """

    def __init__(
        self, source: Source, options: LaunchOptions, configs: Sequence[Macros], key: Sequence[str]
    ) -> None:
        self._source, self._options = source, options
        sources = [
            replace(source, options=source.options + cuda_tuning.as_options(c)) for c in configs
        ]
        definitions = [
            CudaDefinition(source.label, Program(s), options, is_candidate=True) for s in sources
        ]
        self._candidates = Candidates(source, definitions, configs, key)

    def compile(self, arch: str | None = None) -> Cubin:
        """Returns the CUBIN of the first config."""
        return self._candidates.compile(capability_of(arch, self._source.label))

    def __reduce__(self) -> Reduced:
        tuning = {"configs": self._candidates.configs, "key": self._candidates.key}
        return _reduced(self._source, self._options, **tuning)

    def __setstate__(self, path: str) -> None:
        source, own = replace(self._source, path=Path(path)), self._candidates
        TunedCudaKernel.__init__(self, source, self._options, own.configs, own.key)

    def __repr__(self) -> str:
        return f"<CUDA kernel {self._source.label} with {len(self._candidates.configs)} configs>"

    @locks.cached_property
    def _targets(self) -> tuple[Callable[..., None], Callable[..., None]]:
        return self._candidates.launch, self._candidates.launch


def _reduced(source: Source, launch: LaunchOptions, **more: Any) -> Reduced:
    options = cuda_options.spelled(source, launch) | more
    again = functools.partial(cuda_kernel, source.text, source.label, **options)
    return again, (), source.path and str(source.path)


class _Keywords(TypedDict, total=False):
    options: Sequence[str]
    headers: Mapping[str, str] | None
    include_dirs: Sequence[str | os.PathLike[str]]
    compiler: str
    strided: Sequence[str | int]
    cluster: int | Sequence[int] | None
    cooperative: bool
    dependent: bool


@overload
def cuda_kernel(
    source: str | os.PathLike[str], name: str, **keywords: Unpack[_Keywords]
) -> CudaKernel: ...
@overload
def cuda_kernel(
    source: str | os.PathLike[str],
    name: str,
    *,
    configs: Sequence[Macros],
    key: Sequence[str] = (),
    **keywords: Unpack[_Keywords],
) -> TunedCudaKernel: ...
@public
def cuda_kernel(
    source: str | os.PathLike[str],
    name: str,
    *,
    options: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    compiler: str = "nvrtc",
    strided: Sequence[str | int] = (),
    cluster: int | Sequence[int] | None = None,
    cooperative: bool = False,
    dependent: bool = False,
    configs: Sequence[Macros] = (),
    key: Sequence[str] = (),
) -> CudaKernel | TunedCudaKernel:
    """Returns the kernel `name`, such as "scale<float, 4>", of CUDA C++ text or a file's Path.

    `options` are the compiler's, and `headers` maps include names to their text. Pointers take
    contiguous tensors, except those that `strided` lists by name or position. With `configs`, each
    a dict of macros, it is tuned for each value of the parameters that `key` names.
    """
    function = "cuda_kernel"
    code = cuda_options.read_source(
        function, source, (name,), options, headers, include_dirs, compiler
    )
    launch = cuda_options.read_launch(function, strided, cluster, cooperative, dependent)
    names = cuda_options.as_list(function, "key", key, str)
    if macros := cuda_tuning.read_configs(configs):
        return TunedCudaKernel(code, launch, macros, names)
    if names:
        raise ValueError(f"cuda_kernel(): 'key' needs 'configs', got only key={names}; give both")
    return CudaKernel(name, LoneProgram(code), launch)


@public
def load_kernel(
    image: str | os.PathLike[str] | bytes,
    name: str,
    *,
    signature: str,
    strided: Sequence[str | int] = (),
    cluster: int | Sequence[int] | None = None,
    cooperative: bool = False,
    dependent: bool = False,
) -> CudaKernel:
    """Returns the kernel `name` of a CUBIN or PTX, given as a path or as bytes.

    `signature` is its C++ parameter list, such as "const float* x, float* y, int n". A ValueError
    says where that differs from the CUBIN's parameter table.
    """
    cuda_options.check_name("load_kernel", name)
    if not isinstance(image, (str, os.PathLike, bytes, bytearray, memoryview)):
        raise TypeError(
            f"load_kernel(): 'image' must be a path or bytes, got {type(image).__name__}"
        )
    if isinstance(image, str) and "\n" in image:
        raise ValueError("load_kernel(): 'image' must be a path or bytes, got text; .encode() it")
    if not isinstance(signature, str):
        raise TypeError(
            f"load_kernel(): 'signature' must be text, such as 'float*, int', got {signature!r}"
        )
    data = read_file(Path(image)) if isinstance(image, (str, os.PathLike)) else bytes(image)
    launch = cuda_options.read_launch("load_kernel", strided, cluster, cooperative, dependent)
    return CudaKernel(name, Prebuilt(data, name, signature), launch)
