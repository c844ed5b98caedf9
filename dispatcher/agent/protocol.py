"""The messages between dispatcher and agent: one JSON object a line, with its kind in `op`.

`spec.py` has the `AttemptSpec` and its parts.

To the agent:

    hello    protocol, store, epoch      always first
    measure  volumes, retest             answered by `measured`; may be sent again at any time.
                                         `retest` first clears the GPU faults seen so far. The
                                         answer's `missing_volumes` lists the source of each
                                         `Volume` in `volumes` that the worker lacks
    start    attempt, order, again       runs the `AttemptSpec` in `order` once, however often the
                                         message is sent, and follows the attempt. `again` says that
                                         an earlier connection may have carried it. If the machine
                                         has restarted since, the attempt is lost instead
    follow   attempt, offsets            sends the attempt's logs from these offsets on, then its
                                         result; with null for offsets, only the result
    stop     attempt                     sends TERM, and KILL after the attempt's grace period
    close    attempt                     ends the attempt as an `idle_timeout` would, and so
                                         uploads outputs. Of `stop` and `close`, the later one
                                         decides that, and the earlier one begins the grace period
    forget   attempt                     kills what is left of the attempt, and deletes its files
    answer   serial, and a `Reply`       the reply to an `ask`; replies may come in any order
    hold     held                        whether this machine must stay on without a dispatcher
    expiry   left, saving_time           this machine ends in `left` seconds. Attempts stop as for a
                                         preemption, so that they are dead `saving_time` before
    ping

From the agent:

    hello    protocol, attempts          every attempt, running or ended: by id, the `container`,
                                         `variant` and `gpus` of its spec, or null if unreadable
    refused  message                     instead of `hello`
    measured machine, or error
    gpus     gpus, each a `GpuReading`   after `measured`, every few seconds if there are any; and
                                         before the `ended` of a `gpu_fault`, as its attempt saw it
    origins  attempt, first, origins     a batch of the attempt's `Origin`s, numbered from `first`;
                                         all batches come before `started`
    started  attempt, ago
    uploading attempt, ago               the steps are over, and the outputs are being uploaded
    ask      attempt, serial, question   `question` is an RPC request (see `rpc.py`); sent only for
                                         an attempt that is followed
    cached   marks                       the bytes cached under each cache key; after `measured`
                                         and before `ended`, whenever they have changed
    log      attempt, stream, offset, data (base64); offsets skip what `log_size` has dropped
    usage    attempt, usage, series      the attempt's `Usage` and `UsageSeries` so far; now and
                                         then once it has run for some seconds, and before `ended`
    ended    attempt, ago, and a `Result`; follows the last of its logs
    idle     attempt, message            the warning that `idle_timeout` is about to stop the
                                         attempt, or null once somebody has attached
    gpu_idle attempt, flag               a `GpuIdleFlag`, or null once that no longer holds
    notice                               the cloud is preempting this machine; once per connection
    pong

A connection that begins with `exec` instead of `hello` serves one command. It runs alongside the
connection that controls the worker.

    exec     protocol, store, epoch,     runs `argv` in the attempt's running step. With a null
             attempt, argv, terminal     attempt it runs on the worker, where an empty `argv` means
                                         a shell. Without a `Terminal`, the command runs on pipes
    input    data (base64)
    eof
    resize   rows, columns

From the agent:

    output   stream, data (base64)
    pong                                 unprompted, every `SHELL_HEARTBEAT` seconds
    exited   code, message               sent last; has a message if the program could not be run
    refused  message                     replaces `exited` if the command never began or was killed

A connection may also begin with `attach` or `forward`, which have `protocol`, `store`, `epoch` and
`attempt` as `exec` has. The messages that follow are those of the API's WebSockets of the same
names, which `fleet/tunnels.py` lists. The agent adds `pong`s, and ends with `refused`.

    attach   offsets                     the attempt's logs from these offsets, and its terminal;
                                         with no offsets, its stdin
    forward  port                        TCP connections to that port of the attempt's loopback
"""

from __future__ import annotations

import json
from typing import Any, TypedDict

VERSION = 5

STREAMS = ("stdout", "stderr")

LOG_CHUNK = 256 * 1024
"""The most log bytes in one `log` message."""
MAX_LINE_BYTES = 1024 * 1024
"""The longest line that an agent may send."""
MAX_MESSAGE_CHARS = 2000
"""The longest `message` of a result or a refusal, in characters."""
MAX_SERIES_POINTS = 120
"""The most points that a `UsageSeries` has for one resource."""
LOG_LOSS = "The worker could not keep all of the job's output"
"""How a result's message begins if the attempt's logs are incomplete."""
SHELL_CHUNK = 64 * 1024
SHELL_HEARTBEAT = 15.0
FORWARD_WINDOW = 1024 * 1024
"""The unacknowledged bytes at which either side of a forwarded connection stops sending."""
FORWARD_CHANNELS = 256
"""The most TCP connections that one `forward` carries at once."""


