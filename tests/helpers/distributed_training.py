"""Trains under DDP and FSDP2, with cl.jit and with cl.patch. Its argument is "cpu" or "cuda"."""

import contextlib
import functools
import sys

import torch
import torch.distributed as dist
from gradient_cases import Layer
from torch.distributed.fsdp import fully_shard

import cubin_launcher as cl


def gradients(device, is_sharded, route):
    torch.manual_seed(0)
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    jit = cl.jit if route == "jit" else lambda layer: layer
    shard = functools.partial(fully_shard, mesh=mesh) if is_sharded else lambda layer: layer
    model = shard(torch.nn.Sequential(jit(shard(Layer(device))), shard(jit(Layer(device)))))
    model = model if is_sharded else torch.nn.parallel.DistributedDataParallel(model)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
    with cl.patch("gradient_cases") if route == "patch" else contextlib.nullcontext():
        for rows in (2, 3, 4, 3):
            model(torch.randn(rows, 4, device=device, requires_grad=True)).sum().backward()
            seen += [
                p.grad.full_tensor() if is_sharded else p.grad.clone() for p in model.parameters()
            ]
            optimizer.step(), optimizer.zero_grad()
    return seen


def compare(device):
    for is_sharded in (False, True):
        expected = gradients(device, is_sharded, "eager")
        for route in ("jit", "patch"):
            torch.testing.assert_close(gradients(device, is_sharded, route), expected)
            print(f"{'FSDP2' if is_sharded else 'DDP'} with cl.{route}: as in eager")


if __name__ == "__main__":
    dist.init_process_group()
    compare(sys.argv[1])
    dist.destroy_process_group()
