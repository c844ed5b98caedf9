"""What every way to run a step has in common, and the simplest way: as a plain process."""

from __future__ import annotations

import functools
import os
import signal
import subprocess
from pathlib import Path
from typing import Protocol, TypedDict

from ..base import processes, scratch, systemd, terminals, writers
from ..base.attempt_dir import AttemptDir
from ..base.writers import Writer
from ..data.layout import StepContext
from ..engine.engines import (
    CommandNotFound,
    SetupFailed,
)
from ..spec import AttemptSpec, Step
from .data_loaders import DataLoaders
from .pausing import BeforeSignal, pause, without_later_processes

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class ExecContext(TypedDict):
    """What `exec` needs to join a running step, beyond what the engine keeps itself."""

    engine: str | None
    container: str | None
    workdir: str
    env: dict[str, str]
    supervisor: int
    """The pid of the supervisor, which adopts the orphans of a step that is its descendant."""
    secrets: list[str]
    """The names of secret variables, whose values exist only in the step's processes."""


class Runner(Protocol):
    """Starts, signals and cleans up one step, on behalf of the supervisor."""

    memory_limit: int | None
    """The step's memory limit in bytes, if its processes are the supervisor's descendants."""

    def prepare(self) -> list[str] | None:
        """Prepare the step, and return any command that must succeed before `start`.

        That command's output is not part of the job's logs.
        """

    def start(self, stdin: int | None) -> subprocess.Popen[bytes]:
        """Start a child process that carries the step's output and lasts as long as the step."""

    def exec_context(self) -> ExecContext:
        """Return what `exec` needs to join the step. Call this after `start`."""

    def signal(self, number: int, before_signal: BeforeSignal | None = None) -> bool:
        """Signal every process of the step. Return False if there are none, as during startup.

        For TERM, the processes that it will kill are paused while `before_signal` is called.
        """

    def writers(self) -> list[Writer] | None:
        """Return the step's processes with their open files, or None if they cannot be listed."""

    def poll(self) -> None:
        """Advance a graceful stop, or end a step that cannot go on. Called often while it runs."""

    def has_remaining_processes(self) -> bool:
        """Return whether any of the step's processes still run, after the child has exited."""

    def exit_status(self, returncode: int, short_stderr: bytes) -> tuple[int, bool]:
        """Return the step's exit code, and whether the engine saw an OOM kill in it.

        `short_stderr` is the child's output, if that was no more than a few lines on stderr. Raises
        `Interrupted` if something other than the step itself or `signal` stopped it.
        """

    def clean_up(self) -> None:
        """Remove the step's remaining processes, container and temporary files."""


def exit_code(returncode: int) -> int:
    """Convert a `Popen.returncode` to a shell's exit code, in which signal N is 128 + N."""
    return returncode if returncode >= 0 else 128 - returncode


def spawn_step(
    spec: AttemptSpec,
    argv: list[str],
    cwd: Path | str,
    env: dict[str, str] | None,
    stdin: int | None,
) -> subprocess.Popen[bytes]:
    """Start a step's child. If the job has a terminal, `stdin` is that, and takes its output."""
    if not spec.get("terminal"):
        return processes.spawn(argv, cwd, env, stdin)
    return subprocess.Popen(
        argv,
        cwd=cwd,
        env=env,
        stdin=stdin,
        stdout=stdin,
        stderr=stdin,
        start_new_session=True,
        preexec_fn=terminals.take_control,  # noqa: PLW1509 (it takes no lock)
    )


@functools.cache
def _login_variables() -> dict[str, str]:
    return dict.fromkeys(("USER", "LOGNAME"), systemd.account())


class ProcessRunner:
    """Runs a step as a plain process on the worker, with no container."""

    memory_limit: int | None = None

    def __init__(
        self, attempt_dir: AttemptDir, spec: AttemptSpec, step: Step, context: StepContext
    ) -> None:
        self._attempt_dir = attempt_dir
        self._spec = spec
        self._step = step
        self._context = context
        self._home = attempt_dir.file(scratch.HOME)
        self._data_loaders = DataLoaders()

    def prepare(self) -> None:
        return None

    def exec_context(self) -> ExecContext:
        env = {"PATH": DEFAULT_PATH, "HOME": self._home, **_login_variables()}
        env.update(self._context.environment(self._step))
        gpus = self._context.gpus.variables()
        return {
            "engine": None,
            "container": None,
            "supervisor": os.getpid(),
            "workdir": self._step["workdir"] or self._home,
            "env": {**env, **gpus},
            "secrets": [name for name in self._context.secret_env if name not in gpus],
        }

    def start(self, stdin: int | None) -> subprocess.Popen[bytes]:
        if self._context.view or not scratch.take_spare(self._attempt_dir):
            scratch.make_home(self._attempt_dir)
        exec_context = self.exec_context()
        secrets = {name: self._context.secret_env[name] for name in exec_context["secrets"]}
        env = {**exec_context["env"], **secrets}
        workdir = exec_context["workdir"]
        processes.set_subreaper()
        try:
            return spawn_step(self._spec, self._step["argv"], workdir, env, stdin)
        except OSError as error:
            if not os.access(f"{workdir}/.", os.X_OK):
                raise SetupFailed(
                    f"Its workdir, {workdir}, cannot be entered on the worker: {error.strerror}."
                ) from None
            script = " " in self._step["argv"][0]
            hint = " No shell reads a command; for a script, use sh -c." if script else ""
            raise CommandNotFound(
                f"The command could not start: {error.strerror}: {error.filename!r} "
                f"(its PATH is {env['PATH']}).{hint}"
            ) from None

    def signal(self, number: int, before_signal: BeforeSignal | None = None) -> bool:
        if number == signal.SIGKILL:
            return processes.kill_all(processes.descendants(os.getpid())).reached > 0
        stopped = pause(os.getpid(), before_signal)
        pids = without_later_processes(self._data_loaders.hold_back(os.getpid()), stopped)
        sent = processes.send_signal(pids, number)
        processes.send_signal(stopped, signal.SIGCONT)
        return sent.reached > 0

    def writers(self) -> list[Writer]:
        return writers.below(os.getpid())

    def poll(self) -> None:
        if released := self._data_loaders.release():
            processes.send_signal(released, signal.SIGTERM)

    def has_remaining_processes(self) -> bool:
        return processes.has_children()

    def exit_status(self, returncode: int, short_stderr: bytes) -> tuple[int, bool]:
        return exit_code(returncode), False

    def clean_up(self) -> None:
        processes.kill_descendants()
