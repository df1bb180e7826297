"""What it costs a warm call to read, check and store Python state outside its arguments."""

import types
from collections.abc import Callable
from typing import Any

import torch
from fla.modules import RMSNorm, ShortConvolution
from liger_kernel.transformers.rms_norm import LigerRMSNorm
from measure import Call, host_microseconds, print_table
from small_kernels import add_first, add_twenty

import cubin_launcher as cl

VALUES, TENSORS = 200, 9


def reading(expression: str, names: dict[str, Any]) -> Callable[..., None]:
    """A wrapper that adds up VALUES values, where `expression` spells the one with index `i`."""
    total = " + ".join(expression.format(i=i) for i in range(VALUES))
    source = f"def wrapper(a, b, out): add_first[(1,)](a, b, out, {total})"
    exec(source, namespace := {"add_first": add_first, **names})
    return cl.jit(namespace["wrapper"])


def guarded_values(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    numbers = {f"v{i}": 1000 + i for i in range(VALUES)}
    holder = type("Holder", (), {})()
    vars(holder).update(numbers)
    functions = {
        "none": reading("(1000 + {i})", {}),
        "a global": reading("v{i}", numbers),
        "an attribute": reading("holder.v{i}", {"holder": holder}),
        "a class's attribute": reading("Kind.v{i}", {"Kind": type("Kind", (), numbers)}),
        "a dict's item": reading("table['v{i}']", {"table": numbers}),
    }
    for function in functions.values():
        function(a, b, out.zero_())
        assert out[0] == a[0] + b[0] + sum(numbers.values())
    calls = {name: lambda f=f: f(a, b, out) for name, f in functions.items()}
    times = host_microseconds(calls, calls=200, rounds=150)
    base = times.pop("none")
    rows = [[name, 1000 * (time - base) / VALUES] for name, time in times.items()]
    print_table(["Guarded value", "ns each"], rows)


class Weights(torch.nn.Module):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.a, self.b, self.c, self.d, self.e, self.f, self.g, self.h, self.i = map(
            torch.nn.Parameter, tensors
        )

    def forward(self, out: torch.Tensor) -> None:
        add_up(self, out)


def add_up(x: Any, out: torch.Tensor) -> None:
    add_twenty[(1,)](x.a, x.b, x.c, x.d, x.e, x.f, x.g, x.h, x.i, out, *[2] * 10)


def found_tensors(out: torch.Tensor) -> None:
    tensors = [*torch.randint(99, (TENSORS, 1024), device="cuda").float()]
    holder = types.SimpleNamespace(**dict(zip("abcdefghi", tensors, strict=True)))
    passed = cl.jit(lambda *args: add_twenty[(1,)](*args, *[2] * 10) and None)
    in_object, in_module, given = cl.jit(add_up), cl.jit(Weights(tensors)), (*tensors, out)
    calls: dict[str, Call] = {
        "arguments": lambda: passed(*given),
        "an object": lambda: in_object(holder, out),
        "a module, with its checks for hooks": lambda: in_module(out),
    }
    for call in calls.values():
        out.zero_(), call()
        assert out[0] == sum(x[0] for x in tensors) + 20
    times = host_microseconds(calls, calls=200, rounds=150)
    rows = [[name, t, (t - times["arguments"]) / TENSORS] for name, t in times.items()]
    print_table([f"{TENSORS} tensors in", "µs", "µs more for each"], rows)


UNRELATED = CALLS = 0


def changing_globals(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    @cl.jit
    def plain(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        add_first[(1,)](a, b, out, 16)

    @cl.jit
    def counting(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        global CALLS
        CALLS += 1
        add_first[(1,)](a, b, out, 16)

    def after_store(namespace: dict[str, Any]) -> Call:
        def call() -> None:
            namespace["UNRELATED"] += 1
            plain(a, b, out)

        return call

    calls = {
        "the caller changes a dict of its own": after_store({"UNRELATED": 0}),
        "the caller changes an unrelated global": after_store(globals()),
        "the wrapper does `CALLS += 1`": lambda: counting(a, b, out),
    }
    times = host_microseconds(calls, calls=200, rounds=150)
    assert (plain.trace_count, counting.trace_count) == (1, 2) and CALLS > 200
    first = next(iter(times.values()))
    print_table(
        ["In each call", "µs", "÷ the first"], [[n, t, t / first] for n, t in times.items()]
    )


def modules() -> None:
    x, rows = torch.randn(2, 16, 1024, device="cuda", dtype=torch.bfloat16), []
    for name, module in {
        "Liger's `LigerRMSNorm`": LigerRMSNorm(1024),
        "FLA's `RMSNorm`": RMSNorm(1024),
        "FLA's `ShortConvolution`": ShortConvolution(1024, 4),
    }.items():
        jitted = cl.jit(module.to(x))
        torch.testing.assert_close(jitted(x), module(x))
        calls = {"eager": lambda m=module: m(x), "jit": lambda m=jitted: m(x)}
        eager, ours = host_microseconds(calls, calls=50, rounds=40).values()
        rows.append([name, eager, ours, eager / ours])
    print_table(["Module", "Eager µs", "`cl.jit(module)` µs", "Times faster"], rows)


@torch.no_grad()
def main() -> None:
    a, b, out = torch.randint(99, (3, 1024), device="cuda").float()
    guarded_values(a, b, out)
    found_tensors(out)
    changing_globals(a, b, out)
    modules()


if __name__ == "__main__":
    main()
