"""CUBIN_LAUNCHER_JIT. Built-in steps compute nothing here, which makes them wrong on purpose."""

import random
import types

import gradient_cases
import numpy
import pytest
import torch
from fake_driver.tensors import plain_tensors_on_gpu
from frames import python_frames_of
from sample_kernels import note

import cubin_launcher as cl
from cubin_launcher.callables import verification

CALLS = 0


@pytest.fixture(autouse=True)
def verifying(driver, monkeypatch):
    monkeypatch.setenv("CUBIN_LAUNCHER_JIT", "verify")
    with plain_tensors_on_gpu():
        yield


def test_off_runs_the_plain_wrapper(monkeypatch):
    monkeypatch.setenv("CUBIN_LAUNCHER_JIT", " OFF\n")
    layer, function = cl.jit(torch.nn.Linear(2, 2)), cl.jit(lambda x: x * 2, strict=True)
    assert function(torch.ones(1)).item() == 2 and function.trace_count == 0
    assert "forward" in python_frames_of(lambda: layer(torch.ones(2)))
    assert "CUBIN_LAUNCHER_JIT=off was set when it was made" in layer.explain()
    with cl.patch("gradient_cases") as patch:
        assert "apply" not in vars(gradient_cases.Product)
    assert patch.report() == "Every call runs as plain Python: CUBIN_LAUNCHER_JIT=off"


@pytest.mark.parametrize("make", [lambda: cl.jit(len), lambda: cl.patch("gradient_cases")])
def test_other_value_is_refused(monkeypatch, make):
    monkeypatch.setenv("CUBIN_LAUNCHER_JIT", "0")
    with pytest.raises(
        ValueError, match="CUBIN_LAUNCHER_JIT must be one of on, off, verify, got '0'"
    ):
        make()


@pytest.mark.parametrize(
    ("wrapper", "text"),
    [
        (
            lambda x: (x.exp(), x * 2),
            r"result\[1\] differs from plain Python's in 2 of 3 elements, by up to 4: "
            r"at \[2\] it is 0 and not 4",
        ),
        (lambda x: x.add_(1) is None, "argument 0 differs .* in 3 of 3"),
        (lambda x: setattr(x, "next", x + 1), "argument 0.next differs"),
        (lambda x: types.SimpleNamespace(y=x + 1), "result.y differs"),
        (lambda x: torch.hstack([x + 1, x.new_tensor([-3e38])]), "result differs .* in 3 of 4"),
        (lambda x: x.long(), "result differs .* in 2 of 3"),
        (lambda x: int((x + 1).max()), "result is 0, and in plain Python 3"),
        (lambda x: (x + 1).nonzero(), r"result is a torch.int64 tensor of shape \(0, 1\)"),
        (lambda x: 1 / (int((x + 1).max()) - 3), "the plain wrapper raises ZeroDivisionError"),
    ],
)
def test_first_difference_is_named_with_its_size(wrapper, text):
    with pytest.raises(cl.Error, match=rf"<lambda>\(\): {text}"):
        cl.jit(wrapper)(torch.arange(3.0))


@pytest.mark.parametrize("faulty", ["forward", "backward"])
def test_fault_in_a_node_names_its_method(faulty):
    class Faulty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x + 1 if faulty == "forward" else x)
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    what = "saved tensor 0" if faulty == "forward" else "result"
    with pytest.raises(cl.Error, match=rf"Faulty.{faulty}\(\): {what} differs"):
        cl.jit(Faulty.apply)(torch.ones(2, requires_grad=True)).sum().backward()


def test_backward_changes_what_was_saved_once():
    class Reusing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos(), x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            slope, x = ctx.saved_tensors
            x.total.addcmul_(grad, grad)
            return slope.addcmul_(grad, grad)

    x = torch.zeros(2, requires_grad=True)
    x.total = torch.zeros(2)
    cl.jit(Reusing.apply)(x).backward(torch.ones(2))
    assert (x.grad.tolist(), x.total.tolist()) == ([2.0, 2.0], [1.0, 1.0])


