"""Each limit of cubin_launcher/limits.py is a refusal, and below them the work is linear."""

import itertools
import sys

import pytest
from fake_driver.tensors import empty
from libraries import library_of, manifest_in, vector
from sample_kernels import increment, scaled, sigmoid

import cubin_launcher as cl
from cubin_launcher import limits
from cubin_launcher.plan import encoding

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps being traced")


def endless_launches(x):
    while True:
        increment[(1,)](x, 8, 8)


def endless_comparisons(x):
    for n in itertools.count(9):
        assert len(x) != n


def endless_arithmetic(x):
    n = len(x)
    while True:
        n = (n * 3 + 1) % 1009


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (endless_launches, "at most 10,000 steps"),
        (endless_comparisons, "at most 50,000 guards"),
        (endless_arithmetic, "at most 50,000 operations deep"),
    ],
)
def test_endless_wrapper_is_refused_at_its_line(driver, wrapper, message):
    with pytest.raises(cl.TraceError, match=rf"{__file__}:\d+: .*{message}"):
        cl.jit(wrapper, strict=True)(empty(8))
    assert not driver.launches


def test_deep_expression_below_the_limit_is_evaluated(driver):
    def wrapper(n):
        for _ in range(3000):
            n = (n * 3 + 1) % 1009
        return n

    jitted = cl.jit(wrapper)
    assert [jitted(n) for n in (5, 77)] == [wrapper(5), wrapper(77)]
    assert jitted.trace_count == 1
    assert "plan 1" in jitted.explain()


def test_function_with_all_its_plans_refuses_another_and_keeps_those(driver, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PLANS", 3)
    jitted = cl.jit(lambda n: len(range(n)))
    assert [*map(jitted, range(3))] == [0, 1, 2]
    with pytest.raises(cl.TraceError, match=r"at most 3 plans.* because n == \d"):
        jitted(3)
    assert jitted(2) == 2


def test_launch_with_all_its_variants_refuses_another(driver, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PLANS", 2)
    kernel, x = cl.triton_kernel(increment), empty(8)
    kernel[(1,)](x, 8, 8), kernel[(1,)](x, 8, 16)
    with pytest.raises(ValueError, match=r"increment\(\): .*at most 2 variants"):
        kernel[(1,)](x, 8, 32)
    assert len(driver.launches) == 2


@pytest.mark.parametrize(
    "read",
    [
        cl.load,
        lambda path: cl.load_kernel(path, "k", signature=""),
        lambda path: cl.cuda_kernel(path, "k"),
        lambda path: library_of(scaled, vector(8)).build(path.parent, "sm_90", tuning=path),
    ],
)
def test_huge_file_is_refused_unread(tmp_path, read):
    with open(path := tmp_path / "weights.bin", "wb") as file:
        file.truncate(2**40)
    with pytest.raises(ValueError, match="weights.bin must have at most 1,073,741,824 bytes"):
        read(path)


def test_library_too_large_to_read_is_not_written(build_here, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1000)
    with pytest.raises(ValueError, match="a library must have at most 1,000 bytes"):
        build_here(library_of(sigmoid, vector(8)))
    assert not (tmp_path / "ops").exists()


def test_size_whose_formula_doubles_with_each_step_is_left_to_the_plan(build_here, tmp_path):
    def wrapper(x):
        n = len(x)
        for _ in range(60):
            n = n // 2 + n // 3 + 5
        return x.new_empty(n)

    build_here(library_of(wrapper, vector(cl.Dim("n", max=64))))
    (result,) = manifest_in(tmp_path)["exports"]["f"]["overloads"][0]["result_tensors"]
    assert result["shape"] is None


def python_calls(action):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(calls)


def chained(x, count):
    for _ in range(count):
        x = scaled(x)
    return x


def side_by_side(x, count):
    firsts = [sigmoid(x) for _ in range(count // 2)]
    return [*map(sigmoid, firsts)]


@pytest.mark.parametrize("wrapper", [chained, side_by_side])
def test_ten_times_the_launches_take_ten_times_the_python_calls(driver, wrapper):
    def calls_to_trace(count):
        return python_calls(lambda: cl.jit(lambda x: wrapper(x, count))(empty(64)))

    _, hundred, thousand = map(calls_to_trace, (2, 100, 1000))
    assert thousand < 11 * hundred
    assert len(driver.launches) == 1102


@pytest.mark.parametrize(
    "argument", [int, float, str, lambda n: frozenset([n]), lambda n: {str(n): 0}]
)
def test_trace_does_the_same_work_however_many_plans_there_are(driver, argument):
    jitted = cl.jit(lambda value: len(repr(value)))
    work = [python_calls(lambda n=n: jitted(argument(n))) for n in range(60)]
    assert jitted.trace_count == 60
    assert min(work[-5:]) < 1.02 * min(work[10:15])


def test_miss_is_explained_by_the_plan_that_came_closest(driver, caplog):
    jitted = cl.jit(lambda mode, n: (hash(n) if n > 5 else 0, mode))
    for args in [("a", 9), ("b", 1), ("b", 7), ("c", 1), ("b", 8)]:
        with caplog.at_level("INFO", "cubin_launcher"):
            assert jitted(*args) == (args[1] if args[1] > 5 else 0, args[0])
    assert "mode was 'a' and is now 'c'" in caplog.messages[-2]
    assert "n == 7, from" in caplog.messages[-1]


def test_new_variant_is_the_only_one_that_is_encoded(driver, monkeypatch):
    encoded, encode = [], encoding._Encoder._launch
    monkeypatch.setattr(
        encoding._Encoder, "_launch", lambda *args: encoded.append(args[1]) or encode(*args)
    )
    kernel, x = cl.triton_kernel(increment), empty(8)
    for block in (8, 16, 32, 8, 16, 32):
        kernel[(1,)](x, 8, block)
    codes = [sent.code for sent in driver.launches]
    assert len(encoded) == len(set(codes)) == 3 and codes[:3] == codes[3:]


def test_loop_over_rows_pays_only_for_those_before_the_limit(driver, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 20)

    def refused(rows):
        with pytest.raises(cl.TraceError, match="at most 20 steps"):
            cl.jit(lambda x: [increment[(1,)](row, 8, 8) for row in x], strict=True)(empty(rows, 8))

    _, few, many = (python_calls(lambda n=n: refused(n)) for n in (21, 21, 5000))
    assert many < 1.1 * few


def test_ten_times_the_tensors_take_ten_times_the_python_calls(driver):
    def work(count):
        tensors = [empty(2) for _ in range(count)]
        return python_calls(lambda: cl.jit(lambda xs: [x.new_empty(len(x)) for x in xs])(tensors))

    _, fifty, five_hundred = map(work, (2, 50, 500))
    assert five_hundred < 10.5 * fifty
