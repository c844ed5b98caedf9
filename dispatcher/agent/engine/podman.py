"""Drives Podman through its command line, as root or rootless."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..base import processes, systemd
from ..base.walking import remove_tree
from ..gpu.allocation import GpuAllocation
from ..spec import Step
from .engines import Engine, EngineError, Mount, OciEngine, limit_warnings

_PROBE_MEMORY = 64 * 2**20
_MIN_VERSION_TO_ISOLATE = 4, 2
_CNI_ADDRESSES = Path("/var/lib/cni/networks")
"""Where CNI keeps each network's address leases, in a directory that Podman never removes."""
_SHORT_BYTES = 256 * 2**20
"""The free space below which a container's files are deleted before Podman removes it."""
_FULL_BYTES = 2**20
"""The free space below which Podman may be unable to rewrite its records."""
_BYTES_PER_INODE = 2**16
"""How much free space a free inode counts for, so that one threshold covers both."""


class Podman(OciEngine):
    """The Podman installation on this worker."""

    name = "podman"
    no_detach_keys = ""
    stop_signal = 61
    """A real-time signal that no program uses, so the exit code reveals a stop from outside.

    Before Podman 4.7 there may be no other evidence.
    """
    relabel_fields = ("relabel=shared",)
    quiet = ("--log-level=error",)

    @classmethod
    def detect(cls) -> Engine:
        info = json.loads(cls.run("info", "--format=json"))
        host = info["host"]
        user = systemd.account()
        controllers = host.get("cgroupControllers") or []
        cpus, memory = "cpu" in controllers, "memory" in controllers
        remedy = "the kernel lacks those cgroup controllers"
        warnings = []
        if os.geteuid():
            remedy = (
                "rootless Podman needs cgroup v2, dbus-user-session, `loginctl enable-linger "
                f"{user}`, and the cpu and memory controllers delegated to user@.service"
            )
            try:
                if cpus or memory:
                    cpus, memory = cls._probe_limits(cpus, memory)
            except EngineError as error:
                cpus = memory = False
                remedy += f"; a test container failed with: {error}"
            if len(host["idMappings"]["uidmap"] or ()) < 2:
                warnings.append(
                    f"Most images cannot be pulled, since {user} has no subordinate ids. Install "
                    "uidmap, give it some with `usermod --add-subuids --add-subgids`, and run "
                    "`podman system migrate` as that user."
                )
        warnings += limit_warnings(cpus, memory, remedy)
        version = info["version"]["Version"]
        isolates = None
        with contextlib.suppress(EngineError):  # As on a full disk.
            isolates = cls._shares_a_bridge()
        shares_network = bool(isolates) and _release(version) < _MIN_VERSION_TO_ISOLATE
        if shares_network:
            isolates = False
            warnings.append("Jobs can reach each other's ports; upgrade Podman to 4.2 or later.")
        return cls(
            version=version,
            limits_cpus=cpus,
            limits_memory=memory,
            warnings=warnings,
            rootless=os.geteuid() != 0,
            isolates=isolates,
            shares_network=shares_network,
            storage=info["store"].get("graphRoot"),
        )

    @classmethod
    def is_remote(cls) -> bool:
        """Return whether the `podman` command is only the client of a service."""
        return bool(json.loads(cls.run("version", "--format=json")).get("Server"))

    @classmethod
    def _shares_a_bridge(cls) -> bool:
        """Return whether containers share a bridge by default.

        A rootless container has its own network stack. For root it depends on Podman's config, so a
        test container is inspected.
        """
        if os.geteuid():
            return False
        name = f"dispatcher-network-{os.urandom(6).hex()}"
        with tempfile.TemporaryDirectory() as root:
            cls.run("create", f"--name={name}", "--log-driver=none", "--rootfs", root, "/none")
            try:
                return bool(cls.inspect(name)["HostConfig"]["NetworkMode"] == "bridge")
            finally:
                cls.run("rm", "--force", name)

    def isolated_network(self, container: str) -> str | None:
        """Create a network per container: Podman isolates networks, but not containers on one."""
        isolates = self._shares_a_bridge() if self.isolates is None else self.isolates
        if not isolates:
            return None
        self.run("network", "create", "--opt=isolate=true", "--disable-dns", container)
        return container

    @classmethod
    def remove_network(cls, container: str) -> None:
        with contextlib.suppress(EngineError):  # It may never have been made.
            cls.run("network", "rm", container)
            remove_tree(_CNI_ADDRESSES / container)

    @classmethod
    def remove(cls, container: str, details: Mapping[str, Any] | None = None) -> bool:
        """Make space first, since Podman rewrites its records before it deletes any file.

        If a rewrite fails, Podman may forget the container and keep its layer for ever. So on a
        disk that stays full, the container is only emptied.
        """
        if details is None:
            with contextlib.suppress(EngineError):  # It may never have been created.
                details = cls.inspect(container)
        directories = _own_directories(details) if details else []
        if details and _least_free(directories) < _SHORT_BYTES:
            if details["State"]["Running"]:
                with contextlib.suppress(EngineError):
                    cls.run("kill", container)
            cls._empty(directories)
            if _least_free(directories) < _FULL_BYTES:
                return False
        if super().remove(container):
            return True
        cls._empty(directories)  # A quota does not show in the free space.
        return False

    @classmethod
    def _empty(cls, directories: Sequence[str]) -> None:
        """Delete all that is in a container's own directories."""
        for directory in directories:
            with contextlib.suppress(OSError):
                for name in os.listdir(directory):
                    remove_tree(f"{directory}/{name}")
        if directories and os.geteuid():
            # Only in Podman's user namespace may the account delete its subordinate ids' files.
            with contextlib.suppress(EngineError):
                cls.run("unshare", "find", *directories, "-xdev", "-mindepth", "1", "-delete")

    @classmethod
    def _probe_limits(cls, cpus: bool, memory: bool) -> tuple[bool, bool]:
        """Test the CPU and memory limits that rootless Podman claims.

        Return whether each applies. Podman lists the controllers that the account could use.
        Without a user manager to make the cgroup, it still accepts --cpus and --memory, and applies
        neither. The test container has no image, and is set up without being started.
        """
        name = f"dispatcher-limits-{os.urandom(6).hex()}"
        options = [f"--name={name}", "--init", "--network=none", "--log-driver=none"]
        options += ["--security-opt=label=disable", "--stop-signal=SIGKILL"]
        if cpus:
            options.append("--cpus=0.5")
        if memory:
            options += [f"--memory={_PROBE_MEMORY}", f"--memory-swap={_PROBE_MEMORY}"]
        with tempfile.TemporaryDirectory() as root:
            cls.run("create", *options, "--rootfs", root, "/nothing")
            try:
                cls.run("init", name)
                pid = cls.run("container", "inspect", "--format={{.State.Pid}}", name).strip()
                quotas = _cgroup_values(pid, "cpu.max")
                sizes = _cgroup_values(pid, "memory.max")
            finally:
                cls.run("rm", "--force", name)
        return "50000 100000" in quotas, str(_PROBE_MEMORY) in sizes

    def interruption(self, details: Mapping[str, Any]) -> str | None:
        state = details["State"]
        release = _release(self.version)
        stopped = state.get("StoppedByUser") or state["ExitCode"] == 128 + self.stop_signal
        if not stopped and release < (4, 7):  # Older releases lack StoppedByUser.
            with contextlib.suppress(EngineError):  # The account may be unable to read events.
                filters = f"--filter=container={details['Id']}", f"--since={details['Created']}"
                events = self.run("events", "--stream=false", *filters, "--format={{.Status}}")
                stopped = {"kill", "stop"}.intersection(events.split())
        return "Podman was told to stop it" if stopped else None

    def saw_oom_kill(self, details: Mapping[str, Any], directory: Path) -> bool:
        """Also check for the `oom` file in conmon's working directory, which Podman 4.3 misses."""
        return super().saw_oom_kill(details, directory) or (directory / "oom").exists()

    def _engine_options(
        self, step: Step, gpus: GpuAllocation, mounts: Sequence[Mount]
    ) -> list[str]:
        # Podman 4 accepts --gpus and ignores it. A CDI device is attached or the start fails.
        options = [f"--device=nvidia.com/gpu={uuid}" for uuid in gpus.nvidia]
        if gpus.is_amd:
            options += gpus.node_options()
        groups = gpus.group_options()
        if groups and os.geteuid() != 0:
            # The host's groups have no ids in a user namespace, so they can only be inherited.
            options.append("--group-add=keep-groups")
        else:
            options += groups
        options += ["--env=NVIDIA_VISIBLE_DEVICES=void", "--http-proxy=false"]
        # crun 1.8 sets --pids-limit below the container's scope, which keeps DefaultTasksMax.
        options.append(f"--annotation=org.systemd.property.TasksMax=uint64 {processes.max_tasks()}")
        workdir = Path(step["workdir"] or "/")
        workdir_exists = workdir == Path("/") or any(
            workdir.is_relative_to(m.target) for m in mounts
        )
        # --volume reads what precedes a colon as a host path. Only an image's own workdir can
        # contain a colon.
        if not workdir_exists and ":" not in str(workdir):
            # Unlike Docker, Podman does not create a missing workdir. An anonymous volume does,
            # and starts as a copy of the directory if the image has it.
            options.append(f"--volume={step['workdir']}")
        return options

    @staticmethod
    def init_command(details: Mapping[str, Any]) -> list[str]:
        return [details["Path"], "--"]

    @staticmethod
    def exec_failure(program: str, code: int, output: str) -> str | None:
        # The init and its child share stderr, and the init may add a line of its own.
        prefix = r"ERROR \(catatonit:\d+\): "
        match = re.fullmatch(rf"{prefix}failed to exec pid1: (.*)\n(?:{prefix}.*\n)?", output)
        return match[1] if match and code == 1 else None


