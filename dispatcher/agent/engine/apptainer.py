"""Drives Apptainer through its command line.

Apptainer has no daemon: a container is a tree of the supervisor's children. By default it shares
much of the host and evaluates text as a shell would. All that is turned off here.
"""

from __future__ import annotations

import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..base import allocation, processes
from ..gpu.allocation import GpuAllocation
from ..spec import AttemptSpec
from .engines import (
    Engine,
    EngineError,
    Mount,
    SetupFailed,
    cpu_options,
    csv_record,
    limit_warnings,
    memory_limit,
)

_NO_PROGRAM = "/dev/null/none"
_HOME = "/home/dispatcher"
_HOME_SCRIPT = "/.singularity.d/env/99-zz-dispatcher-home.sh"
"""Apptainer itself interprets the scripts in this directory, in order, before the job starts."""
_INHERITED_VARIABLES = (
    "PATH",
    "HOME",
    "LD_LIBRARY_PATH",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "APPTAINER_CONFIGDIR",
    "APPTAINER_TMPDIR",
    "APPTAINER_UNSQUASH",
)


class Apptainer(Engine):
    """The Apptainer installation on this worker, and builders for its options."""

    name = "apptainer"

    @classmethod
    def detect(cls) -> Engine:
        version = cls.run("--version").split()[-1]
        # Only a test container can show whether namespaces and cgroups may be created here.
        with tempfile.TemporaryDirectory() as directory:
            bare = Path(directory)
            for name in ("dev", "etc", "proc", "sys", "tmp", "var/tmp"):
                (bare / name).mkdir(parents=True)
            if start_error := cls.start_error(bare, "--no-home"):
                raise EngineError(start_error)
            if allocation.current():  # A cgroup of its own would take a job out of the scheduler's.
                return cls(version, limits_cpus=False, limits_memory=False, shares_network=True)
            cpu_error = cls.start_error(bare, "--no-home", "--cpus=1", "--cpu-shares=2")
            memory_error = cls.start_error(
                bare, "--no-home", "--memory=256M", "--memory-swap=256M", "--pids-limit=1000"
            )
        remedy = (
            "Apptainer needs root, or else cgroup v2, a systemd user session, and the cpu, memory "
            "and pids controllers delegated to user@.service; a test container failed with: "
            f"{(memory_error or cpu_error or '').rstrip('.')}"
        )
        return cls(
            version,
            limits_cpus=not cpu_error,
            limits_memory=not memory_error,
            warnings=limit_warnings(not cpu_error, not memory_error, remedy),
            shares_network=True,
        )

    @classmethod
    def environment(cls) -> dict[str, str]:
        """Return the few variables that the apptainer process may inherit.

        With the full environment it would take mounts from it, and pass proxy settings to the job.
        """
        return {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}

    @classmethod
    def start_error(cls, image: Path, *options: str) -> str | None:
        """Return why a container with these options cannot start, or None if it can.

        The test container names a program that does not exist, so nothing runs.
        """
        try:
            cls.run(*cls.exec_command(image, options, [_NO_PROGRAM])[1:], env=cls.environment())
        except EngineError as error:
            return None if _NO_PROGRAM in str(error) else str(error)
        return None

    @classmethod
    def exec_command(cls, image: Path, options: Sequence[str], argv: Sequence[str]) -> list[str]:
        """Return the command that runs `argv` in `image`, isolated from the host."""
        isolation = ["--containall", "--no-mount=hostfs,cwd", "--no-umask", "--writable-tmpfs"]
        if os.geteuid() == 0:
            isolation.append("--no-privs")
        return [cls.name, "--silent", "exec", "--no-eval", *isolation, *options, str(image), *argv]

    def limit_options(self, spec: AttemptSpec, gpus: GpuAllocation) -> list[str]:
        """Return the options for GPU support, and for the CPU and memory limits that work here."""
        options = ["--nv" if gpus.nvidia else "--no-nv", "--rocm" if gpus.is_amd else "--no-rocm"]
        if self.limits_memory:
            options += [f"--memory={memory_limit(spec)}", f"--memory-swap={memory_limit(spec)}"]
            options.append(f"--pids-limit={processes.max_tasks()}")
        if self.limits_cpus:
            options += cpu_options(spec)
        return options

    @staticmethod
    def user_options(spec: AttemptSpec) -> list[str]:
        """Return the options that run the job as its user, which only a root agent can do.

        Raises `SetupFailed` if the job would write to a volume as the wrong user.
        """
        user = spec.get("user")
        data = spec.get("data")
        if not user or user["uid"] == os.geteuid():
            return []
        if os.geteuid() == 0:
            gang = spec.get("gang")
            groups = f"{user['gid']}:{gang['group']}" if gang else user["gid"]
            return [f"--security=uid:{user['uid']},gid:{groups}"]
        if data and not all(volume["read_only"] for volume in data["volumes"]):
            raise SetupFailed(
                "apptainer would write to its volume as the worker's own account, and not as the "
                "job's user; ask for a pool that has Docker or Podman, or whose agent is root."
            )
        return []

    @staticmethod
    def mount_option(mount: Mount) -> str:
        """Return the --mount option for one bind mount."""
        fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}"]
        if mount.read_only:
            fields.append("ro")
        return "--mount=" + csv_record(*fields)

    @staticmethod
    def secret_variables(variables: dict[str, str]) -> dict[str, str]:
        """Return the variables that pass secrets through apptainer's own environment.

        Unlike options, the environment does not show in a process listing.
        """
        return {f"APPTAINERENV_{name}": value for name, value in variables.items()}

    @staticmethod
    def home_options(empty: Path, chosen: str | None) -> list[str]:
        """Return the options that set HOME, which --env cannot.

        The default home is the directory `empty`. A HOME that the job or image chose is not mounted
        over, so the image's files there stay visible.
        """
        if chosen:
            return ["--no-home", f"--home={empty}:{chosen}"]
        return [f"--home={empty}:{_HOME}"]

    @classmethod
    def other_users_home_options(cls, empty: Path, chosen: str | None, script: Path) -> list[str]:
        """Return what `home_options` does, for a job that runs as another user than the agent.

        Apptainer then ignores --home, and takes HOME from the host's passwd file. So this writes
        `script`, which sets HOME again inside the container.
        """
        script.write_text(f"export HOME={shlex.quote(chosen or _HOME)}\n")
        script.chmod(0o644)
        mounts = [Mount(str(script), _HOME_SCRIPT, read_only=True)]
        if not chosen:
            mounts.append(Mount(str(empty), _HOME))
        return ["--no-home", *map(cls.mount_option, mounts)]

    @staticmethod
    def env_options(env: dict[str, str], gpus: GpuAllocation) -> list[str]:
        """Return the --env options. Raises `SetupFailed` for a variable Apptainer cannot set."""
        # --nv and --rocm expose every device, so only variables keep a job to its own GPUs.
        own_gpus = f"CUDA_VISIBLE_DEVICES={','.join(gpus.nvidia)}"
        options = []
        for name, value in {**env, **gpus.variables()}.items():
            if not re.fullmatch(r"\w+", name) or name in ("UID", "GID"):
                raise SetupFailed(f"apptainer cannot set a variable named {name}; rename it.")
            if "\r\n" in value:
                raise SetupFailed(f"apptainer would drop the CR of each CRLF in {name}; encode it.")
            if name != "HOME":
                # Always pass two variables: a value with a single = is not parsed as CSV, and
                # loses its trailing quotes.
                options.append("--env=" + csv_record(f"{name}={value}", own_gpus))
        return options
