"""Where a command can run: on the worker, beside a plain process, or in a container."""

from __future__ import annotations

import contextlib
import os
import pwd
import signal
import subprocess
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..base import processes
from ..base.attempt_dir import AttemptDir
from ..engine.engines import EngineError, OciEngine
from ..engine.podman import Podman
from ..engine.supported import ENGINES
from ..protocol import Refused
from ..runner.container_runner import init_pid
from ..runner.runners import DEFAULT_PATH, ExecContext
from ..spec import Terminal
from . import namespaces
from .command import TAG_VARIABLE, Command, Launch, environment_of, tagged_processes
from .networks import HelpedNetwork, Network, sockets_in, sockets_of
from .podman_command import PodmanCommand

T = TypeVar("T")

_START_TIMEOUT = 20.0
"""Seconds to wait for a step, which counts as started a little before its container is up."""
_KILL_TIMEOUT = 10.0
_KILL_TAGGED_SCRIPT = """
    found=' ' before=
    while [ "$found" != "$before" ]; do
        before=$found
        for path in /proc/[0-9]*; do
            pid=${path#/proc/} ours= parent=
            case $found in *" $pid "*) continue ;; esac
            while read -r name value; do
                [ "$name" = PPid: ] && parent=$value
            done <$path/status
            case $found in *" $parent "*) ours=1 ;; esac
            [ "$parent" -le 1 ] && while read -r line || [ "$line" ]; do
                case $line in *"$1"*) ours=1 ;; esac
            done <$path/environ
            [ "$ours" ] && kill -STOP $pid && found=" $pid$found"
        done
    done
    kill -9 $found
"""
"""Does `_stop_and_kill` to the tagged processes, from inside a container with only a shell."""


class ExecTarget:
    """A place to run a command. This base class runs it on the worker, as the agent's account."""

    def launch(self, argv: list[str], term: str | None) -> Launch:
        """Return how to start `argv` here. `term` is the terminal's type, if there is to be one."""
        account = pwd.getpwuid(os.getuid())
        shell = account.pw_shell
        if not shell or shell.endswith(("nologin", "false")):
            shell = "/bin/sh"
        # Do not pass on our own environment, which on a local worker is the daemon's.
        env = {
            "PATH": DEFAULT_PATH,
            "HOME": account.pw_dir,
            "USER": account.pw_name,
            "SHELL": shell,
        }
        home = account.pw_dir if os.access(account.pw_dir, os.X_OK) else "/"
        processes.set_subreaper()
        return Launch(argv or [shell, "-l"], home, {**env, **_terminal_variables(term)})

    def start(self, launch: Launch, terminal: Terminal | None) -> Command:
        """Start what `launch` describes."""
        return Command(launch, terminal)

    def has_ended(self) -> bool:
        """Return whether the step that the command runs in has ended. The worker never does."""
        return False

    def exec_failure(self, program: str, code: int, output: str) -> str | None:
        """Return why the program could not be run, for targets where only its output tells."""
        return None

    def check_engine(self) -> None:
        """Raise `Refused` if an exit code other than 0 may be the engine's, not the command's."""

    def kill(self, command: Command) -> None:
        """Kill the command and every process that it started."""
        processes.kill_descendants()

    def clean_up(self) -> None:
        """Release what the target holds. Called after the command has ended, in whatever way."""


