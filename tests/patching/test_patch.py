"""cl.patch: what it finds, what it leaves as it was, and that it never makes a program fail."""

import copy
import importlib
import inspect
import pickle
import re
import sys
import time
import types

import gradient_cases
import pytest
import torch
from fake_driver.tensors import empty, plain_tensors_on_gpu
from frames import python_frames_of
from patched_package import write_package
from routes import foreign

import cubin_launcher as cl
from cubin_launcher import limits
from cubin_launcher.callables import jit_plans
from cubin_launcher.tracing import tracer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def name(driver, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return write_package(tmp_path)


@pytest.fixture
def package(name):
    with plain_tensors_on_gpu():
        yield importlib.import_module(name)


def rows_of(patch):
    """By the last parts of each name: the calls, those in Python, the traces and the real calls."""
    found = re.findall(r"(?m)^(\S+)((?: +[\d,]+){4})$", patch.report())
    return {re.sub(r"^kernels\d+\.\w+\.", "", n): (*map(int, c.split()),) for n, c in found}


def sent(driver):
    return [tuple(launch.unpack("Qqd")[1:]) for launch in driver.launches]


def test_launchers_are_found_wherever_they_are_held(driver, package):
    table, ops, x = {"launch": package.launch}, package.ops, torch.ones(2)
    with cl.patch(package.__name__) as patch:
        assert patch.report().startswith("0 of 0 calls") and not driver.launches
        for _ in range(3):
            table["launch"](x, 1, 2.0, "rest", flag=True, x="more"), ops.no_kernel(x)
            package.decorated(x), ops.from_a_table(x), ops.Layer()(x)
        assert sent(driver) == [(4, 2.0), (1, 0.0), (2, 0.0), (3, 0.0), (4, 0.0)] * 3
        assert python_frames_of(lambda: package.launch(x)) == ["launch"]  # It only forwards.
    package.launch(x)
    assert rows_of(patch) == {
        "launch": (7, 0, 2, 0),
        "decorated": (3, 0, 1, 0),
        "nameless.<locals>.<lambda>": (3, 0, 1, 0),
        "Layer.forward": (3, 0, 1, 0),
    }
    assert patch.report().endswith("16 of 16 calls were native. Patched but not called: 3.")


def test_functions_train_natively_through_names_that_were_imported_earlier(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "user", user := types.ModuleType("user"))
    user.exp = plain = package.fast_exp
    x = torch.randn(3, requires_grad=True)
    expected = torch.autograd.grad(plain(x), x, x)[0]
    with cl.patch(package.__name__) as patch:
        for apply in (user.exp, package.fast_exp, package.Exp.apply):
            assert torch.equal(torch.autograd.grad(apply(x), x, x)[0], expected)
        assert python_frames_of(lambda: user.exp(x)) == []
    assert rows_of(patch) == {
        "Exp.apply": (4, 0, 1, 4),
        "Exp.forward": (4, 0, 1, 4),
        "Exp.backward": (3, 0, 1, 6),
    }
    assert "apply" not in vars(package.Exp) and "forward" in python_frames_of(lambda: user.exp(x))


@pytest.mark.parametrize(
    ("reduce", "real_calls"),
    [(torch.sum, 2), (torch.mean, 2), (lambda x: x.long().sum(), 0), (lambda x: x[:1].sum(), 0)],
)
def test_floats_are_added_by_torch_itself(package, reduce, real_calls):
    x = torch.arange(8.0)
    with cl.patch(package.__name__) as patch:
        results = [package.counted(x, reduce) for _ in range(2)]
    assert rows_of(patch)["counted"][1::2] == (0, real_calls)
    assert not real_calls or results == [reduce(x)] * 2


def test_global_that_holds_another_apply_keeps_it(package, monkeypatch):
    ops, x = package.ops, torch.zeros(1)
    original = ops.Exp.apply
    ops.Exp.apply = classmethod(lambda cls, x: ops.original(x).neg_())
    ops.original, ops.wrapped = original, ops.Exp.apply
    with cl.patch(package.__name__):
        assert ops.original is original and ops.wrapped.__func__ is ops.Exp.apply.__func__
        monkeypatch.setattr(ops.Exp, "apply", None)
    assert ops.original is original and ops.wrapped(x).item() == -1


def test_subclass_still_inherits_the_apply_of_a_later_base(package):
    class Negating(torch.autograd.Function):
        @classmethod
        def apply(cls, x):
            return super().apply(x).neg_()

    with cl.patch(package.__name__):
        mixed = type(Negating)("Mixed", (package.Exp, Negating), {})
        assert mixed.apply(torch.zeros(1)).item() == -1


def test_failed_self_test_leads_to_plain_python(package, monkeypatch):
    def fail():
        raise cl.Error("a hook does not fire")

    monkeypatch.setattr(tracer, "check_hooks", fail)
    with cl.patch(package.__name__) as patch:
        assert package.fast_exp(torch.zeros(1)).item() == 1
    assert "a hook does not fire" in patch.report()


def test_modules_that_are_imported_later_are_covered_until_undo(name):
    with cl.patch(name) as patch, plain_tensors_on_gpu():
        assert name not in sys.modules
        later, x = importlib.import_module(f"{name}.later"), torch.ones(2)
        later.late(x)
        assert torch.equal(later.fast_sin(x), x.sin()) and later.LOADER == "SourceFileLoader"
        assert rows_of(patch).keys() == {"late", "Sin.apply"}
        kept = later.Sin.apply
    assert "forward" in python_frames_of(lambda: kept(x))
    assert not any("patching" in type(finder).__module__ for finder in sys.meta_path)


def test_patches_nest_and_share_plans(package):
    x, code = torch.ones(2), package.launch.__code__
    with cl.patch(package.__name__) as outer:
        with cl.patch(f"{package.__name__}.ops") as inner:
            package.launch(x)
        inner.undo(), package.launch(x)
    assert package.launch.__code__ is code
    with cl.patch(package.__name__) as again:
        package.launch(x)
    counts = [rows_of(patch)["launch"] for patch in (inner, outer, again)]
    assert counts == [(1, 0, 1, 0), (2, 0, 1, 0), (1, 0, 0, 0)]


def test_patched_objects_look_and_pickle_as_before(package):
    def looks():
        return [(inspect.signature(f), inspect.getsource(f), f.__doc__) for f in held[:2]]

    held = [package.launch, package.ops.Layer.forward, package.Exp.apply, package.ops.Layer()]
    before, pickled = looks(), pickle.dumps(held)
    with cl.patch(package.__name__):
        held[2] = package.Exp.apply
        assert looks() == before and b"cubin" not in pickle.dumps(held)
        for copied in (
            pickle.loads(pickled),
            pickle.loads(pickle.dumps(held)),
            copy.deepcopy(held),
        ):
            assert copied[:3] == held[:3]
        with pytest.raises(TypeError, match=r"launch\(\) missing 1 required positional .* 'x'"):
            package.launch()


def test_jit_function_traces_through_a_patched_one(driver, package):
    jitted = cl.jit(lambda x: (package.launch(x), package.fast_exp(x)))
    with cl.patch(package.__name__) as patch:
        assert all(jitted(torch.zeros(1))[1].item() == 1 for _ in range(2))
    assert len(driver.launches) == 2 and not rows_of(patch)


def test_torch_compile_sees_the_original(package):
    def model(x):
        return (
            package.fast_exp(x),
            package.Exp.apply(x),
            package.ops.Layer.__mro__[1]()(x),
            inner(x),
        )

    ops, graphs, x = package.ops, [], torch.randn(3, requires_grad=True)
    exec("def inner(x):\n return note[1, 1](x, 0, 0.0) if x.numel() == 7 else x.sin()", vars(ops))
    inner = ops.inner
    expected = model(x)
    with cl.patch(package.__name__) as patch:
        compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        assert all(map(torch.equal, compiled(x), expected))
    assert len(graphs) == 1 and not rows_of(patch)


def test_untraceable_function_runs_in_python_and_the_report_names_its_line(package):
    with cl.patch(package.__name__) as patch:
        assert [package.unusual(torch.zeros(1))[0].item() for _ in range(3)] == [1, 1, 1]
    assert rows_of(patch)["unusual"][:2] == (3, 2)  # The first call had begun natively.
    assert re.search(r"\n    .*plain Python: .*ops.py:\d+: the time", patch.report())


def test_function_that_keeps_retracing_runs_in_python(driver, package):
    with cl.patch(package.__name__) as patch:
        for n in range(1, 60):
            assert package.counted(torch.ones(n), lambda x: len(str(len(x)))) == len(str(n))
    calls, plain, traces, _ = rows_of(patch)["counted"]
    assert [n for n, _ in sent(driver)] == [*range(1, 60)]
    assert calls == plain + traces and traces <= limits.MAX_RETRACES + 2
    assert "it keeps being traced: " in patch.report()


def test_long_function_is_not_traced_again_and_again(package, monkeypatch):
    def chunked(x):
        return torch.cat([x[i : i + 1].exp() for i in range(0, len(x), 1)]).tolist()

    monkeypatch.setattr(limits, "MAX_PATCHED_PLANS", 10)
    with cl.patch(package.__name__) as patch:
        assert all(package.counted(torch.zeros(n), chunked) == [1] * n for n in (12, 13, 14))
    assert rows_of(patch)["counted"][:3] == (3, 2, 1) and "plans, and needs more" in patch.report()


@pytest.mark.parametrize("has_begun", [False, True])
def test_wrappers_own_error_is_raised_once_and_changes_nothing(driver, package, has_begun):
    def fail(x):
        x.exp_() if has_begun else None
        raise KeyError("own")

    with cl.patch(package.__name__) as patch:
        with pytest.raises(KeyError, match="own"):
            package.counted(x := torch.zeros(1), fail)
        package.counted(x)
    assert x.item() == has_begun and [n for n, _ in sent(driver)] == [1, 2]
    assert "no plan serves" not in patch.report() and rows_of(patch)["counted"][1] <= 1


@pytest.mark.parametrize(("stage", "has_stages"), [(0, False), (0, True), (1, True), (3, True)])
def test_fault_of_our_own_loses_and_repeats_nothing(
    driver, package, monkeypatch, stage, has_stages
):
    action = has_stages and (lambda x: (x.exp_(), x.cos_())[0].item())

    def failing(plans, position, *rest):
        if plans.name.endswith("counted") and position == stage:
            raise cl.CompileError("no luck")
        return original(plans, position, *rest)

    original = jit_plans.JitPlans._with_variants
    monkeypatch.setattr(jit_plans.JitPlans, "_with_variants", failing)
    with cl.patch(package.__name__) as patch:
        results = [package.counted(torch.zeros(1), action) for _ in range(3)]
    assert results == [action and action(torch.zeros(1))] * 3
    assert [n for n, _ in sent(driver)] == [1, 2, 3]
    assert "CompileError: no luck" in patch.report()


def test_arguments_that_jit_refuses_reach_the_plain_function(driver, name):
    package, deep = importlib.import_module(name), ()
    for _ in range(sys.getrecursionlimit() * 20):
        deep = (deep,)
    with cl.patch(name) as patch:
        assert package.unusual(torch.zeros(1))[0].item() == 1  # On the CPU.
        package.launch(foreign(2))
        with cl.stream(0):
            package.launch(empty(2))
        package.launch(empty(2), rest=deep)
        package.launch(empty(2))
        package.launch(empty(2), other=empty(2, device=1))
        package.launch(empty(2), large=2**70)
    assert rows_of(patch) == {"unusual": (1, 1, 0, 0), "launch": (6, 5, 1, 0)}
    assert len(driver.launches) == 6 and "must be on cuda:0" in patch.report()


def test_program_runs_without_a_compiler(run_python, tmp_path):
    script = """
        import torch, cubin_launcher as cl
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
        with cl.patch("__main__") as patch:
            print(Twice.apply(torch.ones(1)).item(), patch.report())
    """
    printed = run_python(script, CXX="no-such-compiler", CUBIN_LAUNCHER_BUILD_DIR=str(tmp_path))
    assert printed.startswith("2.0 Every call runs as plain Python: building the shim needs")


@pytest.mark.parametrize("case", gradient_cases.CASES, ids=lambda case: case.__name__)
def test_training_is_as_in_eager(driver, case):
    with plain_tensors_on_gpu():
        expected = gradient_cases.outcomes_of(case, lambda plain: plain, "cpu")
        with cl.patch("gradient_cases"):
            assert gradient_cases.outcomes_of(case, lambda plain: plain, "cpu") == expected


@pytest.mark.parametrize(
    ("names", "kind", "text"),
    [
        ((), TypeError, "expected at least one name"),
        ((time,), TypeError, "got module; pass each name as a string"),
        ((["json"],), TypeError, "got list"),
        (("liger-kernel",), ValueError, "can be imported, got 'liger-kernel'; install it"),
        (("gradient_cases", "absent.part"), ValueError, "got 'absent.part'"),
        (("",), ValueError, "got ''"),
        (("torch.nn",), ValueError, "which tracing itself relies on"),
    ],
)
def test_bad_name_is_refused_with_nothing_patched(names, kind, text):
    with pytest.raises(kind, match=rf"patch\(\): .*{text}"):
        cl.patch(*names)
    assert "apply" not in vars(gradient_cases.Product)
