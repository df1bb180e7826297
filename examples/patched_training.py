"""Trains a small model with one line of cubin_launcher, and prints the patch's report."""

import copy

import torch
from square_kernel import backward_kernel, forward_kernel, stop_if_there_is_no_gpu

import cubin_launcher as cl

cl.set_build_dir("build")
stop_if_there_is_no_gpu()


class Square(torch.autograd.Function):
    """It is written as a package such as liger-kernel would write it, with no cl.jit."""

    @staticmethod
    def forward(ctx, x):
        y, n = torch.empty_like(x := x.contiguous()), x.numel()
        forward_kernel[(n + 255) // 256, 256](x, y, n)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx, n = torch.empty_like(x), x.numel()
        backward_kernel[(n + 255) // 256, 256](x, dy.contiguous(), dx, n)
        return dx


def train(layers, x, target):
    optimizer, losses = torch.optim.SGD(layers.parameters(), lr=0.01), []
    for step in range(100):
        rows = slice(128 + step)  # No two batches have the same size.
        predicted = layers[1](Square.apply(layers[0](x[rows])))
        losses.append(torch.nn.functional.mse_loss(predicted, target[rows]))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


torch.manual_seed(0)
x = torch.randn(256, 8, device="cuda")
target = x[:, :1] * x[:, 1:2]
layers = torch.nn.ModuleList([torch.nn.Linear(8, 32), torch.nn.Linear(32, 1)]).cuda()
expected = train(copy.deepcopy(layers), x, target)

with cl.patch("__main__") as patch:  # For a real model: cl.patch("liger_kernel", "fla")
    losses = train(layers, x, target)

torch.testing.assert_close(losses, expected)
print(patch.report())
print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, and each step matches torch")
