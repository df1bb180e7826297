"""Jit functions and kernels are pickled as plain functions are."""

import copy
import functools
import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import pytest
import sample_kernels
import torch
import triton
import triton.language as tl
from fake_driver.tensors import empty

import cubin_launcher as cl


def logged(function):
    @functools.wraps(function)
    def call(*args):
        return function(*args)

    return call


@cl.jit
def tail(x):
    return x[1:]


@cl.jit(graphs=True)
@logged
def inside(x):
    return x[1:]


@logged
@cl.jit
def outside(x):
    return x[1:]


class Layers:
    @staticmethod
    @cl.jit
    def tail(x):
        return x[1:]


def plain(x):
    return x[1:]


@cl.triton_kernel
@triton.heuristics({"VALUE": lambda args: 1})
@triton.jit
def store(x, VALUE: tl.constexpr):
    tl.store(x, VALUE)


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


ROUND_TRIPS = pytest.mark.parametrize(
    "round_trip",
    [
        lambda value: pickle.loads(pickle.dumps(value)),
        lambda value: pickle.loads(pickle.dumps(value, protocol=2)),
        lambda value: pickle.loads(pickle._dumps(value)),
        lambda value: pickle.loads(ForkingPickler.dumps(value)),
        lambda value: pickle.loads(cloudpickle.dumps(value)),
        through_torch,
    ],
)


@ROUND_TRIPS
def test_decorated_function_comes_back_as_itself(round_trip):
    for value in (tail, inside, outside, outside.__wrapped__, Layers.tail, store):
        assert round_trip(value) is value
        assert copy.deepcopy(value) is value


@ROUND_TRIPS
def test_function_with_no_name_of_its_own_is_made_again(driver, round_trip):
    for value in (cl.jit(plain), cl.jit(tail, graphs=True), cl.jit(functools.partial(plain))):
        value(empty(4))
        made = round_trip(value)
        assert (made.trace_count, made._graphs) == (0, value._graphs)
        assert made(empty(4)).shape == (3,)
    round_trip(cl.triton_kernel(sample_kernels.increment))[(1,)](empty(8), 8, 8)
    assert len(driver.launches) == 1


def test_shallow_copies_work(driver):
    kernel = cl.triton_kernel(sample_kernels.increment)
    cubin = kernel.compile("sm_90", cl.TensorSpec((8,), "float32"), 8, 8)
    assert copy.copy(kernel) is kernel and copy.deepcopy(cubin) is cubin
    assert copy.copy(cl.jit(tail))(empty(4)).shape == (3,)


def test_local_function_needs_a_pickler_that_sends_code(driver):
    @cl.jit
    def local(x):
        return x[2:]

    with pytest.raises((AttributeError, pickle.PicklingError), match="local"):
        pickle.dumps(local)
    assert pickle.loads(cloudpickle.dumps(local))(empty(4)).shape == (2,)


def test_module_that_is_registered_is_sent_by_value(driver):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        made = pickle.loads(cloudpickle.dumps(tail))
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    assert made is not tail and made(empty(4)).shape == (3,)


def test_function_of_a_script_goes_by_name_to_a_spawned_child_and_else_by_value(run_python):
    script = """
        import multiprocessing, pickle, cloudpickle, triton, cubin_launcher as cl
        import triton.language as tl

        @triton.jit
        def seven():
            return 7

        @cl.triton_kernel
        @triton.heuristics({"N": lambda args: 1})
        @triton.jit
        def store(x, N: tl.constexpr):
            tl.store(x, seven() + N)

        @cl.jit
        def last(x):
            return x if x.ndim == 0 else last(x[-1])

        def count_plans(function):
            function.compile("sm_90", cl.TensorSpec((2, 2), "float32"))
            print(function is last, function.trace_count, flush=True)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=count_plans, args=(last,))
            child.start(), child.join()
            sent, last = cloudpickle.dumps(last), None
            made = pickle.loads(sent)
            made.compile("sm_90", cl.TensorSpec((), "float32"))
            print(made.trace_count, b"ndim" in sent)
            assert pickle.loads(pickle.dumps(store)) is store
            made = pickle.loads(cloudpickle.dumps(store))
            cubins = [k.compile("sm_90", cl.TensorSpec((1,), "int32")) for k in (made, store)]
            assert made is not store and cubins[0].data == cubins[1].data
    """
    assert run_python(script).split() == ["True", "1", "1", "True"]
