"""Reads each GPU through NVML, and checks that CUDA starts. Both happen in child processes."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# Not left until it is needed: by then an upgrade may have deleted the zipapp that holds it.
import pynvml as nvml

from .processes import ChildFailed, call_in_child

TIME_LIMIT = 120.0
"""For each of the two checks. Without persistence mode, eight GPUs take tens of seconds to wake."""

# On NVSwitch machines CUDA gives this until the fabric manager has finished starting.
_CUDA_ERROR_SYSTEM_NOT_READY = 802
# Out of memory, and devices unavailable, as in exclusive mode: the doing of other processes.
_CUDA_ERRORS_OF_A_BUSY_MACHINE = (2, 46)
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def verify(limit: float = TIME_LIMIT, busy: bool = False) -> dict[str, Any]:
    """`gpus`, `cuda`, `driver_version` and `gpu_fault`. A figure that is not to be had is None."""
    found = _read(limit)
    working = [gpu for gpu in found["gpus"] if not gpu["fault"]]
    if working and (fault := _cuda_fault([gpu["uuid"] for gpu in working], limit, busy)):
        for gpu in working:
            gpu["fault"] = fault
    return found


def fault_among(uuids: Sequence[str], limit: float = TIME_LIMIT) -> str | None:
    """What is wrong with these devices, whatever the state of the others."""
    found = _read(limit)
    faults: dict[str, str | None] = {gpu["uuid"]: gpu["fault"] for gpu in found["gpus"]}
    for uuid in uuids:
        if uuid not in faults:
            # A device that has fallen off the bus no longer tells its UUID.
            why = found["gpu_fault"] or next(filter(None, faults.values()), "NVML does not list it")
            return f"{uuid} is gone: {why}"
        if faults[uuid]:
            return faults[uuid]
    return _cuda_fault(uuids, limit, busy=True)


def _read(limit: float) -> dict[str, Any]:
    found: dict[str, Any] = {"gpus": [], "cuda": None, "driver_version": None, "gpu_fault": None}
    try:
        found.update(call_in_child(_read_nvml, limit))
    except ChildFailed as error:
        found["gpu_fault"] = f"NVML failed: {error}"
    return found


def _read_nvml() -> dict[str, Any]:
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        absent = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value in absent and not _has_nvidia_card():
            return {}
        return {"gpu_fault": f"NVML does not start: {_describe(error)}"}
    cuda = _reading(nvml.nvmlSystemGetCudaDriverVersion)
    return {
        "gpus": [_read_device(index) for index in range(count)],
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        "driver_version": _reading(nvml.nvmlSystemGetDriverVersion),
    }


def _read_device(index: int) -> dict[str, Any]:
    gpu: dict[str, Any] = dict.fromkeys(("model", "memory", "capability", "fault"))
    gpu["uuid"] = f"unknown-{index}"
    try:
        # Without these two the device could not be handed to a job, so they are not optional.
        device = nvml.nvmlDeviceGetHandleByIndex(index)
        gpu["uuid"] = nvml.nvmlDeviceGetUUID(device)
        gpu["model"] = _reading(nvml.nvmlDeviceGetName, device)
        if memory := _reading(nvml.nvmlDeviceGetMemoryInfo, device):
            gpu["memory"] = memory.total
        if capability := _reading(nvml.nvmlDeviceGetCudaComputeCapability, device):
            gpu["capability"] = "{}.{}".format(*capability)
    except nvml.NVMLError as error:
        gpu["fault"] = f"GPU {index}: {_describe(error)}"
    return gpu


def _reading(query: Callable[..., Any], *device: Any) -> Any:
    """None where this device or driver cannot give the reading."""
    try:
        return query(*device)
    except nvml.NVMLError as error:
        if error.value in (
            nvml.NVML_ERROR_NOT_SUPPORTED,
            nvml.NVML_ERROR_NO_PERMISSION,
            nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        ):
            return None
        raise


def _describe(error: Any) -> str:
    return f"{error} (NVML error {error.value})"


def _has_nvidia_card() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def _cuda_fault(uuids: Sequence[str], limit: float, busy: bool) -> str | None:
    expected, deadline = len(uuids), time.monotonic() + limit
    while True:
        try:
            # A failed cuInit stays failed for the life of its process, so each try gets a new one.
            call, code, count = call_in_child(lambda: _start_cuda(uuids), limit)
        except ChildFailed as error:
            return f"CUDA does not start: {error}"
        if code != _CUDA_ERROR_SYSTEM_NOT_READY or time.monotonic() + 1 > deadline:
            break
        time.sleep(1)
    if busy and code in _CUDA_ERRORS_OF_A_BUSY_MACHINE:
        return None
    if code:
        return f"CUDA does not start: {call} gives error {code}"
    return f"CUDA sees {count} of the {expected} GPUs that NVML does" if count < expected else None


def _start_cuda(uuids: Sequence[str]) -> tuple[str, int, int]:
    """The last call made, its error code, and the number of devices."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    cuda = ctypes.CDLL("libcuda.so.1")
    if code := cuda.cuInit(0):
        return "cuInit", code, 0
    count = ctypes.c_int()
    code = cuda.cuDeviceGetCount(ctypes.byref(count))
    return "cuDeviceGetCount", code, count.value
