"""The built-in steps against torch, bit for bit, for every pair of dtypes on their edge values."""

import functools
import itertools
import math

import pytest
import torch

import cubin_launcher as cl
from cubin_launcher.builtin_kernels.terms import TRITON_TYPES

DTYPES = list(TRITON_TYPES)
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

POWERS = [2**bits + step for bits in (7, 8, 11, 15, 16, 24, 31, 32, 53, 62) for step in (-1, 0, 1)]
# The last two round differently in one step than through float32.
WHOLE = [0, 1, 2, 3, 100, 40000, 65519, 65520, *POWERS, 2**63 - 1, 2**25 + 2**17 + 1]
INTEGERS = [*WHOLE, *(-n for n in WHOLE[1:]), -(2**63)]
FRACTIONS = [
    0.0,
    0.1,
    0.3,
    0.5,
    0.999,
    1.5,
    2.5,
    255.9,
    1e5,
    1e10,
    1e19,
    1e20,
    3e38,
    1e300,
    math.inf,
]
SUBNORMALS = [5e-324, 1e-310, 1e-45, 1e-40, 1e-38, 3e-8, 6e-8, 1e-6, 1 + 2**-11 + 2**-30]
FLOATS = [sign * float(x) for x in (*FRACTIONS, *SUBNORMALS, *WHOLE[1:]) for sign in (1, -1)]
NUMBERS = [True, 0, 1, -1, 3, 300, 70000, -(2**31) - 1, 2**53 + 1, 2**63 - 1, 2**64 - 1]
NUMBERS += [0.0, -0.0, 0.3, -1.5, 1e-40, 1e-8, 1e5, 1e39, 1e300, math.inf, -math.inf, math.nan]

OF_TWO_TENSORS = {
    "copy_": lambda x, y: x.copy_(y),
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "add alpha": lambda x, y: torch.add(x, y, alpha=0.3 if x.is_floating_point() else -3),
    "add_": lambda x, y: x.add_(y),
    "sub_ alpha": lambda x, y: x.sub_(y, alpha=3),
    "mul_": lambda x, y: x.mul_(y),
    "div_": lambda x, y: x.div_(y),
    "mul by rank 0": lambda x, y: x * y[0, 7 % len(y[0])],
    "sum as": lambda x, y: y[..., None].sum(-1, dtype=x.dtype),
}
OF_A_NUMBER = {
    "x + n": lambda x, n: x + n,
    "x - n": lambda x, n: x - n,
    "n - x": lambda x, n: n - x,
    "x * n": lambda x, n: x * n,
    "x / n": lambda x, n: x / n,
    "n / x": lambda x, n: n / x,
    "div(n, x)": lambda x, n: torch.div(n, x),
    "mul(n, x)": lambda x, n: torch.mul(n, x),
    "sub(n, x)": lambda x, n: torch.sub(n, x),
    "add(n, x, alpha)": lambda x, n: torch.add(n, x, alpha=3),
    "sub(n, alpha)": lambda x, n: x.sub(n, alpha=0.3 if x.is_floating_point() else 7),
    "add(x, alpha=n)": lambda x, n: x.add(x[:1], alpha=n),
    "add(0.7, alpha=n)": lambda x, n: x.add(0.7, alpha=n),
    "mul_": lambda x, n: x.mul_(n),
    "fill_": lambda x, n: x.fill_(n),
    "-x": lambda x, n: -x,
    "reciprocal": lambda x, n: x.reciprocal(),
    "sum, then n": lambda x, n: x[:, None].sum(1).add(n, alpha=3),
}

# Torch has few of these for the wide unsigned dtypes. What division by 0 gives is unspecified.
COMMON_DTYPES = [d for d in DTYPES if d not in (torch.uint16, torch.uint32, torch.uint64)]
LOGIC = {
    "comparisons": lambda x, y: torch.stack([x == y, x != y, x < y, x >= y]),
    "other comparisons": lambda x, y: torch.stack([x <= y, x > y]),
    "//": lambda x, y: x // y,
    "%": lambda x, y: x % y,
    "& | ^": lambda x, y: torch.stack([x & y, x | y, x ^ y]),
    "shifts": lambda x, y: torch.stack([x << y, x >> y]),
    "where": lambda x, y: torch.where(x > 1, x, y),
    "clamp": lambda x, y: x.clamp(y),
    "clamp_ from above": lambda x, y: x.clamp_(max=y),
}
LOGIC_OF_TWO_TENSORS = {
    "logical": lambda x, y: torch.stack([x.logical_and(y), x.logical_or(y), x.logical_xor(y)]),
    "extremes": lambda x, y: torch.stack([x.maximum(y), x.minimum(y)]),
}
OF_ONE_TENSOR = [torch.abs, torch.sqrt, torch.logical_not, torch.bitwise_not]


