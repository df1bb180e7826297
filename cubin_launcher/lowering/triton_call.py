"""One launch of a Triton kernel.

Triton's own binder specialises the example's values. What it decided about each argument then
becomes the variant's conditions, so that every call runs the code that Triton's JIT would run.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import triton.language as tl

from ..compat import torch_api, triton_api
from ..compat.triton_api import JITFunction, TensorWrapper
from ..errors import CompileError
from ..kernels import triton_compiler
from ..kernels.cubin import Cubin
from ..plan.plan import Launch, Parameter, Pointer, Scratch, TensorMap, value_expr, value_exprs
from ..plan.views import View
from ..shim.devices import Device
from ..symbolic.expr import BUFFER_ALIGNMENT, Expr, const
from ..symbolic.numbers import Int, always_equal, apply, peek, pin, to_float
from ..symbolic.scope import refuse
from .checks import check_range, clearing_of, pointer_to, read_dimensions, type_name
from .sites import Loose
from .triton_containers import kernel_arguments

_MAX_TENSOR_MEMORY_COLUMNS = 512
_FLOAT16_OVERFLOW = 65520.0
_PLAIN_WORD = 2**40 + 3  # It needs 64 bits, and is no multiple of 16.
_NARROWING = {"fp16": "float16_bits", "bf16": "float32_bits", "fp32": "float32_bits"}


class Words(tuple[int | float, ...]):
    """Numbers that a kernel gets as 64-bit integers, a float as its bits, and that never change its
    code. Triton has no annotation that says so of a tuple's items."""

    @classmethod
    def _make(cls, items: Iterable[int | float]) -> "Words":
        return cls(items)


@dataclass(frozen=True)
class _Example:
    """The parts of a tensor that Triton's binder looks at."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def _example_of(value: object) -> object:
    if isinstance(value, View):
        return _Example(torch_api.DTYPES[value.dtype], peek(value.address()))
    return peek(value)


def _pinned_example(value: object) -> Any:
    return kernel_arguments.map(lambda leaf: _example_of(pin(leaf)), value)


def _split_on(*conditions: bool) -> None:
    """Does nothing. Evaluating its arguments has recorded them as the variant's conditions."""


def _specializing_example(
    value: Any, loose: Loose, *, annotation: str = "", folds: bool = True, aligns: bool = True
) -> Any:
    """Returns the value to show Triton's binder, and records as conditions what it specialises on.
    A loose value is replaced by one that gives the binder nothing to specialise on."""
    if isinstance(value, Words):
        return (_PLAIN_WORD,) * len(value)
    if isinstance(value, tuple):  # Triton ignores do_not_specialize inside a tuple.
        items = [_specializing_example(item, loose) for item in value]
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, tl.constexpr):
        return _pinned_example(value)
    if triton_api.is_descriptor(value):
        kernel_arguments.map(pin, value.block_shape)
    elif isinstance(view := getattr(value, "base", value), View):
        if loose(skew := view.address() % 16):
            return kernel_arguments.map(lambda _: _Example(torch_api.DTYPES[view.dtype], 1), value)
        _split_on(aligns and skew == 0)
    elif isinstance(value, int) and not (annotation == "u1" or annotation.startswith(("fp", "bf"))):
        is_loose = loose(value)
        if not annotation:
            _split_on(folds and not is_loose and value == 1, -(2**31) <= value < 2**31)
        remainder = (apply("bits", value) if value >= 2**63 else value) % 16
        if is_loose:
            return peek(value) // 16 * 16 + (0 if always_equal(remainder, 0) else 3)
        _split_on(aligns and remainder == 0)
    return kernel_arguments.map(_example_of, value)


