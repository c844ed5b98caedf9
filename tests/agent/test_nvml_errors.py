"""Each NVML call, with each error that nvml.h lists for it, and some that it does not."""

from dataclasses import asdict

import pynvml
import pytest

from dispatcher.agent.base import processes
from dispatcher.agent.gpu import gpus
from dispatcher.agent.gpu import nvidia as driver
from dispatcher.fleet.messages import GpuReading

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
    "GetName": (0, "model", f"{ANY} INVALID_ARGUMENT INSUFFICIENT_SIZE", "", LOST),
    "GetMemoryInfo": (0, "memory", f"{ANY} {REFUSED} NO_PERMISSION", "", f"{LOST} RESET_REQUIRED"),
    "GetMemoryInfo_v2": (0, "memory_v2", f"{ANY} {REFUSED} ARGUMENT_VERSION_MISMATCH", "", LOST),
    "GetCudaComputeCapability": (0, "capability", f"{ANY} INVALID_ARGUMENT", "", LOST),
    "GetMinorNumber": (0, "minor", f"{ANY} {REFUSED}", "", LOST),
    "GetTotalEccErrors": (0, "ecc", f"{ANY} {REFUSED} CORRUPTED_INFOROM", "", LOST),
    "GetRemappedRows": (0, "remap_failed", f"{REFUSED} UNKNOWN", "", LOST),
    "GetFieldValues": (0, "fields", f"{ANY} {REFUSED}", "", LOST),
    "the recovery action's field": (0, "recovery", f"{ANY} {REFUSED} NO_PERMISSION", "", LOST),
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
    def read_gpus():
        pynvml.nvmlLib = pynvml.CDLL(str(nvidia.directory / "libnvidia-ml.so.1"))
        scanner = gpus.GpuScanner(tmp_path, driver.XidListener())
        devices, fault = scanner.scan()
        if scanner.has_nvml:
            driver.versions()
        if any(device.lasting for device in devices):
            return "lasting"
        return "fault" if fault or any(device.fault for device in devices) else "unknown"

    return lambda: processes.call_in_child(read_gpus, 60)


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


def test_a_device_that_fails_several_readings_has_a_fault(nvidia, verdict):
    nvidia.install()
    nvidia.fail(0, memory=pynvml.NVML_ERROR_UNKNOWN, ecc=pynvml.NVML_ERROR_NOT_SUPPORTED)
    nvidia.fail(0, remap_failed=pynvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED)
    assert verdict() == "unknown"
    nvidia.fail(0, ecc=pynvml.NVML_ERROR_UNKNOWN)
    assert verdict() == "fault"


def test_an_unreadable_figure_does_not_hide_a_real_fault(nvidia, verdict):
    nvidia.install()
    nvidia.fail(0, model=pynvml.NVML_ERROR_UNKNOWN)
    nvidia.set(0, ecc=1)
    assert verdict() == "lasting"


@pytest.mark.parametrize(
    ("action", "expected"),
    {
        0: "unknown",  # NONE
        1: "lasting",  # GPU_RESET
        2: "lasting",  # NODE_REBOOT
        3: "fault",  # DRAIN_P2P, which clears once the traffic has stopped
        4: "lasting",  # DRAIN_AND_RESET
        5: "unknown",  # RECOVER_IMEX_DOMAIN, which concerns memory shared between machines
        6: "lasting",  # BUS_RESET
        7: "lasting",  # SYSTEM_REBOOT
        -1: "unknown",
    }.items(),
)
def test_the_recovery_action_that_the_driver_asks_for_decides(nvidia, verdict, action, expected):
    nvidia.install()
    nvidia.slice(0, 1)
    nvidia.set(0, recovery=action)
    assert verdict() == expected


# The Xids whose immediate action in NVIDIA's catalog of October 2025 is neither to ignore them nor
# to restart the application, by that action.
XID_CATALOG = {
    "RESET_GPU": {46, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158},
    "RESTART_BM or RESTART_VM": {79, 151},
    "CHECK_MECHANICALS or CONTACT_SUPPORT": {54, 142},
    "a workflow that ends in a reset": {48, 74},
}
CAUSED_BY_JOBS = {109}  # NVIDIA's k8s-device-plugin ignores it as an application's error.