def _own_directories(details: Mapping[str, Any]) -> list[str]:
    """Return the paths of an inspected container's writable layer and anonymous volumes."""
    layer = ((details.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")
    directories = [layer] if layer else []
    for mount in details.get("Mounts") or ():
        if mount["Type"] == "volume" and re.fullmatch(r"[0-9a-f]{64}", mount.get("Name", "")):
            directories.append(mount["Source"])
    return directories


def _least_free(directories: Sequence[str]) -> float:
    """Return the fewest bytes that this account may still write in any of the directories."""
    least = float("inf")
    for directory in directories:
        with contextlib.suppress(OSError):
            sizes = os.statvfs(directory)
            blocks = sizes.f_bavail if os.geteuid() else sizes.f_bfree
            least = min(least, blocks * sizes.f_frsize)
            if sizes.f_files:  # Some file systems do not count inodes.
                least = min(least, sizes.f_ffree * _BYTES_PER_INODE)
    return least


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _cgroup_values(pid: str, name: str) -> list[str]:
    """Return the values of one setting in the process's cgroup and in its ancestors."""
    values = []
    with contextlib.suppress(OSError):
        path = Path(Path(f"/proc/{pid}/cgroup").read_text().rpartition("::")[2].strip())
        for cgroup in (path, *path.parents):
            with contextlib.suppress(OSError):
                values.append(Path(f"/sys/fs/cgroup{cgroup}/{name}").read_text().strip())
    return values
