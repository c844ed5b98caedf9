"""The two ways to run a step: as a plain process, or in a container."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from pathlib import Path
from typing import Protocol

from . import processes
from .engines import ENGINES, Engine, EngineError, last_words
from .folder import Folder
from .protocol import Order, Step

PLAIN_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class SetupFailed(Exception):
    """The step's program never ran."""


class Runner(Protocol):
    def preparation(self) -> list[str] | None:
        """A command that must succeed first, and whose output is not the job's."""

    def start(self) -> subprocess.Popen[bytes]:
        """A child whose output is the step's, and which lasts as long as the step."""

    def signal(self, number: int) -> bool:
        """Signals every process of the step. False if there were none, as before it is up."""

    def lingers(self) -> bool:
        """Once the child has ended: whether others of the step's processes still run."""

    def exit_status(self, returncode: int) -> tuple[int, bool]:
        """The step's exit code, and whether the engine says that it ran out of memory."""

    def clean_up(self) -> None: ...


def spawn(
    argv: list[str], cwd: Path | str, env: dict[str, str] | None = None
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        argv,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


class ProcessRunner:
    def __init__(self, folder: Folder, order: Order, step: Step) -> None:
        self._folder = folder
        self._order = order
        self._step = step

    def preparation(self) -> None:
        return None

    def start(self) -> subprocess.Popen[bytes]:
        home = self._folder.path / "scratch" / "home"
        home.mkdir(parents=True, exist_ok=True)
        env = {"PATH": PLAIN_PATH, "HOME": str(home), **self._step["env"]}
        env["CUDA_VISIBLE_DEVICES"] = ",".join(self._order["gpus"])
        processes.adopt_orphans()
        try:
            child = spawn(self._step["argv"], self._step["workdir"] or home, env)
        except OSError as error:
            raise SetupFailed(
                f"The command could not start: {error.strerror}: {error.filename!r} "
                f"(its PATH is {env['PATH']})."
            ) from None
        self._folder.write("process.json", [child.pid, processes.birth(child.pid)])
        return child

    def signal(self, number: int) -> bool:
        return processes.send(processes.descendants(os.getpid()), number)

    def lingers(self) -> bool:
        return processes.has_children()

    def exit_status(self, returncode: int) -> tuple[int, bool]:
        return (returncode if returncode >= 0 else 128 - returncode), False

    def clean_up(self) -> None:
        processes.kill_descendants()


class ContainerRunner:
    """Creating and starting are apart, so that the engine's failures are never the job's."""

    def __init__(self, folder: Folder, order: Order, step: Step, engine: Engine, name: str) -> None:
        self._folder = folder
        self._order = order
        self._step = step
        self._engine = engine
        self._name = name

    def preparation(self) -> list[str]:
        mounts = []
        for index, target in enumerate(self._order["mounts"]):
            source = self._folder.path / "scratch" / f"mount-{index}"
            source.mkdir(parents=True, exist_ok=True)
            source.chmod(0o777)  # An image may run as any user.
            mounts.append((str(source), target))
        return self._engine.create_command(self._name, self._step, self._order, mounts)

    def start(self) -> subprocess.Popen[bytes]:
        return spawn([self._engine.name, "start", "--attach", self._name], "/")

    def signal(self, number: int) -> bool:
        with contextlib.suppress(EngineError):
            # The engine signals only the container's init. KILL there ends all the rest.
            if number == signal.SIGKILL or not processes.send(self._processes(), number):
                self._engine.run("kill", f"--signal={int(number)}", self._name)
            return True
        return False

    def _processes(self) -> list[int]:
        """Those below the container's init, if the engine's pids mean the same as ours."""
        details = self._engine.inspect(self._name)
        init = details["State"]["Pid"]
        with contextlib.suppress(OSError):
            cgroups = Path(f"/proc/{init}/cgroup").read_text()
            command = Path(f"/proc/{init}/comm").read_text()
            if details["Id"] in cgroups or command.strip() == "podman-init":
                return processes.descendants(init)
        return []

    def lingers(self) -> bool:
        return False

    def exit_status(self, returncode: int) -> tuple[int, bool]:
        state = self._engine.inspect(self._name)["State"]
        if state["StartedAt"].startswith("0001"):
            reason = state["Error"] or last_words(self._folder.tail("stderr"))
            raise SetupFailed(f"{self._engine.name} could not start the container: {reason}")
        if state["Running"]:
            raise EngineError("it let go of the container's output while that still ran")
        return state["ExitCode"], state["OOMKilled"]

    def clean_up(self) -> None:
        remove_container(type(self._engine), self._name)


def container_name(folder: Folder, step: int) -> str:
    return f"dispatcher-{folder.attempt}-{step}"


def remove_container(engine: type[Engine], name: str) -> None:
    with contextlib.suppress(EngineError):  # It may never have been created.
        engine.run("rm", "--force", "--volumes", name)


def kill_remains(folder: Folder) -> None:
    """Ends whatever a dead supervisor left running."""
    order: Order | None = folder.read("order.json")
    for index, step in enumerate(order["steps"] if order else ()):
        if order and order["engine"] and step["image"]:
            remove_container(ENGINES[order["engine"]], container_name(folder, index))
    pid, birth = folder.read("process.json") or (0, "")
    if processes.birth(pid) == birth:
        processes.send([-pid, *processes.descendants(pid)], signal.SIGKILL)
