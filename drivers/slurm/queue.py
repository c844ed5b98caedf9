"""Reads a pool's allocations from squeue. Slurm keeps their tags, in each job's comment."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from drivers.contract import Ending, InstanceState
from drivers.slurm.errors import failure
from drivers.slurm.submit_host import Run

_FIELDS = (
    *("JobID", "Name", "State", "StartTime", "EndTime"),
    *("PreemptTime", "BatchHost", "Comment", "Reason"),
)
_ROW = "dispatcher-row"
"""Ends each row, which tells it from whatever the account's login scripts print."""

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
_ENDINGS = {
    "BOOT_FAIL": Ending.CLOUD_FAULT,
    "CANCELLED": Ending.REQUESTED,
    "COMPLETED": Ending.POWERED_OFF,
    "DEADLINE": None,
    "FAILED": None,
    "NODE_FAIL": Ending.CLOUD_FAULT,
    "OUT_OF_MEMORY": None,
    "PREEMPTED": Ending.PREEMPTED,
    "REVOKED": None,
    "TIMEOUT": Ending.PREEMPTED,
}
"""The final states. A state that is unknown counts as running, so its job is still cancelled."""


@dataclass(frozen=True, slots=True)
class Allocation:
    """One Slurm job, as squeue shows it."""

    id: str
    name: str
    state: str
    started_at: float | None
    ends_at: float | None
    is_preempted: bool
    node: str
    tags: Mapping[str, str]
    reason: str

    @property
    def is_waiting(self) -> bool:
        """Whether it has yet to start."""
        return self.state in _WAITING

    @property
    def instance_state(self) -> InstanceState:
        """Its state in the contract's terms."""
        if self.state in _ENDINGS:
            return InstanceState.TERMINATED
        # One that Slurm itself is ending has KillWait left, in which its jobs save their work.
        if self.state == "COMPLETING" and self.ending is not Ending.PREEMPTED:
            return InstanceState.TERMINATING
        return InstanceState.RUNNING

    @property
    def ending(self) -> Ending | None:
        """Why it has ended or is ending, if Slurm says."""
        if self.is_preempted or self.reason == "TimeLimit":
            return Ending.PREEMPTED
        return _ENDINGS.get(self.state)

    @property
    def expires_at(self) -> float | None:
        """The end of its wall time. Slurm also moves a job's end when it preempts or cancels it."""
        return self.ends_at if self.state == "RUNNING" and not self.is_preempted else None


def comment_for(tags: Mapping[str, str]) -> str:
    """Return the comment that holds these tags."""
    return urlencode(tags)


def allocations(run: Run, names: Collection[str]) -> list[Allocation]:
    """Return the account's jobs that have one of these names, with one call of squeue."""
    layout = ",".join(f"{field}:|" for field in _FIELDS) + _ROW
    options = "--me", "--all", "--local", "--noheader", "--states=all"
    reply = run(["squeue", *options, f"--name={','.join(names)}", f"--Format={layout}"], "")
    # squeue has been known to complain of a controller that it cannot reach, and yet exit with 0.
    if reply.status or "slurm_load_jobs error" in reply.errors:
        raise failure("squeue", reply)
    rows = (line.split("|") for line in reply.output.splitlines() if line.endswith(_ROW))
    found = (_allocation(row) for row in rows if len(row) > len(_FIELDS))
    return [each for each in found if each.id.isdigit()]


def _allocation(row: list[str]) -> Allocation:
    id, name, state, start, end, preempted, node, comment, *reason, _ = map(str.strip, row)
    return Allocation(
        id=id,
        name=name,
        state=state,
        started_at=float(start) if start.isdigit() else None,
        ends_at=float(end) if end.isdigit() else None,
        is_preempted=preempted.isdigit(),
        node=node,
        tags=dict(parse_qsl(comment, keep_blank_values=True)),
        reason="|".join(reason),
    )
