"""Runs one attempt in a detached process, and writes its logs and result to disk.

The steps need neither the agent nor the dispatcher: the supervisor itself enforces `max_runtime`
and acts on a preemption notice. It imports none of the agent's modules once it runs, since an
upgrade may delete its zipapp.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from ..base import processes
from ..base.attempt_dir import AttemptDir
from ..base.attempt_log import AttemptLog
from ..base.cancellable_task import CancellableTask
from ..base.failures import Failure, TransferFailed, reported_as
from ..base.guard import PowerLock
from ..base.result_file import write_result
from ..data import cache, outputs
from ..data.gang_checkpoints import GangCheckpoints
from ..data.volumes import VolumeGone
from ..engine import cleanup
from ..engine.engines import (
    Engine,
    EngineError,
    Interrupted,
    SetupFailed,
    is_outage,
)
from ..engine.supported import ENGINES
from ..gpu.watch import GpuWatch
from ..image.setup import OwnSetupFailed
from ..protocol import GpuReading, Result, make_result, shortened
from ..spec import AttemptSpec
from . import rank
from .staging import AttemptStaging
from .steps import StepExecutor
from .stopping import StopCheck, StopMonitor

_TASK_POLL_INTERVAL = 0.2
_SYNC_AFTER = 1.0
"""The seconds that an attempt must take for its result to be synced.

