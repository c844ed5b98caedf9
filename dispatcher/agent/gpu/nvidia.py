"""Every call to NVML. Any of them may hang or crash, so only expendable processes come here."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Callable, Iterator
from typing import Any

# Not left until it is needed: by then an upgrade may have deleted the zipapp that holds it.
import pynvml as nvml

from .boards import PLACEHOLDER, Board, Device, has_card, system_path

HARDWARE_XIDS = {
    46: "the GPU stopped processing",
    48: "a double-bit ECC error",
    54: "auxiliary power is not connected",
    62: "its micro-controller halted",
    64: "a memory row could not be remapped",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "its GSP does not answer",
    120: "a GSP error",
    136: "link training failed",
    140: "an unrecovered ECC error",
    142: "an NVENC error",
    143: "it could not initialise",
    151: "a key rotation error",
    158: "a fatal timeout",
}
"""Those that call for a reset or a repair. A job can cause many of the others, and must not be
able to take one device after another out of service, so an Xid that is not here is no fault."""

_OF_THE_DEVICE = (
    nvml.NVML_ERROR_GPU_IS_LOST,
    nvml.NVML_ERROR_RESET_REQUIRED,
    nvml.NVML_ERROR_INSUFFICIENT_POWER,
    nvml.NVML_ERROR_IRQ_ISSUE,
)
_NOT_TO_BE_HAD = (
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_NO_PERMISSION,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_INVALID_ARGUMENT,  # As for a slice, where only a whole GPU will do.
    nvml.NVML_ERROR_INSUFFICIENT_SIZE,
    nvml.NVML_ERROR_NOT_FOUND,
)
_ABSENT = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
_VENDOR = "0x10de"
_SHARED_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
_MOST_EVENTS = 1000
"""At one look: a broken job can raise Xids as fast as they are read."""


class DriverFailed(Exception):
    """No device can even be listed."""


def start() -> bool:
    """False on a machine that has no NVIDIA GPU."""
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        if error.value in _ABSENT and not has_card(_VENDOR):
            return False
        raise DriverFailed(f"NVML does not start: {_describe(error)}") from None
    return True


def versions() -> dict[str, str | None]:
    cuda = _gauge(nvml.nvmlSystemGetCudaDriverVersion)
    return {
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        "driver_version": _gauge(nvml.nvmlSystemGetDriverVersion),
    }


def read_boards() -> list[Board]:
    try:
        boards = [Board("cuda", index) for index in range(nvml.nvmlDeviceGetCount())]
    except nvml.NVMLError as error:
        raise DriverFailed(f"NVML cannot count the GPUs: {_describe(error)}") from None
    for board in boards:
        try:
            _read_board(board)
        except nvml.NVMLError as error:
            board.condemn(_describe(error), error.value in _OF_THE_DEVICE)
    return boards


def _read_board(board: Board) -> None:
    handle = nvml.nvmlDeviceGetHandleByIndex(board.index)
    board.id = _reading(nvml.nvmlDeviceGetUUID, handle)
    mode = _reading(nvml.nvmlDeviceGetMigMode, handle)
    if sliced := bool(mode and mode[0] == nvml.NVML_DEVICE_MIG_ENABLE):
        parts = list(_slices(handle))
    else:
        # Without its UUID it could not be handed to a job, so here a refusal is a fault.
        parts = [(handle, board.id or nvml.nvmlDeviceGetUUID(handle))]
    board.id = board.id or f"{PLACEHOLDER}{board.index}"
    if any("/" in uuid for _, uuid in parts):
        return board.condemn("its MIG slices have no UUIDs; that takes driver 470 or later", False)
    board.model = model = _reading(nvml.nvmlDeviceGetName, handle)
    capability = _reading(nvml.nvmlDeviceGetCudaComputeCapability, handle)
    minor = _gauge(nvml.nvmlDeviceGetMinorNumber, handle)
    devices = []
    for part, uuid in parts:
        device = Device(uuid, "cuda", model, capability=capability and "{}.{}".format(*capability))
        if minor is not None:
            device.nodes = [*_SHARED_NODES, f"/dev/nvidia{minor}"]
            device.nodes += _slice_nodes(minor, part) if sliced else []
        _read_use(device, part)
        devices.append(device)
    board.devices = devices
    return _check_memory(board, handle)


def _slices(parent: Any) -> Iterator[tuple[Any, str]]:
    for index in range(_reading(nvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        if part := _reading(nvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, index):
            yield part, nvml.nvmlDeviceGetUUID(part)


def _slice_nodes(minor: int, part: Any) -> list[str]:
    """A slice is opened through two capabilities, whose minor numbers the driver lists."""
    instance = _gauge(nvml.nvmlDeviceGetGpuInstanceId, part)
    compute = _gauge(nvml.nvmlDeviceGetComputeInstanceId, part)
    try:
        table = system_path("/proc/driver/nvidia-caps/mig-minors").read_text()
    except OSError:
        return []
    pattern = rf"^gpu{minor}/gi{instance}(?:/ci{compute})?/access (\d+)$"
    return [f"/dev/nvidia-caps/nvidia-cap{number}" for number in re.findall(pattern, table, re.M)]


def _read_use(device: Device, handle: Any) -> None:
    if memory := _reading(nvml.nvmlDeviceGetMemoryInfo, handle):
        device.memory, device.memory_used = memory.total, memory.used
    if (rates := _gauge(nvml.nvmlDeviceGetUtilizationRates, handle)) and rates.gpu <= 100:
        device.utilisation = rates.gpu / 100
    if (running := _gauge(_running, handle)) is not None:
        device.processes = [(process.pid, process.usedGpuMemory) for process in running]


def _running(handle: Any) -> Any:
    """Version 3 is missing before driver 510, and has longer entries in the first 535 drivers."""
    try:
        return nvml.nvmlDeviceGetComputeRunningProcesses_v2(handle)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
    return nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)


def _check_memory(board: Board, handle: Any) -> None:
    kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    if count := _reading(nvml.nvmlDeviceGetTotalEccErrors, handle, *kind):
        errors = f"{count:,} uncorrectable ECC error{'s' if count > 1 else ''}"
        board.condemn(f"{errors} since its last reset", True)
    if (rows := _reading(nvml.nvmlDeviceGetRemappedRows, handle)) and rows[3]:
        board.condemn("row remapping has failed", True)


def _reading(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where this device or driver cannot give the reading."""
    try:
        return query(*arguments)
    except nvml.NVMLError as error:
        if error.value in _NOT_TO_BE_HAD:
            return None
        raise


