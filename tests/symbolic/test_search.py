"""The search that covers a library's ranges, held against trying every call."""

import itertools
import math
import random

import pytest

from cubin_launcher.symbolic import expr
from cubin_launcher.symbolic.expr import Fault, Values
from cubin_launcher.symbolic.numbers import apply, cdiv, larger, number, pin, smaller, to_float
from cubin_launcher.symbolic.scope import Scope
from cubin_launcher.symbolic.search import Space
from cubin_launcher.symbolic.spans import ANY_FLOAT, ANY_INT, Span

A, B, X = expr.scalar(0, "int"), expr.scalar(1, "int"), expr.scalar(2, "float")

OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a // larger(b, 1),
    lambda a, b: a // -3,
    lambda a, b: a % larger(b, 1),
    lambda a, b: a % 16,
    lambda a, b: cdiv(a, 6) % 4,
    lambda a, b: (a & b) ^ (a | 5),
    lambda a, b: a >> 2,
    lambda a, b: 1 << (a - 1).bit_length(),
    lambda a, b: apply("next_power_of_2", a),
    lambda a, b: math.ceil(a / larger(b, 1)),
    lambda a, b: math.floor(apply("math", to_float(abs(a)), literals=("sqrt",))),
    lambda a, b: round(abs(a * -0.3)),
    smaller,
    larger,
]


def explore(program, space):
    """The answer and the guards of each path through `program`."""
    paths = []

    def serve(point):
        with Scope(Values(point.__getitem__)).entered() as scope:
            paths.append((program(*map(number, space.ranges)), list(scope.guards)))
        return paths[-1][1]

    space.cover((), space.typical, serve)
    return paths


def random_program(generator):
    steps = [(generator.choice(OPERATIONS), *generator.sample(range(i + 3), 2)) for i in range(5)]
    tests = [(generator.randrange(2, 8), generator.randrange(8), generator.random()) for _ in "abc"]
    constant = generator.choice([2, 3, 16, 40])

    def program(a, b):
        values = [a, b, constant]
        for operation, left, right in steps:
            values.append(operation(values[left], values[right]))
        return [
            values[i] == values[j] if kind < 0.3 else values[i] < values[j] for i, j, kind in tests
        ]

    return program


@pytest.mark.parametrize("seed", range(60))
def test_every_call_meets_the_guards_of_a_path_that_was_found(seed):
    program = random_program(random.Random(seed))
    space = Space({A: Span(-20, 130), B: Span(3, 45, 3)}, {A: 100, B: 9})
    paths = explore(program, space)
    assert not space.undecided
    for a, b in itertools.product(range(-20, 131), range(3, 46, 3)):
        values = Values({A: a, B: b}.__getitem__)
        answers = [answer for answer, guards in paths if all(g.holds(values) for g in guards)]
        try:
            assert answers == [program(a, b)]
        except Fault:
            assert answers == []


@pytest.mark.parametrize(
    ("program", "count"),
    [
        (lambda a, b: pin(apply("next_power_of_2", a * b)), 41),
        (lambda a, b: a * b == 1_000_003 * 1_009, 2),
        (lambda a, b: a == 123_457 and b % 1000 == 7, 3),
        (lambda a, b: (a % 64 == 0, a * b % 16 == 0), 3),
        (lambda a, b: (a < b, b < a, a == b), 3),
        (lambda a, b: (a * b * 4096 < 2**31, a * b * 8192 < 2**31), 3),
        (lambda a, b: (cdiv(a, 64) % 16 == 0, a > 900), 3),
    ],
)
def test_wide_ranges_are_decided(program, count):
    space = Space({A: Span(1, 2**20), B: Span(1, 2**20)}, {A: 1024, B: 1024})
    assert (len(explore(program, space)), space.undecided) == (count, [])


def test_numbers_with_no_range_are_covered():
    def program(n, x):
        return n < -(2**40), "one" if x == 1.0 else "small" if x * 3 < -1e-9 else "other"

    space = Space({A: ANY_INT, X: ANY_FLOAT}, {A: 64, X: 0.5})
    answers = {answer for answer, _ in explore(program, space)}
    assert answers == set(itertools.product([False, True], ["one", "small", "other"]))
    assert not space.undecided


def test_question_that_is_too_hard_is_reported():
    space = Space({A: Span(1, 2**20), B: Span(1, 2**20)}, {A: 1024, B: 1024}, max_boxes=200)
    explore(lambda a, b: a * a == 2 * b * b, space)
    assert len(space.undecided) == 1
