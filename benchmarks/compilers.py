"""Host time of three Liger wrappers that return one tensor, beside torch's own compilers."""

import functools
import io
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import corpus
import torch
import torch._inductor.config
import torch._inductor.cpu_vec_isa
from liger_kernel.ops.rms_norm import rms_norm_forward
from liger_kernel.ops.softmax import _softmax_forward
from liger_kernel.ops.swiglu import swiglu_forward
from measure import WARM_CALLS, Call, host_microseconds, print_table

import cubin_launcher as cl
from cubin_launcher import disk_cache

# These only shorten the builds. Probing the CPU's vector units, for CPU kernels, takes 100 seconds.
torch._inductor.cpu_vec_isa.valid_vec_isa_list = list
torch._inductor.config.aot_inductor.precompile_headers = False
torch._inductor.config.compile_threads = 1


class Softmax(torch.nn.Module):
    def forward(self, x):
        return _softmax_forward(x)[0]


class Swiglu(torch.nn.Module):
    def forward(self, a, b):
        return swiglu_forward(a, b)[2]


class RmsNorm(torch.nn.Module):
    def forward(self, x, weight):
        return rms_norm_forward(x, weight, 1e-6, 0.0, "llama", None)[0]


MODULES = {"softmax": Softmax, "swiglu": Swiglu, "rms_norm": RmsNorm}


def inputs_of(name: str) -> tuple[torch.Tensor, ...]:
    return tuple(x for x in corpus.PLAIN[name].arguments(16)[0] if isinstance(x, torch.Tensor))


def package_of(name: str) -> disk_cache.Item:
    """Kept in the build directory, because building it is slow."""
    versions = [torch.__version__, version("liger-kernel"), torch.cuda.get_device_name()]
    return disk_cache.Item("benchmarks", name, [Path(__file__).read_text(), *versions])


def build_package(name: str) -> None:
    exported = torch.export.export(MODULES[name](), inputs_of(name), strict=True)
    torch._inductor.aoti_compile_and_package(exported, package_path=(made := io.BytesIO()))
    package_of(name).write(disk_cache.Stored({}, {".pt2": made.getvalue()}))


def candidates_for(name: str) -> tuple[dict[str, list[Call]], list[tuple[torch.Tensor, ...]]]:
    forward, sets = MODULES[name]().forward, [inputs_of(name) for _ in range(2)]
    functions = {
        "eager": forward,
        "compile": torch.compile(forward, fullgraph=True),
        "jit": cl.jit(forward),
        "graphs": cl.jit(forward, graphs=True),
    }
    for function in functions.values():
        function(*sets[0])
    return {k: [functools.partial(f, *args) for args in sets] for k, f in functions.items()}, sets


def compare(name: str, candidates: dict[str, list[Call]], sets: list) -> list[object]:
    forward = MODULES[name]().forward
    boxed_run = torch._inductor.aoti_load_package(
        str(package_of(name).path(".pt2"))
    ).loader.boxed_run
    candidates["aot"] = [lambda args=args: boxed_run([*args])[0] for args in sets]
    for calls in candidates.values():
        for call, args in [*zip(calls, sets, strict=True)] * WARM_CALLS:
            corpus.assert_matches(call(), forward(*args), exact=False)
    times = host_microseconds(candidates, calls=100, rounds=60)
    aot, jit, graphs = times["aot"], times["jit"], times["graphs"]
    return [name, times["eager"], times["compile"], aot, jit, aot / jit, graphs, aot / graphs]


def main() -> None:
    missing = [name for name in MODULES if package_of(name).read() is None]
    builders = [subprocess.Popen([sys.executable, __file__, name]) for name in missing]
    candidates = {name: candidates_for(name) for name in MODULES}
    if any([builder.wait() for builder in builders]):  # noqa: C419 (waits for all)
        sys.exit("AOTInductor could not build a package.")
    rows = [compare(name, *made) for name, made in candidates.items()]
    peers = ["Eager µs", "`torch.compile` µs", "AOTInductor µs"]
    faster = "Times faster than AOTInductor"
    print_table(["Wrapper", *peers, "`cl.jit` µs", faster, "With graphs µs", faster], rows)


if __name__ == "__main__":
    build_package(sys.argv[1]) if sys.argv[1:] else main()
