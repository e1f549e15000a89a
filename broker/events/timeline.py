"""The event log as a person reads it: newest first."""

import re
from typing import Any, NamedTuple

import orjson
from sqlalchemy import select

from broker.events.feed import EventFilter, EventView, Moment
from broker.events.types import EventType
from broker.model import NAME_PATTERN, Principal
from broker.runtime import queries
from broker.store.tables import Event
from broker.store.transaction import Snapshot

PAGE_SIZE = 50


class Window(queries.Request):
    type: EventType | None = None
    source: queries.Text | None = None
    vm: queries.Text | None = None
    """A name, a minion id or an instance id, with or without PROJECT/ZONE/ before it."""
    actor: queries.Text | None = None
    since: Moment | None = None
    until: Moment | None = None
    before: queries.Revision | None = None

    def filters(self) -> dict[str, Any]:
        """As `EventFilter` names them, and so the feed and the export."""
        given = self.model_dump(include={"actor", "since", "until"}, exclude_none=True)
        given |= {"types": [self.type]} if self.type else {}
        given |= {"source": [self.source]} if self.source else {}
        if handle := (self.vm or "").rpartition("/")[2]:
            is_name = re.fullmatch(NAME_PATTERN, handle)
            given["instance_id" if handle.isdigit() else "name" if is_name else "minion_id"] = (
                handle
            )
        return given


class Timeline(NamedTuple):
    events: list[EventView]
    # The `before` of the next page, if there is one.
    older: int | None


def read(db: Snapshot, who: Principal, window: Window) -> Timeline:
    wanted = EventFilter.model_construct(**window.filters())  # a malformed name just finds nothing
    query = select(Event.body).where(wanted.matches(db, who))
    if place := (window.vm or "").rpartition("/")[0]:
        query = query.where(Event.ref.startswith(f"{place}/", autoescape=True))
    if window.before is not None:
        query = query.where(Event.revision < window.before)
    bodies = db.session.scalars(query.order_by(Event.revision.desc()).limit(PAGE_SIZE + 1)).all()
    events = [orjson.loads(body) for body in bodies[:PAGE_SIZE]]
    return Timeline(events, events[-1]["revision"] if len(bodies) > PAGE_SIZE else None)
