"""Host time to launch a nearly empty kernel, by each launcher at its best."""

import ctypes
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cuda.core
import cupy
import numpy
import small_kernels
import torch
import tvm_ffi.cpp
from measure import WARM_CALLS, Call, host_microseconds, print_table, timed

import cubin_launcher as cl

CALLS = 200
FROM_C, SHIM, CORE, TRITON = (
    "`cuLaunchKernel` in a C loop",
    "hand-written tvm-ffi shim, unchecked",
    "cuda.core, raw pointers",
    "Triton's JIT",
)


def launchers(name: str, example: tuple[Any, ...], shim: Any) -> dict[str, Callable[..., Call]]:
    """Each takes the kernel's arguments, prepares all that it can, and gives the call to time."""
    kernel = getattr(small_kernels, name)
    direct_triton = cl.triton_kernel(kernel)
    direct_cuda = cl.cuda_kernel(small_kernels.CUDA_SOURCE, name)
    kept = direct_cuda[1, 128]  # As cuda.core keeps its LaunchConfig.

    def wrapper(*args: Any) -> None:
        kernel[(1,)](*args)

    jitted, graphed = cl.jit(wrapper), cl.jit(wrapper, graphs=True)
    through_ffi = jitted.ffi

    cubin = direct_triton.compile(None, *example)
    shim.load(cubin.data, name)
    unchecked, from_c = shim[name], shim[f"{name}_repeatedly"]
    compiled = kernel[(1,)](*example)[1, 1, 1]
    inductor = torch._C._StaticCudaLauncher
    static, function = (
        inductor._launch_kernel,
        inductor._load_kernel(str(cubin.path), name, 0, 0)[0],
    )
    types = "".join("i" if isinstance(x, int) else "O" for x in example) + "OO"

    cuda.core.Device().set_current()
    core_launch, stream = cuda.core.launch, cuda.core.Device().default_stream
    core_kernel = cuda.core.ObjectCode.from_cubin(direct_cuda.compile().data).get_kernel(name)
    config = cuda.core.LaunchConfig(grid=1, block=128)
    raw_kernel = cupy.RawKernel(small_kernels.CUDA_SOURCE, name)

    def with_core(*args: Any) -> Call:
        numbers = (x if isinstance(x, int) else x.data_ptr() for x in args)
        given = (stream, config, core_kernel, *numbers)
        return lambda: core_launch(*given)

    def with_cupy(*args: Any) -> Call:
        given = tuple(cupy.int32(x) if isinstance(x, int) else cupy.from_dlpack(x) for x in args)
        return lambda: raw_kernel((1,), (128,), given)

    def with_inductor(*args: Any) -> Call:
        given = (*args, None, None)
        return lambda: static(function, 1, 1, 1, 4, 0, types, given, 0)

    return {
        FROM_C: lambda *args: lambda: from_c(CALLS, *args),
        SHIM: lambda *args: lambda: unchecked(*args),
        CORE: with_core,
        "Inductor's static launcher": with_inductor,
        "CuPy `RawKernel`": with_cupy,
        "Triton's `CompiledKernel`": lambda *args: lambda: compiled(*args),
        TRITON: lambda *args: lambda: kernel[(1,)](*args),
        "`cl.jit`": lambda *args: lambda: jitted(*args),
        "`cl.jit`, graphs": lambda *args: lambda: graphed(*args),
        "`cl.jit`, through `.ffi`": lambda *args: lambda: through_ffi(*args),
        "`cl.cuda_kernel`": lambda *args: lambda: direct_cuda[1, 128](*args),
        "`cl.cuda_kernel`, with `kernel[grid, block]` kept": lambda *args: lambda: kept(*args),
        "`cl.triton_kernel`": lambda *args: lambda: direct_triton[(1,)](*args),
    }


def compare(title: str, name: str, tensors: int, integers: int, shim: Any) -> None:
    # Two sets in turn, so that a graph's parameters have to be rewritten for every call.
    sets = [
        (
            *torch.randint(99, (tensors, 1024), device="cuda").float(),
            *range(n, n + 16 * integers, 16),
        )
        for n in (1024, 2048)
    ]
    made = launchers(name, sets[0], shim)
    candidates = {label: [make(*args) for args in sets] for label, make in made.items()}
    for label, calls in candidates.items():
        for call, args in [*zip(calls, sets, strict=True)] * WARM_CALLS:
            out = args[tensors - 1].zero_()
            call()
            assert out[0] == sum(x[0] for x in args[: tensors - 1]) + sum(args[tensors:]), label

    measured = timed(candidates, calls=CALLS, rounds=150, whole={FROM_C})
    times = {label: each.host for label, each in measured.items()}
    print_table(
        [title, "µs", "÷ C", "÷ the shim", "÷ cuda.core", "Times faster than Triton's JIT"],
        [
            [label, t, *(t / times[peer] for peer in (FROM_C, SHIM, CORE)), times[TRITON] / t]
            for label, t in times.items()
        ],
    )


def structs() -> None:
    names = small_kernels.FIELDS
    args = (*torch.randint(99, (10, 1024), device="cuda").float(), *range(10))
    numbers = (*(x.data_ptr() for x in args[:10]), *args[10:])
    forms = {
        "a dataclass with tensors": dataclasses.make_dataclass("Twenty", names)(*args),
        "a dict with tensors": dict(zip(names, args, strict=True)),
    }
    kinds = {"tensors": (ctypes.py_object, args), "addresses": (ctypes.c_void_p, numbers)}
    for held, (pointer, values) in kinds.items():
        fields = [*zip(names, [pointer] * 10 + [ctypes.c_int] * 10, strict=True)]
        of_ctypes = type("Twenty", (ctypes.Structure,), {"_fields_": fields})
        forms[f"ctypes, with {held}"] = of_ctypes(*values)
        forms[f"NumPy, with {held}"] = numpy.array(values, numpy.dtype(of_ctypes))
    module = cl.cuda_module(small_kernels.CUDA_SOURCE, ["add_twenty", "add_fields"])
    apart, together = module["add_twenty"], module["add_fields"]
    calls = {"20 arguments": lambda: apart[1, 128](*args)}
    calls |= {name: lambda form=form: together[1, 128](form) for name, form in forms.items()}
    for name, call in calls.items():
        args[9].zero_(), call()
        assert args[9][0] == sum(x[0] for x in args[:9]) + sum(args[10:]), name
    times = host_microseconds(calls, calls=CALLS, rounds=150)
    rows = [[name, own, own - times["20 arguments"]] for name, own in times.items()]
    print_table(["10 tensors and 10 integers in", "µs", "µs more"], rows)


def main() -> None:
    source = Path(__file__).with_name("unchecked_shim.cc").read_text()
    shim = tvm_ffi.cpp.load_inline(
        "unchecked_shim", cpp_sources=source, extra_cflags=["-std=c++20"], extra_ldflags=["-ldl"]
    )
    compare("3 tensors and a length", "add_first", 3, 1, shim)
    compare("10 tensors and 10 integers", "add_twenty", 10, 10, shim)
    structs()


if __name__ == "__main__":
    main()