def test_exactly_the_xids_that_call_for_a_reset_or_a_repair_are_faults(nvidia):
    def faulty_xids():
        pynvml.nvmlLib = pynvml.CDLL(str(nvidia.directory / "libnvidia-ml.so.1"))
        driver.start()
        (xids := driver.XidListener()).listen(driver.read_boards())
        found = []
        for xid in range(200):
            nvidia.raise_xid(0, xid)
            if xids.faults():
                found.append(xid)
        return found

    nvidia.install()
    expected = set().union(*XID_CATALOG.values()) - CAUSED_BY_JOBS
    assert processes.call_in_child(faulty_xids, 60) == sorted(expected)


@pytest.fixture
def read_gpus(nvidia):
    """Return a function that reads the devices and versions, and checks the dispatcher's model."""

    def scan():
        pynvml.nvmlLib = pynvml.CDLL(str(nvidia.directory / "libnvidia-ml.so.1"))
        devices, fault = gpus.GpuScanner(None).scan()
        assert fault is None
        for device in devices:
            assert GpuReading(**device.reading()).model_dump() == device.reading()
        return [asdict(device) for device in devices], driver.versions()

    return lambda: processes.call_in_child(scan, 60)


NOT_UTF8 = b"\xf8\x95\xa0\x81"
ALL_ONES = 2**64 - 1  # NVML_VALUE_NOT_AVAILABLE


@pytest.mark.parametrize(
    ("answers", "changes"),
    [
        ({"model": NOT_UTF8}, {"model": None}),
        ({"model": ""}, {"model": None}),
        ({"memory": 0}, {"memory": None, "memory_used": None}),
        ({"memory": ALL_ONES}, {"memory": None, "memory_used": None}),
        ({"used": ALL_ONES - 2**20}, {"memory_used": None}),
        ({"capability": "0.0"}, {"capability": None}),
        ({"capability": "-1.-1"}, {"capability": None}),
        ({"utilisation": -1}, {"utilisation": None}),
        ({"ecc": ALL_ONES}, {}),
        ({"remap_failed": -1}, {}),
        ({"processes": f"7 {2**63}"}, {"processes": [[7, None]], "busy": "process 7"}),
    ],
    ids=str,
)
def test_an_absurd_figure_is_unknown_and_the_others_stand(nvidia, read_gpus, answers, changes):
    nvidia.install()
    (healthy,), _ = read_gpus()
    nvidia.set(0, **answers)
    assert read_gpus()[0] == [healthy | changes]


def test_absurd_versions_are_unknown(nvidia, read_gpus):
    nvidia.install()
    nvidia.set(driver=NOT_UTF8, cuda=-1)
    (device,), versions = read_gpus()
    assert (device["fault"], versions) == (None, {"cuda": None, "driver_version": None})


@pytest.mark.parametrize("uuid", [NOT_UTF8, "", "GPU-a,b", "[Unknown Error]"])
def test_an_unusable_uuid_is_a_fault_of_that_device_alone(nvidia, read_gpus, uuid):
    nvidia.install(3)
    nvidia.slice(2, 1)
    nvidia.set(1, uuid=uuid)
    nvidia.set(300, uuid=uuid)
    found = [(device["fault"], device["lasting"]) for device in read_gpus()[0]]
    assert found == [(None, False), *((f"GPU {n}: it has no usable UUID", False) for n in (1, 2))]


def test_slices_from_before_driver_470_are_named_as_such(nvidia, read_gpus):
    (parent,) = nvidia.install()
    nvidia.slice(0, 1)
    nvidia.set(100, uuid=f"MIG-{parent}/7/0")
    assert "takes driver 470" in read_gpus()[0][0]["fault"]


def test_slices_of_one_gpu_instance_divide_its_memory(nvidia, read_gpus):
    """Compute instances, such as 1c.3g.20gb, each report all of the memory that they share."""
    nvidia.install()
    nvidia.slice(0, 3, memory_mib=19968)
    nvidia.set(101, instance=7, compute=1)
    assert [device["memory"] // 2**20 for device in read_gpus()[0]] == [9984, 9984, 19968]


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
    assert verdict() == "unknown"  # A device that is being removed has no files left.
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert verdict() == "fault"
