"""Trains a small compiled model whose activation is a CUDA kernel with its own backward kernel."""

import copy

import torch
from square_kernel import square, square_backward, stop_if_there_is_no_gpu

import cubin_launcher as cl

cl.set_build_dir("build")
stop_if_there_is_no_gpu()

batch = cl.TensorSpec((64, 32), "float32")
backward_op = cl.to_torch(square_backward, "example::square_backward", example=(batch, batch))
square_op = cl.to_torch(
    square,
    "example::square",
    example=(batch,),
    backward=lambda inputs, results, grads: (backward_op(inputs[0], grads[0]),),
)


class Model(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 32), torch.nn.Linear(32, 1)
        self.activation = activation

    def forward(self, x):
        return self.second(self.activation(self.first(x)))


def train(model, x, target):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(model(x), target))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


torch.manual_seed(0)
x = torch.randn(256, 8, device="cuda")
target = x[:, :1] * x[:, 1:2]
ours = Model(square_op).cuda()
reference = copy.deepcopy(ours)
reference.activation = torch.square

losses = train(torch.compile(ours, fullgraph=True), x, target)
torch.testing.assert_close(losses, train(reference, x, target), rtol=1e-3, atol=1e-5)
print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, and each step matches torch")