class RunningStep(ExecTarget):
    """The running step of an attempt."""

    def __init__(
        self, attempt_dir: AttemptDir, context: ExecContext, pid: int, identity: str
    ) -> None:
        self._attempt_dir = attempt_dir
        self._context = context
        self._pid = pid
        self._identity = identity
        self._tag = os.urandom(16).hex()
        self._record = f"guest-{os.getpid()}.json"

    def has_ended(self) -> bool:
        return not processes.is_running(self._pid, self._identity)

    def clean_up(self) -> None:
        (self._attempt_dir.path / self._record).unlink(missing_ok=True)

    def network(self) -> Network:
        """Return the step's network. Without Docker or Podman, that is the worker's own."""
        return Network(lambda: sockets_of(self._processes()))

    def _processes(self) -> list[int]:
        """Return the pids of the job's processes, and of the commands that `exec` runs in it."""
        fields = processes.stat(self._pid)
        if not fields or self.has_ended():
            return []
        supervisor = int(fields[1])
        # The step's parent is its supervisor, unless that has died and the step has been adopted.
        roots = [supervisor] if supervisor == self._context.get("supervisor") else []
        for record in self._attempt_dir.path.glob("guest-*.json"):
            pid, identity = self._attempt_dir.read(record.name) or (0, "")
            if processes.is_running(pid, identity):
                roots.append(pid)
        below = (pid for root in {self._pid, *roots} for pid in processes.descendants(root))
        return [self._pid, *below]

    def _register(self) -> None:
        """Record this process, so that the command's use of the GPUs counts as the attempt's."""
        self._attempt_dir.try_write(self._record, [os.getpid(), processes.identity(os.getpid())])

    def _wait_for_container(self, find: Callable[[], T | None]) -> T:
        """Poll `find` for a result. Raises `Refused` on a timeout or if the step ends."""
        deadline = time.monotonic() + _START_TIMEOUT
        while not self.has_ended():
            if found := find():
                return found
            if time.monotonic() > deadline:
                raise Refused("the job's container has not come up yet; try again")
            time.sleep(0.05)
        raise Refused("the job's program has ended")


class _Process(RunningStep):
    """A step that runs as a plain process. The command gets its environment and workdir."""

    def launch(self, argv: list[str], term: str | None) -> Launch:
        step_env = environment_of(self._pid)
        secrets = {name: step_env[name] for name in self._context["secrets"] if name in step_env}
        self._register()
        processes.set_subreaper()
        env = {**self._context["env"], **secrets, **_terminal_variables(term)}
        return Launch(argv, self._context["workdir"], env)

    def clean_up(self) -> None:
        processes.kill_descendants()  # The attempt's supervisor would not kill these.
        super().clean_up()


class _Apptainer(RunningStep):
    """A step that runs under Apptainer. The command joins the container's namespaces."""

    def launch(self, argv: list[str], term: str | None) -> Launch:
        init, first = self._wait_for_container(self._find)
        # Only the job's own process has what the image adds, and the secrets.
        env = {**environment_of(first), **self._context["env"], TAG_VARIABLE: self._tag}
        self._register()
        try:
            enter = namespaces.join(init, self._context["workdir"])
        except OSError as error:
            raise Refused(
                f"the job's container cannot be entered: {error.strerror}; "
                "Apptainer installed setuid lets only root in"
            ) from None
        return Launch(argv, "/", {**env, **_terminal_variables(term)}, enter)

    def _find(self) -> tuple[int, int] | None:
        """Return the pids of the container's init and the job's first process, once both run."""
        pids = processes.descendants(self._pid)
        init = next((pid for pid in pids if processes.name(pid) == "appinit"), None)
        if not init:
            return None
        below = processes.descendants(init)
        return (init, below[0]) if below else None

    def kill(self, command: Command) -> None:
        # Orphans go to the container's init, and not to us.
        processes.send_signal(
            [*tagged_processes(self._tag), *processes.descendants(os.getpid())], signal.SIGKILL
        )
        processes.kill_descendants()


