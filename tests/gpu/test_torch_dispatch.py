"""Values that only a GPU shows: autocast rules, aliases in compiled graphs, empty selections."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from sample_kernels import bumped, scaled

import cubin_launcher as cl

_serials = itertools.count()


@triton.jit
def _flip(source, target, n):
    tl.store(target + n - 1 - tl.program_id(0), tl.load(source + tl.program_id(0)))


def flip_into(source, target):
    _flip[(len(source),)](source, target, len(source))


def bump_both(a, b):
    bumped(a)
    bumped(b)


def bump_then_read(written, read):
    bumped(written)
    return scaled(read)


def operator(wrapper, count, **options):
    example = (cl.TensorSpec((16,), "float32"),) * count
    return cl.to_torch(wrapper, f"dispatch::op{next(_serials)}", example, **options)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def test_custom_op_gets_its_conversions_and_its_autocast_rule():
    @torch.library.custom_op("dispatch::doubled", mutates_args=())
    def doubled(x: torch.Tensor, value: float) -> tuple[torch.Tensor, torch.Tensor]:
        return x * 2, torch.full(x.shape, value, device=x.device)

    doubled.register_autocast("cuda", torch.float32)
    jitted = cl.jit(lambda x, value: doubled(x, value))
    x = torch.full((4,), 60000.0, dtype=torch.float16, device="cuda")
    for enabled, value in itertools.product((False, True, False), (2, 3)):
        with torch.autocast("cuda", enabled=enabled):
            torch.testing.assert_close(jitted(x, value), doubled(x, value), rtol=0, atol=0)
    assert jitted.trace_count == 2


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_graph_gives_eagers_values_whatever_overlaps(backend):
    def model(flip, both, then_read, x):
        flip(x.clone(), x)
        y = x + 1
        both(y, y)
        both(y[1:], y[:-1])
        return then_read(y, y), then_read(y[:-2], y[2:]), then_read(y, y.clone()), y

    wrappers = (flip_into, bump_both, bump_then_read)
    operators = [operator(wrapper, 2) for wrapper in wrappers]
    compiled = torch.compile(lambda x: model(*operators, x), fullgraph=True, backend=backend)
    ours, theirs = (torch.arange(2.0**16, device="cuda") for _ in range(2))
    torch.testing.assert_close(compiled(ours), model(*wrappers, theirs), rtol=0, atol=0)
    assert torch.equal(ours, theirs)


def test_tensor_that_is_given_twice_has_one_copy():
    x = torch.arange(16.0, device="cuda")
    assert torch.equal(operator(bump_then_read, 2, writes=())(x, x), 2 * (x + 1))
    assert x[0] == 0


def test_selection_of_any_size_and_its_gradient():
    plain = operator(scaled, 1)
    op = operator(scaled, 1, backward=lambda inputs, results, grads: (plain(grads[0]),))
    compiled = torch.compile(lambda x, mask: op(x[mask]), fullgraph=True)
    x = torch.randn(16, device="cuda", requires_grad=True)
    for count in (5, 0, 1, 16):
        mask = torch.arange(16, device="cuda") < count
        y = compiled(x, mask)
        assert torch.equal(y, 2 * x[mask])
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2.0 * mask)
