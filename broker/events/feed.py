"""The event feed: every change, in order and without gaps."""

import time
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from sqlalchemy import select
from typing_extensions import TypedDict

from broker.auth import visibility
from broker.errors import Problem
from broker.events.types import EventType
from broker.model import Principal
from broker.runtime import queries
from broker.runtime.queries import Time
from broker.runtime.runtime import Runtime
from broker.store.tables import Event, Head
from broker.store.transaction import Snapshot


class EventView(TypedDict):
    id: Annotated[str, Field(description="Random, so it never repeats after a restore.")]
    revision: Annotated[int, Field(examples=[42])]
    type: EventType
    timestamp: Time
    actor: Annotated[str | None, Field(description="The operator, or null for the broker.")]
    data: Annotated[dict[str, Any], Field(examples=[{"project": "acme-prod", "name": "web-1"}])]


class EventFilter(queries.Request):
    types: tuple[EventType, ...] = ()
    """Repeatable."""
    source: tuple[queries.Text, ...] = ()
    """Repeatable."""


class FeedRequest(EventFilter):
    after: queries.Revision | None = None
    """The `revision` of the last answer. Without it, the oldest event kept comes first."""
    wait: float = Field(0, ge=0, le=3600)
    """The seconds to hold the request while there is no event."""
    limit: int = Field(1000, ge=1, le=1000)


class Stored(NamedTuple):
    revision: int
    id: str
    body: bytes


class Batch(NamedTuple):
    # Where to read on from. It passes the events that the filter left out.
    revision: int
    events: list[Stored]


async def feed(runtime: Runtime, who: Principal, request: FeedRequest) -> Batch:
    visibility.sources(runtime.settings, who, request.source)
    deadline = time.monotonic() + request.wait
    after = request.after
    while True:
        batch = await runtime.read(read, who, request, after, request.limit)
        after, remaining = batch.revision, deadline - time.monotonic()
        if batch.events or remaining <= 0 or runtime.stopping:
            return batch
        await runtime.pass_revision(after, remaining)


def read(db: Snapshot, who: Principal, wanted: EventFilter, after: int | None, limit: int) -> Batch:
    after, newest = require_history(db, after, "List again, and follow from the list's revision.")
    query = select(Event.revision, Event.id, Event.body).where(
        Event.revision > after, queries.seen_by(who, Event.project)
    )
    if wanted.types:
        query = query.where(Event.type.in_(wanted.types))
    if wanted.source:
        query = query.where(Event.source.in_(wanted.source))
    found = [
        Stored(*row) for row in db.session.execute(query.order_by(Event.revision).limit(limit))
    ]
    return Batch(found[-1].revision if len(found) == limit else newest, found)


def require_history(db: Snapshot, after: int | None, fix: str) -> tuple[int, int]:
    """Returns `after`, or for None the start of the history, and the newest revision."""
    oldest, newest = db.session.execute(select(Head.pruned_revision, Head.revision)).one()
    after = oldest if after is None else after
    if not oldest <= after <= newest:
        raise Problem(
            410,
            "history_gone",
            f"The history runs from after {oldest} to {newest}, so it can't go on from {after}. "
            + fix,
            oldest=oldest,
            revision=newest,
        )
    return after, newest
