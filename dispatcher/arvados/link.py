"""Controls one instance over SSH: checks its boot, and starts, lists and stops its `crunch-run`s.

A link does one thing at a time, so that a process list is never older than a start.
"""

import asyncio
import contextlib
import hmac
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import asyncssh
import structlog

from dispatcher import clock
from dispatcher.arvados import gpus, guard, translation
from dispatcher.arvados.bridge import Bridge
from dispatcher.arvados.cloud import SECRET_FILE
from dispatcher.arvados.crunch import ProcessList
from dispatcher.arvados.metrics import Metrics
from dispatcher.arvados.prices import PriceSplit
from dispatcher.arvados.site import Site
from dispatcher.core import effects, events
from dispatcher.fleet import ssh
from dispatcher.fleet.rate_limit import TokenBucket
from dispatcher.fleet.streams import LinkError
from dispatcher.model.hardware import Hardware
from dispatcher.model.states import Outcome, Reason, WorkerMode
from dispatcher.model.worker import Worker
from drivers.contract import SshEndpoint

log = structlog.get_logger()

BOOT_PROBE_INTERVAL = 3.0
"""The most seconds between tries to connect. A booted worker is billed while it waits for one."""

_Connection = asyncssh.SSHClientConnection


@dataclass(frozen=True, slots=True)
class LinkContext:
    """What all links share."""

    site: Site
    bridge: Bridge
    metrics: Metrics
    probes: TokenBucket
    """The rate limit on connecting and on listing processes."""
    tell: Callable[[events.Event], object]
    secret_of: Callable[[Worker], str]
    """Returns the secret in the tags of a worker's instance, or ""."""


@dataclass(slots=True)
class _Process:
    """One container's crunch-run on the instance."""

    attempt: str | None
    """The id of the core's attempt, or None if the process has none or it has been ended."""
    outcome: Outcome = Outcome.SUCCEEDED
    """The outcome to report to the core. The container's own result goes to Arvados directly."""
    stopping_since: float | None = None
    signalled_at: float = -math.inf


