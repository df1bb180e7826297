"""Wrappers whose state a real call or a store has changed by the time that they are replayed."""

import json
import threading
import types

import numpy
import pytest
import torch
from fake_driver.tensors import plain_tensors_on_gpu

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps being traced", "error:.*plain Python")


@pytest.fixture
def on_gpu(driver):
    with plain_tensors_on_gpu():
        yield


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return torch.cat([result, result]) if function is torch.Tensor.__getitem__ else result

    def flatten(self):
        return "its own"


def updates_the_list_it_loops_over(s, x):
    for index, item in enumerate(s.items):
        s.items[(index + 1) % 3] = item.sin()
    return s.items


def loops_while_a_helper_appends(s, x):
    grow, count = cl.untraced(lambda: len(s.sizes) < 4 and s.sizes.append(1)), 0
    s.sizes[:] = [1]
    for _ in s.sizes:
        count, _ = count + 1, grow()
    return count


def reads_what_a_helper_changes_later(s, x):
    found = s.array.tolist(), json.dumps(s.table), bytes(s.data)
    cl.untraced(lambda: (s.array.__iadd__(1), s.table.update(n=len(s.data)), s.data.append(1)))()
    return found


def changes_an_array_and_then_needs_a_gradient(s, x):
    s.array += 1
    return (x @ s.weight.t()).tolist(), s.array.tolist()


def writes_an_array_that_a_tensor_shares(s, x):
    tensor = torch.from_numpy(array := numpy.zeros(2))
    array[0] = 2
    return tensor.exp()


def changes_the_default_dtype(s, x):
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return torch.rand(1), "abc"[x.argmax().item()]
    finally:
        torch.set_default_dtype(before)


def trains(s, x):
    s.weight.grad = None
    (x @ s.weight).exp().sum().backward()
    return s.weight.grad


WRAPPERS = {
    **{
        wrapper.__name__: wrapper
        for wrapper in (
            updates_the_list_it_loops_over,
            loops_while_a_helper_appends,
            reads_what_a_helper_changes_later,
            changes_an_array_and_then_needs_a_gradient,
            writes_an_array_that_a_tensor_shares,
            changes_the_default_dtype,
            trains,
        )
    },
    "loops over a set": lambda s, x: (lambda d: [d[t] for t in s.items])(
        {t: t.exp() for t in {*s.items}}
    ),
    "asks a sparse result": lambda s, x: (x.to_sparse().is_sparse, x.to_sparse().layout),
    "has a subclass": lambda s, x: (s.doubling[1:].tolist(), s.doubling.flatten()),
    "formats a tensor": lambda s, x: (f"{x[0]:.2f}", x.cos(), str(x)),
    "leaves a mode set": lambda s, x: torch.set_grad_enabled(False) and None,
    "has a helper set a mode": lambda s, x: (s.stop(), (x @ s.weight).requires_grad),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapper_does_as_eager_although_its_last_stage_misses(on_gpu, name):
    def wrapper(s, x, choice):
        return WRAPPERS[name](s, x), "abc"[choice.item()]

    outcomes = []
    for function in (wrapper, cl.jit(wrapper)):
        torch.manual_seed(0)
        s = types.SimpleNamespace(items=[*torch.randn(3, 2)], sizes=[], table={}, data=bytearray())
        s.array, s.weight = numpy.zeros(2), torch.randn(3, 3, requires_grad=True)
        s.doubling = torch.randn(3).as_subclass(Doubling)
        s.stop = cl.untraced(lambda: torch.set_grad_enabled(False) and None)
        outcomes.append([])
        for choice in (0, 0, 1, 0, 2, 1):
            with torch.enable_grad():
                result = function(s, torch.randn(3), torch.tensor(choice))
                outcomes[-1] += [repr(result), torch.is_grad_enabled(), torch.get_default_dtype()]
    assert outcomes[0] == outcomes[1]


def test_attribute_that_was_absent_is_absent_in_a_replay(on_gpu):
    def wrapper(x):
        before = getattr(local, "depth", 0)
        x.exp()
        local.depth = before + 1
        return before, "abc"[x.cos().argmax().item()], helper(x)

    def helper(x):
        return x.sin().numel() + id(x) % 1

    local, jitted = threading.local(), cl.jit(wrapper)
    assert [jitted(torch.zeros(1))[0] for _ in range(3)] == [0, 1, 2]


def test_stage_that_a_replay_does_not_repeat_hides_no_path_for_ever(on_gpu):
    def wrapper(x):
        return "{.size}".format(state), len(torch.rand(len(x)).tolist())  # noqa: UP032

    state, jitted = types.SimpleNamespace(size=1), cl.jit(wrapper)
    for state.name, length in [("b", 1), ("a", 2), ("b", 1), *[("a", 1)] * 3]:
        assert jitted(torch.zeros(length)) == ("1", length)
    traces = jitted.trace_count
    assert (jitted(torch.zeros(1)), jitted.trace_count) == (("1", 1), traces)
