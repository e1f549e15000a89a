"""Sends an answer of any length in bounded memory.

Each part is read from a snapshot of its own, so a slow reader holds no database connection or
thread. If a later part can't be read, the connection is dropped with the answer unfinished, which
every HTTP client reports as an error.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import orjson
import structlog
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from broker.api import auth
from broker.api.shares import Visit
from broker.errors import Problem
from broker.model import Principal
from broker.runtime import queries
from broker.store.transaction import Snapshot

# Gives the part at a position, and the position of the next, or None after the last.
type Render[Position] = Callable[[Snapshot, Position], tuple[bytes, Position | None]]

ITEMS_AT_ONCE = 1000

log = structlog.get_logger()


async def answer(
    request: Request, page: Callable[..., Any], who: Principal, wanted: queries.Paging, field: str
) -> Response:
    """A list as JSON. `page` gives one page of it, with the items in `field` and then `next`."""
    render = partial(_render_list, page=page, who=who, wanted=wanted, field=field)
    return await stream(request, render, _Place(wanted.cursor, 0), "application/json")


async def stream[Position](
    request: Request, render: Render[Position], start: Position, media_type: str
) -> Response:
    read = partial(request.app.state.runtime.read, render)
    part, following = await read(start)
    if following is None:
        return Response(part, media_type=media_type)
    return _InParts(request, read, part, following, media_type)


class _InParts[Position](Response):
    def __init__(
        self,
        request: Request,
        read: Callable[[Position], Awaitable[tuple[bytes, Position | None]]],
        first: bytes,
        following: Position,
        media_type: str,
    ) -> None:
        super().__init__(media_type=media_type)
        del self.headers["content-length"]
        self._request = request
        self._read = read
        self._part = first
        self._following: Position | None = following

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit.of(self._request)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            while self._following is not None and visit.connection.is_open:
                await send({"type": "http.response.body", "body": self._part, "more_body": True})
                self._part = b""
                await auth.still_allowed(self._request)
                async with visit.share.room():
                    if visit.connection.is_open:
                        self._part, self._following = await self._read(self._following)
        except Problem as problem:
            log.warning("answer cut short", path=scope["path"], cause=problem.detail)
        if self._following is None:
            await send({"type": "http.response.body", "body": self._part})
        else:
            await visit.connection.hang_up(receive)


class _Place(NamedTuple):
    cursor: str | None
    sent: int


def _render_list(
    db: Snapshot,
    place: _Place,
    *,
    page: Callable[..., Any],
    who: Principal,
    wanted: queries.Paging,
    field: str,
) -> tuple[bytes, _Place | None]:
    limit = min(ITEMS_AT_ONCE, wanted.limit - place.sent) if wanted.limit else ITEMS_AT_ONCE
    found = page(db, who, wanted.model_copy(update={"cursor": place.cursor, "limit": limit}))
    items, cursor = found.pop(field), found.pop("next")
    sent = place.sent + len(items)
    is_last = cursor is None or sent == wanted.limit or wanted.paged
    opening = orjson.dumps({**found, field: []}).removesuffix(b"]}")
    before = (b"," if items else b"") if place.sent else opening
    after = b'],"next":%b}' % orjson.dumps(cursor) if is_last else b""
    part = b"".join([before, memoryview(orjson.dumps(items))[1:-1], after])
    return part, None if is_last else _Place(cursor, sent)
