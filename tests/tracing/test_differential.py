"""Generated wrappers, run eagerly by torch and Triton and natively by cl.jit, send the same."""

import io
import math
import random
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from elftools.elf.elffile import ELFFile
from fake_driver.tensors import gpu
from triton.backends.compiler import GPUTarget

import cubin_launcher as cl
from cubin_launcher.tracing.self_test import check_hooks
from cubin_launcher.tracing.trace import Trace

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps being traced")


@triton.jit(do_not_specialize=["strides"])
def probe(x, size, strides, real):
    tl.store(x + size + strides, real)


VIEWS = """
t.unsqueeze({dim}) ; t.squeeze() ; t.squeeze({dim}) ; t.transpose(0, {dim}) ; t.movedim(0, -1)
t[1:] ; t[..., :n] ; t[-n:] ; t[::2] ; t[:, n:-1] ; t[{dim}] ; t[..., n] ; t[None, ..., None]
t.view(-1) ; t.view(-1, t.shape[-1]) ; t.view(t.shape[0], 1, -1) ; t.view(*t.shape) ; t.view(2, -1)
t.unflatten({dim}, (1, -1)) ; t.narrow({dim}, 1, n) ; t.chunk(2, {dim})[-1] ; t.split(2)[0]
t.expand(2, *t.shape) ; t.expand(*[n if size == 1 else -1 for size in t.shape]) ; t.unbind({dim})[0]
torch.empty_like(t) ; t.new_empty(t.shape[::-1]) ; torch.empty((n, *t.shape[1:]), device=t.device)
t.view(torch.int32) ; t.detach() ; t if t.is_contiguous() else t[0] ; t if n > t.numel() else t.mT
"""
NUMBERS = """
n + t.numel() ; t.shape[{dim}] ; len(t) ; n // 2 - 1 ; -n % 3 ; min(n, t.size(0)) ; max(n, 2)
triton.cdiv(t.numel(), 4) ; triton.next_power_of_2(n) ; int(s * n) ; math.ceil(t.numel() / 3)
n if isinstance(n, int) else 0 ; 1 if isinstance(s, float) and type(t.shape[0]) is int else 7
n + 1 if t.data_ptr() % 16 else n ; {{0: 4, 1: 5}}.get(n, 6)
t.ndim if n else -1 ; t.stride({dim}) % 5
"""
REALS = "s * 0.1 + n ; s / (n + 1) ; math.sqrt(abs(s)) ; float(t.numel()) ; -s if s > 0 else s"
LAUNCH = """
    weighted = sum(stride * 31**dim for dim, stride in enumerate(t.stride())) % 100003
    probe[(t.numel() % 7, t.ndim + 1)](t.view(torch.float32), n, weighted, s)"""


def random_wrapper(rng):
    def pick(options):
        return rng.choice(options.strip().replace("\n", " ; ").split(" ; ")).format(
            dim=rng.choice([0, 1, -1])
        )

    source = "def wrapper(x, n, s):\n    t = x"
    for _ in range(rng.randint(1, 3)):
        source += f"\n    t = {pick(VIEWS)}"
        source += rng.choice([f"\n    n = {pick(NUMBERS)}", f"\n    s = {pick(REALS)}", ""])
        source += LAUNCH
    source += "\n    return t, n, s"
    namespace = {"math": math, "torch": torch, "triton": triton, "probe": probe}
    exec(source, namespace)
    return namespace["wrapper"], source


def random_input(rng, rank):
    shape = [rng.choice([0, 1, 1, 2, 2, 3, 4, 6, 16]) for _ in range(rank)]
    order = rng.sample(range(rank), rank) if rng.random() < 0.3 else range(rank)
    strides, step = [0] * rank, rng.choice([1, 1, 1, 1, 2])
    for dim in reversed(order):
        strides[dim] = rng.choice([step] * 9 + [0])
        step *= max(shape[dim], 1) + (rng.random() < 0.1)
    return torch.empty(step + 4).as_strided(shape, strides, rng.choice([0, 0, 1, 4]))


