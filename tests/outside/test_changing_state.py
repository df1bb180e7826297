"""Generated wrappers read and write state that changes between calls, beside the plain function.
Half of them also make real calls, whose answers send them different ways.

`--state-calls 100000` is the long form. A failure prints the wrapper and what had happened.
"""

import collections
import contextvars
import enum
import random
import weakref
from pathlib import Path

import numpy
import pytest
import stateful_world
import torch
import triton
from fake_driver.tensors import plain_tensors_on_gpu
from stateful_topics import NEW_ARGUMENTS, NEW_DATA, REAL_CALLS, SHOWN, TOPICS

import cubin_launcher as cl
from cubin_launcher.callables.function import Function
from cubin_launcher.callables.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps being traced", "ignore:.*plain Python")

CALLS_OF_A_WRAPPER, SEEDS = 25, 8
WORLD = compile(Path(stateful_world.__file__).read_text(), stateful_world.__file__, "exec")


def make_wrapper(draw, topics, has_real_calls):
    lines = []
    for _ in range(draw.randint(2, 5)):
        reads, writes, _ = TOPICS[draw.choice(topics)]
        line = f"out.append({draw.choice(reads)})" if draw.random() < 0.65 else draw.choice(writes)
        lines += [
            f"if {draw.choice(['n > 1', 'len(x) % 2', 'FLAG'])}: {line}"
            if draw.random() < 0.15
            else line
        ]
    for _ in range(draw.randint(1, 4) * has_real_calls):
        lines.insert(draw.randint(0, len(lines)), draw.choice(REAL_CALLS))
    names = "COUNT, RATE, FLAG, NAME, LAST, LATER, TABLE, OTHER, seen"
    return "\n    ".join(
        [
            "def wrapper(x, n, meta, items):",
            f"global {names}",
            "out, y, k = [], x, len(x)",
            *lines,
            "return out",
        ]
    )


class World:
    def __init__(self, source, wrap):
        self.names = {"__name__": "stateful_world"}
        exec(WORLD, self.names)
        self.run(source)
        self.run("x, n, meta, items = tensor(4), 1, Metadata(tensor(5), 2), [1, 2]")
        self.function = self.names["under_test"] = wrap(self.names["wrapper"])

    def run(self, statement):
        exec(statement, self.names)

    def describe(self, *results):
        """Returns the state and the results as plain data, and a number for each storage."""
        numbers, storages, kept = {}, {}, []

        def walk(value):
            kind = type(value)
            assert not kind.__module__.startswith("cubin_launcher"), f"a {kind} has escaped"
            if value is None or isinstance(value, (int, float, str, torch.dtype, enum.Enum)):
                return kind.__name__, repr(value)
            if isinstance(value, tuple):
                return kind.__name__, *map(walk, value)
            if id(value) in numbers:
                return "same", numbers[id(value)]
            numbers[id(value)] = len(numbers)
            kept.append(value)
            if isinstance(value, torch.Tensor):
                # It holds the memory, so that a new tensor cannot get the address meanwhile.
                memory = value.untyped_storage()
                storage, _ = storages.setdefault(memory.data_ptr(), (len(storages), memory))
                layout = value.shape, value.stride(), value.storage_offset()
                parts = [storage, *layout] if value.numel() else [value.shape]
            elif isinstance(value, (dict, weakref.WeakKeyDictionary)):
                return (
                    kind.__name__,
                    [*map(walk, value.items())],
                    walk(getattr(value, "hidden", None)),
                )
            elif isinstance(value, (list, set, collections.deque, numpy.ndarray)):
                items = (
                    sorted(value)
                    if kind is set
                    else value.tolist()
                    if kind is numpy.ndarray
                    else value
                )
                parts = [*map(walk, items)]
            elif isinstance(value, torch.nn.Module):
                own = {k: v for k, v in vars(value).items() if "hook" not in k}
                return kind.__name__, walk(own), len(value._forward_hooks)
            else:
                parts = [walk(value.get())] if kind is contextvars.ContextVar else []
            slots = [getattr(value, name) for name in getattr(kind, "__slots__", ())]
            return (
                kind.__name__,
                parts,
                walk(getattr(value, "__dict__", None) or None),
                *map(walk, slots),
            )

        state = [walk(self.names.get(name)) for name in SHOWN]
        kinds = self.names["Base"], self.names["Config"]
        state += [walk([kind.scale, kind.calls]) for kind in kinds] + [
            walk(self.names["counter"](0))
        ]
        described = state, [*map(walk, results)], storages
        kept.clear()  # `walk` is in a cycle, and must not keep the keys of a weak dict alive.
        return described

    def call(self, driver):
        before = self.describe()[2]
        driver.reset(), torch.manual_seed(0)
        try:
            result = self.function(*(self.names[name] for name in ("x", "n", "meta", "items")))
        except cl.TraceError:
            raise
        except (Exception, KeyboardInterrupt) as error:
            # Unless a real call stopped it, it has launched nothing and stored no new tensor.
            if error.args != ("stopped",):
                return type(error).__name__
            result = type(error).__name__
        launches = [sent.unpack("Qqd") for sent in driver.launches]
        return (
            self.describe(result)[:2],
            [(before.get(p, [None])[0], *rest) for p, *rest in launches],
            torch.rand(1).item(),
        )


@pytest.fixture
def settings_restored(monkeypatch):
    monkeypatch.setenv("STATEFUL_WORLD", "0")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with triton.knobs.autotuning.scope(), plain_tensors_on_gpu():
        yield
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True


def compare_one_wrapper(driver, draw, jit):
    """Returns how many calls were compared, and how many of them were checked not to trace."""
    topics = draw.sample([*TOPICS], draw.randint(1, 2))
    has_real_calls = draw.random() < 0.5
    source = make_wrapper(draw, topics, has_real_calls)
    eager, jitted = World(source, lambda f: f), World(source, jit)
    changes = [change for topic in topics for change in TOPICS[topic][2]] + NEW_ARGUMENTS
    changes += NEW_DATA * has_real_calls * (len(changes) // 6)
    history, last, quiet = [source], None, 0
    for _ in range(CALLS_OF_A_WRAPPER):
        for change in draw.sample(changes, draw.choice([0, 0, 1, 1, 2])):
            history.append(statement := f"k = {draw.randint(1, 4)}; {change}")
            eager.run(statement), jitted.run(statement)
            last = None
        history.append("call")
        state, traces = jitted.describe()[0], jitted.function.trace_count
        expected = eager.call(driver)
        assert jitted.call(driver) == expected, "\n".join(history)
        if isinstance(expected, str):
            break
        # Lazily filled caches inside helpers are not in the state, so one such call may trace.
        if last == (state, state):
            assert jitted.function.trace_count == traces, "\n".join([*history, "traced again"])
            quiet += 1
        last = state, last and last[0]
    return history.count("call"), quiet


def as_patched(wrapper):
    return Function(wrapper, Options(is_lenient=True))


@pytest.mark.parametrize(("seed", "jit"), [*enumerate([cl.jit] * SEEDS + [as_patched] * 2)])
def test_each_call_gives_eagers_result_and_state(driver, settings_restored, request, seed, jit):
    calls = quiet = 0
    while calls < request.config.getoption("--state-calls") / SEEDS:
        made = compare_one_wrapper(driver, random.Random(f"{seed} {calls}"), jit)
        calls, quiet = calls + made[0], quiet + made[1]
    assert quiet > calls / 50
