"""A library's wheel: the time to import it, and the host time of a call beside cl.load's."""

import functools
import importlib
import statistics
import subprocess
import sys
import tempfile
import warnings
import zipfile

import corpus
import torch
from measure import host_microseconds, print_table

import cubin_launcher as cl

IMPORT = """
import time, tvm_ffi
start = time.perf_counter()
import {name}
imported = time.perf_counter()
{name}.preload
print(1000 * (imported - start), 1000 * (time.perf_counter() - imported))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is not tuned")
        path = corpus.library().build(folder, tune=False, wheel=True)
        name, site = path.parent.name, f"{folder}/site"
        zipfile.ZipFile(next(path.parent.glob("*.whl"))).extractall(site)
        command = [sys.executable, "-c", IMPORT.format(name=name)]
        runs = [subprocess.check_output(command, cwd=site).split() for _ in range(5)]
        imported, opened = (statistics.median(map(float, each)) for each in zip(*runs, strict=True))

        sys.path.insert(0, site)
        both, rows = {"load": cl.load(path), "wheel": importlib.import_module(name)}, []
        for export in corpus.LIBRARY_RANGES:
            args, kwargs = (corpus.PLAIN | corpus.FULL)[export].arguments(16)
            given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
            calls = {
                key: functools.partial(getattr(ops, export), *given) for key, ops in both.items()
            }
            corpus.assert_matches(calls["wheel"](), calls["load"](), exact=True)
            loaded, ours = host_microseconds(calls, calls=100, rounds=100).values()
            rows.append([export, loaded, ours, ours / loaded])
    print_table(["Host time", "`cl.load` µs", "The wheel µs", "Wheel ÷ `cl.load`"], rows)
    print(
        f"After tvm-ffi, the import takes {imported:.1f} ms, and the first member {opened:.1f} ms"
    )


if __name__ == "__main__":
    with torch.no_grad():
        main()