@pytest.fixture
def eager_launches(monkeypatch):
    """Triton's own JIT, on a driver that records what its launcher is given."""
    launches = []

    def make_launcher(source, metadata):
        def launch(x, y, z, stream, code, *rest):
            values = zip(rest[4:], source.signature.values(), strict=True)
            live = [value for value, kind in values if kind != "constexpr"]
            if x * y * z:
                launches.append((code, (x, y, z), live[0].data_ptr(), *live[1:]))

        return launch

    def load_binary(name, cubin, *_):
        code = ELFFile(io.BytesIO(cubin)).get_section_by_name(f".text.{name}").data()
        return name, code, 0, 0, 1024

    recorder = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=make_launcher,
        utils=SimpleNamespace(
            load_binary=load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", recorder)
    yield launches
    probe.device_caches.clear()


def located(address, x):
    """Within the input exactly; within a fresh buffer, as far as Triton can tell."""
    offset = address - x.untyped_storage().data_ptr()
    return (
        offset
        if 0 <= offset < x.untyped_storage().nbytes()
        else ("elsewhere", address % 64, not address)
    )


def outcome(function, x, *numbers):
    try:
        t, *numbers = function(x, *numbers)
    except (RuntimeError, IndexError, ValueError) as error:
        assert not isinstance(error, cl.Error), error
        return None
    return t.dtype, t.shape, t.stride(), located(t.data_ptr(), x), numbers


@pytest.mark.parametrize("seed", range(10))
def test_launches_equal_eager_tritons(driver, eager_launches, seed):
    rng, reused = random.Random(seed), 0
    for _ in range(20):
        (wrapper, source), rank = random_wrapper(rng), rng.randint(2, 3)
        jitted = cl.jit(wrapper)
        for _ in range(30):
            x, numbers = random_input(rng, rank), (rng.choice([0, 1, 2, 3, 16]), rng.uniform(-2, 2))
            context = f"{source}\n{x.shape} {x.stride()} {numbers}"
            driver.reset()
            eager_launches.clear()
            expected, traces = outcome(wrapper, x, *numbers), jitted.trace_count
            assert outcome(jitted, gpu(x), *numbers) == expected, context

            sent = []
            for launch in driver.launches:
                address, *values = launch.unpack("Q" + "i" * (len(launch.params) - 4) + "fQQ")[:-2]
                sent.append((launch.code, launch.grid, located(address, x), *values))
            wanted = [
                (code, grid, located(address, x), *values, torch.tensor(real).item())
                for code, grid, address, *values, real in eager_launches
            ]
            assert sent == (wanted if expected else []), context
            reused += bool(sent) and jitted.trace_count == traces
    assert reused > 20  # Plans must have served calls that they were not traced for.


COMPUTATIONS = [
    lambda x, y: (x.clone(), x.contiguous(), x.half(), x.reshape(-1), x.flatten(1)),
    lambda x, y: (x + y, x[:1] * y, y[..., :1] - x, x * 2, torch.zeros_like(y), x.sum(1)),
]


@pytest.mark.parametrize("function", COMPUTATIONS)
def test_computed_results_have_eagers_strides(driver, monkeypatch, function):
    # Only the layouts matter here, and every shape would compile kernels of its own.
    check_hooks()
    monkeypatch.setattr(Trace, "add_call", lambda *_: None)
    rng, jitted = random.Random(0), cl.jit(function)
    for _ in range(150):
        x = random_input(rng, 3)
        y = rng.choice(
            [torch.empty_like(x), torch.empty(x.shape), torch.empty(x.shape[::-1]).permute(2, 1, 0)]
        )
        layouts = [
            [(t.shape, t.stride()) for t in r] for r in (jitted(gpu(x), gpu(y)), function(x, y))
        ]
        assert layouts[0] == layouts[1], (x.shape, x.stride(), y.stride())