class Refused(Exception):
    """The agent refuses a connection or a command. The text is sent in a `refused` message."""


class GpuIdleFlag(TypedDict):
    """The report that an attempt's GPUs have done nothing for a while."""

    message: str
    is_warning: bool
    """Whether `gpu_idle_timeout` is about to stop the attempt."""


class GpuReading(TypedDict):
    """The state of one GPU or one MIG slice. A figure that is unavailable is None."""

    uuid: str
    stack: str
    model: str | None
    memory: int | None
    capability: str | None
    target: str | None
    fault: str | None
    lasting: bool
    """Whether the fault lies in this device rather than in the driver."""
    busy: str | None
    """The process that uses the device, if it belongs to none of this agent's attempts."""
    utilisation: float | None
    """The device's utilisation, from 0 to 1."""
    memory_used: int | None


class Usage(TypedDict):
    """An attempt's peak resource usage, and its means over time. An unknown figure is None."""

    memory: int | None
    cpus: float | None
    gpu_memory: int | None
    gpus: float | None
    """The utilisation of the attempt's GPUs, added up."""
    disk: int | None
    mean_memory: int | None
    mean_cpus: float | None
    mean_gpu_memory: int | None
    mean_gpus: float | None
    throttled: float | None
    """The share of the time in which the attempt's CPU limit held it back."""


class UsageSeries(TypedDict):
    """An attempt's usage in each `interval` seconds since it started: mean rates, and peak bytes.

    A point that was not measured is None, and a resource that never was has no points.
    """

    interval: float
    cpus: list[float | None]
    throttled: list[float | None]
    memory: list[float | None]
    disk: list[float | None]
    gpus: list[float | None]
    gpu_memory: list[float | None]


class Origin(TypedDict, total=False):
    """Exactly which image, input or checkpoint an attempt was given."""

    kind: str
    name: str
    """The image's name, or the input's or checkpoint's path in the job."""
    url: str | None
    digest: str | None
    """An image's digest in its registry, or the SHA-256 of a file."""
    version: str | None
    """An image's id on the worker, a store's name for a file's version, or a directory's hash."""
    size: int
    files: int


class StepResult(TypedDict):
    """How one step of an itemised attempt ended."""

    started: float
    """When the step began: seconds ago in a message, and a Unix time on disk."""
    ended: float
    exit_code: int
    """The program's own exit code, whatever its `exit_code_file` says."""
    stdout: int
    """The size of the attempt's stdout log when the step ended."""
    stderr: int


class _Ending(TypedDict):
    """The keys that every `Result` has."""

    outcome: str
    exit_code: int | None
    message: str | None


class Result(_Ending, total=False):
    """How an attempt ended."""

    uploaded: int
    """How many files were staged. Set only if they are all that the outcome calls for."""
    digest: str
    """A hash of the staged files' outputs, names and SHA-256s, by which replicas are compared."""
    usage: Usage
    steps: list[StepResult]
    transfer_failed: bool
    """Whether a transfer from or to a URL failed, as it might not for another job's URLs."""
    own_setup_failed: bool
    """Whether the job's `setup` failed, which counts against neither worker nor hardware."""
    resume_failed: bool
    """Whether the job failed right after resuming, and there is an earlier checkpoint to try."""
    checkpoint_saved: bool
    """Whether the attempt saved a new checkpoint. Set only if its job has a checkpoint."""
    after_exit: float
    """The seconds between the exit of a rank's program and this result. Set only in a gang."""
    blameless: bool
    """Whether another job caused the failure, so that neither this job nor the worker is blamed."""


class Reply(TypedDict, total=False):
    """The dispatcher's reply to an RPC request: one of `answer`, `error` and `later`."""

    answer: Any
    error: str
    """Why the request failed, as a whole sentence that names the URL."""
    retry: bool
    """Whether the error may be transient."""
    later: bool
    """Whether the answer is not ready yet, so that the request must be sent again."""


def make_result(outcome: str, message: str | None = None, exit_code: int | None = None) -> Result:
    """Return a `Result` that has only the required keys."""
    return {"outcome": outcome, "exit_code": exit_code, "message": message}


def encode(op: str, **fields: Any) -> bytes:
    """Return one protocol message as a line of JSON.

    A file name that is not UTF-8 has lone surrogates in Python. Those are replaced, since JSON
    parsers reject them.
    """
    text = json.dumps({"op": op, **fields}, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="replace") + b"\n"


def shortened(message: str | None) -> str | None:
    """Cut a message to `MAX_MESSAGE_CHARS`, keeping both ends: the cause usually comes last."""
    if not message or len(message) <= MAX_MESSAGE_CHARS:
        return message
    half = MAX_MESSAGE_CHARS // 2 - 3
    return f"{message[:half]} ... {message[-half:]}"
