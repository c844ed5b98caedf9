"""Keeps a connection to one worker's agent, and reconnects whenever it breaks."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import asyncssh
import structlog
import tenacity

from dispatcher.core import events
from dispatcher.core.effects import AgentCommand, Connect
from dispatcher.fleet import allocations, shells, ssh, streams, tunnels
from dispatcher.fleet.agent_session import AgentSession
from dispatcher.fleet.boot import launch_secret
from dispatcher.fleet.services import Services
from dispatcher.fleet.streams import LinkError, Stream
from dispatcher.store.errors import StoreError
from dispatcher.store.work import Work
from drivers.contract import AllocationEndpoint, ProcessEndpoint, SocketEndpoint, SshEndpoint

log = structlog.get_logger()

HANDSHAKE_INTERVAL = 0.002
"""The least seconds between the starts of two connections, over all links."""
PING_INTERVAL = 15.0

MAX_RETRY_WAIT = 3.0
"""The longest wait between reconnections. It is short, since a worker that has booted is billed
while it waits for us."""
MAX_ALLOCATION_RETRY_WAIT = 30.0
"""The same for an allocation, where each try is a request to a scheduler that others share."""


class Link:
    """The lasting connection to one worker, which has a new `AgentSession` after each reconnect."""

    def __init__(self, target: Connect, services: Services, handshake_lock: asyncio.Lock) -> None:
        self._handshake_lock = handshake_lock
        self._target = target
        self._services = services
        self._host_key = target.host_key
        self._session: AgentSession | None = None

    def send(self, command: AgentCommand, work: Work | None) -> None:
        """Pass a command to the current session, or drop it if the link is down."""
        if self._session:
            self._session.send(command, work)

    async def maintain(self) -> None:
        """Connect, and reconnect with backoff, until cancelled or the boot script has failed."""
        wait = tenacity.wait_random_exponential(multiplier=0.1, max=MAX_RETRY_WAIT)
        if isinstance(self._target.endpoint, AllocationEndpoint):
            wait = tenacity.wait_random_exponential(multiplier=1, max=MAX_ALLOCATION_RETRY_WAIT)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(LinkError),
            wait=wait,
            reraise=True,
        )
        try:
            await retrying(self._connect_once)
        except ssh.BootScriptFailed as failure:
            self._services.tell(events.BootFailed(self._target.worker, str(failure)))

    @asynccontextmanager
    async def shell(
        self, attempt: str | None, request: shells.Request
    ) -> AsyncIterator[shells.Shell]:
        """Run a user's command in that attempt, or with None on the worker itself.

        The command has a connection of its own.
        """
        endpoint = self._target.endpoint
        if isinstance(endpoint, SshEndpoint) and not attempt:
            login = self._login(endpoint)
            try:
                host_key = await self._proved_host_key(login)
            except ssh.BootScriptFailed as failure:
                # Use the key without pinning it: a pinned key would make the boot count as good.
                host_key = failure.host_key
            async with shells.over_ssh(login, host_key, request) as shell:
                yield shell
        else:
            # SIGTERM lets a local agent kill the command before it exits.
            async with await self._open(signal.SIGTERM) as stream:
                yield shells.AgentShell(stream, self._services.identity, attempt, request)

    @asynccontextmanager
    async def tunnel(self, op: str, **fields: object) -> AsyncIterator[tunnels.Tunnel]:
        """Open an `attach` or `forward` connection of its own to the agent."""
        async with await self._open(signal.SIGTERM) as stream:
            yield tunnels.Tunnel(stream, self._services.identity, op, **fields)

    async def _connect_once(self) -> None:
        worker = self._target.worker
        # Handshakes use much CPU, so links start them one at a time. The sleep takes longer when
        # the event loop is busy, which spaces them out further.
        async with self._handshake_lock:
            await asyncio.sleep(HANDSHAKE_INTERVAL)
        try:
            async with await self._open() as stream:
                self._session = AgentSession(worker, self._target.pool, stream, self._services)
                await self._session.run(min(PING_INTERVAL, self._target.orphan_timeout / 4))
        except ssh.BootScriptFailed:
            raise
        except Exception as error:
            if not isinstance(error, LinkError | OSError | StoreError | asyncssh.KeyImportError):
                log.exception("link failed", worker=worker)
            self._session = None
            self._services.tell(events.LinkDown(worker, str(error) or type(error).__name__))
            raise LinkError from error

    async def _open(self, stop_signal: int = signal.SIGKILL) -> AbstractAsyncContextManager[Stream]:
        """Return a stream to the agent, to be entered. `stop_signal` ends a local agent process."""
        match endpoint := self._target.endpoint:
            case ProcessEndpoint():
                return streams.open_process(endpoint, stop_signal)
            case SocketEndpoint():
                return streams.open_socket(endpoint)
            case AllocationEndpoint(login=host):
                return allocations.open_allocation(endpoint, self._login(host) if host else None)
            case SshEndpoint():
                login = self._login(endpoint)
                return ssh.open_ssh(login, await self._proved_host_key(login))

    def _login(self, endpoint: SshEndpoint) -> ssh.Login:
        boot = self._target.offer.boot
        if endpoint.key_file:
            key = asyncssh.read_private_key(endpoint.key_file)
        else:
            key = asyncssh.import_private_key(self._services.identity.ssh_key)
        return ssh.Login(endpoint, endpoint.user or (boot.ssh_user if boot else "root"), key)

    async def _proved_host_key(self, login: ssh.Login) -> str:
        """Return the pinned host key. If there is none, prove the host and commit its key first."""
        if known := login.endpoint.host_key or self._host_key:
            return known
        secret = launch_secret(self._services.identity, self._target.launch)
        host_key = await ssh.prove_host(login, secret)
        await self._services.ask(events.HostKeyProved(self._target.worker, host_key))
        self._host_key = host_key
        return host_key
