"""Runs an attempt's steps in order, and works out how each of them ended."""

from __future__ import annotations

import contextlib
import re
import signal
import time
from collections.abc import Callable

from ..base import processes
from ..base.attempt_dir import AttemptDir
from ..base.attempt_log import AttemptLog
from ..base.cancellable_task import CancellableTask
from ..data.redirects import Redirects
from ..engine import cleanup
from ..engine.apptainer import Apptainer
from ..engine.engines import (
    CommandNotFound,
    Engine,
    NoDiskSpace,
    OciEngine,
    error_summary,
    memory_limit,
    setup_failure,
)
from ..gpu.watch import GpuWatch
from ..protocol import Result, StepResult, Usage, make_result
from ..runner.apptainer_runner import ApptainerRunner
from ..runner.container_runner import ContainerRunner
from ..runner.runners import ProcessRunner, Runner
from ..spec import AttemptSpec, Step
from .allocation_memory import AllocationMemory
from .console import Console
from .gpu_idle import GpuIdleTimer
from .idle import IdleTimer, StdinTimer
from .oom import OomDetector
from .staging import AttemptStaging
from .step_monitor import StepMonitor
from .stopping import NEVER, StopCheck, StopMonitor
from .usage import UsageMeter
from .usage_report import UsageReporter

_KILLED = 128 + signal.SIGKILL
OOM_GRACE = 3.0
"""Seconds that a job's other processes get to report the error and exit, after an OOM kill."""
_CREATE_TIMEOUT = 3600.0
_NOT_FOUND = 127
"""The exit code that a shell gives for a missing command."""
_FULL_DISK_TRIES = 5
_ANNOUNCE_AFTER = 0.05
"""The seconds before a step's start is reported. A shorter attempt's start and end go together."""


