"""Programs that train through autograd.Functions. Each takes `jit`, which may leave a callable as
it is, and returns what it has seen. On the CPU a launch computes nothing, so there torch does."""

import contextlib
import functools
import gc
import itertools
import warnings
import weakref

import pytest
import torch
import triton
import triton.language as tl
from sample_kernels import note
from torch.autograd import Function, forward_ad
from torch.autograd.function import once_differentiable
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint


@triton.jit
def multiply(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, mask=i < n) * tl.load(b + i, mask=i < n), mask=i < n)


def product(a, b, device):
    if device == "cpu":
        note[1, 1](a, a.numel(), 0.0) if a.dtype == torch.float32 else None
        return torch.einsum("...,...->...", a, b)
    a, b = a.contiguous(), b.contiguous()
    out = torch.empty_like(a)
    multiply[(triton.cdiv(a.numel(), 128),)](a, b, out, a.numel(), BLOCK=128)
    return out


class Product(Function):
    @staticmethod
    def forward(ctx, a, b, device):
        ctx.save_for_backward(a, b)
        ctx.device, ctx.rows = device, len(a)
        return product(a, b, device)

    @staticmethod
    def backward(ctx, grad):
        assert ctx.rows == len(grad)
        pairs = zip(ctx.needs_input_grad, reversed(ctx.saved_tensors), strict=False)
        return *(product(grad, x, ctx.device) if needs else None for needs, x in pairs), None


class WithSetup(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, power=3):
        return x.pow(power)

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.power = inputs
        ctx.save_for_backward(x), ctx.save_for_forward(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return torch.addcmul(torch.zeros_like(x), grad, x.pow(ctx.power - 1), value=ctx.power), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent.exp()  # Unlike the true one, this shows that it was used.


class Marking(Function):
    @staticmethod
    def forward(ctx, x, materializes):
        rank, other = x.cos(), x.sin()
        ctx.mark_dirty(x.exp_()), ctx.mark_non_differentiable(rank)
        ctx.set_materialize_grads(materializes), ctx.save_for_backward(x)
        ctx.seen = []
        return x, rank, other, "text"

    @staticmethod
    @once_differentiable
    def backward(ctx, grad, _, other, __):
        ctx.seen.append(other is None)
        ctx.turns = getattr(ctx, "turns", 0) + 1
        return torch.fmax(grad, ctx.saved_tensors[0]), None


def matmul_for(device):
    class Matmul(Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device)
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a @ b

        @staticmethod
        @torch.amp.custom_bwd(device_type=device)
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            ctx.dtype_seen = (grad @ b.t()).dtype
            return grad @ b.t(), a.t() @ grad

    return Matmul


class Layer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device, self.linear = device, torch.nn.Linear(4, 4, device=device)

    def forward(self, x):
        y = torch.nn.functional.dropout(self.linear(x), 0.25, self.training)
        y = Product.apply(y[:, :4], WithSetup.apply(x.tanh()), self.device)
        return y * 2 + x if x.requires_grad and torch.is_grad_enabled() else y.addcmul(y, x)


def leaves(device, rows, count=2):
    return [torch.randn(rows, 4, device=device, requires_grad=True) for _ in range(count)]


def raised(call):
    with pytest.raises(RuntimeError) as caught:
        call()
    return str(caught.value)[:60]


def needs_input_grad(jit, device):
    apply = jit(Product.apply)
    for rows, needs in [(2, (1, 1)), (3, (1, 0)), (5, (0, 1)), (4, (1, 1)), (3, (0, 0))]:
        a, b = (x.requires_grad_(bool(n)) for x, n in zip(leaves(device, rows), needs, strict=True))
        y = apply(a, b, device)
        y.backward(y.detach().cos()) if any(needs) else None
        yield y, y.grad_fn and y.grad_fn.name(), a.grad, b.grad


def setup_context_and_defaults(jit, device):
    apply = jit(lambda x, *power: WithSetup.apply(x, *power))
    for power in [(), (2,), (), (4,)]:
        (x,) = leaves(device, 3, 1)
        yield torch.autograd.grad(apply(x, *power).sum(), x)


def marks(jit, device):
    apply = jit(Marking.apply)
    for materializes in (True, False, True, False):
        (leaf,) = leaves(device, 3, 1)
        y, rank, other, text = apply(x := leaf.sin(), materializes)
        for _ in range(2):
            y.backward(torch.ones_like(y), retain_graph=True)
        yield y is x, x._version, rank.requires_grad, other.requires_grad, text, leaf.grad
        yield y.grad_fn.seen, y.grad_fn.turns, isinstance(y.grad_fn, Marking._backward_cls)
        yield raised(lambda: apply(leaf, materializes))  # noqa: B023


def version_checks_and_second_backward(jit, device):
    apply = jit(Product.apply)
    for _ in range(3):
        a, b = (x.exp() for x in leaves(device, 3))
        y, z = apply(a, b, device), apply(a, a, device)
        b.sin_(), z.backward(torch.ones_like(z))
        yield [raised(lambda t=t: t.backward(torch.ones_like(t))) for t in (y, z)]


def hooks(jit, device):
    layer = jit(Layer(device))
    for _ in range(3):
        seen, (x,) = [], leaves(device, 3, 1)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: seen.append(t.shape) or t.detach().flip(0),  # noqa: B023
            lambda t: seen.append("unpacked") or t,  # noqa: B023
        ):
            y = layer(x)
        y.register_hook(lambda grad: grad.sin()), x.register_hook(seen.append)
        y.sum().backward()
        yield seen, layer.linear.weight.grad.clone()


