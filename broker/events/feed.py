"""The event feed: every change, in order, with none left out."""

import time
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

from pydantic import AfterValidator, Field
from sqlalchemy import ColumnElement, and_, exists, or_, select

from broker.auth import visibility
from broker.errors import Problem
from broker.events.types import FOR_ADMINS, EventType
from broker.model import Principal, Scope
from broker.runtime import queries
from broker.runtime.queries import Time
from broker.runtime.runtime import Runtime
from broker.store import source_names
from broker.store.tables import Event, Head
from broker.store.transaction import Snapshot

_CONCERNS_ALL = Event.type == EventType.DATABASE_RESTORED
_LIST_AGAIN = "List again, and follow from the list's revision."


def _in_utc(time: datetime) -> datetime:
    try:
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("It is out of range") from None


# A time or a date, which is in UTC unless it says otherwise.
Moment = Annotated[datetime, AfterValidator(_in_utc)]


class EventView(TypedDict):
    id: Annotated[str, Field(description="Random, so it never repeats after a restore.")]
    revision: Annotated[int, Field(examples=[42])]
    type: EventType
    timestamp: Time
    actor: Annotated[str | None, Field(description="The operator, or null for the broker.")]
    note: NotRequired[Annotated[str | None, Field(description="What the operator wrote.")]]
    data: Annotated[dict[str, Any], Field(examples=[{"project": "acme-prod", "name": "web-1"}])]


class EventFilter(queries.Request):
    types: tuple[EventType, ...] = ()
    """Repeatable."""
    source: tuple[queries.Text, ...] = ()
    """Repeatable. It includes the events from before a source was renamed."""
    name: queries.Name | None = None
    """A VM's name. Deleted VMs are found too."""
    minion_id: queries.MinionId | None = None
    instance_id: queries.InstanceId | None = None
    actor: queries.Text | None = None
    """A token's name, or an e-mail address."""
    since: Moment | None = None
    """At this time or later."""
    until: Moment | None = None
    """Before this time."""

    def matches(self, db: Snapshot, who: Principal) -> ColumnElement[bool]:
        conditions = [visible_to(who)]
        if self.types:
            conditions.append(Event.type.in_(self.types))
        if self.source:
            names = source_names.with_other_names(db, self.source)
            conditions.append(or_(Event.source.in_(names), _CONCERNS_ALL))
        for column in (Event.name, Event.minion_id, Event.instance_id, Event.actor):
            if (wanted := getattr(self, column.key)) is not None:
                conditions.append(column == wanted)
        if self.since:
            conditions.append(Event.timestamp >= self.since)
        if self.until:
            conditions.append(Event.timestamp < self.until)
        return and_(*conditions)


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
    deadline = time.monotonic() + request.wait
    after = request.after
    while True:
        batch = await runtime.read(search, who, request, after, request.limit)
        after, remaining = batch.revision, deadline - time.monotonic()
        if batch.events or remaining <= 0 or runtime.stopping:
            return batch
        await runtime.pass_revision(after, remaining)


def export(
    db: Snapshot, after: int | None, who: Principal, wanted: EventFilter
) -> tuple[bytes, int | None]:
    """The next events as JSON Lines, and the revision to go on from if there may be more."""
    batch = search(db, who, wanted, after, 1000)
    lines = b"".join(event.body + b"\n" for event in batch.events)
    return lines, batch.revision if batch.revision < db.revision else None


def search(
    db: Snapshot, who: Principal, wanted: EventFilter, after: int | None, limit: int
) -> Batch:
    # Each time, since a source can leave the settings while a request is held.
    visibility.sources(db.settings, who, wanted.source)
    return read(db, wanted.matches(db, who), after, limit)


def read(db: Snapshot, matches: ColumnElement[bool], after: int | None, limit: int) -> Batch:
    after, newest = require_history(db, after, _LIST_AGAIN)
    query = select(Event.revision, Event.id, Event.body).where(Event.revision > after, matches)
    found, size = [], 0
    with db.connection.execute(query.order_by(Event.revision).limit(limit)) as rows:
        for event in map(Stored._make, rows):
            found.append(event)
            size += len(event.body)
            if len(found) == limit or size >= queries.PAGE_BYTES:
                return Batch(event.revision, found)
    return Batch(newest, found)


def visible_to(who: Principal) -> ColumnElement[bool]:
    seen = or_(queries.seen_by(who, Event.project), _CONCERNS_ALL)
    return seen if who.scope is Scope.ADMIN else and_(seen, Event.type.not_in(FOR_ADMINS))


def require_history(db: Snapshot, after: int | None, fix: str) -> tuple[int, int]:
    """Returns `after`, or for None the start of the history, and the newest revision."""
    oldest, newest = db.session.execute(select(Head.pruned_revision, Head.revision)).one()
    if after is None or after in (oldest, newest):
        return oldest if after is None else after, newest
    if not oldest < after < newest:
        why = f"The history runs from after {oldest} to {newest}"
    elif not db.session.scalar(select(exists().where(Event.revision.between(after, after + 1)))):
        why = "The database was restored from a backup, and the history since then is lost"
    else:
        return after, newest
    detail = f"{why}, so it can't go on from {after}. {fix}"
    raise Problem(410, "history_gone", detail, oldest=oldest, revision=newest)