def test_state_changes_once_and_draws_are_eagers():
    def run(jit):
        def wrapper(x):
            global CALLS
            CALLS += 1
            state.cache = x.exp_() if state.cache is None else torch.hstack([state.cache, x])
            state.seen.append(CALLS), table.cos_(), x.unsqueeze_(0)
            return norm(torch.randn(3, 2)), torch.rand(1, generator=generator), random.random()

        globals()["CALLS"], _, _ = 0, torch.manual_seed(0), random.seed(0)
        state, table = types.SimpleNamespace(cache=None, seen=[]), torch.zeros(2)
        norm, generator = torch.nn.BatchNorm1d(2, affine=False), torch.Generator().manual_seed(1)
        norm.num_batches_tracked = None  # Adding to it would be a built-in step.
        function, given = jit(wrapper), [torch.zeros(2) for _ in range(2)]
        results = function(given[0]), state.cache.squeeze_(0), function(given[1])
        return repr((results, state, table, norm.running_mean, [(x, x._version) for x in given]))

    assert run(cl.jit) == run(lambda plain: plain)


def test_unwritten_memory_and_noise_are_allowed_for(driver):
    def wrapper(x):
        y, counts = torch.empty_like(x), x.new_empty(3, dtype=torch.int32)
        note[1, 1](y, 0, 0.0)
        torch.exp(x[:1], out=y[:1])
        return y, y.cumsum(0), counts, shaken(x)

    shaken = cl.untraced(lambda x: x + (0, 1e-3, -2e-3)[len(driver.launches) - 1])
    cl.jit(wrapper)(torch.ones(3))
    assert len(driver.launches) == 3


@pytest.mark.parametrize(
    ("ours", "is_wrong"),
    [
        ([1, 7, "inf"], False),
        ([1, "nan", "inf"], False),
        ([1.1, 0, "inf"], True),
        (["nan", 0, "inf"], True),
        ([1, 0, 1e30], True),
    ],
)
def test_only_unwritten_elements_may_hold_anything(ours, is_wrong):
    rows = ours, [1, 0, "inf"], [1, "nan", "inf"]
    tensors = (verification._Seen("", torch.tensor([*map(float, row)])) for row in rows)
    assert (verification._difference(*tensors) is not None) == is_wrong


@pytest.mark.parametrize("case", gradient_cases.CASES, ids=lambda case: case.__name__)
def test_training_is_as_in_eager(case):
    if case in gradient_cases.FREEING:
        pytest.skip("verifying may hold a tensor until a collection")
    if case is gradient_cases.checkpoints:
        pytest.skip("torch's checkpoint saves the device, which here is a GPU only to a trace")
    outcomes = (gradient_cases.outcomes_of(case, jit, "cpu") for jit in (cl.jit, lambda f: f))
    assert next(outcomes) == next(outcomes)


def test_optimizer_steps_once():
    (weight := torch.ones(1, requires_grad=True)).grad = torch.ones(1)
    optimizer, step = torch.optim.SGD([weight], 0.25), cl.untraced(lambda it: it.step())
    with torch.no_grad():
        cl.jit(lambda x, optimizer: step(optimizer))(torch.ones(1), optimizer)
    assert weight.item() == 0.75


@pytest.mark.parametrize(
    ("make", "use", "reason"),
    [
        (lambda: iter([1, 2]), next, "argument 1 is a list_iterator"),
        (lambda: torch.ones(1).to_sparse(), len, "argument 1 is a tensor with no plain storage"),
        (
            lambda: torch.ones(1, requires_grad=True).exp(),
            torch.Tensor.backward,
            "it calls .*backward",
        ),
    ],
)
def test_call_that_cannot_be_undone_is_made_once_with_a_warning(make, use, reason):
    given = make()
    with torch.no_grad(), pytest.warns(UserWarning, match=f"not verified, because {reason}"):
        assert cl.jit(lambda x, value: use(value))(torch.ones(1), given) in (1, None)


def test_read_only_memory_is_not_written(tmp_path):
    numpy.save(tmp_path / "table.npy", numpy.zeros(4, "float32"))
    with pytest.warns(UserWarning, match="not writable"):
        table = torch.from_numpy(numpy.load(tmp_path / "table.npy", mmap_mode="r"))
    assert cl.jit(lambda x: x.exp())(table).tolist() == [1] * 4


def test_patched_functions_are_verified(driver):
    x = torch.ones(2)
    with cl.patch("gradient_cases") as patch:
        gradient_cases.product(x, x, "cpu")
    assert len(driver.launches) == 3 and "1 of 1 calls were native" in patch.report()
