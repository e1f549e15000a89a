"""Serves the Compute API, the metadata servers and the control API on one port, from a thread."""

import socket
import threading
from typing import Any, Self

import uvicorn
import uvloop
from starlette.requests import Request
from starlette.routing import Mount, Router
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from broker.emulator import control_api, guest, reads, replies, writes
from broker.emulator.cloud import Cloud
from broker.emulator.errors import Refusal
from broker.emulator.gate import ABORT, Gate
from broker.emulator.identity import Signer
from broker.emulator.settings import Settings


class Emulator:
    """Takes the fields of `Settings`. Port 0 means any that is free."""

    def __init__(self, port: int = 0, host: str = "127.0.0.1", **settings: Any) -> None:
        self.host, self.port = host, port
        self._gate = Gate(Cloud(Settings(**settings)))

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Raises OSError if the port is taken. Calls are accepted from the moment it returns."""
        listener = socket.create_server((self.host, self.port), backlog=2048)
        self.port = listener.getsockname()[1]
        config = uvicorn.Config(
            _create_app(self._gate),
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=3600,
        )
        self._server = _Server(config, self._gate)
        self._thread = threading.Thread(
            target=uvloop.run, args=[self._server.serve([listener])], name="emulator", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join()


def _create_app(gate: Gate) -> Router:
    signer = Signer()
    routes = [
        *reads.routes(gate),
        *guest.routes(gate, signer),
        *writes.routes(gate),
        *signer.routes(),
        Mount("/control", control_api.create_app(gate, signer)),
    ]
    return Router(routes, redirect_slashes=False, default=_not_emulated)


async def _not_emulated(scope: Scope, receive: Receive, send: Send) -> None:
    message = f"The emulator has no route for {Request(scope).method} {scope['path']}"
    response = replies.refuse(Refusal(404, "notFound", message))
    await response(scope, receive, send)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, gate: Gate) -> None:
        super().__init__(config)
        self._gate = gate

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gate.clear_faults()  # or a hung call would hold the server open
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


class _Protocol(HttpToolsProtocol):
    """Adds the two things that ASGI can't do: cutting a connection, and answering CONNECT."""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[ABORT] = self.transport.abort  # type: ignore[literal-required]

    def data_received(self, data: bytes | memoryview) -> None:
        # As a client's HTTPS_PROXY, the emulator makes its calls to Google fail at once.
        if self.cycle is None and data[:8] == b"CONNECT ":
            self.transport.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            self.transport.close()
        else:
            super().data_received(data)
