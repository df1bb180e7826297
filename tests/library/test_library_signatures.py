"""Strides, optional tensors, sums and products of Dims, and choices."""

import enum
import itertools
import pickle
import random
import re
import subprocess
import sys
from typing import Literal

import pytest
import torch
import tvm_ffi
from fake_driver.tensors import empty, plain_tensors_on_gpu
from libraries import build_in_this_process, command_line, library_of, manifest_in, vector
from sample_kernels import note, scaled
from signatures import BIAS, STRIDED, Level, Mode, library_of_choices, rows, sent, step

import cubin_launcher as cl

batch, heads = cl.Dim("batch", min=0, max=9), cl.Dim("heads", max=4)
width = cl.Dim("width", min=8, max=32, multiple_of=8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return build_in_this_process(library_of_choices(), tmp_path_factory.mktemp("signatures"))


def strided(count=5, stride=48):
    return empty(count, stride)[:, :32]


def test_each_combination_reaches_the_wrapper_as_it_was_declared(driver, path):
    ops = cl.load(path)
    for causal, kind, mode, bias in itertools.product(
        (False, True), ("sum", "mean"), Mode, (None, empty(32))
    ):
        assert ops.f(strided(), causal, kind, mode, bias).shape == (5 + causal,)
        digits = f"{causal:d}{kind == 'mean':d}{mode is Mode.SAFE:d}{bias is not None:d}"
        assert sent(driver) == (48, int(digits))


@pytest.mark.parametrize("open_library", [cl.load, lambda path: tvm_ffi.load_module(str(path))])
def test_member_is_also_its_name_or_value_and_the_last_tensor_may_be_left_out(
    driver, path, open_library
):
    ops, x = open_library(path), strided()
    for mode, digits in [("SAFE", 1010), (7, 1010), ("FAST", 1000), ("quick", 1000)]:
        ops.f(x, 1, "sum", mode)
        assert sent(driver) == (48, digits)
    assert [*map(tuple, ops.f_resolve((5, 32), True, "sum", "FAST")["shapes"])] == [(6,)]


def test_keywords_and_the_into_form(driver, path):
    ops = cl.load(path)
    ops.f(strided(), mode=Mode.FAST, kind="mean", causal=False)
    assert sent(driver) == (48, 100)
    ops.f_into(strided(), True, "sum", Mode.FAST, None, empty(6), empty(1024))
    assert sent(driver) == (48, 1000)


def test_result_may_not_lie_between_the_rows_of_a_strided_input(driver, path):
    memory = empty(8, 256)
    with pytest.raises(ValueError, match="result 0 must have memory of its own"):
        cl.load(path).f_into(memory[:, :32], False, "sum", "FAST", None, memory[6, :8], empty(1024))


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({1: 2}, ValueError, "'causal' must be one of False, True, got 2"),
        ({2: "max"}, ValueError, "'kind' must be one of 'sum', 'mean', got the text 'max'"),
        ({3: Level.LOW}, ValueError, "'mode' must be one of Mode.FAST, Mode.SAFE, got 3"),
        ({4: 0.5}, TypeError, "'bias' must be a tensor or None, got the float 0.5"),
        ({4: empty(31)}, ValueError, "'bias' must have size 32"),
        ({0: None}, TypeError, "'x' must be a tensor, got None"),
        ({0: strided(5, 40)}, ValueError, r"step as the stride of axis 0.*strides \[40, 1\]"),
        ({0: strided(5, 512)}, ValueError, "step as the stride of axis 0, which could be 256"),
        ({0: empty(5, 64)[:, ::2]}, ValueError, "'x' must have 1 as the stride of axis 1, got"),
    ],
)
def test_call_that_does_not_fit_is_told_what_does(driver, path, changed, error, message):
    arguments = dict(enumerate([strided(), True, "mean", Mode.SAFE, None])) | changed
    with pytest.raises(error, match=message) as raised:
        cl.load(path).f(*arguments.values())
    assert str(raised.value).split("The library accepts:\n")[1:] == [
        "  f(x: float32[rows, 32] with strides [step, 1], causal: bool, kind: Literal['sum', "
        "'mean'], mode: Literal[Mode.FAST, Mode.SAFE], bias: float32[32] or None), rows from 1 to "
        "64, step from 32 to 256 in steps of 16"
    ]
    assert not driver.launches


