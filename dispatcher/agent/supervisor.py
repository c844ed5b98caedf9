"""The detached process that runs one attempt, and writes its logs and result to disk.

It needs neither the agent nor the dispatcher, and enforces `max_runtime` by itself.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable

from . import processes, runners
from .engines import ENGINES, Engine, EngineError, last_words
from .folder import Folder, remove_tree
from .logfile import LogFile
from .protocol import STREAMS, Order, Result, Step
from .runners import Runner, SetupFailed

PULL_LIMIT = 3600.0
_KILLED = 128 + signal.SIGKILL
_CHECK_INTERVAL = 1.0
_STOPPING_INTERVAL = 0.05


def _result(outcome: str, message: str | None = None, exit_code: int | None = None) -> Result:
    return {"outcome": outcome, "exit_code": exit_code, "message": message}


def _conclude(folder: Folder, result: Result) -> None:
    remove_tree(folder.path / "scratch")
    folder.write("result.json", {**result, "at": time.time()})


def salvage(folder: Folder) -> None:
    """Stands in for a supervisor that died, as in a reboot."""
    runners.kill_remains(folder)
    _conclude(folder, _result("lost", "Its supervisor died, or the worker restarted."))


class Supervisor:
    def __init__(
        self, folder: Folder, order: Order, engine: Engine | None, pulse: int, control: int
    ) -> None:
        self._folder = folder
        self._order = order
        self._engine = engine
        self._pulse = pulse
        self._control = control
        self._deadline = float("inf")
        self._stopped: Result | None = None
        """Why we are stopping it."""
        self._grace = order["stop_grace"]
        self._logged = dict.fromkeys(STREAMS, 0)
        self._child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        (self._folder.path / "claimed").touch()
        try:
            result = self._run_steps()
        except SetupFailed as error:
            result = _result("setup_failed", str(error))
        except EngineError as error:
            result = _result("lost", f"The engine failed: {error}")
        except Exception as error:
            result = _result("lost", f"Its supervisor failed: {error!r}")
        _conclude(self._folder, result)

    def _run_steps(self) -> Result:
        result = _result("succeeded", exit_code=0)
        for index, step in enumerate(self._order["steps"]):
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
        name = runners.container_name(self._folder, index)
        return runners.ContainerRunner(self._folder, self._order, step, self._engine, name)

    def _run_step(self, runner: Runner) -> Result:
        if command := runner.preparation():
            self._prepare(command)
        if stopped := self._stop_wanted():
            return stopped
        if not self._folder.has("started"):
            self._folder.write("started", time.time())
            self._deadline = time.monotonic() + (self._order["max_runtime"] or float("inf"))
            self._beat()
        oom_kills = processes.oom_kills()
        child = runner.start()
        self._watch(child, self._log, runner.signal, runner.lingers)
        code, out_of_memory = runner.exit_status(child.returncode)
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
            raise SetupFailed(f"{command[0]} could not create the container: {why}")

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
        stopping = warned = False
        # When it is being stopped, all of its processes get the grace, not just the first.
        while child.poll() is None or (stopping and time.monotonic() < kill_at and lingers()):
            if not stopping and self._stop_wanted():
                stopping, kill_at = True, time.monotonic() + self._grace
            if stopping and not warned:
                warned = bool(send(signal.SIGTERM))
            if time.monotonic() >= kill_at:
                send(signal.SIGKILL)
            wait = min(_CHECK_INTERVAL, max(0, self._deadline - time.monotonic()))
            watched = [*pipes, self._child_ended, *([] if stopping else [self._control])]
            readable = select.select(watched, [], [], _STOPPING_INTERVAL if stopping else wait)[0]
            if self._child_ended in readable:
                os.read(self._child_ended, 4096)
            for pipe in [pipe for pipe in readable if pipe in pipes]:
                if data := os.read(pipe, 2**16):
                    sink(pipes[pipe], data)
                else:
                    del pipes[pipe]
            if not self._folder.has("claimed"):
                kill_at = 0  # Its directory was removed: nobody wants it any more.
        # One read empties a pipe. Waiting for its end would wait for processes left behind.
        for pipe in select.select(list(pipes), [], [], 0)[0]:
            if data := os.read(pipe, 2**20):
                sink(pipes[pipe], data)

    def _stop_wanted(self) -> Result | None:
        if self._stopped:
            return self._stopped
        if select.select([self._control], [], [], 0)[0] or not self._folder.has("claimed"):
            self._stopped = _result("cancelled", "It was cancelled.")
        elif time.monotonic() >= self._deadline:
            limit = self._order["max_runtime"]
            self._stopped = _result("timed_out", f"It ran past its max_runtime of {limit:,.10g}s.")
        return self._stopped

    def _log(self, stream: str, data: bytes) -> None:
        LogFile(self._folder.path / stream).write(
            self._logged[stream], data, self._order["log_size"]
        )
        self._logged[stream] += len(data)
        self._beat()

    def _beat(self) -> None:
        with contextlib.suppress(BlockingIOError):  # Full: there is news enough waiting.
            os.write(self._pulse, b".")
