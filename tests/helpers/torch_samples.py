"""Torch's own OpInfo samples for the operations that are built-in steps."""

import functools
import re
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import cubin_launcher as cl

# Each of these is traced under cl.jit too, and so must give torch's bits.
EXACT = [
    "eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor", "logical_not",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_left_shift",
    "bitwise_right_shift", "__rand__", "__ror__", "__rxor__", "where", "maximum", "minimum",
    "max.binary", "min.binary", "abs", "neg", "sqrt", "reciprocal", "cat", "stack",
    "nn.functional.pad.constant", "__getitem__", "gather", "index_select",
]  # fmt: skip
EXACT_FOR_INTEGERS = [
    "floor_divide", "div.floor_rounding", "remainder", "__rmod__", "clamp", "clamp_min",
    "clamp_max", "arange", "cumsum", "amax", "amin", "max.reduction_no_dim", "min.reduction_no_dim",
]  # fmt: skip
OTHERS = [
    "exp", "log", "rsqrt", "sigmoid", "nn.functional.pad.reflect", "nn.functional.pad.replicate",
    "nn.functional.pad.circular",
]  # fmt: skip
NAMES = [*EXACT, *EXACT_FOR_INTEGERS, *OTHERS]

# The forms that docs/builtin-steps.md leaves to torch.
_LEFT_TO_TORCH = re.compile(
    r"with a (list|torch.bool|torch.uint8)|an index of rank 0|is not traced for torch.bool|"
    r"(arange|pad) is not traced with these arguments|clamp reads a bound"
)


@functools.cache
def op_named(name):
    # The import would forbid every later test in this process to set a flag of torch.backends.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.full_name == name)


def samples(name, dtype, device):
    """Yields the arguments of each sample, and for every other one also a strided form."""
    op = op_named(name)
    if dtype in op.supported_dtypes("cuda") and dtype in op.supported_dtypes(device):
        for number, sample in enumerate(op.sample_inputs(device, dtype)):
            for form in [sample, sample.noncontiguous()][: 1 + number % 2]:
                # A strict caller takes no index on the host, which some samples have.
                args = tree_map_only(torch.Tensor, lambda x: x.to(device), (form.input, *form.args))
                if name == "__rmod__" and not dtype.is_floating_point:
                    args[0].masked_fill_(args[0] == 0, 1)  # Division by zero is unspecified.
                yield args, form.kwargs


def error_samples(name, device):
    if (op := op_named(name)).error_inputs_func:
        for error in op.error_inputs(device):
            sample = error.sample_input
            yield (sample.input, *sample.args), sample.kwargs


def wrapper_for(name):
    function = op_named(name).op

    def wrapper(anchor, args, kwargs):
        return function(*args, **kwargs | ({"device": anchor.device} if name == "arange" else {}))

    return wrapper


def compare(name, dtype, device, *, values=True, strict=True):
    """Checks each sample against torch, and returns the jit functions that served them."""
    wrapper, anchor, served = wrapper_for(name), torch.empty(1, device=device), []
    is_whole = not dtype.is_floating_point and name in EXACT_FOR_INTEGERS
    tolerances = {"rtol": 0, "atol": 0} if name in EXACT or is_whole or not strict else {}
    for args, kwargs in samples(name, dtype, device):
        shown = tree_map_only(
            torch.Tensor, lambda x: (x.dtype, x.shape, x.stride()), (args, kwargs)
        )
        expected, jitted = wrapper(anchor, args, kwargs), cl.jit(wrapper, strict=strict)
        try:
            actual = jitted(anchor, args, kwargs)
        except cl.TraceError as error:
            assert _LEFT_TO_TORCH.search(str(error)), shown
            continue
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), shown
        assert _significant(actual) == _significant(expected), shown
        if values:
            message = functools.partial("{}\n{}".format, shown)
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=message, **tolerances)
        served.append(jitted)
    return served


def _significant(x):
    """Returns the strides on which some element's address depends."""
    return [
        stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()
    ]
