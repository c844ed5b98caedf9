"""The base classes and errors of all engines, and the command line that Docker and Podman share.

A job's text appears only after `=` in an option, or after `--`. It is never passed to a shell, and
never enters the environment of the engine's own process.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ..base import processes
from ..gpu.allocation import GpuAllocation
from ..spec import AttemptSpec, Step

COMMAND_TIMEOUT = 120.0
NO_SPACE = re.compile(r"no space left on device|disk quota exceeded", re.IGNORECASE)
UNPRIVILEGED = "--security-opt=no-new-privileges", "--cap-drop=ALL"
ROOT_CAPABILITIES = tuple(
    f"--cap-add={name}" for name in ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETUID", "SETGID")
)
"""The capabilities that an image's root needs to install packages and to switch user.

They are added only for root, because Podman would give them to any other user too.
"""
_OUTAGE = re.compile(
    r"Cannot connect to the Docker daemon|failed to connect to the docker API|error during connect"
)
_MIN_MEMORY_LIMIT = 16 * 2**20
_MIN_CPU_LIMIT = 0.01
_MIN_CPU_SHARES = 2
_BEST_EFFORT_CPUS = 1
"""The CPU limit of a job that requests none. It runs at the lowest weight, on idle CPUs."""
_MAX_ENV_LINE = 2**16 - 2


class EngineError(Exception):
    """An engine's command failed, timed out or could not be run."""


class Interrupted(EngineError):
    """Something other than the job or the dispatcher stopped the container."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Its container was stopped from outside: {cause}.")


class SetupFailed(Exception):
    """The step's program never ran."""


class CommandNotFound(SetupFailed):
    """The step's program is missing or cannot be executed."""


class NoDiskSpace(SetupFailed):
    """Setup ran out of disk, certainly before the program started, so a retry is safe."""


def setup_failure(message: str) -> SetupFailed:
    """Return `NoDiskSpace` if `message` reports a full disk, and otherwise `SetupFailed`.

    An error in "saving container" state is never `NoDiskSpace`: Podman also saves state after the
    program has started.
    """
    if NO_SPACE.search(message) and "saving container" not in message:
        return NoDiskSpace(message)
    return SetupFailed(message)


def is_outage(failure: SetupFailed) -> bool:
    """Return whether Docker's daemon was down, which is the worker's fault and not the job's."""
    return bool(_OUTAGE.search(str(failure)))


class Mount(NamedTuple):
    """A bind mount from `source` on the worker to `target` in the container."""

    source: str
    target: str
    read_only: bool = False
    relabel: bool = True
    """Whether the source may be relabelled for SELinux, which would harm a shared directory."""


def csv_record(*fields: str) -> str:
    """Join fields as one fully quoted CSV line, the format of options such as --mount."""
    return ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)


def _minimally_quoted_record(*fields: str) -> str:
    """Join fields as CSV, quoting only where needed: Podman before 4.1 does not parse quotes."""
    return ",".join(
        csv_record(field) if re.search(r'[",\r\n]', field) else field for field in fields
    )


def memory_limit(spec: AttemptSpec) -> int:
    """Return the attempt's memory request in bytes, raised to the smallest workable limit."""
    return max(spec["memory"], _MIN_MEMORY_LIMIT)


def cpu_options(spec: AttemptSpec) -> list[str]:
    """Return the options for the attempt's CPU limit.

    The number is rounded, because Docker refuses more than nine decimals, as in a third of a CPU.
    """
    if not spec["cpus"]:
        return [f"--cpus={_BEST_EFFORT_CPUS}", f"--cpu-shares={_MIN_CPU_SHARES}"]
    cpus = min(round(spec["cpus"], 3), len(os.sched_getaffinity(0)))
    return [f"--cpus={max(cpus, _MIN_CPU_LIMIT)}"]


def limit_warnings(cpus: bool, memory: bool, remedy: str) -> list[str]:
    """Return a warning unless both limits are enforced. `cpus` and `memory` say whether each is."""
    lacking = [name for name, holds in (("CPUs", cpus), ("memory", memory)) if not holds]
    if not lacking:
        return []
    return [f"Jobs are not held to the {' and '.join(lacking)} that they ask for: {remedy}."]


