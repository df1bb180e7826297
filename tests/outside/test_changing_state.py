"""Generated wrappers read and write state that changes between calls, beside the plain function.

`--state-calls 100000` is the long form. A failure prints the wrapper and what had happened.
"""

import collections
import contextvars
import enum
import os
import random
import re
import threading
import types
import weakref
from pathlib import Path

import numpy
import pytest
import stateful_world
import torch
import triton
from fake_driver.tensors import plain_tensors_on_gpu

import cubin_launcher as cl

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps being traced")

CALLS_OF_A_WRAPPER, SEEDS = 25, 8
WORLD = compile(Path(stateful_world.__file__).read_text(), stateful_world.__file__, "exec")

# By the names that they involve: what a wrapper reads, what it does, and what others do to it.
# A wrapper's arguments are x, n, meta and items. `k` is a small number that the test draws.
TOPICS = {
    "globals": (
        ["COUNT", "BLOCK * len(x)", "RATE", "1 if FLAG else 2", "NAME + '!'", "globals()['BLOCK']"],
        ["COUNT += 1", "FLAG = not FLAG", "RATE = RATE / 2 + n", "NAME = f'n{n}'"],
        ["COUNT = k", "BLOCK = 8 * k", "RATE = k / 3", "RATE = k", "FLAG = k > 1", "NAME = str(k)"],
    ),
    "absent names": (
        [
            "abs(-n)",
            "globals().get('LATER')",
            "getattr(config, 'extra', 0)",
            "hasattr(config, 'extra')",
        ],
        ["config.extra = n", "vars(config).pop('extra', None)", "LATER = [n]"],
        [
            "abs = str",
            "globals().pop('abs', 0)",
            "config.extra = k",
            "vars(config).pop('extra', 0)",
            "Base.extra = k",
            "LATER = k",
        ],
    ),
    "tensors": (
        [
            "TABLE[: len(OTHER) // 2]",
            "TABLE is x",
            "TABLE is OTHER",
            "x[: len(TABLE)]",
            "LAST",
            "[t.shape for t in tensors]",
        ],
        [
            "note[1, 1](TABLE, len(TABLE), RATE)",
            "LAST = x[1:]",
            "LAST = torch.empty_like(x)",
            "TABLE, OTHER = OTHER, TABLE",
            "tensors[0] = x",
            "[note[1, 1](t, 0, 0.0) for t in tensors]",
        ],
        [
            "TABLE = tensor(k + 3)",
            "TABLE = x",
            "OTHER = TABLE",
            "OTHER = tensor(k)",
            "LAST = None",
            "tensors.append(tensor(k))",
            "del tensors[1:]",
            "TABLE = tensor(12)[::2]",
        ],
    ),
    "tensors' objects": (
        [
            "isinstance(x, torch.nn.Parameter)",
            "type(TABLE).__name__",
            "getattr(x, 'scale', 1)",
            "hasattr(TABLE, 'scale')",
            "x.__class__ is torch.Tensor",
        ],
        ["x.scale = n", "TABLE.scale = getattr(TABLE, 'scale', 0) + 1"],
        [
            "x = torch.nn.Parameter(tensor(4), requires_grad=False)",
            "x.scale = k",
            "TABLE = torch.nn.Parameter(tensor(4), requires_grad=False)",
            "TABLE = x",
        ],
    ),
    "attributes": (
        [
            "config.size",
            "config.rate * n",
            "config.doubled",
            "config.lazy",
            "config.mode is Mode.FAST",
            "config.mode.value",
            "config.dtype",
            "config.shape.rows",
            "config.inner.depth",
            "vars(config)['name']",
            "operator.attrgetter('inner.depth')(config)",
            "config.marker is MISSING",
            "config",
            "'{0.size}'.format(config)",
            "copy.copy(config).size",
            "config.table[1:]",
        ],
        [
            "config.step += 1",
            "config.doubled = 2 * n",
            "config.inner.depth = len(x)",
            "setattr(config, 'flag', n > 1)",
            "config.inner = types.SimpleNamespace(depth=n)",
            "config.shape = Shape(n, len(x))",
            "config.table = torch.empty_like(x)",
        ],
        [
            "config.size = k",
            "config.rate = k / 2",
            "vars(config).pop('lazy', 0)",
            "config.mode = Mode(k % 2 + 1)",
            "config.dtype = (torch.half, torch.int8)[k % 2]",
            "config.shape = Shape(k, k)",
            "config.inner.depth = k",
            "config.name = 'b' * k",
            "config.marker = (MISSING, object())[k % 2]",
            "config = Config()",
            "config.__dict__ = dict(vars(config), size=k)",
        ],
    ),
    "classes": (
        [
            "config.scale",
            "config.factor()",
            "Config.class_scale()",
            "bound()",
            "Base().scale",
            "type(config).calls",
            "isinstance(alias, Config)",
        ],
        ["Base.calls += 1", "type(config).scale = n", "config.scale = n + 1"],
        [
            "Base.scale = k",
            "Config.scale = k",
            "config.scale = k",
            "Base.factor = lambda self, k=k: k",
            "bound = Config().factor",
            "Base.scale = 2.5",
        ],
    ),
    "aliases": (
        [
            "alias is config",
            "alias.size",
            "alias == config",
            "len({alias, config})",
            "alias.sizes is sizes",
            "len(sizes)",
        ],
        [
            "config.size += 1",
            "alias.size = n",
            "alias.sizes.append(0); alias.sizes.pop(0)",
            "config.sizes[0] = n",
        ],
        [
            "alias = config",
            "alias = Config()",
            "alias.sizes = sizes",
            "config.sizes = sizes",
            "sizes = [k, k]",
            "alias.__dict__ = config.__dict__",
        ],
    ),
    "slots and special methods": (
        [
            "slotted.count",
            "slotted.weight[:1]",
            "dynamic.width",
            "dynamic['width']",
            "len(dynamic)",
            "dynamic(n)",
            "getattr(dynamic, 'depth', None)",
        ],
        [
            "slotted.count += n",
            "slotted.weight = x",
            "dynamic.depth = len(x)",
            "dynamic.width += 1",
        ],
        [
            "slotted.count = k",
            "slotted.weight = tensor(k)",
            "dynamic.width = k",
            "dynamic.values.pop('depth', 0)",
            "Dynamic.__call__ = lambda self, number, k=k: k",
        ],
    ),
    "functions": (
        [
            "helper(n)",
            "applied(len(x))",
            "counter(0)",
            "[*map(helper, sizes)]",
            "(lambda: BLOCK)()",
            "eval('BLOCK + 1')",
        ],
        ["counter()", "counter(n)"],
        [
            "helper = lambda number, offset=0, k=k: number + k",
            "helper.__defaults__ = (k,) * len(helper.__defaults__)",
            "applied.keywords['offset'] = k",
            "counter = make_counter()",
            "counter(k)",
            "sizes.append(k)",
            "BLOCK = k",
        ],
    ),
    "lists": (
        [
            "sum(sizes)",
            "sizes[-1]",
            "sizes[n % len(sizes)]",
            "len(seen)",
            "bool(seen)",
            "sizes[1:]",
            "sorted(sizes)",
            "2 in sizes",
            "sizes == [4, 2]",
            "[*sizes, 1]",
            "max(*sizes, 0)",
            "x.new_empty(sizes[:2]).shape",
            "seen[-1:]",
            "heap[0]",
            "tuple(recent)",
            "sizes",
        ],
        [
            "seen.append(x.dtype)",
            "seen.append(len(x))",
            "seen += [n, RATE]",
            "sizes[0] += 1",
            "sizes.reverse()",
            "seen.clear()",
            "outputs.append(torch.empty_like(x)); del outputs[:-2]",
            "heapq.heappushpop(heap, n + 5)",
            "recent.append(n)",
            "seen.append([n]); seen[-1].append(len(x))",
        ],
        [
            "sizes.append(k)",
            "sizes[0] = k",
            "del sizes[2:]",
            "seen.clear()",
            "seen = [k]",
            "heap[0] = k",
            "recent.clear()",
        ],
    ),
    "dicts and sets": (
        [
            "options['a']",
            "options.get('c')",
            "'c' in options",
            "len(options)",
            "[*options]",
            "options['nested']['b'][0]",
            "dict(options)",
            "json.dumps(options)",
            "helper(1, **{'offset': options['a']})",
            "counts[n]",
            "n in warned",
            "[*order.items()]",
            "sorted(warned)",
            "cache.get(len(x))",
            "str(options)",
            "{**order}",
        ],
        [
            "options['a'] += 1",
            "options.setdefault('c', n)",
            "options.pop('c', None)",
            "options.update(a=n)",
            "counts[x.dtype] += 1",
            "warned.add(n)",
            "warned.discard(1)",
            "order.move_to_end('a')",
            "cache.setdefault(len(x), [len(x)])",
            "cache[n] = len(x)",
            "cache[len(x)] = cache[len(x)] if len(x) in cache else torch.empty_like(x)",
        ],
        [
            "options['a'] = k",
            "options['c'] = k",
            "options.pop('c', 0)",
            "options['nested']['b'] = [k]",
            "counts.clear()",
            "warned.add(k)",
            "warned.clear()",
            "order.move_to_end('b')",
            "cache.clear()",
        ],
    ),
    "identity": (
        [
            "by_object.get(config)",
            "by_object.get(meta)",
            "by_weak_key.get(config)",
            "by_id.get(id(config))",
            "by_id.get(id(x))",
            "by_object.get(x)",
            "id(x) == id(TABLE)",
            "items is sizes",
            "any(x is t for t in tensors)",
        ],
        ["by_object[config] = n", "by_weak_key[config] = n"],
        [
            "config, alias = alias, config",
            "by_object[config] = k",
            "by_weak_key[alias] = k",
            "by_object[x] = k",
            "TABLE = x",
            "sizes = items",
            "tensors[0] = x",
        ],
    ),
    "arguments": (
        [
            "meta.longest",
            "meta.lengths[: meta.longest]",
            "meta.is_prefill",
            "len(items)",
            "items[0]",
            "dataclasses.replace(meta, longest=n).longest",
            "Output(x[1:], n)",
            "meta",
            "items",
        ],
        [
            "note[1, 1](meta.lengths, meta.longest, 0.0)",
            "meta.longest += 1",
            "items.append(n); items.pop(0)",
            "meta.lengths = x",
        ],
        [
            "meta = Metadata(tensor(k + 1), k, k > 2, object())",
            "meta.longest = k",
            "items = [k] * k",
            "meta.unread = numpy.ones(k)",
        ],
    ),
    "modules": (
        [
            "model(x)",
            "model[0].epsilon",
            "model.training",
            "[p.shape for p in model.parameters()]",
            "len(model)",
        ],
        ["model[0].epsilon += 1", "model[-1].bias = torch.empty_like(x)", "model.eval()"],
        [
            "model.train(k > 1)",
            "model[0].epsilon = k / 4",
            "model[0].bias = None",
            "model[0].weight = torch.nn.Parameter(tensor(k), requires_grad=False)",
            "model = copy.deepcopy(model)",
            "model[-1] = model[0]",
            "model[-1] = Layer()",
            "model[0]._forward_hooks.clear(); model[0].register_forward_hook(lambda m, i, o, k=k: o[:k])",
        ],
    ),
    "settings": (
        [
            "os.environ.get('STATEFUL_WORLD')",
            "int(os.getenv('STATEFUL_WORLD', '0'))",
            "torch.backends.cudnn.benchmark",
            "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
            "triton.knobs.autotuning.print",
            "variable.get()",
            "getattr(local, 'depth', 0)",
        ],
        [
            "local.depth = n",
            "token = variable.set(n); out.append(variable.get()); variable.reset(token)",
        ],
        [
            "os.environ['STATEFUL_WORLD'] = str(k)",
            "os.environ.pop('STATEFUL_WORLD', 0)",
            "torch.backends.cudnn.benchmark = k > 1",
            "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = k > 1",
            "triton.knobs.autotuning.print = k > 2",
            "variable.set(k)",
            "local.depth = k",
        ],
    ),
    "caches": (
        ["block_for(len(x))", "block_for(Key(n))", "block_for(config.size)", "workspace()[:2]"],
        ["note[1, 1](workspace(), n, 0.0)"],
        ["BLOCK = 4 * k", "block_for.cache_clear()", "workspace.cache_clear()", "config.size = k"],
    ),
    "native code and threads": (
        [
            "libc.abs(-n)",
            "int(numpy.prod([len(x), BLOCK]))",
            "int(array[1])",
            "array.tolist()",
            "math.gcd(n, BLOCK)",
            "json.dumps([n, sizes])",
            "ThreadPoolExecutor(1).submit(helper, len(x)).result()",
            "ThreadPoolExecutor(1).submit(lambda: BLOCK + n).result()",
            "random.Random(n).random()",
        ],
        [
            "log.info('%d at %f', COUNT, time.time())",
            "log.debug(f'{RATE:.2f} {time.monotonic() - 1}')",
            "array[2] = n",
        ],
        [
            "array[1] = k",
            "array = numpy.arange(k + 3)",
            "BLOCK = k",
            "COUNT = k",
            "RATE = k / 7",
            "sizes.append(k)",
        ],
    ),
}
NEW_ARGUMENTS = ["x = tensor(k + 1)", "n = k"]
SHOWN = "COUNT BLOCK RATE FLAG NAME LAST LATER TABLE OTHER config slotted dynamic alias model sizes seen outputs tensors options cache warned counts recent order heap by_object by_weak_key array local variable x n meta items".split()


