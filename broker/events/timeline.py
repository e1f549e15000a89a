"""The event log as a person reads it: newest first."""

from typing import NamedTuple

import orjson
from sqlalchemy import select

from broker.events.feed import EventFilter, EventView
from broker.events.types import EventType
from broker.model import Principal
from broker.runtime import queries
from broker.store.tables import Event
from broker.store.transaction import Snapshot

PAGE_SIZE = 50


class Window(queries.Request):
    type: EventType | None = None
    source: queries.Text | None = None
    vm: queries.Text | None = None
    """An instance's ref."""
    before: queries.Revision | None = None


class Timeline(NamedTuple):
    events: list[EventView]
    # The `before` of the next page, if there is one.
    older: int | None


def read(db: Snapshot, who: Principal, window: Window) -> Timeline:
    wanted = EventFilter(
        types=[window.type] if window.type else [], source=[window.source] if window.source else []
    )
    query = select(Event.body).where(wanted.matches(db, who))
    if window.vm is not None:
        query = query.where(Event.ref == window.vm)
    if window.before is not None:
        query = query.where(Event.revision < window.before)
    bodies = db.session.scalars(query.order_by(Event.revision.desc()).limit(PAGE_SIZE + 1)).all()
    events = [orjson.loads(body) for body in bodies[:PAGE_SIZE]]
    return Timeline(events, events[-1]["revision"] if len(bodies) > PAGE_SIZE else None)
