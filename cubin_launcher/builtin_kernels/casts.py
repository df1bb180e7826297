"""Converting between dtypes with the very instructions that torch's CUDA kernels use."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def as_float32(x: tl.tensor) -> tl.tensor:
    """Converts through a move that hides where the value came from, and that ptxas then drops.

    LLVM would otherwise merge this conversion with the next, or do the next operation in a 16-bit
    type. It even takes float16 for wide enough to hold a bfloat16.
    """
    return tl.inline_asm_elementwise(
        "mov.f32 $0, $1;", "=f,f", [x.to(tl.float32)], tl.float32, is_pure=True, pack=1
    )


@triton.constexpr_function
def _truncation(source: tl.dtype, target: tl.dtype) -> tuple[str, str, tl.dtype]:
    """Returns a conversion's PTX, constraints and result type. A value saturates in that type and
    then wraps around in `target`. To LLVM, a value out of range would be undefined."""
    is_long = target.primitive_bitwidth == 64 or target.is_uint8()  # Torch takes uint8 via int64.
    is_signed = target.is_int_signed() or target.is_uint8()
    bits = 64 if is_long else 32
    instruction = f"cvt.rzi.{'s' if is_signed else 'u'}{bits}.f{64 if source.is_fp64() else 32}"
    constraints = f"={'l' if is_long else 'r'},{'d' if source.is_fp64() else 'f'}"
    return f"{instruction} $0, $1;", constraints, tl.int64 if is_long else tl.int32


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As in torch, every conversion to or from a 16-bit float goes through float32."""
    if x.dtype == dtype:
        result = x
    elif x.dtype.is_floating() and dtype.is_int() and dtype != tl.int1:
        how: tl.constexpr = _truncation(x.dtype, dtype)
        wide = x if x.dtype == tl.float64 else x.to(tl.float32)
        whole = tl.inline_asm_elementwise(how[0], how[1], [wide], how[2], is_pure=True, pack=1)
        result = whole.to(dtype)
    elif _is_16_bit_float(x.dtype) or _is_16_bit_float(dtype):
        result = as_float32(x).to(dtype)
    else:
        result = x.to(dtype)
    return result


@triton.constexpr_function
def _is_16_bit_float(dtype: tl.dtype) -> bool:
    return bool(dtype.is_fp16() or dtype.is_bf16())
