"""The supervisor's event loop while a child runs: output, samples, GPU faults and stopping."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable

from ..base import allocation, processes
from ..base.attempt_dir import AttemptDir
from ..gpu.watch import GpuWatch
from ..protocol import make_result
from .console import ECHO_DELAY, Console
from .stopping import NEVER, StopMonitor
from .usage import UsageMeter

_CHECK_INTERVAL = 1.0
_STOPPING_INTERVAL = 0.05


class StepMonitor:
    """Watches one child at a time: a step, or the command that creates its container."""

    def __init__(
        self,
        attempt_dir: AttemptDir,
        stop_monitor: StopMonitor,
        child_ended: int,
        meter: UsageMeter,
        gpus: GpuWatch | None,
    ) -> None:
        self._attempt_dir = attempt_dir
        self._stop_monitor = stop_monitor
        self._child_ended = child_ended
        self._meter = meter
        self._gpus = gpus

    def watch(
        self,
        child: subprocess.Popen[bytes],
        sink: Callable[[str, bytes], None],
        send_signal: Callable[[int], object],
        has_remaining_processes: Callable[[], bool],
        kill_at: float = NEVER,
        on_tick: Callable[[], object] = lambda: None,
        has_background_work: Callable[[], bool] = lambda: False,
        console: Console | None = None,
        started: float | None = None,
    ) -> None:
        """Pass the child's output to `sink` until it ends, stopping it if the stop monitor says so.

        `send_signal` returns whether the signal was delivered; TERM is repeated until it is.
        `on_tick` is called at each check, before the meter takes a sample. Once the child has
        exited, the loop goes on until `kill_at` for processes that it left behind: while
        `has_remaining_processes` is true if it is being stopped, and otherwise while
        `has_background_work` is. `started` goes into the child's record.
        """
        streams = {"stdout": child.stdout, "stderr": child.stderr}  # None on a terminal.
        pipes = {pipe.fileno(): name for name, pipe in streams.items() if pipe}
        self._attempt_dir.note_child(child.pid, processes.moment(), started)
        stopping = term_sent = False
        check_at = self._next_check()
        while True:
            watched = [*pipes, *self._alarms(stopping)]
            wait = max(0, check_at - time.monotonic())
            if stopping or child.returncode is not None:
                wait = _STOPPING_INTERVAL
            readable = _wait(watched, wait, console, sink)
            if self._meter.exit_descriptor in readable:
                self._meter.sample_at_exit()
            if self._child_ended in readable:
                os.read(self._child_ended, 4096)
                processes.reap_all_but(child.pid)
            output = [pipe for pipe in readable if pipe in pipes]
            for pipe in output:
                if data := os.read(pipe, 2**16):
                    sink(pipes[pipe], data)
                else:
                    del pipes[pipe]
            is_only_output = bool(output) and output == readable and not stopping
            if is_only_output and time.monotonic() < check_at:
                continue
            if not self._attempt_dir.is_claimed():
                kill_at = 0  # The dispatcher has told the agent to forget the attempt.
            if self._meter.has_ended(child):
                # When a step is stopped, all its processes get the grace, not just the first.
                others_remain = has_remaining_processes if stopping else has_background_work
                if time.monotonic() >= kill_at or not others_remain():
                    break
            on_tick()
            self._sample()
            if not stopping and self._stop_monitor.check():
                stopping = True
                kill_at = time.monotonic() + self._stop_monitor.grace()
            if stopping:
                self._stop_monitor.check_disk()
                kill_at = min(kill_at, self._stop_monitor.preemption_kill_time())
            if self._stop_monitor.is_urgent:
                kill_at = 0
                term_sent = True  # Skip TERM.
            if stopping and not term_sent:
                # A second TERM, after a batch scheduler's, could kill what the job saves with.
                term_sent = allocation.has_job_had_term() or bool(send_signal(signal.SIGTERM))
            if time.monotonic() >= kill_at:
                send_signal(signal.SIGKILL)
            check_at = self._next_check()
        # One read empties a pipe. Waiting for its end would wait for processes left behind.
        for pipe in processes.readable(pipes, 0):
            if data := os.read(pipe, 2**20):
                sink(pipes[pipe], data)
        if console:
            console.drain(sink)

    def _next_check(self) -> float:
        """Return when the child must next be looked at, unless an alarm comes first."""
        return min(
            time.monotonic() + _CHECK_INTERVAL,
            self._stop_monitor.deadline,
            self._stop_monitor.disk.next_check,
            self._meter.wake_at,
        )

    def _alarms(self, stopping: bool) -> list[int]:
        """Return the descriptors that turn readable when the child must be looked at."""
        alarms = [self._child_ended]
        if not stopping:
            alarms.append(self._stop_monitor.control)
        if self._gpus:
            alarms += self._gpus.descriptors
        if self._meter.exit_descriptor is not None:
            alarms.append(self._meter.exit_descriptor)
        return alarms

    def _sample(self) -> None:
        """Measure the step, and have it stopped if it has too many tasks or a GPU has a fault."""
        self._meter.sample()
        if self._meter.has_too_many_tasks:
            message = f"It started {processes.max_tasks():,} processes and threads, the limit."
            self._stop_monitor.stop_at_once(make_result("failed", message))
        if self._gpus and (fault := self._gpus.poll_fault()):
            self._stop_monitor.reason = self._stop_monitor.reason or fault


def _wait(
    watched: list[int], wait: float, console: Console | None, sink: Callable[[str, bytes], None]
) -> list[int]:
    """Return the descriptors that turn readable within `wait` seconds, and serve the console."""
    if not console:
        return processes.readable(watched, wait)
    poller = select.poll()
    for descriptor in watched:
        poller.register(descriptor, select.POLLIN)
    for descriptor, events in console.poll_events().items():
        poller.register(descriptor, events)
    ready = poller.poll(1000 * (min(wait, ECHO_DELAY) if console.holds_output else wait))
    console.serve(sink)
    return [descriptor for descriptor, _ in ready if descriptor in watched]
