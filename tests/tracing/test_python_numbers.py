"""Python's own functions give a traced number the bits that they give a plain one."""

import cmath
import decimal
import fractions
import itertools
import math
import random
import statistics
import struct
import sys

import numpy
import pytest
import torch
from fake_driver.tensors import empty
from libraries import library_of, vector
from sample_kernels import increment

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps being traced", "ignore::RuntimeWarning")

EDGE_FLOATS = [0.0, -0.0, 0.1, 1e16, -1e16, 2.0**53, 5e-324, 1.7e308, -1.7e308, math.inf, math.nan]
EDGE_INTS = [0, 1, -1, 2**53 + 1, 2**62, -(2**63), 2**63 - 1, 2**63]


def some_float(generator, edges=0.2):
    if generator.random() < edges:
        return generator.choice(EDGE_FLOATS)
    return generator.uniform(-1, 1) * 10 ** generator.randint(-3, 17)


def some_int(generator):
    return generator.choice(EDGE_INTS) if generator.random() < 0.2 else generator.randint(-99, 99)


def outcome(function, *args):
    try:
        value = function(*args)
    except (ArithmeticError, ValueError, TypeError) as error:
        return type(error)
    return type(value), repr(value)


def assert_agrees(function, kinds, generator, calls):
    jitted = cl.jit(function)
    for _ in range(calls):
        args = [some_float(generator) if kind == "f" else some_int(generator) for kind in kinds]
        assert outcome(jitted, *args) == outcome(function, *args), args


SUMS = {
    "list": lambda *v: sum(list(v)),
    "generator": lambda *v: sum(x for x in v),
    "start": lambda *v: sum(v[1:], v[0]),
    "named start": lambda *v: sum(v, start=-0.0),
    "bool start": lambda *v: sum(v, True),
    "constants": lambda *v: sum([0.1, True, *v, 1e16, 3, -1e16]),
    "fraction": lambda *v: sum([*v, fractions.Fraction(1, 3), *v]),
    "numpy": lambda *v: float(sum([*v, numpy.float64(0.1), *v])),
    "complex": lambda *v: sum([*v, 1j, *v]).real,
}


@pytest.mark.parametrize("form", SUMS)
def test_sum_of_any_mix_of_numbers(driver, form):
    generator = random.Random(form)
    for count in (1, 2, 3, 3, 4, 4, 5, 7):
        assert_agrees(SUMS[form], generator.choices("ffi", k=count), generator, 12)


def test_sum_whose_error_overflows_though_it_does_not(driver):
    jitted, largest = cl.jit(lambda *v: sum(v)), sys.float_info.max
    for values in [(1.0, 2.0, 3.0), (-3 * 2.0**970, largest, -1e292), (math.nan, 1.0, 2.0)]:
        assert repr(jitted(*values)) == repr(sum(values))


def test_sums_of_values_that_vary_need_one_trace(driver):
    generator = random.Random(0)

    def wrapper(n, *v):
        return sum(v), sum([n, *v, n]), sum(n * k for k in range(5)), int(sum([v[0]] * 10))

    jitted = cl.jit(wrapper)
    for n in range(200):
        values = [0.1 if n == 0 else some_float(generator, edges=0) for _ in range(6)]
        assert jitted(n, *values) == wrapper(n, *values)
    assert jitted.trace_count == 1
    assert repr(cl.jit(lambda a: sum([a, a], a))(-0.0)) == "-0.0"


@pytest.mark.filterwarnings("error::UserWarning")
def test_library_serves_a_sum_of_floats(driver, build_here):
    def wrapper(x, a):
        return sum([a, 1e16, len(x), a, -1e16])

    ops = build_here(library_of(wrapper, vector(cl.Dim("n", max=64)), float))
    for a in (0.1, 1.0, -3.3, math.inf):
        assert ops.f(empty(5), a) == wrapper(range(5), a)


def test_sum_adds_each_tensor_before_the_next_is_made(driver):
    def wrapper(x):
        def refilled():
            increment[(1,)](x, 8, 8)
            return x

        return sum(refilled() for _ in range(2))

    cl.jit(wrapper)(empty(8, dtype=torch.float32))
    assert [sent.symbol == "increment" for sent in driver.launches] == [True, False] * 2


OF_THREE = {
    "fsum": lambda *v: math.fsum(v),
    "prod": lambda *v: math.prod(v),
    "sumprod": lambda a, b, c: getattr(math, "sumprod", math.dist)([a, b, c], (c, a, 0.1)),
    "sumprod of ints": lambda a, b, c: getattr(math, "sumprod", math.dist)((a, b), [c, 3]),
    "hypot": lambda *v: math.hypot(*v),
    "dist": lambda a, b, c: math.dist((a, b), (c, 1)),
    "round": lambda a, b, c: (float(round(a, 2)), round(b) % 1000, round(1234.5678, c % 3)),
    "divmod": lambda a, b, c: (float(divmod(a, b)[0]), divmod(7, c)[1]),
    "pow": lambda a, b, c: (pow(2, b % 9, c), pow(a, 2, 7), pow(3, 4, c)),
    "float pow": lambda a, b, c: float(pow(a, b % 3 - 1)),
    "ldexp": lambda a, b, c: math.ldexp(a, c % 8),
    "fmod": lambda a, b, c: (math.fmod(a, b), math.copysign(c, a), math.remainder(c, b)),
    "log": lambda a, b, c: math.log(abs(a), abs(b)),
    "min": lambda a, b, c: (min(a, b, c), max([a, b, c]), sorted([a, b, c])[1]),
    "accumulate": lambda *v: float([*itertools.accumulate(v)][-1]),
    "mean": lambda *v: float(statistics.mean(v)),
    "fmean": lambda *v: (statistics.fmean(v), float(statistics.median(v))),
    "stdev": lambda *v: statistics.pstdev(x % 1000 for x in v if math.isfinite(x)),
    "complex": lambda a, b, c: (complex(a, b).imag, cmath.sqrt(c).real),
    "decimal": lambda a, b, c: (str(decimal.Decimal(a)), str(fractions.Fraction(b))),
    "struct": lambda a, b, c: struct.pack("dd", a, b),
    "seed": lambda a, b, c: random.Random(0 if a != a else a).random(),
    "numpy scalar": lambda a, b, c: (float(numpy.float32(0.1) * a), float(b + numpy.float16(1))),
    "numpy function": lambda a, b, c: float(numpy.where(False, numpy.float32(1), a)),
    "numpy sum": lambda *v: float(numpy.sum([x % 1000 for x in v])),
}


@pytest.mark.parametrize("name", OF_THREE)
def test_function_of_the_standard_library(driver, name):
    generator = random.Random(name)
    for kinds in ("fff", "iii", "ffi", "ifi"):
        assert_agrees(OF_THREE[name], kinds, generator, 6)
