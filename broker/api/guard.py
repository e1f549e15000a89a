"""What holds for every request: caps on its body and answer, and headers that keep text inert."""

from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker import model
from broker.api import problems
from broker.api.auth import Authenticator
from broker.api.shares import Share, Visit
from broker.errors import Unavailable
from broker.runtime.turns import Turns

MAX_BODY_BYTES = 8 * 2**20
# Parsed, a body of tiny values takes thirty times its bytes.
MAX_BODY_VALUES = 200_000
# A body or an answer up to this size is too small to need watching.
SMALL_BYTES = 64 * 2**10

_HEADERS = {
    b"x-content-type-options": b"nosniff",
    b"cache-control": b"no-store",
}


class Guard:
    def __init__(self, app: ASGIApp, turns: Turns, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self._app = app
        self._turns = turns
        self._shares: defaultdict[str, Share] = defaultdict(Share)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = scope["state"]["connection"]
        # A known caller's new connection must not wait among strangers, and be dropped as one.
        if who := self._authenticator.recognise(Request(scope)):
            connection.claim(who.name)
        caller = connection.caller
        await self._shares[caller].pace(partial(self._turns.give_way, caller))
        if not connection.is_open:
            await connection.hang_up(receive)
            return
        visit = scope["state"]["visit"] = Visit(connection, self._shares)
        try:
            async with AsyncExitStack() as held:
                body, answer = _Body(visit, scope, receive, held), _Answer(visit, scope, send)
                await self._app(scope, body.receive, answer.send)
        except _NoRoom:
            detail = "This token's earlier answers have not been read yet. Try again shortly."
            await problems.respond(Unavailable("answers_unread", detail))(scope, receive, send)


class _Body:
    def __init__(self, visit: Visit, scope: Scope, receive: Receive, held: AsyncExitStack) -> None:
        self._visit = visit
        self._scope = scope
        self._receive = receive
        self._held = held
        self._bytes = self._values = 0
        self._is_large = False

    async def receive(self) -> Message:
        await self._admit(int(dict(self._scope["headers"]).get(b"content-length", 0)))
        message = await self._receive()
        part = message.get("body", b"")
        self._bytes += len(part)
        self._values += sum(map(part.count, (b",", b"[", b"{")))
        await self._admit(self._bytes)
        return message

    async def _admit(self, size: int) -> None:
        if size <= SMALL_BYTES:
            return
        who = self._visit.who
        if not (who and who.scope.includes(model.Scope.SALT)):
            raise HTTPException(413, "The body is over 64 KiB, which needs the scope salt or more")
        if size > MAX_BODY_BYTES or self._values > MAX_BODY_VALUES:
            raise HTTPException(413, "The body is over 8 MiB or 200,000 values; send it in parts")
        if not self._is_large:
            self._is_large = True
            await self._held.enter_async_context(self._visit.share.large_body())


class _NoRoom(Exception):
    """No handler of the application takes this, so it reaches `Guard`."""


class _Answer:
    def __init__(self, visit: Visit, scope: Scope, send: Send) -> None:
        self._visit = visit
        self._changes_nothing = scope["method"] == "GET"
        self._send = send
        self._start: Message | None = None

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        body, share = message.get("body", b""), self._visit.share
        is_large = len(body) > SMALL_BYTES
        if start := self._start:
            if is_large and self._changes_nothing and not share.has_room:
                raise _NoRoom
            self._start, present = None, dict(start["headers"])
            missing = [header for header in _HEADERS.items() if header[0] not in present]
            await self._send({**start, "headers": [*start["headers"], *missing]})
        if not is_large:
            await self._send(message)
            return
        # In pieces, each of which waits for the peer, so that we know how much it has yet to read.
        with share.sending(len(body)):
            for at in range(0, len(body), SMALL_BYTES):
                await self._send(
                    {**message, "body": body[at : at + SMALL_BYTES], "more_body": True}
                )
            await self._send({**message, "body": b""})
