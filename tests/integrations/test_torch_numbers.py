"""An operator that records a gradient converts numbers as torch does, and keeps no stale one."""

import enum

import numpy
import pytest
import torch
from fake_driver import tensors
from sample_kernels import scaled

import cubin_launcher as cl


@pytest.fixture(autouse=True)
def on_gpu(driver):
    with tensors.plain_tensors_on_gpu():
        yield


def test_numbers_of_any_class_reach_the_result():
    def wrapper(x, factor, count, weights):
        return scaled(x), factor * 2, count + 1, weights[0]

    x, three = torch.ones(4, requires_grad=True), enum.IntEnum("Count", {"THREE": 3}).THREE
    op = cl.to_torch(
        wrapper, "numbers::any", (x, 1.0, 1, [1.0]), lambda i, r, g: (g[0], *[None] * 3)
    )
    for factor, count in [(numpy.float64(0.5), three), (10**20, True), (10**30, numpy.int64(7))]:
        assert op(x, factor, count, [2])[1:] == (float(factor) * 2, count + 1, 2.0)
