"""Runs a step under Docker or Podman."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tty
from pathlib import Path
from typing import Any

from ..base import processes, systemd, writers
from ..base.attempt_dir import AttemptDir
from ..base.walking import remove_tree
from ..base.writers import Writer
from ..data.layout import StepContext
from ..engine import hidden_writers, host_tools, ranks
from ..engine.cleanup import remove_container, retry_removals
from ..engine.engines import (
    NO_SPACE,
    CommandNotFound,
    EngineError,
    Interrupted,
    NoDiskSpace,
    OciEngine,
    error_summary,
    setup_failure,
)
from ..spec import AttemptSpec, Step
from .pausing import BeforeSignal, Signals, send_directly
from .runners import ExecContext, spawn_step
from .stdin_feeder import StdinFeeder
from .termination import Termination


def init_pid(details: dict[str, Any]) -> int | None:
    """Return the pid of an inspected container's init, if the engine shares our pid namespace."""
    init: int = details["State"]["Pid"]
    with contextlib.suppress(OSError):
        cgroups = Path(f"/proc/{init}/cgroup").read_text()
        if details["Id"] in cgroups or processes.name(init) == "podman-init":
            return init
    return None


class ContainerRunner:
    """Runs a step under Docker or Podman.

    The container is created and started separately, so that an engine's failure is never mistaken
    for the job's.
    """

    memory_limit: int | None = None

    def __init__(
        self,
        attempt_dir: AttemptDir,
        spec: AttemptSpec,
        step: Step,
        context: StepContext,
        engine: OciEngine,
        name: str,
    ) -> None:
        self._attempt_dir = attempt_dir
        self._spec = spec
        self._step = step
        self._context = context
        self._engine = engine
        self._name = name
        self._env_file = attempt_dir.path / "scratch" / "env"
        self._systemd = systemd.StopWatcher(rootless=engine.name == "podman")
        self._engine_directory = attempt_dir.path / "scratch" / "engine"
        self._image = context.images[step["image"] or ""].name
        self._termination = Termination(self._send)
        self._signalled = False
        self._feeder: StdinFeeder | None = None
        self._killed_for_lost_stdin = False
        self._details_at_exit: dict[str, Any] | None = None

    def prepare(self) -> list[str]:
        context = self._context
        step = self._step.copy()
        step["env"] = context.environment(step)
        step["image"] = self._image
        step["workdir"] = step["workdir"] or context.workdir
        context.make_workdir(step["workdir"])
        env_file = self._env_file if context.secret_env else None
        if env_file:
            env_file.touch(0o600)
            env_file.write_bytes(self._engine.env_file(context.secret_env))
        user = context.users[self._step["image"] or ""]
        as_root = user.uid == 0
        is_rank = bool(self._spec.get("gang"))
        try:
            network = None if is_rank else self._engine.isolated_network(self._name)
        except EngineError as error:
            if NO_SPACE.search(str(error)):
                raise NoDiskSpace(f"Its container could not be created: {error}") from None
            raise EngineError(f"it could not make a network for the job: {error}") from None
        command = self._engine.create_command(
            self._name, step, self._spec, context.mounts, env_file, context.gpus, as_root, network
        )
        return ranks.as_rank(command, self._engine, self._spec, user) if is_rank else command

    def start(self, stdin: int | None) -> subprocess.Popen[bytes]:
        self._env_file.unlink(missing_ok=True)
        command = [self._engine.name, *self._engine.quiet, "start", "--attach"]
        if stdin is not None:
            command += ["--interactive", f"--detach-keys={self._engine.no_detach_keys}"]
            if self._spec.get("terminal"):
                tty.setraw(stdin)  # The container's own terminal does the echoing.
                if self._engine.name == "podman":
                    # Podman would log each resize as a kill, like a stop from outside.
                    command.append("--sig-proxy=false")
        try:
            self._engine_directory.mkdir(exist_ok=True)
        except OSError as error:
            raise setup_failure(f"Its directory could not be prepared: {error.strerror}.") from None
        if stdin is not None and self._engine.name == "podman" and not self._spec.get("terminal"):
            self._feeder = StdinFeeder(self._name, stdin, self._engine_directory)
            stdin = self._feeder.silent_stdin
        return spawn_step(self._spec, [*command, self._name], self._engine_directory, None, stdin)

    def exec_context(self) -> ExecContext:
        return {
            "engine": self._engine.name,
            "container": self._name,
            "supervisor": os.getpid(),
            "workdir": "/",
            "env": {},
            "secrets": [],
        }

    def signal(self, number: int, before_signal: BeforeSignal | None = None) -> bool:
        self._signalled = True
        with contextlib.suppress(EngineError):
            # The engine signals only the container's init. KILL there ends all the rest.
            init = None if number == signal.SIGKILL else init_pid(self._engine.inspect(self._name))
            if before_signal and not init:
                before_signal((), False)
            if not (init and self._termination.begin(init, before_signal)):
                self._engine.run("kill", f"--signal={int(number)}", self._name)
            return True
        return False

    def writers(self) -> list[Writer] | None:
        with contextlib.suppress(EngineError):
            init = init_pid(self._engine.inspect(self._name))
            if init and not writers.are_hidden(processes.descendants(init)):
                return writers.below(init)
            return hidden_writers.list_writers(type(self._engine), self._name)
        return None

    def poll(self) -> None:
        self._termination.poll()
        if self._feeder and self._feeder.has_ended:
            with contextlib.suppress(EngineError):  # As a rule, the job has ended too.
                self._engine.run("kill", self._name)
                self._killed_for_lost_stdin = True

    def _send(self, signals: Signals) -> bool:
        """Send signals directly, or if that is denied, from a helper in the job's pid namespace."""
        if not any(processes.send_signal(pids, 0).refused for _, pids in signals):
            return send_directly(signals)
        commands = []
        for number, pids in signals:
            inside = [own for pid in pids for own in processes.status(pid, "NSpid")[-1:]]
            if inside:
                commands.append(f"kill -{int(number)} {' '.join(inside)}")
        argv = ["sh", "-c", "; ".join([*commands, ":"])]
        pid_option = f"--pid=container:{self._name}"
        try:
            host_tools.run(type(self._engine), self._image, argv, options=[pid_option])
        except EngineError:  # The helper container is also killed if the job ends at once.
            return False
        return True

    def has_remaining_processes(self) -> bool:
        return False

    def exit_status(self, returncode: int, short_stderr: bytes) -> tuple[int, bool]:
        self._details_at_exit = details = self._engine.inspect(self._name)
        state = details["State"]
        if state["StartedAt"].startswith("0001"):
            reason = state["Error"] or error_summary(short_stderr)
            raise setup_failure(f"{self._engine.name} could not start the container: {reason}")
        if returncode < 0:
            raise EngineError("its client, which carries the job's input and output, was killed")
        if state["Running"]:
            raise EngineError(
                "it detached from the container while the container was still running"
            )
        if self._killed_for_lost_stdin or (self._feeder and self._feeder.may_have_cut_input):
            raise EngineError("it stopped passing the job its stdin")
        if not self._signalled:
            cause = self._engine.interruption(details) or self._systemd.cause()
            if cause:
                raise Interrupted(cause)
        program = details["Path"]
        stderr = short_stderr.decode(errors="replace")
        if program.endswith("/podman-init"):
            program = details["Args"][1]
        if reason := self._engine.exec_failure(program, state["ExitCode"], stderr):
            raise CommandNotFound(
                f"The command could not start in its image: {reason}: {program!r}."
            )
        return state["ExitCode"], self._engine.saw_oom_kill(details, self._engine_directory)

    def clean_up(self) -> None:
        remove_container(self._attempt_dir, type(self._engine), self._name, self._details_at_exit)
        if feeder := self._feeder:
            self._feeder = None
            feeder.close()
        if self._engine.isolates is not False:
            self._engine.remove_network(self._name)
        remove_tree(self._engine_directory)
        retry_removals(self._attempt_dir.home)
