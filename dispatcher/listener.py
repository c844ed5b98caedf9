"""The daemon's socket, its TLS, and the files by which clients on this machine find it."""

import contextlib
import os
import secrets
import socket
import ssl
from collections.abc import AsyncIterator

from aiohttp import web

from dispatcher.config import Address, Config
from dispatcher.node import Node
from dispatcher.statedir import CERTIFICATE_FILE, TOKEN_FILE, URL_FILE, write_file
from dispatcher.web.app import make_app
from dispatcher.web.tokens import Tokens

REQUEST_GRACE = 0.5
"""At shutdown. Clients that follow logs or wait for jobs resume by themselves."""

LONGEST_URL = 2**15
"""Room for a full page of ids. Past it aiohttp itself answers, and not with a problem document."""

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listener:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._tokens = Tokens()
        self.url = ""
        self.refresh()

    def refresh(self) -> None:
        """Takes up the config's tokens and certificate, and the admin's token file."""
        config = self._node.config
        token = config.state_dir / TOKEN_FILE
        if not token.exists() or not token.read_bytes().strip():
            write_file(token, f"{secrets.token_hex(24)}\n".encode())
        self._tokens.replace(config.tokens, token.read_text("utf-8-sig", "replace").strip())
        if config.tls:
            write_file(config.state_dir / CERTIFICATE_FILE, config.tls.certificate.encode())
        else:
            (config.state_dir / CERTIFICATE_FILE).unlink(missing_ok=True)

    def publish(self) -> None:
        write_file(self._node.config.state_dir / URL_FILE, f"{self.url}\n".encode())

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        config = self._node.config
        runner = web.AppRunner(
            make_app(self._node, self._tokens),
            access_log=None,
            max_line_size=LONGEST_URL,
            handler_cancellation=True,
            shutdown_timeout=REQUEST_GRACE,
        )
        await runner.setup()
        try:
            await self._start(runner)
            host, port = runner.addresses[0][:2]
            self.url = _url(config, Address(_LOOPBACK_OF.get(host, host), port))
            named = socket.gethostname() if host in _LOOPBACK_OF else host
            self._node.url = _url(config, config.advertise or Address(named, port))
            yield
        finally:
            (config.state_dir / URL_FILE).unlink(missing_ok=True)
            await runner.cleanup()

    async def _start(self, runner: web.AppRunner) -> None:
        tls, (host, port) = self._node.config.tls, self._node.config.listen
        if tls:
            tls.context.sni_callback = self._use_latest_certificate
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls.context if tls else None).start()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise OSError(f"cannot listen on {host}:{port}: {why}; change listen") from None

    def _use_latest_certificate(
        self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object
    ) -> None:
        """OpenSSL calls this at each handshake, whether or not the client sends a name."""
        if tls := self._node.config.tls:
            connection.context = tls.context


def _url(config: Config, address: Address) -> str:
    host = f"[{address.host}]" if ":" in address.host else address.host
    return f"{'https' if config.tls else 'http'}://{host}:{address.port}"
