"""Wrappers that use Triton's compiled kernel, with a real call before that use.

Each adds to its argument with `increment`, and returns compiled kernels with what it has read.
"""

import triton
from sample_kernels import block_configs, blocks_for, increment

tuned = triton.autotune(block_configs(32, 64), key=["n"], restore_value=["x"])(increment)
hinted = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})(increment)


def launch(x):
    return increment[blocks_for(len(x))](x, len(x), BLOCK=128)


def reads_it(x):
    kernel = launch(x)
    x.exp()
    return kernel, kernel.n_regs, kernel.metadata.num_warps, type(kernel)


def only_returns_it(x):
    kernel = launch(x)
    x.exp(), x.cos()
    return (kernel,)


def keeps_several(x):
    kernels = {"whole": launch(x), "unaligned": launch(x[1:])}
    launch(x[:1]), x.exp()
    kernels["of a buffer"] = increment[1,](x.new_zeros(16), 16, 16, num_warps=2)
    x.cos()
    return *kernels.values(), [kernel.metadata.num_warps for kernel in kernels.values()]


def has_heuristics(x):
    kernel = hinted[1,](x, len(x))
    x.exp()
    return kernel, kernel.name


def launches_it_again(x):
    kernel = launch(x)
    x.exp()
    kernel[triton.cdiv(len(x), 128), 1, 1](x, len(x), 128)
    return (kernel,)


def calls_its_launcher(x):
    kernel = launch(x)
    x.exp()
    stream, no_hooks = 0, (None, None, None)
    leading = triton.cdiv(len(x), 128), 1, 1, stream, kernel.function, kernel.packed_metadata
    kernel.run(*leading, *no_hooks, x, len(x), 128)
    return (kernel,)


def warms_it_up(x):
    x.exp()
    kernel = increment.warmup(x, len(x), BLOCK=128, grid=(1,))
    kernel._init_handles()
    kernel[triton.cdiv(len(x), 128), 1, 1](x, len(x), 128)
    return kernel, kernel.n_regs


def tunes_it(x):
    kernel = tuned[blocks_for(len(x))](x, len(x))
    x.exp()
    return kernel, tuned.best_config


UNTUNED = [reads_it, only_returns_it, keeps_several, has_heuristics]
UNTUNED += [launches_it_again, calls_its_launcher, warms_it_up]
