"""The parts of an attempt spec that make it a rank of a gang, and that need no peer's address."""

import zlib

from dispatcher.agent.spec import Gang
from dispatcher.core.effects import StartAttempt
from dispatcher.model.spec import JobSpec

_PORTS = range(20_000, 30_000)
"""The ports for `MASTER_PORT`. They lie below those that Linux gives to outgoing connections."""
GROUPS = range(2_140_000_000, 2_147_000_000)
"""The group ids that mark ranks' processes. firewall.sh has the same range."""


def gang_of(start: StartAttempt) -> Gang | None:
    """Return what the agent must know of the attempt's gang, if it has one."""
    if not start.gang:
        return None
    return {"rank": start.gang.rank, "group": _pick(GROUPS, start.gang.id)}


def variables(start: StartAttempt, spec: JobSpec, env: dict[str, str]) -> dict[str, str]:
    """Return a step's variables `env`, with those that a job with `nodes` gets.

    A job with `nodes: 1` gets them too, so that one script serves for any number.
    """
    gang = start.gang
    if not (gang or "nodes" in spec.model_fields_set):
        return env
    nodes, rank = str(spec.nodes), str(gang.rank if gang else 0)
    port = env.get("MASTER_PORT") or str(_pick(_PORTS, gang.id if gang else start.attempt))
    defaults = {"MASTER_PORT": port, "PET_MASTER_PORT": port}
    defaults |= {"PET_NNODES": nodes, "PET_NODE_RANK": rank}
    if start.gpus:
        defaults["PET_NPROC_PER_NODE"] = str(len(start.gpus))
    if not gang:
        names = "MASTER_ADDR", "PET_MASTER_ADDR", "DISPATCHER_NODE_ADDRESSES"
        defaults |= dict.fromkeys(names, "127.0.0.1")
    return defaults | env | {"DISPATCHER_NODES": nodes, "DISPATCHER_NODE_RANK": rank}


def _pick(numbers: range, id: str) -> int:
    """Return one of the numbers, which is the same for all ranks and after a restart."""
    return numbers[zlib.crc32(id.encode()) % len(numbers)]