class StepExecutor:
    """The part of a supervisor that runs the steps of an attempt that has been staged."""

    def __init__(
        self,
        attempt_dir: AttemptDir,
        spec: AttemptSpec,
        *,
        stop_monitor: StopMonitor,
        log: AttemptLog,
        staging: AttemptStaging,
        gpus: GpuWatch | None,
        child_ended: int,
        wait_for_task: Callable[[CancellableTask, StopCheck], Result | None],
        notify_agent: Callable[[], None],
    ) -> None:
        self._attempt_dir = attempt_dir
        self._spec = spec
        self._stop_monitor = stop_monitor
        self._log = log
        self._staging = staging
        self._gpus = gpus
        self._wait_for_task = wait_for_task
        self._notify_agent = notify_agent
        self._meter = UsageMeter()
        self._reporter = UsageReporter(attempt_dir, self._meter, gpus, notify_agent)
        self._step_monitor = StepMonitor(attempt_dir, stop_monitor, child_ended, self._meter, gpus)
        self._engine: Engine | None = None
        self._program_code: int | None = None
        """What the latest step's program exited with, before its `exit_code_file` was read."""
        self._idle_timer: IdleTimer | None = None
        self._gpu_idle_timer = GpuIdleTimer(attempt_dir, spec, log, notify_agent)
        self.lost_its_stdin = False
        """Whether the attempt was stopped for want of the rest of its stdin."""
        self.started_at: float | None = None
        """When the first step began, on the monotonic clock. None if no step has begun."""
        self.unrecorded_start: float | None = None
        """The same moment on the wall clock, until `record_start` has written it."""
        self.step_results: list[StepResult] = []
        """The result of each step that has exited, if the attempt is itemised."""

    def usage(self) -> Usage:
        """Return the resource usage of the steps so far."""
        return self._reporter.usage()

    def record_start(self) -> None:
        """Write when the first step began, if that is still to do."""
        if began := self.unrecorded_start:
            self.unrecorded_start = None
            self._attempt_dir.try_write("started", began)

    def run(self, engine: Engine | None) -> Result:
        """Run the steps until the attempt is stopped, or one fails without `ignore_failure`."""
        self._engine = engine
        with contextlib.closing(self._gpu_idle_timer):
            return self._run_steps()

    def _run_steps(self) -> Result:
        if timeout := self._spec.get("idle_timeout"):
            self._idle_timer = IdleTimer(self._attempt_dir, timeout, self._log, self._notify_agent)
        for index, step in enumerate(self._spec["steps"]):
            if stopped := self._stop_monitor.check():
                return stopped
            if self._spec.get("itemised"):
                result = self._run_itemised(index, step)
            else:
                result = self._run_retrying_on_full_disk(index, step)
            failed = result["outcome"] != "succeeded" and not step["ignore_failure"]
            if failed or self._stop_monitor.reason:
                return result
        return make_result("succeeded", exit_code=0)

    def _run_itemised(self, index: int, step: Step) -> Result:
        """Run a step and record its own result. A missing command counts as exit code 127."""
        started = time.time()
        self._program_code = None
        try:
            result = self._run_retrying_on_full_disk(index, step)
        except CommandNotFound as error:
            result = self._stop_monitor.reason or make_result("failed", str(error), _NOT_FOUND)
        code = result["exit_code"]
        if code is not None:
            self.step_results.append(
                {
                    "started": started,
                    "ended": time.time(),
                    "exit_code": code if self._program_code is None else self._program_code,
                    "stdout": self._log.size("stdout"),
                    "stderr": self._log.size("stderr"),
                }
            )
        count = len(self._spec["steps"])
        if code and not result["message"] and count > 1:
            result["message"] = f"Step {index + 1} of {count} exited with code {code}."
        return result

    def _run_retrying_on_full_disk(self, index: int, step: Step) -> Result:
        """Run a step. If it cannot start for lack of disk space, free some and try again."""
        tries = 0
        image = step["image"] or ""
        while True:
            runner = self._runner(index, step)
            if checkpoints := self._staging.checkpoints:
                checkpoints.list_writers = runner.writers
            console = self._console()
            try:
                with contextlib.ExitStack() as cleanups:
                    redirects = Redirects(step, self._staging.context.view, cleanups)
                    # Open the streams first: afterwards the agent may have no access to them.
                    if transfer := self._staging.start_ownership_transfer(step):
                        stopped = self._wait_for_task(transfer, self._stop_monitor.check)
                        if stopped:
                            return stopped
                    return self._run_step(step, runner, redirects, console)
            except NoDiskSpace:
                tries += 1
                if tries == _FULL_DISK_TRIES:
                    raise
            finally:
                runner.clean_up()
                if console:  # Only now, so that no process of the job sees its stdin end.
                    console.close()
            task = CancellableTask(self._attempt_dir).start(
                lambda own: self._staging.free_disk_space(own, image)
            )
            if stopped := self._wait_for_task(task, self._stop_monitor.check):
                return stopped
            runner.clean_up()  # The first clean-up may also have failed for lack of space.

    def _console(self) -> Console | None:
        terminal = self._spec.get("terminal")
        if terminal or self._spec.get("stdin"):
            return Console(self._attempt_dir, terminal, self._log)
        return None

    def _check_attendance(self, console: Console | None, stdin_timer: StdinTimer | None) -> None:
        """Have the attempt stopped if nobody attends it, or if it waits in vain for its stdin."""
        if self._idle_timer and not self._stop_monitor.reason:
            self._stop_monitor.reason = self._idle_timer.check()
        if console and stdin_timer and not self._stop_monitor.reason:
            is_waiting = console.is_abandoned and not self._meter.is_computing
            self._stop_monitor.reason = stdin_timer.check(is_waiting)
            self.lost_its_stdin = self._stop_monitor.reason is not None

    def _runner(self, index: int, step: Step) -> Runner:
        context = self._staging.context
        if not step["image"]:
            return ProcessRunner(self._attempt_dir, self._spec, step, context)
        if isinstance(self._engine, Apptainer):
            return ApptainerRunner(self._attempt_dir, self._spec, step, context, self._engine)
        assert isinstance(self._engine, OciEngine)
        name = cleanup.container_name(self._attempt_dir, index)
        return ContainerRunner(self._attempt_dir, self._spec, step, context, self._engine, name)

    def _run_step(
        self, step: Step, runner: Runner, redirects: Redirects, console: Console | None
    ) -> Result:
        command = runner.prepare()
        container = self._create(command) if command else None
        if container and self._gpus:
            self._gpus.note_container(container)
        if command and (stopped := self._stop_monitor.check()):
            return stopped
        if not self.started_at:
            self.started_at = time.monotonic()
            self.unrecorded_start = time.time()
            if self._spec.get("data"):  # The start must precede the requests that data brings.
                self.record_start()
            self._stop_monitor.start_clock()
        self._log.begin_step()
        limit = runner.memory_limit
        self._meter.begin(container, own_tree=not command, limited=bool(limit))
        self._reporter.begin_step(self._spec["engine"], container)
        try:
            oom = OomDetector(self._meter, container, limit)
            returncode = self._run_program(step, runner, redirects, console, oom)
            return self._result_of_step(step, runner, redirects, returncode, oom)
        finally:
            self._reporter.end_step()

    def _run_program(
        self,
        step: Step,
        runner: Runner,
        redirects: Redirects,
        console: Console | None,
        oom: OomDetector,
    ) -> int:
        """Start the prepared step, watch it until it has ended, and return its return code."""

        def sink(stream: str, data: bytes) -> None:
            redirects.write(stream, data)
            self._log.write(stream, data)

        tolerates_oom = self._spec.get("tolerate_oom")
        may_go_on = tolerates_oom or step["ignore_failure"] or step.get("exit_code_file")
        stdin_timer = StdinTimer(self._attempt_dir) if self._spec.get("stdin") else None
        shared_memory = AllocationMemory(self._meter, self._spec["memory"])

        announce_at = time.monotonic() + _ANNOUNCE_AFTER

        def on_tick() -> None:
            nonlocal announce_at
            if time.monotonic() >= announce_at:
                announce_at = NEVER
                self._announce(runner, child.pid)
            runner.poll()
            if shared_memory.is_overdrawn():
                self._stop_monitor.stop_at_once(self._out_of_memory())
            self._reporter.poll()
            self._check_attendance(console, stdin_timer)
            if self._gpus and not self._stop_monitor.reason:
                self._stop_monitor.reason = self._gpu_idle_timer.check(self._gpus.devices)
            # After an OOM kill the rest of the job could only hang, or give an unreliable result.
            if oom.check() and not may_go_on:
                self._staging.end_periodic_saves()
                if time.monotonic() > oom.noticed_at + OOM_GRACE:
                    self._stop_monitor.reason = self._stop_monitor.reason or self._out_of_memory()

        background_writers = self._staging.background_writers()
        child = runner.start(console.job_end if console else redirects.stdin)
        self._gpu_idle_timer.begin_step()
        if console:
            console.job_started()
        self._step_monitor.watch(
            child,
            sink,
            send_signal=self._signaller(runner),
            has_remaining_processes=runner.has_remaining_processes,
            on_tick=on_tick,
            has_background_work=background_writers.are_writing,
            console=console,
            started=self.unrecorded_start,
        )
        self._stop_monitor.check_after_exit()
        if child.returncode and not may_go_on:
            self._staging.end_periodic_saves()
        self._log.end_step()
        return child.returncode

    def _announce(self, runner: Runner, pid: int) -> None:
        """Have the step's start reported, and record how `exec` can join it."""
        entry = runner.exec_context(), pid, processes.identity(pid)
        self._attempt_dir.try_write("entry.json", entry)
        self._notify_agent()

    def _result_of_step(
        self, step: Step, runner: Runner, redirects: Redirects, returncode: int, oom: OomDetector
    ) -> Result:
        tolerates_oom = self._spec.get("tolerate_oom")
        if out_of_disk := self._stop_monitor.disk.check_at_exit(failed=bool(returncode)):
            self._stop_monitor.stop_at_once(out_of_disk)
        code, out_of_memory = runner.exit_status(returncode, self._log.startup_error())
        out_of_memory = out_of_memory or oom.check(ended=True)
        if code == _KILLED and oom.may_have_killed():
            out_of_memory = True
        is_limited = step["image"] and self._engine and self._engine.limits_memory
        if out_of_memory and is_limited and oom.was_at_own_limit():
            self._meter.note_memory(memory_limit(self._spec))  # Samples miss a quick rise.
        if self._stop_monitor.reason:
            return {**self._stop_monitor.reason, "exit_code": code}
        self._program_code = code
        if not code:
            code = redirects.reported_code()
        if (code or not tolerates_oom) and out_of_memory:
            return {**self._out_of_memory(), "exit_code": code}
        if not (code or tolerates_oom) and oom.is_in_doubt():
            message = (
                "As the job ended, a process that may have been its own was killed for memory."
            )
            return {**make_result("lost", message), "blameless": True}
        outcome = "failed" if code or redirects.failure else "succeeded"
        return make_result(outcome, redirects.failure, code)

    def _out_of_memory(self) -> Result:
        asked = f"{self._spec['memory'] / 2**20:,.0f} MiB"
        message = f"It ran out of memory, having asked for {asked}; raise resources.memory."
        return make_result("out_of_memory", message)

    def _signaller(self, runner: Runner) -> Callable[[int], bool]:
        """Return a function that signals the step, first noting the checkpoint's state if any."""
        checkpoints = self._staging.checkpoints
        if not checkpoints:
            return runner.signal
        is_killed = False

        def send(number: int) -> bool:
            nonlocal is_killed
            checkpoints.stop_periodic_saves()  # Now, since pausing the step takes time.
            if number != signal.SIGKILL:
                return runner.signal(number, checkpoints.note_signal)
            if not is_killed:
                is_killed = True
                checkpoints.note_signal((), False)
            return runner.signal(number)

        return send

    def _create(self, command: list[str]) -> str | None:
        """Run the engine's command that creates a container, and return the container's id."""
        output = {"stdout": b"", "stderr": b""}

        def keep(stream: str, data: bytes) -> None:
            output[stream] = (output[stream] + data)[-8192:]

        self._meter.begin(None)
        child = processes.spawn(command, self._attempt_dir.path)
        deadline = time.monotonic() + _CREATE_TIMEOUT
        self._step_monitor.watch(
            child,
            keep,
            send_signal=lambda _: child.kill(),
            has_remaining_processes=lambda: False,
            kill_at=deadline,
        )
        if child.returncode and not self._stop_monitor.reason:
            late = time.monotonic() > deadline
            why = f"it took over {_CREATE_TIMEOUT:g} s" if late else error_summary(output["stderr"])
            raise setup_failure(f"{self._spec['engine']} could not create the container: {why}")
        found = re.search(rb"\b[0-9a-f]{64}\b", output["stdout"])
        return found[0].decode() if found else None
