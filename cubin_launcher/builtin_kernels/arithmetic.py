"""What a built-in step can compute from values that it already holds."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .casts import cast
from .programs import field

OPTIONS = {
    # Triton's default differs between releases, and a fused multiply-add rounds differently.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,  # Torch's exp and log keep subnormal numbers.
    "sanitize_overflow": False,  # Torch's integers wrap around.
}


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b  # For float32, / is approximate.


@triton.jit
def _truncated_remainder(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns C's remainder, and whether Python's quotient is one less than C's."""
    rest = libdevice.fmod(a, b) if a.dtype.is_floating() else a % b
    return rest, (rest != 0) & ((rest < 0) != (b < 0))


@triton.jit
def _floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        rest, is_less = _truncated_remainder(a, b)
        # A result of zero or infinity takes its sign from a / b, so one division serves all cases.
        is_fraction = a == rest
        quotient = _divide(tl.where(is_fraction | (b == 0), a, a - rest), b)
        nearly_whole = tl.where(is_fraction, 0, quotient) - is_less.to(a.dtype)
        whole = libdevice.floor(nearly_whole)
        whole += (nearly_whole - whole > 0.5).to(a.dtype)
        result = tl.where(b == 0, quotient, tl.where(whole == 0, quotient * 0, whole))
    else:
        truncated = a // b  # Asking for a % b too would cost a second division in 64 bits.
        result = truncated - ((truncated * b != a) & ((a < 0) != (b < 0))).to(a.dtype)
    return result


@triton.jit
def _shift(a: tl.tensor, b: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    """As in torch, a count that is negative or too large shifts every bit out."""
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    fits = (b >= 0) & (b <= last)
    count = tl.where(fits, b, last).to(a.dtype)
    result = a << count if LEFT else a >> count
    if LEFT or not a.dtype.is_int_signed():
        result = tl.where(fits, result, tl.zeros_like(result))
    return result


@triton.jit
def _unary(NAME: tl.constexpr, a: tl.tensor) -> tl.tensor:
    if NAME == "negate":
        result = a * tl.full((), -1, tl.int8).to(a.dtype)  # Triton's -a is 0 - a, which loses -0.0.
    elif NAME == "invert":
        result = a ^ tl.full((), -1, tl.int8).to(a.dtype)
    elif NAME == "abs":
        result = tl.abs(a)
    elif NAME == "exp":
        result = libdevice.exp(a)
    elif NAME == "log":
        result = libdevice.log(a)
    elif NAME == "sqrt":
        result = libdevice.sqrt_rn(a)
    elif NAME == "rsqrt":
        result = libdevice.rsqrt(a)
    else:
        tl.static_assert(NAME == "sigmoid")
        result = _divide(tl.full((), 1, a.dtype), 1 + libdevice.exp(-a))
    return result


@triton.jit
def _binary(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if NAME == "add":
        result = a + b
    elif NAME == "subtract":
        result = a - b
    elif NAME == "multiply":
        result = a * b
    elif NAME == "divide":
        result = _divide(a, b)
    elif NAME == "floor_divide":
        result = _floor_divide(a, b)
    elif NAME == "remainder":
        rest, is_less = _truncated_remainder(a, b)
        result = tl.where(is_less, rest + b, rest)
    elif NAME == "maximum":
        result = maximum(a, b)
    elif NAME == "minimum":
        result = minimum(a, b)
    elif NAME == "and":
        result = a & b
    elif NAME == "or":
        result = a | b
    elif NAME == "xor":
        result = a ^ b
    elif NAME == "lshift" or NAME == "rshift":
        result = _shift(a, b, NAME == "lshift")
    elif NAME == "eq":
        result = a == b
    elif NAME == "ne":
        result = a != b
    elif NAME == "lt":
        result = a < b
    elif NAME == "le":
        result = a <= b
    elif NAME == "gt":
        result = a > b
    else:
        tl.static_assert(NAME == "ge")
        result = a >= b
    return result


@triton.jit
def _ternary(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if NAME == "where":
        result = tl.where(a, b, c)
    else:
        tl.static_assert(NAME == "add_scaled")
        result = tl.fma(c, b, a) if a.dtype.is_floating() else a + c * b  # Torch rounds once.
    return result


@triton.jit
def compute(  # type: ignore[no-untyped-def]  # Triton reads annotations as argument types.
    values, words, PROGRAM: tl.constexpr, AT: tl.constexpr
):
    """Carries out one instruction of a program."""
    NAME: tl.constexpr = field(PROGRAM, AT, 0)
    A: tl.constexpr = field(PROGRAM, AT, 1)
    B: tl.constexpr = field(PROGRAM, AT, 2)
    C: tl.constexpr = field(PROGRAM, AT, 3)
    if NAME == "integer":
        result = words[A]
    elif NAME == "real":
        result = words[A].to(tl.float64, bitcast=True)
    elif NAME == "convert":
        result = cast(values[A], B)
    elif B is None:
        result = _unary(NAME, values[A])
    elif C is None:
        result = _binary(NAME, values[A], values[B])
    else:
        result = _ternary(NAME, values[A], values[B], values[C])
    return result
