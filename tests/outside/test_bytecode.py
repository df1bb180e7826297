"""The stack's depth is worked out as this Python's own compiler does."""

import argparse
import asyncio.base_events
import contextlib
import dataclasses
import inspect
import types

import pytest
from fake_driver.tensors import empty

import cubin_launcher as cl
from cubin_launcher.outside import bytecode


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, contextlib, dataclasses])
def test_depths_stay_within_the_frame_and_reach_its_end(module):
    codes, exact = [*codes_in(compile(inspect.getsource(module), "source", "exec"))], 0
    for code in codes:
        depths = bytecode.stack_depths(code).values()
        assert min(depths) >= 0 and max(depths) <= code.co_stacksize, code
        exact += max(depths) == code.co_stacksize
        actions = {each.action for each in bytecode.instructions_of(code).values()}
        assert "refuse_unknown" not in actions, code
    assert exact > 0.95 * len(codes)


def test_unknown_instruction_is_refused(driver, monkeypatch):
    cl.jit(lambda: None)()  # The self-test must not meet the edited table.
    monkeypatch.delitem(bytecode._ACTIONS, "UNARY_NEGATIVE")
    with pytest.raises(cl.TraceError, match="instruction UNARY_NEGATIVE is not known"):
        cl.jit(lambda unheard_of: -unheard_of, strict=True)(empty(1))
