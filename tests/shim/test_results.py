"""The shim makes torch's tensors itself; they must behave as those that torch makes."""

import gc

import pytest
import torch
from fake_driver.tensors import empty, gpu, watched_allocations
from sample_kernels import scaled

import cubin_launcher as cl
from cubin_launcher.compat import torch_api

pytestmark = [pytest.mark.usefixtures("driver"), pytest.mark.filterwarnings("ignore:ComplexHalf")]


def test_results_have_every_dtype():
    dtypes = list(torch_api.DTYPES.values())
    made = cl.jit(lambda x: [x.new_empty(3, dtype=dtype) for dtype in dtypes])(empty(1))
    assert [(x.dtype, x.untyped_storage().nbytes()) for x in made] == [
        (dtype, 3 * dtype.itemsize) for dtype in dtypes
    ]


def test_result_owns_storage_that_can_grow_and_can_get_gradients():
    result = cl.jit(scaled)(empty(4))
    assert result.resize_(1000).fill_(2).requires_grad_().square().sum().backward() is None
    assert result.grad.tolist() == [4.0] * 1000


def test_view_shares_memory_and_version_and_outlives_its_base():
    x = gpu(torch.arange(12.0))[2:]
    view, bits = cl.jit(lambda x: (x[1::2], x[4:].view(torch.int16)))(x)
    assert (view.data_ptr(), view.storage_offset()) == (x[1:].data_ptr(), 3)
    assert (bits.data_ptr(), bits.storage_offset()) == (x[4:].data_ptr(), 12)
    x.add_(1)
    assert view._version == bits._version == x._version == 1
    del x
    gc.collect()
    assert view.tolist() == [4, 6, 8, 10, 12]


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda x: (x, x[1:]),
        lambda x: (x, x.detach()[1:]),
        lambda x: (y := torch.empty_like(x), y[1:]),
    ],
    ids=["of an input", "detached", "of a result"],
)
def test_gradient_reaches_a_base_through_its_view_as_in_eager(wrapper):
    def gradient(function):
        base, view = function(gpu(torch.ones(4)))
        base.fill_(1)
        view.mul_(weight := torch.ones((), requires_grad=True))
        return torch.autograd.grad(base.sum() + weight, weight)[0].item()

    assert gradient(cl.jit(wrapper)) == gradient(wrapper)


def test_inference_mode_marks_the_results_that_eager_marks():
    def wrapper(x):
        return torch.empty_like(x), x[1:], x.zero_()

    function, normal = cl.jit(wrapper), empty(4)
    with torch.inference_mode():
        for x in (normal, empty(4)):
            marks = [[t.is_inference() for t in call(x)] for call in (function, wrapper)]
            assert marks[0] == marks[1]


def test_running_out_of_memory_is_torchs_error_and_loses_nothing(driver):
    function = cl.jit(lambda x, n: (scaled(x), x.new_empty(n)))
    x = empty(256)
    function(x, 2**20)
    with watched_allocations() as history:
        with pytest.raises(torch.OutOfMemoryError):
            function(x, 2**55)
        function(x, 16)
    assert (len(driver.launches), history[-1]) == (2, x.nbytes + 64)