def _gauge(query: Callable[..., Any], *arguments: Any) -> Any:
    """For a figure that jobs can do without: only an error that blames a device is a fault."""
    try:
        return query(*arguments)
    except nvml.NVMLError as error:
        if arguments and error.value in _OF_THE_DEVICE:
            raise
        return None


def _describe(error: Any) -> str:
    try:
        return f"{error} (NVML error {error.value})"
    except nvml.NVMLError:  # pynvml asks the library for the words that it lacks.
        return f"NVML error {error.value}"


class Xids:
    """The driver queues events from the moment of `listen`. Its errors are left to the readings."""

    def __init__(self) -> None:
        self._events: Any = None
        self._boards: dict[int | None, str] = {}
        """By the address of their handles, since a lost one no longer tells its UUID."""

    def listen(self, boards: list[Board]) -> None:
        for board in boards:
            if board.id and board.id not in self._boards.values():
                with contextlib.suppress(nvml.NVMLError):
                    self._events = self._events or nvml.nvmlEventSetCreate()
                    handle = nvml.nvmlDeviceGetHandleByIndex(board.index)
                    kind = nvml.nvmlEventTypeXidCriticalError
                    nvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
                    self._boards[_address(handle)] = board.id

    def faults(self) -> dict[str, str]:
        """The first since the last call, for each board that had one."""
        found: dict[str, str] = {}
        with contextlib.suppress(nvml.NVMLError):  # A timeout, once there are no more.
            for _ in range(_MOST_EVENTS if self._boards else 0):
                event = nvml.nvmlEventSetWait(self._events, 0)
                board, xid = self._boards.get(_address(event.device)), event.eventData
                if board and xid in HARDWARE_XIDS:
                    found.setdefault(board, f"Xid {xid}, {HARDWARE_XIDS[xid]}")
        return found


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