def bind_arguments(
    kernel: JITFunction, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Returns what a grid callable gets: each parameter's value, and no compiler options."""
    named = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    try:
        bound = kernel.signature.bind(*args, **named)
    except TypeError as error:
        listed = ", ".join(kernel.arg_names)
        raise TypeError(f"{kernel.__name__}(): {error}; pass ({listed})") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def refuse_interpreted(kernel: Any, /, *args: object, **kwargs: object) -> NoReturn:
    raise refuse(
        f"the kernel {kernel.fn.__name__} was defined under TRITON_INTERPRET, so it cannot be "
        "compiled, and only a plain call of a cl.jit function or a cl.triton_kernel can run it",
        "unset TRITON_INTERPRET before the imports",
    )


@dataclass(frozen=True)
class TritonCall:
    kernel: JITFunction
    grid: object
    args: tuple[object, ...]
    kwargs: dict[str, object]
    clears: tuple[View, Int] | None = None  # The start and byte count, if it only zeroes memory.

    def __post_init__(self) -> None:
        if triton_api.is_interpreted(self.kernel):
            refuse_interpreted(self.kernel)

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    @property
    def is_built_in(self) -> bool:
        return str(self.kernel.__module__).startswith("cubin_launcher.")

    def bound(self) -> dict[str, Any]:
        return bind_arguments(self.kernel, self.args, self.kwargs)

    def leaves(self) -> list[object]:
        return kernel_arguments.leaves([self.grid, *self.args, *self.kwargs.values()])

    def examples(self) -> tuple[list[object], dict[str, object]]:
        """Returns arguments that Triton specialises as it would this call's. It sets no guard."""
        args, values = kernel_arguments.map(_example_of, [[*self.args], [*self.kwargs.values()]])
        return args, dict(zip(self.kwargs, values, strict=True))

    def survey(self, device: Device, loose: Loose) -> tuple[Hashable, Callable[[], Cubin]]:
        specialization = self._specialize(device, loose)
        build = triton_compiler.compile_kernel
        return specialization.cache_key(), lambda: build(self.name, specialization)

    def constexprs(self) -> dict[str, object]:
        bound = self.bound()
        names = (parameter.name for parameter in self.kernel.params if parameter.is_constexpr)
        return {f"the constexpr {name} of {self.name}": bound[name] for name in names}

    def lower(self, device: Device, loose: Loose) -> Launch:
        name = self.name
        x, y, z = read_dimensions(name, "grid", self.grid)
        specialization = self._specialize(device, loose)
        cubin = triton_compiler.compile_kernel(name, specialization)
        details = cubin.details
        _check_supported(cubin)

        packer, bound = _Packer(cubin), self.bound()
        for parameter, (kind, _) in zip(self.kernel.params, specialization.types, strict=False):
            packer.add(f"{name}(): '{parameter.name}'", bound[parameter.name], kind)
        scratch = Scratch() if details["global_scratch_size"] else const(0)
        parameters = (*packer.parameters, scratch, const(0))
        if (*packer.sizes, 8, 8) != cubin.layout.parameter_sizes:
            raise CompileError(
                f"{name}() was compiled with parameters of {cubin.layout.parameter_sizes} bytes, "
                f"not the {(*packer.sizes, 8, 8)} expected; turn off Triton's instrumentation, or "
                "use a Triton that this release supports"
            )
        clustered = details["num_ctas"] > 1
        return Launch(
            cubin,
            grid=value_exprs((x * details["num_ctas"], y, z)),
            block=value_exprs((32 * details["num_warps"], 1, 1)),
            shared_bytes=const(details["shared"]),
            parameters=parameters,
            scratch_bytes_per_block=details["global_scratch_size"],
            cluster=(details["num_ctas"], 1, 1) if clustered else None,
            spread=clustered,
            cooperative=details["launch_cooperative_grid"],
            dependent=details["launch_pdl"],
            clears=self.clears and clearing_of(*self.clears),
        )

    def _check_kind(self, name: str, value: object, is_constexpr: bool) -> None:
        subject = f"{self.name}(): '{name}'"
        if isinstance(value, tuple):
            for item in value:
                self._check_kind(name, item, is_constexpr)
        elif is_constexpr:
            if isinstance(value, View):
                raise TypeError(f"{subject} is a constexpr, got a tensor; check the order")
        elif isinstance(value, int):
            if not -(2**63) <= value < 2**64:
                raise ValueError(f"{subject} must fit in 64 bits, got {peek(value)}; reduce it")
        elif not (
            isinstance(value, (View, TensorWrapper, float, tl.constexpr, triton_api.JITCallable))
            or value is None
            or triton_api.is_descriptor(value)
        ):
            raise TypeError(
                f"{subject} must be a tensor, a number, None, a descriptor or a tuple, got "
                f"{type_name(value)}; annotate the parameter with tl.constexpr"
            )

    def _specialize(self, device: Device, loose: Loose) -> triton_api.Specialization:
        bound = self.bound()
        for parameter in self.kernel.params:
            self._check_kind(parameter.name, bound[parameter.name], parameter.is_constexpr)
        # A keyword that is no parameter is an option of the compiler, and so part of the code.
        names = triton_api.option_names(device.capability)
        if unknown := set(self.kwargs) - names - set(self.kernel.arg_names):
            raise TypeError(
                f"{self.name}(): keywords must be parameters or options of Triton, got "
                f"{sorted(unknown)}; the parameters are {self.kernel.arg_names}"
            )
        kwargs = {key: _pinned_example(value) for key, value in self.kwargs.items() if key in names}
        args = []
        for parameter in self.kernel.params:
            value, folds = bound[parameter.name], not parameter.do_not_specialize
            if parameter.is_constexpr:
                example = _pinned_example(value)
            else:
                aligns = folds and not parameter.do_not_specialize_on_alignment
                example = _specializing_example(
                    value, loose, annotation=parameter.annotation_type, folds=folds, aligns=aligns
                )
            kind = self.kernel.signature.parameters[parameter.name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                args += example
            elif parameter.num < len(self.args) and kind is not inspect.Parameter.KEYWORD_ONLY:
                args.append(example)
            elif parameter.name in self.kwargs:
                kwargs[parameter.name] = example
        return triton_api.specialize(self.kernel, device.capability, args, kwargs)


def _check_supported(cubin: Cubin) -> None:
    details = cubin.details
    if (details["tmem_size"] or 0) > _MAX_TENSOR_MEMORY_COLUMNS:
        raise ValueError(
            f"{cubin.name}(): tensor memory may be at most {_MAX_TENSOR_MEMORY_COLUMNS} columns, "
            f"got {details['tmem_size']}; use smaller tiles"
        )
    if details["profile_scratch_size"] or details["global_scratch_align"] > BUFFER_ALIGNMENT:
        raise CompileError(
            f"{cubin.name}() needs scratch memory that only Triton's launcher provides; turn off "
            "Triton's instrumentation"
        )


class _Packer:
    """Lays out the arguments as Triton's launcher does."""

    def __init__(self, cubin: Cubin) -> None:
        self.parameters: list[Parameter] = []
        self.sizes: list[int] = []
        self._written = cubin.details["written"]
        self._descriptor_layouts = iter(cubin.details["tensordesc_meta"] or ())

    def _append(self, parameter: Parameter, size: int) -> None:
        self.parameters.append(parameter)
        self.sizes.append(size)

    def _next_is_written(self) -> bool:
        return all(self._written[len(self.parameters) :][:1])

    def add(self, subject: str, value: Any, kind: str | tuple[Any, ...]) -> None:
        if isinstance(value, Words):
            for word in value:
                self._append(value_expr(word), 8)
        elif isinstance(kind, tuple):
            for item, item_kind in zip(value, kind, strict=True):
                self.add(subject, item, item_kind)
        elif kind.startswith("tensordesc"):
            self._add_descriptor(subject, value)
        elif kind.startswith("*"):
            self._add_pointer(subject, value, kind)
        elif kind.startswith(("fp", "bf")):
            self._add_float(subject, value, kind)
        elif kind == "constexpr":
            kernel_arguments.map(pin, value)
        else:
            self._add_integer(subject, value, kind)

    def _add_pointer(self, subject: str, value: object, kind: str) -> None:
        view = value.base if isinstance(value, TensorWrapper) else value
        if view is None:
            return self._append(const(0), 8)
        if not isinstance(view, View):
            raise TypeError(f"{subject} must be a tensor for {kind}, got {type_name(value)}")
        return self._append(pointer_to(view, subject, written=self._next_is_written()), 8)

    def _add_float(self, subject: str, value: object, kind: str) -> None:
        if not isinstance(value, (int, float)):
            raise TypeError(f"{subject} must be a number for {kind}, got {type_name(value)}")
        value = to_float(value)
        if kind == "fp16" and _FLOAT16_OVERFLOW <= abs(value) < math.inf:
            raise ValueError(
                f"{subject} must be within fp16's range of 65504, got {peek(value)}; annotate the "
                "parameter with tl.float32"
            )
        if kind != "fp64":
            bits = apply(_NARROWING[kind], value)
            value = bits >> 16 if kind == "bf16" else bits  # Triton truncates; it does not round.
        self._append(value_expr(value), int(kind[2:]) // 8)

    def _add_integer(self, subject: str, value: object, kind: str) -> None:
        if not isinstance(value, int):
            raise TypeError(
                f"{subject} must be an integer for {kind}, got {type_name(value)}; convert it or "
                "change the annotation"
            )
        bits = int(kind[1:])
        check_range(subject, value, kind, bits, signed=kind[0] == "i" and bits > 1)
        self._append(value_expr(value), max(bits // 8, 1))

    def _add_descriptor(self, subject: str, descriptor: Any) -> None:
        base = descriptor.base
        view = base.base if isinstance(base, TensorWrapper) else base
        pointer = pointer_to(view, subject, written=self._next_is_written())
        shape, strides = descriptor.shape, descriptor.strides
        layout = next(self._descriptor_layouts, None)
        if layout is None:  # Before sm_90 the kernel computes the addresses itself.
            self._append(pointer, 8)
            for value in (*shape, *strides):
                self._add_integer(subject, value, "i64")
            for flag in triton_api.descriptor_flags(descriptor):
                self._add_integer(subject, flag, "u1")
        else:
            self._append(_tensor_map(subject, descriptor, layout, pointer, view), 128)
            if layout["fp4_padded"] and triton_api.passes_padded_fp4_shape():
                shape = [*shape[:-1], 2 * shape[-1]]
        for value in shape:
            self._add_integer(subject, value, "i32")
        for value in strides:
            self._add_integer(subject, value, "i64")


def _tensor_map(
    subject: str, descriptor: Any, layout: dict[str, Any], pointer: Pointer | Expr, view: View
) -> TensorMap:
    if layout.get("is_im2col"):
        raise TypeError(f"{subject} must be a tiled descriptor, got im2col; launch it with Triton")
    *outer_sizes, inner_size = descriptor.shape
    *outer_strides, inner_stride = descriptor.strides
    byte_strides = [stride * layout["elem_size"] for stride in outer_strides]
    # Triton checks these when a descriptor is made, but its fields can be changed afterwards.
    if not (
        isinstance(pointer, Pointer)
        and inner_stride == 1
        and view.address() % 16 == 0
        and all(stride % 16 == 0 and stride >= 0 for stride in byte_strides)
        and all(size > 0 for size in descriptor.shape)
    ):
        raise ValueError(
            f"{subject} must have positive sizes, a last stride of 1, and its base and other "
            f"strides aligned to 16 bytes, got shape {[*map(peek, descriptor.shape)]} with "
            f"strides {[*map(peek, descriptor.strides)]}; describe a contiguous copy"
        )
    return TensorMap(
        base=pointer,
        shape=value_exprs([inner_size * (1 + bool(layout["fp4_padded"])), *outer_sizes[::-1]]),
        byte_strides=value_exprs(byte_strides[::-1]),
        box=tuple(layout["block_size"][::-1]),
        element_type=triton_api.tensor_map_element_type(descriptor, layout),
        element_bytes=layout["elem_size"],
        swizzle=layout["swizzle"],
        fill_nan=descriptor.padding == "nan",
    )
