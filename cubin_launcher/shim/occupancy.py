"""How many of a kernel's threads and blocks fit on a multiprocessor. It needs no GPU, so a wrapper
that asks can be built into a library. A GPU test holds the answers to the driver's."""

from ..kernels.elf import Resources
from . import gpu_table
from .devices import SHARED_MEMORY, Device

_WARP, _MOST_THREADS = 32, 1024
_PARTITIONS = 4  # Each has a quarter of the registers, and a warp stays in one.
_REGISTER_UNIT = 256


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _warps_by_registers(resources: Resources) -> int:
    per_warp = _rounded_up(max(resources.registers, 1) * _WARP, _REGISTER_UNIT)
    return gpu_table.REGISTERS_PER_MULTIPROCESSOR // _PARTITIONS // per_warp * _PARTITIONS


def most_threads(resources: Resources) -> int:
    return min(_warps_by_registers(resources) * _WARP, resources.most_threads or _MOST_THREADS)


def resident_blocks(resources: Resources, device: Device, threads: int, shared_bytes: int) -> int:
    device.require(SHARED_MEMORY)
    capability, shared_bytes = device.capability, shared_bytes + resources.static_shared_bytes
    if threads > most_threads(resources) or shared_bytes > device.max_shared_bytes:
        return 0
    all_threads, all_blocks = gpu_table.residents_per_multiprocessor(capability)
    warps = min(all_threads // _WARP, _warps_by_registers(resources))
    limits = [all_blocks, warps // (_rounded_up(threads, _WARP) // _WARP)]
    if taken := shared_bytes + gpu_table.reserved_shared_bytes(capability):
        available = gpu_table.shared_bytes_per_multiprocessor(capability, device.max_shared_bytes)
        limits.append(available // _rounded_up(taken, 128 if capability >= 80 else 256))
    if capability >= 90 and resources.barriers:
        limits.append(all_blocks * (2 if capability < 110 else 1) // resources.barriers)
    return min(limits)