A shorter attempt's link was up a moment ago, so the dispatcher commits the result almost as soon as
a sync would end. If it does not, the agent syncs the result, or else this process as it exits.
"""
_OUTCOMES_TO_CHECKPOINT = ("cancelled", "failed", "gpu_idle", "idle", "preempted", "timed_out")
"""The outcomes that get a final checkpoint. After others it is needless or untrustworthy."""


def _write_result(
    attempt_dir: AttemptDir,
    result: Result,
    gpu_readings: list[GpuReading] | None = None,
    durable: bool = True,
    started: float | None = None,
) -> None:
    extra = {"gpus": gpu_readings, "started": started}
    message = shortened(result["message"])  # It must fit in the space that was reserved.
    write_result(attempt_dir, {**result, **extra, "message": message}, durable)


def finish_orphaned(attempt_dir: AttemptDir) -> None:
    """Clean up an attempt whose supervisor died, as in a reboot, and record it as lost."""
    cleanup.kill_orphans(attempt_dir)
    cleanup.remove_scratch(attempt_dir, attempt_dir.read("image.json"))
    lost = make_result("lost", "Its supervisor died, or the worker restarted.")
    _write_result(attempt_dir, lost, started=attempt_dir.noted_start())


class Supervisor:
    """Takes one attempt through staging, its steps and its uploads, and writes the result."""

    def __init__(
        self,
        attempt_dir: AttemptDir,
        spec: AttemptSpec,
        engine: Engine | None,
        status_fifo: int,
        control: int,
        child_ended: int,
        power_lock: PowerLock,
    ) -> None:
        self._attempt_dir = attempt_dir
        self._spec = spec
        self._engine = engine
        self._status_fifo = status_fifo
        self._power_lock = power_lock
        self._ran_for = 0.0
        self._stop_monitor = StopMonitor(attempt_dir, spec, control)
        self._log = AttemptLog(attempt_dir, spec["log_size"], self._notify_agent)
        self._staging = AttemptStaging(attempt_dir, spec, self._log)
        self._gpus = GpuWatch(attempt_dir, spec) if spec["gpus"] else None
        self._steps = StepExecutor(
            attempt_dir,
            spec,
            stop_monitor=self._stop_monitor,
            log=self._log,
            staging=self._staging,
            gpus=self._gpus,
            child_ended=child_ended,
            wait_for_task=self._wait_for_task,
            notify_agent=self._notify_agent,
        )

    def run(self) -> None:
        """Run the attempt to its end, and write `result.json`."""
        began = time.monotonic()
        self._attempt_dir.claim()
        try:
            result = self._result_of(self._prepare_and_run)
            if result["outcome"] in ("failed", "setup_failed") and not self._stop_monitor.reason:
                result = self._stop_monitor.disk.explain(result)
            if gpus := self._gpus:
                with contextlib.closing(gpus):
                    result = gpus.final_check(result, self._stop_monitor.check_uploads)
            result = self._result_of(lambda: self._upload_outputs(result))
            with self._logging_errors("Its checkpoint could not be saved"):
                result = self._save_final_checkpoint(result)
            if closed := self._closed_after_stop(result):
                result = self._result_of(lambda: self._upload_outputs(closed))
        finally:
            with self._logging_errors("Its files could not all be removed"):
                self._staging.close()
        self._log.finish()
        result["message"] = self._log.masked(result["message"]) or self._log.loss_reason
        if self._steps.started_at:
            result["usage"] = self._steps.usage()
            if self._spec.get("gang"):
                result["after_exit"] = time.monotonic() - self._steps.started_at - self._ran_for
        if checkpoints := self._staging.checkpoints:
            result["checkpoint_saved"] = checkpoints.has_saved
        if self._steps.step_results:
            result["steps"] = self._steps.step_results
        readings = gpus.readings() if gpus and result["outcome"] == "gpu_fault" else None
        durable = time.monotonic() - began >= _SYNC_AFTER
        if durable:
            self._log.sync()
        _write_result(self._attempt_dir, result, readings, durable, self._steps.unrecorded_start)

    @contextlib.contextmanager
    def _logging_errors(self, failing: str) -> Iterator[None]:
        """Log and swallow an error, for work whose failure must not cost the attempt's result."""
        try:
            yield
        except Exception as error:
            self._log.add_remark(f"{failing}: {error!r}")

    def _result_of(self, work: Callable[[], Result]) -> Result:
        """Return the result of `work`, or if it raises, the stop reason or else the error's."""
        try:
            return work()
        except OwnSetupFailed as error:
            result = make_result("setup_failed", str(error))
            result["own_setup_failed"] = True
        except SetupFailed as error:
            result = make_result("lost" if is_outage(error) else "setup_failed", str(error))
        except TransferFailed as error:
            result = {**make_result("setup_failed", str(error)), "transfer_failed": True}
        except (VolumeGone, Interrupted) as error:
            result = make_result("lost", str(error))
        except EngineError as error:
            result = make_result("lost", f"The engine failed: {error}")
        except (OSError, MemoryError, Failure) as error:
            result = make_result("lost", f"Its supervisor failed: {error!r}")
        except Exception as error:  # Another worker would meet the same job, and fail alike.
            outcome = "failed" if self._steps.started_at else "setup_failed"
            result = make_result(outcome, f"Its supervisor failed: {error!r}")
        self._stop_monitor.check_after_exit()
        return self._stop_monitor.reason or result

    def _prepare_and_run(self) -> Result:
        if stopped := self._prepare():
            return stopped
        if self._gpus:
            if refusal := self._gpus.admit(self._stop_monitor.check):
                return refusal
            self._staging.context.gpus = self._gpus.allocation()
        return self._run_as_rank() if self._spec.get("gang") else self._run_steps()

    def _run_as_rank(self) -> Result:
        """Wait until the whole gang is ready, and then run the steps."""
        gang = self._spec["gang"]
        assert gang
        task = CancellableTask(self._attempt_dir).start(rank.await_peers)
        if stopped := self._wait_for_task(task, self._stop_monitor.check):
            return stopped
        with reported_as(SetupFailed, "Its gang could not be formed"):
            peers = task.result()
        if not peers:
            gone = make_result("lost", "Another rank's worker was gone before this rank began.")
            return {**gone, "blameless": True}
        self._staging.context.env.update(rank.variables(gang["rank"], peers))
        with rank.joined(self._attempt_dir, self._spec, peers, self._log):
            result = self._run_steps()
        checkpoints = self._staging.checkpoints
        if isinstance(checkpoints, GangCheckpoints) and result["outcome"] == "succeeded":
            task = CancellableTask(self._attempt_dir).start(checkpoints.note_success)
            self._wait_for_task(task, self._stop_monitor.check_uploads)
        return result

    def _run_steps(self) -> Result:
        try:
            self._staging.start_background_tasks()
            return self._steps.run(self._engine)
        finally:
            started_at = self._steps.started_at
            self._ran_for = time.monotonic() - started_at if started_at else 0
            self._staging.end_periodic_saves()

    def _save_final_checkpoint(self, result: Result) -> Result:
        """Save a last checkpoint if the outcome calls for one, or mark a failure to resume."""
        checkpoints = self._staging.checkpoints
        code = result["exit_code"]
        outcome = result["outcome"]
        if not (checkpoints and self._steps.started_at):
            return result
        has_failed = outcome == "failed" and bool(code)
        # A rank ends as idle when another has failed, perhaps on the checkpoint.
        is_rank = isinstance(checkpoints, GangCheckpoints)
        may_fall_back = is_rank and outcome == "idle" and checkpoints.has_fallback
        is_stuck = (has_failed or may_fall_back) and checkpoints.has_failed_to_resume(self._ran_for)
        is_due = outcome in _OUTCOMES_TO_CHECKPOINT and not is_stuck
        with contextlib.suppress(Failure):  # The worker cannot start another thread.
            if isinstance(checkpoints, GangCheckpoints):
                self._leave_last_part(checkpoints, result, is_progress=not is_stuck)
            elif is_due and (saving := self._staging.start_final_save(code)):
                self._wait_for_task(saving, self._stop_monitor.check_final_save)
        if is_stuck and has_failed and checkpoints.has_fallback:
            remark = "It failed on the checkpoint that it resumed from, so the one before is tried."
            return {**outputs.with_failure(result, remark), "resume_failed": True}
        return result

    def _leave_last_part(
        self, checkpoints: GangCheckpoints, result: Result, is_progress: bool
    ) -> None:
        """Leave a rank's part for its gang's later saves. One that has succeeded must too."""
        if checkpoints.has_gang_succeeded:
            return
        is_sound = result["outcome"] in (*_OUTCOMES_TO_CHECKPOINT, "succeeded")
        code = result["exit_code"] if is_sound else None
        for task in self._staging.last_part_tasks(code, is_progress):
            if self._wait_for_task(task, self._stop_monitor.check_final_save):
                return

    def _closed_after_stop(self, result: Result) -> Result | None:
        """Return the result to upload outputs for, if the job was cancelled while it stopped.

        An upload that the stop has cut short is not repeated, since it has left files staged.
        """
        if result["outcome"] != "cancelled" or self._attempt_dir.has("uploading"):
            return None
        closed = self._stop_monitor.closed_after_stop()
        return {**closed, "exit_code": result["exit_code"]} if closed else None

    def _prepare(self) -> Result | None:
        """Stage the attempt's images and data. Returns why it was stopped meanwhile, if it was."""
        spec = self._spec
        if any(step["image"] for step in spec["steps"]):
            if not spec["engine"]:
                raise SetupFailed("The worker has no engine to run an image.")
            self._engine = self._engine or ENGINES[spec["engine"]].detect()
            if self._engine.storage:
                self._stop_monitor.disk.include(self._engine.storage)
        elif not spec.get("data") and not (
            spec.get("disk") and cache.needs_eviction(self._attempt_dir)
        ):
            return None
        if stopped := self._stop_monitor.check():
            return stopped
        self._attempt_dir.sync_claim()  # Its containers and secret files must be cleaned up.
        task = CancellableTask(self._attempt_dir).start(
            lambda own: self._staging.prepare(own, self._engine)
        )
        if stopped := self._wait_for_task(task, self._stop_monitor.check):
            return stopped
        task.result()
        return None

    def _upload_outputs(self, result: Result) -> Result:
        if self._steps.lost_its_stdin:
            return result
        # Waiting for a store for as long as the job took costs no more than running the job again.
        task = self._staging.start_upload(result, timeout=self._ran_for)
        if not task:
            return {**result, "digest": outputs.NO_FILES}
        self._notify_agent()
        stopped = self._wait_for_task(task, self._stop_monitor.check_uploads)
        if not stopped:
            delivered: Result = task.result()
            return delivered
        if result["outcome"] == "succeeded" or stopped["outcome"] == "cancelled":
            return {**stopped, "exit_code": result["exit_code"]}
        return outputs.with_failure(result, stopped["message"] or "")

    def _wait_for_task(self, task: CancellableTask, check_stop: StopCheck) -> Result | None:
        """Wait for a task while no step runs. Returns why it was cut short, if it was."""
        try:
            watched = [task.done]
            if not self._stop_monitor.reason:  # After a stop the FIFO stays readable.
                watched.append(self._stop_monitor.control)
            while task.done not in processes.readable(watched, _TASK_POLL_INTERVAL):
                if stopped := check_stop():
                    return stopped
                # A machine whose dispatcher never comes back must still power off.
                self._power_lock.hold(not task.is_waiting)
            return None
        finally:
            self._power_lock.hold(True)
            task.cancel_and_join()

    def _notify_agent(self) -> None:
        self._steps.record_start()
        with contextlib.suppress(BlockingIOError):  # A full FIFO will wake the agent anyway.
            os.write(self._status_fifo, b".")
