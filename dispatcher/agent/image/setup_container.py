"""Runs a job's setup in a container, and commits that container as an image."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from typing import cast

from ..base import processes
from ..base.cancellable_task import CancellableTask
from ..base.failures import Failure
from ..base.safe_files import CancelCheck
from ..base.walking import remove_tree
from ..data import default_env
from ..engine import cleanup
from ..engine.engines import EngineError, Interrupted, OciEngine, error_summary
from ..engine.image_store import SETUP_LABEL, LocalImage
from ..gpu.allocation import GpuAllocation
from ..spec import AttemptSpec, Setup, Step
from .setup_files import SetupFiles

_SHELL = "/bin/sh"
_LAUNCHER = """
exec 2>&1
{ test -d "$0" || mkdir -p "$0"; } && cd "$0" || exit
_shell=$(command -v bash) || _shell=/bin/sh
_command=$1
shift
export "$@"
exec "$_shell" -ec "$_command" setup
"""
"""A script that takes a workdir, a command and variables.

An engine's own options for those would become settings of the committed image.
"""
_UNATTENDED = {
    "DEBIAN_FRONTEND": "noninteractive",
    "CONDA_ALWAYS_YES": "true",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
}
"""Variables that keep installers from asking questions, and pip's downloads out of the result."""
_ENGINE_TIMEOUT = 3600.0
_STOP_TIMEOUT = 30.0
_CHECK_INTERVAL = 0.2


