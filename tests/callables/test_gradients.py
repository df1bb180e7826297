"""Training through jit functions: torch's own node, with a native forward and backward."""

import gc
import itertools
import time
import weakref

import distributed_training
import gradient_cases
import pytest
import torch
from fake_driver.tensors import plain_tensors_on_gpu
from frames import python_frames_of
from gradient_cases import Product, leaves, outcomes_of

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("error:.*plain Python")


@pytest.fixture(autouse=True)
def on_gpu(driver):
    with plain_tensors_on_gpu():
        yield


@pytest.mark.parametrize("case", gradient_cases.CASES, ids=lambda case: case.__name__)
def test_program_sees_what_it_does_in_eager(case):
    assert outcomes_of(case, cl.jit, "cpu") == outcomes_of(case, lambda plain: plain, "cpu")


def test_warm_forward_and_backward_enter_no_python(driver):
    def step():
        y = apply(a, b, "cpu")
        y.backward(y.detach())

    apply = cl.jit(Product.apply)
    for rows in (2, 3, 4):
        a, b = leaves("cpu", rows)
        driver.reset()
        names = python_frames_of(step)
    assert (
        not {"forward", "product", "apply"} & {*names} and names.count("backward") == 2
    )  # Torch's.
    assert [launch.unpack("Qqd")[1] for launch in driver.launches] == [16] * 3
    text = apply.explain()
    assert apply.trace_count == 1 and "then a real call:\n    Product.apply()" in text
    assert "Product.forward: plan 1" in text and "Product.backward: plan 1" in text


def test_functions_share_a_node_that_dies_with_its_class():
    class Local(Product):
        pass

    first, second = cl.jit(Local.apply), cl.jit(lambda a, b, kind=Local: kind.apply(a, b, "cpu"))
    a, b = leaves("cpu", 2)
    assert type(first(a, b, "cpu").grad_fn) is type(second(a, b).grad_fn)
    reference = weakref.ref(Local)
    del Local, first, second
    gc.collect(), gc.collect()
    assert reference() is None


def test_backward_that_cannot_be_traced_warns_and_shows_in_explain():
    class Odd(Product):
        @staticmethod
        def backward(ctx, grad):
            return grad.exp(), grad.cos() if time.time() > 0 else None, None

    apply, (a, b) = cl.jit(Odd.apply), leaves("cpu", 2)
    with pytest.warns(UserWarning, match=r"Odd.backward: .*plain Python: .*test_gradients.py"):
        apply(a, b, "cpu").backward(torch.zeros_like(a))
    assert (a.grad == 1).all() and "Odd.backward: a call that no plan serves" in apply.explain()


@pytest.mark.parametrize("case", ["autocast", "marks", "setup_context_and_defaults", "hooks"])
def test_second_run_traces_nothing(caplog, case):
    def jit_once(plain):
        return functions.setdefault(next(serials), cl.jit(plain))

    functions = {}
    caplog.set_level("INFO", "cubin_launcher")
    for is_first in (True, False):
        serials = itertools.count()
        caplog.clear()
        outcomes_of(getattr(gradient_cases, case), jit_once, "cpu")
        assert ("tracing" in caplog.text) == is_first


def test_ddp_and_fsdp2(capsys):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        distributed_training.compare("cpu")
    finally:
        torch.distributed.destroy_process_group()
    assert capsys.readouterr().out.count("as in eager") == 4
