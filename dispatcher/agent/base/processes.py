"""Forking, and finding and signalling whole trees of processes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import math
import os
import resource
import select
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .attempt_dir import read_file

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_CHILD_SUBREAPER = 37
_SIGNALS_TO_RESET = signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT
"""The signals that a job could otherwise inherit as ignored.

The agent ignores SIGCHLD. `nohup` and a script's `&` ignore the others.
"""
MAX_TASKS_FRACTION = 0.5
"""The share of the machine's limit on processes and threads that one job may use."""
_CANCEL_CHECK_INTERVAL = 0.2
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_LIBC = ctypes.CDLL(None)


class ChildFailed(Exception):
    """A forked call crashed or ran out of time."""


def fork(work: Callable[[], object], keep: Collection[int] = ()) -> int:
    """Run `work` in a child that has its own session, and return the child's pid.

    The child inherits only the descriptors in `keep`. Forking is several times quicker than
    starting Python, and is safe since the agent has no threads.
    """
    pid = os.fork()
    if pid:
        return pid
    try:
        os.setsid()
        for number in _SIGNALS_TO_RESET:
            signal.signal(number, signal.SIG_DFL)
        null = os.open(os.devnull, os.O_RDWR)
        for standard in (0, 1, 2):
            os.dup2(null, standard)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor > 2 and descriptor not in keep:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        work()
    finally:
        os._exit(0)


def detach(work: Callable[[], object], keep: Collection[int]) -> None:
    """Run `work` as `fork` does, but outside this process's tree.

    A supervisor takes every process in its tree for its job's, and kills it.
    """

    def leave() -> None:
        signal.set_wakeup_fd(-1)
        fork(work, keep)

    was_subreaper = ctypes.c_int()
    _LIBC.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(was_subreaper), 0, 0, 0)
    set_subreaper(False)
    try:
        intermediate = fork(leave, keep)
        if signal.getsignal(signal.SIGCHLD) != signal.SIG_IGN:
            os.waitpid(intermediate, 0)
    finally:
        set_subreaper(bool(was_subreaper.value))


def spawn(
    argv: list[str], cwd: Path | str, env: dict[str, str] | None = None, stdin: int | None = None
) -> subprocess.Popen[bytes]:
    """Start a program in its own session, with pipes for its stdout and stderr."""
    return subprocess.Popen(
        argv,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL if stdin is None else stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def fork_call(work: Callable[[], Any]) -> tuple[int, int]:
    """Start `work` in a child. Returns the child's pid, and a pipe for `read_reply`."""
    reply, writer = os.pipe()

    def answer() -> None:
        try:
            outcome = {"value": work()}
        except Exception as error:
            outcome = {"error": traceback.format_exception_only(type(error), error)[-1].strip()}
        with open(writer, "w") as pipe:
            json.dump(outcome, pipe)

    pid = fork(answer, keep=[writer])
    os.close(writer)
    return pid, reply


def read_reply(reply: int) -> Any:
    """Wait for the value of a `fork_call`, and close its pipe. Raises `ChildFailed` on an error."""
    with open(reply) as pipe:
        outcome = json.loads(pipe.read() or '{"error": "its process crashed"}')
    if "error" in outcome:
        raise ChildFailed(outcome["error"])
    return outcome["value"]


def readable(descriptors: Iterable[int], wait: float) -> list[int]:
    """Return the descriptors that are readable, waiting up to `wait` seconds for the first.

    This uses `poll`, since `select` cannot take a descriptor over 1023.
    """
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(wait * 1000)]


def call_in_child(
    work: Callable[[], Any], limit: float, check_cancelled: Callable[[], None] | None = None
) -> Any:
    """Return the value of `work`, run in a child since it may crash or hang, as a GPU driver may.

    Raises `ChildFailed` if it fails or takes over `limit` seconds. `check_cancelled` is called
    regularly, and may raise to end the wait.
    """
    pid, reply = fork_call(work)
    deadline = time.monotonic() + limit
    try:
        while not readable([reply], min(limit, _CANCEL_CHECK_INTERVAL)):
            if check_cancelled:
                check_cancelled()
            if time.monotonic() >= deadline:
                raise ChildFailed(f"no answer within {limit:g} s")
    except Exception:
        # Do not wait for the child: a process that is stuck in the kernel outlasts even SIGKILL.
        send_signal([pid], signal.SIGKILL)
        os.close(reply)
        raise
    return read_reply(reply)


def set_subreaper(wanted: bool = True) -> None:
    """Adopt orphans, so that no descendant can leave this process's tree, even by daemonising."""
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, int(wanted), 0, 0, 0)


def end_with_parent() -> None:
    """Have this process sent TERM when its parent ends. Its children do not inherit that."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)


def watch_children() -> int:
    """Return a pipe that turns readable when a child ends, or another handled signal arrives."""
    child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return child_ended


def stat(pid: int) -> list[str] | None:
    """Return the fields of /proc/PID/stat from the state on, or None if the process has gone."""
    try:
        return read_file(f"/proc/{pid}/stat").rpartition(b")")[2].decode().split()
    except OSError:
        return None


def parent(pid: int) -> int:
    """Return the pid of a process's parent, or 0 if the process has gone."""
    fields = stat(pid)
    return int(fields[1]) if fields else 0


def has_ended(pid: int) -> bool:
    """Return whether the process has exited, even if it has yet to be reaped."""
    fields = stat(pid)
    return not fields or fields[0] in "ZX"


