"""State of every kind that a wrapper can reach. A test loads it once for eager, once for jit."""

import collections
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import heapq
import json
import logging
import math
import operator
import os
import random
import struct
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch
import triton
from sample_kernels import note

import cubin_launcher as cl

log = logging.getLogger("stateful_world")
libc = ctypes.CDLL(None)
MISSING = object()


def tensor(size):
    return torch.zeros(size)


class Mode(enum.Enum):
    FAST = 1
    SAFE = 2


Shape = collections.namedtuple("Shape", "rows columns")


class Base:
    scale = 2
    calls = 0

    def factor(self):
        return self.scale


class Config(Base):
    def __init__(self):
        self.size, self.rate, self.name, self.flag = 3, 0.5, "a", True
        self.mode, self.dtype, self.shape = Mode.FAST, torch.float32, Shape(2, 3)
        self.table, self.sizes, self.step = tensor(4), [1, 2, 3], 0
        self.inner = types.SimpleNamespace(depth=1)
        self.marker = MISSING

    @property
    def doubled(self):
        return 2 * self.size

    @doubled.setter
    def doubled(self, value):
        self.size = value // 2

    @functools.cached_property
    def lazy(self):
        return self.size + 100

    def factor(self):
        return super().factor() + 1

    @classmethod
    def class_scale(cls):
        return cls.scale


class Slotted:
    __slots__ = ("count", "weight")

    def __init__(self):
        self.count, self.weight = 0, tensor(3)


class Dynamic:
    def __init__(self):
        vars(self)["values"] = {"width": 4}

    def __getattr__(self, name):
        try:
            return self.values[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name, value):
        self.values[name] = value

    def __getitem__(self, key):
        return self.values[key]

    def __len__(self):
        return len(self.values)

    def __call__(self, number):
        return number + self.values["width"]


@dataclasses.dataclass
class Metadata:
    lengths: torch.Tensor
    longest: int
    is_prefill: bool = False
    unread: object = None


@dataclasses.dataclass(frozen=True)
class Key:
    size: int


@dataclasses.dataclass
class Output(collections.OrderedDict):
    hidden: object = None
    count: object = None

    def __post_init__(self):
        self["hidden"] = self.hidden


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(tensor(5), requires_grad=False)
        self.register_buffer("bias", tensor(2))
        self.epsilon = 0.25

    def forward(self, x):
        note[1, 1](self.weight, len(self.weight), self.epsilon if self.training else 0.0)
        return x[1:] if self.bias is None else x


class Count(int):
    pass


class ById:
    def __hash__(self):
        return id(self)


def make_counter():
    count = 0

    def counter(step=1):
        nonlocal count
        count += step
        return count

    return counter


def helper(number, offset=1):
    return number * 2 + offset


@functools.lru_cache
def block_for(key):
    return BLOCK * (key.size if isinstance(key, Key) else key)


@functools.cache
def workspace():
    return tensor(BLOCK)


@cl.untraced
def touch(number, own, array):
    """Changes what the wrapper may have read before, and what it has made."""
    global COUNT, TABLE
    COUNT, TABLE, config.step = COUNT + 1, tensor(len(TABLE) % 3 + 1), config.step + number
    options["a"], sizes[:] = number, sizes[::-1]
    own.append(len(array))
    return [COUNT, array]


@cl.untraced
def stop_at(values, first, kind):
    if values[0] == first:
        raise kind("stopped")


@cl.untraced
def from_another_thread(*arguments):
    """Makes the same call on a second thread, while this one is in the middle of it."""
    if threading.current_thread().name.startswith("second"):
        return None
    with ThreadPoolExecutor(1, "second") as pool:
        return pool.submit(globals()["under_test"], *arguments).result()


def guarded(array, number):
    try:
        return len(array.unfold(0, data[0].item() + 2, 1))
    except RuntimeError:
        return -number
    finally:
        note[1, 1](TABLE, number, 3.0)


def sum_of(array):
    if sums.get("key") != (id(array), array._version):
        sums.update(key=(id(array), array._version), array=array, value=array.cumprod(0)[-1].item())
    return sums["value"]


def untraceable(array):
    config.step += 1
    note[1, 1](array, array.isnan().any().item() + 1, 4.0)
    return time.time() > 0


has_grad, sums = cl.untraced(lambda: torch.is_grad_enabled()), {}
data, steps, FIRST, ONE = torch.tensor([1, 3]), torch.zeros(1), torch.tensor([0]), torch.ones(1)
COUNT, BLOCK, RATE, FLAG, NAME, LAST = 0, 8, 1.5, False, "first", None
TABLE, OTHER = tensor(6), tensor(7)
config, slotted, dynamic, counter = Config(), Slotted(), Dynamic(), make_counter()
alias, bound, applied = Config(), config.factor, functools.partial(helper, offset=5)
model = torch.nn.Sequential(Layer(), Layer())
sizes, seen, outputs, tensors = [4, 2], [], [], [tensor(2), tensor(3)]
options, cache, warned = {"a": 1, "nested": {"b": [1, 2]}}, {}, set()
counts, recent = collections.defaultdict(int), collections.deque(maxlen=2)
order, heap = collections.OrderedDict(a=1, b=2), [5]
by_object, by_weak_key, by_id = {config: 1}, weakref.WeakKeyDictionary({config: 2}), {id(config): 3}
array, local, variable = numpy.arange(4), threading.local(), contextvars.ContextVar("v", default=1)
Choice, count, keyed = enum.Enum("Choice", {"ONLY": alias}), Count(2), ById()
proxy, members, launch = weakref.proxy(config), weakref.WeakSet([alias]), triton.Config({"B": 8})
by_hash, layout, pick = {keyed: 1}, struct.Struct("ii"), operator.itemgetter(0)
