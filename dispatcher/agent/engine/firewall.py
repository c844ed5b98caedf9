"""Lets only a gang's own workers get an answer from one of its ranks, over TCP or UDP.

A rank shares the worker's network, and its processes are known by a group that only it has. The
rules drop its answers to connections from anywhere else, and so touch no other program's ports.
They also keep a container from the TCP ports on the worker's loopback, which others cannot reach.

iptables knows the owner only of packets that go out, so a stranger's datagram still arrives.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence

from ..base.attempt_dir import AttemptDir
from . import host_tools
from .docker import Docker
from .engines import COMMAND_TIMEOUT, EngineError, error_summary

_RECORD = "firewall.json"
_PATH = "/usr/sbin:/sbin:/usr/bin:/bin"
_HELPER_OPTIONS = "--cap-add=NET_ADMIN", "--cap-add=NET_RAW", "--tmpfs=/run"
_FILTERED = "-p tcp --tcp-flags SYN SYN", "-p udp -m conntrack --ctdir REPLY"
"""The packets that open or accept a connection, and the datagrams of a flow that another began."""


def install(attempt_dir: AttemptDir, group: int, peers: Sequence[str], engine: str | None) -> None:
    """Shut all but `peers` out of the group's ports. Raises `EngineError` if that cannot be done.

    `engine` runs all the rank's steps. An agent that is not root has Docker set the rules.
    """
    if os.geteuid() and engine != "docker":
        raise EngineError("its worker's agent is not root, and it does not run under Docker")
    chain = f"dispatcher-{os.urandom(6).hex()}"
    making, removing = ["set -e"], []
    for is_v6 in (False, True) if os.path.exists("/proc/net/if_inet6") else (False,):
        tables = _command("ip6tables" if is_v6 else "iptables")
        own_peers = [each for each in peers if (":" in each) == is_v6]
        loopback = None
        if engine in ("docker", "podman"):
            loopback = "::1" if is_v6 else "127.0.0.0/8"
        making.append(f"{tables} -N {chain}")
        making += [f"{tables} -A {chain} {rule}" for rule in _rules(group, own_peers, loopback)]
        for packets in _FILTERED:
            making.append(f"{tables} -I OUTPUT {packets} -j {chain}")
            removing.append(f"{tables} -D OUTPUT {packets} -j {chain}")
        removing += [f"{tables} -F {chain}", f"{tables} -X {chain}"]
    attempt_dir.try_write(_RECORD, "\n".join(removing))
    _run(making)


def _rules(group: int, peers: Sequence[str], loopback: str | None) -> Iterator[str]:
    """Yield the rules for the packets in `_FILTERED`.

    With `loopback`, the rank also cannot connect there to the worker's other programs. UDP stays
    open there, since a worker's resolver is often on it.
    """
    own, accepting = f"-m owner --gid-owner {group} --suppl-groups", "-p tcp --tcp-flags ACK ACK"
    for answer in accepting, "-p udp":
        for allowed in "-o lo", *(f"-d {shlex.quote(each)}" for each in peers):
            yield f"{answer} {own} {allowed} -j RETURN"
        yield f"{answer} {own} -j DROP"
    if loopback:
        yield f"-d {loopback} {own} -j CONNMARK --set-mark {group}"
        yield f"{accepting} -m connmark --mark {group} -j DROP"


def remove(attempt_dir: AttemptDir) -> None:
    """Remove whatever rules the attempt has set."""
    if script := attempt_dir.read(_RECORD):
        with contextlib.suppress(EngineError):  # A reboot has removed them already.
            _run([script])
        os.unlink(attempt_dir.file(_RECORD))


def _command(name: str) -> str:
    """Return how to call iptables without the links in /etc, which a helper container lacks."""
    if not (found := shutil.which(name, path=_PATH)):
        raise EngineError(f"its worker has no {name}")
    program = os.path.realpath(found)
    return shlex.join([program, name, "-w"] if program.endswith("-multi") else [program, "-w"])


def _run(lines: list[str]) -> None:
    argv = ["sh", "-c", "\n".join(lines)]
    if os.geteuid():
        host_tools.run_trusted(Docker, argv, _HELPER_OPTIONS, network="host")
        return
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineError(str(error)) from None
    if done.returncode:
        raise EngineError(error_summary(done.stderr))
