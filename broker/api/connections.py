"""Bounds what connections can cost: their number, a request's head, and time spent on slow peers.

An idle connection is kept for longer than a load balancer keeps it. That is safe because a full
broker refuses nobody: it drops the oldest connection of whoever has the most.
"""

import asyncio
import resource
from collections import defaultdict
from itertools import islice
from typing import Any

import httptools
from starlette.types import Receive
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from broker.api import problems
from broker.errors import Problem

MAX_CONNECTIONS = 12_000
# Of those, the ones that have not shown a valid token yet.
MAX_STRANGERS = 2000
MAX_HEAD_BYTES = 32 * 2**10
MAX_HEADERS = 100
# For a whole request, from the connection's start or the request's first byte.
REQUEST_SECONDS = 10
# For the body, once the token is found good.
BODY_SECONDS = 60
# For a peer that reads none of its answer.
STALL_SECONDS = 30
# Google's load balancer reuses a connection that has been idle for up to 600 s.
IDLE_SECONDS = 620

STRANGER = ""
_PARSED_AT_ONCE = 4096


class Connections:
    """The open connections of each caller, the least recently used first."""

    def __init__(self) -> None:
        self._by_caller: defaultdict[str, dict[Connection, None]] = defaultdict(dict)
        self._count = 0
        # The database, Compute and webhooks need files too.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = min(MAX_CONNECTIONS, files * 3 // 4)

    def admit(self, connection: Connection) -> None:
        strangers = self._by_caller[STRANGER]
        if len(strangers) >= MAX_STRANGERS:
            # One whose request is in hand may be about to show a good token.
            older = list(islice(strangers, MAX_STRANGERS // 2))
            next((each for each in older if not each.is_being_answered), older[0]).drop()
        elif self._count >= self._most:
            most = max(self._by_caller.values(), key=len)
            next(iter(most)).drop()
        strangers[connection] = None
        self._count += 1

    def move(self, connection: Connection, caller: str) -> None:
        if connection in self._by_caller[connection.caller]:
            del self._by_caller[connection.caller][connection]
            self._by_caller[caller][connection] = None
        connection.caller = caller

    def forget(self, connection: Connection) -> None:
        if connection in self._by_caller[connection.caller]:
            del self._by_caller[connection.caller][connection]
            self._count -= 1


class _Stop(Exception):
    """Raised in one of the parser's callbacks, to have it go no further."""


class Connection(HttpToolsProtocol):
    """A request finds its connection in its ASGI state, as `connection`."""

    def __init__(self, connections: Connections, **uvicorn_arguments: Any) -> None:
        super().__init__(app_state={"connection": self}, **uvicorn_arguments)
        # The last one to show a valid token here.
        self.caller = STRANGER
        self.is_open = True
        # Sets up the transport, which for TLS takes a handshake.
        self.opening: asyncio.Task[None] | None = None
        self._connections = connections
        self._is_listening = True
        self._is_mid_request = False
        self._head_bytes = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._stall: asyncio.TimerHandle | None = None
        connections.admit(self)
        self._allow(REQUEST_SECONDS)

    @property
    def is_being_answered(self) -> bool:
        return bool(self.cycle) and not self.cycle.response_complete

    def claim(self, caller: str) -> None:
        self._connections.move(self, caller)
        if self._is_mid_request and self._is_listening:
            self._allow(BODY_SECONDS)

    def drop(self) -> None:
        self._release()
        if self.transport:
            self.transport.abort()
        elif self.opening:
            self.opening.cancel()

    async def hang_up(self, receive: Receive) -> None:
        """For a request that leaves its answer unfinished."""
        self.drop()
        while (await receive())["type"] != "http.disconnect":
            pass

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if not self.is_open:  # it was dropped while it opened
            self.drop()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._release()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall = self.loop.call_later(STALL_SECONDS, self.drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall:
            self._stall.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        # In pieces, since the parser keeps an unfinished header to itself, however long.
        for start in range(0, len(data), _PARSED_AT_ONCE):
            if not self._is_listening:
                return
            piece = data[start : start + _PARSED_AT_ONCE]
            self._head_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade:
                pass  # it is answered as HTTP/1.1
            except httptools.HttpParserError:
                self._refuse(Problem(400, "bad_request", "The request is not valid HTTP."))
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse_head()

    def on_message_begin(self) -> None:
        if self.is_being_answered:
            # Pipelined requests would pile up. HTTP has the client send them again.
            self._is_listening = self.cycle.keep_alive = False
            raise _Stop
        self._unset_keepalive_if_required()
        super().on_message_begin()
        self._is_mid_request = True
        if self.cycle:
            self._allow(REQUEST_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            self._refuse_head()
            raise _Stop
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._connections.move(self, self.caller)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_mid_request = False
        self._allow(None)
        super().on_message_complete()

    def _refuse_head(self) -> None:
        detail = f"A request's URL and headers are at most 32 KiB, in {MAX_HEADERS} headers."
        self._refuse(Problem(431, "headers_too_large", detail))

    def _refuse(self, problem: Problem) -> None:
        if not self._is_listening:
            return
        self._is_listening = False
        if not (self.is_being_answered and self.cycle.response_started):
            answer = problems.respond(problem)
            headers = [*answer.raw_headers, (b"connection", b"close")]
            head = b"".join(b"%s: %s\r\n" % header for header in headers)
            self.transport.write(STATUS_LINE[problem.status] + head + b"\r\n" + answer.body)
        self.transport.close()

    def _allow(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(seconds, self.drop) if seconds else None

    def _release(self) -> None:
        self.is_open = self._is_listening = False
        self._connections.forget(self)
        self.connections.discard(self)  # those that uvicorn waits for as it stops
        self._allow(None)
        self._unset_keepalive_if_required()
        if self._stall:
            self._stall.cancel()
