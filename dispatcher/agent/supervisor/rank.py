"""Makes an attempt a rank of its gang: it waits for the other ranks, and learns where they are."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import resource
from collections.abc import Iterator

from ..base import interfaces, rpc_client
from ..base.attempt_dir import AttemptDir
from ..base.attempt_log import AttemptLog
from ..base.cancellable_task import CancellableTask
from ..engine import firewall, ranks
from ..engine.engines import EngineError
from ..rpc import Peers
from ..spec import AttemptSpec


def await_peers(task: CancellableTask) -> Peers | None:
    """Wait until every rank is ready to start. Return None if the gang can no longer be whole."""
    peers: Peers | None = rpc_client.call_with_retries(task, "gang")
    return peers


def variables(rank: int, peers: Peers) -> dict[str, str]:
    """Return the variables that tell a rank where the others are, and by which interface."""
    addresses = peers["addresses"]
    found = {"DISPATCHER_NODE_ADDRESSES": ",".join(addresses), "MASTER_ADDR": addresses[0]}
    found |= {"PET_MASTER_ADDR": addresses[0], "PET_LOCAL_ADDR": addresses[rank]}
    if _is_on_one_machine(peers):
        interface: str | None = "lo"
    else:
        own = interfaces.addresses().get(addresses[rank])
        interface = own or interfaces.interface_towards(addresses[rank - 1])
    if interface:
        # Gloo would use the address of the host's name, which is often on loopback. NCCL takes a
        # name without "=" as a prefix.
        found |= {"GLOO_SOCKET_IFNAME": interface, "TP_SOCKET_IFNAME": interface}
        found["NCCL_SOCKET_IFNAME"] = f"={interface}"
    return found


@contextlib.contextmanager
def joined(
    attempt_dir: AttemptDir, spec: AttemptSpec, peers: Peers, log: AttemptLog
) -> Iterator[None]:
    """Give the steps that run within the block their firewall, and their limit on locked memory."""
    gang = spec["gang"]
    assert gang
    with contextlib.ExitStack() as undo:
        if ranks.rdma_nodes():
            limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
            undo.callback(resource.setrlimit, resource.RLIMIT_MEMLOCK, limits)
            for most in (limits[1], resource.RLIM_INFINITY):
                with contextlib.suppress(ValueError, OSError):
                    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
        if not _is_on_one_machine(peers):
            undo.callback(firewall.remove, attempt_dir)
            engine = spec["engine"] if all(step["image"] for step in spec["steps"]) else None
            try:
                firewall.install(attempt_dir, gang["group"], peers["allowed"], engine)
                if os.geteuid() == 0:  # Plain processes and Apptainer inherit the group.
                    groups = os.getgroups()
                    os.setgroups([*groups, gang["group"]])
                    undo.callback(os.setgroups, groups)
            except (EngineError, PermissionError) as error:
                log.add_remark(f"Other machines can reach this rank's ports: {error}.")
        yield


def _is_on_one_machine(peers: Peers) -> bool:
    return all(ipaddress.ip_address(each).is_loopback for each in peers["addresses"])
