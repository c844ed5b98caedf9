"""Every call to NVML. Any of them may hang or crash, so only expendable processes make them."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# Imported eagerly: by the time it is needed, an upgrade may have deleted the zipapp that holds it.
import pynvml as nvml

from .boards import PLACEHOLDER, Board, Device, has_card, plausible_bytes, read_text, system_path
from .nvidia_faults import HARDWARE_XIDS, RECOVERY_ACTION_FIELD, RECOVERY_ACTIONS

_DEVICE_ERRORS = (
    nvml.NVML_ERROR_GPU_IS_LOST,
    nvml.NVML_ERROR_RESET_REQUIRED,
    nvml.NVML_ERROR_INSUFFICIENT_POWER,
    nvml.NVML_ERROR_IRQ_ISSUE,
)
_UNAVAILABLE_ERRORS = (
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_NO_PERMISSION,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_INVALID_ARGUMENT,  # As for a slice, where only a whole GPU will do.
    nvml.NVML_ERROR_INSUFFICIENT_SIZE,
    nvml.NVML_ERROR_NOT_FOUND,
    nvml.NVML_ERROR_NO_DATA,
    nvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED,
)
_NO_DRIVER_ERRORS = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
_VENDOR = "0x10de"
_SHARED_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
_UUID = re.compile(r"(GPU|MIG)-[A-Za-z0-9/-]{1,92}")
"""The form of a usable UUID. Before driver 470, a MIG slice's contains slashes."""
_NOT_AVAILABLE = nvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value
_MAX_EVENTS = 1000
"""The most events read per scan. A broken job can raise Xids as fast as they are read."""
_SAMPLE_BUFFERS = (
    nvml.NVML_GPU_UTILIZATION_SAMPLES,
    nvml.NVML_MEMORY_UTILIZATION_SAMPLES,
    nvml.NVML_ENC_UTILIZATION_SAMPLES,
    nvml.NVML_DEC_UTILIZATION_SAMPLES,
)
_TIMESTAMP_DRIFT = 10_000
"""The microseconds within which two timestamps name one sample. A sample's timestamp shifts by a
few from one call to the next, and samples are a sixth of a second or more apart."""
_CODEC_QUERIES = (
    nvml.nvmlDeviceGetEncoderUtilization,
    nvml.nvmlDeviceGetDecoderUtilization,
    nvml.nvmlDeviceGetJpgUtilization,
    nvml.nvmlDeviceGetOfaUtilization,
)


class DriverFailed(Exception):
    """NVML cannot start or cannot list any device."""


def start() -> bool:
    """Initialise NVML. Return False if the machine has no NVIDIA GPU, or raise `DriverFailed`."""
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        if error.value in _NO_DRIVER_ERRORS and not has_card(_VENDOR):
            return False
        raise DriverFailed(f"NVML does not start: {_describe(error)}") from None
    return True


def versions() -> dict[str, str | None]:
    """Return the driver's version and the CUDA version that it supports, each None if unknown."""
    cuda = _optional_reading(nvml.nvmlSystemGetCudaDriverVersion) or 0
    return {
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda > 0 else None,
        "driver_version": _optional_reading(nvml.nvmlSystemGetDriverVersion),
    }


def read_boards() -> list[Board]:
    """Read every NVIDIA GPU. An error on one becomes that board's fault."""
    try:
        boards = [Board("cuda", index) for index in range(nvml.nvmlDeviceGetCount())]
    except nvml.NVMLError as error:
        raise DriverFailed(f"NVML cannot count the GPUs: {_describe(error)}") from None
    for board in boards:
        try:
            _read_board(board)
        except nvml.NVMLError as error:
            board.set_fault(_describe(error), error.value in _DEVICE_ERRORS)
    return boards


