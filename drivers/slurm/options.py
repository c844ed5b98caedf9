"""The `options` of a Slurm pool, and their validation."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from drivers.contract import DriverOptions
from drivers.ssh_options import HostKey, HostOrUser
from drivers.validators import OneOrMore, matching

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

_OWN_OPTIONS = (
    *("array", "chdir", "clusters", "comment", "cpus-per-task", "error", "gpus", "gpus-per-node"),
    *("gres", "job-name", "mem", "mem-per-cpu", "mem-per-gpu", "nodes", "ntasks", "output"),
    *("ntasks-per-node", "quiet", "requeue", "signal", "test-only", "time", "wait", "wrap"),
)
"""The options of sbatch that the driver sets, or that would hide an allocation from it."""


def _seconds(value: object) -> object:
    """Read a duration. A bare number is refused, since Slurm would read it as minutes."""
    if isinstance(value, str) and re.fullmatch(r"(\d{1,9}[smhd])+", value):
        return sum(int(n) * _UNITS[unit] for n, unit in re.findall(r"(\d+)(\w)", value))
    raise ValueError(f"{str(value)[:60]!r} is not valid here; write it like 4h or 1h30m")


def _sbatch_option(text: str) -> str:
    if not (found := re.fullmatch(r"--([a-z][a-z-]*)(=[^\x00-\x1f]*)?", text)):
        raise ValueError(f"{text[:60]!r} is not valid here; write it like --reservation=lab")
    # sbatch also takes the beginning of an option's name.
    if taken := [name for name in _OWN_OPTIONS if name.startswith(found[1])]:
        raise ValueError(f"--{min(taken, key=len)} is the dispatcher's to set; remove it")
    return text


_Seconds = Annotated[
    int, BeforeValidator(_seconds, json_schema_input_type=str), Field(examples=["1h30m"])
]
_Line = Annotated[str, matching(r"[^\x00-\x1f]+", "one line of text")]
_Variable = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "SLURM_CONF")]


class Login(DriverOptions):
    """A login node, and the account on it that the dispatcher uses."""

    address: HostOrUser
    """The login node's name or IP address."""
    port: Annotated[int, Field(ge=1, le=65535)] = 22
    """The port of the login node's sshd."""
    user: HostOrUser
    """The account that submits the allocations."""
    host_key: HostKey
    """The login node's public key, from its `/etc/ssh/ssh_host_*_key.pub` or a line of
    `known_hosts`."""
    ssh_key_file: str
    """The private key with which the daemon logs in. It must have no passphrase."""


class SlurmOptions(DriverOptions):
    """The `options` of a Slurm pool. Without `login`, Slurm's commands run on this host."""

    login: Login | None = None
    """The login node on which Slurm's commands run. By default they run on the daemon's host."""
    partition: _Line | None = None
    """The partition, as for `sbatch`. Use a pool for each partition. By default it is the
    cluster's."""
    account: _Line | None = None
    """The account to charge, as for `sbatch`."""
    qos: _Line | None = None
    """The quality of service, as for `sbatch`."""
    constraint: _Line | None = None
    """The features that nodes must have, as for `sbatch`."""
    gres: Annotated[str, matching(r"[\w.-]+(:[\w.-]+)?", "gpu or gpu:a100")] = "gpu"
    """The generic resource that stands for a type's GPUs, such as `gpu:a100`. The count is added to
    it."""
    sbatch_options: Annotated[
        tuple[Annotated[str, AfterValidator(_sbatch_option)], ...], OneOrMore
    ] = ()
    """Further long options for `sbatch`, such as `[--reservation=lab]`. Those that the driver sets
    are refused."""
    time: Annotated[_Seconds, Field(ge=60, le=365 * 86400)] = 4 * 3600
    """The wall time of each allocation. It needs a unit, from `s` to `d`."""
    queue_patience: _Seconds = 300
    """How long jobs count on an allocation that is pending in Slurm's queue."""
    preemptible: bool = False
    """Whether the pool's types count as spot, so that only jobs that allow spot run here."""
    environment: dict[_Variable, _Line] = Field(default_factory=dict)
    """Variables for Slurm's commands and the allocation, such as `PATH` or `SLURM_CONF`. `ps` shows
    them, so give no secrets."""
    setup: Annotated[str, matching(r"[^\x00]*", "module load apptainer")] = ""
    """Bash text that runs first in each allocation, after `/etc/profile`. If its last command
    fails, the boot has failed."""
    # sbatch would expand a % or a backslash in a file's name.
    log_directory: Annotated[str, matching(r"[^\x00-\x1f%\\]+", "/scratch/ann")] = "."
    """Where an allocation that fails in `setup` leaves `dispatcher-JOBID.log`, which `workers show`
    prints. The nodes must be able to write there. `.` is the account's home."""
