"""`doctor`'s checks of the driver and its GPUs. They also notice a GPU that the driver misses."""

import ctypes
import os
from pathlib import Path

from ..errors import Error

_NO_GPU = "building needs none, launching does"
_NEWER_DRIVER = "install NVIDIA driver 525 or newer"

_DEVICE_FILES, _PCI_DEVICES = Path("/dev"), Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"

# From cuda.h: the results STUB_LIBRARY and NO_DEVICE, and three attributes of a device.
_NOTHING_TO_DRIVE = (34, 100)
_MAJOR, _MINOR, _MULTIPROCESSORS = 75, 76, 16


class Missing(Error):
    """Something is absent, but the quick start does what it can on this machine without it."""


def describe_driver() -> str:
    driver, version = _open_driver(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = divmod(version.value // 10, 100)
    if major < 12:
        fault = f"it supports only CUDA {major}.{minor}"
        if driver.cuInit(0) == 0:
            raise Error(f"{fault}; {_NEWER_DRIVER}")
        raise _absent_or_broken(fault, _NEWER_DRIVER)
    remark = "; code from CUDA 13 tools needs driver 580" if major < 13 else ""
    return f"supports CUDA {major}.{minor}{remark}"


def describe_gpus() -> str:
    driver = _open_driver()
    if result := driver.cuInit(0):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(result, ctypes.byref(name))
        fault = f"cuInit fails with {name.value.decode() if name.value else 'an error'} ({result})"
        remedy = "check nvidia-smi, CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH"
        if result in _NOTHING_TO_DRIVE:
            raise _absent_or_broken(fault, remedy)
        raise Error(f"{fault}; {remedy}, and reboot if the driver was updated")
    described: list[str] = []
    device = ctypes.c_int()
    while driver.cuDeviceGet(ctypes.byref(device), len(described)) == 0:
        described.append(_describe(driver, device))
    if not described:
        raise _absent_or_broken("the driver has none", "check nvidia-smi")
    return ", ".join(described)


def _describe(driver: ctypes.CDLL, device: ctypes.c_int) -> str:
    def attribute(key: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), key, device)
        return value.value

    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    major, minor, count = map(attribute, (_MAJOR, _MINOR, _MULTIPROCESSORS))
    return f"{name.value.decode()} (sm_{major}{minor}, {count} multiprocessors)"


def _open_driver() -> ctypes.CDLL:
    """Opens the driver as the runtime does. cuda.bindings might find a different copy."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        remedy = f"{_NEWER_DRIVER}, or give this container the GPU"
        raise _absent_or_broken("no libcuda.so.1", remedy) from error


def _absent_or_broken(fault: str, remedy: str) -> Error:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or (hardware := _find_hardware()) is None:
        return Missing(f"{fault}; {_NO_GPU}: {remedy}")
    return Error(
        f"{fault}, though {hardware} is an NVIDIA GPU; {remedy}. To check only building, set "
        "CUDA_VISIBLE_DEVICES=-1"
    )


def _find_hardware() -> Path | None:
    for device in sorted(_PCI_DEVICES.glob("*")):
        try:
            vendor, kind = ((device / fact).read_text() for fact in ("vendor", "class"))
        except OSError:
            continue
        if vendor.strip() == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER):
            return device
    return next(_DEVICE_FILES.glob("nvidia[0-9]*"), None)
