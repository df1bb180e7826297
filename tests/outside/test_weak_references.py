"""Weak references lead to each call's own objects, and the package's own stay out of a trace."""

import gc
import weakref

import pytest
import torch
from fake_driver.tensors import empty

import cubin_launcher as cl
from cubin_launcher.symbolic import expr


def test_expression_that_dies_in_the_wrappers_frame_is_no_part_of_the_wrapper(driver):
    @cl.jit
    def wrapper():
        expr.const(-987654321.5)

    for _ in range(3):
        wrapper()
    assert wrapper.trace_count == 1 and "weakref" not in wrapper.explain()


@pytest.mark.parametrize(("is_outside", "traces"), [(False, 1), (True, 3)])
def test_weak_container_loses_an_object_that_the_wrapper_drops(driver, is_outside, traces):
    class Key:
        pass

    @cl.jit
    def wrapper():
        table = outside if is_outside else weakref.WeakKeyDictionary()
        table[Key()] = 1
        return len(table)

    outside = weakref.WeakKeyDictionary()
    assert [wrapper() for _ in range(3)] == [0] * 3 and not outside
    assert wrapper.trace_count <= traces


def test_weak_containers_hold_the_object_that_each_call_makes(driver):
    class Made:
        pass

    @cl.jit
    def wrapper():
        members.add(made := Made())
        by_name["made"], by_object[made] = made, 1
        return made

    members, by_name = weakref.WeakSet(), weakref.WeakValueDictionary()
    by_object = weakref.WeakKeyDictionary()
    for _ in range(3):
        made = wrapper()
        assert [*members] == [*by_name.values()] == [*by_object] == [made]
        del made
        gc.collect()
        assert len(members) == len(by_name) == len(by_object) == 0
    assert wrapper.trace_count == 1


def test_weak_container_that_the_wrapper_returns_drops_its_dead_entries(driver):
    class Made:
        pass

    jitted = cl.jit(lambda: [made := Made(), weakref.WeakSet([made])])
    for _ in range(3):
        made, members = jitted()
        assert [*members] == [made]
        del made
        gc.collect()
        assert len(members) == 0


@pytest.mark.parametrize("first", [len, torch.cos])
def test_callback_of_a_weak_reference_to_a_new_object_comes_when_that_dies(driver, first):
    class Made:
        pass

    @cl.jit
    def wrapper(x):
        first(x)
        references.append(weakref.ref(made := Made(), dead.append))
        return made

    references, dead = [], []
    with pytest.warns(UserWarning, match="plain Python: .*a callback waits for a new object"):
        for count in range(3):
            made = wrapper(empty(4))
            assert references[-1]() is made and len(dead) == count
            del made
            gc.collect()
            assert dead == references
    with pytest.raises(cl.TraceError, match="an unusual weak reference leads to a new object"):
        cl.jit(lambda: references.extend([it := Made(), weakref.ref(it, id)]), strict=True)()


def test_weak_reference_with_a_callback_leads_to_the_callers_own_tensor(driver):
    references, dead = [], []
    jitted = cl.jit(lambda x: references.append(weakref.ref(x, lambda it: dead.append(it))))
    for count in range(3):
        jitted(x := empty(4))
        assert references[-1]() is x and len(dead) == count
        del x
        gc.collect()
    assert len(dead) == 3 and jitted.trace_count == 1
