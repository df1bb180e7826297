"""cl.cuda_module: several kernels of one compile, and the variables that they share."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from .. import dtypes
from ..compat import torch_api
from ..kernels.cubin import Cubin
from ..kernels.cuda_program import Program, users_variables
from ..kernels.declarations import Type
from ..lowering.cuda_call import LaunchOptions
from ..outside.checklist import Read
from ..pickling import NeverCopied, Reduced, public
from ..plan.views import dense_strides
from ..shim import frozen
from ..shim.devices import Device, capability_of
from ..shim.loader import native
from ..symbolic.scope import refuse
from ..tracing.trace import active_trace, current_trace, suspended
from . import cuda_options
from .cuda_kernel import CudaKernel, present_device

_PASS_A_TENSOR = "pass the values to the kernel as a tensor or in a struct"


class CudaModule(NeverCopied):
    """`module[name]` is a kernel. All are compiled together, when the first is needed."""

    def __init__(self, program: Program, options: LaunchOptions) -> None:
        self._program, self._options = program, options
        self._tensors: dict[tuple[int, str], torch.Tensor] = {}  # By device and name.
        self._has_lent_variable = False
        self._kernels = {name: _Member(self, name) for name in program.source.kernels}

    def __getitem__(self, name: str) -> CudaKernel:
        if name not in self._kernels:
            raise KeyError(
                f"cuda_module(): a kernel must be one of {[*self._kernels]}, got {name!r}; add it "
                "to 'names'"
            )
        return self._kernels[name]

    def compile(self, arch: str | None = None) -> Cubin:
        """Returns the one CUBIN for `arch`, as its first kernel's `compile` does."""
        return self._program.compile(self._program.source.label, capability_of(arch, "module"))

    def variable(self, name: str) -> torch.Tensor:
        """Returns a tensor over a __device__ or __constant__ variable on the current GPU."""
        trace, device = active_trace(), present_device()
        if trace and (trace.outside.is_sealed or device.is_stand_in):
            what = f"the variable {name} is used, whose memory only this process has"
            raise refuse(what, _PASS_A_TENSOR)
        with suspended():
            if (key := (device.ordinal, name)) not in self._tensors:
                self._tensors[key] = self._tensor_over(name, device)
        tensor, self._has_lent_variable = self._tensors[key], True
        label = f"variable({name!r})"
        return trace.outside.read(Read.VALUE, [tensor], label, tensor) if trace else tensor

    def _tensor_over(self, name: str, device: Device) -> torch.Tensor:
        if not self._program.is_described(device.capability):
            frozen.refuse(f"a module to be compiled, to find its variable {name}")
        variables = self._program.variables(device.capability)
        if name not in variables:
            raise KeyError(
                f"variable(): 'name' must be one of the module's __device__ or __constant__ "
                f"variables, {[*variables]}, got {name!r}; the compiler drops a static or const "
                "one that no kernel reads"
            )
        cubin = self._program.compile(self._program.source.label, device.capability)
        symbol, kind = variables[name]
        address = native().ffi.variable_address(cubin.digest, cubin.data, symbol, device.ordinal)
        dtype, shape = _dtype_and_shape(kind)
        memory = torch_api.bytes_at(address, kind.size, device.ordinal)
        with torch.inference_mode(False):  # The tensor is kept for calls in any mode.
            return torch_api.view_of(
                memory, shape, dense_strides(shape), torch_api.DTYPES[dtype], 0
            )

    def _check_for_library(self) -> None:
        """A library has a copy of the variables, which nothing but its own kernels can fill."""
        with suspended():
            capability = present_device().capability
        variables = users_variables(self._program.compile(self._program.source.label, capability))
        empty = [name for name, each in variables.items() if each.is_constant and each.is_zero]
        if names := [*variables] if self._has_lent_variable else empty:
            what = f"a kernel's module has {', '.join(names)}, which a library's caller cannot fill"
            raise refuse(what, _PASS_A_TENSOR)

    def __reduce__(self) -> Reduced:
        source = self._program.source
        options = cuda_options.spelled(source, self._options)
        again = functools.partial(cuda_module, source.text, source.kernels, **options)
        return again, (), (source.path and str(source.path), self._has_lent_variable)

    def __setstate__(self, state: tuple[str | None, bool]) -> None:
        path, self._has_lent_variable = state
        self._program.source = replace(self._program.source, path=Path(path) if path else None)

    def __repr__(self) -> str:
        return f"<CUDA module with {', '.join(self._kernels)}>"


class _Member(CudaKernel):
    def __init__(self, module: CudaModule, name: str) -> None:
        own = {*module._program.parameter_names(name)}
        keys = module._options.strided
        strided = tuple(k for k in keys if isinstance(k, int) or k.partition(".")[0] in own)
        super().__init__(name, module._program, replace(module._options, strided=strided))
        self._module = module

    def _before_recording(self) -> None:
        if current_trace().request.declared is not None:
            self._module._check_for_library()

    def __reduce__(self) -> Reduced:
        return operator.getitem, (self._module, self._definition.name)


def _dtype_and_shape(kind: Type) -> tuple[dtypes.DType, tuple[int, ...]]:
    """A struct whose fields are all alike is an array of them, and any other is its bytes."""
    if kind.item:
        dtype, shape = _dtype_and_shape(kind.item)
        return dtype, (kind.count, *shape)
    if kind.ctype.is_pointer:
        return dtypes.BY_NAME["int64"], ()
    if kind.ctype.scalar:
        return kind.ctype.scalar, ()
    if kind.ctype.element.startswith("complex<") and (names := kind.ctype.tensor_dtypes):
        return dtypes.BY_NAME[names[0]], ()
    first, count = kind.fields[0].type if kind.fields else kind, len(kind.fields)
    is_dense = count > 0 and first.size * count == kind.size
    if not (is_dense and all(f.type == first and not (f.bits or f.unions) for f in kind.fields)):
        return dtypes.BYTE, (kind.size,)
    dtype, shape = _dtype_and_shape(first)
    return dtype, (count, *shape) if count > 1 else shape


@public
def cuda_module(
    source: str | os.PathLike[str],
    names: Sequence[str],
    *,
    options: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    compiler: str = "nvrtc",
    strided: Sequence[str | int] = (),
    cluster: int | Sequence[int] | None = None,
    cooperative: bool = False,
    dependent: bool = False,
) -> CudaModule:
    """Returns the kernels `names` of CUDA C++ text or a file's Path, as one module.

    The other arguments are those of cuda_kernel, and hold for every kernel.
    """
    function = "cuda_module"
    kernels = tuple(dict.fromkeys(cuda_options.as_list(function, "names", names, str)))
    if not kernels:
        raise ValueError("cuda_module(): 'names' must list at least one kernel, got none")
    code = cuda_options.read_source(
        function, source, kernels, options, headers, include_dirs, compiler
    )
    launch = cuda_options.read_launch(function, strided, cluster, cooperative, dependent)
    module = CudaModule(Program(code), launch)
    taken = {
        key for kernel in module._kernels.values() for key in kernel._definition.options.strided
    }
    if unknown := [key for key in launch.strided if key not in taken]:
        raise ValueError(
            f"cuda_module(): 'strided' must list parameters of its kernels, got {unknown}; check "
            "the names, or give positions"
        )
    return module