def checkpoints(jit, device):
    inner = jit(Layer(device))
    outer = jit(lambda x, kind: checkpoint(inner, x, use_reentrant=kind))
    for rows, is_reentrant in enumerate([False, True] * 3, 2):
        (x,) = leaves(device, rows, 1)
        y = checkpoint(inner, x, use_reentrant=is_reentrant)
        outer(y, is_reentrant).sum().backward()
        yield x.grad, inner.linear.weight.grad.clone(), torch.rand(1, device=device)


def autocast(jit, device):
    apply = jit(matmul_for(device).apply)
    for is_on in (False, True) * 3:
        a, b = leaves(device, 4)
        with torch.autocast(device, torch.bfloat16, enabled=is_on):
            y = apply(a, b)
        y.backward(torch.ones_like(y))
        yield y, y.grad_fn.dtype_seen, a.grad, b.grad


def double_backward(jit, device):
    apply, once = jit(WithSetup.apply), jit(Marking.apply)
    for creates in (False, True, False, True):
        (x,) = leaves(device, 3, 1)
        (grad,) = torch.autograd.grad(apply(x).sum(), x, create_graph=creates)
        yield grad, creates and torch.autograd.grad(grad.sum(), x)
        (grad,) = torch.autograd.grad(
            once(x.sin(), True)[0].square().sum(), x, create_graph=creates
        )
        yield raised(grad.sum().backward)


def forward_mode(jit, device):
    function = jit(lambda x: (WithSetup.apply(x), x[1:].t()))
    product = jit(lambda x: Product.apply(x, x, device))
    for is_dual in (False, True, False, True):
        x = torch.randn(3, 4, device=device)
        with forward_ad.dual_level() if is_dual else contextlib.nullcontext():
            x = forward_ad.make_dual(x, x.cos()) if is_dual else x
            yield [(*forward_ad.unpack_dual(y),) for y in function(x)]
            yield raised(lambda: product(x)) if is_dual else product(x)  # noqa: B023


def transforms(jit, device):
    # With no plain tensor, a torch without CUDA would not count as the caller.
    total = jit(lambda _, x: WithSetup.apply(x).logsumexp(0)[..., 0])
    function = functools.partial(total, torch.ones(1, device=device))
    for _ in range(2):
        (x,) = leaves(device, 3, 1)
        yield torch.autograd.grad(function(x), x), torch.func.grad(function)(x)
        yield torch.vmap(function)(x[None])
        yield torch.vmap(lambda y: y * function(x))(x)  # noqa: B023


