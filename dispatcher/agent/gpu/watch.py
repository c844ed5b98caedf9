"""A supervisor's checks of its attempt's GPUs: before it starts, while it runs, and at its end."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

from ..base import processes
from ..base.attempt_dir import AttemptDir
from ..protocol import GpuReading, Result, make_result
from ..spec import AttemptSpec
from . import attribution, cuda, gpus, monitor, nvidia
from .allocation import GpuAllocation
from .boards import PLACEHOLDER, Device
from .monitor import GpuSnapshot, MonitorClient

RELEASE_TIMEOUT = 5.0
"""Seconds to wait for the driver to release an exited process, such as the last attempt's."""
_POLL_INTERVAL = 0.1


class _Stopped(Exception):
    """The attempt was asked to stop during a GPU check."""


class GpuWatch:
    """Checks one attempt's GPUs for faults and outside users, and records its peak usage."""

    def __init__(self, attempt_dir: AttemptDir, spec: AttemptSpec) -> None:
        self._attempt_dir = attempt_dir
        self._stack = spec.get("gpu_stack", "cuda")
        self._uuids = spec["gpus"]
        self._devices = [Device(uuid, self._stack) for uuid in self._uuids]
        self._monitor = MonitorClient(attempt_dir.home)
        self._began: float | None = None
        self.memory: int | None = None
        """The most GPU memory that the attempt has used, in bytes, if known."""
        self.utilisation: float | None = None
        """The attempt's highest utilisation, summed over its devices, if known."""
        self.on_usage: Callable[[int | None, float | None], None] = lambda memory, rate: None
        """Is called with the memory and the utilisation of each reading, or None if unknown."""

    @property
    def descriptors(self) -> list[int]:
        """The descriptors that become readable when `poll_fault` has a new snapshot to read."""
        return self._monitor.descriptors

    @property
    def devices(self) -> list[Device]:
        """The attempt's devices, as of the latest snapshot."""
        return self._devices

    def readings(self) -> list[GpuReading]:
        """Return the latest state of the attempt's devices, as the dispatcher receives it."""
        return [device.reading() for device in self._devices]

    def allocation(self) -> GpuAllocation:
        """Return the allocation for the attempt's steps. Call this after `admit`."""
        return GpuAllocation(self._stack, self._devices)

    def admit(self, stop_wanted: Callable[[], Result | None]) -> Result | None:
        """Check the devices before the attempt starts.

        Return the result that ends it if a device is faulty or in use, or a stop is wanted.
        Otherwise register the attempt as their holder and return None.
        """
        check_stop = _stop_checker(stop_wanted)
        with contextlib.suppress(_Stopped):
            if self._start_driver(check_stop):
                self._refresh(check_stop)
            deadline = time.monotonic() + RELEASE_TIMEOUT
            while not self._fault() and self._may_clear() and time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL)
                self._refresh(check_stop)
        if refusal := stop_wanted() or self._fault():
            return refusal
        if taken := next((device for device in self._devices if device.busy), None):
            return make_result(
                "gpu_fault", f"{taken.uuid} is in use by {taken.busy}, which is not ours"
            )
        attribution.register(self._attempt_dir, self._uuids)
        self._began = time.monotonic()
        return None

    def note_container(self, id: str) -> None:
        """Record the step's container, so that its GPU processes count as this attempt's."""
        attribution.register(self._attempt_dir, self._uuids, [id])

    def poll_fault(self) -> Result | None:
        """Return the fault that must stop the running attempt, if any. The first fault is kept."""
        snapshot = self._monitor.poll()
        if snapshot and not self._fault():
            self._accept(snapshot)
            self._record_usage()
        return self._fault()

    def final_check(self, result: Result, stop_wanted: Callable[[], Result | None]) -> Result:
        """Check the devices once more, and return a `gpu_fault` in place of `result` if one broke.

        Neither a success nor a failure can be trusted on a broken device.
        """
        if self._began is None or result["outcome"] in ("cancelled", "preempted", "gpu_fault"):
            return result
        check_stop = _stop_checker(stop_wanted)
        # A job that succeeded had its driver, whether or not a new process would get one.
        suspect = result["outcome"] in ("failed", "setup_failed")
        try:
            if not self._fault() and (not suspect or self._start_driver(check_stop)):
                self._refresh(check_stop)
            if suspect and not self._fault():
                with contextlib.suppress(OSError):
                    cuda.check(
                        self._devices,
                        lambda c: self._run_isolated(c, check_stop),
                        gpus.DRIVER_TIMEOUT,
                        busy=True,
                    )
        except _Stopped:
            return {**(stop_wanted() or result), "exit_code": result["exit_code"]}
        if fault := self._fault():
            return {**fault, "exit_code": result["exit_code"]}
        return result

    def close(self) -> None:
        """Disconnect from the GPU monitor."""
        self._monitor.close()

    def _fault(self) -> Result | None:
        faults = dict.fromkeys(device.fault for device in self._devices if device.fault)
        return make_result("gpu_fault", "; ".join(faults)) if faults else None

    def _may_clear(self) -> bool:
        """Return whether a busy device lists a process that is exiting or cannot be seen."""
        pids = [pid for device in self._devices if device.busy for pid, _ in device.processes or []]
        return bool(pids) and not all(map(attribution.is_visible_and_running, pids))

    def _run_isolated(self, call: Callable[[], Any], check_stop: Callable[[], None]) -> Any:
        return gpus.run_isolated(call, self._attempt_dir.home, gpus.DRIVER_TIMEOUT, check_stop)

    def _start_driver(self, check_stop: Callable[[], None]) -> bool:
        """Return whether NVML starts in a new process, as the job needs it to.

        The monitor cannot tell: it keeps its loaded library after an upgrade has broken the
        installed one.
        """
        fault = None
        try:
            if self._stack == "cuda":
                fault = self._run_isolated(_why_nvml_does_not_start, check_stop)
        except processes.ChildFailed as error:
            fault = f"NVML failed: {error}"
        except OSError:  # No memory to fork with says nothing about the devices.
            pass
        if fault:
            self._accept(GpuSnapshot([], fault))
        return not fault

    def _refresh(self, check_stop: Callable[[], None]) -> None:
        self._monitor.request_snapshot()
        while not (snapshot := self._monitor.poll()):
            if not processes.readable(self.descriptors, _POLL_INTERVAL):
                check_stop()
        self._accept(snapshot)

    def _accept(self, snapshot: GpuSnapshot) -> None:
        seen = {device.uuid: device for device in snapshot.devices}
        unidentified_fault = next(
            (d.fault for d in snapshot.devices if d.uuid.startswith(PLACEHOLDER)), None
        )
        reason = unidentified_fault or "its driver does not list it"
        self._devices = [
            seen.get(id)
            or Device(id, self._stack, fault=snapshot.fault or f"{id} is gone: {reason}")
            for id in self._uuids
        ]

    def _record_usage(self) -> None:
        """Update the peaks. Zero usage is ignored at first, when the job may still be starting."""
        settled = time.monotonic() - (self._began or 0) >= monitor.INTERVAL
        attempt = self._attempt_dir.attempt
        reported = [device.shares.get(attempt) for device in self._devices]
        shares = [share for share in reported if share is not None]
        if len(shares) == len(self._devices) and (settled or any(shares)):
            self.memory = max(self.memory or 0, sum(shares))
        # A device reports only its total utilisation, so count it only if the attempt is alone.
        alone = [d for d in self._devices if list(d.shares) == [attempt] and not d.busy]
        rates = [device.utilisation for device in alone if device.utilisation is not None]
        if len(rates) == len(self._devices) and (settled or any(shares)):
            self.utilisation = max(self.utilisation or 0, round(sum(rates), 2))
        self.on_usage(
            sum(shares) if len(shares) == len(self._devices) else None,
            sum(rates) if len(rates) == len(self._devices) else None,
        )


def _stop_checker(stop_wanted: Callable[[], Result | None]) -> Callable[[], None]:
    def check_stop() -> None:
        if stop_wanted():
            raise _Stopped

    return check_stop


def _why_nvml_does_not_start() -> str | None:
    try:
        nvidia.start()
    except nvidia.DriverFailed as error:
        return str(error)
    return None
