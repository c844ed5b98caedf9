"""Each NVML call, with each error that nvml.h lists for it, and some that it does not."""

import pynvml
import pytest

from dispatcher.agent import processes
from dispatcher.agent.gpu import gpus
from dispatcher.agent.gpu import nvidia as driver

ANY = "UNINITIALIZED UNKNOWN"
REFUSED = "INVALID_ARGUMENT NOT_SUPPORTED"
LOST = "GPU_IS_LOST"

# The fake's device and name for a call; then the errors that leave a figure unknown, those that
# are a fault, and those that are a lasting one. GPU 1 is sliced, and 200 is its only slice.
CALLS = {
    "InitWithFlags": (None, "init", "", "NO_PERMISSION LIB_RM_VERSION_MISMATCH UNKNOWN", ""),
    "GetCount": (None, "count", "", f"{ANY} INVALID_ARGUMENT", ""),
    "GetCudaDriverVersion": (None, "cuda", "INVALID_ARGUMENT", "", ""),
    "GetDriverVersion": (
        None,
        "driver",
        "UNINITIALIZED INVALID_ARGUMENT INSUFFICIENT_SIZE",
        "",
        "",
    ),
    "GetHandleByIndex": (
        0,
        "handle",
        "",
        f"{ANY} INVALID_ARGUMENT NO_PERMISSION",
        f"{LOST} INSUFFICIENT_POWER IRQ_ISSUE",
    ),
    "GetUUID": (0, "uuid", "", f"{ANY} {REFUSED} INSUFFICIENT_SIZE", LOST),
    "GetName": (0, "model", "INVALID_ARGUMENT INSUFFICIENT_SIZE", ANY, LOST),
    "GetMemoryInfo": (0, "memory", f"{REFUSED} NO_PERMISSION", ANY, f"{LOST} RESET_REQUIRED"),
    "GetCudaComputeCapability": (0, "capability", "INVALID_ARGUMENT", ANY, LOST),
    "GetMinorNumber": (0, "minor", f"{ANY} {REFUSED}", "", LOST),
    "GetTotalEccErrors": (0, "ecc", REFUSED, ANY, LOST),
    "GetRemappedRows": (0, "remap_failed", REFUSED, "UNKNOWN", LOST),
    "GetUtilizationRates": (0, "utilisation", f"{ANY} {REFUSED}", "", LOST),
    "GetComputeRunningProcesses": (
        0,
        "processes",
        f"{ANY} {REFUSED} NO_PERMISSION INSUFFICIENT_SIZE",
        "",
        LOST,
    ),
    "GetMigMode": (0, "mig", REFUSED, ANY, LOST),
    "GetMaxMigDeviceCount": (1, "most_slices", "INVALID_ARGUMENT", ANY, LOST),
    "GetMigDeviceHandleByIndex": (200, "handle", f"{REFUSED} NOT_FOUND", ANY, LOST),
    "GetGpuInstanceId": (200, "instance", f"{ANY} {REFUSED}", "", LOST),
    "GetComputeInstanceId": (200, "compute", f"{ANY} {REFUSED}", "", LOST),
    # A lost device is found by the readings, which unlike these can tell which it is.
    "EventSetCreate": (None, "event_set", f"{ANY} INVALID_ARGUMENT", "", ""),
    "RegisterEvents": (0, "register", f"{ANY} {REFUSED} {LOST}", "", ""),
    "EventSetWait": (None, "xids", f"{ANY} INVALID_ARGUMENT TIMEOUT {LOST}", "", ""),
}


@pytest.fixture
def verdict(nvidia, tmp_path):
    def survey():
        pynvml.nvmlLib = pynvml.CDLL(str(nvidia.directory / "libnvidia-ml.so.1"))
        surveyor = gpus.Surveyor(tmp_path, driver.Xids())
        devices, fault = surveyor.look()
        if surveyor.has_nvml:
            driver.versions()
        if any(device.lasting for device in devices):
            return "lasting"
        return "fault" if fault or any(device.fault for device in devices) else "unknown"

    return lambda: processes.call_in_child(survey, 60)


@pytest.mark.parametrize("call", CALLS)
def test_each_error_is_an_unknown_figure_a_fault_or_a_lasting_fault(nvidia, verdict, call):
    nvidia.install(2)
    nvidia.slice(1, 1)
    assert verdict() == "unknown"
    device, name, *classes = CALLS[call]
    for expected, errors in zip(("unknown", "fault", "lasting"), classes, strict=True):
        for error in errors.split():
            nvidia.fail(device, **{name: getattr(pynvml, f"NVML_ERROR_{error}")})
            assert (error, verdict()) == (error, expected)


def test_processes_are_read_rightly_from_a_driver_that_changed_their_layout(nvidia):
    def read():
        pynvml.nvmlLib = pynvml.CDLL(str(nvidia.directory / "libnvidia-ml.so.1"))
        driver.start()
        return driver.read_boards()[0].devices[0].processes

    nvidia.install()
    nvidia.set(driver="535.54.03")
    nvidia.set(0, processes="11 100\n12 200")
    assert processes.call_in_child(read, 60) == [[11, 100], [12, 200]]


def test_a_driver_that_is_not_loaded_is_a_fault_only_where_there_is_a_card(
    nvidia, verdict, tmp_path, monkeypatch
):
    monkeypatch.setenv("DISPATCHER_DEVICE_ROOT", str(tmp_path))
    nvidia.fail(init=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert verdict() == "unknown"
    (card := tmp_path / "sys/bus/pci/devices/0000:00:1e.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert verdict() == "fault"