def _read_board(board: Board) -> None:
    handle = nvml.nvmlDeviceGetHandleByIndex(board.index)
    board.id = _uuid(handle)
    mode = _reading(nvml.nvmlDeviceGetMigMode, handle)
    sliced = bool(mode and mode[0] == nvml.NVML_DEVICE_MIG_ENABLE)
    parts = list(_slices(handle)) if sliced else [handle]
    reported = [_uuid(part) for part in parts] if sliced else [board.id]
    uuids = [uuid for uuid in reported if uuid]
    if len(uuids) < len(parts):  # A device is given to a job by its UUID.
        board.set_fault("it has no usable UUID", lasting=False)
        return
    board.id = board.id or f"{PLACEHOLDER}{board.index}"
    if any("/" in uuid for uuid in uuids):
        board.set_fault(
            "its MIG slices have no UUIDs; that takes driver 470 or later", lasting=False
        )
        return
    queries = _QueryTracker()
    board.model = queries.read(nvml.nvmlDeviceGetName, handle) or None
    capability = _capability(handle, queries)
    minor = _optional_reading(nvml.nvmlDeviceGetMinorNumber, handle)
    devices = [Device(uuid, "cuda", board.model, capability=capability) for uuid in uuids]
    for device, part in zip(devices, parts):
        if minor is not None:
            device.nodes = [*_SHARED_NODES, f"/dev/nvidia{minor}"]
            if sliced:
                device.nodes += _slice_nodes(minor, part)
        _read_usage(device, part, queries)
    if sliced:
        _divide_shared_memory(devices, parts)
    board.devices = devices
    _check_memory(board, handle, queries)
    _check_recovery_action(board, handle)
    queries.fault_if_failing(board)


