"""The ways to run a step: as a plain process, under Docker or Podman, or under Apptainer."""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import subprocess
from pathlib import Path
from typing import Protocol

from . import processes, sif
from .apptainer import Apptainer
from .engines import Engine, EngineError, OciEngine, SetupFailed, last_words
from .folder import Folder, remove_tree
from .machine import ENGINES
from .protocol import Order, Step

PLAIN_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_APPTAINER_FAILED = 255


class Runner(Protocol):
    def preparation(self) -> list[str] | None:
        """A command that must succeed first, and whose output is not the job's."""

    def start(self) -> subprocess.Popen[bytes]:
        """A child whose output is the step's, and which lasts as long as the step."""

    def signal(self, number: int) -> bool:
        """Signals every process of the step. False if there were none, as before it is up."""

    def lingers(self) -> bool:
        """Once the child has ended: whether others of the step's processes still run."""

    def exit_status(self, returncode: int, complaint: bytes) -> tuple[int, bool]:
        """The step's exit code, and whether the engine says that it ran out of memory.

        `complaint` is the child's output, if that was no more than a few lines on stderr.
        """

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


def _mounts(folder: Folder, order: Order) -> dict[str, Path]:
    """By the path in the container, the directory on the worker."""
    mounts = {}
    for index, target in enumerate(order["mounts"]):
        mounts[target] = source = folder.path / "scratch" / f"mount-{index}"
        source.mkdir(parents=True, exist_ok=True)
        source.chmod(0o777)  # An image may run as any user.
    return mounts


def _make_workdir(workdir: str, mounts: dict[str, Path]) -> None:
    """If it lies within a mount. Elsewhere it is the engine's to make."""
    for target, source in mounts.items():
        if Path(workdir).is_relative_to(target):
            wanted = (source / Path(workdir).relative_to(target)).resolve()
            if wanted.is_relative_to(source.resolve()):  # An earlier step may have left a link.
                with contextlib.suppress(FileExistsError, PermissionError):
                    wanted.mkdir(parents=True)
                    wanted.chmod(0o777)