def test_stride_that_no_address_depends_on_may_be_anything(driver, build_here):
    def wrapper(first, second):
        note[1, 1](second, second.stride(0), first.stride(0))

    other = cl.TensorSpec((batch, 32), "float32", strides=(step, 1))
    ops = build_here(library_of(wrapper, STRIDED, other))
    for first, second, stride in [
        (strided(1, 999), strided(3, 64), 64),
        (strided(2, 80), strided(1, 999), 80),
        (strided(2, 80), strided(0, 999), 80),
        (strided(1, 48), strided(1, 48), 48),
        (strided(1, 999), strided(1, 33), 32),
    ]:
        ops.f(first, second)
        assert sent(driver) == (stride, stride)
    with pytest.raises(ValueError, match="'second' must have step .* could be 80"):
        ops.f(strided(2, 80), strided(2, 64))


def test_sums_and_products_accept_exactly_the_calls_that_some_values_of_the_dims_give(
    driver, build_here
):
    def wrapper(starts, x, count, y):
        note[1, 1](x, len(starts) * 1000 + x.shape[1] // count, len(y))
        return x.new_empty(len(starts) - 1, count, x.shape[1] // count)

    def sizes(batch, heads, width):
        return batch + 1, 2 * batch, heads * width, heads, 100 - (heads + 2) * batch - width

    a, b, c, d, e = sizes(batch, heads, width)
    matrix = cl.TensorSpec((b, c), "float32")
    ops = build_here(library_of(wrapper, vector(a), matrix, d, vector(e)))
    valid = sorted(itertools.starmap(sizes, itertools.product(range(10), (1, 2, 3, 4), (8, 32))))
    allowed = {*itertools.starmap(sizes, itertools.product(*map(values_of, (batch, heads, width))))}
    rng = random.Random(0)
    for call in valid * 4:
        a, b, c, d, e = call = tuple(max(n + rng.choice([0] * 12 + [-1, 1, 8]), 0) for n in call)
        if call in allowed:
            assert ops.f(empty(a), empty(b, c), d, empty(e)).shape == (a - 1, d, c // d)
            assert sent(driver) == (a * 1000 + c // d, e)
        else:
            with pytest.raises(ValueError, match="must have"):
                ops.f(empty(a), empty(b, c), d, empty(e))
    assert len(valid) < len(driver.launches) < 3 * len(valid)


def values_of(dim):
    return range(dim.min, dim.max + 1, dim.multiple_of)


def test_triton_is_specialised_on_a_stride_as_its_jit_would(driver, build_here):
    any_step = cl.TensorSpec((rows, 32), "float32", strides=(cl.Dim("step", min=32, max=99), 1))
    ops = build_here(library_of(lambda x: scaled(x.contiguous()), any_step))
    for stride, launches in [(32, 1), (48, 2), (33, 2)]:
        before = len(driver.launches)
        ops.f(strided(5, stride))
        assert len(driver.launches) - before == launches


def test_literal_takes_none_integers_and_dtypes(driver, build_here):
    def wrapper(x, block, dtype, level):
        note[1, 1](x, block or -1, level.value)
        return x.new_empty(1, dtype=dtype)

    kinds = Literal[None, 16], Literal[torch.float16, torch.int8], Level
    ops = build_here(library_of(wrapper, vector(4), *kinds))
    for function in (ops.f, ops.f.ffi):
        assert str(function(empty(4), None, torch.int8, Level.HIGH).dtype).endswith("int8")
        assert sent(driver) == (-1, 5)
        assert str(function(empty(4), 16, "float16", 3).dtype).endswith("float16")
        assert sent(driver) == (16, 3)


def test_cases_may_return_different_numbers_of_tensors(driver, build_here):
    ops = build_here(library_of(lambda x, both: (x * 2, x * 3 if both else None), vector(4), bool))
    assert ops.f(empty(4), False)[1] is None and ops.f(empty(4), True)[1].shape == (4,)
    ops.f_into(empty(4), False, empty(4), None)
    with pytest.raises(TypeError, match="takes 5 arguments, got 4"):
        ops.f_into(empty(4), True, empty(4), None)


def test_combination_that_the_wrapper_refuses_is_named(build_here):
    def wrapper(x, causal, bias):
        assert causal or bias is not None

    with pytest.raises(AssertionError, match=r"f\(causal=False, bias=None\).*narrower Literals"):
        build_here(library_of(wrapper, vector(4), bool, BIAS))


Swapped = enum.Enum("Swapped", {"A": "B", "B": "A"})


@pytest.mark.parametrize(
    ("declare", "error", "message"),
    [
        (lambda: rows // 2, TypeError, "got a division; make the quotient a Dim"),
        (lambda: rows * 0.5, TypeError, "with an integer or a Dim"),
        (lambda: rows * 2**62, ValueError, r"rows \* 4611686018427387904 must fit in 64 bits"),
        (lambda: vector(rows - 2), ValueError, r"sizes must be from 0.*rows - 2"),
        (lambda: cl.TensorSpec((4,), "int8", strides=(-1,)), ValueError, "strides must be from 0"),
        (lambda: cl.TensorSpec((4,), "int8", strides=(4, 1)), ValueError, "each of the 1 sizes"),
        (lambda: cl.TensorSpec((4,), "int8", optional="no"), TypeError, "True or False"),
        (lambda: vector(heads * width), ValueError, r"heads and width only in heads \* width"),
        (lambda: vector(rows * rows), ValueError, "must tell the value of each Dim"),
        (lambda: [batch, vector(batch * width)], ValueError, "min of 1 if it is a factor"),
        (
            lambda: [cl.TensorSpec((heads,), "int8", optional=True), vector(heads * width)],
            ValueError,
            r"f\(x_0=None\): a call must tell",
        ),
        (lambda: Literal[0.5, 1.5], TypeError, "'x' must list None.*got 0.5"),
        (lambda: Literal[1, True], ValueError, "can tell apart, got 1 and True"),
        (lambda: Swapped, ValueError, "got Swapped.A and Swapped.B"),
        (lambda: enum.Enum("Empty", []), ValueError, "must have a value to choose"),
        (lambda: [bool] * 99, ValueError, "at most 256 combinations"),
        (lambda: str, TypeError, "a Literal for text"),
    ],
)
def test_bad_declaration_is_refused_at_once(declare, error, message):
    with pytest.raises(error, match=message):
        library_of(lambda x: None, declare())


def test_declarations_are_pickled_by_public_names():
    spec = cl.TensorSpec((2 * (rows + 1), 3), "int8", strides=(step - 1, 1), optional=True)
    assert pickle.loads(data := pickle.dumps(spec)) == spec and b"specs" not in data
    assert repr(spec.shape) == "(2 * (rows + 1), 3)"


def test_format_is_raised_only_for_what_the_first_one_cannot_say(path, build_here, tmp_path):
    build_here(library_of(scaled, vector(rows)))
    assert (manifest_in(tmp_path)["format"], manifest_in(path.parents[1])["format"]) == (1, 2)


def test_inspect_lists_each_case_under_one_signature(path):
    printed = command_line("inspect", path).stdout
    assert printed.count("f(x: float32[rows, 32] with strides [step, 1]") == 1
    assert "with causal=True, kind='sum', mode=Mode.SAFE, bias=None: returns Tensor" in printed


def test_type_checker_reads_the_stub(path, tmp_path):
    (tmp_path / "ops.pyi").write_text(path.with_name("ops.pyi").read_text())
    (tmp_path / "user.py").write_text(
        "import ops\n"
        "def use(o: ops.Library) -> None:\n"
        "    o.f(0, True, 'sum', 'FAST')\n"
        "    o.f(0, True, 'max', 'FAST', None)\n"
    )
    command = [sys.executable, "-m", "mypy", "--config-file=", "user.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"^(\S+): error", printed, re.MULTILINE) == ["user.py:4"], printed


def test_torch_operator_has_the_same_parameters(driver, path):
    op = cl.to_torch(cl.load(path).f, "signatures::f")
    assert op.__doc__.endswith(
        "(Tensor x, bool causal, str kind, str mode, Tensor? bias) -> Tensor"
    )
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)
    with plain_tensors_on_gpu():
        for function, count, stride in itertools.product((op, compiled), (5, 9, 1), (48, 64)):
            x = torch.empty(count, stride)[:, :32]
            assert function(x, True, "mean", Mode.SAFE).shape == (count + 1,)
            assert sent(driver) == (stride, 1110)
            assert function(x, False, "sum", mode=Mode.FAST, bias=x[0]).shape == (count,)
            assert sent(driver) == (stride, 1)


def test_compiled_graph_is_guarded_by_an_integer_choice(driver, build_here):
    ops = build_here(library_of(lambda x, n: x.new_empty(n), vector(4), Literal[2, 3, 5]))
    op = cl.to_torch(ops.f, "signatures::integers")
    compiled = torch.compile(lambda x, n: len(op(x, n)), backend="aot_eager", dynamic=True)
    with plain_tensors_on_gpu():
        assert [compiled(torch.empty(4), n) for n in (2, 3, 5, 2)] == [2, 3, 5, 2]
