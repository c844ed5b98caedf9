"""Reaches a worker over SSH: verifies its identity, copies the agent to it, and runs the agent."""

import asyncio
import contextlib
import hmac
import shlex
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import asyncssh

from dispatcher.fleet.boot import AGENT_HOME, BOOT_RECORD
from dispatcher.fleet.bundle import agent_bundle
from dispatcher.fleet.streams import LinkError, Stream
from drivers.contract import SshEndpoint

CONNECT_TIMEOUT = 20.0
COMMAND_TIMEOUT = 60.0

_MAX_OUTPUT_BYTES = 2**16
_CHUNK_BYTES = 2**18
_MIN_UPLOAD_RATE = 2**18
"""The slowest upload that a command's timeout allows for, in bytes a second."""
_Process = asyncssh.SSHClientProcess[bytes]


class BootScriptFailed(Exception):
    """The instance has proved that it is ours, but its boot script failed."""

    def __init__(self, message: str, host_key: str) -> None:
        super().__init__(message)
        self.host_key = host_key


@dataclass(frozen=True, slots=True)
class Login:
    """Where to connect over SSH, as which user, and with which private key."""

    endpoint: SshEndpoint
    user: str
    key: asyncssh.SSHKey


async def prove_host(login: Login, secret: str) -> str:
    """Return the host's key if the host knows the secret that was placed at its launch.

    The host is told nothing until then. A machine in the middle cannot fetch the secret from the
    real one, because our signature is valid for one SSH session only.

    Raises `BootScriptFailed` if the host is ours but its boot failed, and otherwise `LinkError`.
    """
    async with connect(login, host_key=None) as connection:
        status, record = await run(connection, f"cat {BOOT_RECORD}")
        key = connection.get_server_host_key()
    if status:
        raise LinkError("its boot script has not finished")
    host_secret, script_status, output = [*record.split(b"\n", 2), b"", b""][:3]
    if key is None or not hmac.compare_digest(host_secret, secret.encode()):
        raise LinkError(f"the host at {login.endpoint.host} does not know its launch's secret")
    host_key = key.export_public_key().decode().strip()
    if script_status != b"0":
        raise BootScriptFailed(
            f"boot_script exited with {as_one_line(script_status)}: {as_one_line(output)}", host_key
        )
    return host_key


@contextlib.asynccontextmanager
async def open_ssh(login: Login, host_key: str) -> AsyncIterator[Stream]:
    """Start the agent on the host and yield its stream, first copying it if the host lacks it."""
    bundle = agent_bundle()
    home = shlex.quote(
        str(PurePosixPath(login.endpoint.directory or AGENT_HOME)).removeprefix("~/")
    )
    program = f"{home}/{bundle.name}"
    async with connect(login, host_key) as connection:
        missing, _ = await run(connection, f"test -f {program}")
        if missing:
            # The size check keeps a truncated upload from being installed as the agent.
            upload = (
                f"mkdir -p {home} && rm -f {home}/agent-*.pyz && cat >{program}.new && "
                f"test $(wc -c <{program}.new) = {len(bundle.content)} && "
                f"mv {program}.new {program}"
            )
            failed, output = await run(connection, in_sh(f"({upload}) 2>&1"), bundle.content)
            if failed:
                raise LinkError(f"the agent could not be copied: {as_one_line(output)}")
        command = f"exec python3 -I -S {program} {home}"
        async with asyncio.timeout(COMMAND_TIMEOUT):
            agent: _Process = await connection.create_process(command, encoding=None)
        yield Stream(agent.stdout, agent.stdin, agent.stderr)


@contextlib.asynccontextmanager
async def connect(
    login: Login, host_key: str | None
) -> AsyncIterator[asyncssh.SSHClientConnection]:
    """Yield an SSH connection, and turn its failures into `LinkError`.

    With no `host_key`, any key is accepted.
    """
    where = f"SSH to {login.user}@{login.endpoint.host} port {login.endpoint.port}"
    try:
        # asyncssh's connect_timeout can swallow a cancellation, which would hang a shutdown.
        async with asyncio.timeout(CONNECT_TIMEOUT):
            connection = await asyncssh.connect(
                login.endpoint.host,
                login.endpoint.port,
                username=login.user,
                client_keys=[login.key],
                known_hosts=([asyncssh.import_public_key(host_key)], [], []) if host_key else None,
                preferred_auth="publickey",
                # asyncssh's first choice, ChaCha20, takes several Python calls for each packet.
                encryption_algs="^aes256-gcm@openssh.com",
                # Ignore the SSH config, agent and credentials of the daemon's own account.
                config=None,
                agent_path=None,
                gss_host=None,
                x509_trusted_certs=None,
            )
    except asyncssh.HostKeyNotVerifiable:
        raise LinkError(f"{where}: the host key is not the one that was pinned") from None
    except TimeoutError:
        raise LinkError(f"{where}: no answer; check the route and the firewall") from None
    except (OSError, asyncssh.Error) as error:
        raise LinkError(f"{where}: {error}") from None
    try:
        yield connection
    except asyncssh.Error as error:
        raise LinkError(f"{where}: {error}") from None
    finally:
        connection.abort()


async def run(
    connection: asyncssh.SSHClientConnection,
    command: str,
    data: bytes = b"",
    *,
    with_errors: bool = False,
) -> tuple[bool, bytes]:
    """Run a command with `data` as its input, and return whether it failed and its output.

    Raises `LinkError` if the output is over 64 KiB, so that a host cannot fill our memory.
    """
    async with asyncio.timeout(COMMAND_TIMEOUT + len(data) / _MIN_UPLOAD_RATE):
        process: _Process = await connection.create_process(
            command, encoding=None, stderr=asyncssh.STDOUT if with_errors else asyncssh.DEVNULL
        )
        with contextlib.suppress(BrokenPipeError):  # The exit status says why it ended.
            for start in range(0, len(data), _CHUNK_BYTES):
                process.stdin.write(data[start : start + _CHUNK_BYTES])
                await process.stdin.drain()
            process.stdin.write_eof()
        output = b""
        while chunk := await process.stdout.read(_MAX_OUTPUT_BYTES):
            output += chunk
            if len(output) > _MAX_OUTPUT_BYTES:
                raise LinkError(
                    f"an SSH command printed over {_MAX_OUTPUT_BYTES:,} bytes; "
                    "check what the account's login scripts print"
                )
        await process.wait_closed()
    if process.exit_status is None:
        raise LinkError("the connection closed")
    return process.exit_status != 0, output


def in_sh(script: str) -> str:
    """Wrap a script in `sh -c`, since a lab account's login shell may be csh or fish."""
    return f"sh -c {shlex.quote(script)}"


def as_one_line(output: bytes) -> str:
    """Decode a command's output and collapse its white space, for use in a message."""
    return " ".join(output.decode(errors="replace").split())
