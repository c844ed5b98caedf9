"""What a container needs to be a rank of a gang: the worker's network, and its devices for RDMA."""

from __future__ import annotations

import contextlib
import os
import resource
from pathlib import Path

from ..base import processes
from ..gpu.boards import system_path
from ..spec import AttemptSpec, Gang
from .engines import ROOT_CAPABILITIES, Engine, EngineError, SetupFailed
from .ownership import ContainerUser

RDMA_DEVICES = "/dev/infiniband"
"""The directory of the device nodes of InfiniBand, RoCE and EFA."""
BOOT_FIREWALL = "/var/lib/dispatcher-worker/firewall"
"""The script that keeps a cloud worker's jobs from the metadata service (fleet/firewall.sh)."""
_MAY_RAISE_LIMITS = 1 << 24
"""The bit of CAP_SYS_RESOURCE."""


def rdma_nodes() -> list[Path]:
    """Return the worker's device nodes for RDMA."""
    with contextlib.suppress(OSError):
        return sorted(each for each in system_path(RDMA_DEVICES).iterdir() if each.is_char_device())
    return []


def as_rank(
    command: list[str], engine: Engine, spec: AttemptSpec, user: ContainerUser
) -> list[str]:
    """Return Docker's or Podman's `create` command, changed to make a rank.

    Raises `SetupFailed` if the engine cannot give a container the worker's network.
    """
    gang = spec["gang"]
    assert gang
    if engine.name == "docker" and (engine.rootless or engine.remaps_users):
        raise SetupFailed(
            "Docker cannot give a rank the worker's network when it is rootless or remaps users; "
            "give the pool another engine."
        )
    end = command.index("--")
    options = [*command[:end], "--network=host", *_rdma_options(engine)]
    if not engine.rootless:
        options.append(f"--group-add={gang['group']}")
        _check_boot_firewall()
        options = _bound_to_group(options, gang, user)
    return options + command[end:]


def _check_boot_firewall() -> None:
    """Raise `EngineError` if a cloud worker would let a rank's root reach the metadata service."""
    with contextlib.suppress(FileNotFoundError):
        if "--gid-owner" not in Path(BOOT_FIREWALL).read_text():
            raise EngineError("the worker was booted by a release that had no gangs; drain it")


def _bound_to_group(options: list[str], gang: Gang, user: ContainerUser) -> list[str]:
    """Return the options with which a container's root has the gang's group, and cannot leave it.

    On the worker's network, only that group tells it from the worker's own root.
    """
    (set_group,) = (each for each in ROOT_CAPABILITIES if each.endswith("SETGID"))
    kept = [each for each in options if each != set_group and not each.startswith("--user=")]
    return [*kept, f"--user={user.uid}:{user.gid if user.uid else gang['group']}"]


def _rdma_options(engine: Engine) -> list[str]:
    if not (nodes := rdma_nodes()):
        return []
    options = [f"--device={node}:{RDMA_DEVICES}/{node.name}" for node in nodes]
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    if not engine.rootless:  # The host's groups have no ids in a user namespace.
        groups = {os.stat(node).st_gid for node in nodes} - {0}
        options += [f"--group-add={group}" for group in sorted(groups)]
        # Not even root may raise a limit if the worker is itself a container.
        if int(processes.status(os.getpid(), "CapBnd")[0], 16) & _MAY_RAISE_LIMITS:
            most = resource.RLIM_INFINITY
    return [*options, f"--ulimit=memlock={most}:{most}", "--security-opt=label=disable"]