def identity(pid: int) -> str | None:
    """Return a token that tells a process from a later one with its pid, even after a reboot."""
    fields = stat(pid)
    return boot_id() + fields[19] if fields else None


def moment() -> str:
    """Return a token for the present, in the form of `identity`. It costs no look into /proc."""
    ticks = time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS_PER_SECOND
    return f"{boot_id()}{math.ceil(ticks)}"


def has_had_pid_since(pid: int, moment: str) -> bool:
    """Return whether the process that had this pid at that moment still has it."""
    fields = stat(pid)
    ticks = moment.removeprefix(boot_id())
    return bool(fields and moment.startswith(boot_id()) and int(fields[19]) <= int(ticks))


def is_running(pid: int, token: str) -> bool:
    """Return whether the process whose `identity` was `token` still runs."""
    fields = stat(pid)
    return bool(fields and fields[0] != "Z" and boot_id() + fields[19] == token)


def start_time(pid: int) -> tuple[float, int]:
    """Return a key that sorts processes by age, oldest first. One that has gone comes last."""
    fields = stat(pid)
    return (int(fields[19]) if fields else float("inf")), pid


def status(pid: int, field: str) -> list[str]:
    """Return the values on one line of /proc/PID/status, or [] if the process has gone."""
    with contextlib.suppress(OSError):
        for line in read_file(f"/proc/{pid}/status").decode(errors="replace").splitlines():
            if line.startswith(f"{field}:"):
                return line.split()[1:]
    return []


def catches_signal(pid: int, number: int) -> bool:
    """Return whether the process has a handler for the signal."""
    return _is_in_mask(pid, "SigCgt", number)


def ignores_signal(pid: int, number: int) -> bool:
    """Return whether the process has set the signal to SIG_IGN."""
    return _is_in_mask(pid, "SigIgn", number)


def dies_of_signal(pid: int, number: int) -> bool:
    """Return whether the process neither catches nor ignores the signal.

    Blocking it does not count, since a shell blocks all signals for a moment as it runs a command.
    """
    return not (catches_signal(pid, number) or ignores_signal(pid, number))


def _is_in_mask(pid: int, field: str, number: int) -> bool:
    return any(int(mask, 16) >> (number - 1) & 1 for mask in status(pid, field))


@functools.cache
def boot_id() -> str:
    """Return the kernel's random id for this boot."""
    return read_file("/proc/sys/kernel/random/boot_id").decode()


def descendants(ancestor: int) -> list[int]:
    """Return the pids of all processes below `ancestor`, parents before their children."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := stat(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def name(pid: int) -> str | None:
    """Return a process's command name, or None if the process has gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return None


def is_container_shim(pid: int) -> bool:
    """Return whether the process is the parent of a container's init.

    Such a shim has the container's id among its arguments.
    """
    return name(pid) in ("conmon", "containerd-shim")


class SignalCounts(NamedTuple):
    """How many processes a signal reached, and how many this user may not signal."""

    reached: int
    refused: int


def send_signal(pids: Iterable[int], number: int) -> SignalCounts:
    """Signal each process, skipping those that have gone. A negative pid is a process group."""
    reached = refused = 0
    for pid in pids:
        try:
            os.kill(pid, number)
            reached += 1
        except PermissionError:
            refused += 1
        except ProcessLookupError:
            pass
    return SignalCounts(reached, refused)


def reap_all_but(child: int) -> None:
    """Reap children that have exited, but stop at `child`, whose exit status the caller needs."""
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid == child:
                return
            os.waitpid(ended.si_pid, 0)


def has_children() -> bool:
    """Return whether any child is still running.

    This reaps the children that have exited, so the caller must need none of their exit codes.
    """
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_descendants(timeout: float = 10) -> None:
    """Kill and reap every process below this one, trying for up to `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while has_children() and time.monotonic() < deadline:
        kill_all(descendants(os.getpid()))
        time.sleep(0.005)


@functools.cache
def max_tasks() -> int:
    """Return the most processes and threads that one job may have."""
    limits = [int(read_file(f"/proc/sys/kernel/{name}")) for name in ("pid_max", "threads-max")]
    account_limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if os.geteuid() and account_limit != resource.RLIM_INFINITY:
        limits.append(account_limit)
    return int(min(limits) * MAX_TASKS_FRACTION)


def count_tasks() -> int:
    """Return the number of processes and threads on the whole machine."""
    return int(read_file("/proc/loadavg").split()[3].partition(b"/")[2])


def kill_all(pids: Collection[int]) -> SignalCounts:
    """Send KILL to the processes and to their groups, which catches children being forked."""
    groups = {int(fields[2]) for fields in map(stat, pids) if fields} - {os.getpgrp()}
    counts = send_signal(pids, signal.SIGKILL)
    send_signal((-group for group in groups if group > 1), signal.SIGKILL)
    return counts


class _OomCount:
    """The machine's count of OOM kills, as this process last read it."""

    read_at = -math.inf
    kills = 0


def oom_kills(max_age: float = 0) -> int:
    """Return how many processes the kernel had OOM-killed, at most `max_age` seconds ago."""
    if (now := time.monotonic()) >= _OomCount.read_at + max_age:
        rest = read_file("/proc/vmstat").partition(b"\noom_kill ")[2]
        _OomCount.read_at, _OomCount.kills = now, int(rest.partition(b"\n")[0] or 0)
    return _OomCount.kills