def error_summary(output: bytes) -> str:
    """Return the last meaningful line of an engine's output, which says what went wrong."""
    lines = [line.strip() for line in output.decode(errors="replace").splitlines()]
    lines = [line for line in lines if line and not line.startswith(("See '", "Run '"))]
    return lines[-1].removeprefix("FATAL:").strip()[:1000] if lines else "it gave no reason"


@dataclass(frozen=True)
class Engine(ABC):
    """A working container engine and its capabilities. The fields are sent to the dispatcher."""

    name: ClassVar[str]

    version: str
    limits_cpus: bool
    limits_memory: bool
    warnings: Sequence[str] = ()
    """Messages that say what is degraded, and how an operator can fix it."""
    rootless: bool = False
    """Whether a container's root is the agent's own user."""
    remaps_users: bool = False
    """Whether all of a container's users map to ids that no host user has."""
    isolates: bool | None = False
    """Whether containers would share a bridge, and so are each put on an isolating network.

    None if that could not be found out yet.
    """
    shares_network: bool = False
    """Whether containers can reach each other's ports, with no way for the agent to prevent it."""
    storage: str | None = None
    """The directory in which the engine keeps its containers' own files."""

    @classmethod
    @abstractmethod
    def detect(cls) -> Engine:
        """Probe the installed engine. Raises `EngineError` if it does not work."""

    def describe(self) -> dict[str, Any]:
        """Return the fields as a dict, for the agent's `measured` message."""
        return asdict(self)

    @classmethod
    def run(cls, *arguments: str, env: dict[str, str] | None = None) -> str:
        """Run the engine's command with `arguments` and return stdout. Raises `EngineError`."""
        try:
            done = subprocess.run(
                [cls.name, *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=COMMAND_TIMEOUT,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise EngineError(str(error)) from None
        if done.returncode:
            raise EngineError(error_summary(done.stderr))
        return done.stdout.decode(errors="replace")


class OciEngine(Engine):
    """An engine that keeps named containers and accepts Docker's commands: Docker or Podman."""

    no_detach_keys: ClassVar[str]
    """A value for --detach-keys that keeps a job's input from being read as a detach sequence."""

    stop_signal: ClassVar[int] = int(signal.SIGKILL)
    """The signal that the engine sends when someone else stops a job.

    It is not TERM, on which the job might exit with 0.
    """
    relabel_fields: ClassVar[tuple[str, ...]] = ()
    """The --mount fields that relabel the source for SELinux, if the engine has any."""
    quiet: ClassVar[tuple[str, ...]] = ()
    """Options that keep the engine's own warnings out of the job's stderr."""

    @abstractmethod
    def _engine_options(
        self, step: Step, gpus: GpuAllocation, mounts: Sequence[Mount]
    ) -> list[str]:
        """Return the `create` options in which Docker and Podman differ, such as for GPUs."""

    @staticmethod
    @abstractmethod
    def init_command(details: Mapping[str, Any]) -> list[str]:
        """Return the argv prefix that runs a program under the inspected container's init."""

    @staticmethod
    @abstractmethod
    def exec_failure(program: str, code: int, output: str) -> str | None:
        """Return why `program` could not run, if `output` is only the init's error saying so."""

    @abstractmethod
    def interruption(self, details: Mapping[str, Any]) -> str | None:
        """Return why the engine stopped an exited container, or None if the engine did not."""

    @abstractmethod
    def isolated_network(self, container: str) -> str | None:
        """Create the container's network and return its name, or None if it needs none."""

    @classmethod
    def remove(cls, container: str, details: Mapping[str, Any] | None = None) -> bool:
        """Force-remove a container, if it exists, and its anonymous volumes.

        Return False if the disk is too full for that. `details` may spare the engine an `inspect`.
        """
        try:
            cls.run("rm", "--force", "--volumes", container)
        except EngineError as error:
            return not NO_SPACE.search(str(error))
        return True

    @classmethod
    def remove_network(cls, container: str) -> None:
        """Remove the container's own network, if it had one."""

    def saw_oom_kill(self, details: Mapping[str, Any], directory: Path) -> bool:
        """Return whether an exited container had an OOM kill. It was started from `directory`."""
        return bool(details["State"]["OOMKilled"])

    @classmethod
    def inspect(cls, container: str) -> dict[str, Any]:
        """Return the parsed output of `container inspect`."""
        return cls.details_of("container", container)

    @classmethod
    def details_of(cls, kind: str, name: str) -> dict[str, Any]:
        """Return what `inspect` says of a container, an image or a network, or raise."""
        details: dict[str, Any] = json.loads(cls.run(kind, "inspect", "--", name))[0]
        return details

    @classmethod
    def mount_option(cls, mount: Mount) -> str:
        """Return the --volume or --mount option for one bind mount."""
        source, target = mount.source, mount.target
        # Only --volume relabels in Docker, but it splits at colons, and makes a missing source.
        if mount.relabel and ":" not in source + target:
            return f"--volume={source}:{target}:z{',ro' if mount.read_only else ''}"
        fields = ["type=bind", f"source={source}", f"target={target}"]
        if mount.read_only:
            fields.append("readonly")
        if mount.relabel:
            fields += cls.relabel_fields
        return f"--mount={_minimally_quoted_record(*fields)}"

    @classmethod
    def env_file(cls, variables: Mapping[str, str]) -> bytes:
        """Return the content of an --env-file, which unlike options stays out of process listings.

        Raises `SetupFailed` for a value that the format cannot hold.
        """
        lines = []
        for name, value in variables.items():
            line = os.fsencode(f"{name}={value}")
            is_text = line.decode(errors="ignore").encode() == line
            if not is_text or re.search(rb"\n|\r\Z", line) or len(line) > _MAX_ENV_LINE:
                raise SetupFailed(
                    f"{cls.name} can take the secret in {name} only if it is one line of text, "
                    "under 64 KiB; give it as a file."
                )
            lines.append(line + b"\n")
        return b"".join(lines)

    def create_command(
        self,
        container: str,
        step: Step,
        spec: AttemptSpec,
        mounts: Sequence[Mount],
        env_file: Path | None,
        gpus: GpuAllocation,
        as_root: bool,
        network: str | None = None,
    ) -> list[str]:
        """Return the command that creates a step's container, with its limits, mounts and GPUs."""
        assert step["image"]
        memory = memory_limit(spec)
        # With --init the job is not process 1, which would ignore TERM. /dev/shm counts as
        # memory, so it needs no lower limit of its own.
        options = [f"--name={container}", "--init", "--log-driver=none", f"--shm-size={memory}"]
        options += UNPRIVILEGED
        if as_root:
            options += ROOT_CAPABILITIES
        options.append(f"--stop-signal={self.stop_signal}")
        if self.limits_memory:
            options += [f"--memory={memory}", f"--memory-swap={memory}"]
            # With no number it would get Podman's default of 2,048, or systemd's DefaultTasksMax.
            options.append(f"--pids-limit={processes.max_tasks()}")
        if network:
            options.append(f"--network={network}")
        if user := spec.get("user"):
            options.append(f"--user={user['uid']}:{user['gid']}")
        if gpus.devices:
            # SELinux would deny a confined container its devices, with no error that says why.
            options.append("--security-opt=label=disable")
        if self.limits_cpus:
            options += cpu_options(spec)
        if step["argv"] and not step["keep_entrypoint"]:
            options.append("--entrypoint=")
        if step.get("stdin") or spec.get("stdin") or spec.get("terminal"):
            options.append("--interactive")
        if spec.get("terminal"):
            options.append("--tty")
        if step["workdir"]:
            options.append(f"--workdir={step['workdir']}")
        options += map(self.mount_option, mounts)
        if env_file:
            options.append(f"--env-file={env_file}")
        options += [f"--env={name}={value}" for name, value in step["env"].items()]
        options += self._engine_options(step, gpus, mounts)
        return [self.name, "create", *options, "--", step["image"], *step["argv"]]