class Link:
    """Stands in for the agent of one worker.

    It outlasts its SSH connections, and is dropped only when its instance is gone.
    """

    def __init__(self, worker: Worker, context: LinkContext) -> None:
        self.processes: dict[str, _Process] = {}
        self.last_container = ""
        self.last_busy = clock.now()
        self.probed_at = clock.now()
        self._worker = worker
        self._context = context
        self._tell = context.tell
        self._vms = context.site.cluster.vms
        self._crunch_run = context.site.crunch_run
        self._starts: deque[effects.StartAttempt] = deque()
        self._wake = asyncio.Event()
        self._can_measure = False
        self._measure_again = False
        self._guard_knows_held: bool | None = None
        self._stale_since: float | None = None
        self._prices = PriceSplit(worker.offer.price)

    def send(self, command: effects.AgentCommand) -> None:
        """Queue one of the core's commands to the agent, and wake the connection's loop."""
        if isinstance(command, effects.StartAttempt):
            self._starts.append(command)
        elif isinstance(command, effects.Measure) and self._worker.ready_at is None:
            self._measure_again = True  # Its GPU driver may still be loading.
        elif isinstance(command, effects.StopAttempt):
            for process in self.processes.values():
                if process.attempt == command.attempt and process.stopping_since is None:
                    process.outcome = Outcome.CANCELLED
                    process.stopping_since = time.monotonic()
        self._wake.set()

    def close(self) -> None:
        """Tell the bridge that the instance is gone, and all of its processes with it."""
        for uuid in self.processes:
            self._context.bridge.process_exited(uuid, self._worker.id)

    async def maintain(self, endpoint: SshEndpoint) -> NoReturn:
        """Connect to the instance and serve it until cancelled, reconnecting after a failure."""
        login = ssh.Login(
            endpoint, self._vms.DriverParameters.AdminUsername, self._context.site.key
        )
        while True:
            await self._context.probes.take()
            try:
                host_key = self._worker.host_key or await self._verify_host(login)
                async with ssh.connect(login, host_key) as connection:
                    await self._boot(connection)
                    await self._serve(connection, endpoint.host)
            except (LinkError, OSError) as error:
                self._tell(events.LinkDown(self._worker.id, str(error) or "it did not answer"))
            await asyncio.sleep(min(BOOT_PROBE_INTERVAL, self._vms.ProbeInterval))

    async def _verify_host(self, login: ssh.Login) -> str:
        """Return the host's SSH key, once the host has shown the secret that its tag holds.

        Until then nothing else is sent to it.
        """
        async with ssh.connect(login, None) as connection:
            failed, shown = await ssh.run(
                connection, self._crunch_run.as_root(f"cat {SECRET_FILE}")
            )
            key = connection.get_server_host_key()
        secret = self._context.secret_of(self._worker).encode()
        if failed or not (key and secret and hmac.compare_digest(shown, secret)):
            raise LinkError(f"the host at {login.endpoint.host} does not show its instance secret")
        host_key = key.export_public_key().decode().strip()
        self._tell(events.HostKeyProved(self._worker.id, host_key))
        if not self._worker.adopted:
            self._context.metrics.to_ssh.observe(clock.now() - self._worker.launched_at)
        return host_key

    async def _boot(self, connection: _Connection) -> None:
        """Run the boot probe, deploy crunch-run, list the processes, and report the link as up."""
        worker = self._worker
        await self._tell_guard(connection)  # A failing boot is a common reason for a hold.
        probe_error = None
        if worker.ready_at is None:
            probe = self._vms.BootProbeCommand or "true"
            failed, output = await ssh.run(connection, probe, with_errors=True)
            if failed:
                probe_error = f"its boot probe failed: {ssh.as_one_line(output[-300:])}"
        if probe_error and not worker.adopted:
            raise LinkError(probe_error)
        await self._deploy(connection)
        listed = await self._list(connection)
        if probe_error and not listed.running:
            raise LinkError(probe_error)
        if worker.ready_at is None and worker.offer.instance_type.gpu:
            self._can_measure = await gpus.can_measure(connection)
            if not self._can_measure:
                log.warning("GPUs not verified: the image has no Python 3.9", worker=worker.id)
        hardware = await self._hardware(connection, busy=bool(listed.running))
        self._note_exits(listed)
        for uuid, process in list(self.processes.items()):
            if process.attempt and process.attempt not in worker.attempts:
                # The core gave it up while the worker was unreachable. It is adopted again below.
                self._exited(uuid)
        self._starts.clear()  # The core sends again those that it still wants.
        present = {p.attempt: None for p in self.processes.values() if p.attempt}
        self._tell(events.LinkUp(worker.id, hardware, present))
        self._note_new_processes_and_faults(listed)

    async def _deploy(self, connection: _Connection) -> None:
        """Copy crunch-run to the instance, if there is a binary to copy and it is not there."""
        crunch_run = self._crunch_run
        if not crunch_run.binary:
            return
        is_missing, _ = await ssh.run(connection, crunch_run.check_deployed())
        if is_missing:
            copy = crunch_run.deploy()
            failed, output = await ssh.run(connection, copy, crunch_run.binary, with_errors=True)
            if failed:
                raise LinkError(f"crunch-run could not be copied: {ssh.as_one_line(output[-300:])}")

    async def _hardware(self, connection: _Connection, busy: bool) -> Hardware:
        worker = self._worker
        listed = worker.offer.instance_type
        if not self._can_measure:
            return Hardware.listed(listed)
        try:
            return translation.with_gpus_of(await gpus.measure(connection, busy), listed)
        except (LinkError, TimeoutError) as error:
            if worker.ready_at is None and not worker.adopted:
                raise
            self._drain("gpu_fault", str(error) or "its GPUs were not measured in time")
            return worker.hardware  # Its running containers must still be followed.

    async def _serve(self, connection: _Connection, host: str) -> NoReturn:
        """Carry out the core's commands, and list the processes at each `ProbeInterval`."""
        probe_at = time.monotonic() + self._vms.ProbeInterval
        while True:
            self._wake.clear()
            if self._measure_again:
                self._measure_again = False
                measured = await self._hardware(connection, busy=False)
                self._tell(events.Measured(self._worker.id, measured))
            await self._tell_guard(connection)
            while self._starts:
                await self._start(connection, self._starts.popleft(), host)
            signal_at = await self._stop_unwanted(connection)
            self._prices.count(len(self.processes))
            if time.monotonic() >= probe_at or self._prices.unsent:
                await self._context.probes.take()
                listed = await self._list(connection)
                self._note_exits(listed)
                self._note_new_processes_and_faults(listed)
                probe_at = time.monotonic() + self._vms.ProbeInterval
                continue  # The probe may have changed how many share the price.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(probe_at, signal_at) - time.monotonic()):
                    await self._wake.wait()

    async def _tell_guard(self, connection: _Connection) -> None:
        """Tell the instance's guard whether the worker is held, unless it has been told."""
        held = self._worker.mode is WorkerMode.HOLD
        if held != self._guard_knows_held:
            command = self._crunch_run.as_root(guard.hold_command(held))
            failed, _ = await ssh.run(connection, command)
            self._guard_knows_held = None if failed else held

    async def _start(
        self, connection: _Connection, command: effects.StartAttempt, host: str
    ) -> None:
        """Lock the attempt's container and start its crunch-run, or else end the attempt."""
        worker = self._worker
        bridge = self._context.bridge
        if command.gpus and self._can_measure:
            measured = await self._hardware(connection, busy=bool(self.processes))
            self._tell(events.Measured(worker.id, measured))
        entry = bridge.entry_of(command.container)
        healthy = {gpu.uuid for gpu in worker.hardware.healthy_gpus}.issuperset(command.gpus)
        if entry and not (healthy and worker.mode is WorkerMode.RUN):
            bridge.withdraw(entry)
        elif entry and await bridge.claim(entry, worker.id):
            # From here on it may have started, whatever goes wrong.
            self.processes[entry.uuid] = process = _Process(command.attempt)
            self._prices.count(len(self.processes))
            self.last_container = entry.uuid
            self.last_busy = clock.now()
            self._tell(events.AttemptStarted(worker.id, command.attempt))
            self._context.metrics.to_crunch_run.observe(clock.now() - entry.first_seen)
            listed = self._context.site.cluster.types[worker.type_name]
            devices = gpus.visible(worker.hardware, command.gpus)
            config = self._crunch_run.input(entry.uuid, listed, host, devices)
            start = self._crunch_run.start(entry.uuid)
            failed, output = await ssh.run(connection, start, config, with_errors=True)
            if failed:
                log.error(
                    "crunch-run did not start",
                    container=entry.uuid,
                    output=ssh.as_one_line(output[-300:]),
                )
                process.outcome = Outcome.LOST
            return
        # The job has been withdrawn, or else the core counts this as a fault. The rules allow no
        # fault retry, so the job ends either way, and only the bridge submits the container again.
        self._tell(events.AttemptEnded(worker.id, command.attempt, Outcome.CANCELLED))

    async def _stop_unwanted(self, connection: _Connection) -> float:
        """Send TERM to the processes that are stopping, and return when to send the next signal."""
        vms = self._vms
        next_signal_at = math.inf
        for uuid, process in list(self.processes.items()):
            if process.stopping_since is None:
                continue
            if time.monotonic() > process.stopping_since + vms.TimeoutTERM:
                self._drain(
                    "unkillable", f"the crunch-run of {uuid} did not exit within TimeoutTERM"
                )
                self._end_attempt(process)
                continue
            if time.monotonic() >= process.signalled_at + vms.TimeoutSignal:
                process.signalled_at = time.monotonic()
                still_runs, _ = await ssh.run(connection, self._crunch_run.terminate(uuid))
                if not still_runs:
                    self._exited(uuid)
                    continue
            next_signal_at = min(next_signal_at, process.signalled_at + vms.TimeoutSignal)
        return next_signal_at

    async def _list(self, connection: _Connection) -> ProcessList:
        """List the processes, and send the containers their share of the price if it changed."""
        began = time.monotonic()
        failed = True
        command = self._crunch_run.list()
        prices = b""
        if self._prices.unsent:
            command = self._crunch_run.list_with_prices()
            prices = self._prices.history()
        try:
            failed, output = await ssh.run(connection, command, prices)
        finally:
            outcome = "fail" if failed else "success"
            self._context.metrics.probes.observe(time.monotonic() - began, outcome=outcome)
        if failed:
            raise LinkError(f"`{self._crunch_run.list()}` failed")
        self.probed_at = clock.now()
        self._prices.sent()
        return self._crunch_run.read_list(output)

    def _note_exits(self, listed: ProcessList) -> None:
        if self.processes:
            self.last_busy = clock.now()
        for uuid in self.processes.keys() - listed.running:
            self._exited(uuid)

    def _note_new_processes_and_faults(self, listed: ProcessList) -> None:
        if self._worker.state.leaving:
            return
        now = time.monotonic()
        for uuid in sorted(listed.running - self.processes.keys()):
            attempt = self._context.bridge.adopt_process(uuid, self._worker.id)
            self.processes[uuid] = (
                _Process(attempt.id) if attempt else _Process(None, stopping_since=now)
            )
            self.last_container = uuid
        if not listed.stale:
            self._stale_since = None
        elif not self._stale_since:
            self._stale_since = now
        if listed.broken:
            self._drain("broken", "crunch-run has marked it as broken")
        elif self._stale_since and now > self._stale_since + self._vms.TimeoutStaleRunLock:
            self._drain("stale_lock", "a lock has outlived its crunch-run")

    def _exited(self, uuid: str) -> None:
        self._context.bridge.process_exited(uuid, self._worker.id)
        self._end_attempt(self.processes.pop(uuid))

    def _end_attempt(self, process: _Process) -> None:
        if attempt := process.attempt:
            process.attempt = None
            self._tell(events.AttemptEnded(self._worker.id, attempt, process.outcome))

    def _drain(self, code: str, why: str) -> None:
        self._tell(events.Unfit(self._worker.id, Reason(code, why)))