def nothing_waits_for_a_collection(jit, device):
    gc.disable()
    try:
        layer = Layer(device)
        reference = weakref.ref(layer.linear.weight.untyped_storage())
        for rows in (2, 3):
            Product.apply(layer.linear.weight, layer.linear.weight, device).sum().backward()
            jit(Product.apply)(
                layer.linear(leaves(device, rows)[0]), *leaves(device, rows, 1), device
            ).sum().backward()
        del layer
        yield reference() is None
    finally:
        gc.enable()


def saved_tensors_are_freed(jit, device):
    apply = jit(Product.apply)
    gc.disable()
    try:
        for runs_backward in (True, False, True, False):
            a, b = (x.sin() for x in leaves(device, 3))
            reference, y = weakref.ref(a.untyped_storage()), apply(a, b, device)
            del a, b
            yield reference() is None
            y = y.backward(torch.ones_like(y)) or y if runs_backward else None
            yield reference() is None
    finally:
        gc.enable()


def training_loop(jit, device):
    model = torch.nn.Sequential(*(jit(Layer(device)) for _ in range(2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(8):
        model.train(step != 5)
        loss = model(torch.randn(2 + step % 3, 4, device=device)).square().mean()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        yield loss


def replaced_backward(jit, device):
    class Changing(WithSetup):
        pass

    apply = jit(lambda x: Changing.apply(x))
    for backward in (torch.sin, torch.cos, torch.sin):
        Changing.backward = staticmethod(lambda ctx, grad, f=backward: (f(grad), None))
        (x,) = leaves(device, 3, 1)
        yield torch.autograd.grad(apply(x), x, x)


class Aliasing(Function):
    @staticmethod
    def forward(ctx, x, other):
        y = torch.empty_like(x)
        ctx.flat, ctx.note = y.view(-1), ctx.metadata if x.requires_grad else None
        ctx.save_for_backward(y.detach())
        torch.exp(x, out=y) if len(x) == 2 else None
        return y, other, x.t()

    @staticmethod
    def backward(ctx, grad, *_):
        return grad, None


def outputs_are_views_where_they_are_in_eager(jit, device):
    apply = jit(Aliasing.apply)
    for is_enabled, needs, rows in itertools.product((True, False), (True, False), (2, 3, 3)):
        x, other = (
            torch.ones(rows, 4, device=device).requires_grad_(needs),
            torch.ones(1, device=device),
        )
        with torch.set_grad_enabled(is_enabled):
            outputs = apply(x, other) if is_enabled or not needs else apply(x.detach(), x[0])
        yield [(y._is_view(), y.requires_grad) for y in outputs], outputs[0].sin_().requires_grad


def checkpoint_frees_what_eager_frees(jit, device):
    layer = jit(Layer(device))
    for turn in range(4):
        gc.collect(), gc.disable()
        try:
            x = leaves(device, 3, 1)[0].sin()
            reference = weakref.ref(x.untyped_storage())
            checkpoint(lambda x: layer(x.cos()), x, use_reentrant=False).sum().backward()
            del x
            yield turn < 2 or reference() is None  # A call that traces may hold more.
        finally:
            gc.enable()


def graphs_of_torchs_tracers(jit, device):
    function = jit(lambda x: WithSetup.apply(x[1:].t()))
    x, other = (torch.randn(3, 4, device=device) for _ in range(2))
    function(x)
    yield make_fx(lambda x: function(x))(x)(other)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield torch.jit.trace(lambda x: function(x), x, check_trace=False)(other)


CASES = [
    *(outputs_are_views_where_they_are_in_eager, checkpoint_frees_what_eager_frees),
    graphs_of_torchs_tracers,
    *(needs_input_grad, setup_context_and_defaults, marks, version_checks_and_second_backward),
    *(hooks, checkpoints, autocast, double_backward, forward_mode, transforms),
    *(saved_tensors_are_freed, nothing_waits_for_a_collection, training_loop, replaced_backward),
]
FREEING = saved_tensors_are_freed, nothing_waits_for_a_collection


def outcomes_of(case, jit, device):
    torch.manual_seed(0)
    return [repr(outcome) for outcome in case(jit, device)]
