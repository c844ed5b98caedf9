"""Runs one attempt in a detached process, and writes its logs and result to disk.

It needs neither the agent nor the dispatcher, and by itself enforces `max_runtime` and heeds a
preemption notice. It imports nothing once it runs, since an upgrade may delete its zipapp.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

from . import gpus, guard, processes, runners
from .engines import Engine, EngineError, SetupFailed, last_words
from .folder import Folder, remove_tree
from .machine import ENGINES
from .output import Output
from .protocol import Order, Result, Step
from .runners import Runner

PULL_LIMIT = 3600.0
NOTICE_GRACE = 90.0
"""Of the two minutes that a cloud gives, the rest is for noticing and for sending the result."""
_LOG_SIZE = 64 * 2**20
"""For orders from a release that had no cap."""
_KILLED = 128 + signal.SIGKILL
_CHECK_INTERVAL = 1.0
_STOPPING_INTERVAL = 0.05


def _result(outcome: str, message: str | None = None, exit_code: int | None = None) -> Result:
    return {"outcome": outcome, "exit_code": exit_code, "message": message}


def _conclude(folder: Folder, result: Result) -> None:
    remove_tree(folder.path / "scratch")
    folder.write("result.json", {**result, "at": time.time()}, durable=True)


def salvage(folder: Folder) -> None:
    """Stands in for a supervisor that died, as in a reboot."""
    runners.kill_remains(folder)
    _conclude(folder, _result("lost", "Its supervisor died, or the worker restarted."))


class Supervisor:
    def __init__(
        self,
        folder: Folder,
        order: Order,
        engine: Engine | None,
        pulse: int,
        control: int,
        child_ended: int,
    ) -> None:
        self._folder = folder
        self._order = order
        self._engine = engine
        self._pulse = pulse
        self._control = control
        self._started = False
        self._deadline = float("inf")
        self._stopped: Result | None = None
        """Why we are stopping it."""
        self._grace = order["stop_grace"]
        self._notice_ends = float("inf")
        self._output = Output(folder, order.get("log_size", _LOG_SIZE))
        self._child_ended = child_ended

    def run(self) -> None:
        self._folder.claim()
        try:
            result = self._run_steps()
        except SetupFailed as error:
            result = self._stopped or _result("setup_failed", str(error))
        except EngineError as error:
            result = self._stopped or _result("lost", f"The engine failed: {error}")
        except Exception as error:
            result = self._stopped or _result("lost", f"Its supervisor failed: {error!r}")
        result = self._blame_gpus(result)
        result["message"] = result["message"] or self._output.loss
        self._output.sync()
        _conclude(self._folder, result)

    def _blame_gpus(self, result: Result) -> Result:
        # An engine refuses to start a container on a device that is gone.
        if self._order["gpus"] and result["outcome"] in ("failed", "setup_failed"):
            with contextlib.suppress(OSError):  # No memory to fork with says nothing about them.
                if fault := gpus.fault_among(self._order["gpus"]):
                    return _result("gpu_fault", fault, result["exit_code"])
        return result

    def _run_steps(self) -> Result:
        result = _result("succeeded", exit_code=0)
        for index, step in enumerate(self._order["steps"]):
            if stopped := self._stop_wanted():
                return stopped
            runner = self._runner(index, step)
            try:
                ending = self._run_step(runner)
            finally:
                runner.clean_up()
            if self._stopped or (ending["outcome"] != "succeeded" and not step["ignore_failure"]):
                return ending
        return result

    def _runner(self, index: int, step: Step) -> Runner:
        if not step["image"]:
            return runners.ProcessRunner(self._folder, self._order, step)
        if not self._order["engine"]:
            raise SetupFailed("The worker has no engine to run an image.")
        self._engine = self._engine or ENGINES[self._order["engine"]].detect()
        return runners.for_image(self._folder, self._order, index, self._engine)

    def _run_step(self, runner: Runner) -> Result:
        if command := runner.preparation():
            self._prepare(command)
        if stopped := self._stop_wanted():
            return stopped
        if not self._started:
            self._started = True
            self._note("started", time.time())
            self._deadline = time.monotonic() + (self._order["max_runtime"] or float("inf"))
            self._beat()
        oom_kills = processes.oom_kills()
        self._output.begin_step()
        child = runner.start()
        self._watch(child, self._log, runner.signal, runner.lingers)
        code, out_of_memory = runner.exit_status(child.returncode, self._output.complaint())
        if self._stopped:
            return {**self._stopped, "exit_code": code}
        # Podman does not always report it, and for a plain process nobody does.
        if code and (out_of_memory or (code == _KILLED and processes.oom_kills() > oom_kills)):
            asked = f"{self._order['memory'] / 2**20:,.0f} MiB"
            message = f"It ran out of memory, having asked for {asked}; raise resources.memory."
            return _result("out_of_memory", message, code)
        return _result("failed" if code else "succeeded", exit_code=code)

    def _prepare(self, command: list[str]) -> None:
        said = bytearray()

        def keep(stream: str, data: bytes) -> None:
            if stream == "stderr":
                said[:] = (said + data)[-8192:]

        child = runners.spawn(command, self._folder.path)
        give_up = time.monotonic() + PULL_LIMIT
        self._watch(child, keep, lambda _: child.kill(), lambda: False, give_up)
        if child.returncode and not self._stopped:
            late = time.monotonic() > give_up
            why = f"the pull took over {PULL_LIMIT:g} s" if late else last_words(bytes(said))
            raise SetupFailed(f"{self._order['engine']} could not create the container: {why}")

    def _watch(
        self,
        child: subprocess.Popen[bytes],
        sink: Callable[[str, bytes], None],
        send: Callable[[int], object],
        lingers: Callable[[], bool],
        kill_at: float = float("inf"),
    ) -> None:
        """Passes on the child's output until it ends, stopping it when that is wanted."""
        assert child.stdout and child.stderr
        pipes = {child.stdout.fileno(): "stdout", child.stderr.fileno(): "stderr"}
        self._note("process.json", [child.pid, processes.birth(child.pid)])
        stopping = warned = False
        # When it is being stopped, all of its processes get the grace, not just the first.
        while child.poll() is None or (stopping and time.monotonic() < kill_at and lingers()):
            if not stopping and self._stop_wanted():
                stopping, kill_at = True, time.monotonic() + self._grace
            if stopping and self._has_notice():
                kill_at = min(kill_at, self._notice_ends)
            if stopping and not warned:
                warned = bool(send(signal.SIGTERM))
            if time.monotonic() >= kill_at:
                send(signal.SIGKILL)
            wait = min(_CHECK_INTERVAL, max(0, self._deadline - time.monotonic()))
            watched = [*pipes, self._child_ended, *([] if stopping else [self._control])]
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

    def _stop_wanted(self) -> Result | None:
        if self._stopped:
            return self._stopped
        if processes.readable([self._control], 0) or not self._folder.has("claimed"):
            self._stopped = _result("cancelled", "It was cancelled.")
        elif time.monotonic() >= self._deadline:
            limit = self._order["max_runtime"]
            self._stopped = _result("timed_out", f"It ran past its max_runtime of {limit:,.10g}s.")
        elif self._has_notice():
            self._stopped = _result("preempted", "The cloud is taking its worker back.")
        return self._stopped

    def _has_notice(self) -> bool:
        if noticed := guard.has_notice(self._folder.home):
            self._notice_ends = min(self._notice_ends, time.monotonic() + NOTICE_GRACE)
        return noticed

    def _note(self, name: str, value: object) -> None:
        with contextlib.suppress(OSError):  # On a full disk the job can do without.
            self._folder.write(name, value)

    def _log(self, stream: str, data: bytes) -> None:
        self._output.write(stream, data)
        self._beat()

    def _beat(self) -> None:
        with contextlib.suppress(BlockingIOError):  # Full: there is news enough waiting.
            os.write(self._pulse, b".")