class _QueryTracker:
    """Runs the NVML queries for one GPU, and counts those that fail for no stated reason.

    One such failure only leaves a value unknown. A GPU with several has stopped working, and its
    error counts cannot be trusted.
    """

    def __init__(self) -> None:
        self._failures: dict[object, str] = {}

    def read(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """Return the query's result, or None if it fails.

        Errors that blame the device are raised.
        """
        try:
            return _reading(query, *arguments)
        except nvml.NVMLError as error:
            if error.value in _DEVICE_ERRORS:
                raise
            self._failures[query] = _describe(error)
            return None

    def fault_if_failing(self, board: Board) -> None:
        """Give the board a fault, not a lasting one, if more than one query has failed."""
        errors = list(self._failures.values())
        if len(errors) > 1:
            board.set_fault(f"{len(errors)} of its readings fail: {errors[0]}", lasting=False)


def _uuid(handle: Any) -> str | None:
    uuid: str = _reading(nvml.nvmlDeviceGetUUID, handle) or ""
    return uuid if _UUID.fullmatch(uuid) else None


def _capability(handle: Any, queries: _QueryTracker) -> str | None:
    major, minor = queries.read(nvml.nvmlDeviceGetCudaComputeCapability, handle) or (0, 0)
    return f"{major}.{minor}" if 0 < major < 100 and 0 <= minor < 100 else None


def _slices(parent: Any) -> Iterator[Any]:
    for index in range(_reading(nvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        if part := _reading(nvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, index):
            yield part


def _slice_nodes(minor: int, part: Any) -> list[str]:
    """Return the two capability nodes through which a MIG slice is opened."""
    instance = _optional_reading(nvml.nvmlDeviceGetGpuInstanceId, part)
    compute = _optional_reading(nvml.nvmlDeviceGetComputeInstanceId, part)
    table = read_text(system_path("/proc/driver/nvidia-caps/mig-minors"))
    pattern = rf"^gpu{minor}/gi{instance}(?:/ci{compute})?/access (\d+)$"
    return [f"/dev/nvidia-caps/nvidia-cap{number}" for number in re.findall(pattern, table, re.M)]


def _divide_shared_memory(slices: list[Device], handles: list[Any]) -> None:
    """Split a GPU instance's memory among its slices, each of which reports all of it."""
    instances = [_optional_reading(nvml.nvmlDeviceGetGpuInstanceId, handle) for handle in handles]
    for device, instance in zip(slices, instances):
        sharers = instances.count(instance)
        if device.memory and instance is not None and sharers > 1:
            device.set_memory(device.memory // sharers, None)


def _read_usage(device: Device, handle: Any, queries: _QueryTracker) -> None:
    if memory := queries.read(_memory, handle):
        device.set_memory(memory.total, memory.used)
    rates = _optional_reading(nvml.nvmlDeviceGetUtilizationRates, handle)
    if rates and rates.gpu <= 100:
        device.utilisation = rates.gpu / 100
    if (running := _optional_reading(_running_processes, handle)) is not None:
        device.processes = [(each.pid, plausible_bytes(each.usedGpuMemory)) for each in running]


def _memory(handle: Any) -> Any:
    """Read a device's memory as `nvidia-smi` prints it.

    Version 1 of the call counts the driver's own reserve as used, but drivers before 510 have no
    other.
    """
    newer = _optional_reading(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    return newer or nvml.nvmlDeviceGetMemoryInfo(handle)


def _running_processes(handle: Any) -> Any:
    """List compute processes, preferring version 2 of the call.

    Version 3 is missing before driver 510, and has longer entries in the first 535 drivers.
    """
    try:
        return nvml.nvmlDeviceGetComputeRunningProcesses_v2(handle)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
    return nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)


class RecentWork(NamedTuple):
    """The signs of work on a GPU, besides its utilisation at this moment."""

    is_coding: bool = False
    """Whether a video, JPEG or optical flow engine is at work, which utilisation leaves out."""
    busy_samples: frozenset[tuple[int, int]] = frozenset()
    """The kind and timestamp of each sample in the driver's buffers that shows work."""
    is_complete: bool = False
    """Whether the buffers could be read, so that they cover the time since the last scan."""

    def has_samples_beyond(self, earlier: RecentWork) -> bool:
        """Return whether a busy sample has been taken since the `earlier` reading."""
        return not all(
            any(
                kind == old_kind and abs(time - old_time) <= _TIMESTAMP_DRIFT
                for old_kind, old_time in earlier.busy_samples
            )
            for kind, time in self.busy_samples
        )


def recent_work(index: int) -> RecentWork:
    """Read a GPU's sample buffers and codecs. Errors are left for `read_boards` to report.

    Each buffer is read whole: asking for samples after a timestamp would hide work if the clock
    were set back.
    """
    busy: set[tuple[int, int]] = set()
    is_complete = True
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        rates = [_optional_reading(query, handle) for query in _CODEC_QUERIES]
    except nvml.NVMLError:
        return RecentWork()
    for kind in _SAMPLE_BUFFERS:
        try:
            samples = nvml.nvmlDeviceGetSamples(handle, kind, 0)[1]
            busy.update((kind, each.timeStamp) for each in samples if each.sampleValue.uiVal)
        except nvml.NVMLError as error:
            is_empty = error.value == nvml.NVML_ERROR_NOT_FOUND  # An idle GPU's may run dry.
            lacks_engine = (
                error.value == nvml.NVML_ERROR_NOT_SUPPORTED
                and kind != nvml.NVML_GPU_UTILIZATION_SAMPLES
            )
            is_complete = is_complete and (is_empty or lacks_engine)
    return RecentWork(any(rate and rate[0] for rate in rates), frozenset(busy), is_complete)


def working_processes(index: int, after: int) -> tuple[set[int], int]:
    """Return the pids that have worked on a GPU since a timestamp, and the newest timestamp.

    No pids means that none has worked, or that the driver cannot tell.
    """
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        samples = nvml.nvmlDeviceGetProcessUtilization(handle, after)
    except nvml.NVMLError:
        return set(), 0
    pids = {s.pid for s in samples if s.smUtil or s.memUtil or s.encUtil or s.decUtil}
    return pids, max((each.timeStamp for each in samples), default=0)


def _check_memory(board: Board, handle: Any, queries: _QueryTracker) -> None:
    count = queries.read(
        nvml.nvmlDeviceGetTotalEccErrors,
        handle,
        nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        nvml.NVML_VOLATILE_ECC,
    )
    if count and count != _NOT_AVAILABLE:
        errors = f"{count:,} uncorrectable ECC error{'s' if count > 1 else ''}"
        board.set_fault(f"{errors} since its last reset", lasting=True)
    rows = queries.read(nvml.nvmlDeviceGetRemappedRows, handle)
    if rows and rows[3] == 1:  # The fourth field is NVML's `failureOccurred`.
        board.set_fault("row remapping has failed", lasting=True)


def _check_recovery_action(board: Board, handle: Any) -> None:
    """Set a fault if the driver asks for recovery.

    Unlike an Xid, this needs no earlier listener.
    """
    if known := RECOVERY_ACTIONS.get(_optional_reading(_field, handle, RECOVERY_ACTION_FIELD)):
        action, lasting = known
        board.set_fault(f"its driver asks for {action}", lasting)


def _field(handle: Any, id: int) -> int:
    """Read one NVML field. The call succeeds even if the field fails, so check its own status."""
    (field,) = nvml.nvmlDeviceGetFieldValues(handle, [id])
    if field.nvmlReturn != nvml.NVML_SUCCESS:
        raise nvml.NVMLError(field.nvmlReturn)
    return int(field.value.uiVal)


def _reading(query: Callable[..., Any], *arguments: Any) -> Any:
    """Run a query, and return None if this device or driver cannot give the reading."""
    try:
        return query(*arguments)
    except UnicodeDecodeError:  # Some drivers under WSL give a name that is not text.
        return None
    except nvml.NVMLError as error:
        if error.value in _UNAVAILABLE_ERRORS:
            return None
        raise


def _optional_reading(query: Callable[..., Any], *arguments: Any) -> Any:
    """Run a query whose value jobs can do without. Only an error that blames a device is raised."""
    try:
        return _reading(query, *arguments)
    except nvml.NVMLError as error:
        if arguments and error.value in _DEVICE_ERRORS:
            raise
        return None


def _describe(error: Any) -> str:
    try:
        return f"{error} (NVML error {error.value})"
    except nvml.NVMLError:  # pynvml asks the library for messages that it lacks.
        return f"NVML error {error.value}"


class XidListener:
    """Collects Xid events, which the driver queues from the moment of `listen`.

    NVML errors are ignored here, because the boards' own readings report them.
    """

    def __init__(self) -> None:
        self._events: Any = None
        self._boards: dict[int | None, str] = {}
        """Board ids by the address of their handles, since a lost GPU no longer gives its UUID."""

    def listen(self, boards: list[Board]) -> None:
        """Register for the Xids of each board that has an id and is not registered yet."""
        for board in boards:
            if board.id and board.id not in self._boards.values():
                with contextlib.suppress(nvml.NVMLError):
                    self._events = self._events or nvml.nvmlEventSetCreate()
                    handle = nvml.nvmlDeviceGetHandleByIndex(board.index)
                    kind = nvml.nvmlEventTypeXidCriticalError
                    nvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
                    self._boards[_address(handle)] = board.id

    def faults(self) -> dict[str, str]:
        """Return the first hardware Xid since the last call, by id, for each board that had one."""
        found: dict[str, str] = {}
        if not self._boards:
            return found
        with contextlib.suppress(nvml.NVMLError):  # A timeout, once there are no more.
            for _ in range(_MAX_EVENTS):
                event = nvml.nvmlEventSetWait(self._events, 0)
                board = self._boards.get(_address(event.device))
                xid = event.eventData
                if board and xid in HARDWARE_XIDS:
                    found.setdefault(board, f"Xid {xid}, {HARDWARE_XIDS[xid]}")
        return found


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
