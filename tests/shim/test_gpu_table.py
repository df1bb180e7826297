"""What a wrapper is told about a GPU that is only named."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
import triton
from cuda.core import Program, ProgramOptions
from cuda.pathfinder import find_nvidia_header_directory
from libraries import build_in_this_process, library_of, vector

import cubin_launcher as cl
from cubin_launcher.shim import devices

PRINTS_TRAITS = r"""
#include <cuda/__device/arch_traits.h>
#include <cstdio>
int main() {
  for (int capability : {_CCCL_KNOWN_CUDA_ARCH_LIST}) {
    const auto t = cuda::arch_traits_for(cuda::compute_capability{capability});
    std::printf("%d %zu %zu %zu %d %d %zu %d %d\n", capability, t.max_shared_memory_per_block,
                t.max_shared_memory_per_block_optin, t.max_shared_memory_per_multiprocessor,
                t.max_registers_per_multiprocessor, t.warp_size,
                t.max_shared_memory_per_block_optin, t.max_registers_per_block, t.warp_size);
  }
}
"""
OF_TORCH = (
    *("shared_memory_per_block", "shared_memory_per_block_optin"),
    *("shared_memory_per_multiprocessor", "regs_per_multiprocessor", "warp_size"),
)
OF_TRITON = ("max_shared_mem", "max_num_regs", "warpSize")


def told(arch, *names):
    answers = []

    def wrapper(x):
        of_torch = torch.cuda.get_device_properties(x.device)
        of_triton = triton.runtime.driver.active.utils.get_device_properties(0)
        answers.extend(of_triton[n] if n in OF_TRITON else getattr(of_torch, n) for n in names)

    cl.jit(wrapper).compile(arch, vector(4))
    return answers


def test_every_architecture_agrees_with_cccl(tmp_path):
    cccl = find_nvidia_header_directory("cccl")
    headers = Path(cccl).glob("cuda/**/*.h")
    if not any(b"define _CCCL_KNOWN_CUDA_ARCH_LIST" in path.read_bytes() for path in headers):
        pytest.skip("this CCCL is older than its list of architectures")
    (tmp_path / "traits.cc").write_text(PRINTS_TRAITS)
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", tmp_path / "traits.cc"]
    command += ["-isystem", cccl, "-o", tmp_path / "traits"]
    subprocess.run(command, check=True)
    lines = subprocess.check_output(tmp_path / "traits", text=True).splitlines()
    expected = {int(first): [*map(int, rest)] for first, *rest in map(str.split, lines)}
    assert expected[87][1] == 163 * 1024
    assert {n: told(f"sm_{n}", *OF_TORCH, *OF_TRITON) for n in expected} == expected


@pytest.mark.parametrize(("capability", "count"), [(80, 14), (90, 16), (100, 18), (87, 8)])
def test_smallest_slice_or_module_is_in_range(capability, count):
    fewest, most = devices.multiprocessor_range(capability)
    assert fewest <= count < devices.stand_in(capability).multiprocessors <= most


@pytest.mark.parametrize(
    "name",
    [
        *("shared_memory_per_block_optin", "shared_memory_per_multiprocessor"),
        *("max_shared_mem", "multi_processor_count"),
    ],
)
def test_unknown_architecture_is_not_guessed(name):
    with pytest.raises(cl.Error, match="of sm_101 is needed here.*on a machine with such a GPU"):
        told("sm_101", name)


def test_unknown_architecture_serves_where_no_guess_is_needed():
    assert told("sm_101", "major", "minor", "name") == [10, 1, "NVIDIA sm_101"]


def test_gpu_that_is_not_listed_answers_for_itself(monkeypatch):
    gpus = [devices.Device(0, 90, "old", 132, 232448), devices.Device(1, 135, "new", 300, 409600)]
    monkeypatch.setattr(devices, "real_device", gpus.__getitem__)
    names = ("name", "multi_processor_count", "max_shared_mem", "shared_memory_per_multiprocessor")
    assert told("sm_135", *names) == ["new", 300, 409600, 409600 + 1024]
    assert devices.multiprocessor_range(135) == (1, 300)


def test_shared_memory_of_an_unknown_architecture_is_not_guessed(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "max_shared_bytes", lambda capability: None)
    kernel = cl.cuda_kernel("__global__ void k(float* x) {}", "k")

    def library_for(size):
        return library_of(lambda x: kernel[1, 32, size](x), vector(4))

    build_in_this_process(library_for(48 * 1024), tmp_path, "sm_88")
    with pytest.raises(cl.Error, match="the shared memory of sm_88 is needed"):
        build_in_this_process(library_for(48 * 1024 + 1), tmp_path, "sm_88")


def test_cubin_for_one_architecture_is_refused_for_the_rest_of_its_family():
    def loaded(arch):
        options = ProgramOptions(arch=arch, no_cache=True)  # NVRTC's cache would open the driver.
        program = Program('extern "C" __global__ void k() {}', "c++", options)
        return cl.load_kernel(bytes(program.compile("cubin").code), "k", signature="")

    assert loaded("sm_100f").compile("sm_103").data
    assert loaded("sm_100a").compile("sm_100").data
    with pytest.raises(ValueError, match="must be for sm_103, got one for sm_100a"):
        loaded("sm_100a").compile("sm_103")
