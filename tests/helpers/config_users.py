"""Wrappers whose grid, heuristics or pre_hook leave something behind that the config decides.

Each takes a function that makes an autotuner of `increment`, and returns the wrapper. That gives
the number of programs that were launched.
"""

import ctypes
import dataclasses
import functools
import threading
import types

import numpy
import triton
from sample_kernels import blocks_for


@dataclasses.dataclass(slots=True)
class Slotted:
    programs: int = 0

    def grid(self, meta):
        self.programs = triton.cdiv(meta["n"], meta["BLOCK"])
        return (self.programs,)


def in_a_variable(tune):
    def wrapper(x):
        def grid(meta):
            nonlocal programs
            programs = triton.cdiv(len(x), meta["BLOCK"])
            return (programs,)

        programs = None
        kernel[grid](x, len(x))
        return len(x[:programs])

    kernel = tune()
    return wrapper


def _keeping(make, put, get):
    def build(tune):
        def wrapper(x):
            def grid(kept, meta):
                put(kept, programs := triton.cdiv(len(x), meta["BLOCK"]))
                return (programs,)

            kernel[functools.partial(grid, kept := make())](x, len(x))
            return get(kept)

        kernel = tune()
        return wrapper

    return build


def in_slots(tune):
    kernel = tune()
    return lambda x: (kernel[(kept := Slotted()).grid](x, len(x)), kept.programs)[1]


def past_a_real_call(tune):
    def wrapper(x):
        kernel[(kept := Slotted()).grid](x, len(x))
        x.exp()
        return kept.programs

    kernel = tune()
    return wrapper


def in_a_store(tune):
    def wrapper(x):
        kernel[(kept := Slotted()).grid](x, len(x))
        last.programs = kept.programs
        return last.programs

    kernel, last = tune(), Slotted()
    return wrapper


def in_a_default(tune):
    def wrapper(x):
        kept = Slotted()

        def grid(meta, kept=kept):
            return kept.grid(meta)

        kernel[grid](x, len(x))
        return kept.programs

    kernel = tune()
    return wrapper


def in_a_choice_of_lists(tune):
    def wrapper(x):
        def grid(meta):
            nonlocal chosen
            chosen = lists[meta["BLOCK"]]
            return blocks_for(len(x))(meta)

        chosen, lists = None, {block: [block] for block in (16, 32, 64, 128)}
        kernel[grid](x, len(x))
        return next(len(x) // block for block, own in lists.items() if own is chosen)

    kernel = tune()
    return wrapper


@dataclasses.dataclass(frozen=True)
class Frozen:
    programs: int


class Struct(ctypes.Structure):
    _fields_ = (("value", ctypes.c_int),)


def _put_value(kept, value):
    kept.value = value


def _put_one_list_twice(kept, value):
    kept["a"] = kept["b"] = [value, 0]


def _get_through_both(kept):
    kept["a"][1] = kept["a"][0]
    return kept["b"][1]


def _new_class():
    return type("Kept", (), {})


def _put_first(array, value):
    array[0] = int(value)


IN_THE_CALL = {
    "variable": in_a_variable,
    "slots": in_slots,
    "stored": in_a_store,
    "list": _keeping(list, list.append, sum),
    "dict": _keeping(dict, lambda kept, n: kept.update(grid=(n,)), lambda kept: kept["grid"][0]),
    "default": in_a_default,
    "class": _keeping(_new_class, lambda k, n: setattr(k, "n", n), lambda k: k.n),
    "function": _keeping(lambda: lambda: 0, lambda k, n: setattr(k, "n", n), lambda k: k.n),
    "choice of lists": in_a_choice_of_lists,
    "frozen": _keeping(list, lambda kept, n: kept.append(Frozen(n)), lambda k: k[0].programs),
    "one list twice": _keeping(dict, _put_one_list_twice, _get_through_both),
    "struct": _keeping(Struct, _put_value, lambda kept: kept.value),
    "c_int": _keeping(ctypes.c_int, _put_value, lambda kept: kept.value),
    "thread-local": _keeping(threading.local, _put_value, lambda kept: kept.value),
    "bytes": _keeping(lambda: bytearray(1), _put_first, lambda kept: kept[0]),
    "set": _keeping(set, set.add, sum),
    "text": _keeping(list, lambda kept, n: kept.append(f"{n}"), lambda kept: int(*kept)),
    "attribute": _keeping(types.SimpleNamespace, lambda k, n: setattr(k, "n", n), lambda k: +k.n),
    "array": _keeping(lambda: numpy.zeros(1, int), _put_first, lambda kept: int(kept[0])),
}


def by_a_hook(tune):
    seen = []
    kernel = tune(pre_hook=lambda named: seen.append(named["n"] // named["BLOCK"]))
    return _reading(kernel, lambda: seen[-1])


def by_an_object(tune):
    kept = Slotted()
    inner = tune(pre_hook=kept.grid)
    return _reading(triton.heuristics({})(inner), lambda: kept.programs)


def _reading(kernel, read):
    return lambda x: (kernel[blocks_for(len(x))](x, len(x)), read())[1]


OUTSIDE = {"hook": by_a_hook, "hook's object": by_an_object}
WRAPPERS = {**IN_THE_CALL, **OUTSIDE, "real call": past_a_real_call}
