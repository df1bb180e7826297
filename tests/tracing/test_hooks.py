"""The tracer's hooks fire in hot code and under other tools, or tracing is refused."""

import bdb
import contextlib
import cProfile
import functools
import math
import sys
import sysconfig
import types

import pytest
from fake_driver.tensors import empty

import cubin_launcher as cl
from cubin_launcher.compat import torch_compiler
from cubin_launcher.outside import observer
from cubin_launcher.shim import loader
from cubin_launcher.tracing import self_test
from cubin_launcher.tracing.hooks import kernel_hooks, python_hooks, shortcuts, torch_hooks

needs_shortcuts = pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 has no shortcuts")


def missed():
    with pytest.raises(cl.Error, match=r"cannot trace with Python 3.*; upgrade") as caught:
        self_test.check_hooks.__wrapped__()
    return str(caught.value).split("its hooks miss ")[1].split(";")[0].split(", ")


def test_self_test_passes_with_no_call_of_the_driver(driver):
    self_test.check_hooks.__wrapped__()
    assert driver.count() == 0


@pytest.mark.parametrize(
    "builtin", [float, int, len, type, min, max, math.sqrt, math.log, math.pow, math.fabs]
)
def test_self_test_names_a_built_in_that_is_not_redirected(monkeypatch, builtin):
    monkeypatch.delitem(python_hooks.REDIRECTS, builtin)
    assert f"{builtin.__name__}()" in [name.removeprefix("math.") for name in missed()]


@pytest.mark.parametrize(
    ("switch", "name"),
    [("redirect_instances", "functools.lru_cache"), ("redirect_method", "autograd.Function.apply")],
)
def test_self_test_names_a_redirect_that_does_nothing(monkeypatch, switch, name):
    monkeypatch.setattr(loader.native(), switch, lambda *_: None)
    assert missed() == [name]


def test_self_test_names_hooks_of_torch_and_triton_that_do_not_fire(monkeypatch):
    monkeypatch.setattr(torch_hooks, "redirects", dict)
    monkeypatch.setattr(kernel_hooks, "HOOKS", [])
    expected = {"torch.is_grad_enabled()", "torch.Size()", "tl.constexpr"}
    assert expected | {"Triton's launches", "Triton's autotuner"} <= set(missed())


@needs_shortcuts
def test_interpreter_that_takes_shortcuts_anyway_is_refused_before_any_trace(monkeypatch, driver):
    monkeypatch.setattr(shortcuts, "without_call_shortcuts", contextlib.nullcontext)
    monkeypatch.setattr(observer, "observing", contextlib.nullcontext)  # It stops them too.
    self_test.check_hooks.cache_clear()
    with pytest.raises(cl.Error, match=r"miss len\(\), type\(\), .*math.sqrt\(\)"):
        cl.jit(lambda x: pytest.fail("traced"))(empty(1))


def test_torch_from_which_nothing_can_be_hidden_is_refused(monkeypatch, driver):
    monkeypatch.setattr(torch_compiler, "hidden_from_dynamo", lambda function: function)
    torch_compiler.check_hiding.cache_clear()
    with pytest.raises(cl.Error, match="cannot hide its own code from torch.compile in torch 2"):
        cl.cuda_kernel("__global__ void k() {}", "k")[1, 1]()


def test_python_without_the_gil_is_refused_before_the_shim_is_built(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get)
    monkeypatch.setattr(loader, "_module", None)
    monkeypatch.setattr(loader.build, "shim_path", lambda: pytest.fail("built"))
    with pytest.raises(cl.Error, match="needs a Python with the GIL.*free-threaded"):
        loader.native()


def busy(x, n):
    total = 0.0
    for _ in range(100):
        total += (type(n) is int) + len(x) + math.sqrt(n) + float(min(n, 9)) + int(n / 2)
    return total


def under_cprofile(call):
    return cProfile.Profile().runcall(call)


def under_line_tracer(call):
    def trace(*_):
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        return call()
    finally:
        kept = sys.gettrace()
        sys.settrace(outer)
        assert kept is trace


def under_monitoring_that_disables_itself(call):
    """As coverage does from Python 3.12 on."""
    if sys.version_info < (3, 12):
        pytest.skip("no sys.monitoring")
    monitoring, tool = sys.monitoring, 4
    monitoring.use_tool_id(tool, "test")
    for event in (monitoring.events.LINE, monitoring.events.CALL):
        monitoring.register_callback(tool, event, lambda *_: monitoring.DISABLE)
    monitoring.set_events(tool, monitoring.events.LINE | monitoring.events.CALL)
    try:
        return call()
    finally:
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)


def at_debuggers_prompt(call, **options):
    if options and sys.version_info < (3, 14):
        pytest.skip("bdb has one backend")
    stops, results = [], []

    class Stepper(bdb.Bdb):
        def user_line(self, frame):
            stops.append(frame.f_code.co_name)
            if len(stops) == 1:
                results.append(call())

    def two_lines():
        results.reverse()
        results.reverse()

    Stepper(**options).runcall(two_lines)
    assert stops == ["two_lines"] * 2
    return results[0]


@pytest.mark.parametrize(
    "run",
    [
        lambda call: call(),
        under_cprofile,
        under_line_tracer,
        under_monitoring_that_disables_itself,
        at_debuggers_prompt,
        functools.partial(at_debuggers_prompt, backend="monitoring"),
        lambda call: under_cprofile(lambda: at_debuggers_prompt(call)),
    ],
)
def test_hot_wrapper_is_traced_alike_under_profilers_and_debuggers(driver, run):
    wrapper = types.FunctionType(busy.__code__.replace(), globals())
    expected = [wrapper(range(n), n) for n in (4, 7, 30)]
    jitted, profiler = cl.jit(wrapper), sys.getprofile()
    first = run(lambda: jitted(empty(4), 4))
    assert [first, jitted(empty(7), 7), jitted(empty(30), 30)] == expected
    assert jitted.trace_count == 1 and sys.getprofile() is profiler


@needs_shortcuts
def test_wrapper_that_stops_the_profiler_is_refused(driver):
    with pytest.raises(cl.TraceError, match="profiler was stopped during the trace"):
        cl.jit(lambda x, n: sys.setprofile(None) or busy(x, n))(empty(4), 4)