@functools.cache
def edge_values(dtype):
    if not dtype.is_floating_point:
        return torch.tensor(INTEGERS).to(dtype).cuda()
    return torch.tensor([*FLOATS, math.nan], dtype=torch.float64).to(dtype).cuda()


def difference(jitted, plain, *args):
    """In words, or None. Where torch has no kernel for a dtype, there is nothing to compare."""

    def outcome(function):
        try:
            return function(*(x.clone() if torch.is_tensor(x) else x for x in args))
        except (RuntimeError, OverflowError) as error:
            return error

    expected = outcome(plain)
    if isinstance(expected, Exception) and "not implemented for" in str(expected):
        return None
    got = outcome(jitted)
    if isinstance(expected, Exception) or isinstance(got, Exception):
        agree = isinstance(expected, Exception) and isinstance(got, Exception)
        is_ours = isinstance(got, cl.Error)
        return None if agree and not is_ours else f"expected {expected!r:.99}, got {got!r:.200}"
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"expected {expected.dtype} {expected.shape}, got {got.dtype} {got.shape}"
    wrong = got.view(BITS[got.itemsize]) != expected.view(BITS[got.itemsize])
    wrong &= ~(got.isnan() & expected.isnan()) if got.is_floating_point() else True
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    inputs = [x[at[-x.ndim :]].item() if torch.is_tensor(x) else x for x in args]
    return f"{inputs}: expected {expected[at].item()}, got {got[at].item()}"


@pytest.mark.parametrize(("a", "b"), list(itertools.product(DTYPES, repeat=2)), ids=str)
def test_two_tensors_of_any_dtypes_give_torchs_bits(a, b):
    x, y = torch.broadcast_tensors(edge_values(a)[:, None], edge_values(b))
    found = {name: difference(cl.jit(f), f, x, y) for name, f in OF_TWO_TENSORS.items()}
    assert not (wrong := {name: text for name, text in found.items() if text}), wrong


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore:.*keeps being traced")
def test_a_tensor_and_a_number_give_torchs_bits(dtype):
    wrong = []
    for name, plain in OF_A_NUMBER.items():
        jitted = cl.jit(plain)
        found = ((n, difference(jitted, plain, edge_values(dtype), n)) for n in NUMBERS)
        wrong += [f"{name}, n = {n}: {text}" for n, text in found if text]
    assert not wrong, "\n".join(wrong)


def without_undefined_quotients(y):
    return y if y.is_floating_point() else torch.where((y == 0) | (y == -1), 5, y).to(y.dtype)


PAIRS = [(d, d) for d in COMMON_DTYPES] + list(itertools.pairwise(COMMON_DTYPES))


@pytest.mark.parametrize(("a", "b"), PAIRS, ids=str)
def test_logic_of_two_tensors_gives_torchs_bits(a, b):
    x, y = torch.broadcast_tensors(edge_values(a)[:, None], edge_values(b))
    found = {
        name: difference(cl.jit(f), f, x, without_undefined_quotients(y) if name in "//%" else y)
        for name, f in (LOGIC | LOGIC_OF_TWO_TENSORS).items()
    }
    found |= {f.__name__: difference(cl.jit(lambda x, f=f: f(x)), f, x) for f in OF_ONE_TENSOR}
    assert not (wrong := {name: text for name, text in found.items() if text}), wrong


@pytest.mark.parametrize("dtype", COMMON_DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore:.*keeps being traced")
def test_logic_with_a_number_gives_torchs_bits(dtype):
    wrong = []
    for name, plain in LOGIC.items():
        jitted = cl.jit(plain)
        numbers = [n for n in NUMBERS if name not in "//%" or n not in (0, -1)]
        found = ((n, difference(jitted, plain, edge_values(dtype), n)) for n in numbers)
        wrong += [f"{name}, n = {n}: {text}" for n, text in found if text]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["exp", "log", "rsqrt", "sigmoid"])
def test_function_is_close_to_torchs_on_edge_values(name, dtype):
    x, limits = edge_values(dtype), torch.finfo(dtype)
    actual, expected = cl.jit(lambda x: getattr(x, name)(), strict=True)(x), getattr(x, name)()
    tolerances = {"rtol": 4 * limits.eps, "atol": 2 * limits.eps * limits.tiny}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
