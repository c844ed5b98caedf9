"""Drives Docker through its command line, and makes its frequent requests on its socket."""

from __future__ import annotations

import functools
import json
import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..gpu.allocation import GpuAllocation
from ..spec import Step
from . import docker_socket
from .engines import Engine, EngineError, Mount, OciEngine, limit_warnings

NETWORK = "dispatcher"
_ICC = "com.docker.network.bridge.enable_icc"
_MTU = "com.docker.network.driver.mtu"
_INSPECT_PATHS = {
    "container": "/containers/{}/json",
    "image": "/images/{}/json",
    "network": "/networks/{}",
}
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)


class Docker(OciEngine):
    """The Docker daemon on this worker, rootful or rootless."""

    name = "docker"
    no_detach_keys = "ctrl-^,ctrl-],ctrl-^,ctrl-_"  # Docker requires some; these are unlikely.

    @classmethod
    def detect(cls) -> Engine:
        # Older clients let `info` succeed without a daemon.
        cls.run("version")
        info = json.loads(cls.run("info", "--format={{json .}}"))
        if "ServerVersion" not in info:
            raise EngineError("the docker command is a wrapper for another engine, such as Podman")
        cpus, memory = info["CpuCfsQuota"], info["MemoryLimit"]
        remedy = "`docker info` says what it lacks"
        security = info.get("SecurityOptions") or ()
        return cls(
            version=info["ServerVersion"],
            limits_cpus=cpus,
            limits_memory=memory,
            warnings=limit_warnings(cpus, memory, remedy),
            rootless="name=rootless" in security,
            remaps_users="name=userns" in security,
            isolates=(cls._network_options("bridge") or {}).get(_ICC) == "true",
            storage=info.get("DockerRootDir"),
        )

    @classmethod
    def details_of(cls, kind: str, name: str) -> dict[str, Any]:
        reply = docker_socket.request(_host(), "GET", _INSPECT_PATHS[kind].format(name))
        return json.loads(reply) if reply else super().details_of(kind, name)

    @classmethod
    def remove(cls, container: str, details: Mapping[str, Any] | None = None) -> bool:
        reply = docker_socket.request(
            _host(), "DELETE", f"/containers/{container}", force="1", v="1"
        )
        return reply is not None or super().remove(container, details)

    @classmethod
    def _network_options(cls, name: str) -> dict[str, str] | None:
        """Return a network's driver options, or None if there is no such network."""
        try:
            return cls.details_of("network", name)["Options"] or {}
        except EngineError:
            return None

    def isolated_network(self, container: str) -> str | None:
        """Return the one network that all jobs share, on which containers cannot reach each other.

        Docker's address pools are too small for a network per job.
        """
        if not self.isolates:
            return None
        if (options := self._network_options(NETWORK)) is None:
            # With a fixed name for its bridge, two supervisors cannot both create the network.
            wanted = {_ICC: "false", "com.docker.network.bridge.name": f"{NETWORK}0"}
            if mtu := (self._network_options("bridge") or {}).get(_MTU):
                wanted[_MTU] = mtu
            try:
                self.run(
                    "network", "create", *(f"--opt={k}={v}" for k, v in wanted.items()), NETWORK
                )
                return NETWORK
            except EngineError:
                time.sleep(1)  # The other supervisor may not have finished.
                if (options := self._network_options(NETWORK)) is None:
                    raise
        if options.get(_ICC) != "false":
            raise EngineError(f"its network {NETWORK} lacks the option {_ICC}=false")
        return NETWORK

    def interruption(self, details: Mapping[str, Any]) -> str | None:
        # The daemon keeps its last 256 events, in memory. It logs `die` before it lets anyone
        # inspect the container, so a daemon that lacks that event has been restarted.
        events = _events_of_exited(details["Id"])
        if not any(event["Action"] == "die" for event in events):
            return "Docker was restarted"
        fatal = {*_ENDING_SIGNALS, details["State"]["ExitCode"] - 128}
        for event in events:
            if event["Action"] == "kill" and int(event["Actor"]["Attributes"]["signal"]) in fatal:
                return "Docker was told to stop it"
        return None

    def saw_oom_kill(self, details: Mapping[str, Any], directory: Path) -> bool:
        """Also check the events: `OOMKilled` stays false if Docker hears of the exit first."""
        if super().saw_oom_kill(details, directory):
            return True
        return any(event["Action"] == "oom" for event in _events_of_exited(details["Id"]))

    def _engine_options(
        self, step: Step, gpus: GpuAllocation, mounts: Sequence[Mount]
    ) -> list[str]:
        uuids = ",".join(gpus.nvidia)
        options = [
            # CUDA images set this variable to `all`, which NVIDIA's runtime would honour.
            f"--env=NVIDIA_VISIBLE_DEVICES={uuids or 'void'}",
            # If the agent cannot signal the container's processes, their init forwards TERM.
            "--env=TINI_KILL_PROCESS_GROUP=1",
        ]
        if uuids:
            options.append(f'--gpus="device={uuids}"')
        # NVIDIA's hook grants device access without telling systemd, so a systemd reload revokes
        # it. Devices that Docker was given with --device stay accessible.
        return options + gpus.node_options() + gpus.group_options()

    @staticmethod
    def init_command(details: Mapping[str, Any]) -> list[str]:
        return ["/sbin/docker-init", "-s", "--"]

    @staticmethod
    def exec_failure(program: str, code: int, output: str) -> str | None:
        pattern = rf"\[FATAL tini \(\d+\)\] exec {re.escape(program)} failed: (.*)\n"
        match = re.fullmatch(pattern, output)
        return match[1] if match and code in (1, 126, 127) else None


@functools.lru_cache(1)
def _events_of_exited(container: str) -> list[dict[str, Any]]:
    """Return what Docker remembers of a container that has exited."""
    now = f"{time.time():.9f}"
    filters = json.dumps({"container": [container]})
    lines = docker_socket.request(_host(), "GET", "/events", since="1", until=now, filters=filters)
    if lines is None:
        options = "--since=1", f"--until={now}", f"--filter=container={container}"
        lines = Docker.run("events", *options, "--format={{json .}}")
    return [json.loads(line) for line in lines.splitlines()]


def _host() -> str:
    """Return the address of the daemon that the `docker` command uses, or "" if it cannot say."""
    return os.environ.get("DOCKER_HOST") or _host_of_context()


@functools.cache
def _host_of_context() -> str:
    try:
        return Docker.run("context", "inspect", "--format={{.Endpoints.docker.Host}}").strip()
    except EngineError:
        return ""
