"""Listens and speaks HTTP, with or without TLS."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from broker.api import connections
from broker.config import Settings
from broker.errors import CannotStart

# How long a stop waits for the requests under way.
GRACE_SECONDS = 5
ACCEPTED_AT_ONCE = 16


class Server(uvicorn.Server):
    def __init__(
        self, application: ASGIApp, settings: Settings, tls: ssl.SSLContext | None
    ) -> None:
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=connections.IDLE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
            # By default uvicorn believes the forwarded headers of anything on loopback.
            proxy_headers=False,
        )
        super().__init__(config)
        self._application: Any = application  # uvicorn and Starlette type ASGI differently
        self._connections = connections.Connections()
        self.configure(settings, tls)

    def configure(self, settings: Settings, tls: ssl.SSLContext | None) -> None:
        """For the connections and requests to come. Open connections keep their certificate."""
        self.tls = tls
        self._front = self._application
        if proxies := [str(network) for network in settings.trusted_proxies]:
            self._front = ProxyHeadersMiddleware(self._application, proxies)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._front(scope, receive, send)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """It accepts by itself, so that a connection counts even before its TLS handshake."""
        await super().startup([])
        for listener in sockets or ():
            listener.setblocking(False)
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            asyncio.get_running_loop().remove_reader(listener)
        await super().shutdown(sockets)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(ACCEPTED_AT_ONCE):
            try:
                peer, _ = listener.accept()
            except OSError:  # nobody else is waiting, or the peer has left
                return
            connection = connections.Connection(
                self._connections, config=self.config, server_state=self.server_state
            )
            # At once, since a task that is cancelled before it starts would leave the socket open.
            connection.opening = asyncio.create_task(self._open(connection, peer), eager_start=True)

    async def _open(self, connection: connections.Connection, peer: socket.socket) -> None:
        try:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await connection.loop.connect_accepted_socket(lambda: connection, peer, ssl=self.tls)
        except OSError:  # the handshake failed
            connection.drop()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # open waits must be answered first, so the service does the stopping


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    cert, key = settings.tls_cert, settings.tls_key
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise CannotStart("TLS needs both of the settings tls_cert and tls_key; only one is set.")
    for name, file in (("tls_cert", cert), ("tls_key", key)):
        try:
            file.open().close()
        except OSError as error:
            raise CannotStart(f"Setting {name}: can't read {file}: {error.strerror}.") from None

    def refuse_passphrase() -> NoReturn:
        raise CannotStart(
            f"Setting tls_key: {key} needs a passphrase. Save it without one, by `openssl pkey`."
        )

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, refuse_passphrase)
    except ssl.SSLError as error:
        cause = error.reason.lower().replace("_", " ") if error.reason else "not PEM, or swapped"
        raise CannotStart(
            f"Can't use {cert} and {key} for TLS ({cause}). tls_cert must hold the certificate "
            "and then its chain, and tls_key that certificate's private key, both as PEM."
        ) from None
    return context


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=4096)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise CannotStart(
            f"Can't listen on {settings.host}:{settings.port}: {cause}. "
            "Change the setting `port` or `host`, or stop what is using it."
        ) from None


def url_of(settings: Settings, listener: socket.socket) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{'https' if settings.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"