def make_wrapper(draw, topics):
    lines = []
    for _ in range(draw.randint(2, 5)):
        reads, writes, _ = TOPICS[draw.choice(topics)]
        line = f"out.append({draw.choice(reads)})" if draw.random() < 0.65 else draw.choice(writes)
        lines += [
            f"if {draw.choice(['n > 1', 'len(x) % 2', 'FLAG'])}: {line}"
            if draw.random() < 0.15
            else line
        ]
    names = "COUNT, RATE, FLAG, NAME, LAST, LATER, TABLE, OTHER, seen"
    return "\n    ".join(
        ["def wrapper(x, n, meta, items):", f"global {names}", "out = []", *lines, "return out"]
    )


class World:
    def __init__(self, source, wrap):
        self.names = {"__name__": "stateful_world"}
        exec(WORLD, self.names)
        self.run(source)
        self.run("x, n, meta, items = tensor(4), 1, Metadata(tensor(5), 2), [1, 2]")
        self.function = wrap(self.names["wrapper"])

    def run(self, statement):
        exec(statement, self.names)

    def describe(self, *results):
        """Returns the state as plain data, in which what is shared shows, and each tensor's number."""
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
                storage = storages.setdefault(value.untyped_storage().data_ptr(), len(storages))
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
        return state, [*map(walk, results)], storages

    def call(self, driver):
        before = self.describe()[2]
        driver.reset()
        try:
            result = self.function(*(self.names[name] for name in ("x", "n", "meta", "items")))
        except cl.TraceError:
            raise
        except Exception as error:
            # A call that raises has launched nothing, and so stored no tensor that it has made.
            return type(error).__name__
        launches = [sent.unpack("Qqd") for sent in driver.launches]
        return self.describe(result)[:2], [(before.get(p), *rest) for p, *rest in launches]


@pytest.fixture
def settings_restored(monkeypatch):
    monkeypatch.setenv("STATEFUL_WORLD", "0")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with triton.knobs.autotuning.scope(), plain_tensors_on_gpu():
        yield
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True


def compare_one_wrapper(driver, draw):
    """Returns how many calls were compared, and how many of them were checked not to trace."""
    topics = draw.sample([*TOPICS], draw.randint(1, 2))
    source = make_wrapper(draw, topics)
    eager, jitted = World(source, lambda f: f), World(source, cl.jit)
    changes = [change for topic in topics for change in TOPICS[topic][2]] + NEW_ARGUMENTS
    history, last, quiet = [source], None, 0
    for count in range(1, CALLS_OF_A_WRAPPER + 1):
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
    return count, quiet


@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_call_gives_eagers_result_and_state(driver, settings_restored, request, seed):
    calls = quiet = 0
    while calls < request.config.getoption("--state-calls") / SEEDS:
        made = compare_one_wrapper(driver, random.Random(f"{seed} {calls}"))
        calls, quiet = calls + made[0], quiet + made[1]
    assert quiet > calls / 50
