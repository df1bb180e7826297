"""A script: calls libraries that other environments built from formats/ops.py, on the fake driver.

A library holds code compiled against the tvm-ffi that built it, and runs on the one that loads it.
"""

import sys

import fake_driver
import pytest


def check(driver, ops):
    from fake_driver.tensors import Foreign, empty

    driver.reset()
    answer = ops.mixed_resolve((48,), 6.25)
    assert [*map(tuple, answer["shapes"])] == [(48,), (47,)]
    y, rest = ops.mixed(Foreign(empty(48)), 6.25)
    assert (y.shape, rest["rest"].shape, rest["n"], rest["mode"]) == ((48,), (47,), 48, "fast")
    assert [launch.grid[0] for launch in driver.launches[1:]] == [24]
    with pytest.raises(ValueError, match="n from 16 to 4096 and a multiple of 16"):
        ops.bumped(empty(17))


if __name__ == "__main__":
    driver = fake_driver.load()
    import tvm_ffi

    import cubin_launcher as cl

    for path in sys.argv[1:]:
        check(driver, tvm_ffi.load_module(path))
        check(driver, cl.load(path))
        print(path, "works with tvm-ffi", tvm_ffi.__version__)