class SetupContainer:
    """The container in which one attempt runs its setup.

    It has the job's limits and network, and none of its mounts, secrets or GPUs.
    """

    def __init__(
        self, task: CancellableTask, spec: AttemptSpec, engine: OciEngine, base: LocalImage
    ) -> None:
        self._task = task
        self._spec = spec
        self._engine = engine
        self._base = base
        self._name = cleanup.container_name(task.attempt_dir, cleanup.SETUP)
        self._directory = task.attempt_dir.path / "scratch" / "setup"
        self._exists = False

    def create(self, command: str, workdir: str, files: SetupFiles) -> None:
        """Create the container, and copy the files into it. Raises `Failure`."""
        self._directory.mkdir()
        env = {name: text for name, text in _UNATTENDED.items() if name not in self._base.env}
        env.update(default_env.defaults(self._spec, self._base.env))
        # Of the job's options for a container, only its limits apply here.
        spec = cast(AttemptSpec, {"cpus": self._spec["cpus"], "memory": self._spec["memory"]})
        if self._base.user:
            spec["user"] = {"uid": 0, "gid": 0}
        if not self._base.runs_as_root:
            env["HOME"] = "/root"  # The image's user could not change root's files in its home.
        variables = [f"{name}={text}" for name, text in {**env, **files.env}.items()]
        step = _plain_step(self._base.id, [_SHELL, "-c", _LAUNCHER, workdir, command, *variables])
        self._exists = True
        network = self._engine.isolated_network(self._name)
        self._call(
            self._engine.create_command(
                self._name, step, spec, [], None, GpuAllocation(), as_root=True, network=network
            )
        )
        archive = self._directory / "files.tar"
        if files.write_archive(archive):
            with archive.open("rb") as stream:
                self._call([self._engine.name, "cp", "-", f"{self._name}:/"], stream.fileno())
        archive.unlink()

    def run(self, setup: Setup, write: Callable[[bytes], None]) -> str | None:
        """Run the container, passing its output to `write`. Return how setup failed, if it did.

        Raises `Failure` or `EngineError` if the fault is not the setup's own.
        """
        engine = self._engine
        command = [engine.name, *engine.quiet, "start", "--attach", self._name]
        with processes.spawn(command, self._directory) as child:
            try:
                running = {"engine": engine.name, "container": self._name}
                self._task.attempt_dir.note_child(child.pid, processes.moment())
                record = [running, child.pid, processes.identity(child.pid)]
                self._task.attempt_dir.try_write("setup.json", record)
                stderr = _relay(child, write, time.monotonic() + setup["timeout"], self._task.check)
            finally:
                self._stop(child)
        if stderr is None:
            return f"ran past its limit of {setup['timeout']:,.10g}s; raise {setup['limited_by']}"
        details = engine.inspect(self._name)
        state = details["State"]
        if state["StartedAt"].startswith("0001"):
            raise Failure(state["Error"] or error_summary(stderr))
        if state["Running"]:
            raise EngineError("it detached from the setup's container while that was still running")
        if cause := engine.interruption(details):
            raise Interrupted(cause)
        if engine.saw_oom_kill(details, self._directory):
            asked = f"{self._spec['memory'] / 2**20:,.0f} MiB"
            return f"ran out of memory, having asked for {asked}; raise resources.memory"
        if engine.exec_failure(_SHELL, state["ExitCode"], stderr.decode(errors="replace")):
            return f"needs {_SHELL}, which the image lacks; use an image that has a shell"
        return f"exited with code {state['ExitCode']}" if state["ExitCode"] else None

    def commit(self, reference: str) -> None:
        """Save the exited container as an image of that name. Raises `Failure`."""
        changes = [f"--change=LABEL {SETUP_LABEL}=1"]
        if self._base.user:
            changes.append(f"--change=USER {self._base.user}")
        self._call([self._engine.name, "commit", *changes, self._name, reference])

    def remove(self) -> None:
        """Remove the container, its network and its temporary files, unless that has been done."""
        if not self._exists:
            return
        cleanup.kill_container(self._task.attempt_dir, type(self._engine), self._name)
        remove_tree(self._directory)
        self._exists = False

    def _stop(self, child: subprocess.Popen[bytes]) -> None:
        """Kill the container until `child`, which is attached to it, has ended.

        Killing `child` first could leave a container half started, where no command can reach it.
        """
        deadline = time.monotonic() + _STOP_TIMEOUT
        while child.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(EngineError):  # It may not have started yet.
                self._engine.run("kill", self._name)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=_CHECK_INTERVAL)
        child.kill()

    def _call(self, command: list[str], stdin: int | None = None) -> None:
        # Podman copies a layer through TMPDIR, and leaves the copy there if it is killed.
        env = {**os.environ, "TMPDIR": str(self._directory)} if command[1] == "commit" else None
        try:
            with self._task.child(command, env, stdin=stdin) as child:
                stderr = child.communicate(timeout=_ENGINE_TIMEOUT)[1]
        except subprocess.TimeoutExpired:
            raise Failure(f"{' '.join(command[:2])} took over {_ENGINE_TIMEOUT:g} s") from None
        if child.returncode:
            raise Failure(f"{' '.join(command[:2])} failed: {error_summary(stderr)}")


def _plain_step(image: str, argv: list[str]) -> Step:
    return {
        "image": image,
        "argv": argv,
        "keep_entrypoint": False,
        "env": {},
        "workdir": None,
        "stdin": None,
        "stdout": None,
        "stderr": None,
        "exit_code_file": None,
        "ignore_failure": False,
    }


def _relay(
    child: subprocess.Popen[bytes],
    write: Callable[[bytes], None],
    deadline: float,
    check: CancelCheck,
) -> bytes | None:
    """Pass on the child's output until it ends. Return its last stderr, or None at the deadline."""
    assert child.stdout and child.stderr
    pipes = {child.stdout.fileno(), child.stderr.fileno()}
    stderr = b""
    while pipes:
        check()
        if (left := deadline - time.monotonic()) <= 0:
            return None
        ready = processes.readable(pipes, min(left, _CHECK_INTERVAL))
        if not ready and child.poll() is not None:
            break  # A helper of the engine's has inherited the pipes.
        for pipe in ready:
            if data := os.read(pipe, 2**16):
                write(data)
                if pipe == child.stderr.fileno():
                    stderr = (stderr + data)[-8192:]
            else:
                pipes.remove(pipe)
    child.wait()
    return stderr
