"""Runs one attempt in a detached process, and writes its logs and result to disk.

Its steps need neither the agent nor the dispatcher, and by itself it enforces `max_runtime` and
heeds a preemption notice. It imports nothing of ours once it runs, since an upgrade may delete
its zipapp.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

from . import cache, gpus, outputs, processes, remains, runners
from .apptainer import Apptainer
from .apptainer_runner import ApptainerRunner
from .engines import Engine, EngineError, OciEngine, SetupFailed, last_words
from .errand import Errand
from .failures import TransferFailed
from .folder import Folder
from .guard import PowerLock
from .machine import ENGINES
from .output import Output
from .protocol import Order, Result, Step
from .provisions import Provisions
from .runners import Runner
from .stopping import NEVER, Stopping, ending
from .volumes import VolumeGone

_CREATE_LIMIT = 3600.0
_LOG_SIZE = 64 * 2**20
"""For orders from a release that had no cap."""
_KILLED = 128 + signal.SIGKILL
_CHECK_INTERVAL = 1.0
_ERRAND_INTERVAL = 0.2
_STOPPING_INTERVAL = 0.05


def _conclude(folder: Folder, result: Result) -> None:
    folder.write("result.json", {**result, "at": time.time()}, durable=True)


def salvage(folder: Folder) -> None:
    """Stands in for a supervisor that died, as in a reboot."""
    remains.kill_remains(folder)
    remains.remove_scratch(folder, folder.read("image.json"))
    _conclude(folder, ending("lost", "Its supervisor died, or the worker restarted."))


class Supervisor:
    def __init__(
        self,
        folder: Folder,
        order: Order,
        engine: Engine | None,
        pulse: int,
        control: int,
        child_ended: int,
        power: PowerLock,
    ) -> None:
        self._folder = folder
        self._order = order
        self._engine = engine
        self._pulse = pulse
        self._child_ended = child_ended
        self._power = power
        self._started = False
        self._stopping = Stopping(folder, order, control)
        self._output = Output(folder, order.get("log_size", _LOG_SIZE), self._beat)
        self._provisions = Provisions(folder, order, self._output)

    def run(self) -> None:
        self._folder.claim()
        with contextlib.closing(self._provisions):
            result = self._blame_gpus(self._caught(self._prepare_and_run))
            result = self._caught(lambda: self._deliver(result))
        result["message"] = self._output.masked(result["message"]) or self._output.loss
        self._output.sync()
        _conclude(self._folder, result)

    def _caught(self, work: Callable[[], Result]) -> Result:
        try:
            return work()
        except SetupFailed as error:
            result = ending("setup_failed", str(error))
        except TransferFailed as error:
            result = {**ending("setup_failed", str(error)), "transfer_failed": True}
        except VolumeGone as error:
            result = ending("lost", str(error))
        except EngineError as error:
            result = ending("lost", f"The engine failed: {error}")
        except Exception as error:
            result = ending("lost", f"Its supervisor failed: {error!r}")
        return self._stopping.reason or result

    def _blame_gpus(self, result: Result) -> Result:
        # An engine refuses to start a container on a device that is gone.
        suspect = (
            result["outcome"] in ("failed", "setup_failed") and "transfer_failed" not in result
        )
        if self._order["gpus"] and suspect:
            with contextlib.suppress(OSError):  # No memory to fork with says nothing about them.
                if fault := gpus.fault_among(self._order["gpus"]):
                    return ending("gpu_fault", fault, result["exit_code"])
        return result

    def _prepare_and_run(self) -> Result:
        if stopped := self._prepare():
            return stopped
        try:
            self._provisions.begin_upkeep()
            result = self._run_steps()
            preempted = result["outcome"] == "preempted" and self._started
            if preempted and (saving := self._provisions.last_save(result["exit_code"] or 0)):
                self._attend(saving, self._stopping.wanted_of_uploads)
        finally:
            self._provisions.end_upkeep()
        return result

    def _prepare(self) -> Result | None:
        """Returns why it was stopped, if it was."""
        order = self._order
        if any(step["image"] for step in order["steps"]):
            if not order["engine"]:
                raise SetupFailed("The worker has no engine to run an image.")
            self._engine = self._engine or ENGINES[order["engine"]].detect()
        elif not order.get("data") and not (
            order.get("disk") and cache.is_in_the_way(self._folder)
        ):
            return None
        if stopped := self._stopping.wanted():
            return stopped
        errand = Errand(self._folder).begin(lambda own: self._provisions.prepare(own, self._engine))
        if stopped := self._attend(errand, self._stopping.wanted):
            return stopped
        errand.outcome()
        return None

    def _deliver(self, result: Result) -> Result:
        if not (errand := self._provisions.delivery(result)):
            return result
        self._beat()
        if not (stopped := self._attend(errand, self._stopping.wanted_of_uploads)):
            delivered: Result = errand.outcome()
            return delivered
        if result["outcome"] == "succeeded" or stopped["outcome"] == "cancelled":
            return {**stopped, "exit_code": result["exit_code"]}
        return outputs.with_failure(result, stopped["message"] or "")

    def _attend(self, errand: Errand, stop_wanted: Callable[[], Result | None]) -> Result | None:
        """Waits for it while no step runs. Returns why it was cut short, if it was."""
        try:
            watched = [errand.done, self._stopping.control]
            while errand.done not in processes.readable(watched, _ERRAND_INTERVAL):
                if stopped := stop_wanted():
                    return stopped
                # A machine whose dispatcher never comes back must still power off.
                self._power.hold(not errand.is_waiting)
            return None
        finally:
            self._power.hold(True)
            errand.end()

    def _run_steps(self) -> Result:
        for index, step in enumerate(self._order["steps"]):
            if stopped := self._stopping.wanted():
                return stopped
            runner = self._runner(index, step)
            try:
                result = self._run_step(runner)
            finally:
                runner.clean_up()
            failed = result["outcome"] != "succeeded" and not step["ignore_failure"]
            if failed or self._stopping.reason:
                return result
        return ending("succeeded", exit_code=0)

    def _runner(self, index: int, step: Step) -> Runner:
        given = self._folder, self._order, step, self._provisions.setting
        if not step["image"]:
            return runners.ProcessRunner(*given)
        if isinstance(self._engine, Apptainer):
            return ApptainerRunner(*given, self._engine)
        assert isinstance(self._engine, OciEngine)
        name = remains.container_name(self._folder, index)
        return runners.ContainerRunner(*given, self._engine, name)

    def _run_step(self, runner: Runner) -> Result:
        if command := runner.preparation():
            self._create(command)
        if stopped := self._stopping.wanted():
            return stopped
        if not self._started:
            self._started = True
            self._folder.note("started", time.time())
            self._stopping.start_clock()
            self._beat()
        oom_kills = processes.oom_kills()
        self._output.begin_step()
        child = runner.start()
        self._watch(child, self._output.write, self._signaller(runner), runner.lingers)
        self._output.end_step()
        code, out_of_memory = runner.exit_status(child.returncode, self._output.complaint())
        if self._stopping.reason:
            return {**self._stopping.reason, "exit_code": code}
        # Podman does not always report it, and for a plain process nobody does.
        if code and (out_of_memory or (code == _KILLED and processes.oom_kills() > oom_kills)):
            asked = f"{self._order['memory'] / 2**20:,.0f} MiB"
            message = f"It ran out of memory, having asked for {asked}; raise resources.memory."
            return ending("out_of_memory", message, code)
        return ending("failed" if code else "succeeded", exit_code=code)

    def _signaller(self, runner: Runner) -> Callable[[int], bool]:
        if not (checkpoints := self._provisions.checkpoints):
            return runner.signal
        sent: set[int] = set()

        def send(number: int) -> bool:
            reason = self._stopping.reason
            if number not in sent and reason and reason["outcome"] == "preempted":
                sent.add(number)
                checkpoints.note_signal()
            return runner.signal(number)

        return send

    def _create(self, command: list[str]) -> None:
        said = bytearray()

        def keep(stream: str, data: bytes) -> None:
            if stream == "stderr":
                said[:] = (said + data)[-8192:]

        child = processes.spawn(command, self._folder.path)
        give_up = time.monotonic() + _CREATE_LIMIT
        self._watch(child, keep, lambda _: child.kill(), lambda: False, give_up)
        if child.returncode and not self._stopping.reason:
            late = time.monotonic() > give_up
            why = f"it took over {_CREATE_LIMIT:g} s" if late else last_words(bytes(said))
            raise SetupFailed(f"{self._order['engine']} could not create the container: {why}")

    def _watch(
        self,
        child: subprocess.Popen[bytes],
        sink: Callable[[str, bytes], None],
        send: Callable[[int], object],
        lingers: Callable[[], bool],
        kill_at: float = NEVER,
    ) -> None:
        """Passes on the child's output until it ends, stopping it when that is wanted."""
        assert child.stdout and child.stderr
        pipes = {child.stdout.fileno(): "stdout", child.stderr.fileno(): "stderr"}
        self._folder.note("process.json", [child.pid, processes.birth(child.pid)])
        stopping = warned = False
        # When it is being stopped, all of its processes get the grace, not just the first.
        while child.poll() is None or (stopping and time.monotonic() < kill_at and lingers()):
            if not stopping and self._stopping.wanted():
                stopping, kill_at = True, time.monotonic() + self._order["stop_grace"]
            if stopping:
                kill_at = min(kill_at, self._stopping.end_of_notice())
            if stopping and not warned:
                warned = bool(send(signal.SIGTERM))
            if time.monotonic() >= kill_at:
                send(signal.SIGKILL)
            wait = min(_CHECK_INTERVAL, max(0, self._stopping.deadline - time.monotonic()))
            watched = [*pipes, self._child_ended, *([] if stopping else [self._stopping.control])]
            readable = processes.readable(watched, _STOPPING_INTERVAL if stopping else wait)
            if self._child_ended in readable:
                os.read(self._child_ended, 4096)
                processes.reap_all_but(child.pid)
            for pipe in [pipe for pipe in readable if pipe in pipes]:
                if data := os.read(pipe, 2**16):
                    sink(pipes[pipe], data)
                else:
                    del pipes[pipe]
            if not self._folder.has("claimed"):
                kill_at = 0  # Its directory was removed: nobody wants it any more.
        # One read empties a pipe. Waiting for its end would wait for processes left behind.
        for pipe in processes.readable(pipes, 0):
            if data := os.read(pipe, 2**20):
                sink(pipes[pipe], data)

    def _beat(self) -> None:
        with contextlib.suppress(BlockingIOError):  # Full: there is news enough waiting.
            os.write(self._pulse, b".")
