"""The C++ evaluator against Python itself, through jitted functions that return numbers."""

import math
import operator
import random
import struct

import numpy as np
import pytest
import triton
from fake_driver.tensors import empty

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps being traced")

BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv),
    *(operator.and_, operator.or_, operator.xor, min, max),
    lambda a, b: a << b % 70,
    lambda a, b: a >> b % 70,
    lambda a, b: a ** (b % 5 - 1),
    lambda a, b: a * b // b,
    lambda a, b: (a * 32 + b) % 16,
    lambda a, b: a if a <= b else b - 1,
]
UNARY = [
    *(operator.neg, operator.invert, abs, float, int, round, math.floor, math.ceil),
    *(math.sqrt, math.log2, math.tanh, triton.next_power_of_2),
    lambda a: a.bit_length(),
]
EDGES = [2**31, -(2**31), 2**53 + 1, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]


def random_formula(rng, depth):
    if depth == 0:
        position, constant = rng.randrange(3), rng.choice([-7, -1, 0, 1, 3, 16, 0.1])
        return (lambda *values: values[position]) if rng.random() < 0.75 else lambda *_: constant
    function = rng.choice(BINARY + UNARY)
    parts = [random_formula(rng, rng.randrange(depth)) for _ in range(1 + (function in BINARY))]
    return lambda *values: function(*(part(*values) for part in parts))


def outcome(function, values):
    try:
        result = function(*values)
    except (ArithmeticError, ValueError, TypeError, AttributeError) as error:
        return type(error)
    return type(result), repr(result)


@pytest.mark.parametrize("seed", range(8))
def test_random_arithmetic_gives_what_python_gives(driver, seed):
    rng, native_calls = random.Random(seed), 0
    for _ in range(40):
        formula = random_formula(rng, 4)

        def function(*values, formula=formula):
            result = formula(*values)
            if isinstance(result, complex) or (isinstance(result, int) and abs(result) >= 2**63):
                raise OverflowError
            return result

        jitted = cl.jit(function)
        for _ in range(25):
            a, b = (
                rng.choice(EDGES) if rng.random() < 0.08 else rng.randint(-99, 99) for _ in "ab"
            )
            values = a, b, rng.choice([rng.uniform(-9, 9)] * 8 + [-0.0, 1e308, math.inf, math.nan])
            traces, expected = jitted.trace_count, outcome(function, values)
            assert outcome(jitted, values) == expected, (values, jitted.explain())
            native_calls += isinstance(expected, tuple) and jitted.trace_count == traces
    assert native_calls > 250  # Or the comparison was with the tracer, not with C++.


@pytest.mark.parametrize("limit", [-(2**63), -5, 0, 16, 2**63 - 1])
@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq"])
def test_comparison_with_a_constant_holds_on_both_sides_of_it(driver, name, limit):
    def function(n):
        return getattr(operator, name)(n, limit), n % 16 == 0, n % 16, n % 12 == 0, n % -4 == 0

    values = [n for step in range(-17, 18) if -(2**63) <= (n := limit + step) < 2**63]
    for order in (values, values[::-1]):
        jitted = cl.jit(function)
        assert [jitted(n) for n in order] == [function(n) for n in order]


def test_negative_division_rounds_down_in_one_plan(driver):
    jitted = cl.jit(lambda a, b: divmod(a, b))
    for a in range(-9, 10):
        for b in (-8, -3, -1, 1, 3, 8):
            assert jitted(a, b) == divmod(a, b)
    assert jitted.trace_count == 1


def test_half_precision_rounds_once_to_nearest_even(driver):
    source = "#include <cuda_fp16.h>\n__global__ void take(float* x, __half h) {}"
    launch, x, rng = cl.cuda_kernel(source, "take")[1, 1], empty(1), random.Random(0)
    halves = np.array([rng.randrange(0x7BFF) for _ in range(300)], "u2")
    ties = (halves.view("f2").astype(float) + (halves + 1).view("f2").astype(float)) / 2
    values = [*ties, *np.nextafter(ties, 0), *-np.nextafter(ties, 1e9), 0.0, -0.0, 1e-300]
    for value in values:
        launch(x, value)
    assert [sent.params[1] for sent in driver.launches] == [struct.pack("<e", v) for v in values]


def test_number_that_overflows_and_shrinks_again_is_still_guarded(driver):
    for function in (
        lambda a: (math.prod([a] * 9) >> 500) < 5000,
        lambda a: math.prod([a] * 9).bit_length() < 520,
    ):
        jitted = cl.jit(function)
        assert [jitted(2), jitted(2**62)] == [True, False]