class _Container(RunningStep):
    """A step that runs under Docker or Podman, which the command enters by the engine's `exec`.

    The command runs below a second copy of the container's init, which keeps the tag variable.
    """

    @property
    def _engine(self) -> type[OciEngine]:
        engine = ENGINES[self._context["engine"] or ""]
        assert issubclass(engine, OciEngine)
        return engine

    def _details(self) -> dict[str, Any] | None:
        """Return what the engine knows of the container, once that runs."""
        with contextlib.suppress(EngineError):
            found = self._engine.inspect(self._context["container"] or "")
            return found if found["State"]["Running"] else None
        return None

    def network(self) -> Network:
        details = self._wait_for_container(self._details)
        init = init_pid(details)
        if not init:
            raise Refused("the job's network cannot be entered: the agent cannot see its processes")
        is_workers = details["HostConfig"]["NetworkMode"] == "host"
        try:
            is_own = namespaces.join_network(init) and not is_workers
        except PermissionError:
            if is_workers:
                return Network(lambda: sockets_in(self._engine, details["Id"]))
            scratch = self._attempt_dir.path / "scratch"
            return HelpedNetwork(self._engine, details["Id"], details["Image"], init, scratch)
        except OSError:
            raise Refused("the job's program has ended") from None
        return Network(None if is_own else lambda: sockets_of(processes.descendants(init)))

    def launch(self, argv: list[str], term: str | None) -> Launch:
        name = self._context["container"]
        assert name
        env = {TAG_VARIABLE: self._tag, **_terminal_variables(term)}
        options = [f"--env={variable}={value}" for variable, value in env.items()]
        details = self._wait_for_container(self._details)
        argv = [*self._engine.init_command(details), *argv]
        if term:
            options.append("--tty")
        options += ["--interactive", f"--detach-keys={self._engine.no_detach_keys}"]
        options += self._engine.quiet
        return Launch([self._engine.name, "exec", *options, name, *argv], relays_terminal=True)

    def start(self, launch: Launch, terminal: Terminal | None) -> Command:
        if self._engine is Podman and not Podman.is_remote():
            return PodmanCommand(launch, terminal)
        return Command(launch, terminal)

    def exec_failure(self, program: str, code: int, output: str) -> str | None:
        # Docker adds a line of its own when a command ends before its terminal has a size.
        lines = [line for line in output.splitlines() if not line.startswith("failed to resize")]
        return self._engine.exec_failure(program, code, "".join(f"{line}\n" for line in lines))

    def check_engine(self) -> None:
        # `has_ended` watches the step's client, which outlasts the container by a moment.
        if not self._details():
            raise Refused("the job's program has ended")

    def kill(self, command: Command) -> None:
        """Kill the tagged processes, repeatedly, until the engine's client has exited.

        The engine leaves a command running when its client goes, and may still be starting it.
        It closes the command's stdin when the client ends, so the client must outlive the command.
        """
        command.discard_output()
        deadline = time.monotonic() + _KILL_TIMEOUT
        while not self.has_ended() and time.monotonic() < deadline:
            was_over = command.process.poll() is not None
            sent = _stop_and_kill(lambda: command.known_processes() or tagged_processes(self._tag))
            if sent.refused or not sent.reached:  # As for an agent that is not root, under Docker.
                with contextlib.suppress(EngineError):
                    script = "sh", "-c", _KILL_TAGGED_SCRIPT, "sh", f"{TAG_VARIABLE}={self._tag}"
                    self._engine.run("exec", self._context["container"] or "", *script)
            with contextlib.suppress(subprocess.TimeoutExpired):
                command.process.wait(0.5)
            if was_over or (sent.reached and command.process.returncode is not None):
                break
        command.process.kill()


def _stop_and_kill(find: Callable[[], list[int]]) -> processes.SignalCounts:
    """Kill processes so that none sees another's end. `find` lists parents before children.

    The engine closes stdin when the first process ends, and a survivor would take its cut input for
    the whole. So all are stopped first. Children are killed before their parents, since the kernel
    resumes a process group that it orphans.
    """
    stopped: dict[int, None] = {}
    while new := [pid for pid in find() if pid not in stopped]:
        stopped.update(dict.fromkeys(new))
        if processes.send_signal(new, signal.SIGSTOP).refused:
            break
    return processes.send_signal(reversed(stopped), signal.SIGKILL)


def target_for(attempt_dir: AttemptDir) -> RunningStep:
    """Return the target for the attempt's running step, waiting a while for a step to start.

    Raises `Refused` if the attempt's steps are over, or if none starts in time.
    """
    deadline = time.monotonic() + _START_TIMEOUT
    while True:
        if record := attempt_dir.read("entry.json"):
            context, pid, identity = record
            if processes.is_running(pid, identity):
                break
        if (
            not attempt_dir.is_claimed()
            or attempt_dir.has("uploading")
            or attempt_dir.has("result.json")
        ):
            raise Refused("the job's program has ended")
        if time.monotonic() > deadline:
            raise Refused("the job's program is not running at the moment; try again")
        time.sleep(0.05)
    if context["container"]:
        return _Container(attempt_dir, context, pid, identity)
    if context["engine"]:
        return _Apptainer(attempt_dir, context, pid, identity)
    return _Process(attempt_dir, context, pid, identity)


def _terminal_variables(term: str | None) -> dict[str, str]:
    return {"TERM": term} if term else {}
