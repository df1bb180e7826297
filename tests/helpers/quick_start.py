"""A script: the README's example as it is written, on the fake driver."""

import re
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import fake_driver


def write_example(folder):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    (snippet,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    (path := Path(folder, "example.py")).write_text(snippet)
    return path


if __name__ == "__main__":
    driver = fake_driver.load()
    from fake_driver.tensors import empty

    import cubin_launcher as cl

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("torch.ones", lambda n, device: empty(n)),
    ):
        runpy.run_path(str(write_example(folder)))
    assert [(launch.symbol, launch.integers[2]) for launch in driver.launches] == [
        ("double_kernel", 4)
    ]
    source = "#include <cuda_fp16.h>\n#include <cuda/std/array>\n__global__ void k(__half* x) {}"
    assert cl.cuda_kernel(source, "k").compile("sm_90").data
    print("The quick start works with", cl.__file__)
