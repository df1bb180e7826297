"""After freeze(), a call that would trace, compile or tune raises, and says what was new."""

import copy
import importlib
import threading

import pytest
import torch
import triton
from fake_driver.tensors import empty, plain_tensors_on_gpu
from frames import python_frames_of
from patched_package import write_package
from routes import foreign
from sample_kernels import block_configs, increment, note, scale, scaled

import cubin_launcher as cl

pytestmark = [pytest.mark.usefixtures("driver"), pytest.mark.filterwarnings("error::UserWarning")]


def frozen_after(wrapper, *args):
    function = cl.jit(wrapper)
    function(*args)
    function.freeze()
    return function


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (lambda: empty(32, dtype=torch.float16), "a trace of scaled, because x was float32 tensor"),
        (lambda: empty(33), r"scale to be compiled, because x.shape\[0\] % 16 == 0 no longer"),
        (lambda: empty(33)[1:], r"scale to be compiled, because x.data_ptr\(\) % 16 == 0 no"),
    ],
)
def test_a_new_call_raises_and_the_known_ones_go_on(driver, x, words):
    function = frozen_after(scaled, empty(32))
    for _ in range(2):
        with pytest.raises(
            cl.TraceError, match=rf"scaled\(\) is frozen, and this call needs {words}"
        ):
            function(x())
    known = empty(64)
    assert python_frames_of(lambda: function(known)) == []
    assert (function.trace_count, len(driver.launches)) == (1, 2)
    assert cl.jit(scaled)(x()) is not None  # No other function is frozen.


def test_an_object_that_has_become_a_plain_value_is_named():
    function = frozen_after(lambda x, option: option and None, empty(1), torch.float16)
    with pytest.raises(cl.TraceError, match=r"option was torch\.float16 and is now None, a bool"):
        function(empty(1), True)


def test_compile_stays_allowed_and_a_copy_is_not_frozen(driver):
    (function := cl.jit(scaled)).freeze()
    with pytest.raises(cl.TraceError, match="a trace of scaled, which has none yet"):
        function(empty(3))
    function.compile(None, empty(3))
    function(empty(3)), copy.copy(function)(empty(2, 2))
    assert len(driver.launches) == 2


def test_other_routes_are_frozen_too():
    function = frozen_after(scaled, empty(32))
    with pytest.raises(cl.TraceError, match="is frozen"):
        function.ffi(foreign(2, 2))
    with pytest.raises(cl.TraceError, match="is frozen"):
        cl.to_torch(function, "frozen_tests::scaled", example=(empty(2, 2),))


def test_modules_and_methods():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return scaled(x) if self.training else x

        @cl.jit
        def step(self, x):
            return scaled(x)

    class WithItsOwn(Layer):
        def freeze(self):
            return "its own"

    layer = frozen_after(Layer(), empty(4))
    with pytest.raises(cl.TraceError, match=r"Layer\(\) is frozen.*self\.training"):
        layer.eval()(empty(4))
    layer.step.freeze()
    with pytest.raises(cl.TraceError, match=r"step\(\) is frozen"):
        Layer().step(empty(4))
    assert cl.jit(WithItsOwn()).freeze() == "its own"
    with pytest.raises(cl.TraceError, match="is frozen"):
        frozen_after(WithItsOwn().__call__, empty(4))(empty(2, 2))


def test_a_later_stage_raises_through_the_wrapper(driver):
    lock, left = threading.Lock(), []

    def wrapper(x):
        with lock:
            try:
                note[1, 1](x, 1, 0.0)
                if x.median().item() > 0:
                    note[1, 1](x, 2, 0.0)
            finally:
                left.append(0)

    with plain_tensors_on_gpu():
        function = cl.jit(wrapper)
        for _ in range(4):
            function(torch.ones(2))
        function.freeze()
        traces = function.trace_count
        for _ in range(2):
            with pytest.raises(cl.TraceError, match="is frozen, and this call needs a trace"):
                function(-torch.ones(2))
            assert not lock.locked()
        function(torch.ones(2))
    assert [launch.unpack("Qqd")[1] for launch in driver.launches] == [1, 2] * 4 + [1, 1, 1, 2]
    assert (function.trace_count, len(left)) == (traces, 7)


def test_a_real_calls_own_error_is_kept():
    with plain_tensors_on_gpu():
        function = frozen_after(lambda a, b: scaled(a @ b), torch.ones(2, 2), torch.ones(2, 2))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            function(torch.ones(2, 2), torch.ones(3, 2))


def triton_compiles(x):
    triton.jit(scale.fn)._do_compile()


def triton_tunes(x):
    triton.autotune(block_configs(16, 32), ["n"])(increment)._bench()


@pytest.mark.parametrize(
    ("helper", "words"),
    [
        (triton_compiles, "Triton to compile scale"),
        (triton_tunes, r"Triton to tune increment, for a new value of \['n'\]"),
        (cl.jit(scaled), "a trace of scaled"),
        (lambda x: cl.triton_kernel(increment)[(1,)](x, 1, 16), "a launch plan of increment"),
    ],
)
def test_real_calls_may_make_nothing_new(driver, helper, words):
    helpers = [len]
    call_helper = cl.untraced(lambda x: helpers[0](x) and None)
    function = frozen_after(lambda x: call_helper(x), empty(4))
    helpers[0] = helper
    with pytest.raises(cl.TraceError, match=f"<lambda>.* is frozen, and this call needs {words}"):
        function(empty(4))
    assert not driver.launches


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with plain_tensors_on_gpu():
        yield importlib.import_module(write_package(tmp_path))


def test_a_backward_is_frozen_with_its_forward(package):
    x = torch.ones(2, requires_grad=True)
    function = frozen_after(package.fast_exp, x)
    with pytest.raises(cl.TraceError, match=r"Exp.backward\(\) is frozen"):
        function(x).sum().backward()
    cl.jit(package.fast_exp)(x).sum().backward()
    assert x.grad is not None


def test_a_patch_raises_in_place_of_falling_back_until_it_is_undone(driver, package):
    x, name = torch.ones(2), package.__name__
    with cl.patch(name) as patch:
        package.launch(x), patch.freeze(), package.launch(x)
        with pytest.raises(cl.TraceError, match=r"launch\(\) is frozen.*flag was False"):
            package.launch(x, flag=True)
        with pytest.raises(cl.TraceError, match=r"late\(\) is frozen"):
            importlib.import_module(f"{name}.later").late(x)
        cl.patch(name).undo()
        with pytest.raises(cl.TraceError, match="is frozen"):
            package.decorated(x)
        assert len(driver.launches) == 2 and "plain Python" not in patch.report()
    with cl.patch(name):
        package.launch(x, flag=True)
    assert len(driver.launches) == 3
