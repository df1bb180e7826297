"""Wrappers that need real calls between their launches, and what one such call costs."""

import copy
import functools

import corpus
import torch
from llama import decoder_layer
from measure import host_microseconds, print_table, torch_calls_of

import cubin_launcher as cl

SIZE, CHAIN = 16, 50


def wrappers() -> None:
    rows = []
    for name, case in corpus.STAGED.items():
        jitted, given = cl.jit(case.wrapper), case.arguments(SIZE)
        corpus.shorten_autotuning()
        rows.append(compared(name, case.wrapper, jitted, *given, exact=case.exact))
    layer, args, kwargs = decoder_layer(SIZE)
    rows.append(compared("Llama decoder layer", layer, cl.jit(layer), args, kwargs, exact=True))
    print_table(["Host time", "Eager µs", "`cl.jit` µs", "Times faster", "Torch's calls µs"], rows)


def compared(name, plain, jitted, args, kwargs, *, exact) -> list[object]:
    results = [f(*copy.deepcopy(args), **copy.deepcopy(kwargs)) for f in (jitted, plain)]
    corpus.assert_matches(*results, exact=exact)
    calls = {"eager": plain, "jit": jitted}
    calls = {key: functools.partial(f, *args, **kwargs) for key, f in calls.items()}
    calls["torch"] = torch_calls_of(calls["jit"])
    eager, ours, torchs = host_microseconds(calls, calls=20, rounds=40).values()
    return [name, eager, ours, eager / ours, torchs]


def one_call() -> None:
    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(CHAIN):
            x = torch.cos(x)
        return x

    x, jitted = torch.ones(8, device="cuda"), cl.jit(chain)
    assert torch.equal(jitted(x), chain(x))
    calls = {"from Python": lambda: chain(x), "as a real call": lambda: jitted(x)}
    times = {k: t / CHAIN for k, t in host_microseconds(calls, calls=5, rounds=200).items()}
    rows = [[name, time, time - times["from Python"]] for name, time in times.items()]
    print_table(["`torch.cos`", "µs", "µs more"], rows)


if __name__ == "__main__":
    with torch.no_grad():
        one_call()
        wrappers()