def _exit_code(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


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
        workdir = self._step["workdir"] or str(home)
        try:
            return spawn(self._step["argv"], workdir, env)
        except OSError as error:
            if not os.access(f"{workdir}/.", os.X_OK):
                raise SetupFailed(
                    f"Its workdir, {workdir}, cannot be entered on the worker: {error.strerror}."
                ) from None
            raise SetupFailed(
                f"The command could not start: {error.strerror}: {error.filename!r} "
                f"(its PATH is {env['PATH']})."
            ) from None

    def signal(self, number: int) -> bool:
        return processes.send(processes.descendants(os.getpid()), number).reached > 0

    def lingers(self) -> bool:
        return processes.has_children()

    def exit_status(self, returncode: int, complaint: bytes) -> tuple[int, bool]:
        return _exit_code(returncode), False

    def clean_up(self) -> None:
        processes.kill_descendants()


class ContainerRunner:
    """Creating and starting are apart, so that the engine's failures are never the job's."""

    def __init__(
        self, folder: Folder, order: Order, step: Step, engine: OciEngine, name: str
    ) -> None:
        self._folder = folder
        self._order = order
        self._step = step
        self._engine = engine
        self._name = name

    def preparation(self) -> list[str]:
        mounts = _mounts(self._folder, self._order)
        _make_workdir(self._step["workdir"] or "/", mounts)
        return self._engine.create_command(self._name, self._step, self._order, mounts)

    def start(self) -> subprocess.Popen[bytes]:
        return spawn([self._engine.name, "start", "--attach", self._name], "/")

    def signal(self, number: int) -> bool:
        sent = processes.Delivery(0, 0)
        with contextlib.suppress(EngineError):
            # The engine signals only the container's init. KILL there ends all the rest.
            sent = processes.send([] if number == signal.SIGKILL else self._processes(), number)
            if sent.refused or not sent.reached:
                self._engine.run("kill", f"--signal={int(number)}", self._name)
            return True
        return sent.reached > 0

    def _processes(self) -> list[int]:
        """Those below the container's init, if the engine's pids mean the same as ours."""
        details = self._engine.inspect(self._name)
        init = details["State"]["Pid"]
        with contextlib.suppress(OSError):
            cgroups = Path(f"/proc/{init}/cgroup").read_text()
            if details["Id"] in cgroups or processes.name(init) == "podman-init":
                return processes.descendants(init)
        return []

    def lingers(self) -> bool:
        return False

    def exit_status(self, returncode: int, complaint: bytes) -> tuple[int, bool]:
        details = self._engine.inspect(self._name)
        state = details["State"]
        if state["StartedAt"].startswith("0001"):
            reason = state["Error"] or last_words(complaint)
            raise SetupFailed(f"{self._engine.name} could not start the container: {reason}")
        if state["Running"]:
            raise EngineError("it let go of the container's output while that still ran")
        program, said = details["Path"], complaint.decode(errors="replace")
        if program.endswith("/podman-init"):
            program = details["Args"][1]
        if reason := self._engine.exec_failure(program, state["ExitCode"], said):
            raise SetupFailed(f"The command could not start in its image: {reason}: {program!r}.")
        return state["ExitCode"], state["OOMKilled"]

    def clean_up(self) -> None:
        remove_container(type(self._engine), self._name)


class ApptainerRunner:
    """Does what Docker would and Apptainer does not: keeps images, and heeds their settings."""

    def __init__(self, folder: Folder, order: Order, step: Step, engine: Apptainer) -> None:
        assert step["image"]
        self._folder = folder
        self._order = order
        self._step = step
        self._engine = engine
        self._reference = step["image"]
        name = hashlib.sha256(self._reference.encode()).hexdigest()[:32]
        self._image = folder.home / "images" / f"{name}.sif"
        self._scratch = folder.path / "scratch" / "apptainer"

    def preparation(self) -> list[str] | None:
        processes.adopt_orphans()
        (self._scratch / "home").mkdir(parents=True, exist_ok=True)
        self._image.parent.mkdir(exist_ok=True)
        if self._image.exists():
            return None
        return self._engine.pull_command(self._reference, self._image, self._scratch)

    def start(self) -> subprocess.Popen[bytes]:
        engine, step, config = self._engine, self._step, sif.image_config(self._image)
        argv = step["argv"]
        if step["keep_entrypoint"] or not argv:
            argv = [*(config.get("Entrypoint") or []), *(argv or config.get("Cmd") or [])]
        if not argv:
            raise SetupFailed(f"{self._reference} has no command of its own; give the job one.")
        options = [
            *self._place_options(step["workdir"] or config.get("WorkingDir") or "/"),
            *engine.limit_options(self._order),
            *engine.home_options(self._scratch / "home", step["env"].get("HOME")),
            *engine.env_options(step["env"], self._order["gpus"]),
        ]
        try:
            return spawn(engine.exec_command(self._image, options, argv), "/", engine.environment())
        except OSError as error:
            raise SetupFailed(f"apptainer could not start: {error.strerror}.") from None

    def _place_options(self, workdir: str) -> list[str]:
        mounts = _mounts(self._folder, self._order)
        _make_workdir(workdir, {"/tmp": self._scratch / "tmp", **mounts})
        # Its own --workdir is where it keeps the container's /tmp and /var/tmp.
        options = [f"--workdir={self._scratch}", f"--pwd={workdir}"]
        options += [self._engine.mount_option(source, target) for target, source in mounts.items()]
        obstacle = self._engine.obstacle(self._image, *options) if workdir != "/" else None
        if obstacle and "working directory" in obstacle:
            (empty := self._scratch / "workdir").mkdir()
            options.append(self._engine.mount_option(empty, workdir))
        return options

    def signal(self, number: int) -> bool:
        pids = processes.descendants(os.getpid())
        if number != signal.SIGKILL:
            # Beside the container's init run the helpers that serve its files, which must go on.
            # It takes this name once the job has begun.
            init = next((pid for pid in pids if processes.name(pid) == "appinit"), None)
            pids = processes.descendants(init) if init else []
        return processes.send(pids, number).reached > 0

    def lingers(self) -> bool:
        return False

    def exit_status(self, returncode: int, complaint: bytes) -> tuple[int, bool]:
        if returncode == _APPTAINER_FAILED and complaint.startswith(b"FATAL:   "):
            raise SetupFailed(f"apptainer could not start the container: {last_words(complaint)}")
        return _exit_code(returncode), False

    def clean_up(self) -> None:
        processes.kill_descendants()
        remove_tree(self._scratch)


def for_image(folder: Folder, order: Order, index: int, engine: Engine) -> Runner:
    step = order["steps"][index]
    if isinstance(engine, Apptainer):
        return ApptainerRunner(folder, order, step, engine)
    assert isinstance(engine, OciEngine)
    return ContainerRunner(folder, order, step, engine, container_name(folder, index))


def container_name(folder: Folder, step: int) -> str:
    return f"dispatcher-{folder.attempt}-{step}"


def remove_container(engine: type[Engine], name: str) -> None:
    with contextlib.suppress(EngineError):  # It may never have been created.
        engine.run("rm", "--force", "--volumes", name)


def kill_remains(folder: Folder) -> None:
    """Ends whatever a dead supervisor left running."""
    pid, birth = folder.read("process.json") or (0, "")
    if processes.birth(pid) == birth:
        processes.send([-pid, *processes.descendants(pid)], signal.SIGKILL)
    order = folder.read("order.json") or {}  # It may be another release's.
    engine = ENGINES.get(order.get("engine", ""))
    if engine and issubclass(engine, OciEngine):
        for index, step in enumerate(order["steps"]):
            if step["image"]:
                with contextlib.suppress(EngineError):  # Podman's `rm` would send TERM and wait.
                    engine.run("kill", container_name(folder, index))
                remove_container(engine, container_name(folder, index))
